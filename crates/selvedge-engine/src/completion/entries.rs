//! What a completion queue's lock guards, and how it grows and shrinks.

use std::collections::VecDeque;

use super::{Completion, Failure};

/// Stands in the queue for the next failure. No real completion has every flag.
pub(super) const FAILED: u64 = u64::MAX;
/// Stands in the queue for completions that there was no memory for. One place is kept free for it.
pub(super) const OVERRUN: Completion = Completion::new(usize::MAX, FAILED);
/// A queue that empties keeps room for this many.
pub(super) const KEPT: usize = 1 << 16;

#[derive(Default)]
pub(super) struct Entries {
    pub completions: Vec<Completion>,
    /// How many of them have been read.
    pub head: usize,
    pub failures: VecDeque<Failure>,
}

impl Entries {
    #[inline(always)]
    pub fn unread(&self) -> &[Completion] {
        self.completions.get(self.head..).unwrap_or_default()
    }

    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.completions.capacity() - self.completions.len() > 1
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

    /// Makes room for one more, in ever smaller steps, or notes that it is lost.
    #[cold]
    pub fn grow(&mut self) -> bool {
        let completions = &mut self.completions;
        if completions.try_reserve(2).is_err() && completions.try_reserve_exact(64).is_err() {
            completions.drain(..std::mem::take(&mut self.head));
        }
        let has_room = self.has_room();
        if !has_room {
            self.note_overrun();
        }
        has_room
    }

    pub fn note_overrun(&mut self) {
        let completions = &self.completions;
        if self.unread().last() != Some(&OVERRUN) && completions.len() < completions.capacity() {
            self.completions.push(OVERRUN);
        }
    }

    #[cold]
    fn compact(&mut self) {
        self.completions.drain(..std::mem::take(&mut self.head));
        self.completions.shrink_to(KEPT.max(4 * self.completions.len()));
    }
}
