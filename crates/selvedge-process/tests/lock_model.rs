//! The biased lock under loom. The kernel's barrier and the favoured thread's compiler fence stand
//! for a pair of full fences, and the model is shown to fail without either.

#[allow(dead_code, clippy::reversed_empty_ranges)]
#[path = "../src/lock/mod.rs"]
mod lock;

use std::cell::Cell;

use lock::{Lock, Refused};
use loom::cell::UnsafeCell;
use loom::sync::Arc;

#[derive(Clone, Copy, PartialEq)]
enum Fence {
    Light,
    Heavy,
}

// Loom runs all of a model's threads on one real thread.
thread_local!(static OMITTED: Cell<Option<Fence>> = const { Cell::new(None) });

mod sync {
    use std::sync::atomic::Ordering::{Relaxed, SeqCst};

    pub use loom::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

    use super::{Fence, OMITTED};

    /// Every holder earns the bias, so it moves at each change of thread.
    pub const STREAK: u32 = 1;
    pub const SPINS: u32 = 0;

    fn fence(which: Fence) {
        if OMITTED.get() != Some(which) {
            loom::sync::atomic::fence(SeqCst);
        }
    }

    pub fn light_fence() {
        fence(Fence::Light);
    }

    pub fn heavy_fence() {
        fence(Fence::Heavy);
    }

    pub fn has_heavy_fence() -> bool {
        true
    }

    pub fn pause(_: u32) {
        loom::thread::yield_now();
    }

    pub fn sleep_while(word: &AtomicU32, value: u32) {
        while word.load(Relaxed) == value {
            loom::thread::yield_now();
        }
    }

    pub fn wake_one(_: &AtomicU32) {}

    pub fn rough_nanos() -> u64 {
        0
    }

    /// So the streak never grows.
    pub fn is_own_thread() -> bool {
        true
    }

    pub fn exiting_thread() -> Option<u64> {
        None
    }

    pub fn thread_pointer() -> u64 {
        loom::thread_local!(static ANCHOR: Box<u64> = Box::new(0));
        ANCHOR.with(|anchor| std::ptr::from_ref(&**anchor) as u64)
    }
}

#[derive(Clone, Copy)]
struct Generation;

impl Generation {
    fn current() -> Self {
        Self
    }

    fn is_current(self) -> bool {
        true
    }

    fn live_value(self) -> u64 {
        0
    }
}

fn cold_path() {}

/// A count in a cell, so that loom fails any two changes that are not ordered.
type Counter = Lock<UnsafeCell<u32>>;

fn add(count: &UnsafeCell<u32>) -> u32 {
    // SAFETY: loom checks the access.
    count.with_mut(|count| unsafe { *count += 1 });
    1
}

/// Runs the two on a lock that is biased to the first. Each returns how much it added.
fn race(favoured: fn(&Counter) -> u32, other: fn(&Counter) -> u32) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(4);
    model.check(move || {
        let lock = Arc::new(Counter::new(UnsafeCell::new(0)));
        drop(lock.lock());
        assert!(lock.enter_if_favoured().is_some());
        let shared = lock.clone();
        let thread = loom::thread::spawn(move || other(&shared));
        let added = favoured(&lock) + thread.join().unwrap();
        // SAFETY: loom checks the access.
        assert_eq!(lock.lock().unwrap().with(|count| unsafe { *count }), added);
    });
}

fn once(lock: &Counter) -> u32 {
    add(&lock.lock().unwrap())
}

fn twice(lock: &Counter) -> u32 {
    once(lock) + once(lock)
}

fn if_free(lock: &Counter) -> u32 {
    lock.try_lock().map_or(0, |count| add(&count))
}

#[test]
fn one_thread_is_inside_while_the_bias_moves_there_and_back() {
    race(twice, twice);
}

#[test]
fn a_try_that_gives_up_leaves_the_lock_whole() {
    race(twice, |lock| if_free(lock) + if_free(lock));
    race(if_free, twice);
}

#[test]
fn a_holder_that_calls_back_in_is_refused_while_its_bias_is_withdrawn() {
    let call_back_in = |lock: &Counter| {
        let count = lock.lock().unwrap();
        assert_eq!(lock.lock().err(), Some(Refused::Reentered));
        assert!(lock.try_lock().is_none());
        add(&count)
    };
    race(call_back_in, call_back_in);
}

#[test]
fn each_fence_is_needed() {
    for fence in [Fence::Light, Fence::Heavy] {
        OMITTED.set(Some(fence));
        assert!(std::panic::catch_unwind(|| race(once, once)).is_err());
    }
}
