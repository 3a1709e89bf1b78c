//! Whoever has stopped polling a driver, and must hear when it has work.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, eventfd};
use selvedge_process::Descriptor;

use super::parking::Parking;

/// An epoll set of drivers' descriptors, and an event for news that comes from another thread.
pub(super) struct Alarm {
    pub epoll: Descriptor,
    event: Descriptor,
}

impl Alarm {
    /// What epoll reports for the event.
    pub const RUNG: u64 = u64::MAX;

    pub fn new() -> io::Result<Self> {
        let alarm = Self {
            epoll: Descriptor::open(|| epoll::create(epoll::CreateFlags::CLOEXEC))?,
            event: Descriptor::open(|| eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK))?,
        };
        epoll::add(&alarm.epoll, &alarm.event, EventData::new_u64(Self::RUNG), EventFlags::IN)?;
        Ok(alarm)
    }

    pub fn ring(&self) {
        let _ = rustix::io::write(&self.event, &1_u64.to_ne_bytes());
    }

    pub fn silence(&self) {
        let _ = rustix::io::read(&self.event, &mut [0; 8]);
    }
}

/// A blocked thread, a descriptor that the program polls, or a queue that has parked one driver.
pub struct Sleeper {
    waiting: AtomicBool,
    listener: Listener,
}

enum Listener {
    Own(Alarm),
    /// With the driver's number there.
    Parking(Arc<Parking>, usize),
}

impl Sleeper {
    pub(super) fn new() -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self { waiting: false.into(), listener: Listener::Own(Alarm::new()?) }))
    }

    pub(super) fn parking(parking: Arc<Parking>, key: usize) -> Arc<Self> {
        Arc::new(Self { waiting: false.into(), listener: Listener::Parking(parking, key) })
    }

    fn alarm(&self) -> (&Alarm, EventData) {
        match &self.listener {
            Listener::Own(alarm) => (alarm, EventData::new_u64(0)),
            Listener::Parking(parking, key) => (&parking.alarm, EventData::new_u64(*key as u64)),
        }
    }

    /// Wakes the sleeper whenever `descriptor` is readable. Adding it twice is harmless.
    pub fn watch(&self, descriptor: BorrowedFd<'_>) -> io::Result<()> {
        let (alarm, token) = self.alarm();
        match epoll::add(&alarm.epoll, descriptor, token, EventFlags::IN) {
            Ok(()) | Err(rustix::io::Errno::EXIST) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Undoes [`Sleeper::watch`].
    pub fn unwatch(&self, descriptor: BorrowedFd<'_>) {
        let _ = epoll::delete(&self.alarm().0.epoll, descriptor);
    }

    /// Whether it counts on being woken.
    #[inline]
    pub fn is_waiting(&self) -> bool {
        self.waiting.load(SeqCst)
    }

    /// Whether it stands for a queue that is still polled, and would sooner poll a busy driver too.
    pub(crate) fn is_parking(&self) -> bool {
        matches!(self.listener, Listener::Parking(..))
    }

    /// Wakes it, if it is waiting.
    #[inline]
    pub fn wake(&self) {
        if self.is_waiting() && self.waiting.swap(false, SeqCst) {
            self.signal();
        }
    }

    pub(super) fn signal(&self) {
        match &self.listener {
            Listener::Own(alarm) => alarm.ring(),
            Listener::Parking(parking, key) => parking.wake(*key),
        }
    }

    /// From here on, news wakes it. The caller then looks for earlier news.
    pub(super) fn begin_waiting(&self) {
        if let Listener::Own(alarm) = &self.listener {
            alarm.silence();
        }
        self.waiting.store(true, SeqCst);
    }

    pub(super) fn stop_waiting(&self) {
        self.waiting.store(false, SeqCst);
    }

    pub(super) fn descriptor(&self) -> RawFd {
        self.alarm().0.epoll.as_raw_fd()
    }
}

/// A sleeper for each thread that blocks at once, so that none takes another's wake-up and each can
/// be interrupted. The list only grows, and has no lock: a signal handler may walk it.
#[derive(Default)]
pub(super) struct Berths(OnceLock<Box<Berth>>);

struct Berth {
    sleeper: Arc<Sleeper>,
    is_taken: AtomicBool,
    rest: Berths,
}

/// The use of one of the sleepers, until it is dropped.
pub(super) struct Taken<'a>(&'a Berth);

impl Berths {
    pub fn iter(&self) -> impl Iterator<Item = &Arc<Sleeper>> {
        std::iter::successors(self.0.get(), |berth| berth.rest.0.get()).map(|berth| &berth.sleeper)
    }

    pub fn take(&self) -> io::Result<Taken<'_>> {
        let mut list = self;
        loop {
            match list.0.get() {
                Some(berth) if berth.is_taken.swap(true, SeqCst) => list = &berth.rest,
                Some(berth) => return Ok(Taken(berth)),
                None => {
                    let (sleeper, rest) = (Sleeper::new()?, Self::default());
                    let _ = list.0.set(Box::new(Berth { sleeper, is_taken: false.into(), rest }));
                }
            }
        }
    }
}

impl Taken<'_> {
    pub fn sleeper(&self) -> &Arc<Sleeper> {
        &self.0.sleeper
    }
}

impl Drop for Taken<'_> {
    fn drop(&mut self) {
        self.0.sleeper.stop_waiting();
        self.0.is_taken.store(false, SeqCst);
    }
}
