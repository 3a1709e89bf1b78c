//! Whoever has stopped polling a driver, and must hear when it has work.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, eventfd};
use selvedge_process::service::Registration;
use selvedge_process::{Descriptor, Lock};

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

/// A blocked thread, a descriptor that the program polls, a queue that has parked one driver, or a client of
/// a service thread.
pub struct Sleeper {
    waiting: AtomicBool,
    listener: Listener,
}

enum Listener {
    Own(Alarm),
    /// With the driver's number there.
    Parking(Arc<Parking>, usize),
    /// Empty once it has been dismissed.
    Client(Box<Lock<Option<Registration>>>),
}

impl Sleeper {
    pub(super) fn new() -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self { waiting: false.into(), listener: Listener::Own(Alarm::new()?) }))
    }

    pub(super) fn parking(parking: Arc<Parking>, key: usize) -> Arc<Self> {
        Arc::new(Self { waiting: false.into(), listener: Listener::Parking(parking, key) })
    }

    pub(super) fn client(registration: Registration) -> Arc<Self> {
        let listener = Listener::Client(Box::new(Lock::new(Some(registration))));
        Arc::new(Self { waiting: false.into(), listener })
    }

    /// Ends a client's registration.
    pub(super) fn dismiss(&self) {
        if let Listener::Client(registration) = &self.listener {
            let taken = registration.lock().map(|mut registration| registration.take());
            drop(taken);
        }
    }

    fn with_registration<R>(&self, work: impl FnOnce(&Registration) -> R) -> Option<R> {
        let Listener::Client(registration) = &self.listener else { return None };
        registration.lock().ok()?.as_ref().map(work)
    }

    fn alarm(&self) -> Option<(&Alarm, EventData)> {
        match &self.listener {
            Listener::Own(alarm) => Some((alarm, EventData::new_u64(0))),
            Listener::Parking(parking, key) => {
                Some((&parking.alarm, EventData::new_u64(*key as u64)))
            }
            Listener::Client(_) => None,
        }
    }

    /// Wakes the sleeper whenever `descriptor` is readable. Adding it twice is harmless.
    pub fn watch(&self, descriptor: BorrowedFd<'_>) -> io::Result<()> {
        let added = match self.alarm() {
            Some((alarm, token)) => {
                epoll::add(&alarm.epoll, descriptor, token, EventFlags::IN).map_err(Into::into)
            }
            None => {
                self.with_registration(|it| it.watch_while_readable(descriptor)).unwrap_or(Ok(()))
            }
        };
        added.or_else(|error| {
            if error.kind() == io::ErrorKind::AlreadyExists { Ok(()) } else { Err(error) }
        })
    }

    /// Undoes [`Sleeper::watch`].
    pub fn unwatch(&self, descriptor: BorrowedFd<'_>) {
        match self.alarm() {
            Some((alarm, _)) => _ = epoll::delete(&alarm.epoll, descriptor),
            None => _ = self.with_registration(|it| it.unwatch(descriptor)),
        }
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
            Listener::Client(_) => _ = self.with_registration(Registration::summon),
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
        self.alarm().map_or(-1, |(alarm, _)| alarm.epoll.as_raw_fd())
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
