//! The latest short unexpected messages, end to end in one buffer.
//!
//! Most are received soon and in order, and then need no entry in the matcher and no memory of their own.
//! Anything but taking the oldest first moves them all behind the matcher's, which came earlier.

use selvedge_memory::{Source, Target};
use selvedge_protocol::Fingerprint;
use selvedge_protocol::matching::Label;

use super::Envelope;

/// Above this, the copies cost more than the bookkeeping.
const LONGEST: usize = 2 << 10;
const MOST_BLOCKS: usize = (256 << 10) / BLOCK;
/// A record is whole blocks. The first has its source, its tag, its data, and its member, flags and length in
/// one word.
const BLOCK: usize = 32;

#[inline(always)]
fn blocks_for(len: usize) -> usize {
    (len + 2 * BLOCK - 1) / BLOCK
}

#[derive(Default)]
pub(super) struct Recent {
    /// It grows as it is needed.
    blocks: Vec<[u8; BLOCK]>,
    /// Where the oldest record starts, and where the newest ends.
    start: usize,
    end: usize,
}

impl Recent {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.end == 0
    }

    /// Adds a message that has come by `member`, if there is room.
    #[inline(always)]
    pub fn push(&mut self, envelope: &Envelope, member: u32, payload: Source<'_>) -> bool {
        let (len, Label { source, tag }) = (payload.len(), envelope.label);
        let end = self.end + blocks_for(len);
        let Some([head, body @ ..]) = self.blocks.get_mut(self.end..end).filter(|_| len <= LONGEST)
        else {
            return false;
        };
        let rest = u64::from(member) << 32 | u64::from(envelope.flags) << 16 | len as u64;
        Target::from(&mut head[..]).put_words([source.get(), tag, envelope.data, rest]);
        Target::from(body.as_flattened_mut()).copy_short(payload);
        self.end = end;
        true
    }

    /// Makes more room if it may, and that could be of use to a message of `len` bytes.
    pub fn grow(&mut self, len: usize) -> bool {
        let wanted = (2 * self.blocks.len()).max(4 * LONGEST / BLOCK);
        let grows = len <= LONGEST
            && wanted <= MOST_BLOCKS
            && self.blocks.try_reserve(wanted - self.blocks.len()).is_ok();
        if grows {
            self.blocks.resize(wanted, [0; BLOCK]);
        }
        grows
    }

    /// The oldest message, and the member that it came by.
    #[inline(always)]
    pub fn oldest(&self) -> Option<(Envelope, u32, Source<'_>)> {
        self.record_at(self.start)
    }

    /// Every message, oldest first.
    pub fn iter(&self) -> impl Iterator<Item = Envelope> {
        let mut at = self.start;
        std::iter::from_fn(move || {
            let (envelope, ..) = self.record_at(at)?;
            at += blocks_for(envelope.len);
            Some(envelope)
        })
    }

    #[inline(always)]
    fn record_at(&self, at: usize) -> Option<(Envelope, u32, Source<'_>)> {
        let (head, rest) = self.blocks.get(at..self.end)?.split_first()?;
        let [source, tag, data, last] =
            std::array::from_fn(|at| u64::from_ne_bytes(head.as_chunks().0[at]));
        let (label, len) =
            (Label { source: Fingerprint::new(source)?, tag }, usize::from(last as u16));
        let envelope = Envelope { label, len, data, flags: (last >> 16) as u8 };
        Some((envelope, (last >> 32) as u32, rest.as_flattened().get(..len)?.into()))
    }

    /// Takes out the oldest, which has `len` bytes.
    #[inline(always)]
    pub fn pop(&mut self, len: usize) {
        self.start += blocks_for(len);
        if self.start == self.end {
            (self.start, self.end) = (0, 0);
        }
    }
}
