//! A lane's input: a chain of receive slots, read in place. A header never spans two of them.

use selvedge_memory::{Source, Target};
use selvedge_transport::Header;

use super::buffers::{Buffers, Chunk, NO_SLOT};

pub struct Inbox {
    first: u32,
    last: u32,
    /// Bytes of the first slot that have been read.
    offset: usize,
}

/// A slot ended in the middle of a header.
pub struct ProtocolViolation;

impl Inbox {
    pub const EMPTY: Self = Self { first: NO_SLOT, last: NO_SLOT, offset: 0 };

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.first == NO_SLOT
    }

    #[inline(always)]
    pub fn push(&mut self, buffers: &mut Buffers, slot: u32, len: u32) {
        buffers.chunks[slot as usize] = Chunk { len, next: NO_SLOT };
        if self.is_empty() {
            self.first = slot;
        } else {
            buffers.chunks[self.last as usize].next = slot;
        }
        self.last = slot;
    }

    #[inline(always)]
    fn pop(&mut self, buffers: &Buffers) -> u32 {
        let slot = self.first;
        (self.first, self.offset) = (buffers.chunks[slot as usize].next, 0);
        slot
    }

    /// The rest of the first slot.
    #[inline(always)]
    pub fn unread<'a>(&self, buffers: &'a Buffers) -> Source<'a> {
        if self.is_empty() { Source::EMPTY } else { buffers.received(self.first).skip(self.offset) }
    }

    /// Moves past some of that.
    #[inline(always)]
    pub fn pass(&mut self, buffers: &mut Buffers, count: usize) {
        self.offset += count;
        if self.offset >= buffers.received(self.first).len() {
            buffers.recycle(self.pop(buffers));
        }
    }

    /// Fills as much of `target` as the first slot can.
    #[inline(always)]
    fn read_once(&mut self, buffers: &mut Buffers, target: Target<'_>) -> usize {
        let count = target.copy_from(self.unread(buffers));
        self.pass(buffers, count);
        count
    }

    #[inline(always)]
    pub fn header(&mut self, buffers: &mut Buffers) -> Result<Option<Header>, ProtocolViolation> {
        if self.is_empty() {
            return Ok(None);
        }
        let mut bytes = [0; Header::LEN];
        match self.read_once(buffers, bytes.as_mut_slice().into()) {
            Header::LEN => Ok(Some(Header::decode(&bytes))),
            _ => Err(ProtocolViolation),
        }
    }

    #[inline(always)]
    pub fn read(&mut self, buffers: &mut Buffers, target: Target<'_>) -> usize {
        let mut done = 0;
        while done < target.len() && !self.is_empty() {
            done += self.read_once(buffers, target.skip(done));
        }
        done
    }

    pub fn discard(&mut self, buffers: &mut Buffers) {
        while !self.is_empty() {
            buffers.discard(self.pop(buffers));
        }
    }
}
