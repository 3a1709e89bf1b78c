//! Probes that wait for their message, on a reversible receiver. One completes as a receive would, and takes
//! nothing.

use selvedge_protocol::Fingerprint;
use selvedge_protocol::matching::{Label, Pattern};

use super::{Envelope, Receiver, State};
use crate::{Completion, Error, Failure, Receive, Result, flags};

pub(super) struct Probe {
    pub pattern: Pattern,
    pub context: usize,
    pub is_tethered: bool,
}

impl Receiver {
    /// Starts one. `kept` is the oldest message that it accepts among those that the owner keeps.
    pub fn probe(&self, receive: &Receive, is_tethered: bool, kept: Option<Completion>) -> Result {
        let (mut state, context) = (self.state.lock()?, receive.context);
        let pattern = state.pattern(receive)?;
        state.admit(true)?;
        let unexpected = &mut state.queues(true).unexpected;
        let found = unexpected.find(&pattern).and_then(|slot| unexpected.get(slot));
        let found = found.map(|(label, message)| message.envelope(*label));
        let found = found.map(|it| it.completion(context, state.address_of(it.label.source)));
        match found.into_iter().chain(kept).min_by_key(|message| message.data) {
            Some(message) => {
                state.bindings(None).succeed(Completion { context, ..message }, flags::COMPLETION)
            }
            None if state.is_shut => return Err(Error::NotConnected),
            None => {
                let probes = &mut state.reversible.as_mut().ok_or(Error::Unsupported)?.probes;
                probes.push(Probe { pattern, context, is_tethered });
            }
        }
        Ok(())
    }

    /// Completes the probes that accept a message which the owner has begun to keep.
    pub fn show_to_probes(&self, message: Completion) {
        if let Ok(mut state) = self.state.lock() {
            let source = state.look_up(message.source).unwrap_or(Fingerprint::MIN);
            state.complete_probes(Label { source, tag: message.tag }, message);
        }
    }
}

impl State {
    fn take_probes(&mut self, is_wanted: impl Fn(&Probe) -> bool) -> Vec<Probe> {
        let Some(reversible) = &mut self.reversible else { return Vec::new() };
        reversible.probes.extract_if(.., |probe| is_wanted(probe)).collect()
    }

    fn complete_probes(&mut self, label: Label, message: Completion) {
        for Probe { context, .. } in self.take_probes(|probe| probe.pattern.accepts(label)) {
            self.bindings(None).succeed(Completion { context, ..message }, flags::COMPLETION);
        }
    }

    /// Completes the probes that accept a message which has just come, and which no receive takes.
    pub(super) fn show_to_probes(&mut self, envelope: &Envelope) {
        if envelope.is_tagged() && self.reversible.as_ref().is_some_and(|it| !it.probes.is_empty())
        {
            let message = envelope.completion(0, self.address_of(envelope.label.source));
            self.complete_probes(envelope.label, message);
        }
    }

    /// Says whether any was picked.
    pub(super) fn fail_probes(&mut self, error: Error, is_picked: impl Fn(&Probe) -> bool) -> bool {
        let probes = self.take_probes(is_picked);
        for probe in &probes {
            self.bindings(None)
                .fail(Failure::new(Completion::new(probe.context, flags::RECV), error));
        }
        !probes.is_empty()
    }
}
