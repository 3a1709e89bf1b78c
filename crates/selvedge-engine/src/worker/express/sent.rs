//! Completions of short sends, kept with the worker until its next turn.
//!
//! Reading a queue drives the worker, which can then put them straight in the reader's array. That saves
//! taking the queue's lock twice. It is only for a queue on which nobody sleeps.

use std::sync::Arc;

use crate::{Completion, CompletionQueue, Outlet, Sinks};

const MOST: usize = 64;

#[derive(Default)]
pub(crate) struct Sent {
    queue: Option<Arc<CompletionQueue>>,
    /// Each one's context and flags.
    unreported: Vec<(usize, u64)>,
}

impl Sent {
    /// Whether a sender with these sinks may use [`Sent::push`]. One queue is served: the first to ask.
    pub fn admit(&mut self, sinks: &Sinks) -> bool {
        let is_plain =
            |queue: &&Arc<CompletionQueue>| !queue.is_waitable() && sinks.messages.is_none();
        let Some(queue) = sinks.queue.as_ref().filter(is_plain) else { return false };
        self.unreported.reserve_exact(MOST - self.unreported.len());
        Arc::ptr_eq(self.queue.get_or_insert_with(|| queue.clone()), queue)
    }

    #[inline(always)]
    pub fn push(&mut self, context: usize, flags: u64) {
        if self.unreported.len() == self.unreported.capacity() {
            return self.push_after_flush(context, flags);
        }
        self.unreported.push((context, flags));
    }

    #[cold]
    fn push_after_flush(&mut self, context: usize, flags: u64) {
        self.queue_all();
        self.unreported.push((context, flags));
    }

    /// Call before anything else can complete, so that the order is kept.
    #[inline(always)]
    pub fn report(&mut self, outlet: &mut Outlet<'_>) {
        if self.unreported.is_empty() {
            return;
        }
        let has_room = self.unreported.len() * outlet.entry_size <= outlet.room.len();
        if !(has_room && self.queue.as_ref().is_some_and(|queue| outlet.is_next_for(queue))) {
            return self.queue_all();
        }
        for &(context, flags) in &self.unreported {
            outlet.room = Completion::new(context, flags).put(outlet.room, outlet.entry_size);
        }
        self.unreported.clear();
    }

    /// [`Sent::report`], with nobody reading.
    #[inline(always)]
    pub fn flush(&mut self) {
        if !self.unreported.is_empty() {
            self.queue_all();
        }
    }

    #[cold]
    fn queue_all(&mut self) {
        let Some(queue) = &self.queue else { return };
        for (context, flags) in self.unreported.drain(..) {
            queue.push(Completion::new(context, flags));
        }
    }
}
