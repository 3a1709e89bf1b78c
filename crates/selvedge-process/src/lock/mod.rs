//! A lock that costs its usual holder no atomic instruction.
//!
//! An atomic read-modify-write drains the store buffer, which stalls a sender until the peer's cache
//! has given up the line just written. So once a thread has taken the lock many times in a row, the
//! lock is *biased* to it: it enters with plain loads and stores. Any other thread takes an ordinary
//! mutex, withdraws the bias, and pays for both with one process-wide barrier. Every threading level
//! therefore gets the same code, and the service thread can drive an endpoint at any time.

mod history;
mod mutex;

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use history::{Event, History};

use crate::sync::{self, AtomicBool, AtomicU64, thread_pointer};
use crate::{Generation, cold_path};

/// Each thread that was ever favoured keeps a slot: it may be about to write its `inside` flag when
/// it loses the bias, so no other thread can be given that flag.
const SLOTS: usize = 8;
const SLOT_BITS: u64 = SLOTS as u64 - 1;
const NOBODY: u64 = 0;

/// Why a [`Lock`] cannot be taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refused {
    /// It belongs to the parent of this forked process.
    Inherited,
    /// This thread holds it already, as when a callback calls back in. Or its holder has called
    /// `exit` from a signal handler, and so will never let go.
    Reentered,
}

/// Mutual exclusion for `T`. In a forked child it cannot be taken, and `T` is never dropped.
#[repr(C)]
pub struct Lock<T> {
    /// The favoured thread's id, with its slot in the low bits.
    favoured: AtomicU64,
    generation: Generation,
    inside: [AtomicBool; SLOTS],
    value: ManuallyDrop<UnsafeCell<T>>,
    mutex: mutex::Mutex,
    /// The thread that holds the mutex.
    holder: AtomicU64,
    history: UnsafeCell<History>,
    /// The thread that each of the `inside` flags belongs to. Written under the mutex.
    slots: [AtomicU64; SLOTS],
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
            slots: Default::default(),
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

    /// [`Lock::lock`], for a poller. That comes straight back for the lock, and would keep others out.
    #[inline(always)]
    pub fn lock_after_others(&self) -> Result<Guard<'_, T>, Refused> {
        self.mutex.give_way();
        self.lock()
    }

    /// Takes the lock unless some thread holds it. It never waits for longer than a moment.
    #[inline(always)]
    pub fn try_lock(&self) -> Option<Guard<'_, T>> {
        self.enter_if_favoured().or_else(|| self.try_mutex().then(|| self.guard(None)))
    }

    /// Takes the lock unless its holder keeps it for a few milliseconds. Unlike [`Lock::try_lock`], it gets
    /// in between the calls of a thread that is nearly always inside.
    pub fn lock_soon(&self) -> Option<Guard<'_, T>> {
        const MOST_PAUSES: u32 = sync::SPINS + 30;
        let attempt = |pauses| {
            let is_taken = self.mutex.try_lock();
            if !is_taken {
                sync::pause(pauses);
            }
            is_taken
        };
        (self.generation.is_current()
            && (0..MOST_PAUSES).any(attempt)
            && self.take_over(self.this_thread(), |pauses| pauses > MOST_PAUSES))
        .then(|| self.guard(None))
    }

    /// Whether any thread held the lock a moment ago.
    pub fn is_held(&self) -> bool {
        self.holder.load(Relaxed) != NOBODY || self.inside.iter().any(|it| it.load(Relaxed))
    }

    /// Whether this thread holds the lock.
    pub fn is_held_here(&self) -> bool {
        self.generation.is_current() && self.is_held_by(self.this_thread())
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
        let slot = self.inside.get((favoured ^ self.this_thread()) as usize);
        let Some(inside) = slot.filter(|inside| !inside.load(Relaxed)) else {
            cold_path();
            return None;
        };
        inside.store(true, Relaxed);
        // The other half of this fence is the heavy one in `withdraw_bias`.
        sync::light_fence();
        if self.favoured.load(Acquire) != favoured {
            cold_path();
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
        let is_abandoned = || sync::exiting_thread().is_some_and(|thread| self.is_held_by(thread));
        if self.is_held_by(me) || is_abandoned() {
            return Err(Refused::Reentered);
        }
        self.mutex.lock();
        self.take_over(me, |_| is_abandoned()).then_some(()).ok_or(Refused::Reentered)
    }

    #[cold]
    fn try_mutex(&self) -> bool {
        let favoured = self.favoured.load(Relaxed);
        self.generation.is_current()
            && (favoured == NOBODY || !self.inside[(favoured & SLOT_BITS) as usize].load(Relaxed))
            && self.mutex.try_lock()
            && self.take_over(self.this_thread(), |pauses| pauses > sync::SPINS)
    }

    /// Exact for the calling thread. It asks the slots, because a thread that is inside may have
    /// lost the bias since it entered.
    fn is_held_by(&self, thread: u64) -> bool {
        let mut slots = self.slots.iter().zip(&self.inside);
        self.holder.load(Relaxed) == thread
            || slots.any(|(slot, inside)| inside.load(Relaxed) && slot.load(Relaxed) == thread)
    }

    /// With the mutex just taken, waits for the favoured thread to leave. If `gives_up` first, the
    /// lock is left as it was found.
    fn take_over(&self, me: u64, gives_up: impl Fn(u32) -> bool) -> bool {
        self.holder.store(me, Relaxed);
        let favoured = self.favoured.load(Relaxed);
        favoured == NOBODY || self.withdraw_bias(favoured, &gives_up)
    }

    #[cold]
    fn withdraw_bias(&self, favoured: u64, gives_up: &dyn Fn(u32) -> bool) -> bool {
        self.favoured.store(NOBODY, SeqCst);
        sync::heavy_fence();
        let mut pauses = 0;
        while self.inside[(favoured & SLOT_BITS) as usize].load(Acquire) {
            if gives_up(pauses) {
                self.favoured.store(favoured, Release);
                self.holder.store(NOBODY, Relaxed);
                self.mutex.unlock();
                return false;
            }
            sync::pause(pauses);
            pauses = pauses.saturating_add(1);
        }
        // SAFETY: this thread holds the mutex.
        unsafe { &mut *self.history.get() }.note_withdrawal(event());
        true
    }

    #[cold]
    fn unlock_mutex(&self) {
        let me = self.holder.load(Relaxed);
        // SAFETY: this thread holds the mutex.
        let history = unsafe { &mut *self.history.get() };
        if history.note_holder(me) {
            self.give_bias(me, history);
        }
        self.holder.store(NOBODY, Relaxed);
        self.mutex.unlock();
    }

    #[inline(never)]
    fn give_bias(&self, thread: u64, history: &mut History) {
        let slot =
            self.slots.iter().position(|slot| [thread, NOBODY].contains(&slot.load(Relaxed)));
        if let Some(slot) = slot.filter(|_| sync::has_heavy_fence()) {
            history.note_grant(event());
            self.slots[slot].store(thread, Relaxed);
            self.favoured.store(thread | slot as u64, Release);
        }
    }
}

fn event() -> Event {
    Event { at: sync::rough_nanos(), is_by_program: !sync::is_own_thread() }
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
