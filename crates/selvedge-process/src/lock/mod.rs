//! A lock that costs its usual holder no atomic instruction.
//!
//! An atomic read-modify-write drains the store buffer, which stalls a sender until the peer's cache
//! has given up the line just written. So once a thread has taken the lock many times in a row, the
//! lock is *biased* to it: it enters with plain loads and stores. Any other thread takes an ordinary
//! mutex, withdraws the bias, and pays for both with one process-wide barrier. Every threading level
//! therefore gets the same code, and the service thread can visit an endpoint at any time.

mod barrier;
mod mutex;

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, compiler_fence};
use std::time::Duration;

use crate::{Generation, seldom};
pub(crate) use barrier::prepare as prepare_bias;

/// Acquisitions in a row that earn the bias. Withdrawing it takes microseconds, so threads that
/// take turns lose at most a few nanoseconds an acquisition.
const STREAK: u32 = 1024;
/// Each thread that was ever favoured keeps a seat: it may be about to write its `inside` flag when
/// it loses the bias, so no other thread can be given that flag.
const SEATS: usize = 8;
const SEAT_BITS: u64 = SEATS as u64 - 1;
const NOBODY: u64 = 0;

/// Why a [`Lock`] cannot be taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refused {
    /// It belongs to the parent of this forked process.
    Inherited,
    /// This thread holds it already, as when a callback calls back in.
    Reentered,
}

/// Mutual exclusion for `T`. In a forked child it cannot be taken, and `T` is never dropped.
#[repr(C)]
pub struct Lock<T> {
    /// The favoured thread's id, with its seat in the low bits.
    favoured: AtomicU64,
    generation: Generation,
    inside: [AtomicBool; SEATS],
    value: ManuallyDrop<UnsafeCell<T>>,
    mutex: mutex::Mutex,
    /// The thread that holds the mutex.
    holder: AtomicU64,
    history: UnsafeCell<History>,
}

#[derive(Default)]
struct History {
    seats: [u64; SEATS],
    last: u64,
    streak: u32,
}

// SAFETY: the lock hands `T` to one thread at a time, and `history` is guarded by the mutex.
unsafe impl<T: Send> Sync for Lock<T> {}

impl<T> Lock<T> {
    /// A free lock around `value`.
    pub fn new(value: T) -> Self {
        Self {
            favoured: AtomicU64::new(NOBODY),
            generation: Generation::current(),
            inside: Default::default(),
            value: ManuallyDrop::new(UnsafeCell::new(value)),
            mutex: mutex::Mutex::default(),
            holder: AtomicU64::new(NOBODY),
            history: UnsafeCell::default(),
        }
    }

    /// Waits for the lock.
    #[inline(always)]
    pub fn lock(&self) -> Result<Guard<'_, T>, Refused> {
        match self.enter_if_favoured() {
            Some(guard) => Ok(guard),
            None => self.lock_mutex().map(|()| self.guard(None)),
        }
    }

    /// Takes the lock unless some thread is seen to hold it.
    #[inline(always)]
    pub fn try_lock(&self) -> Option<Guard<'_, T>> {
        self.enter_if_favoured().or_else(|| self.try_mutex().then(|| self.guard(None)))
    }

    /// A forked thread keeps its thread pointer, so the generation is part of the id.
    #[inline(always)]
    fn this_thread(&self) -> u64 {
        thread_pointer() ^ self.generation.live_value()
    }

    #[inline(always)]
    fn guard<'a>(&'a self, inside: Option<&'a AtomicBool>) -> Guard<'a, T> {
        Guard { lock: self, inside, stays_on_thread: PhantomData }
    }

    /// Takes the lock if this thread is favoured, which needs no call on the way in or out.
    #[inline(always)]
    pub fn enter_if_favoured(&self) -> Option<Guard<'_, T>> {
        let favoured = self.favoured.load(Relaxed);
        let seat = self.inside.get((favoured ^ self.this_thread()) as usize);
        let Some(inside) = seat.filter(|inside| !inside.load(Relaxed)) else {
            seldom();
            return None;
        };
        inside.store(true, Relaxed);
        // The other half of this fence is the barrier in `withdraw_bias`.
        compiler_fence(SeqCst);
        if self.favoured.load(Acquire) != favoured {
            seldom();
            inside.store(false, Release);
            return None;
        }
        Some(self.guard(Some(inside)))
    }

    #[cold]
    fn lock_mutex(&self) -> Result<(), Refused> {
        if !self.generation.is_current() {
            return Err(Refused::Inherited);
        }
        let me = self.this_thread();
        if self.holder.load(Relaxed) == me || self.favoured_thread_inside() == Some(me) {
            return Err(Refused::Reentered);
        }
        self.mutex.lock();
        self.take_over(me);
        Ok(())
    }

    #[cold]
    fn try_mutex(&self) -> bool {
        let free = self.generation.is_current()
            && self.favoured_thread_inside().is_none()
            && self.mutex.try_lock();
        if free {
            self.take_over(self.this_thread());
        }
        free
    }

    fn favoured_thread_inside(&self) -> Option<u64> {
        let favoured = self.favoured.load(Relaxed);
        let inside = self.inside[(favoured & SEAT_BITS) as usize].load(Relaxed);
        (favoured != NOBODY && inside).then_some(favoured & !SEAT_BITS)
    }

    fn take_over(&self, me: u64) {
        self.holder.store(me, Relaxed);
        let favoured = self.favoured.load(Relaxed);
        if favoured != NOBODY {
            self.withdraw_bias(favoured);
        }
    }

    #[cold]
    fn withdraw_bias(&self, favoured: u64) {
        self.favoured.store(NOBODY, SeqCst);
        barrier::run_on_every_thread();
        let mut spins = 0;
        while self.inside[(favoured & SEAT_BITS) as usize].load(Acquire) {
            spins += 1;
            if spins < 200 {
                std::hint::spin_loop();
            } else {
                std::thread::sleep(Duration::from_micros(20));
            }
        }
    }

    #[cold]
    fn unlock_mutex(&self) {
        let me = self.holder.load(Relaxed);
        // SAFETY: this thread holds the mutex.
        let history = unsafe { &mut *self.history.get() };
        history.streak = if history.last == me { history.streak + 1 } else { 1 };
        history.last = me;
        if history.streak == STREAK {
            history.streak = 0;
            let seat = history.seats.iter().position(|&seat| seat == me || seat == NOBODY);
            if let Some(seat) = seat.filter(|_| barrier::is_ready()) {
                history.seats[seat] = me;
                self.favoured.store(me | seat as u64, Release);
            }
        }
        self.holder.store(NOBODY, Relaxed);
        self.mutex.unlock();
    }
}

impl<T: Default> Default for Lock<T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

impl<T> Drop for Lock<T> {
    fn drop(&mut self) {
        if self.generation.is_current() {
            // SAFETY: nothing uses the value after this.
            unsafe { ManuallyDrop::drop(&mut self.value) }
        }
    }
}

/// Proof that a [`Lock`] is held.
pub struct Guard<'a, T> {
    lock: &'a Lock<T>,
    inside: Option<&'a AtomicBool>,
    stays_on_thread: PhantomData<*mut T>,
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the guard is the only way to the value.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the guard is the only way to the value.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        match self.inside {
            Some(inside) => inside.store(false, Release),
            None => self.lock.unlock_mutex(),
        }
    }
}

/// An address that only this thread has, aligned to 8 bytes. A thread-local in a shared library
/// costs a function call, so it is the last resort.
#[inline(always)]
fn thread_pointer() -> u64 {
    let pointer: u64;
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the ELF TLS ABI keeps the thread's control block, which points to itself, at fs:0.
    unsafe {
        std::arch::asm!("mov {}, fs:0", out(reg) pointer, options(nostack, pure, nomem, preserves_flags));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: reading the thread register has no effect.
    unsafe {
        std::arch::asm!("mrs {}, tpidr_el0", out(reg) pointer, options(nostack, pure, nomem, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    {
        thread_local!(static ANCHOR: u64 = const { 0 });
        pointer = ANCHOR.with(|anchor| std::ptr::from_ref(anchor) as u64);
    }
    pointer
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bias_to_this_thread<T>(lock: &Lock<T>) {
        prepare_bias();
        while lock.favoured.load(Relaxed) == NOBODY {
            drop(lock.lock());
        }
    }

    #[test]
    fn no_update_is_lost_while_the_bias_moves() {
        let lock = Lock::new((0_u64, 0_u64));
        bias_to_this_thread(&lock);
        std::thread::scope(|scope| {
            for _ in 0..12 {
                scope.spawn(|| {
                    for round in 0..100_000 {
                        let mut pair = lock.lock().unwrap();
                        pair.0 = std::hint::black_box(pair.0) + 1;
                        pair.1 = std::hint::black_box(pair.0);
                        drop(pair);
                        if round % 5000 == 0 {
                            std::thread::sleep(Duration::from_micros(300));
                        }
                    }
                });
            }
        });
        assert_eq!(*lock.lock().unwrap(), (1_200_000, 1_200_000));
    }

    #[test]
    fn taking_it_twice_is_refused_in_both_modes() {
        let lock = Lock::new(());
        for _ in 0..2 {
            let held = lock.lock().unwrap();
            assert_eq!(lock.lock().err(), Some(Refused::Reentered));
            assert!(lock.try_lock().is_none());
            drop(held);
            bias_to_this_thread(&lock);
        }
    }
}
