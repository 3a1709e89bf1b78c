//! Receivers whose receives can be given up at any moment, as a future is, without losing a message.
//!
//! Their owner keeps a message whose receive was given up, and hands it to a later one. For that, such a
//! receiver differs in two ways. A completion's `data` is the message's *serial*, which rises in order
//! of arrival. And a message that is too long for its receive is not cut short but *set aside*: the
//! receive fails with [`Error::Truncated`] and the whole length, and the message waits for
//! [`Receiver::redeem`]. They take tagged receives of one message each.

use std::sync::Arc;

use foldhash::HashMap;
use selvedge_memory::Buffer;
use selvedge_protocol::Fingerprint;
use selvedge_protocol::matching::Label;

use super::probe::Probe;
use super::{Envelope, Matched, Message, Receiver, State, Waiting};
use crate::{ANY, Address, Completion, CompletionBindings, Error, Failure, Receive, Result};

#[derive(Default)]
pub(super) struct Reversible {
    serial: u64,
    /// By context, the messages that have matched and are still coming.
    arriving: HashMap<usize, Envelope>,
    pub probes: Vec<Probe>,
}

impl Reversible {
    pub fn note_match(&mut self, matched: &Matched) {
        self.arriving.insert(matched.context, matched.envelope);
    }

    pub fn note_finish(&mut self, context: usize) {
        self.arriving.remove(&context);
    }
}

/// What had become of a receive when it was withdrawn.
pub enum Withdrawal {
    /// It is gone, and will have no result.
    Unmatched,
    /// This message is on its way into the buffer, and the result follows.
    Arriving(Completion),
    /// Its result has been reported already.
    Finished,
}

impl Receiver {
    /// A reversible receiver, for one endpoint that reports sources.
    pub fn reversible() -> Arc<Self> {
        let mut state = State::new(CompletionBindings::default());
        state.reversible = Some(Box::default());
        Self::with_state(state)
    }

    /// Takes back the receive that has `context`, unless a message has matched it.
    pub fn withdraw(&self, context: usize) -> Result<Withdrawal> {
        let mut state = self.state.lock()?;
        if state.withdraw_by_context(context).is_some() {
            return Ok(Withdrawal::Unmatched);
        }
        let arriving = state.reversible.as_ref().and_then(|kept| kept.arriving.get(&context));
        Ok(arriving.map_or(Withdrawal::Finished, |envelope| {
            let source = state.address_of(envelope.label.source);
            Withdrawal::Arriving(envelope.completion(context, source))
        }))
    }

    /// Takes back the oldest receive that would accept a message, and gives its context and buffer.
    pub fn withdraw_for(&self, source: Address, tag: u64) -> Option<(usize, Buffer)> {
        let mut state = self.state.lock().ok()?;
        let source = state.look_up(source).unwrap_or(Fingerprint::MIN);
        let slot = state.queues(true).posted.find(Label { source, tag })?;
        state.withdraw(true, slot).map(|waiting| (waiting.context, waiting.buffer))
    }

    /// Gives `receive` the oldest waiting message that it accepts, that is older than the serial
    /// `before`, and whose source and serial `is_eligible`. With none, it does nothing and returns false.
    pub fn take_older(
        &self,
        receive: &mut Receive,
        before: u64,
        is_eligible: impl Fn(Address, u64) -> bool,
    ) -> Result<bool> {
        self.enter(|| {
            let mut state = self.state.lock()?;
            let pattern = state.pattern(receive)?;
            state.admit(true)?;
            let Some(oldest) = state.queues(true).unexpected.find(&pattern) else {
                return Ok(false);
            };
            let found = (state.queues[1].unexpected.iter_from(oldest))
                .take_while(|(_, (_, message))| message.data < before)
                .find(|(_, (label, message))| {
                    let source = || state.address_of(label.source).unwrap_or(ANY);
                    pattern.accepts(*label) && is_eligible(source(), message.data)
                })
                .map(|(slot, _)| slot);
            let Some(found) = found.and_then(|slot| state.queues(true).unexpected.remove(slot))
            else {
                return Ok(false);
            };
            let (_, held) = state.give(&mut Waiting::new(receive, None), found);
            drop(state);
            held.into_iter().for_each(|held| self.hand_over(held));
            Ok(true)
        })
    }

    /// Gives the message that was set aside as `serial` to `receive`, or with none discards it.
    pub fn redeem(&self, serial: u64, receive: Option<&mut Receive>) -> Result {
        self.enter(|| {
            if let Some(receive) = receive {
                return self.collect_claimed(serial as usize, receive, None);
            }
            let mut state = self.state.lock()?;
            let (_, message) = state.claimed.remove(&(serial as usize)).ok_or(Error::NoMessage)?;
            let held = state.consume(message, None);
            drop(state);
            held.into_iter().for_each(|held| self.hand_over(held));
            Ok(())
        })
    }
}

impl State {
    pub(super) fn address_of(&self, source: Fingerprint) -> Option<Address> {
        self.addresses.as_ref()?.source_of(source)
    }

    /// Gives a message that has just come its serial, if the receiver is reversible.
    #[inline(always)]
    pub fn numbered(&mut self, envelope: Envelope) -> Envelope {
        let Some(reversible) = &mut self.reversible else { return envelope };
        reversible.serial += 1;
        Envelope { data: reversible.serial, ..envelope }
    }

    /// Takes out the receive that accepts a message which has just failed to match, and gives its context.
    /// With none, probes are shown the message.
    #[inline(always)]
    pub(super) fn take_too_short(&mut self, label: Label, message: &Message) -> Option<usize> {
        self.reversible.as_ref()?;
        selvedge_process::cold_path();
        self.miss(message.envelope(label))
    }

    #[inline(never)]
    fn miss(&mut self, envelope: Envelope) -> Option<usize> {
        let tagged = envelope.is_tagged();
        let Some(slot) = self.queues(tagged).posted.find(envelope.label) else {
            self.show_to_probes(&envelope);
            return None;
        };
        Some(self.withdraw(tagged, slot)?.context)
    }

    #[cold]
    pub(super) fn set_aside(&mut self, context: usize, label: Label, message: Message) {
        let completion = message.envelope(label).completion(context, self.address_of(label.source));
        self.bindings(Some(message.member)).fail(Failure::new(completion, Error::Truncated));
        self.claimed.insert(message.data as usize, (label, message));
    }
}
