//! Completions of short sends, kept until the next round of progress.
//!
//! Reading a queue drives the endpoint, which can then put them straight in the reader's array. That saves
//! taking the queue's lock twice. It is only for a queue on which nobody sleeps.

use std::sync::Arc;

use crate::{Completion, CompletionBatch, CompletionBindings, CompletionQueue};

const MOST: usize = 64;

pub(in crate::operations) struct Sent {
    queue: Option<Arc<CompletionQueue>>,
    /// Each one's context and flags.
    unreported: [(usize, u64); MOST],
    len: usize,
    /// How many may be kept: none while the queue is full.
    limit: usize,
}

impl Default for Sent {
    fn default() -> Self {
        Self { queue: None, unreported: [(0, 0); MOST], len: 0, limit: 0 }
    }
}

impl Sent {
    /// Whether a sender with these bindings may use [`Sent::push`]. One queue is served: the first
    /// to ask.
    pub fn admit(&mut self, bindings: &CompletionBindings) -> bool {
        let is_plain =
            |queue: &&Arc<CompletionQueue>| !queue.is_waitable() && bindings.messages.is_none();
        let Some(queue) = bindings.queue.as_ref().filter(is_plain) else { return false };
        Arc::ptr_eq(self.queue.get_or_insert_with(|| queue.clone()), queue)
    }

    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.len < self.limit
    }

    /// Looks again at whether the queue is full, if it was.
    #[inline(always)]
    pub fn reopen(&mut self) {
        if self.limit == 0 {
            self.queue_all();
        }
    }

    /// There must be room.
    #[inline(always)]
    pub fn push(&mut self, context: usize, flags: u64) {
        self.unreported[self.len % MOST] = (context, flags);
        self.len += 1;
    }

    /// Call before anything else can complete, so that the order is kept.
    #[inline(always)]
    pub fn report(&mut self, batch: &mut CompletionBatch<'_>) {
        if self.len == 0 {
            return;
        }
        if !(batch.has_room_for(self.len)
            && self.queue.as_ref().is_some_and(|queue| batch.is_next_for(queue)))
        {
            return self.queue_all();
        }
        for &(context, flags) in self.unreported.iter().take(std::mem::take(&mut self.len)) {
            batch.put(Completion::new(context, flags));
        }
    }

    /// Whether a send's completion can be put in `batch`. Call it after [`Sent::report`].
    #[inline(always)]
    pub fn goes_to(&self, batch: &CompletionBatch<'_>) -> bool {
        self.queue.as_ref().is_some_and(|queue| batch.is_next_for(queue)) && !batch.is_full()
    }

    /// Reports one at once. The same holds.
    #[inline(always)]
    pub fn report_one(&mut self, batch: &mut CompletionBatch<'_>, context: usize, flags: u64) {
        let completion = Completion::new(context, flags);
        if self.goes_to(batch) {
            batch.put(completion);
        } else if let Some(queue) = &self.queue {
            queue.push(completion);
            self.limit = if queue.is_full() { 0 } else { MOST };
        }
    }

    /// [`Sent::report`], with nobody reading.
    #[inline(always)]
    pub fn flush(&mut self) {
        if self.len > 0 {
            self.queue_all();
        }
    }

    #[cold]
    fn queue_all(&mut self) {
        let Some(queue) = &self.queue else { return };
        for &(context, flags) in self.unreported.iter().take(std::mem::take(&mut self.len)) {
            queue.push(Completion::new(context, flags));
        }
        self.limit = if queue.is_full() { 0 } else { MOST };
    }
}
