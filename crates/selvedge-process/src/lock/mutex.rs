//! A futex mutex with no guard and no global table of waiters, which a fork could leave locked.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::sync::{self, AtomicU32};

const FREE: u32 = 0;
const HELD: u32 = 1;
const CONTENDED: u32 = 2;

/// The pauses that a holder's system call may take. A sleep would take longer.
const PATIENCE: u32 = 4 * sync::SPINS;
/// A thread that has kept it for this many has made a system call.
const LONG_HOLD: u32 = 64;
/// The pauses within which a thread that is posting a burst comes back.
const COURTESY: u32 = 12;

#[derive(Default)]
pub(super) struct Mutex {
    state: AtomicU32,
    /// Threads that wait for it awake.
    spinners: AtomicU32,
}

impl Mutex {
    #[inline]
    pub fn try_lock(&self) -> bool {
        self.state.compare_exchange(FREE, HELD, Acquire, Relaxed).is_ok()
    }

    #[inline]
    pub fn lock(&self) {
        if !self.try_lock() {
            self.wait();
        }
    }

    #[cold]
    fn wait(&self) {
        if self.spin() {
            return;
        }
        while self.state.swap(CONTENDED, Acquire) != FREE {
            sync::sleep_while(&self.state, CONTENDED);
        }
    }

    fn spin(&self) -> bool {
        self.spinners.fetch_add(1, Relaxed);
        let is_taken = (0..PATIENCE).any(|_| {
            sync::pause(0);
            self.state.load(Relaxed) == FREE && self.try_lock()
        });
        self.spinners.fetch_sub(1, Relaxed);
        is_taken
    }

    /// Stands back, for a limited time, while others want it. One that kept it for long is given time to come
    /// back, so that the rest of its burst can share its next system call.
    pub fn give_way(&self) {
        let mut last_wanted = 0;
        for pauses in 0..PATIENCE {
            if self.spinners.load(Relaxed) != 0 || self.state.load(Relaxed) != FREE {
                last_wanted = pauses;
            } else if last_wanted < LONG_HOLD || pauses > last_wanted + COURTESY {
                return;
            }
            sync::pause(0);
        }
    }

    pub fn unlock(&self) {
        if self.state.swap(FREE, Release) == CONTENDED {
            sync::wake_one(&self.state);
        }
    }
}
