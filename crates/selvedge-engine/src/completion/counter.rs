//! Counters, and actions that wait for one to reach a threshold.

use std::cell::Cell;
use std::collections::{BTreeMap, VecDeque};
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use selvedge_process::blocking::{self, Step};
use selvedge_process::{Lock, PerProcess};

use super::drivers::Drivers;
use super::{Attachment, Progress};
use crate::{Error, Result};

type Action = Box<dyn FnOnce() + Send>;

/// A counter moves while its endpoint is locked, and an action may want that endpoint. So actions wait
/// here until a call is on its way out.
#[derive(Default)]
struct Due {
    actions: Lock<VecDeque<Action>>,
    /// Held while they run, which keeps them in order.
    running: Lock<()>,
}

static DUE: PerProcess<Due> = PerProcess::new();
static ANY_DUE: AtomicBool = AtomicBool::new(false);
thread_local!(static IS_NAP_DUE: Cell<bool> = const { Cell::new(false) });

/// Has [`run_due_actions`] run `action`.
pub(crate) fn run_when_unlocked(action: Action) {
    if let Ok(mut due) = DUE.get_or_init(Due::default).actions.lock() {
        due.push_back(action);
        ANY_DUE.store(true, SeqCst);
    }
}

/// Has this thread's [`run_due_actions`] sleep for a moment.
pub(crate) fn nap_when_unlocked() {
    IS_NAP_DUE.set(true);
    ANY_DUE.store(true, SeqCst);
}

/// Call with no lock held.
#[inline(always)]
pub(crate) fn run_due_actions() {
    #[cold]
    fn run() {
        let due = DUE.get_or_init(Due::default);
        while ANY_DUE.load(SeqCst)
            && let Some(_running) = due.running.try_lock()
        {
            ANY_DUE.store(false, SeqCst);
            while let Some(action) = due.actions.lock().ok().and_then(|mut due| due.pop_front()) {
                action();
            }
        }
        if IS_NAP_DUE.take() {
            selvedge_process::blocking::sleep(Duration::from_micros(100));
        }
    }
    if ANY_DUE.load(Relaxed) {
        run();
    }
}

/// Counts successes and failures.
pub struct Counter {
    value: AtomicU64,
    errors: AtomicU64,
    /// The lowest threshold that an action waits for.
    next_threshold: AtomicU64,
    /// The sum when [`Counter::try_wait`] or a read last saw it.
    seen: AtomicU64,
    drivers: Arc<Drivers>,
    actions: Lock<Actions>,
}

#[derive(Default)]
struct Actions {
    waiting: BTreeMap<Place, Action>,
    arrivals: u64,
}

/// Where an action waits: by its threshold, then by its arrival.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place(u64, u64);

impl Counter {
    /// A counter at zero. Only a `waitable` one lets its endpoints' threads sleep; others spin.
    pub fn new(waitable: bool) -> Arc<Self> {
        Arc::new(Self {
            value: AtomicU64::new(0),
            errors: AtomicU64::new(0),
            next_threshold: AtomicU64::new(u64::MAX),
            seen: AtomicU64::new(0),
            drivers: Drivers::new(waitable),
            actions: Lock::default(),
        })
    }

    pub(crate) fn is_waitable(&self) -> bool {
        self.drivers.may_sleep()
    }

    /// Has reads and waits drive `driver`.
    pub fn attach(&self, driver: Arc<dyn Progress>) -> Result<Attachment> {
        self.drivers.attach(driver)
    }

    /// The successes and the failures, with no progress made.
    pub fn peek(&self) -> (u64, u64) {
        (self.value.load(SeqCst), self.errors.load(SeqCst))
    }

    fn sum(&self) -> u64 {
        let (value, errors) = self.peek();
        value.wrapping_add(errors)
    }

    fn progress(&self) {
        self.drivers.progress(&|| self.sum() != self.seen.load(Relaxed));
        self.seen.store(self.sum(), Relaxed);
    }

    /// Makes progress, and returns the successes.
    pub fn read(&self) -> u64 {
        self.progress();
        self.value.load(Acquire)
    }

    /// Makes progress, and returns the failures.
    pub fn errors(&self) -> u64 {
        self.progress();
        self.errors.load(Acquire)
    }

    #[inline(never)]
    pub(crate) fn count(&self) {
        self.value.fetch_add(1, SeqCst);
        self.moved();
    }

    pub(crate) fn count_error(&self) {
        self.errors.fetch_add(1, SeqCst);
        self.moved();
    }

    fn moved(&self) {
        if self.sum() >= self.next_threshold.load(SeqCst) {
            self.release_actions();
        }
        self.drivers.wake();
    }

    #[cold]
    fn release_actions(&self) {
        let Ok(mut actions) = self.actions.lock() else { return };
        let actions = &mut actions.waiting;
        while let Some(first) = actions.first_entry().filter(|first| first.key().0 <= self.sum()) {
            if let Ok(mut due) = DUE.get_or_init(Due::default).actions.lock() {
                due.push_back(first.remove());
                ANY_DUE.store(true, SeqCst);
            } else {
                break;
            }
        }
        let next = actions.first_key_value().map_or(u64::MAX, |(place, _)| place.0);
        self.next_threshold.store(next, SeqCst);
    }

    fn change(&self, change: impl FnOnce()) {
        change();
        self.moved();
        run_due_actions();
    }

    /// Adds to the successes.
    pub fn add(&self, count: u64) {
        self.change(|| _ = self.value.fetch_add(count, SeqCst));
    }

    /// Sets the successes.
    pub fn set(&self, value: u64) {
        self.change(|| self.value.store(value, SeqCst));
    }

    /// Adds to the failures.
    pub fn add_errors(&self, count: u64) {
        self.change(|| _ = self.errors.fetch_add(count, SeqCst));
    }

    /// Sets the failures.
    pub fn set_errors(&self, value: u64) {
        self.change(|| self.errors.store(value, SeqCst));
    }

    /// Runs `action`, with no lock held, once successes and failures add up to `threshold`. Actions run
    /// in order of threshold, then of arrival.
    pub fn when(&self, threshold: u64, action: Box<dyn FnOnce() + Send>) -> Result<Place> {
        let mut actions = self.actions.lock()?;
        actions.arrivals += 1;
        let place = Place(threshold, actions.arrivals);
        actions.waiting.insert(place, action);
        self.next_threshold.fetch_min(threshold, SeqCst);
        drop(actions);
        self.change(|| ());
        Ok(place)
    }

    /// Drops the action that waits at `place`, or returns false if its time has come.
    pub fn withdraw(&self, place: Place) -> bool {
        self.actions.lock().is_ok_and(|mut actions| actions.waiting.remove(&place).is_some())
    }

    /// Blocks until the successes reach `threshold`. It gives [`Error::Available`] if the failures
    /// change meanwhile, [`Error::Interrupted`] after a signal handler, or [`Error::TimedOut`].
    pub fn wait(&self, threshold: u64, timeout: Option<Duration>) -> Result {
        blocking::wait(self.waiting(threshold, timeout))
    }

    /// The steps of [`Counter::wait`].
    pub fn waiting(
        &self,
        threshold: u64,
        timeout: Option<Duration>,
    ) -> impl FnMut(bool) -> Step<Result> {
        let ((_, errors), is_reached) = (self.peek(), move || self.peek().0 >= threshold);
        let mut step =
            self.drivers.waiting(timeout, move || is_reached() || self.peek().1 != errors);
        move |was_interrupted| {
            let outcome = |()| if is_reached() { Ok(()) } else { Err(Error::Available) };
            step(was_interrupted).map_break(|waited| waited.and_then(outcome))
        }
    }

    /// The descriptor to block on after [`Counter::try_wait`]. The counter owns it.
    pub fn wait_fd(&self) -> Result<RawFd> {
        self.drivers.sleeper().map(|sleeper| sleeper.descriptor())
    }

    /// Prepares to block. [`Error::Again`] means that the counter has moved since it was last read.
    pub fn try_wait(&self) -> Result {
        let seen = self.seen.load(Relaxed);
        self.progress();
        if self.drivers.arm(|| self.sum() != seen)? { Ok(()) } else { Err(Error::Again) }
    }
}
