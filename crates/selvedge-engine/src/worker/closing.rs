//! The last flush, and the end of a worker.

use std::time::Duration;

use selvedge_process::blocking;
use selvedge_transport::{LaneId, Lanes};

use super::Worker;
use super::journal::Phase;
use super::link::Link;
use super::outbound_frame::{OutboundFrame, is_operation};
use super::request::{NO_SENDER, Stage};
use super::routes::Connection;
use crate::{Error, Result};

/// How long a flush waits for peers that take nothing.
const PATIENCE: Duration = Duration::from_secs(10);
/// The same at exit, where the program cannot be told of a loss.
const PATIENCE_AT_EXIT: Duration = Duration::from_secs(60);
/// The shortest and the longest pause between polls, and the shortest between wake-ups of a peer.
const PAUSES: (Duration, Duration) = (Duration::from_micros(100), Duration::from_millis(5));

impl Link {
    /// Whether it keeps an operation that the peer may lack.
    fn keeps_operations(&self) -> bool {
        self.frames.iter().any(OutboundFrame::is_replay)
            || self.journal.as_ref().is_some_and(|it| it.headers().any(|it| is_operation(&it)))
    }
}

impl<T: Lanes> Worker<T> {
    /// The links that have yet to take something that the program counts on.
    fn links_with_injects(&self) -> impl Iterator<Item = LaneId> {
        let unsent = self.requests.iter().filter(|(_, it)| {
            it.is_copied
                && matches!(it.stage, Stage::Queued | Stage::Sending | Stage::Rendezvous)
                && !it.is_abandoned
        });
        let replays = self.suspended.iter().chain(&self.backlog).copied().filter(|&id| {
            let link = &self.links[id as usize];
            match link.journal.as_ref().map(|journal| journal.phase) {
                Some(Phase::Open) => link.frames.iter().any(OutboundFrame::is_replay),
                Some(_) => link.keeps_operations(),
                None => false,
            }
        });
        unsent.map(|(_, request)| request.link).chain(replays)
    }

    /// Those, and the ones with an answer that a peer counts on.
    fn owing_links(&self) -> Vec<LaneId> {
        let has_answer =
            |&id: &LaneId| self.links[id as usize].frames.iter().any(OutboundFrame::is_answer);
        let answers = self.backlog.iter().copied().filter(has_answer);
        let mut links: Vec<_> = self.links_with_injects().chain(answers).collect();
        links.sort_unstable();
        links.dedup();
        links
    }

    /// Whether closing now could lose something that the program takes to be sent.
    fn would_lose(&mut self) -> bool {
        self.links_with_injects().next().is_some()
            || (0..self.links.len() as LaneId).any(|id| {
                let link = &self.links[id as usize];
                let is_counted_on =
                    link.journal.as_ref().is_some_and(|it| !it.keeps || link.keeps_operations());
                link.up && is_counted_on && self.transport.departed(id) != self.transport.taken(id)
            })
    }

    /// A number that changes when anything leaves. A peer that sends without end must not keep us here.
    fn departures(&mut self) -> (usize, u32) {
        let remote = (0..).zip(&self.links).filter(|(_, link)| {
            link.journal.as_ref().is_some_and(|it| !it.keeps) || link.keeps_operations()
        });
        let marks =
            remote.fold(0_u32, |sum, (id, _)| sum.wrapping_add(self.transport.departed(id)));
        (self.requests.len(), marks)
    }

    /// Sends what was injected, for as long as peers keep taking it. It fails if some may be lost.
    pub fn flush(&mut self) -> Result {
        self.linger(PATIENCE)
    }

    fn linger(&mut self, patience: Duration) -> Result {
        // At exit, buffers that are still posted may be gone, so progress is made only if it must be.
        self.transport.flush();
        self.attention.loss = None;
        let began = self.transport.now();
        let (mut last_move, mut last_wakeup, mut last_look) = (began, began, began);
        let (mut departures, mut wakeups) = (None, 0);
        let mut owing = self.owing_links();
        while self.is_enabled() && !(owing.is_empty() && self.transport.is_drained()) {
            let now = self.transport.now();
            if now - last_look > PAUSES.1 {
                last_look = now;
                if departures.replace(self.departures()) != departures {
                    last_move = last_look;
                }
            }
            let stalled = now - last_move;
            if stalled > PATIENCE && !self.would_lose() {
                break;
            } else if stalled > patience {
                log::warn!(
                    "giving up on data that is unsent: a peer took nothing for {patience:?}"
                );
                return Err(Error::TimedOut);
            }
            // Back off, since a whole job may be waking the same peer.
            let up = (0..).zip(&self.links).filter(|(_, link)| link.up).map(|(id, _)| id);
            let wakeable = if owing.is_empty() { up.collect() } else { owing };
            let interval = PAUSES.1.max(stalled / 2 / wakeable.len().max(1) as u32);
            if stalled.min(now - last_wakeup) >= interval && !wakeable.is_empty() {
                self.transport.wake_peer(wakeable[wakeups % wakeable.len()]);
                (last_wakeup, wakeups) = (now, wakeups + 1);
            }
            self.transport.force_poll();
            self.step();
            owing = self.owing_links();
            if !(owing.is_empty() && self.transport.is_drained()) {
                blocking::sleep((stalled / 16).clamp(PAUSES.0, PAUSES.1));
            }
        }
        self.attention.loss.take().map_or(Ok(()), Err)
    }

    /// The last thing that a worker does. Operations in flight get no completion.
    pub fn close(&mut self) -> Result {
        self.leave_fast_paths();
        self.attention.closing = true;
        self.connection = Connection::Ended;
        // A send that has been taken whole may have arrived already, and then it completes.
        let unfinished = self.requests.iter_mut().filter(|(_, it)| it.stage != Stage::Leaving);
        unfinished.for_each(|(_, request)| request.sender = NO_SENDER);
        (0..self.contexts.len() as u16).for_each(|index| self.remove_receiver(index));
        self.release_answers();
        let flushed = self.flush();
        self.settle_links(true);
        self.senders.clear();
        self.report();
        flushed
    }

    /// The process is exiting with the endpoint open.
    pub fn prepare_for_exit(&mut self) {
        self.attention.closing = true;
        self.release_answers();
        let _ = self.linger(PATIENCE_AT_EXIT);
        self.attention.closing = false;
        self.report();
    }

    /// Ends everything in flight after a panic, as far as what is left of the worker allows.
    pub fn fail(&mut self) {
        fn attempt(step: impl FnOnce()) {
            let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(step));
        }
        self.attention.closing = true;
        attempt(|| self.leave_fast_paths());
        for id in 0..self.links.len() as LaneId {
            if self.links[id as usize].name.is_some() {
                attempt(|| self.cut(id, Error::Panicked));
            }
        }
        for index in 0..self.contexts.len() as u16 {
            attempt(|| self.context(index).iter().for_each(|c| c.receiver.shut_if_alone()));
            attempt(|| self.remove_receiver(index));
        }
        log::error!("{}", Error::Panicked);
    }

    /// Prints the statistics, once, if they are wanted.
    pub fn report(&mut self) {
        let first = !std::mem::replace(&mut self.attention.reported, true);
        if first
            && self.is_enabled()
            && selvedge_process::settings::switch("SELVEDGE_STATS") == Some(true)
        {
            let mut statistics = self.statistics.clone();
            self.links.iter().for_each(|link| statistics.add(link.limits.name, &link.counts));
            statistics.print();
        }
    }
}
