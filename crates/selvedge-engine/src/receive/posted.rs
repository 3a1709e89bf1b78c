//! A receive that waits for its message.

use std::sync::Arc;

use selvedge_memory::{Buffer, Run, Source};

use super::Envelope;
use crate::{Address, Completion, CompletionBindings, Receive, flags};

/// A posted receive, as the matcher holds it. It is all whole words, so that it can stay in registers.
#[derive(Clone, Copy)]
pub(super) struct Entry {
    pub run: Run,
    pub context: usize,
    pub sort: Sort,
}

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u64)]
pub(super) enum Sort {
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

    /// Whether a message of `len` bytes has only to be copied into the run. With `ONLY_REPORTED`, it must
    /// also be reported.
    #[inline(always)]
    pub fn takes<const ONLY_REPORTED: bool>(&self, len: usize) -> bool {
        (self.sort == Sort::Reported || !ONLY_REPORTED && self.sort == Sort::Counted)
            && self.run.target().len() >= len
    }

    /// Copies in a message that it takes, which is from `source`.
    #[inline(always)]
    pub fn fill(
        self,
        envelope: &Envelope,
        payload: Source<'_>,
        source: Option<Address>,
    ) -> Completion {
        self.run.target().copy_short(payload);
        Completion { buf: self.run.address(), ..envelope.completion(self.context, source) }
    }

    /// The flags that a plain one was posted with, as far as they still matter.
    #[inline(always)]
    pub fn asked(&self) -> u64 {
        u64::from(self.sort == Sort::Reported) * flags::COMPLETION
    }
}

/// Which receives a message may be given straight to. Each costs the code that has it some instructions.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Reach {
    /// The oldest of all, if it is plain.
    Oldest,
    /// Any plain one.
    Plain,
    /// Multi-receive buffers too, and receives in several pieces.
    Others,
}

/// What came of giving a whole message straight to a receive.
pub(crate) enum Delivery {
    /// It is in place, and this is to be reported as these flags ask.
    Done(Completion, u64),
    /// No receive accepts it.
    Unexpected,
    /// The one that does needs more than a copy, and has been left as it was.
    Declined,
}

/// Any receive.
pub(super) struct Waiting {
    /// For a multi-receive, what is left of it.
    pub buffer: Buffer,
    pub context: usize,
    pub flags: u64,
    pub share: Option<u32>,
    pub bindings: Option<Arc<CompletionBindings>>,
}

impl Waiting {
    #[inline(always)]
    pub fn new(receive: &mut Receive, bindings: Option<Arc<CompletionBindings>>) -> Self {
        let (buffer, &mut Receive { context, flags, .. }) =
            (std::mem::take(&mut receive.buffer), receive);
        Self { buffer, context, flags, share: None, bindings }
    }
}
