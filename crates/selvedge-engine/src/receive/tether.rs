//! Receives that end with the peer that they name, on a reversible receiver.
//!
//! Such a receiver has no other use for a receive's own bindings, so those mark a tethered one. They also
//! keep it off the fast paths, which therefore know nothing of this.

use std::sync::Arc;

use selvedge_protocol::Fingerprint;
use selvedge_protocol::matching::Slot;

use super::probe::Probe;
use super::{Entry, Receiver, Sort, State};
use crate::{ANY, Address, Completion, Error, Failure, Receive, Result, flags};

impl Probe {
    fn is_tethered_to(&self, source: Fingerprint) -> bool {
        self.is_tethered && self.pattern.source == Some(source)
    }
}

impl State {
    fn tethered(&self, source: Fingerprint) -> impl Iterator<Item = Slot> {
        let posted = &self.queues[1].posted;
        let is_tethered = |entry: &Entry| {
            entry.sort == Sort::Other && self.others[entry.context].bindings.is_some()
        };
        posted.directed_at(source).filter(move |&slot| posted.get(slot).is_some_and(is_tethered))
    }
}

impl Receiver {
    /// [`Receiver::post`], for a tethered receive. [`crate::Endpoint::track`] follows.
    pub fn post_tethered(&self, receive: &mut Receive) -> Result {
        let bindings = self.state.lock()?.bindings(None).clone();
        self.post_reporting(receive, Some(Arc::new(bindings)))
    }

    /// The source that `peer` is, if a receive or a probe is tethered to it.
    pub(crate) fn tethered_to(&self, peer: Address) -> Option<Fingerprint> {
        let mut state = self.state.lock().ok()?;
        let source = state.look_up(peer).ok()?;
        let has_probe =
            state.reversible.as_ref()?.probes.iter().any(|it| it.is_tethered_to(source));
        (has_probe || state.tethered(source).next().is_some()).then_some(source)
    }

    pub(crate) fn fail_tethered(&self, source: Fingerprint, error: Error) {
        let Ok(mut state) = self.state.lock() else { return };
        state.fail_probes(error, |probe| probe.is_tethered_to(source));
        for slot in Vec::from_iter(state.tethered(source)) {
            if let Some(waiting) = state.withdraw(true, slot) {
                state
                    .bindings(None)
                    .fail(Failure::new(Completion::new(waiting.context, flags::RECV), error));
            }
        }
    }

    /// See [`crate::Endpoint::report_departures`]. A peer that is in no address vector is no news.
    pub(crate) fn report_departure(&self, peer: Address, error: Error) {
        let Ok(state) = self.state.lock() else { return };
        if let Some(queue) = state.bindings(None).queue.as_ref().filter(|_| peer != ANY) {
            queue.push_failure(Failure::new(
                Completion { source: peer, ..Completion::new(0, flags::RECV) },
                error,
            ));
        }
    }
}
