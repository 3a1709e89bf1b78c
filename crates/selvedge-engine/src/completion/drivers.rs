//! The endpoints behind a queue or a counter: polling them, and sleeping until they have work.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use selvedge_process::{Generation, Lock};

use super::idle::Idle;
use super::{Outlet, Sleeper, run_due_actions};
use crate::{Error, Result, ShortCut};

/// A wait polls for this long before it sleeps, since waking costs about as much.
const SPIN: Duration = Duration::from_micros(15);
const NAP: Duration = Duration::from_millis(10);

/// Something that makes results when it is driven.
pub trait Progress: Send + Sync {
    /// Does what can be done without waiting, and says whether there was anything.
    fn progress(&self) -> bool;

    /// The same, for a reader that can take completions without their being queued.
    fn progress_into(&self, _outlet: &mut Outlet<'_>) -> bool {
        self.progress()
    }

    /// A way to drive it that a queue or counter may keep for good, without keeping anything else alive
    /// once it has closed.
    fn short_cut(self: Arc<Self>) -> Option<ShortCut> {
        None
    }

    /// Has `sleeper` watch whatever signals work here. False means that there is work already.
    fn arm(&self, sleeper: &Arc<Sleeper>) -> bool;

    /// Has `sleeper` stop watching.
    fn forget(&self, _sleeper: &Arc<Sleeper>) {}
}

#[derive(Default)]
struct List {
    drivers: Vec<Arc<dyn Progress>>,
    /// For each, how many attachments it has.
    uses: Vec<usize>,
}

pub(super) struct Drivers {
    /// Whether the driver behind `short_cut` is the only one, so that a poll need not lock the list.
    is_alone: AtomicBool,
    /// That of the first driver to offer one.
    short_cut: OnceLock<ShortCut>,
    idle: Idle,
    list: Lock<List>,
    pub sleeper: OnceLock<Arc<Sleeper>>,
    pub waitable: bool,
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
            short_cut: OnceLock::new(),
            idle: Idle::default(),
            list: Lock::default(),
            sleeper: OnceLock::new(),
            waitable,
            generation,
        })
    }

    pub fn attach(self: &Arc<Self>, driver: Arc<dyn Progress>) -> Result<Attachment> {
        let mut list = self.list.lock()?;
        match list.drivers.iter().position(|other| Arc::ptr_eq(other, &driver)) {
            Some(index) => list.uses[index] += 1,
            None => {
                list.drivers.push(driver.clone());
                list.uses.push(1);
            }
        }
        if let Some(short_cut) = driver.clone().short_cut() {
            let _ = self.short_cut.set(short_cut);
        }
        self.note_change(&list);
        if let Some(sleeper) = self.sleeper.get().filter(|sleeper| sleeper.is_waiting())
            && !driver.arm(sleeper)
        {
            sleeper.wake();
        }
        Ok(Attachment { drivers: self.clone(), driver })
    }

    fn note_change(&self, list: &List) {
        let is_alone = match (&list.drivers[..], self.short_cut.get()) {
            ([only], Some(short_cut)) => short_cut.leads_to(only),
            _ => false,
        };
        self.is_alone.store(is_alone, Relaxed);
    }

    /// Polls every driver, unless another thread is doing so. `satisfied` says whether the caller has
    /// what it came for.
    #[inline(never)]
    pub fn progress(&self, satisfied: &dyn Fn() -> bool) {
        self.progress_into(&mut Outlet::none(), satisfied);
    }

    #[inline(always)]
    pub fn progress_into(&self, outlet: &mut Outlet<'_>, satisfied: impl FnOnce() -> bool) {
        let short_cut = self.short_cut.get().filter(|_| self.is_alone.load(Relaxed));
        let busy = short_cut.and_then(
            #[inline(always)]
            |short_cut| short_cut.drive(outlet),
        );
        let busy = busy.unwrap_or_else(
            #[inline(always)]
            || outlet.lend(|outlet| self.drive_each(outlet)),
        );
        self.idle.note(busy || satisfied());
        run_due_actions();
    }

    #[cold]
    fn drive_each(&self, outlet: &mut Outlet<'_>) -> bool {
        let Some(list) = self.list.try_lock() else {
            // The thread that is polling may have lost its CPU to this one.
            std::thread::yield_now();
            return false;
        };
        list.drivers.iter().fold(false, |busy, driver| busy | driver.progress_into(outlet))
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
        Ok(self.sleeper.get_or_init(|| sleeper.into()))
    }

    #[inline(always)]
    pub fn wake(&self) {
        if let Some(sleeper) = self.sleeper.get() {
            sleeper.wake();
        }
    }

    /// True if it is safe to block on the sleeper: `ready` is false, and will not change unheard.
    pub fn arm(&self, ready: impl Fn() -> bool) -> Result<bool> {
        let sleeper = self.sleeper()?;
        if ready() {
            return Ok(false);
        }
        sleeper.begin_waiting();
        let armed = self.list.lock()?.drivers.iter().all(|driver| driver.arm(sleeper));
        run_due_actions();
        Ok(armed && !ready())
    }

    /// Drives until `ready`.
    pub fn wait(&self, timeout: Option<Duration>, ready: impl Fn() -> bool) -> Result {
        self.check_process()?;
        let start = Instant::now();
        let deadline = timeout.and_then(|timeout| start.checked_add(timeout));
        let mut round = None;
        loop {
            self.progress(&ready);
            if ready() {
                return Ok(());
            }
            let now = Instant::now();
            if deadline.is_some_and(|deadline| deadline <= now) {
                return Err(Error::TimedOut);
            }
            if now - start > SPIN {
                let Ok(sleeper) = self.sleeper() else {
                    // With no descriptor to sleep on, it looks now and then.
                    let left = deadline.map_or(NAP, |deadline| deadline - now);
                    std::thread::sleep(((now - start) / 4).min(NAP).min(left));
                    continue;
                };
                if let Some(round) = round {
                    sleeper.sleep(round, deadline, || self.arm(&ready))?;
                }
                round = Some(sleeper.round());
            }
        }
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        let Ok(mut list) = self.drivers.list.lock() else { return };
        if let Some(index) = list.drivers.iter().position(|d| Arc::ptr_eq(d, &self.driver)) {
            list.uses[index] -= 1;
            if list.uses[index] == 0 {
                list.uses.remove(index);
                list.drivers.remove(index);
                self.drivers.note_change(&list);
                self.drivers.sleeper.get().inspect(|sleeper| self.driver.forget(sleeper));
            }
        }
    }
}
