//! A round of progress, by the quickest path that will do.

use selvedge_process::cold_path;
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
        let found =
            if self.arrears() == 0 { self.peers.network().poll_ready() } else { Readiness::Unsure };
        let moved = match found {
            Readiness::Unsure => batch.lend(|batch| self.take_turn(batch)),
            Readiness::Next { lane, kind, has_come }
                if kind != kind::MESSAGE
                    || !self.inbound.read_for_reader(&mut self.peers, lane, batch) =>
            {
                batch.lend(|batch| self.follow(lane, kind, has_come, batch))
            }
            _ if self.operations.departures() > 0 => {
                cold_path();
                self.operations.report_departures(&mut self.peers, batch)
                    | (found != Readiness::Quiet)
            }
            Readiness::Next { .. } => true,
            Readiness::Quiet => return false,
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
        self.arrears() | self.operations.departures() != 0
    }

    /// Not zero if there is work that no fast path does.
    #[inline(always)]
    fn arrears(&self) -> usize {
        self.peers.arrears() | self.inbound.arrears()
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
        if self.operations.departures() > 0 {
            cold_path();
            return self.take_turn(batch);
        }
        let parts = (&mut self.peers, &mut self.operations);
        (has_come || next != kind::MESSAGE) && self.inbound.read_in_place(parts, id, next, batch)
            || has_come && self.act(Some(Event::Readable(id)), batch)
    }

    #[inline(never)]
    fn take_turn(&mut self, batch: &mut CompletionBatch<'_>) -> bool {
        self.note_call();
        let mut moved = false;
        if self.operations.departures() > 0 {
            if self.arrears() == 0 {
                self.peers.network().flush();
                while self.operations.report_departures(&mut self.peers, batch) {
                    moved = true;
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
