//! The endpoints behind a queue or a counter: polling them, and sleeping until they have work.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use selvedge_process::Generation;
use selvedge_process::blocking::{self, Sleep, Step};
use selvedge_process::service::Registration;

use super::idle::{Idle, shares_its_core};
use super::sleeper::{Berths, Taken};
use super::spin::{self, Spin};
use super::{CompletionBatch, Group, Sleeper, run_due_actions};
use crate::{Error, FastPath, Result};

const NAP: Duration = Duration::from_millis(10);

/// Something that makes results when it is driven.
pub trait Progress: Send + Sync {
    /// Does what can be done without waiting, and says whether there was anything.
    fn progress(&self) -> bool;

    /// The same, for a reader that can take completions without their being queued.
    fn progress_into(&self, _batch: &mut CompletionBatch<'_>) -> bool {
        self.progress()
    }

    /// A way to drive it that a queue or counter may keep for good, without keeping anything else alive
    /// once it has closed.
    fn fast_path(self: Arc<Self>) -> Option<FastPath> {
        None
    }

    /// Has `sleeper` watch whatever signals work here. False means that there is work already.
    fn arm(&self, sleeper: &Arc<Sleeper>) -> bool;

    /// Has `sleeper` stop watching.
    fn forget(&self, _sleeper: &Arc<Sleeper>) {}
}

pub(super) struct Drivers {
    /// Whether the driver behind `fast_path` is the only one, so that a poll need not lock the group.
    is_alone: AtomicBool,
    /// That of the first driver to offer one.
    fast_path: OnceLock<FastPath>,
    idle: Idle,
    spin: Spin,
    /// Whether any sleeper may be waiting.
    is_awaited: AtomicBool,
    group: Group,
    /// The one whose descriptor the program has.
    sleeper: OnceLock<Arc<Sleeper>>,
    berths: Berths,
    waitable: bool,
    generation: Generation,
}

/// Keeps a driver attached until it is dropped.
pub struct Attachment {
    drivers: Arc<Drivers>,
    driver: Arc<dyn Progress>,
}

impl Drivers {
    pub fn new(waitable: bool) -> Arc<Self> {
        let generation = Generation::current();
        Arc::new(Self {
            is_alone: AtomicBool::new(false),
            fast_path: OnceLock::new(),
            idle: Idle::default(),
            spin: Spin::default(),
            is_awaited: AtomicBool::new(false),
            group: Group::default(),
            berths: Berths::default(),
            sleeper: OnceLock::new(),
            waitable,
            generation,
        })
    }

    /// Whether an endpoint that is enabled now must be able to wake whoever drives it.
    pub fn may_sleep(&self) -> bool {
        self.waitable || self.group.is_crowded()
    }

    pub fn attach(self: &Arc<Self>, driver: Arc<dyn Progress>) -> Result<Attachment> {
        if let Some(fast_path) = driver.clone().fast_path() {
            let _ = self.fast_path.set(fast_path);
        }
        self.update(&driver, true)?;
        Ok(Attachment { drivers: self.clone(), driver })
    }

    fn update(&self, driver: &Arc<dyn Progress>, is_added: bool) -> Result {
        self.group.update(driver, is_added, |only| {
            let fast_path = self.fast_path.get();
            let is_alone = only.zip(fast_path).is_some_and(|(only, way)| way.leads_to(only));
            self.is_alone.store(is_alone, Relaxed);
        })
    }

    /// Polls every driver, unless another thread is doing so. `satisfied` says whether the caller has
    /// what it came for, and the result whether there was anything to do.
    #[inline(never)]
    pub fn progress(&self, satisfied: &dyn Fn() -> bool) -> bool {
        self.progress_into(&mut CompletionBatch::none(), satisfied)
    }

    #[inline(always)]
    pub fn progress_into(
        &self,
        batch: &mut CompletionBatch<'_>,
        satisfied: impl FnOnce() -> bool,
    ) -> bool {
        let fast_path = self.fast_path.get().filter(|_| self.is_alone.load(Relaxed));
        let busy = fast_path.and_then(
            #[inline(always)]
            |fast_path| fast_path.drive(batch),
        );
        let busy = busy.unwrap_or_else(
            #[inline(always)]
            || batch.lend(|batch| self.drive_each(batch)),
        );
        self.idle.note(busy || satisfied());
        run_due_actions();
        busy
    }

    #[cold]
    fn drive_each(&self, batch: &mut CompletionBatch<'_>) -> bool {
        self.group.progress_into(batch)
    }

    /// See [`Idle::quiet_for`].
    pub fn quiet_for(&self) -> Option<u64> {
        self.idle.quiet_for()
    }

    #[inline(always)]
    pub fn check_process(&self) -> Result {
        if self.generation.is_current() { Ok(()) } else { Err(Error::Inherited) }
    }

    pub fn sleeper(&self) -> Result<&Arc<Sleeper>> {
        self.check_process()?;
        if let Some(sleeper) = self.sleeper.get() {
            return Ok(sleeper);
        }
        let sleeper = Sleeper::new()?;
        Ok(self.sleeper.get_or_init(|| sleeper))
    }

    /// Has a client take the place of the program's descriptor.
    pub fn add_client(&self, registration: Registration) -> Result {
        self.sleeper.set(Sleeper::client(registration)).map_err(|_| Error::State)?;
        self.signal()
    }

    pub fn dismiss_client(&self) {
        if let Some(sleeper) = self.sleeper.get() {
            sleeper.stop_waiting();
            self.group.forget(sleeper);
            sleeper.dismiss();
        }
    }

    #[inline(always)]
    pub fn wake(&self) {
        if self.is_awaited.load(SeqCst) {
            self.wake_each();
        }
    }

    #[cold]
    fn wake_each(&self) {
        self.is_awaited.store(false, SeqCst);
        self.berths.iter().chain(self.sleeper.get()).for_each(|sleeper| sleeper.wake());
    }

    /// Wakes blocked threads, and makes the program's descriptor readable even if nobody waits on it.
    pub fn signal(&self) -> Result {
        self.check_process()?;
        self.wake_each();
        self.sleeper.get().inspect(|sleeper| sleeper.signal());
        Ok(())
    }

    /// True if it is safe to block on the program's descriptor: `ready` is false, and will not change
    /// unheard.
    pub fn arm(&self, ready: impl Fn() -> bool) -> Result<bool> {
        Ok(self.arm_for(self.sleeper()?, &ready))
    }

    fn arm_for(&self, sleeper: &Arc<Sleeper>, ready: &dyn Fn() -> bool) -> bool {
        if ready() {
            return false;
        }
        self.idle.note_sleep();
        sleeper.begin_waiting();
        self.is_awaited.store(true, SeqCst);
        let armed = self.group.arm(sleeper);
        run_due_actions();
        armed && !ready()
    }

    /// Whether a wait that has polled in vain for so long should sleep.
    fn has_spun(&self, idle: Duration) -> bool {
        idle > spin::SHORTEST && (idle > self.spin.get() || shares_its_core())
    }

    /// Drives until `ready`.
    pub fn wait(&self, timeout: Option<Duration>, ready: impl Fn() -> bool) -> Result {
        blocking::wait(self.waiting(timeout, ready))
    }

    /// The steps of [`Drivers::wait`].
    pub fn waiting(
        &self,
        timeout: Option<Duration>,
        ready: impl Fn() -> bool,
    ) -> impl FnMut(bool) -> Step<Result> {
        let start = Instant::now();
        let deadline = timeout.and_then(|timeout| start.checked_add(timeout));
        let mut last_move = start;
        let mut berth: Option<Taken<'_>> = None;
        move |was_interrupted| {
            if let Err(error) = self.check_process() {
                return Step::Break(Err(error));
            }
            if berth.take().is_some() {
                self.spin.note_waking(last_move.elapsed());
            }
            let mut began = None;
            let now = loop {
                let has_moved = self.progress(&ready);
                if ready() {
                    return Step::Break(Ok(()));
                }
                let now = Instant::now();
                last_move = if has_moved { now } else { last_move };
                if was_interrupted {
                    return Step::Break(Err(Error::Interrupted));
                } else if deadline.is_some_and(|deadline| deadline <= now) {
                    return Step::Break(Err(Error::TimedOut));
                } else if self.has_spun(now - last_move) {
                    break now;
                } else if now - *began.get_or_insert(now) > spin::SHORTEST {
                    // However busy peers keep it, a signal or a cancellation must get in.
                    return Step::Continue(Sleep::NONE);
                }
            };
            let left = deadline.map(|deadline| deadline - now);
            berth = self.berths.take().ok();
            Step::Continue(match berth.as_ref().map(Taken::sleeper) {
                Some(sleeper) if self.arm_for(sleeper, &ready) => {
                    Sleep::on(sleeper.descriptor(), left)
                }
                Some(_) => {
                    (last_move, berth) = (now, None);
                    Sleep::NONE
                }
                // With no descriptor to sleep on, it looks now and then.
                None => Sleep::time(((now - start) / 4).min(NAP).min(left.unwrap_or(NAP))),
            })
        }
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        let _ = self.drivers.update(&self.driver, false);
    }
}
