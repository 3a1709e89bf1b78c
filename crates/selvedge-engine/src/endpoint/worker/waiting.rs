//! Those who wait on a worker: threads that sleep, and the service thread, which stands in for a program
//! that is away.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use selvedge_process::service::{Client, TICK};
use selvedge_transport::Lanes;

use super::Worker;
use super::shift::Shift;
use crate::endpoint::heartbeat::{Activity, Heartbeat, Monitor, gap};
use crate::{AddressVector, Error, Options, Result, Sleeper};

const SOON: Duration = Duration::from_micros(100);
/// With traffic coming this close together, the service thread polls for this long before it sleeps, since
/// waking costs the program's core as much.
const CLOSE: Duration = Duration::from_micros(300);
const SPIN: Duration = Duration::from_micros(30);
/// How long it keeps looking for the rest of such traffic, where it has no other reason to stand in.
const LINGER: Duration = Duration::from_millis(4);
/// An operation that follows this many bytes of others, with no callback in between, shows a program to be back.
const RETURN_BYTES: usize = 256 << 10;
/// A send of more than this many bytes waits this long for its peer to call for them, which is a small part
/// of the time that they take.
const HASTENED: (usize, Duration) = (1 << 20, Duration::from_micros(40));
/// A peer that has been offered our bytes copies them by itself, and seldom calls for them. So the service thread only
/// looks in, less and less often, and stops once it has found no operation so many times.
const LOOKS_FOR_OFFERS: u8 = 12;
/// A thread does not sleep for this long after an offer, in which a peer that was asleep can wake. If that found us
/// asleep, it would make the whole copy alone, and then each would wake the other at every turn.
const AWAKE_AFTER_OFFER: Duration = Duration::from_micros(100);
const LONGEST_INTERVAL: Duration = Duration::from_millis(32);

#[derive(Default)]
pub(super) struct Waiters {
    /// Someone is counting on the network's being armed, which progress undoes.
    are_armed: bool,
    may_sleep: bool,
    /// The service thread makes progress whenever the program is away.
    stands_in: bool,
    /// It does so until no operation is left, since a peer is to call for the bytes of one.
    is_sending: bool,
    /// What is left of [`LOOKS_FOR_OFFERS`].
    looks_left: u8,
    /// When the last offer was made, if threads may sleep.
    offered_at: Option<Instant>,
    /// The last call that [`Worker::see_off`] waited for came in time.
    was_called: bool,
    /// What the program has done since its last callback.
    activity: Activity,
    /// When it last found something to do, and whether that came close behind something else.
    last_move: Option<(Instant, bool)>,
    sleepers: Vec<Arc<Sleeper>>,
    /// Those that have the network's descriptor. Adding it again costs the kernel a step for each lane.
    watchers: Vec<Arc<Sleeper>>,
    /// It sleeps on the network.
    is_watched: bool,
    /// The latest spell of that.
    shift: Shift,
}

impl Waiters {
    pub fn new(&Options { may_block, auto_progress, .. }: &Options) -> Self {
        Self { may_sleep: may_block || auto_progress, stands_in: auto_progress, ..Self::default() }
    }

    #[inline(always)]
    pub fn are_armed(&self) -> bool {
        self.are_armed
    }

    /// Whether a thread is blocked, or a queue that `is_read` has parked the endpoint.
    pub fn are_waiting(&self, is_read: bool) -> bool {
        self.sleepers.iter().any(|it| it.is_waiting() && (is_read || !it.is_parking()))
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
        if self.waiters.stands_in {
            self.peers.ensure_callbacks();
        }
        self.inbound.enable(&addresses)
    }

    /// From now on the service thread makes progress whenever the program is away.
    pub fn stand_in(&mut self) {
        self.waiters.stands_in = true;
        if self.is_enabled() {
            self.peers.network().remind();
        }
    }

    /// Follows an operation of `len` bytes, so that they move even if the program makes no other call.
    pub fn see_off(&mut self, len: usize) {
        let Some((token, requests)) = self.operations.take_announced(&self.peers) else {
            return self.note_post(len);
        };
        let Some(requests) = requests else {
            self.waiters.offered_at = self.waiters.may_sleep.then(|| self.peers.network().now());
            if std::mem::replace(&mut self.waiters.looks_left, LOOKS_FOR_OFFERS) == 0 {
                self.peers.network().schedule_callback(gap());
            }
            return;
        };
        if !std::mem::replace(&mut self.waiters.is_sending, true) {
            self.peers.network().remind();
        }
        if (requests == 1 || self.waiters.was_called) && len > HASTENED.0 {
            // Its announcement may be behind the last one's bytes.
            let behind = if requests == 1 { 0 } else { len.min(4 << 20) as u64 / 16 };
            let deadline = self.peers.network().now() + HASTENED.1 + Duration::from_nanos(behind);
            // Counted too, for a clock that stands still.
            for _ in 0..1000 {
                self.step();
                if !self.operations.awaits_call(token) || self.peers.network().now() > deadline {
                    break;
                }
            }
            self.waiters.was_called = !self.operations.awaits_call(token);
            self.peers.note_work();
        }
    }

    /// In a burst of long operations the lock is seldom free, so the service thread could not find out for itself.
    fn note_post(&mut self, len: usize) {
        let before = self.waiters.activity.posted;
        self.waiters.activity.posted = before.saturating_add(len);
        if before >= RETURN_BYTES {
            self.relieve();
        }
    }

    fn set_watched(&mut self, is_watched: bool) {
        if std::mem::replace(&mut self.waiters.is_watched, is_watched) != is_watched {
            if is_watched {
                self.waiters.shift = Shift::default();
            }
            self.inbound.set_away(is_watched);
            self.peers.network().set_watched(is_watched);
        }
    }

    /// The program is back. The service thread learns of that, and starts to look for its going again.
    fn relieve(&mut self) {
        if self.waiters.is_watched {
            self.set_watched(false);
            self.waiters.activity.has_returned = true;
            self.peers.network().schedule_callback(Duration::ZERO);
        }
    }

    /// The program has begun a full poll.
    #[inline(always)]
    pub(super) fn note_call(&mut self) {
        if self.waiters.is_watched {
            self.waiters.shift.begin_call(self.peers.network().now());
        }
    }

    /// A call has undone the arming, and `has_moved` something or not. One now and then leaves the service thread in
    /// the program's place.
    #[cold]
    pub(super) fn restore_wakeups(&mut self, has_moved: bool) {
        if !self.rearm() {
            self.peers.network().schedule_callback(Duration::ZERO);
        }
        if self.waiters.is_watched
            && self.waiters.shift.end_call(has_moved, self.peers.network().now(), gap())
        {
            self.relieve();
        }
    }

    /// One thread has polled while another may be asleep. False means that the service thread must not.
    fn rearm(&mut self) -> bool {
        self.waiters.sleepers.retain(|sleeper| sleeper.is_waiting());
        let is_awaited = self.waiters.is_watched || !self.waiters.sleepers.is_empty();
        if is_awaited {
            self.operations.settle(&mut self.peers, true);
        }
        if self.is_behind() {
            self.waiters.unpark();
        }
        self.peers.take_work();
        let is_armed = !is_awaited || !self.is_staging() && self.peers.network().arm();
        if !is_armed {
            self.waiters.wake_all();
        }
        self.waiters.are_armed = self.waiters.is_watched || !self.waiters.sleepers.is_empty();
        is_armed || !self.waiters.is_watched
    }

    /// See [`crate::Progress::arm`].
    pub fn arm(&mut self, sleeper: &Arc<Sleeper>) -> bool {
        self.leave_fast_paths();
        let must_poll = if sleeper.is_parking() {
            self.is_behind() || !self.waiters.may_sleep
        } else {
            self.relieve();
            self.has_just_offered()
        };
        if must_poll {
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
        self.waiters.may_sleep
            && self.inbound.blocked() == 0
            && !self.is_staging()
            && self.peers.network().arm()
    }

    fn has_just_offered(&mut self) -> bool {
        let (network, is_open) = (self.peers.network(), self.operations.len() > 0);
        self.waiters.offered_at.take_if(|at| !is_open || network.now() - *at > AWAKE_AFTER_OFFER);
        self.waiters.offered_at.is_some()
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
                self.restore_wakeups(false);
            }
        }
    }

    /// The service thread's callback, for a descriptor if it `has_input`. Returns how soon to call it again.
    pub fn on_ready(
        &mut self,
        monitor: &mut Monitor,
        heartbeat: &Heartbeat,
        has_input: bool,
    ) -> Option<Duration> {
        let activity = std::mem::take(&mut self.waiters.activity);
        let was_away = self.waiters.is_watched;
        let is_away =
            monitor.look_closely(heartbeat, activity, was_away, self.peers.network().now());
        let is_sending = self.review_sends();
        let stands_in = is_sending || self.waiters.stands_in;
        let before = self.peers.replace_interval(Some(TICK));
        self.set_watched(stands_in && is_away);
        self.peers.network().force_poll();
        self.inbound.take_awaited();
        let moved = self.step() | (is_away && self.operations.settle(&mut self.peers, true));
        let now = self.peers.network().now();
        if self.inbound.take_awaited() && self.waiters.is_watched {
            self.waiters.shift.note_served(now);
        }
        let is_needed = self.waiters.shift.take_help(now, gap()) || is_sending;
        if activity.has_returned || is_needed {
            monitor.review_worth(is_needed);
        }
        if self.peers.run_timer(now) {
            self.operations.settle(&mut self.peers, true);
            self.peers.network().flush();
        }
        let is_waiting = self.peers.wake_stalled_peer(now)
            || self.inbound.waits_for_program(&self.peers)
            || self.peers.is_any_held()
            || self.is_behind() && stands_in
            || before.is_some_and(|before| before < LONGEST_INTERVAL) && self.peers.has_retired();
        let longer = before.map_or(TICK, |before| (2 * before).min(LONGEST_INTERVAL));
        let last_move = &mut self.waiters.last_move;
        if moved && is_away {
            // A program that has just polled may be waiting for its core.
            let is_close =
                !monitor.has_polled() && last_move.is_some_and(|(at, _)| now - at < CLOSE);
            *last_move = Some((now, is_close));
        }
        let mut again =
            match last_move.filter(|_| is_away).map(|(at, is_close)| (now - at, is_close)) {
                // Input that a poll has left is not announced again.
                Some((quiet, is_close)) if is_close && quiet < SPIN || moved && stands_in => {
                    Some(Duration::ZERO)
                }
                Some((quiet, is_close)) if !stands_in && (moved || is_close && quiet < LINGER) => {
                    Some(quiet.max(SOON))
                }
                // The program may only just have gone.
                None if moved && !monitor.has_polled() => Some(gap()),
                _ => is_waiting.then_some(longer),
            };
        // Peers need not ring for a service thread that is about to look anyway.
        let is_spinning = again == Some(Duration::ZERO) && self.waiters.sleepers.is_empty();
        self.waiters.are_armed |= self.waiters.is_watched;
        if !is_spinning && !self.rearm() {
            again = Some(SOON);
        }
        self.peers.replace_interval(again);
        // A hang-up is reported once, and shows only after the input before it has been read.
        let timers = [
            self.peers.next_timer(now),
            self.peers.network().on_callback(),
            (has_input && !stands_in).then_some(TICK),
            (is_away && self.is_staging()).then_some(SOON),
        ];
        let again = again.into_iter().chain(timers.into_iter().flatten()).min();
        let is_in_vain = !stands_in && self.waiters.looks_left > 0;
        if is_in_vain {
            monitor.slow_down();
        }
        let looked_at = is_in_vain || stands_in && !is_away;
        monitor.plan(now, again, looked_at, moved && self.waiters.is_watched)
    }

    /// Whether a peer may yet call for the bytes of an operation.
    fn review_sends(&mut self) -> bool {
        let waiters = &mut self.waiters;
        match self.operations.take_announced(&self.peers) {
            Some((_, None)) => waiters.looks_left = LOOKS_FOR_OFFERS,
            Some(_) => waiters.is_sending = true,
            None => {}
        }
        if self.operations.len() == 0 {
            (waiters.is_sending, waiters.looks_left) =
                (false, waiters.looks_left.saturating_sub(1));
            return false;
        }
        waiters.is_sending || waiters.looks_left > 0
    }
}
