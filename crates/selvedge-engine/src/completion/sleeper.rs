//! The descriptor on which a queue's or a counter's readers block.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use selvedge_process::Descriptor;

use crate::{Error, Result};

/// An epoll set of every driver's descriptor, and an event for results that other threads make.
pub struct Sleeper {
    waiting: AtomicBool,
    epoll: Descriptor,
    event: Descriptor,
    /// Of several threads that wait, one sleeps on the descriptor and tells the rest when to look.
    turns: Mutex<Turns>,
    next_round: Condvar,
}

#[derive(Default)]
struct Turns {
    has_leader: bool,
    followers: usize,
    round: u64,
}

impl Sleeper {
    pub(super) fn new() -> io::Result<Self> {
        let sleeper = Self {
            waiting: AtomicBool::new(false),
            epoll: Descriptor::open(|| epoll::create(epoll::CreateFlags::CLOEXEC))?,
            event: Descriptor::open(|| eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK))?,
            turns: Mutex::default(),
            next_round: Condvar::new(),
        };
        epoll::add(&sleeper.epoll, &sleeper.event, EventData::new_u64(0), EventFlags::IN)?;
        Ok(sleeper)
    }

    /// Makes the sleeper's descriptor readable whenever `descriptor` is. Adding it twice is harmless.
    pub fn watch(&self, descriptor: BorrowedFd<'_>) -> io::Result<()> {
        match epoll::add(&self.epoll, descriptor, EventData::new_u64(0), EventFlags::IN) {
            Ok(()) | Err(rustix::io::Errno::EXIST) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Undoes [`Sleeper::watch`].
    pub fn unwatch(&self, descriptor: BorrowedFd<'_>) {
        let _ = epoll::delete(&self.epoll, descriptor);
    }

    /// Whether a thread may be blocked on it.
    #[inline]
    pub fn is_waiting(&self) -> bool {
        self.waiting.load(SeqCst)
    }

    /// Wakes whoever is blocked on it.
    #[inline]
    pub fn wake(&self) {
        if self.is_waiting() && self.waiting.swap(false, SeqCst) {
            self.signal();
        }
    }

    pub(super) fn signal(&self) {
        let _ = rustix::io::write(&self.event, &1_u64.to_ne_bytes());
    }

    /// From here on a result makes the descriptor readable. The caller then looks for earlier ones.
    pub(super) fn begin_waiting(&self) {
        let _ = rustix::io::read(&self.event, &mut [0; 8]);
        self.waiting.store(true, SeqCst);
    }

    pub(super) fn descriptor(&self) -> RawFd {
        self.epoll.as_raw_fd()
    }

    fn turns(&self) -> MutexGuard<'_, Turns> {
        self.turns.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Read this before looking for results, and give it to [`Sleeper::sleep`].
    pub(super) fn round(&self) -> u64 {
        self.turns().round
    }

    fn end_round(&self, has_leader: bool) {
        let mut turns = self.turns();
        (turns.round, turns.has_leader) = (turns.round + 1, has_leader);
        if turns.followers > 0 {
            self.next_round.notify_all();
        }
    }

    /// Blocks until there may be a result. `arm` says whether it is safe to.
    pub(super) fn sleep(
        &self,
        round: u64,
        deadline: Option<Instant>,
        arm: impl FnOnce() -> Result<bool>,
    ) -> Result {
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let mut turns = self.turns();
        if turns.has_leader {
            turns.followers += 1;
            let left = left.unwrap_or(Duration::from_secs(3600));
            let waited = self.next_round.wait_timeout_while(turns, left, |now| now.round == round);
            waited.unwrap_or_else(PoisonError::into_inner).0.followers -= 1;
            return Ok(());
        }
        turns.has_leader = true;
        drop(turns);
        let slept = arm().and_then(|armed| {
            if !armed {
                return Ok(());
            }
            // A follower's result may have come just before we armed.
            self.end_round(true);
            let left = left.and_then(|left| Timespec::try_from(left).ok());
            match poll(&mut [PollFd::new(&self.epoll, PollFlags::IN)], left.as_ref()) {
                Err(rustix::io::Errno::INTR) => Err(Error::Interrupted),
                polled => Ok(polled.map(drop).map_err(io::Error::from)?),
            }
        });
        self.waiting.store(false, SeqCst);
        self.end_round(false);
        slept
    }
}
