//! Where results go, and how reading them drives the endpoints that make them.

mod batch;
mod counter;
mod drivers;
mod entries;
mod group;
mod idle;
mod parking;
mod queue;
mod reservation;
mod sleeper;
mod spin;

use std::sync::Arc;

pub use batch::CompletionBatch;
pub use counter::{Counter, Place};
pub(crate) use counter::{nap_when_unlocked, run_due_actions, run_when_unlocked};
pub use drivers::{Attachment, Progress};
pub use group::Group;
pub(crate) use idle::shares_its_core;
pub use idle::{Manner, fruitful_spells};
pub use queue::CompletionQueue;
pub use reservation::Reservation;
use selvedge_memory::Target;
use selvedge_protocol::Name;
pub use sleeper::Sleeper;

use crate::{ANY, Address, Error, Result, flags};

/// A finished operation. It starts like `struct fi_cq_tagged_entry`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Completion {
    /// The caller's word.
    pub context: usize,
    /// What kind of operation it was.
    pub flags: u64,
    /// How many bytes were received.
    pub len: usize,
    /// Where they start.
    pub buf: usize,
    /// The sender's word, with `REMOTE_CQ_DATA`.
    pub data: u64,
    /// The message's tag.
    pub tag: u64,
    /// The sender, if the receiver reports sources and knows it.
    pub source: Address,
}

impl Completion {
    /// One with nothing but these two.
    #[inline(always)]
    pub const fn new(context: usize, flags: u64) -> Self {
        Self { context, flags, len: 0, buf: 0, data: 0, tag: 0, source: ANY }
    }

    #[inline(always)]
    pub(crate) fn from_words([context, flags, len, buf, data, tag, source]: [u64; 7]) -> Self {
        let (context, len, buf) = (context as usize, len as usize, buf as usize);
        Self { context, flags, len, buf, data, tag, source }
    }

    /// Its first `N` words, of 7.
    #[inline(always)]
    pub(crate) fn words<const N: usize>(self) -> [u64; N] {
        let Self { context, flags, len, buf, data, tag, source } = self;
        let all = [context as u64, flags, len as u64, buf as u64, data, tag, source];
        std::array::from_fn(|index| all[index])
    }

    /// Writes its first `size` bytes into `room`, and returns what is left of that.
    #[inline(always)]
    pub(crate) fn put(self, room: Target<'_>, size: usize) -> Target<'_> {
        match size {
            48 => room.put_words(self.words::<6>()),
            ..24 => room.put_words(self.words::<1>()),
            24..40 => room.put_words(self.words::<3>()),
            40..48 => room.put_words(self.words::<5>()),
            _ => room.put_words(self.words::<7>()),
        }
        room.skip(size)
    }
}

/// An operation that failed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    /// As much as is known.
    pub completion: Completion,
    /// What went wrong.
    pub error: Error,
    /// The bytes that a truncated message lost.
    pub overflow: usize,
    /// For a message that arrived well from a peer that is not in the address vector.
    pub source_name: Option<Name>,
}

impl Failure {
    /// One with nothing but these two.
    pub fn new(completion: Completion, error: Error) -> Self {
        Self { completion, error, overflow: 0, source_name: None }
    }
}

/// Where a transmit or a receive context reports.
#[derive(Clone, Default)]
pub struct CompletionBindings {
    /// Gets every failure, and each success that asked with `COMPLETION`.
    pub queue: Option<Arc<CompletionQueue>>,
    /// Counts sends, or receives.
    pub messages: Option<Arc<Counter>>,
    /// Counts writes and plain atomics: ours, or peers'.
    pub writes: Option<Arc<Counter>>,
    /// Counts reads and fetching atomics: ours, or peers'.
    pub reads: Option<Arc<Counter>>,
}

impl CompletionBindings {
    #[inline(always)]
    pub(crate) fn counter(&self, kind: u64) -> Option<&Counter> {
        if kind & (flags::SEND | flags::RECV) != 0 {
            self.messages.as_deref()
        } else if kind & (flags::WRITE | flags::REMOTE_WRITE) != 0 {
            self.writes.as_deref()
        } else {
            self.reads.as_deref()
        }
    }

    /// [`CompletionQueue::admit`], if there is a queue.
    #[inline(always)]
    pub fn admit(&self) -> Result {
        self.queue.as_ref().map_or(Ok(()), |queue| queue.admit())
    }

    /// Whether there is a queue, and it is full.
    #[inline(always)]
    pub(crate) fn is_full(&self) -> bool {
        self.queue.as_ref().is_some_and(|queue| queue.is_full())
    }

    /// Reports a success of an operation that had the flags `asked`.
    #[inline(always)]
    pub fn succeed(&self, completion: Completion, asked: u64) {
        if let Some(queue) = self.queue.as_ref().filter(|_| asked & flags::COMPLETION != 0) {
            queue.push(completion);
        }
        if let Some(counter) = self.counter(completion.flags) {
            counter.count();
        }
    }

    /// Reports a failure, whatever the operation asked for. That of an inject has no context.
    #[cold]
    pub fn fail(&self, failure: Failure) {
        if failure.error != Error::Cancelled {
            crate::inspect::count_failure();
        }
        let counter = self.counter(failure.completion.flags);
        if let Some(queue) = &self.queue {
            queue.push_failure(failure);
        }
        if let Some(counter) = counter {
            counter.count_error();
        }
    }

    fn counters(&self) -> impl Iterator<Item = &Arc<Counter>> {
        [&self.messages, &self.writes, &self.reads].into_iter().flatten()
    }

    /// Whether a thread may block on any of them.
    pub(crate) fn is_waitable(&self) -> bool {
        self.queue.iter().any(|queue| queue.is_waitable())
            || self.counters().any(|counter| counter.is_waitable())
    }

    /// Has each of them drive `driver` when it is read.
    pub fn attach(&self, driver: &Arc<dyn Progress>) -> Result<Vec<Attachment>> {
        let queue = self.queue.iter().map(|queue| queue.attach(driver.clone()));
        queue.chain(self.counters().map(|counter| counter.attach(driver.clone()))).collect()
    }
}
