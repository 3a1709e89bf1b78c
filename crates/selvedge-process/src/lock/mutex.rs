//! A futex mutex with no guard and no global table of waiters, which a fork could leave locked.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::sync::{self, AtomicU32};

const FREE: u32 = 0;
const HELD: u32 = 1;
const CONTENDED: u32 = 2;

#[derive(Default)]
pub(super) struct Mutex(AtomicU32);

impl Mutex {
    pub fn try_lock(&self) -> bool {
        self.0.compare_exchange(FREE, HELD, Acquire, Relaxed).is_ok()
    }

    pub fn lock(&self) {
        for pauses in 0..sync::SPINS / 2 {
            if self.0.load(Relaxed) == FREE && self.try_lock() {
                return;
            }
            sync::pause(pauses);
        }
        while self.0.swap(CONTENDED, Acquire) != FREE {
            sync::sleep_while(&self.0, CONTENDED);
        }
    }

    pub fn unlock(&self) {
        if self.0.swap(FREE, Release) == CONTENDED {
            sync::wake_one(&self.0);
        }
    }
}
