//! A worker under its lock, and everything that calls back into it.

use std::any::Any;
use std::ops::ControlFlow;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use scopeguard::ScopeGuard;
use selvedge_process::blocking::Sleepless;
use selvedge_process::service::{Client, TICK};
use selvedge_process::{Lock, blocking, locked};
use selvedge_protocol::Fingerprint;
use selvedge_transport::{Lanes, Network};

use super::heartbeat::{Heartbeat, Monitor};
use super::worker::{Flush, Worker};
use crate::address::Retire;
use crate::completion::run_due_actions;
use crate::inspect::{Inspect, View};
use crate::logging::Locked;
use crate::receive::{Holder, Matched, Whole};
use crate::region::Revoke;
use crate::{CompletionBatch, Error, Progress, Result, Sleeper};

pub(super) struct Core<T> {
    /// The service thread has news for whoever holds the lock.
    must_poll: AtomicBool,
    heartbeat: Heartbeat,
    monitor: Mutex<Monitor>,
    /// Callbacks in a row that found the lock taken.
    misses: AtomicU32,
    /// Empty once the endpoint has closed, whoever still holds the core.
    worker: Lock<Option<Worker<T>>>,
}

/// Runs `work` on the worker, unless it has closed. A panic may leave it half changed, and so ends it.
#[inline(always)]
fn enter<T: Lanes, R>(
    slot: &mut Option<Worker<T>>,
    work: impl FnOnce(&mut Worker<T>) -> R,
) -> Option<R> {
    let mut slot = scopeguard::guard(slot, wreck);
    let sleepless = Sleepless::new();
    let result = (**slot).as_mut().map(work);
    drop(sleepless);
    ScopeGuard::into_inner(slot);
    result
}

/// The lock guards nothing now but memory that a lane holds, for which any other caller would have to wait too.
#[cold]
#[inline(never)]
fn wreck<T: Lanes>(slot: &mut Option<Worker<T>>) {
    let _ = catch_unwind(AssertUnwindSafe(|| retry(|| slot.iter_mut().all(Worker::halt_all))));
    slot.iter_mut().for_each(Worker::fail);
    let _ = catch_unwind(AssertUnwindSafe(|| *slot = None));
}

/// How long to leave a lane that has not let go in all the time since `start`.
pub(super) fn pause_since(start: Instant) -> Duration {
    (start.elapsed() / 16).clamp(Duration::from_micros(20), Duration::from_millis(5))
}

/// Repeats `attempt`, with pauses, until it works.
pub(super) fn retry(mut attempt: impl FnMut() -> bool) {
    let mut start = None;
    while !attempt() {
        blocking::sleep(pause_since(*start.get_or_insert_with(Instant::now)));
    }
}

impl<T: Lanes> Core<T> {
    pub fn new(worker: Worker<T>) -> Self {
        Self {
            must_poll: AtomicBool::new(false),
            heartbeat: Heartbeat::new(),
            monitor: Mutex::default(),
            misses: AtomicU32::new(0),
            worker: Lock::new(Some(worker)),
        }
    }

    #[inline(always)]
    pub fn with<R>(&self, work: impl FnOnce(&mut Worker<T>) -> R) -> Result<R> {
        let result = enter(
            &mut *self.worker.lock()?,
            #[inline(always)]
            |worker| {
                worker.leave_fast_paths();
                let result = work(worker);
                worker.note_unattended_work();
                result
            },
        );
        run_due_actions();
        result.ok_or(Error::State)
    }

    /// Starts an operation. If its peer has no room, this makes way for it, or else for the peer's process.
    #[inline(always)]
    pub fn start(&self, work: impl FnOnce(&mut Worker<T>) -> Result) -> Result {
        let result = self.with(
            #[inline(always)]
            |worker| {
                let result = work(worker);
                worker.step_if_due();
                result
            },
        )?;
        if result == Err(Error::Again) {
            self.make_way();
        }
        result
    }

    #[cold]
    fn make_way(&self) {
        if self.with(Worker::is_stuck) == Ok(true) {
            std::thread::yield_now();
        }
    }

    /// Runs a fast path, if this thread can have the worker at no cost.
    #[inline(always)]
    pub fn try_fast(&self, work: impl FnOnce(&mut Worker<T>) -> bool) -> bool {
        let Some(mut guard) = self.worker.enter_if_favoured() else { return false };
        let done = enter(&mut guard, work).unwrap_or(false);
        drop(guard);
        if done {
            run_due_actions();
        }
        done
    }

    #[inline(always)]
    fn drive(&self, slot: &mut Option<Worker<T>>, batch: &mut CompletionBatch<'_>) -> bool {
        let moved = enter(
            slot,
            #[inline(always)]
            |worker| {
                if self.must_poll.load(Relaxed) {
                    selvedge_process::cold_path();
                    self.must_poll.store(false, Relaxed);
                    worker.peers.network().force_poll();
                }
                if self.heartbeat.beat() {
                    self.put_off_look(worker);
                }
                worker.progress(batch)
            },
        );
        moved.unwrap_or(false)
    }

    /// Spares a program that polls steadily the service thread's wake-ups.
    #[cold]
    #[inline(never)]
    fn put_off_look(&self, worker: &mut Worker<T>) {
        if self.heartbeat.is_time_to_put_off() {
            worker.peers.network().postpone_callback(|| {
                let is_retry = self.misses.load(Relaxed) > 0;
                (!is_retry)
                    .then(|| locked(&self.monitor).put_off(&self.heartbeat, Instant::now()))?
            });
        }
    }

    /// Sends what was injected. Between its steps it sleeps, with the lock released.
    pub fn flush(&self, patience: Duration) -> Result {
        let mut flush = self.with(|worker| worker.begin_flush(patience))?;
        loop {
            match self.with(|worker| worker.continue_flush(&mut flush))? {
                ControlFlow::Continue(pause) => blocking::sleep(pause),
                ControlFlow::Break(result) => return result,
            }
        }
    }

    /// Runs `work`, which asks memory back, and then sleeps with the lock released until lanes have let go of it.
    pub fn take_back<R>(&self, work: impl FnOnce(&mut Worker<T>) -> R) -> Result<R> {
        let (result, mut held) = self.with(|worker| {
            worker.peers.take_newly_held();
            (work(worker), worker.peers.take_newly_held())
        })?;
        if held.is_empty() {
            return Ok(result);
        }
        let mut review = |worker: &mut Worker<T>| {
            worker.review_held();
            held.retain(|&id| worker.peers.is_held(id));
            held.is_empty()
        };
        // An endpoint that has closed meanwhile holds nothing.
        retry(|| self.with(&mut review).unwrap_or(true));
        Ok(result)
    }

    /// Ends the worker, whatever it has yet to send, unless a lane has yet to let go. `last_look` sees it first.
    pub fn try_end(&self, last_look: impl FnOnce(&mut Worker<T>)) -> bool {
        let Ok(mut slot) = self.worker.lock() else { return true };
        let finish = |worker: &mut Worker<T>| worker.finish_closing().then(|| last_look(worker));
        let is_over = enter(&mut slot, finish) != Some(None);
        if is_over {
            let _sleepless = Sleepless::new();
            *slot = None;
        }
        drop(slot);
        run_due_actions();
        is_over
    }

    /// Runs `work` while no other thread can be serving a peer.
    pub fn exclusively<R>(&self, work: impl FnOnce() -> R) -> Result<R> {
        let result = self.worker.lock().map(|_held| (Sleepless::new(), work()).1);
        run_due_actions();
        Ok(result?)
    }
}

impl<T: Send> Locked for Core<T> {
    fn is_held_here(&self) -> bool {
        self.worker.is_held_here()
    }
}

/// A hold on an endpoint's lock that does not keep the endpoint open.
pub struct Gate(pub(super) Arc<Core<Network>>);

impl Gate {
    /// Runs `work` while no thread of this process is touching a region for a peer.
    pub fn exclusively<R>(&self, work: impl FnOnce() -> R) -> Result<R> {
        self.0.exclusively(work)
    }
}

/// A way to drive an endpoint that takes no indirect call.
pub struct FastPath(Arc<Core<Network>>);

impl FastPath {
    /// [`Progress::progress_into`], or `None` where that might have to wait for another thread.
    #[inline(always)]
    pub(crate) fn drive(&self, batch: &mut CompletionBatch<'_>) -> Option<bool> {
        Some(self.0.drive(&mut *self.0.worker.enter_if_favoured()?, batch))
    }

    pub(crate) fn leads_to(&self, driver: &Arc<dyn Progress>) -> bool {
        std::ptr::addr_eq(Arc::as_ptr(&self.0), Arc::as_ptr(driver))
    }
}

impl<T: Lanes + Send + 'static> Progress for Core<T> {
    fn progress(&self) -> bool {
        self.progress_into(&mut CompletionBatch::none())
    }

    fn progress_into(&self, batch: &mut CompletionBatch<'_>) -> bool {
        self.worker.lock_after_others().is_ok_and(|mut worker| self.drive(&mut worker, batch))
    }

    fn fast_path(self: Arc<Self>) -> Option<FastPath> {
        Arc::downcast(self as Arc<dyn Any + Send + Sync>).ok().map(FastPath)
    }

    fn arm(&self, sleeper: &Arc<Sleeper>) -> bool {
        let arm = |worker: &mut Worker<T>| {
            if !sleeper.is_parking() {
                self.heartbeat.note_sleep();
            }
            worker.arm(sleeper)
        };
        self.worker.lock().is_ok_and(|mut slot| enter(&mut slot, arm).unwrap_or(true))
    }

    fn forget(&self, sleeper: &Arc<Sleeper>) {
        if let Ok(mut slot) = self.worker.lock() {
            enter(&mut slot, |worker| worker.forget_sleeper(sleeper));
        }
    }
}

impl<T: Lanes + Send> Client for Core<T> {
    fn on_ready(&self, must_poll: bool) -> Option<Duration> {
        let Some(mut worker) = self.worker.try_lock() else {
            self.must_poll.fetch_or(must_poll, Relaxed);
            // On a crowded host the holder is waiting for a CPU, and eager retries would keep it from one.
            let doublings = self.misses.fetch_add(1, Relaxed).saturating_sub(3).min(8);
            return Some(TICK / 4 * (1 << doublings));
        };
        self.misses.store(0, Relaxed);
        let on_ready = |it: &mut Worker<T>| {
            it.on_ready(&mut locked(&self.monitor), &self.heartbeat, must_poll)
        };
        let again = enter(&mut worker, on_ready)?;
        drop(worker);
        run_due_actions();
        again
    }

    /// A program that polls keeps the lock's bias.
    fn on_timer(&self) -> Option<Duration> {
        let is_retry = self.misses.load(Relaxed) > 0;
        let pass =
            || locked(&self.monitor).pass(&self.heartbeat, self.worker.is_held(), Instant::now());
        (!is_retry).then(pass).flatten().or_else(|| self.on_ready(false))
    }

    fn exiting(&self) {
        let set_closing = |is_closing| {
            self.with(|Worker { inbound, peers, .. }| {
                let was_closing = inbound.is_closing();
                inbound.set_closing(peers, is_closing);
                was_closing
            })
        };
        let Ok(was_closing) = set_closing(true) else { return };
        let _ = self.flush(Flush::PATIENCE_AT_EXIT);
        let _ = set_closing(was_closing);
        let _ = self.with(Worker::report);
    }
}

impl<T: Lanes> Core<T> {
    /// Has `take` offer the worker a receive, which comes back unless that has taken it.
    fn offer(
        &self,
        mut matched: Option<Matched>,
        take: impl FnOnce(&mut Worker<T>, Option<Matched>) -> Option<Matched>,
    ) -> Option<Matched> {
        let Ok(mut slot) = self.worker.lock() else { return matched };
        enter(&mut slot, |worker| {
            matched = take(worker, matched.take());
            worker.note_unattended_work();
        });
        matched
    }
}

impl<T: Lanes + Send> Holder for Core<T> {
    fn hand_over(&self, token: u32, matched: Option<Matched>) -> Option<Matched> {
        self.offer(matched, |it, matched| it.inbound.hand_over(&mut it.peers, token, matched))
    }

    fn store(&self, whole: &mut Whole<'_>, matched: Matched) -> Option<Matched> {
        self.offer(Some(matched), |it, matched| {
            it.inbound.store_whole(&mut it.peers, whole, matched?)
        })
    }
}

impl<T: Lanes + Send> Revoke for Core<T> {
    fn revoke(&self, key: u64) {
        let Ok(Some(mut recall)) = self.take_back(|worker| worker.begin_recall(key)) else {
            return;
        };
        while let Ok(ControlFlow::Continue(pause)) = self.with(|it| it.continue_recall(&mut recall))
        {
            blocking::sleep(pause);
        }
    }

    fn expect_requests(&self) {
        let _ = self.with(Worker::stand_in);
    }
}

impl<T: Lanes + Send> Retire for Core<T> {
    fn retire(&self, name: Fingerprint) {
        let _ = self.with(|worker| worker.peers.retire(name));
    }
}

/// A program that polls loses the lock's bias to this, and has it back a thousand polls later.
impl<T: Lanes + Send> Inspect for Core<T> {
    fn inspect(&self, view: &mut View) -> bool {
        view.endpoint.polls = self.heartbeat.count();
        let Some(mut slot) = self.worker.lock_soon() else { return false };
        slot.iter_mut().for_each(|worker| worker.inspect(view));
        true
    }
}
