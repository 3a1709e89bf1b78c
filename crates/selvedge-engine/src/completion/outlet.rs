//! A reader's own array, for completions that need never be queued.

use selvedge_memory::Target;

use super::{Completion, CompletionQueue, Sinks};
use crate::flags;

/// Where the reader of one queue wants its entries, each of which is the first 8, 24, 40, 48 or 56 bytes
/// of a [`Completion`].
#[derive(Clone, Copy)]
pub struct Outlet<'a> {
    queue: Option<&'a CompletionQueue>,
    room: Target<'a>,
    entry_size: usize,
}

impl<'a> Outlet<'a> {
    /// Nobody is reading.
    pub(crate) const fn none() -> Self {
        Self { queue: None, room: Target::EMPTY, entry_size: 0 }
    }

    #[inline(always)]
    pub(super) fn new(queue: &'a CompletionQueue, room: Target<'a>, entry_size: usize) -> Self {
        if room.is_empty() { Self::none() } else { Self { queue: Some(queue), room, entry_size } }
    }

    /// The bytes of the array that are still free.
    #[inline(always)]
    pub(super) fn room(&self) -> usize {
        self.room.len()
    }

    /// Whether the reader has all that it asked for.
    #[inline(always)]
    pub(crate) fn is_full(&self) -> bool {
        self.room.len() < self.entry_size
    }

    /// Whether all that a receive has to do for `sinks` is [`Outlet::put`].
    #[inline(always)]
    pub(crate) fn stands_for(&self, sinks: &Sinks) -> bool {
        let is_next = |queue: &CompletionQueue| {
            self.queue.is_some_and(|ours| std::ptr::eq(ours, queue)) && queue.is_empty()
        };
        sinks.messages.is_none() && sinks.queue.as_deref().is_some_and(is_next)
    }

    /// [`Sinks::succeed`], by way of the array if that keeps the order. It must not be full.
    #[inline(always)]
    pub(crate) fn succeed(&mut self, sinks: &Sinks, completion: Completion, asked: u64) {
        if let Some(queue) = sinks.queue.as_deref().filter(|_| asked & flags::COMPLETION != 0) {
            if self.queue.is_some_and(|ours| std::ptr::eq(ours, queue)) && queue.is_empty() {
                self.put(completion);
            } else {
                queue.push(completion);
            }
        }
        if let Some(counter) = sinks.counter(completion.flags) {
            counter.count();
        }
    }

    #[inline(always)]
    pub(crate) fn put(&mut self, completion: Completion) {
        let Completion { context, flags, len, buf, data, tag, source } = completion;
        let (context, len, buf) = (context as u64, len as u64, buf as u64);
        match self.entry_size {
            48 => self.room.put_words([context, flags, len, buf, data, tag]),
            ..24 => self.room.put_words([context]),
            24..40 => self.room.put_words([context, flags, len]),
            40..48 => self.room.put_words([context, flags, len, buf, data]),
            _ => self.room.put_words([context, flags, len, buf, data, tag, source]),
        }
        self.room = self.room.skip(self.entry_size);
    }
}
