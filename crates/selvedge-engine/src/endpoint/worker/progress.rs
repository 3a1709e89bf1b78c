//! A round of progress, by the quickest path that will do.

use selvedge_process::cold_path;
use selvedge_protocol::frame::kind;
use selvedge_transport::{Event, Lanes, Readiness};

use super::Worker;
use crate::CompletionBatch;
use crate::completion::nap_when_unlocked;
use crate::inbound::NOBODY;
use crate::peer::PeerId;

/// In one-way traffic, this many reads in a row may be answered with completed sends alone.
const UNPOLLED_TURNS: u8 = 4;

impl<T: Lanes> Worker<T> {
    /// Progress on the program's own thread. It says whether anything moved.
    #[inline(always)]
    pub fn progress(&mut self, batch: &mut CompletionBatch<'_>) -> bool {
        self.operations.report_sent(batch);
        let mut found =
            if self.arrears() == 0 { self.peers.network().poll_ready() } else { Readiness::Unsure };
        // A reader that has results can work on those while the answer is on its way.
        if matches!(found, Readiness::Quiet | Readiness::Elsewhere) && !batch.has_results() {
            found = self.peers.network().predict_ready().unwrap_or(found);
        }
        if found == Readiness::Elsewhere {
            cold_path();
            let (_, entry_size) = batch.room();
            return batch.lend(|batch| match entry_size {
                8 => self.take_arrivals::<1>(batch),
                24 => self.take_arrivals::<3>(batch),
                40 => self.take_arrivals::<5>(batch),
                48 => self.take_arrivals::<6>(batch),
                56 => self.take_arrivals::<7>(batch),
                _ => self.take_arrivals::<0>(batch),
            });
        }
        self.pursue(found, batch)
    }

    /// Goes on with an adapter, for a reader whose entries have so many words.
    #[inline(never)]
    fn take_arrivals<const WORDS: usize>(&mut self, batch: &mut CompletionBatch<'_>) -> bool {
        let Some((arrivals, peers)) = self.peers.poll_adapter() else { return false };
        if WORDS > 0
            && arrivals.is_sole_message
            && let Some(peer) = peers.get_mut(arrivals.lane as usize)
            && let Some(is_credit_due) = batch.lend_as(
                8 * WORDS,
                #[inline(always)]
                |batch| self.inbound.read_arrivals::<WORDS>(peer, arrivals, batch),
            )
        {
            if is_credit_due {
                let id = arrivals.lane;
                return self.end_arrivals(Some(id), batch);
            }
        } else {
            let is_plain = self.operations.departures() == 0;
            match arrivals.readiness {
                Readiness::Quiet if is_plain => return false,
                Readiness::Quiet if arrivals.departed.is_some() => {}
                Readiness::Next { lane, kind: Readiness::ACCESSED, .. }
                    if is_plain && !self.waiters.are_armed() =>
                {
                    return self.operations.reap_accesses(&mut self.peers, lane, batch);
                }
                found => return self.pursue_slowly(found, batch),
            }
        }
        if let Some(departed) = arrivals.departed {
            batch.lend_as(
                8 * WORDS,
                #[inline(always)]
                |batch| self.operations.report_departed(departed, batch),
            );
        }
        self.operations.departures() == 0 && !self.waiters.are_armed()
            || self.end_arrivals(None, batch)
    }

    /// Follows a poll of an adapter that has moved something, and says so.
    #[inline(never)]
    fn end_arrivals(
        &mut self,
        credit_due: Option<PeerId>,
        batch: &mut CompletionBatch<'_>,
    ) -> bool {
        self.operations.report_departures(&mut self.peers, batch);
        credit_due.inspect(|&id| self.inbound.grant_credit(&mut self.peers, id));
        if self.waiters.are_armed() {
            self.restore_wakeups(true);
        }
        true
    }

    #[inline(never)]
    fn pursue_slowly(&mut self, found: Readiness, batch: &mut CompletionBatch<'_>) -> bool {
        self.pursue(found, batch)
    }

    /// Acts on what a quick poll has `found`.
    #[inline(always)]
    fn pursue(&mut self, found: Readiness, batch: &mut CompletionBatch<'_>) -> bool {
        let moved = match found {
            Readiness::Unsure | Readiness::Elsewhere => batch.lend(|batch| self.take_turn(batch)),
            Readiness::Next { lane, kind, has_come }
                if kind != kind::MESSAGE
                    || !self.inbound.read_for_reader(&mut self.peers, lane, batch) =>
            {
                batch.lend(|batch| self.follow(lane, kind, has_come, batch))
            }
            _ if self.operations.departures() > 0 => {
                cold_path();
                batch.lend(|batch| self.operations.report_departures(&mut self.peers, batch))
                    | (found != Readiness::Quiet)
            }
            Readiness::Next { .. } => true,
            Readiness::Quiet => return false,
        };
        if self.waiters.are_armed() {
            self.restore_wakeups(moved);
        }
        moved
    }

    /// Progress for nobody in particular.
    pub(super) fn step(&mut self) -> bool {
        self.leave_fast_paths();
        self.peers.note_work();
        self.advance(&mut CompletionBatch::none())
    }

    /// Follows up an operation, so that a program that only sends still hears its peers' acknowledgements.
    #[inline(always)]
    pub fn step_if_due(&mut self) {
        if self.peers.take_poll_due() {
            selvedge_process::cold_path();
            self.step();
        }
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
        if has_come && self.inbound.leaves_message(&mut self.peers, (id, next), batch) == Some(true)
        {
            return true;
        }
        let parts = (&mut self.peers, &mut self.operations);
        (has_come || next != kind::MESSAGE) && self.inbound.read_in_place(parts, id, next, batch)
            || has_come && self.act(Some(Event::Readable(id)), batch)
    }

    #[inline(never)]
    fn take_turn(&mut self, batch: &mut CompletionBatch<'_>) -> bool {
        self.note_call();
        let (mut moved, free) = (false, batch.free());
        if self.operations.departures() > 0 {
            if self.arrears() == 0 {
                self.peers.network().flush();
                while self.operations.report_departures(&mut self.peers, batch) {
                    moved = true;
                }
            }
            self.leave_fast_paths();
        }
        // That spares a sender the system call that would look for input.
        if self.unpolled_turns_left > 0
            && (moved || !self.peers.unsettled().is_empty())
            && self.inbound.arrears() == 0
            && self.peers.are_few_leaving()
        {
            moved |= self.operations.settle(&mut self.peers, false);
            batch.take_queued();
            if batch.free() < free {
                self.unpolled_turns_left -= 1;
                return true;
            }
        }
        moved |= self.advance(batch);
        batch.take_queued();
        moved
    }

    #[cold]
    fn advance(&mut self, batch: &mut CompletionBatch<'_>) -> bool {
        let moved = self.peers.is_any_held() && self.review_held();
        self.peers.poll();
        let first = self.peers.next_event();
        self.unpolled_turns_left = if first.is_none() { UNPOLLED_TURNS } else { 0 };
        self.act(first, batch) | moved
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
            match self.inbound.scratch.next_landing() {
                Some(NOBODY) => self.inbound.advance_early(&mut self.peers),
                Some(id) => self.read(id, &mut CompletionBatch::none()),
                None => {}
            }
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
