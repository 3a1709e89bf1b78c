//! Flushing, a step at a time, and the end of a worker.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use selvedge_transport::Lanes;

use super::{Ending, Worker};
use crate::inbound::NOBODY;
use crate::peer::PeerId;
use crate::{Error, Result};

/// The shortest and the longest pause between polls, and the shortest between wake-ups of a peer.
pub(super) const PAUSES: (Duration, Duration) =
    (Duration::from_micros(100), Duration::from_millis(5));

/// A wait for what was injected, which lasts for as long as peers keep taking it.
pub(in crate::endpoint) struct Flush {
    patience: Duration,
    /// The count of losses when it began.
    losses: u32,
    last_move: Instant,
    last_look: Instant,
    last_wakeup: Instant,
    wakeups: usize,
    /// Numbers that change when anything leaves. A peer that sends without end must not keep us here.
    departures: Option<(usize, u32)>,
}

impl Flush {
    /// How long it waits for peers that take nothing.
    pub const PATIENCE: Duration = Duration::from_secs(10);
    /// The same at exit, where the program cannot be told of a loss.
    pub const PATIENCE_AT_EXIT: Duration = Duration::from_secs(60);
}

impl<T: Lanes> Worker<T> {
    /// The peers that have yet to take something that the program counts on.
    fn owed_injects(&self) -> impl Iterator<Item = PeerId> {
        self.operations.unsent_copies().chain(self.peers.owed_replays())
    }

    /// Those, and the ones that count on an answer. `None` if there is nothing to wait for at all.
    fn owed(&mut self) -> Option<Vec<PeerId>> {
        let mut owed: Vec<_> = self.owed_injects().chain(self.peers.owed_answers()).collect();
        owed.sort_unstable();
        owed.dedup();
        let is_over = !self.is_enabled() || owed.is_empty() && self.peers.network().is_drained();
        (!is_over).then_some(owed)
    }

    pub fn begin_flush(&mut self, patience: Duration) -> Flush {
        self.peers.network().flush();
        self.operations.file_accesses(&mut self.peers);
        self.peers.note_flush(true);
        let (now, losses) = (self.peers.network().now(), self.losses.0);
        let (last_move, last_look, last_wakeup) = (now, now, now);
        Flush { patience, losses, last_move, last_look, last_wakeup, wakeups: 0, departures: None }
    }

    /// Goes on with how long to pause, or ends a flush. That fails if something may be lost.
    pub fn continue_flush(&mut self, flush: &mut Flush) -> ControlFlow<Result, Duration> {
        self.push(flush).map_break(|result| {
            self.peers.note_flush(false);
            self.track_postponed();
            self.waiters.wake_all();
            result.and(self.losses.1.filter(|_| self.losses.0 != flush.losses).map_or(Ok(()), Err))
        })
    }

    fn push(&mut self, flush: &mut Flush) -> ControlFlow<Result, Duration> {
        // At exit, buffers that are still posted may be gone, so progress is made only if it must be.
        let Some(owed) = self.owed() else { return ControlFlow::Break(Ok(())) };
        let now = self.peers.network().now();
        if now - flush.last_look > PAUSES.1 {
            let departures = Some((self.operations.len(), self.peers.departures()));
            if std::mem::replace(&mut flush.departures, departures) != departures {
                flush.last_move = now;
            }
            flush.last_look = now;
        }
        let (stalled, patience) = (now - flush.last_move, flush.patience);
        if stalled > Flush::PATIENCE
            && self.owed_injects().next().is_none()
            && !self.peers.holds_operations()
        {
            return ControlFlow::Break(Ok(()));
        } else if stalled > patience {
            log::warn!("giving up on data that is unsent: a peer took nothing for {patience:?}");
            return ControlFlow::Break(Err(Error::TimedOut));
        }
        // Back off, since a whole job may be waking the same peer.
        let wakeable = if owed.is_empty() { self.peers.reachable().collect() } else { owed };
        let interval = PAUSES.1.max(stalled / 2 / wakeable.len().max(1) as u32);
        if stalled.min(now - flush.last_wakeup) >= interval && !wakeable.is_empty() {
            self.peers.network().wake_peer(wakeable[flush.wakeups % wakeable.len()]);
            (flush.last_wakeup, flush.wakeups) = (now, flush.wakeups + 1);
        }
        self.peers.network().force_poll();
        self.step();
        let pause = (stalled / 16).clamp(PAUSES.0, PAUSES.1);
        self.owed().map_or(ControlFlow::Break(Ok(())), |_| ControlFlow::Continue(pause))
    }

    /// Comes before the last flush. Operations in flight get no completion. False means that it is to be
    /// called again, once a lane has let go.
    pub fn begin_closing(&mut self) -> bool {
        self.peers.end_connection();
        self.operations.file_accesses(&mut self.peers);
        self.operations.disown();
        self.inbound.set_closing(&mut self.peers, true);
        let indexes = self.inbound.context_indexes();
        indexes.filter(|&index| !self.inbound.remove_receiver(&mut self.peers, index)).count() == 0
    }

    /// Comes after it, and says whether the worker may be dropped. If not, it is to be called again.
    pub fn finish_closing(&mut self) -> bool {
        self.leave_fast_paths();
        self.operations.settle(&mut self.peers, true);
        let is_over = self.halt_all() && self.begin_closing();
        if is_over {
            self.report();
        }
        is_over
    }

    /// Halts every lane, and says whether all have let go.
    pub fn halt_all(&mut self) -> bool {
        self.peers.network().halt_all();
        self.peers.ids().chain([NOBODY]).all(|id| {
            self.await_gpu(id);
            self.peers.network().has_let_go(id) && self.peers.have_landed(id)
        })
    }

    /// Ends everything in flight after a panic, as far as what is left of the worker allows. Every lane
    /// has let go.
    pub fn fail(&mut self) {
        fn attempt(step: impl FnOnce()) {
            let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(step));
        }
        attempt(|| self.inbound.set_closing(&mut self.peers, true));
        attempt(|| self.leave_fast_paths());
        attempt(|| drop(self.peers.take_let_go()));
        for id in self.peers.ids() {
            if self.peers.get(id).is_some() {
                attempt(|| self.end_lane(id, Ending::Cut(Error::Panicked)));
            }
        }
        for index in self.inbound.context_indexes() {
            attempt(|| self.inbound.shut_receiver(index));
            attempt(|| _ = self.inbound.remove_receiver(&mut self.peers, index));
        }
        log::error!("{}", Error::Panicked);
    }

    /// Prints the statistics, once, if they are wanted.
    pub fn report(&mut self) {
        let is_first = !std::mem::replace(&mut self.has_reported, true) && self.is_enabled();
        if is_first && selvedge_process::settings::switch("SELVEDGE_STATS") == Some(true) {
            self.peers.print_statistics();
        }
    }
}
