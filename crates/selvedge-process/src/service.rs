//! The one background thread. It does what cannot wait for a program that has gone off to compute:
//! answering a peer that dials, and sending what was gathered or queued.
//!
//! It sleeps without a timeout unless some client has asked for a visit lately.

use std::collections::BTreeMap;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

pub use crate::thread::spawn;
use crate::{Descriptor, PerProcess};

/// The longest wait for a requested visit: a millisecond, less the time that waking takes.
pub const TICK: Duration = Duration::from_micros(800);
/// Ticks go on this long after the last request, so that a busy client need not wake the thread.
const LINGER: Duration = Duration::from_millis(20);
const WAKE_TOKEN: u64 = 0;

const QUIET: u8 = 0;
const WITHDRAWN: u8 = 1;
const REQUESTED: u8 = 2;
const SUMMONED: u8 = 3;

/// Something that the service thread looks after.
pub trait Client: Send + Sync {
    /// Does pending work without blocking, and says when to come again. `stirred` is true when a
    /// watched descriptor became ready.
    fn visit(&self, stirred: bool) -> Option<Duration>;

    /// The process is exiting with this client still open.
    fn exiting(&self);
}

struct Seat {
    client: Weak<dyn Client>,
    request: Arc<AtomicU8>,
    due: Option<Instant>,
}

struct Service {
    epoll: Descriptor,
    wake: Descriptor,
    ticking: AtomicBool,
    seats: Mutex<BTreeMap<u64, Seat>>,
    last_token: AtomicU64,
}

/// Empty until a start succeeds, so that one which fails for lack of descriptors can be retried.
static SERVICE: PerProcess<Mutex<Option<Arc<Service>>>> = PerProcess::new();

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Service {
    fn get() -> io::Result<Arc<Self>> {
        let mut slot = locked(SERVICE.get_or_init(Mutex::default));
        if let Some(service) = &*slot {
            return Ok(service.clone());
        }
        let service = Arc::new(Self {
            epoll: Descriptor::open(|| epoll::create(epoll::CreateFlags::CLOEXEC))?,
            wake: Descriptor::open(|| eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK))?,
            ticking: AtomicBool::new(false),
            seats: Mutex::default(),
            last_token: AtomicU64::new(WAKE_TOKEN),
        });
        let edge = EventFlags::IN | EventFlags::ET;
        epoll::add(&service.epoll, &service.wake, EventData::new_u64(WAKE_TOKEN), edge)?;
        let running = service.clone();
        spawn("selvedge", move || running.run())?;
        crate::lock::prepare_bias();
        // SAFETY: a plain function of a library that is never unloaded.
        unsafe { libc::atexit(at_exit) };
        Ok(slot.insert(service).clone())
    }

    fn run(&self) {
        ask_for_short_slices();
        let mut last_request = None;
        let mut timeout = None;
        let (mut stirred, mut visits) = (Vec::new(), Vec::new());
        loop {
            if let Err(error) = self.wait(timeout, &mut stirred) {
                return log::error!("the service thread stopped: {error}");
            }
            let now = Instant::now();
            let lingering = |last: Option<Instant>| last.is_some_and(|last| now - last < LINGER);
            // Cleared before the requests are read: one that comes later sees it, and wakes us.
            self.ticking.store(lingering(last_request), SeqCst);
            for (&token, seat) in locked(&self.seats).iter() {
                let request = seat.request.swap(QUIET, SeqCst);
                if matches!(request, WITHDRAWN | REQUESTED) {
                    last_request = Some(now);
                }
                let due = seat.due.is_some_and(|due| due <= now);
                if request >= REQUESTED || due || stirred.contains(&token) {
                    visits.push((token, seat.client.clone()));
                }
            }
            if lingering(last_request) {
                self.ticking.store(true, SeqCst);
            }
            for (token, client) in visits.drain(..) {
                let again = client.upgrade().and_then(|c| c.visit(stirred.contains(&token)));
                if let Some(seat) = locked(&self.seats).get_mut(&token) {
                    seat.due = again.map(|delay| now + delay);
                }
            }
            let tick = lingering(last_request).then_some(now + TICK);
            let next = locked(&self.seats).values().filter_map(|seat| seat.due).chain(tick).min();
            timeout = next.map(|next| next.saturating_duration_since(Instant::now()));
        }
    }

    /// `epoll_wait` counts whole milliseconds, so the waiting is done by `ppoll`.
    fn wait(&self, timeout: Option<Duration>, stirred: &mut Vec<u64>) -> io::Result<()> {
        stirred.clear();
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        let mut ready = [PollFd::new(&self.epoll, PollFlags::IN)];
        if rustix::io::retry_on_intr(|| poll(&mut ready, timeout.as_ref()))? > 0 {
            let mut events = [MaybeUninit::uninit(); 64];
            let (events, _) = epoll::wait(&self.epoll, &mut events, Some(&Timespec::default()))?;
            stirred.extend(events.iter().map(|event| { event.data }.u64()));
        }
        Ok(())
    }
}

extern "C" fn at_exit() {
    let Some(service) = SERVICE.get().and_then(|slot| locked(slot).clone()) else { return };
    let clients: Vec<_> = locked(&service.seats).values().map(|seat| seat.client.clone()).collect();
    clients.iter().filter_map(Weak::upgrade).for_each(|client| client.exiting());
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
pub struct Ticket {
    service: Arc<Service>,
    token: u64,
    request: Arc<AtomicU8>,
}

impl Ticket {
    /// Starts the thread if this process has none yet. Keep the ticket inside a [`crate::Lock`],
    /// which stops a forked child from using or dropping it.
    pub fn new(client: Weak<dyn Client>) -> io::Result<Self> {
        let service = Service::get()?;
        let token = service.last_token.fetch_add(1, Relaxed) + 1;
        let request = Arc::new(AtomicU8::new(QUIET));
        locked(&service.seats).insert(token, Seat { client, request: request.clone(), due: None });
        Ok(Self { service, token, request })
    }

    /// Asks for a visit within a [`TICK`].
    #[inline]
    pub fn request(&self) {
        self.ask(REQUESTED);
    }

    /// Asks for one visit, and starts no ticks: those of hundreds of processes would fill a host.
    pub fn summon(&self) {
        self.ask(SUMMONED);
    }

    #[inline]
    fn ask(&self, how: u8) {
        if self.request.load(Relaxed) != how {
            self.request.store(how, SeqCst);
            if !self.service.ticking.load(SeqCst) && !self.service.ticking.swap(true, SeqCst) {
                let _ = rustix::io::write(&self.service.wake, &1_u64.to_ne_bytes());
            }
        }
    }

    /// Takes back a request, because the client has done the work itself.
    #[inline]
    pub fn withdraw(&self) {
        if self.request.load(Relaxed) == REQUESTED {
            self.request.store(WITHDRAWN, Relaxed);
        }
    }

    /// Asks for a visit whenever `fd` gets input or finishes connecting.
    pub fn watch(&self, fd: impl AsFd) -> io::Result<()> {
        self.watch_for(fd, EventFlags::IN | EventFlags::OUT)
    }

    /// Asks for a visit whenever `fd` gets input. [`Ticket::watch`] would also wake the thread each
    /// time that the other end of a Unix socket reads.
    pub fn watch_for_input(&self, fd: impl AsFd) -> io::Result<()> {
        self.watch_for(fd, EventFlags::IN)
    }

    /// Asks for a visit when the other end of `socket` closes.
    pub fn watch_for_hang_up(&self, socket: impl AsFd) -> io::Result<()> {
        self.watch_for(socket, EventFlags::RDHUP)
    }

    fn watch_for(&self, fd: impl AsFd, edges: EventFlags) -> io::Result<()> {
        let token = EventData::new_u64(self.token);
        Ok(epoll::add(&self.service.epoll, fd, token, edges | EventFlags::ET)?)
    }

    /// Ends a watch.
    pub fn unwatch(&self, fd: impl AsFd) {
        let _ = epoll::delete(&self.service.epoll, fd);
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        locked(&self.service.seats).remove(&self.token);
    }
}
