//! An endpoint's epoll set, and its requests to the service thread.

use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::Instant;

use rustix::event::epoll::{self, EventData, EventFlags};
use selvedge_process::Descriptor;
use selvedge_process::service::Registration;

use crate::LaneId;

/// What a descriptor in the epoll set stands for.
#[derive(Clone, Copy)]
pub(crate) enum Token {
    Lane(LaneId),
    /// By its index.
    Listener(u32),
    /// A wait descriptor of the transport with this index.
    Transport(u32),
}

impl From<EventData> for Token {
    fn from(data: EventData) -> Self {
        let index = data.u64() as u32;
        match data.u64() >> 32 {
            0 => Self::Lane(index),
            1 => Self::Listener(index),
            _ => Self::Transport(index),
        }
    }
}

impl From<Token> for EventData {
    fn from(token: Token) -> Self {
        Self::new_u64(match token {
            Token::Lane(lane) => lane.into(),
            Token::Listener(index) => 1 << 32 | u64::from(index),
            Token::Transport(index) => 2 << 32 | u64::from(index),
        })
    }
}

/// The network and its TCP transport share it, under their endpoint's lock.
pub(crate) struct Poller {
    pub epoll: Descriptor,
    /// Present once the endpoint is enabled.
    pub registration: OnceLock<Registration>,
    /// A callback has been asked for that cannot be withdrawn.
    is_reminded: AtomicBool,
    /// The service thread knows to come by then.
    expected: Mutex<Option<Instant>>,
}

impl Poller {
    pub fn new() -> io::Result<Self> {
        let epoll = Descriptor::open(|| epoll::create(epoll::CreateFlags::CLOEXEC))?;
        let (registration, is_reminded, expected) = Default::default();
        Ok(Self { epoll, registration, is_reminded, expected })
    }

    pub fn watch(&self, token: Token, file: impl AsFd, flags: EventFlags) -> io::Result<()> {
        epoll::modify(&self.epoll, &file, token.into(), flags)
            .or_else(|_| epoll::add(&self.epoll, &file, token.into(), flags))?;
        Ok(())
    }

    /// Closing is not enough: a child that has not run its fork handler yet keeps the socket alive.
    pub fn unwatch(&self, socket: impl AsFd) {
        let _ = epoll::delete(&self.epoll, &socket);
        self.registration.get().inspect(|registration| registration.unwatch(socket));
    }

    /// Asks for a callback soon after the last such call, unless [`Poller::note_flush`] comes first.
    #[inline]
    pub fn await_flush(&self) {
        self.registration.get().inspect(|registration| registration.defer());
    }

    #[inline]
    pub fn note_flush(&self) {
        self.registration.get().inspect(|registration| registration.withdraw());
    }

    #[inline(always)]
    pub fn is_reminded(&self) -> bool {
        self.is_reminded.load(Relaxed)
    }

    /// Asks for a callback soon.
    pub fn remind(&self) {
        self.is_reminded.store(true, Relaxed);
        self.registration.get().inspect(|registration| registration.request());
    }

    /// Has the service thread come once to learn of a timer, unless it will be here in time anyway.
    pub fn wake_at(&self, due: Instant) {
        let mut expected = self.expected.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(registration) = self.registration.get()
            && expected.is_none_or(|expected| due < expected)
        {
            *expected = Some(due);
            self.is_reminded.store(true, Relaxed);
            registration.summon();
        }
    }

    /// The service thread is here, and will come again at `next`.
    pub fn on_callback(&self, next: Option<Instant>) {
        self.is_reminded.store(false, Relaxed);
        *self.expected.lock().unwrap_or_else(PoisonError::into_inner) = next;
    }
}
