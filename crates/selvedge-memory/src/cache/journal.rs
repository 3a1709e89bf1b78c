//! The address ranges whose pages have changed: a fixed ring with one writer and many readers.
//!
//! The writer takes no lock, allocates nothing and never waits, so a thread may unmap memory whatever
//! it holds. It overwrites what is oldest, and a reader that was lapped is told so.

use std::ops::Range;

use super::sync::Ordering::Relaxed;
use super::sync::{AtomicBool, AtomicU64, AtomicUsize, CAPACITY, fence, order};

pub struct Journal {
    /// The kernel lets an unmapping thread go on as soon as its event is read. This is set from
    /// before that read until the event is in the ring.
    busy: AtomicBool,
    /// Entries that the writer has begun, and those that it has finished.
    begun: AtomicU64,
    finished: AtomicU64,
    entries: [[AtomicUsize; 2]; CAPACITY],
}

/// Entries were overwritten before they were read, so any address may have changed.
#[derive(Debug, PartialEq, Eq)]
pub struct Lapped;

impl Journal {
    pub fn new() -> Self {
        Self {
            busy: AtomicBool::new(false),
            begun: AtomicU64::new(0),
            finished: AtomicU64::new(0),
            entries: std::array::from_fn(|_| [AtomicUsize::new(0), AtomicUsize::new(0)]),
        }
    }

    /// Records what `read` takes from the kernel. Only one thread may call this.
    pub fn record<I: IntoIterator<Item = Range<usize>>>(&self, read: impl FnOnce() -> I) {
        // The kernel's wake-up of the unmapping thread publishes this store.
        self.busy.store(true, Relaxed);
        for range in read() {
            let number = self.finished.load(Relaxed);
            self.begun.store(number + 1, Relaxed);
            fence(order::BEFORE_OVERWRITE);
            let [start, end] = &self.entries[number as usize % CAPACITY];
            start.store(range.start, Relaxed);
            end.store(range.end, Relaxed);
            self.finished.store(number + 1, order::FINISH);
        }
        self.busy.store(false, order::SETTLE);
    }

    /// Whether every event that has been read from the kernel is in the ring.
    pub fn is_settled(&self) -> bool {
        !self.busy.load(order::SEE_SETTLED)
    }

    /// How many entries have ever been recorded.
    pub fn position(&self) -> u64 {
        self.finished.load(order::SEE_FINISHED)
    }

    /// Shows the entries between two positions. If it fails, what it showed means nothing.
    pub fn replay(
        &self,
        positions: Range<u64>,
        mut changed: impl FnMut(Range<usize>),
    ) -> Result<(), Lapped> {
        for number in positions.clone().take(CAPACITY) {
            let [start, end] = &self.entries[number as usize % CAPACITY];
            changed(start.load(Relaxed)..end.load(Relaxed));
        }
        fence(order::AFTER_REPLAY);
        let intact = self.begun.load(Relaxed) - positions.start <= CAPACITY as u64;
        intact.then_some(()).ok_or(Lapped)
    }
}
