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
    fn is_tethered(&self, entry: &Entry) -> bool {
        entry.sort == Sort::Other && self.others[entry.context].bindings.is_some()
    }

    fn tethered(&self, source: Fingerprint) -> impl Iterator<Item = Slot> {
        let posted = &self.queues[1].posted;
        let is_tethered = |&slot: &Slot| posted.get(slot).is_some_and(|it| self.is_tethered(it));
        posted.directed_at(source).filter(is_tethered)
    }

    fn fail_receives(&mut self, slots: Vec<Slot>, error: Error) {
        for slot in slots {
            if let Some(waiting) = self.withdraw(true, slot) {
                let completion = Completion::new(waiting.context, flags::RECV);
                self.bindings(None).fail(Failure::new(completion, error));
            }
        }
    }

    /// As the receiver shuts. Another thread may have tethered some since the peer went.
    pub(super) fn fail_all_tethered(&mut self) {
        if self.reversible.is_some() {
            self.fail_probes(Error::NotConnected, |probe| probe.is_tethered);
            let tethered = self.queues[1].posted.iter().filter(|(_, it)| self.is_tethered(it));
            self.fail_receives(tethered.map(|(slot, _)| slot).collect(), Error::NotConnected);
        }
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
        let slots = state.tethered(source).collect();
        state.fail_receives(slots, error);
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{CompletionBindings, CompletionQueue};

    #[test]
    fn shutting_tells_what_is_tethered_of_a_disconnection_and_cancels_the_rest() {
        let queue = CompletionQueue::new(false);
        let mut state =
            State::new(CompletionBindings { queue: Some(queue.clone()), ..Default::default() });
        state.reversible = Some(Box::default());
        let receiver = Receiver::with_state(state);
        let receive =
            |context| Receive { from: ANY, context, flags: flags::TAGGED, ..Default::default() };
        receiver.probe(&receive(1), true, None).unwrap();
        receiver.post_tethered(&mut receive(2)).unwrap();
        receiver.probe(&receive(3), false, None).unwrap();
        receiver.post(&mut receive(4)).unwrap();
        receiver.shut().unwrap();
        let failures = [(); 4].map(|()| queue.read_failure().unwrap());
        let (gone, cancelled) = (Error::NotConnected, Error::Cancelled);
        let expected = [(1, gone), (2, gone), (3, cancelled), (4, cancelled)];
        assert_eq!(failures.map(|it| (it.completion.context, it.error)), expected);
    }
}
