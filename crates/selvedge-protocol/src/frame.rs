//! Frames: what a lane carries once the handshake is over. All numbers are little-endian.
//!
//! | Kind | `id` | `tag` | `data` | Payload |
//! |---|---|---|---|---|
//! | `MESSAGE` | the send, if `ACKNOWLEDGE` | tag | queue data | the message |
//! | `RTS` | the send | tag | queue data | length (8 bytes), then any offer |
//! | `CTS` | the send | bytes wanted | the `id` to put on `DATA` | |
//! | `DATA` | from `CTS` | offset | | part of a message or write |
//! | `REPLY` | the request | offset | | part of what was read or fetched |
//! | `DONE` | the request | a [`Status`] | | nothing, or [`MoreDone`] |
//! | `CREDIT` | the byte window | bytes | messages | |
//! | `WRITE`, `READ`, `ATOMIC` | the request, or if `UNASKED` its sender | | queue data | [`Access`], then operands or an offer |
//! | `PUT` | the request if `ACKNOWLEDGE`, or else its sender | address | key | what is written |
//! | `GRANT` | | key | the region's first address | its length (8 bytes), then an offer |
//! | `GRANT`, empty | | key | a [`Granting`] | |
//! | `WITHDRAW` | the send or write | | | |
//! | `PART` | the proposal | a [`Parting`] | | |
//! | `REST` | that of the frame that was cut | | that frame's kind | the rest of its payload |
//! | `ASK` | | | | |
//! | `ACK` | frames read whole | | | |
//! | `RESUME` | frames begun | bytes missing from the last | the number of the new lane; above it, how far the last one's adapter got | |
//!
//! A stream between hosts outlives its lanes. Each end numbers its frames, apart from the last three
//! kinds, and keeps them until they are acknowledged. On a new lane each end first sends `RESUME`,
//! and the other goes on from that byte. There an offer starts with its lane's number (4 bytes),
//! since it is void on any later one.

/// The start of every frame.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Header {
    /// One of [`kind`].
    pub kind: u8,
    /// Bits from [`flag`].
    pub flags: u8,
    /// The receive context that the frame is for.
    pub context: u16,
    /// The bytes of payload that follow.
    pub len: u32,
    /// An operation, as the module's table says.
    pub id: u32,
    /// See the module's table.
    pub tag: u64,
    /// See the module's table.
    pub data: u64,
}

/// The values of [`Header::kind`].
pub mod kind {
    /// A whole message.
    pub const MESSAGE: u8 = 1;
    /// Request to send: a rendezvous message, whose bytes stay with the sender until a receive
    /// matches it.
    pub const RTS: u8 = 2;
    /// Clear to send: asks for the bytes of a rendezvous message or write.
    pub const CTS: u8 = 3;
    /// Bytes that `CTS` asked for.
    pub const DATA: u8 = 4;
    /// Bytes that a read or a fetching atomic asked for.
    pub const REPLY: u8 = 5;
    /// Ends a request.
    pub const DONE: u8 = 6;
    /// Lets the peer send more messages.
    pub const CREDIT: u8 = 7;
    /// Writes registered memory.
    pub const WRITE: u8 = 8;
    /// Reads registered memory.
    pub const READ: u8 = 9;
    /// Updates registered memory element by element.
    pub const ATOMIC: u8 = 10;
    /// Takes back a rendezvous message or write. No more of its bytes will come.
    pub const WITHDRAW: u8 = 11;
    /// A step in closing an idle lane with nothing in flight either way.
    pub const PART: u8 = 12;
    /// Finishes a frame that a broken lane cut short.
    pub const REST: u8 = 13;
    /// A `WRITE` of one span that brings its bytes. Without `ACKNOWLEDGE` it costs a message's credit, and
    /// is answered only if it fails.
    pub const PUT: u8 = 14;
    /// Lets the peer reach a region by itself: by its adapter, or on one host while the program is away.
    pub const GRANT: u8 = 15;
    /// Asks for `ACK`.
    pub const ASK: u8 = 16;
    /// Says how many frames need not be kept any longer.
    pub const ACK: u8 = 17;
    /// The first frame on a lane that replaces another.
    pub const RESUME: u8 = 18;
    /// Added to a `MESSAGE` that has no use for its `id`, it does the work of `ACK` too.
    pub const ACKING: u8 = 64;
    /// Added to a kind, it does the work of `ASK` too.
    pub const ASKING: u8 = 128;

    /// Whether a kind as it is on the wire is `MESSAGE`.
    pub fn is_message(kind: u8) -> bool {
        kind & !(ACKING | ASKING) == MESSAGE
    }
}

/// The bits of [`Header::flags`].
pub mod flag {
    /// A message that matches tagged receives.
    pub const TAGGED: u8 = 1;
    /// `data` is for the receiver's completion queue.
    pub const DATA: u8 = 2;
    /// A message or a `PUT` to be answered with `DONE` once it has arrived whole.
    pub const ACKNOWLEDGE: u8 = 4;
    /// With `ACKNOWLEDGE`: not until a receive has taken it.
    pub const ON_MATCH: u8 = 8;
    /// A write whose bytes stay with the initiator until the target asks for them.
    pub const RENDEZVOUS: u8 = 16;
    /// With `RENDEZVOUS`: it takes effect after earlier writes that have this flag.
    pub const ORDERED: u8 = 4;
    /// An `RTS` or a `WRITE` whose offer is of GPU memory on the same host.
    pub const ON_DEVICE: u8 = 128;
    /// A `REPLY` that also ends its request, with success.
    pub const LAST: u8 = 32;
    /// An atomic that returns the old values.
    pub const FETCH: u8 = 64;
    /// A `WRITE` with `DATA` that asks for no answer, as a `PUT` may. It is also on the `DONE` for either, if that fails.
    pub const UNASKED: u8 = 8;
    /// A `CREDIT` that asks for messages to go by rendezvous until the next one.
    pub const THROTTLED: u8 = 128;
}

impl Header {
    /// A header's size on the wire.
    pub const LEN: usize = 28;
    /// The same in its compact form.
    pub const COMPACT_LEN: usize = 12;

    /// The frame that brings all the `len` bytes which the request `id` fetches.
    #[inline(always)]
    pub fn whole_reply(id: u32, len: u32) -> Self {
        Self { kind: kind::REPLY, flags: flag::LAST, len, id, ..Self::default() }
    }

    /// The frame that ends the request `id`.
    #[inline(always)]
    pub fn done(id: u32, status: Status) -> Self {
        Self { kind: kind::DONE, id, tag: status as u64, ..Self::default() }
    }

    /// The wire form.
    #[inline(always)]
    pub fn encode(&self) -> [u8; Self::LEN] {
        let first = u64::from(self.kind)
            | u64::from(self.flags) << 8
            | u64::from(self.context) << 16
            | u64::from(self.len) << 32;
        let mut bytes = [0; Self::LEN];
        bytes[..8].copy_from_slice(&first.to_le_bytes());
        bytes[8..16].copy_from_slice(&self.tag.to_le_bytes());
        bytes[16..24].copy_from_slice(&self.data.to_le_bytes());
        bytes[24..].copy_from_slice(&self.id.to_le_bytes());
        bytes
    }

    /// Any bytes make a header. Whether its fields make sense is for the reader to check.
    #[inline(always)]
    pub fn decode(bytes: &[u8; Self::LEN]) -> Self {
        let first = word(bytes, 0).unwrap_or(0);
        Self {
            kind: first as u8,
            flags: (first >> 8) as u8,
            context: (first >> 16) as u16,
            len: (first >> 32) as u32,
            tag: word(bytes, 8).unwrap_or(0),
            data: word(bytes, 16).unwrap_or(0),
            id: u32::from_le_bytes([bytes[24], bytes[25], bytes[26], bytes[27]]),
        }
    }

    /// A shorter form, for a message that has only flags, a tag and a short length.
    #[inline(always)]
    pub fn encode_compact(&self) -> Option<[u8; Self::COMPACT_LEN]> {
        (self.kind == kind::MESSAGE && self.data == 0 && self.id == 0 && self.context == 0)
            .then_some(())?;
        let len = u16::try_from(self.len).ok()?;
        let first = u32::from(self.kind) | u32::from(self.flags) << 8 | u32::from(len) << 16;
        let mut bytes = [0; Self::COMPACT_LEN];
        bytes[..4].copy_from_slice(&first.to_le_bytes());
        bytes[4..].copy_from_slice(&self.tag.to_le_bytes());
        Some(bytes)
    }

    /// [`Header::decode`], for that form.
    #[inline(always)]
    pub fn decode_compact(bytes: &[u8; Self::COMPACT_LEN]) -> Self {
        let (len, tag) = (u16::from_le_bytes([bytes[2], bytes[3]]), word(bytes, 4).unwrap_or(0));
        Self { kind: bytes[0], flags: bytes[1], len: len.into(), tag, ..Self::default() }
    }

    /// For a `PUT`: the `WRITE` that it stands for, apart from the length, and the span of that.
    #[inline(always)]
    pub fn as_write(&self) -> (Self, Span) {
        let tag = Access { spans: 1, ..Access::default() }.encode();
        let span = Span { address: self.tag, len: self.len.into(), key: self.data };
        (Self { kind: kind::WRITE, flags: 0, tag, data: 0, ..*self }, span)
    }

    /// Whether it is a whole message for the first receive context, that wants no answer.
    #[inline(always)]
    pub fn is_plain_message(&self) -> bool {
        self.kind == kind::MESSAGE && !self.has(!(flag::TAGGED | flag::DATA)) && self.context == 0
    }

    /// The same, or one that wants an answer.
    #[inline(always)]
    pub fn is_whole_message(&self) -> bool {
        let flags = self.flags & !(flag::ACKNOWLEDGE | flag::ON_MATCH);
        Self { flags, ..*self }.is_plain_message()
    }

    /// Whether it is a write that costs a message's credit, and is answered only if it fails.
    #[inline(always)]
    pub fn is_silent_write(&self) -> bool {
        match self.kind {
            kind::PUT => !self.has(flag::ACKNOWLEDGE),
            kind::WRITE => self.has(flag::UNASKED),
            _ => false,
        }
    }

    /// Whether any of `flags` is set.
    #[inline(always)]
    pub fn has(&self, flags: u8) -> bool {
        self.flags & flags != 0
    }
}

/// The 64-bit number at `offset`, if `bytes` reaches that far.
#[inline(always)]
pub fn word(bytes: &[u8], offset: usize) -> Option<u64> {
    Some(u64::from_le_bytes(*bytes.get(offset..)?.first_chunk()?))
}

/// How a request ended at its target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// It was carried out.
    Done = 0,
    /// No open region has that key, range and access right.
    Denied = 1,
    /// The target lacks that receive context or atomic operation.
    Unsupported = 2,
    /// The target failed part of the way through.
    Failed = 3,
}

impl Status {
    /// A value that we do not know counts as a failure.
    pub fn decode(value: u64) -> Self {
        match value {
            0 => Self::Done,
            1 => Self::Denied,
            2 => Self::Unsupported,
            _ => Self::Failed,
        }
    }
}

/// Further requests that a `DONE` ends, 4 bytes each. They have all succeeded, and none fetches anything.
#[derive(Clone, Copy, Default)]
pub struct MoreDone {
    requests: [[u8; 4]; Self::MOST],
    len: usize,
}

impl MoreDone {
    /// As many as a short frame holds.
    pub const MOST: usize = 8;

    /// The first [`MoreDone::MOST`] of `requests`.
    #[inline(always)]
    pub fn of(requests: &[u32]) -> Self {
        let mut more = Self { len: requests.len().min(Self::MOST), ..Self::default() };
        more.requests.iter_mut().zip(requests).for_each(|(to, it)| *to = it.to_le_bytes());
        more
    }

    /// Room for the payload of a `DONE` with this header, if that is sound.
    #[inline(always)]
    pub fn expected(header: &Header) -> Option<Self> {
        let len = header.len as usize / 4;
        (header.len.is_multiple_of(4) && len <= Self::MOST && (header.flags, header.tag) == (0, 0))
            .then(|| Self { len, ..Self::default() })
    }

    /// The wire form.
    #[inline(always)]
    pub fn bytes(&self) -> &[u8] {
        self.requests[..self.len].as_flattened()
    }

    /// The same, to be filled.
    #[inline(always)]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        self.requests[..self.len].as_flattened_mut()
    }

    /// All that the frame ends, given the `first`, which its header names.
    #[inline(always)]
    pub fn after(&self, first: u32) -> impl Iterator<Item = u32> {
        std::iter::once(first)
            .chain(self.requests[..self.len].iter().map(|it| u32::from_le_bytes(*it)))
    }
}

/// The steps of `PART`. The end that proposed closes the lane once it has the agreement, which comes behind
/// all the other's frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Parting {
    /// The sender has no more use for the lane. A busy peer ignores this.
    Propose = 0,
    /// The sender starts nothing more on the lane, unless it hears [`Parting::Stay`].
    Agree = 1,
    /// The proposal is void.
    Stay = 2,
}

impl Parting {
    /// `None` for a value that we do not know.
    pub fn decode(value: u64) -> Option<Self> {
        [Self::Propose, Self::Agree, Self::Stay].into_iter().find(|step| *step as u64 == value)
    }
}

/// The steps before and after a `GRANT` between adapters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Granting {
    /// The sender would like one.
    Ask = 0,
    /// The region is closing. A peer that has an access to it in flight starts no other, and waits to hear this again.
    Recall = 1,
    /// The sender has let go of the region.
    Release = 2,
}

impl Granting {
    /// `None` for a value that we do not know.
    pub fn decode(value: u64) -> Option<Self> {
        [Self::Ask, Self::Recall, Self::Release].into_iter().find(|step| *step as u64 == value)
    }

    /// Its frame, for the region with this key.
    pub fn header(self, key: u64) -> Header {
        Header { kind: kind::GRANT, tag: key, data: self as u64, ..Header::default() }
    }
}

/// A range of a peer's registered memory, laid out like `struct fi_rma_iov`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Span {
    /// The first byte, as the region's owner numbers them.
    pub address: u64,
    /// The length in bytes.
    pub len: u64,
    /// The region's key.
    pub key: u64,
}

/// The fields that a one-sided request keeps in [`Header::tag`]. Its payload starts with its spans.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Access {
    /// How many spans there are, at most [`Access::MAX_SPANS`].
    pub spans: u8,
    /// For an atomic, the operation.
    pub operation: u8,
    /// For an atomic, the type of an element.
    pub datatype: u8,
}

impl Span {
    /// A span's size on the wire.
    pub const LEN: usize = 24;

    /// The wire form.
    #[inline]
    pub fn encode(&self) -> [u8; Self::LEN] {
        let mut bytes = [0; Self::LEN];
        bytes[..8].copy_from_slice(&self.address.to_le_bytes());
        bytes[8..16].copy_from_slice(&self.len.to_le_bytes());
        bytes[16..].copy_from_slice(&self.key.to_le_bytes());
        bytes
    }

    /// The wire form, as three words.
    #[inline(always)]
    pub fn to_words(&self) -> [u64; 3] {
        [self.address, self.len, self.key].map(u64::to_le)
    }

    /// The span that `bytes` starts with.
    #[inline]
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        Some(Self { address: word(bytes, 0)?, len: word(bytes, 8)?, key: word(bytes, 16)? })
    }
}

impl Access {
    /// The most spans in one request.
    pub const MAX_SPANS: usize = 4;

    /// The value for [`Header::tag`].
    #[inline]
    pub fn encode(self) -> u64 {
        u64::from_le_bytes([self.spans, self.operation, self.datatype, 0, 0, 0, 0, 0])
    }

    /// `None` if it claims too many spans.
    #[inline]
    pub fn decode(tag: u64) -> Option<Self> {
        let [spans, operation, datatype, ..] = tag.to_le_bytes();
        (usize::from(spans) <= Self::MAX_SPANS).then_some(Self { spans, operation, datatype })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_done_names_more_requests_only_in_whole_words_and_for_success() {
        let sent = MoreDone::of(&[7, 1 << 31]);
        let header = Header { len: sent.bytes().len() as u32, ..Header::done(3, Status::Done) };
        let mut got = MoreDone::expected(&header).unwrap();
        got.bytes_mut().copy_from_slice(sent.bytes());
        assert!(got.after(header.id).eq([3, 7, 1 << 31]));
        for unsound in [
            Header { len: 6, ..header },
            Header { len: 36, ..header },
            Header { tag: Status::Denied as u64, ..header },
            Header { flags: flag::UNASKED, ..header },
        ] {
            assert!(MoreDone::expected(&unsound).is_none());
        }
    }
}
