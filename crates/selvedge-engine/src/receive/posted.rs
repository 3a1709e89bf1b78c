//! A receive that waits for its message.

use std::sync::Arc;

use selvedge_memory::{Buffer, Run};

use crate::{CompletionBindings, Receive, flags};

/// A posted receive, as the matcher holds it. It is all whole words, so that it can stay in registers.
#[derive(Clone, Copy)]
pub(crate) struct Entry {
    pub run: Run,
    pub context: usize,
    pub sort: Sort,
}

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u64)]
pub(crate) enum Sort {
    /// One message goes into the run, and is reported to the queue.
    Reported,
    /// The same, and it is only counted.
    Counted,
    /// The context is its key among the receiver's other receives.
    Other,
}

impl Entry {
    #[inline(always)]
    pub fn plain(run: Run, context: usize, asked: u64) -> Self {
        let sort = if asked & flags::COMPLETION != 0 { Sort::Reported } else { Sort::Counted };
        Self { run, context, sort }
    }

    /// Whether a message of `len` bytes has only to be copied into the run.
    #[inline(always)]
    pub fn takes(&self, len: usize) -> bool {
        self.sort != Sort::Other && self.run.target().len() >= len
    }

    /// The flags that a plain one was posted with, as far as they still matter.
    #[inline(always)]
    pub fn asked(&self) -> u64 {
        u64::from(self.sort == Sort::Reported) * flags::COMPLETION
    }
}

/// Any receive.
pub(crate) struct Waiting {
    /// For a multi-receive, what is left of it.
    pub buffer: Buffer,
    pub context: usize,
    pub flags: u64,
    pub share: Option<u32>,
    pub bindings: Option<Arc<CompletionBindings>>,
}

impl Waiting {
    #[inline(always)]
    pub fn new(receive: &Receive, bindings: Option<Arc<CompletionBindings>>) -> Self {
        let &Receive { buffer, context, flags, .. } = receive;
        Self { buffer, context, flags, share: None, bindings }
    }
}
