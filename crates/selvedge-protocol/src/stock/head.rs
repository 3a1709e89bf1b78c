//! The header of one of stock's frames. Its numbers are little-endian, as the greeting has shown.
//!
//! | Bytes | Content |
//! |---|---|
//! | 0, 1 | The version, 3, and the operation |
//! | 2 to 4 | Flags |
//! | 4 | In a message, 2 for an acknowledgement |
//! | 5, 6, 7 | The number of spans, the size of the header, and a count of frames that debug builds check |
//! | 8 to 16 | The size of the frame, with its header |
//! | Then | Any queue data; then the tag, or the spans |

use std::ops::Range;

use crate::frame::{Access, Span, word};

const VERSION: u8 = 3;
pub(super) const SHORTEST: usize = 16;
pub(super) const LONGEST: usize = SHORTEST + 8 + Access::MAX_SPANS * Span::LEN;

const HAS_DATA: u8 = 1;
const WANTS_ACK: u8 = 4;
/// The same, for a write to persistent memory.
const WANTS_COMMIT: u8 = 8;
const IS_ACK: u8 = 2;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Operation {
    #[default]
    Ack,
    Message,
    /// With the tag.
    Tagged(u64),
    /// With the number of spans.
    Read(u8),
    Reply,
    Write(u8),
}

/// What a header says.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Fields {
    pub operation: Operation,
    pub data: Option<u64>,
    pub wants_ack: bool,
    /// What follows the header and its spans.
    pub len: u64,
}

/// The bytes that go before the payload of one of our frames.
#[derive(Clone, Copy, Debug)]
pub struct Head {
    bytes: [u8; SHORTEST + Span::LEN],
    len: usize,
}

impl Default for Head {
    fn default() -> Self {
        Self { bytes: [0; _], len: 0 }
    }
}

impl Head {
    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }

    pub(super) fn add(&mut self, word: u64) {
        self.bytes[self.len..][..8].copy_from_slice(&word.to_le_bytes());
        self.len += 8;
    }
}

impl Fields {
    pub fn encode(&self, sequence: u8) -> Head {
        let (code, spans, tag) = match self.operation {
            Operation::Ack | Operation::Message => (0, 0, None),
            Operation::Tagged(tag) => (1, 0, Some(tag)),
            Operation::Read(spans) => (2, spans, None),
            Operation::Reply => (3, 0, None),
            Operation::Write(spans) => (4, spans, None),
        };
        let flags = u8::from(self.data.is_some()) * HAS_DATA + u8::from(self.wants_ack) * WANTS_ACK;
        let ack = u8::from(self.operation == Operation::Ack) * IS_ACK;
        let words = self.data.into_iter().chain(tag);
        let size = SHORTEST + 8 * words.clone().count() + Span::LEN * usize::from(spans);
        let mut head = Head::default();
        head.add(u64::from_le_bytes([VERSION, code, flags, 0, ack, spans, size as u8, sequence]));
        head.add(size as u64 + self.len);
        words.for_each(|word| head.add(word));
        head
    }

    /// How long the header that starts with `bytes` is, as far as they tell. `None` if it is none.
    pub fn size(bytes: &[u8]) -> Option<usize> {
        let Some(base) = bytes.first_chunk::<SHORTEST>() else { return Some(SHORTEST) };
        Some(base[6].into())
            .filter(|size| base[0] == VERSION && (SHORTEST..=LONGEST).contains(size))
    }

    /// Reads a whole header, and says where in it the spans are.
    pub fn decode(bytes: &[u8]) -> Option<(Self, Range<usize>)> {
        let &[_, code, flags, _, detail, spans, ..] = bytes else { return None };
        // A read and its reply have no use for flags.
        let flags = if matches!(code, 2 | 3) { 0 } else { flags };
        let data = if flags & HAS_DATA != 0 { Some(word(bytes, SHORTEST)?) } else { None };
        let rest = SHORTEST + 8 * usize::from(data.is_some());
        let (operation, spans) = match code {
            0 if detail == IS_ACK => (Operation::Ack, 0),
            0 => (Operation::Message, 0),
            1 => (Operation::Tagged(word(bytes, rest)?), 0),
            2 => (Operation::Read(spans), usize::from(spans)),
            3 => (Operation::Reply, 0),
            4 => (Operation::Write(spans), usize::from(spans)),
            _ => return None,
        };
        let place = rest..rest + spans * Span::LEN;
        let len = word(bytes, 8)?.checked_sub(bytes.len() as u64)?;
        let wants_ack = flags & (WANTS_ACK | WANTS_COMMIT) != 0;
        let fits = place.end <= bytes.len() && spans <= Access::MAX_SPANS;
        fits.then_some((Self { operation, data, wants_ack, len }, place))
    }
}
