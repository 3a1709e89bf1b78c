//! What a completion queue's lock guards, and how it grows and shrinks.

use std::collections::VecDeque;

use super::{Completion, Failure};

/// Stands in the queue for the next failure. No real completion has every flag.
pub(super) const FAILED: u64 = u64::MAX;
/// A queue that empties keeps room for this many.
pub(super) const KEPT: usize = 1 << 16;
/// Room that is always kept, for results that follow their admission at once or in a short batch.
const SLACK: usize = 72;

/// Its first field shares a cache line with the lock.
#[repr(C)]
pub(super) struct Entries {
    pub completions: Vec<Completion>,
    /// How many of them have been read.
    pub head: usize,
    pub failures: VecDeque<Failure>,
    /// Room in both that is kept for operations under way, and used only when memory runs out.
    pub reserved: usize,
}

impl Entries {
    pub fn new() -> Self {
        let (completions, failures) = (Vec::with_capacity(256), VecDeque::with_capacity(SLACK + 8));
        Self { completions, head: 0, failures, reserved: SLACK }
    }

    #[inline(always)]
    pub fn unread(&self) -> &[Completion] {
        self.completions.get(self.head..).unwrap_or_default()
    }

    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.completions.capacity() - self.completions.len() > self.reserved
    }

    /// Passes `count` entries, and returns how many are left.
    #[inline(always)]
    pub fn pass(&mut self, count: usize) -> usize {
        self.head += count;
        if self.head == self.completions.len() && self.head < KEPT {
            self.completions.clear();
            self.head = 0;
            return 0;
        }
        if self.head >= 1024.max(self.completions.len() / 2) {
            self.compact();
        }
        self.unread().len()
    }

    /// Gets the memory for `count` entries of either kind besides the reserved ones, if there is any.
    pub fn make_room(&mut self, count: usize) -> bool {
        let Self { completions, failures, head, reserved } = self;
        let wanted = *reserved + count;
        if completions.try_reserve(wanted).is_err() {
            completions.drain(..std::mem::take(head));
            if completions.try_reserve_exact(wanted + SLACK).is_err() {
                return completions.capacity() - completions.len() >= wanted;
            }
        }
        failures.try_reserve(wanted).is_ok() || failures.try_reserve_exact(wanted).is_ok()
    }

    pub fn take_failure(&mut self) -> Option<Failure> {
        let failure = self.failures.pop_front();
        // Starting again at the front leaves the reserved pages untouched.
        if self.failures.is_empty() {
            self.failures.clear();
        }
        failure
    }

    #[cold]
    fn compact(&mut self) {
        self.completions.drain(..std::mem::take(&mut self.head));
        self.completions.shrink_to(KEPT.max(4 * self.completions.len()) + self.reserved);
        self.failures.shrink_to(KEPT.max(4 * self.failures.len()) + self.reserved);
    }
}
