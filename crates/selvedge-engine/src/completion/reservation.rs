//! Room in completion queues, taken before operations start so that no result can be lost.

use std::sync::Arc;

use super::{CompletionBindings, CompletionQueue};
use crate::Result;

/// Room for the same number of results in each queue that a table of operations may report to. The
/// table raises it as it grows, so starting an operation usually costs nothing.
#[derive(Default)]
pub struct Reservation {
    queues: Vec<Arc<CompletionQueue>>,
    count: usize,
}

impl Reservation {
    /// Takes in the queue of `bindings`, and lets go of any that nobody else holds.
    pub fn include(&mut self, bindings: &CompletionBindings) -> Result {
        self.queues.retain(|queue| Arc::strong_count(queue) > 1);
        let is_new = |queue: &&Arc<_>| !self.queues.iter().any(|other| Arc::ptr_eq(queue, other));
        if let Some(queue) = bindings.queue.as_ref().filter(is_new) {
            queue.reserve(self.count)?;
            self.queues.push(queue.clone());
        }
        Ok(())
    }

    /// Has room for at least `count` results.
    #[inline]
    pub fn cover(&mut self, count: usize) -> Result {
        if count <= self.count { Ok(()) } else { self.raise(count) }
    }

    #[cold]
    fn raise(&mut self, count: usize) -> Result {
        let more = count - self.count;
        for (index, queue) in self.queues.iter().enumerate() {
            queue.reserve(more).inspect_err(|_| {
                self.queues[..index].iter().for_each(|raised| raised.release(more));
            })?;
        }
        self.count = count;
        Ok(())
    }

    /// [`CompletionQueue::admit`], for each queue.
    #[inline]
    pub fn admit(&self) -> Result {
        self.queues.iter().try_for_each(|queue| queue.admit())
    }

    /// Whether any of the queues is full.
    #[inline]
    pub(crate) fn is_full(&self) -> bool {
        self.queues.iter().any(|queue| queue.is_full())
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.queues.iter().for_each(|queue| queue.release(self.count));
    }
}
