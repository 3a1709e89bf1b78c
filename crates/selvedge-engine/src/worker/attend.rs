//! Who drives a worker and when: the program, the service thread, and a wake-up.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use selvedge_process::service::{Client, TICK};
use selvedge_protocol::frame::kind;
use selvedge_transport::{LaneId, Lanes, Readiness};

use super::Worker;
use crate::{AddressVector, CompletionBatch, Error, Result, Sleeper};

/// How long a peer may take nothing before its service thread is asked to read for it.
const STALL: Duration = Duration::from_millis(100);
/// The same while the program is being refused. It doubles with each wake-up of the peer.
const REFUSED_STALL: Duration = Duration::from_millis(2);
const SOON: Duration = Duration::from_micros(100);
const LONGEST_INTERVAL: Duration = Duration::from_millis(32);

#[derive(Default)]
pub(super) struct Attention {
    /// The program has made progress since the service thread last came.
    polled: bool,
    /// Someone is counting on the transport's being armed, which progress undoes.
    armed: bool,
    may_sleep: bool,
    sleepers: Vec<Arc<Sleeper>>,
    /// Those that have the transport's descriptor. Adding it again costs the kernel a step for each link.
    watchers: Vec<Arc<Sleeper>>,
    /// The service thread sleeps on the transport, for automatic progress.
    watched: bool,
    /// The service thread will come back after this long without being asked.
    interval: Option<Duration>,
    /// Work has been started or done that those who sleep know nothing of.
    pub has_work: bool,
    /// Since when links that are behind have taken nothing, and how many of their peers have been woken.
    pub stall: Option<(Instant, usize)>,
    pub closing: bool,
    pub reported: bool,
    /// Why something that the program takes to be sent has been lost, since a flush began.
    pub loss: Option<Error>,
}

/// A run of refusals during which a link has not moved.
#[derive(Clone, Copy)]
pub(super) struct Refusals {
    /// A sum that changes when the link does.
    traffic: u64,
    since: Instant,
    patience: Duration,
}

impl<T: Lanes> Worker<T> {
    pub fn enable(&mut self, addresses: Arc<AddressVector>, client: Weak<dyn Client>) -> Result {
        if self.addresses.is_some() {
            return Err(Error::State);
        }
        let receiving = self.contexts.iter().flatten().map(|context| &context.member.bindings);
        let mut bindings = self.senders.iter().map(|(_, bindings)| bindings).chain(receiving);
        self.attention.may_sleep = self.options.may_block
            || self.options.auto_progress
            || bindings.any(|bindings| bindings.is_waitable());
        self.transport.enable(client, self.attention.may_sleep)?;
        self.addresses = Some(addresses);
        self.memory_reserve.hold();
        if self.options.auto_progress {
            self.ensure_callbacks();
        }
        self.introduce_addresses()
    }

    pub fn is_enabled(&self) -> bool {
        self.addresses.is_some()
    }

    pub(super) fn is_closing(&self) -> bool {
        self.attention.closing
    }

    /// Progress on the program's own thread.
    #[inline(always)]
    pub fn progress(&mut self, batch: &mut CompletionBatch<'_>) -> bool {
        self.attention.polled = true;
        self.sent.report(batch);
        let moved =
            match if self.is_behind() { Readiness::Unsure } else { self.transport.poll_ready() } {
                Readiness::Next { lane: link, kind, has_come } => {
                    kind == kind::MESSAGE && self.read_in_place_for_reader(link, batch)
                        || batch.lend(|batch| self.follow(link, kind, has_come, batch))
                }
                Readiness::Quiet => return false,
                Readiness::Unsure => batch.lend(|batch| self.take_turn(batch)),
            };
        if self.attention.armed {
            self.restore_wakeups();
        }
        moved
    }

    #[inline(never)]
    fn take_turn(&mut self, batch: &mut CompletionBatch<'_>) -> bool {
        if self.departures.len() > 0 {
            if !self.has_backlog() {
                return self.follow_departures(batch);
            }
            self.leave_fast_paths();
        }
        self.advance(batch)
    }

    /// Handles a frame for which the tightest fast path would not do.
    #[inline(never)]
    fn follow(
        &mut self,
        link: LaneId,
        next: u8,
        has_come: bool,
        batch: &mut CompletionBatch<'_>,
    ) -> bool {
        if !has_come {
            return next != kind::MESSAGE && self.read_in_place(link, next, batch);
        }
        self.read_in_place(link, next, batch) || self.act_on(link, batch)
    }

    /// Progress for nobody in particular.
    pub(super) fn step(&mut self) -> bool {
        self.leave_fast_paths();
        self.attention.has_work = true;
        self.advance(&mut CompletionBatch::none())
    }

    #[cold]
    fn restore_wakeups(&mut self) {
        if std::mem::take(&mut self.attention.watched) {
            self.transport.set_watched(false);
            self.ensure_callbacks();
        }
        self.rearm();
    }

    /// One thread has polled while another may be asleep.
    fn rearm(&mut self) {
        self.attention.sleepers.retain(|sleeper| sleeper.is_waiting());
        if !self.attention.sleepers.is_empty() {
            self.settle_links(true);
        }
        if self.is_behind() {
            self.unpark();
        }
        self.attention.has_work = false;
        if !self.attention.sleepers.is_empty() && !self.transport.arm() {
            self.attention.sleepers.drain(..).for_each(|sleeper| sleeper.wake());
        }
        self.attention.armed = self.attention.watched || !self.attention.sleepers.is_empty();
    }

    /// Has the queues that parked this endpoint poll it again.
    #[cold]
    fn unpark(&self) {
        let sleepers = self.attention.sleepers.iter();
        sleepers.filter(|sleeper| sleeper.is_parking()).for_each(|sleeper| sleeper.wake());
    }

    /// See [`crate::Progress::arm`].
    pub fn arm(&mut self, sleeper: &Arc<Sleeper>) -> bool {
        self.leave_fast_paths();
        if sleeper.is_parking() && (self.is_behind() || !self.attention.may_sleep) {
            return false;
        }
        let mut watched = self.attention.watchers.iter().any(|other| Arc::ptr_eq(other, sleeper));
        if !watched && self.transport.wait_descriptor().is_some_and(|fd| sleeper.watch(fd).is_ok())
        {
            self.attention.watchers.push(sleeper.clone());
            watched = true;
        }
        if !self.is_enabled() {
            return watched;
        }
        // What a receive or a read of the queue has made room for is sent only by progress.
        if !(self.credit_withheld.is_empty() && self.held_back.is_empty()) {
            self.step();
        }
        self.settle_links(true);
        if !self.attention.sleepers.iter().any(|other| Arc::ptr_eq(other, sleeper)) {
            self.attention.sleepers.push(sleeper.clone());
        }
        self.attention.armed = true;
        watched
            && self.attention.may_sleep
            && self.blocked_on_memory.is_empty()
            && self.transport.arm()
    }

    pub fn forget(&mut self, sleeper: &Arc<Sleeper>) {
        self.attention.sleepers.retain(|other| !Arc::ptr_eq(other, sleeper));
        self.attention.watchers.retain(|other| !Arc::ptr_eq(other, sleeper));
        self.transport.wait_descriptor().inspect(|&descriptor| sleeper.unwatch(descriptor));
    }

    /// Something waits to be done, and the program may go off to compute.
    pub(super) fn ensure_callbacks(&mut self) {
        if self.attention.interval.is_none() {
            self.attention.interval = Some(TICK);
            self.transport.remind();
        }
    }

    /// Work may have been started outside a round of progress, while another thread sleeps.
    #[inline(always)]
    pub fn note_unattended_work(&mut self) {
        if self.attention.armed {
            self.unpark();
            if self.attention.has_work {
                self.restore_wakeups();
            }
        }
    }

    /// The service thread's callback. Returns how soon to call it again.
    pub fn on_ready(&mut self) -> Option<Duration> {
        let (attended, before) =
            (std::mem::take(&mut self.attention.polled), self.attention.interval);
        self.attention.interval = Some(TICK);
        self.transport.force_poll();
        let moved = self.step() | (!attended && self.settle_links(true));
        let timer = self.run_timer();
        let waiting = self.wake_stalled_peer()
            || !(self.credit_withheld.is_empty() && self.held_back.is_empty())
            || self.is_behind() && self.options.auto_progress
            || before.is_some_and(|before| before < LONGEST_INTERVAL) && !self.retired.is_empty();
        let longer = before.map_or(TICK, |before| (2 * before).min(LONGEST_INTERVAL));
        let mut again = match moved && !attended {
            true => Some(SOON),
            false => waiting.then_some(longer),
        };
        if self.options.auto_progress {
            let watch = !attended && !moved && self.transport.arm();
            if std::mem::replace(&mut self.attention.watched, watch) != watch {
                self.transport.set_watched(watch);
            }
            if !watch {
                again = Some(if attended { 4 * TICK } else { Duration::ZERO });
            }
        }
        self.attention.interval = again;
        self.rearm();
        again.into_iter().chain(timer).chain(self.transport.on_callback()).min()
    }

    /// Refuses an operation for now. A caller that only retries must get through in the end.
    #[cold]
    pub(super) fn refuse(&mut self, id: LaneId) -> Result {
        let (link, now) = (&mut self.links[id as usize], self.transport.now());
        let traffic = link.counts.operations() + u64::from(link.unanswered);
        let fresh = Refusals { traffic, since: now, patience: REFUSED_STALL };
        let refusals =
            link.refusals.insert(link.refusals.filter(|it| it.traffic == traffic).unwrap_or(fresh));
        // The peer may be waiting, by other means, to hear that everything has been sent.
        if link.up && now - refusals.since > refusals.patience {
            (refusals.since, refusals.patience) = (now, (2 * refusals.patience).min(40 * STALL));
            self.transport.wake_peer(id);
        }
        if !self.step() {
            std::thread::yield_now();
        }
        Err(Error::Again)
    }

    /// Wakes one peer that has long taken nothing, and says whether any link is behind.
    fn wake_stalled_peer(&mut self) -> bool {
        let mut behind = self.backlog.iter().chain(&self.leaving).peekable();
        if behind.peek().is_none() {
            self.attention.stall = None;
            return false;
        }
        let now = self.transport.now();
        let (since, wakeups) = self.attention.stall.get_or_insert((now, 0));
        if let Some(&link) = behind.nth(*wakeups).filter(|_| now - *since > STALL) {
            *wakeups += 1;
            self.transport.wake_peer(link);
        }
        true
    }
}
