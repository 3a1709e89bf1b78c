//! The one background thread. It does what cannot wait for a program that has gone off to compute:
//! answering a peer that dials, and sending what was gathered or queued.
//!
//! It sleeps without a timeout unless some client has asked for a callback lately. With no client it
//! holds no descriptor, so a program that has closed everything may close every descriptor too.
//!
//! A Rust program that awaits has a second thread of the same kind, which wakes its tasks. A waker is the
//! program's own code, and must not be able to hold up the first.

mod files;
mod registration;
mod registry;

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use files::Files;
pub use registration::Registration;
use registry::Registry;

use crate::thread::ThreadClock;
pub use crate::thread::spawn;
use crate::{PerProcess, blocking, locked, sync};

/// The longest wait for a requested callback: a millisecond, less the time that waking takes.
pub const TICK: Duration = Duration::from_micros(800);
/// Ticks go on this long after the last request, so that a busy client need not wake the thread. Each costs the
/// program's core about as much as a wake-up does.
const LINGER: Duration = TICK.saturating_mul(3);
/// The wait before trying again what has failed.
const RETRY: Duration = Duration::from_millis(100);

/// Something that the service thread looks after.
pub trait Client: Send + Sync {
    /// Does pending work without blocking, and says how soon to call again. `is_ready` is true when a
    /// watched descriptor became ready.
    fn on_ready(&self, is_ready: bool) -> Option<Duration>;

    /// The same, when only the time that it last gave has come.
    fn on_timer(&self) -> Option<Duration> {
        self.on_ready(false)
    }

    /// The process is exiting with this client still open. This runs on a thread of ours, and the
    /// exit goes ahead without it if it sleeps for a second at a stretch.
    fn exiting(&self) {}
}

/// Why a client is called, the weightiest first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Cause {
    Input,
    Request,
    Timer,
}

#[derive(Default)]
struct Service {
    wakes_tasks: bool,
    ticking: AtomicBool,
    registry: Mutex<Registry>,
    /// Counts the times that the files were opened. With none open, the thread sleeps on this.
    openings: AtomicU32,
    /// Odd while the thread holds a client or the files.
    rounds: AtomicU64,
    thread: ThreadClock,
    /// A thread is in `exit`, and waits for the clients to be told.
    is_exiting: AtomicBool,
    /// The thread that tells them.
    exit_thread: ThreadClock,
    has_notified: AtomicBool,
}

static SERVICE: PerProcess<Service> = PerProcess::new();
static WAKER: PerProcess<Service> = PerProcess::new();

impl Service {
    /// The files, opened if need be. A start that fails, as for lack of descriptors, can be retried.
    fn start(&'static self, registry: &mut Registry) -> io::Result<Arc<Files>> {
        if let Some(files) = &registry.files {
            return Ok(files.clone());
        }
        let files = Arc::new(Files::open()?);
        if !registry.has_thread && self.wakes_tasks {
            spawn("selvedge-wake", || self.run())?;
            registry.has_thread = true;
        } else if !registry.has_thread {
            sync::prepare_heavy_fence();
            spawn("selvedge", || self.run())?;
            registry.has_thread = true;
            // SAFETY: a plain function of a library that is never unloaded.
            unsafe { libc::atexit(at_exit) };
        }
        self.openings.fetch_add(1, SeqCst);
        sync::wake_one(&self.openings);
        Ok(registry.files.insert(files).clone())
    }

    fn run(&'static self) {
        self.thread.take();
        ask_for_short_slices();
        let mut last_request = None;
        let (mut ready_tokens, mut tokens) = (Vec::new(), Vec::new());
        loop {
            ready_tokens.clear();
            self.wait(&mut ready_tokens);
            self.rounds.fetch_add(1, SeqCst);
            let now = Instant::now();
            let lingering = |last: Option<Instant>| last.is_some_and(|last| now - last < LINGER);
            // Cleared before the requests are read: one that comes later sees it, and wakes us.
            self.ticking.store(lingering(last_request), SeqCst);
            if locked(&self.registry).choose(now, &mut tokens) {
                last_request = Some(now);
                self.ticking.store(true, SeqCst);
            }
            tokens.extend(ready_tokens.iter().map(|&token| (token, Cause::Input)));
            tokens.sort_unstable();
            tokens.dedup_by_key(|(token, _)| *token);
            for (token, cause) in tokens.drain(..) {
                let again = self.call(token, |client| match cause {
                    Cause::Timer => client.on_timer(),
                    _ => client.on_ready(cause == Cause::Input),
                });
                locked(&self.registry).set_due(token, again.map(|delay| now + delay));
            }
            // On a thread of its own, since one client's last flush may need callbacks to another.
            if self.is_exiting.swap(false, SeqCst)
                && spawn("selvedge-exit", || self.notify_of_exit()).is_err()
            {
                self.notify_of_exit();
            }
            locked(&self.registry).tick = lingering(last_request).then_some(now + TICK);
            self.rounds.fetch_add(1, SeqCst);
        }
    }

    fn wait(&self, ready_tokens: &mut Vec<u64>) {
        let openings = self.openings.load(SeqCst);
        let mut registry = locked(&self.registry);
        let Some(files) = registry.files.clone() else {
            drop(registry);
            return sync::sleep_while(&self.openings, openings);
        };
        let may_sleep = registry.prepare_sleep();
        drop(registry);
        if let Err(error) = files.wait(may_sleep, ready_tokens) {
            drop(files);
            let _ = catch_unwind(AssertUnwindSafe(|| {
                log::error!("the service thread cannot wait: {error}");
            }));
            blocking::sleep(RETRY);
        }
    }

    /// One client's panic, or its logger's, must not end the service of the others.
    fn call(
        &self,
        token: u64,
        work: impl FnOnce(&dyn Client) -> Option<Duration>,
    ) -> Option<Duration> {
        let client = locked(&self.registry).by_token.get(&token)?.client.clone();
        catch_unwind(AssertUnwindSafe(|| work(&*client.upgrade()?))).unwrap_or(Some(RETRY))
    }

    fn notify_of_exit(&self) {
        self.exit_thread.take();
        let tokens: Vec<u64> = locked(&self.registry).by_token.keys().copied().collect();
        for token in tokens {
            self.call(token, |client| {
                client.exiting();
                None
            });
        }
        self.has_notified.store(true, SeqCst);
    }
}

/// `exit` may have been called by a signal handler, from anywhere in this library or in `malloc`. So
/// its thread allocates nothing, waits for no lock, and leaves the work to others.
extern "C" fn at_exit() {
    let Some(service) = SERVICE.get() else { return };
    if service.thread.is_ours() || service.exit_thread.is_ours() {
        return;
    }
    let was_told = std::cell::Cell::new(false);
    let is_done = || {
        if !was_told.get() {
            let Ok(registry) = service.registry.try_lock() else { return false };
            let Some(files) = &registry.files else { return true };
            service.is_exiting.store(true, SeqCst);
            files.wake();
            was_told.set(true);
        }
        service.has_notified.load(SeqCst)
    };
    sync::while_exiting(|| _ = service.exit_thread.wait_while_it_runs(is_done));
}

/// Runs `work`, and says whether the service thread has been asleep throughout.
pub fn sleeps_through(work: impl FnOnce()) -> bool {
    let round = || SERVICE.get().map_or(0, |service| service.rounds.load(SeqCst));
    let before = round();
    work();
    before % 2 == 0 && round() == before
}

/// Waits until the service thread has let go of the clients that it is calling, which may be all
/// that keeps their descriptors open. Call it with no lock held.
pub fn settle() {
    let Some(service) = SERVICE.get() else { return };
    let round = service.rounds.load(SeqCst);
    if round % 2 == 1 && !service.thread.is_ours() {
        service.thread.wait_while_it_runs(|| service.rounds.load(SeqCst) != round);
    }
}

/// Since Linux 6.12 a thread with a short slice pre-empts one that spins on the same core as soon as
/// it wakes. Older kernels ignore the request.
fn ask_for_short_slices() {
    // SAFETY: all zeroes is a valid `sched_attr`, and both calls are given its true size.
    unsafe {
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        let size = size_of_val(&attributes);
        if libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size, 0) == 0
            && attributes.sched_policy == libc::SCHED_OTHER as u32
        {
            attributes.sched_runtime = 100_000;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
}
