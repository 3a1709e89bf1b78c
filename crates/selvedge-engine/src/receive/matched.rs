//! A receive and its message, from the match until the completion.

use std::sync::Arc;

use selvedge_memory::Buffer;
use selvedge_protocol::Fingerprint;
use selvedge_protocol::frame::{Header, flag};
use selvedge_protocol::matching::Label;

use crate::{ANY, Address, Completion, CompletionBindings, flags};

#[inline(always)]
pub(super) const fn kind_of(tagged: bool) -> u64 {
    flags::RECV | if tagged { flags::TAGGED } else { flags::MSG }
}

/// What is known of a message apart from its bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Envelope {
    pub label: Label,
    pub len: usize,
    pub data: u64,
    /// The frame's flags.
    pub flags: u8,
}

impl Envelope {
    #[inline(always)]
    pub fn of(header: &Header, source: Fingerprint, len: usize) -> Self {
        let label = Label { source, tag: header.tag };
        Self { label, len, data: header.data, flags: header.flags }
    }

    #[inline(always)]
    pub fn is_tagged(&self) -> bool {
        self.flags & flag::TAGGED != 0
    }

    #[inline(always)]
    pub fn completion(&self, context: usize, source: Option<Address>) -> Completion {
        const KINDS: [u64; 4] = {
            assert!(flag::TAGGED == 1 && flag::DATA == 2);
            let [plain, tagged] = [kind_of(false), kind_of(true)];
            [plain, tagged, plain | flags::REMOTE_CQ_DATA, tagged | flags::REMOTE_CQ_DATA]
        };
        Completion {
            context,
            flags: KINDS[usize::from(self.flags & 3)],
            len: self.len,
            buf: 0,
            data: self.data,
            tag: self.label.tag,
            source: source.unwrap_or(ANY),
        }
    }
}

pub(crate) struct Matched {
    /// For a multi-receive, this message's part.
    pub buffer: Buffer,
    pub envelope: Envelope,
    pub context: usize,
    pub flags: u64,
    /// The multi-receive buffer that it is part of.
    pub share: Option<u32>,
    pub bindings: Option<Arc<CompletionBindings>>,
}

impl Matched {
    /// How many of the message's bytes there is room for.
    #[inline(always)]
    pub fn wanted(&self) -> usize {
        self.envelope.len.min(self.buffer.len())
    }
}
