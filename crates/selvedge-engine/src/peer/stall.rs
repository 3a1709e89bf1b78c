//! Waking the service thread of a peer that takes nothing, so that it reads for its program.

use std::time::{Duration, Instant};

use selvedge_transport::Lanes;

use super::{PeerId, Peers};

/// How long a peer may take nothing.
const STALL: Duration = Duration::from_millis(100);
/// The same while the program is being refused. It doubles with each wake-up of the peer.
const REFUSED_STALL: Duration = Duration::from_millis(2);

#[derive(Default)]
pub(super) struct Stall {
    /// Since when the peers that are behind have taken nothing, and how many of them have been woken.
    since: Option<(Instant, usize)>,
    /// The peer that has just had no room for an operation.
    refused: Option<PeerId>,
    /// Peers that must act on short messages, which would otherwise have completed without them.
    awaited: Vec<PeerId>,
}

impl Stall {
    #[inline]
    pub fn end_if(&mut self, has_moved: bool) {
        self.since.take_if(|_| has_moved);
    }
}

/// A run of refusals during which a peer has not moved.
#[derive(Clone, Copy)]
pub(super) struct Refusals {
    /// A sum that changes when the peer does.
    traffic: u64,
    since: Instant,
    patience: Duration,
}

impl<T: Lanes> Peers<T> {
    pub fn note_refusal(&mut self, id: PeerId) {
        self.stall.refused = Some(id);
    }

    /// Has a peer count as behind until our requests to it have ended.
    pub fn await_answers(&mut self, id: PeerId) {
        self.stall.end_if(true);
        if !self.stall.awaited.contains(&id) {
            self.stall.awaited.push(id);
            self.ensure_callbacks();
        }
    }

    /// Follows up the last refusal, and says whether there has been one. The peer may be waiting, by other
    /// means, to hear that everything has been sent.
    pub fn wake_refused_peer(&mut self, now: Instant) -> bool {
        let Some(id) = self.stall.refused.take() else { return false };
        let peer = &mut self.table[id as usize];
        let traffic = peer.counts.operations() + u64::from(peer.order.unanswered);
        let fresh = Refusals { traffic, since: now, patience: REFUSED_STALL };
        let has_lane = peer.has_lane();
        let refusals = peer.refusals.get_or_insert_with(|| Box::new(fresh));
        if refusals.traffic != traffic {
            **refusals = fresh;
        }
        if has_lane && now - refusals.since > refusals.patience {
            (refusals.since, refusals.patience) = (now, (2 * refusals.patience).min(40 * STALL));
            self.network.wake_peer(id);
        }
        true
    }

    /// Wakes one peer that has long taken nothing, and says whether any is behind.
    pub fn wake_stalled_peer(&mut self, now: Instant) -> bool {
        self.stall.awaited.retain(|&id| self.table[id as usize].requests() > 0);
        let mut behind =
            self.backlog.iter().chain(&self.unsettled).chain(&self.stall.awaited).peekable();
        if behind.peek().is_none() {
            self.stall.since = None;
            return false;
        }
        let (since, wakeups) = self.stall.since.get_or_insert((now, 0));
        if let Some(&id) = behind.nth(*wakeups).filter(|_| now - *since > STALL) {
            *wakeups += 1;
            self.network.wake_peer(id);
        }
        true
    }
}
