//! The one background thread. It does what cannot wait for a program that has gone off to compute:
//! answering a peer that dials, and sending what was gathered or queued.
//!
//! It sleeps without a timeout unless some client has asked for a callback lately. With no client it
//! holds no descriptor, so a program that has closed everything may close every descriptor too.
//!
//! A Rust program that awaits has a second thread of the same kind, which wakes its tasks. A waker is the
//! program's own code, and must not be able to hold up the first.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime,
};

use crate::clock::rough_nanos;
use crate::thread::ThreadClock;
pub use crate::thread::spawn;
use crate::{Descriptor, PerProcess, blocking, locked, sync};

/// The longest wait for a requested callback: a millisecond, less the time that waking takes.
pub const TICK: Duration = Duration::from_micros(800);
/// Ticks go on this long after the last request, so that a busy client need not wake the thread. Each costs the
/// program's core about as much as a wake-up does.
const LINGER: Duration = TICK.saturating_mul(3);
/// The wait before trying again what has failed.
const RETRY: Duration = Duration::from_millis(100);
const WAKE_TOKEN: u64 = 0;

const QUIET: u8 = 0;
const WITHDRAWN: u8 = 1;
const DEFERRED: u8 = 2;
const REQUESTED: u8 = 3;
const SUMMONED: u8 = 4;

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
struct Request {
    how: AtomicU8,
    /// Its token is in [`Registry::asking`].
    is_listed: AtomicBool,
    /// When it last asked for the alarm, in rough nanoseconds.
    deferred_at: AtomicU64,
}

struct Entry {
    client: Weak<dyn Client>,
    request: Arc<Request>,
    due: Option<Instant>,
}

/// A round costs in proportion to the clients that it calls, however many are idle.
#[derive(Default)]
struct Registry {
    by_token: BTreeMap<u64, Entry>,
    last_token: u64,
    asking: Vec<u64>,
    /// The alarm will ring for some of those.
    is_alarm_set: bool,
    by_due: BTreeSet<(Instant, u64)>,
    /// Present while there is a client.
    files: Option<Arc<Files>>,
    has_thread: bool,
}

impl Registry {
    fn set_due(&mut self, token: u64, due: Option<Instant>) {
        let Some(entry) = self.by_token.get_mut(&token) else { return };
        if let Some(before) = std::mem::replace(&mut entry.due, due) {
            self.by_due.remove(&(before, token));
        }
        self.by_due.extend(due.map(|due| (due, token)));
    }
}

struct Files {
    epoll: Descriptor,
    wake: Descriptor,
    alarm: Descriptor,
}

impl Files {
    fn open() -> io::Result<Self> {
        let files = Self {
            epoll: Descriptor::open(|| epoll::create(epoll::CreateFlags::CLOEXEC))?,
            wake: Descriptor::open(|| eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK))?,
            alarm: Descriptor::open(|| {
                timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)
            })?,
        };
        let edge = EventFlags::IN | EventFlags::ET;
        for file in [&files.wake, &files.alarm] {
            epoll::add(&files.epoll, file, EventData::new_u64(WAKE_TOKEN), edge)?;
        }
        // The last wake-up may have gone to files that have since been closed.
        files.wake();
        Ok(files)
    }

    fn wake(&self) {
        let _ = rustix::io::write(&self.wake, &1_u64.to_ne_bytes());
    }

    /// Has the thread wake a [`TICK`] from now, in place of any earlier time.
    fn set_alarm(&self) {
        let it_value = Timespec { tv_sec: 0, tv_nsec: TICK.as_nanos() as _ };
        let once = Itimerspec { it_interval: Timespec::default(), it_value };
        let _ = timerfd_settime(&self.alarm, TimerfdTimerFlags::empty(), &once);
    }

    /// `epoll_wait` counts whole milliseconds, so the waiting is done by `ppoll`.
    fn wait(&self, timeout: Option<Duration>, ready_tokens: &mut Vec<u64>) -> io::Result<()> {
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        let mut ready = [PollFd::new(&self.epoll, PollFlags::IN)];
        if rustix::io::retry_on_intr(|| poll(&mut ready, timeout.as_ref()))? > 0 {
            let mut events = [MaybeUninit::uninit(); 64];
            let (events, _) = epoll::wait(&self.epoll, &mut events, Some(&Timespec::default()))?;
            ready_tokens.extend(events.iter().map(|event| { event.data }.u64()));
        }
        Ok(())
    }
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
        let (mut last_request, mut timeout) = (None, None);
        let (mut ready_tokens, mut tokens) = (Vec::new(), Vec::new());
        loop {
            ready_tokens.clear();
            self.wait(timeout, &mut ready_tokens);
            self.rounds.fetch_add(1, SeqCst);
            let now = Instant::now();
            let lingering = |last: Option<Instant>| last.is_some_and(|last| now - last < LINGER);
            // Cleared before the requests are read: one that comes later sees it, and wakes us.
            self.ticking.store(lingering(last_request), SeqCst);
            if self.choose(now, &mut tokens) {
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
            self.rounds.fetch_add(1, SeqCst);
            let tick = lingering(last_request).then_some(now + TICK);
            let due = locked(&self.registry).by_due.first().map(|&(due, _)| due);
            let next = due.into_iter().chain(tick).min();
            timeout = next.map(|next| next.saturating_duration_since(Instant::now()));
        }
    }

    fn wait(&self, timeout: Option<Duration>, ready_tokens: &mut Vec<u64>) {
        let openings = self.openings.load(SeqCst);
        let Some(files) = locked(&self.registry).files.clone() else {
            return sync::sleep_while(&self.openings, openings);
        };
        if let Err(error) = files.wait(timeout, ready_tokens) {
            drop(files);
            let _ = catch_unwind(AssertUnwindSafe(|| {
                log::error!("the service thread cannot wait: {error}");
            }));
            blocking::sleep(RETRY);
        }
    }

    /// Lists the clients that have asked for a callback, or are due one. True if any wants ticks.
    fn choose(&self, now: Instant, tokens: &mut Vec<(u64, Cause)>) -> bool {
        let Registry { by_token, asking, by_due, is_alarm_set, .. } = &mut *locked(&self.registry);
        let mut wants_ticks = false;
        *is_alarm_set = false;
        for token in asking.drain(..) {
            let Some(Entry { request, .. }) = by_token.get(&token) else { continue };
            request.is_listed.store(false, SeqCst);
            let how = request.how.swap(QUIET, SeqCst);
            wants_ticks |= how == REQUESTED;
            tokens.extend((how >= DEFERRED).then_some((token, Cause::Request)));
        }
        tokens.extend(by_due.range(..=(now, u64::MAX)).map(|&(_, token)| (token, Cause::Timer)));
        wants_ticks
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

/// A client's place with the service thread, given up on drop.
pub struct Registration {
    service: &'static Service,
    files: Arc<Files>,
    token: u64,
    request: Arc<Request>,
}

impl Registration {
    /// Starts the thread if this process has none yet. Keep the registration inside a [`crate::Lock`],
    /// which stops a forked child from using or dropping it.
    pub fn new(client: Weak<dyn Client>) -> io::Result<Self> {
        Self::with(SERVICE.get_or_init(Service::default), client)
    }

    /// The same, with the thread that wakes tasks. Its clients are not told of an exit.
    pub fn for_tasks(client: Weak<dyn Client>) -> io::Result<Self> {
        Self::with(
            WAKER.get_or_init(|| Service { wakes_tasks: true, ..Service::default() }),
            client,
        )
    }

    fn with(service: &'static Service, client: Weak<dyn Client>) -> io::Result<Self> {
        let registry = &mut *locked(&service.registry);
        let (files, request) = (service.start(registry)?, Arc::<Request>::default());
        registry.last_token += 1;
        registry
            .by_token
            .insert(registry.last_token, Entry { client, request: request.clone(), due: None });
        // So that asking never allocates.
        registry.asking.reserve(registry.by_token.len());
        Ok(Self { service, files, token: registry.last_token, request })
    }

    /// Asks for a callback within a [`TICK`].
    #[inline]
    pub fn request(&self) {
        self.ask(REQUESTED);
    }

    /// Asks for one callback, and starts no ticks: those of hundreds of processes would fill a host.
    pub fn summon(&self) {
        self.ask(SUMMONED);
    }

    #[inline]
    fn ask(&self, how: u8) {
        if self.request.how.load(Relaxed) != how {
            self.request.how.store(how, SeqCst);
            if !self.request.is_listed.load(SeqCst) {
                self.join_list();
            }
        }
    }

    #[cold]
    fn join_list(&self) {
        if !self.request.is_listed.swap(true, SeqCst) {
            locked(&self.service.registry).asking.push(self.token);
            if !self.service.ticking.swap(true, SeqCst) {
                self.files.wake();
            }
        }
    }

    /// Asks for a callback within a [`TICK`] of the last such call. A client that keeps making them, or that does
    /// the work itself, only has the alarm put off about once a tick, which costs its core less than waking the thread would.
    #[inline]
    pub fn defer(&self) {
        let Request { how, is_listed, deferred_at } = &*self.request;
        if how.load(Relaxed) > DEFERRED {
            return;
        }
        how.store(DEFERRED, SeqCst);
        let age = rough_nanos().wrapping_sub(deferred_at.load(Relaxed));
        if !is_listed.load(SeqCst) || age > TICK.as_nanos() as u64 / 8 * 7 {
            self.set_alarm();
        }
    }

    #[cold]
    fn set_alarm(&self) {
        self.request.deferred_at.store(rough_nanos(), Relaxed);
        let mut registry = locked(&self.service.registry);
        if !self.request.is_listed.swap(true, SeqCst) {
            registry.asking.push(self.token);
        }
        // Another client's callback is not put off.
        if !std::mem::replace(&mut registry.is_alarm_set, true) || registry.asking.len() == 1 {
            self.files.set_alarm();
        }
    }

    /// Takes back what [`Registration::defer`] asked for, because the client has done the work itself.
    #[inline]
    pub fn withdraw(&self) {
        if self.request.how.load(Relaxed) == DEFERRED {
            self.request.how.store(WITHDRAWN, Relaxed);
        }
    }

    /// Asks for a callback whenever `fd` gets input or finishes connecting.
    pub fn watch(&self, fd: impl AsFd) -> io::Result<()> {
        self.watch_for(fd, EventFlags::IN | EventFlags::OUT)
    }

    /// Asks for a callback whenever `fd` gets input. [`Registration::watch`] would also wake the
    /// thread each time that the other end of a Unix socket reads.
    pub fn watch_for_input(&self, fd: impl AsFd) -> io::Result<()> {
        self.watch_for(fd, EventFlags::IN)
    }

    /// Asks for a callback when the other end of `socket` closes.
    pub fn watch_for_hang_up(&self, socket: impl AsFd) -> io::Result<()> {
        self.watch_for(socket, EventFlags::RDHUP)
    }

    /// Asks for callbacks for as long as `fd` is readable.
    pub fn watch_while_readable(&self, fd: impl AsFd) -> io::Result<()> {
        Ok(epoll::add(&self.files.epoll, fd, EventData::new_u64(self.token), EventFlags::IN)?)
    }

    fn watch_for(&self, fd: impl AsFd, edges: EventFlags) -> io::Result<()> {
        let token = EventData::new_u64(self.token);
        Ok(epoll::add(&self.files.epoll, fd, token, edges | EventFlags::ET)?)
    }

    /// Ends a watch.
    pub fn unwatch(&self, fd: impl AsFd) {
        let _ = epoll::delete(&self.files.epoll, fd);
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let mut registry = locked(&self.service.registry);
        registry.set_due(self.token, None);
        registry.by_token.remove(&self.token);
        if registry.by_token.is_empty() {
            registry.files = None;
            drop(registry);
            // The files must be closed when this returns, and the thread may be asleep on them.
            self.files.wake();
            self.service.thread.wait_while_it_runs(|| Arc::strong_count(&self.files) == 1);
        }
    }
}
