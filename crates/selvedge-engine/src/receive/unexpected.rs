//! A message that waits for its receive.

use selvedge_protocol::credit::FREE_BYTES;
use selvedge_protocol::matching::Label;

use super::Envelope;
use crate::bytes::Bytes;

/// An unexpected message.
pub(crate) struct Message {
    pub(super) data: u64,
    pub(super) member: u32,
    pub(super) flags: u8,
    pub(super) body: Body,
}

pub(crate) enum Body {
    Whole(Bytes),
    /// The member's worker has it, and holds `cost` bytes for it.
    Held {
        token: u32,
        len: usize,
        cost: usize,
    },
}

/// What a whole message of `len` bytes counts for among its receiver's bytes.
#[inline(always)]
pub(super) fn cost_of(len: usize) -> usize {
    if len > FREE_BYTES { len } else { 0 }
}

impl Message {
    #[inline(always)]
    pub fn new(envelope: &Envelope, member: u32, body: Body) -> Self {
        Self { data: envelope.data, member, flags: envelope.flags, body }
    }

    #[inline(always)]
    pub fn envelope(&self, label: Label) -> Envelope {
        let len = match &self.body {
            Body::Whole(bytes) => bytes.len(),
            Body::Held { len, .. } => *len,
        };
        Envelope { label, len, data: self.data, flags: self.flags }
    }

    #[inline(always)]
    pub fn cost(&self) -> usize {
        match &self.body {
            Body::Whole(bytes) => cost_of(bytes.len()),
            Body::Held { cost, .. } => *cost,
        }
    }
}
