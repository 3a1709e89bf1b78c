//! Those who wait on a worker: threads that sleep, and the service thread.

use std::sync::{Arc, Weak};
use std::time::Duration;

use selvedge_process::service::{Client, TICK};
use selvedge_transport::Lanes;

use super::Worker;
use crate::{AddressVector, Error, Options, Result, Sleeper};

const SOON: Duration = Duration::from_micros(100);
const LONGEST_INTERVAL: Duration = Duration::from_millis(32);

#[derive(Default)]
pub(super) struct Waiters {
    /// The program has made progress since the service thread last came.
    has_polled: bool,
    /// Someone is counting on the network's being armed, which progress undoes.
    are_armed: bool,
    may_sleep: bool,
    auto_progress: bool,
    sleepers: Vec<Arc<Sleeper>>,
    /// Those that have the network's descriptor. Adding it again costs the kernel a step for each lane.
    watchers: Vec<Arc<Sleeper>>,
    /// The service thread sleeps on the network, for automatic progress.
    is_watched: bool,
}

impl Waiters {
    pub fn new(&Options { may_block, auto_progress, .. }: &Options) -> Self {
        Self { may_sleep: may_block || auto_progress, auto_progress, ..Self::default() }
    }

    #[inline(always)]
    pub fn note_poll(&mut self) {
        self.has_polled = true;
    }

    #[inline(always)]
    pub fn are_armed(&self) -> bool {
        self.are_armed
    }

    pub fn wake_all(&mut self) {
        self.sleepers.drain(..).for_each(|sleeper| sleeper.wake());
    }

    /// Has the queues that parked this endpoint poll it again.
    #[cold]
    fn unpark(&self) {
        self.sleepers.iter().filter(|sleeper| sleeper.is_parking()).for_each(|it| it.wake());
    }
}

impl<T: Lanes> Worker<T> {
    pub fn enable(&mut self, addresses: Arc<AddressVector>, client: Weak<dyn Client>) -> Result {
        if self.is_enabled() {
            return Err(Error::State);
        }
        self.waiters.may_sleep |= self.operations.is_waitable() || self.inbound.is_waitable();
        self.peers.network().enable(client, self.waiters.may_sleep)?;
        self.peers.set_addresses(addresses.clone());
        if self.waiters.auto_progress {
            self.peers.ensure_callbacks();
        }
        self.inbound.enable(&addresses)
    }

    #[cold]
    pub(super) fn restore_wakeups(&mut self) {
        if std::mem::take(&mut self.waiters.is_watched) {
            self.peers.network().set_watched(false);
            self.peers.ensure_callbacks();
        }
        self.rearm();
    }

    /// One thread has polled while another may be asleep.
    fn rearm(&mut self) {
        self.waiters.sleepers.retain(|sleeper| sleeper.is_waiting());
        if !self.waiters.sleepers.is_empty() {
            self.operations.settle(&mut self.peers, true);
        }
        if self.is_behind() {
            self.waiters.unpark();
        }
        self.peers.take_work();
        if !self.waiters.sleepers.is_empty() && !self.peers.network().arm() {
            self.waiters.wake_all();
        }
        self.waiters.are_armed = self.waiters.is_watched || !self.waiters.sleepers.is_empty();
    }

    /// See [`crate::Progress::arm`].
    pub fn arm(&mut self, sleeper: &Arc<Sleeper>) -> bool {
        self.leave_fast_paths();
        if sleeper.is_parking() && (self.is_behind() || !self.waiters.may_sleep) {
            return false;
        }
        let is_among = |others: &[Arc<Sleeper>]| others.iter().any(|it| Arc::ptr_eq(it, sleeper));
        if !is_among(&self.waiters.watchers) {
            if self.peers.network().wait_descriptor().is_none_or(|fd| sleeper.watch(fd).is_err()) {
                return false;
            }
            self.waiters.watchers.push(sleeper.clone());
        }
        if !self.is_enabled() {
            return true;
        }
        // What a receive or a read of the queue has made room for is sent only by progress.
        if self.inbound.waits_for_program(&self.peers) {
            self.step();
        }
        self.operations.settle(&mut self.peers, true);
        if !is_among(&self.waiters.sleepers) {
            self.waiters.sleepers.push(sleeper.clone());
        }
        self.waiters.are_armed = true;
        self.waiters.may_sleep && self.inbound.blocked() == 0 && self.peers.network().arm()
    }

    pub fn forget_sleeper(&mut self, sleeper: &Arc<Sleeper>) {
        self.waiters.sleepers.retain(|other| !Arc::ptr_eq(other, sleeper));
        self.waiters.watchers.retain(|other| !Arc::ptr_eq(other, sleeper));
        self.peers.network().wait_descriptor().inspect(|&descriptor| sleeper.unwatch(descriptor));
    }

    /// Work may have been started outside a round of progress, while another thread sleeps.
    #[inline(always)]
    pub fn note_unattended_work(&mut self) {
        if self.waiters.are_armed {
            self.waiters.unpark();
            if self.peers.take_work() {
                self.restore_wakeups();
            }
        }
    }

    /// The service thread's callback. Returns how soon to call it again.
    pub fn on_ready(&mut self) -> Option<Duration> {
        let is_attended = std::mem::take(&mut self.waiters.has_polled);
        let (before, auto_progress) =
            (self.peers.replace_interval(Some(TICK)), self.waiters.auto_progress);
        self.peers.network().force_poll();
        let moved = self.step() | (!is_attended && self.operations.settle(&mut self.peers, true));
        let now = self.peers.network().now();
        if self.peers.run_timer(now) {
            self.operations.settle(&mut self.peers, true);
            self.peers.network().flush();
        }
        let is_waiting = self.peers.wake_stalled_peer(now)
            || self.inbound.waits_for_program(&self.peers)
            || self.is_behind() && auto_progress
            || before.is_some_and(|before| before < LONGEST_INTERVAL) && self.peers.has_retired();
        let longer = before.map_or(TICK, |before| (2 * before).min(LONGEST_INTERVAL));
        let mut again =
            if moved && !is_attended { Some(SOON) } else { is_waiting.then_some(longer) };
        if auto_progress {
            let watch = !is_attended && !moved && self.peers.network().arm();
            if std::mem::replace(&mut self.waiters.is_watched, watch) != watch {
                self.peers.network().set_watched(watch);
            }
            if !watch {
                again = Some(if is_attended { 4 * TICK } else { Duration::ZERO });
            }
        }
        self.peers.replace_interval(again);
        self.rearm();
        let timer = self.peers.next_timer(now);
        again.into_iter().chain(timer).chain(self.peers.network().on_callback()).min()
    }
}
