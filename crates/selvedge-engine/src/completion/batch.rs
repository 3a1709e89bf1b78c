//! A reader's own array, for completions that need never be queued.

use selvedge_memory::Target;

use super::{Completion, CompletionBindings, CompletionQueue};
use crate::flags;

/// Where the reader of one queue wants its entries, each of which is the first 8, 24, 40, 48 or 56 bytes
/// of a [`Completion`].
#[derive(Clone, Copy)]
pub struct CompletionBatch<'a> {
    queue: Option<&'a CompletionQueue>,
    /// The part of the array that is still free.
    pub(super) room: Target<'a>,
    /// How much that was at first.
    whole: usize,
    entry_size: usize,
}

impl<'a> CompletionBatch<'a> {
    /// Nobody is reading.
    pub(crate) const fn none() -> Self {
        Self { queue: None, room: Target::EMPTY, whole: 0, entry_size: 0 }
    }

    /// The reader has all that it asked for already.
    pub(super) const fn served() -> Self {
        Self { whole: 1, ..Self::none() }
    }

    #[inline(always)]
    pub(super) fn new(queue: &'a CompletionQueue, room: Target<'a>, entry_size: usize) -> Self {
        Self { queue: Some(queue), room, whole: room.len(), entry_size }
    }

    /// Runs `work` on a copy, so that a caller's own can stay in registers.
    #[inline(always)]
    pub(crate) fn lend<R>(&mut self, work: impl FnOnce(&mut Self) -> R) -> R {
        self.lend_as(self.entry_size, work)
    }

    /// [`CompletionBatch::lend`], for one whose entries are known to have this size, so that `work` is compiled for it.
    #[inline(always)]
    pub(crate) fn lend_as<R>(&mut self, entry_size: usize, work: impl FnOnce(&mut Self) -> R) -> R {
        let mut copy = Self { entry_size, ..*self };
        let result = work(&mut copy);
        self.room = copy.room;
        result
    }

    /// The part of the array that is still free, and the size of an entry.
    #[inline(always)]
    pub(crate) fn room(&self) -> (Target<'a>, usize) {
        (self.room, self.entry_size)
    }

    /// Notes that `count` entries have been written at the start of that.
    #[inline(always)]
    pub(crate) fn advance(&mut self, count: usize) {
        self.room = self.room.skip(count * self.entry_size);
    }

    /// Writes an entry. It must not be full.
    #[inline(always)]
    pub(crate) fn put(&mut self, completion: Completion) {
        self.room = completion.put(self.room, self.entry_size);
    }

    #[inline(always)]
    pub(crate) fn has_room_for(&self, count: usize) -> bool {
        count * self.entry_size <= self.room.len()
    }

    /// A number that falls with each entry.
    #[inline(always)]
    pub(crate) fn free(&self) -> usize {
        self.room.len()
    }

    /// Whether the reader has all that it asked for.
    #[inline(always)]
    pub(crate) fn is_full(&self) -> bool {
        self.room.len() < self.entry_size
    }

    /// Moves into the array what has been queued since the read began, which saves the reader a round of progress.
    #[inline]
    pub(crate) fn take_queued(&mut self) {
        if let Some(queue) = self.queue.filter(|queue| !queue.is_empty() && !self.is_full()) {
            self.room = queue.hand_over(self.room, self.entry_size);
        }
    }

    #[inline(always)]
    fn is_for(&self, queue: &CompletionQueue) -> bool {
        std::ptr::eq(self.queue.map_or(std::ptr::null(), std::ptr::from_ref), queue)
    }

    /// Whether an entry for `queue` can go in the array without overtaking another.
    #[inline(always)]
    pub(crate) fn is_next_for(&self, queue: &CompletionQueue) -> bool {
        self.is_for(queue) && queue.is_empty()
    }

    /// Whether the reader will get something, even if no more is found.
    #[inline(always)]
    pub(crate) fn has_results(&self) -> bool {
        self.room.len() < self.whole || self.queue.is_some_and(|queue| !queue.is_empty())
    }

    /// Spares the reader's next few reads their progress, if they have results.
    #[inline]
    pub(crate) fn note_catching_up(&self) {
        self.queue.inspect(|queue| queue.note_catching_up());
    }

    /// [`CompletionBindings::succeed`], by way of the array if that keeps the order. It must not be
    /// full.
    #[inline(always)]
    pub(crate) fn succeed(
        &mut self,
        bindings: &CompletionBindings,
        completion: Completion,
        asked: u64,
    ) {
        if let Some(queue) = bindings.queue.as_deref().filter(|_| asked & flags::COMPLETION != 0) {
            if self.is_next_for(queue) {
                self.put(completion);
            } else {
                queue.push(completion);
            }
        }
        if let Some(counter) = bindings.counter(completion.flags) {
            counter.count();
        }
    }
}
