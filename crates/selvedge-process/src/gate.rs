//! Keeping a `fork` out of the middle of a change that a child must not see half done.
//!
//! The program's own fork handlers take its locks, so every wait here has a bound, against deadlock.

use std::cell::Cell;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use crate::blocking::{self, Uncancellable};
use crate::stdio::Placeholders;
use crate::thread::ThreadClock;

/// Running past this can only leave one descriptor open in a child.
const BRIEF: Duration = Duration::from_secs(1);
/// Running past this can leave a child without some of its pages, or with a library's lock held.
/// Pinning a large buffer takes many seconds.
const LENGTHY: Duration = Duration::from_secs(300);

thread_local! {
    /// Whether this thread is one of the gate's `lengthy_changes`.
    static IS_IN_LIBRARY: Cell<bool> = const { Cell::new(false) };
}

/// All zeroes is an open gate, which is what a child finds.
#[repr(C)]
pub(crate) struct Gate {
    forks: AtomicU32,
    /// The thread that last began a fork. The program's own handlers run on that
    /// thread, and may call us.
    forker: ThreadClock,
    brief_changes: AtomicU32,
    lengthy_changes: AtomicU32,
}

/// Counts one change for as long as it lives.
struct Inside<'a>(&'a AtomicU32);

impl Drop for Inside<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

impl Gate {
    pub fn begin_fork(&self) {
        self.forker.take();
        self.forks.fetch_add(1, SeqCst);
        // The other library may itself fork, to run a program.
        wait_for(&self.lengthy_changes, IS_IN_LIBRARY.get().into(), LENGTHY);
        wait_for(&self.brief_changes, 0, BRIEF);
    }

    pub fn end_fork(&self) {
        self.forks.fetch_sub(1, SeqCst);
    }

    pub fn wipe(&self) {
        let counts = [&self.forks, &self.brief_changes, &self.lengthy_changes];
        counts.iter().for_each(|count| count.store(0, SeqCst));
    }

    /// Runs `change`, which does not block, while no thread forks.
    pub fn without_fork<T>(&self, change: impl FnOnce() -> T) -> T {
        let _inside = self.enter(&self.brief_changes, || wait_for(&self.forks, 0, BRIEF));
        change()
    }

    /// `wait_for_forks` returns false if it gives up, and then the change goes ahead regardless.
    fn enter<'a>(&self, changes: &'a AtomicU32, wait_for_forks: impl Fn() -> bool) -> Inside<'a> {
        let mut is_patient = true;
        loop {
            changes.fetch_add(1, SeqCst);
            let inside = Inside(changes);
            if !is_patient || self.forks.load(SeqCst) == 0 || self.forker.is_ours() {
                return inside;
            }
            drop(inside);
            is_patient = wait_for_forks();
        }
    }
}

fn wait_for(count: &AtomicU32, at_most: u32, patience: Duration) -> bool {
    let start = Instant::now();
    while count.load(SeqCst) > at_most {
        if start.elapsed() > patience {
            return false;
        }
        blocking::sleep_for_lock((start.elapsed() / 8).min(Duration::from_millis(5)));
    }
    true
}

/// Runs a `call` into another library while no thread forks, so that a child finds that library's locks free.
#[inline]
pub fn between_forks<T>(call: impl FnOnce() -> T) -> T {
    struct Leave;
    impl Drop for Leave {
        fn drop(&mut self) {
            IS_IN_LIBRARY.set(false);
        }
    }

    let gate = crate::fork::gate();
    let _inside = (!IS_IN_LIBRARY.get()).then(|| {
        // A fork of a large process is slow too. One that stands still is waiting, perhaps for our caller.
        let inside = gate.enter(&gate.lengthy_changes, || {
            gate.forker.wait_while_it_runs(|| gate.forks.load(SeqCst) == 0)
        });
        IS_IN_LIBRARY.set(true);
        (Leave, inside)
    });
    // Its system calls are cancellation points.
    let _uncancellable = Uncancellable::new();
    call()
}

/// As [`between_forks`], for a `call` that may open files. None of them gets the number 0, 1 or 2.
pub fn opening_between_forks<T>(call: impl FnOnce() -> T) -> T {
    between_forks(|| {
        let _placeholders = Placeholders::new();
        call()
    })
}
