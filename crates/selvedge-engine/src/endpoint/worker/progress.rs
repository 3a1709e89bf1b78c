//! A round of progress, by the quickest path that will do.

use selvedge_protocol::frame::kind;
use selvedge_transport::{Event, Lanes, Readiness};

use super::Worker;
use crate::CompletionBatch;
use crate::completion::nap_when_unlocked;
use crate::peer::PeerId;

impl<T: Lanes> Worker<T> {
    /// Progress on the program's own thread. It says whether anything moved.
    #[inline(always)]
    pub fn progress(&mut self, batch: &mut CompletionBatch<'_>) -> bool {
        self.operations.report_sent(batch);
        let is_behind = self.is_behind();
        let moved =
            match if is_behind { Readiness::Unsure } else { self.peers.network().poll_ready() } {
                Readiness::Next { lane, kind, has_come } => {
                    kind == kind::MESSAGE
                        && self.inbound.read_for_reader(&mut self.peers, lane, batch)
                        || batch.lend(|batch| self.follow(lane, kind, has_come, batch))
                }
                Readiness::Quiet => return false,
                Readiness::Unsure => batch.lend(|batch| self.take_turn(batch)),
            };
        if self.waiters.are_armed() {
            self.restore_wakeups();
        }
        moved
    }

    /// Progress for nobody in particular.
    pub(super) fn step(&mut self) -> bool {
        self.leave_fast_paths();
        self.peers.note_work();
        self.advance(&mut CompletionBatch::none())
    }

    /// Follows up an operation that a peer had no room for, so that a caller who only retries gets through
    /// in the end. It says whether there was one, and nothing could be done about it.
    #[cold]
    pub fn is_stuck(&mut self) -> bool {
        let now = self.peers.network().now();
        self.peers.wake_refused_peer(now) && !self.step()
    }

    #[inline(always)]
    pub(super) fn is_behind(&self) -> bool {
        self.peers.arrears() | self.inbound.arrears() | self.operations.departures() != 0
    }

    /// Handles a frame for which the tightest fast path would not do.
    #[inline(never)]
    fn follow(
        &mut self,
        id: PeerId,
        next: u8,
        has_come: bool,
        batch: &mut CompletionBatch<'_>,
    ) -> bool {
        let parts = (&mut self.peers, &mut self.operations);
        (has_come || next != kind::MESSAGE) && self.inbound.read_in_place(parts, id, next, batch)
            || has_come && self.act(Some(Event::Readable(id)), batch)
    }

    #[inline(never)]
    fn take_turn(&mut self, batch: &mut CompletionBatch<'_>) -> bool {
        let mut moved = false;
        if self.operations.departures() > 0 {
            if self.peers.arrears() | self.inbound.arrears() == 0 {
                // As long as nothing else happens, sends that wait to leave need no requests.
                let is_all = match self.peers.network().poll_ready() {
                    Readiness::Quiet => true,
                    Readiness::Next { lane, kind: kind::MESSAGE, has_come: true } => {
                        moved = self.inbound.read_for_reader(&mut self.peers, lane, batch);
                        moved
                    }
                    _ => false,
                };
                if !is_all {
                    self.peers.network().flush();
                }
                let has_left = self.operations.report_departures(&mut self.peers, batch);
                moved |= has_left == Some(true);
                if is_all && has_left.is_some() {
                    return moved;
                }
            }
            self.leave_fast_paths();
        }
        self.advance(batch) | moved
    }

    #[cold]
    fn advance(&mut self, batch: &mut CompletionBatch<'_>) -> bool {
        self.peers.poll();
        let first = self.peers.next_event();
        self.act(first, batch)
    }

    /// Handles `event` and those that are queued, and then what was waiting for them.
    #[inline(never)]
    fn act(&mut self, mut event: Option<Event>, batch: &mut CompletionBatch<'_>) -> bool {
        let (mut moved, mut has_caught_up) = (event.is_some(), false);
        loop {
            match event {
                Some(event) => self.handle(event, batch),
                None if has_caught_up || !self.is_behind() => break,
                None => (moved, has_caught_up) = (self.catch_up() | moved, true),
            }
            event = self.peers.next_event();
        }
        self.peers.network().flush();
        moved
    }

    #[inline(never)]
    fn catch_up(&mut self) -> bool {
        self.inbound.release(&mut self.peers);
        if self.inbound.blocked() > 0 {
            self.retry_blocked();
        }
        if !self.inbound.scratch.landing().is_empty() {
            self.retry_landing();
        }
        self.operations.pump_backlog(&mut self.peers)
            | self.operations.settle(&mut self.peers, false)
    }

    #[cold]
    fn retry_landing(&mut self) {
        for _ in 0..self.inbound.scratch.landing().len() {
            self.inbound
                .scratch
                .next_landing()
                .inspect(|&id| self.read(id, &mut CompletionBatch::none()));
        }
    }

    /// Whether a GPU is staging a frame's bytes. Only polling tells when it has done.
    pub(super) fn is_staging(&self) -> bool {
        !self.inbound.scratch.landing().is_empty() || self.peers.is_staging()
    }

    #[cold]
    fn retry_blocked(&mut self) {
        for _ in 0..self.inbound.blocked() {
            self.inbound.unblock().inspect(|&id| self.read(id, &mut CompletionBatch::none()));
        }
        // Nothing will say when there is memory again, and those who wait for it must not spin.
        if self.inbound.blocked() > 0 {
            nap_when_unlocked();
        }
    }
}
