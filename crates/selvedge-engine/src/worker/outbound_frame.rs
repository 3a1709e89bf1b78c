//! A frame that waits for its link, or a run of them.

use selvedge_memory::{Buffer, MAX_SEGMENTS, Source};
use selvedge_protocol::frame::{Header, flag, kind};
use selvedge_transport::{LaneId, Lanes};

use crate::Result;
use crate::bytes::{BufferPool, Bytes};
use crate::staging::{self, Staged};

/// A long transfer is cut into frames of this size, so that others can go in between.
const CHUNK: usize = 2 << 20;

/// What follows once an [`OutboundFrame`] has been taken whole.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum OnSent {
    Nothing,
    /// It was this request's first frame.
    Launched(u32),
    /// It was this request's bytes, which the peer had asked for.
    Streamed(u32),
    /// It answered one of the peer's one-sided requests.
    Answered,
    /// It was a frame of this request's that had been lost, and whose body is still the request's buffer.
    Resent(u32),
    /// It was this message, which had been lost before it could complete.
    Relaunched(u32),
    /// It is part of the reply to a read, and perhaps the last part.
    Read {
        /// The key of the region that its body is in, if it is in one.
        key: Option<u64>,
        last: bool,
        /// Whether the read is yet to be counted.
        counts: bool,
    },
}

impl OnSent {
    /// The request whose buffer the frame's body is.
    pub fn request(self) -> Option<u32> {
        match self {
            Self::Launched(token)
            | Self::Streamed(token)
            | Self::Resent(token)
            | Self::Relaunched(token) => Some(token),
            _ => None,
        }
    }
}

/// A frame to send, or for `DATA` and `REPLY` as many as its body needs.
pub(super) struct OutboundFrame {
    pub header: Header,
    pub lead: Bytes,
    pub body: Buffer,
    /// Bytes of this frame's payload that the link has, once it has the header.
    pub taken: Option<usize>,
    pub on_sent: OnSent,
    /// This frame's part of a body in GPU memory.
    pub staged: Staged,
}

impl OutboundFrame {
    #[inline]
    pub fn new(header: Header, lead: Bytes, body: Buffer, on_sent: OnSent) -> Self {
        let header = Header { len: (lead.len() + body.len()) as u32, ..header };
        Self { header, lead, body, taken: None, on_sent, staged: Staged::default() }
    }

    #[inline]
    pub fn chunked(header: Header, lead: Bytes, body: Buffer, on_sent: OnSent) -> Self {
        let mut frame =
            Self { header, lead, body, taken: None, on_sent, staged: Staged::default() };
        frame.cut_chunk();
        frame
    }

    #[inline]
    fn cut_chunk(&mut self) {
        let staged = self.body.len() > staging::FRAME && self.body.has_device_memory();
        let chunk = if staged { staging::FRAME } else { CHUNK };
        self.header.len = (self.lead.len() + self.body.len().min(chunk)) as u32;
        if matches!(self.on_sent, OnSent::Read { last: true, .. }) && self.body.len() <= chunk {
            self.header.flags |= flag::LAST;
        }
    }

    /// Whether the peer is waiting for it to complete an operation that has had its effect here.
    pub fn is_answer(&self) -> bool {
        self.header.kind == kind::DONE
            || matches!(self.on_sent, OnSent::Answered | OnSent::Read { key: None, .. })
    }

    /// Whether it is an operation that the program takes to be sent, and that a connection lost.
    pub fn is_replay(&self) -> bool {
        self.on_sent == OnSent::Nothing && is_operation(&self.header)
    }

    /// The part of the body that the current frame has.
    pub fn frame_body(&self) -> Buffer {
        self.body.slice(0, self.header.len as usize - self.lead.len())
    }

    /// Makes the current frame its last, with a copy in place of its body.
    pub fn detach(&mut self, buffer_pool: &mut BufferPool) -> Result {
        if !self.body.is_empty() {
            let whole = buffer_pool.copy_behind(&self.lead, &self.frame_body())?;
            buffer_pool.give(std::mem::replace(&mut self.lead, whole));
            (self.body, self.staged) = Default::default();
        }
        Ok(())
    }

    /// Moves on to the next frame, if there is one.
    #[inline]
    pub fn next_chunk(&mut self) -> bool {
        let sent = self.header.len as usize - self.lead.len();
        if sent == self.body.len() {
            return false;
        }
        (self.body, self.staged) = (self.body.slice(sent, usize::MAX), Staged::default());
        (self.header.tag, self.taken) = (self.header.tag + sent as u64, None);
        self.cut_chunk();
        true
    }

    /// Gives the link what it will take of the current frame, and says whether that was the rest.
    #[inline]
    pub fn offer_to(&mut self, transport: &mut impl Lanes, link: LaneId) -> bool {
        let (done, len) = (self.taken.unwrap_or(0), self.header.len as usize);
        let lead = Source::from(&self.lead[..]).skip(done);
        let (offset, left) = (done.saturating_sub(self.lead.len()), len - done - lead.len());
        let mut sources = [lead; MAX_SEGMENTS + 1];
        let sources = match self.body.as_source() {
            _ if left == 0 => &sources[..1],
            Some(body) => {
                sources[1] = body.skip(offset).take(left);
                &sources[usize::from(lead.is_empty())..2]
            }
            None if self.body.has_device_memory() => {
                let Some(bytes) = self.staged.bytes(&self.body, len - self.lead.len()) else {
                    return false;
                };
                sources[1] = Source::from(&bytes[offset..]);
                &sources[usize::from(lead.is_empty())..2]
            }
            None => {
                sources[1..].copy_from_slice(&self.body.sources(offset, left));
                &sources[..]
            }
        };
        self.taken = match self.taken {
            None => transport.start(link, &self.header, sources),
            Some(done) => Some(done + transport.resume(link, sources)),
        };
        self.taken == Some(len)
    }
}

/// The kind of a frame, or of the one that it finishes.
pub(super) fn original_kind(header: &Header) -> u8 {
    if header.kind == kind::REST { header.data as u8 } else { header.kind }
}

/// Whether a frame has an effect of its own at the peer.
pub(super) fn is_operation(header: &Header) -> bool {
    matches!(original_kind(header), kind::MESSAGE | kind::WRITE | kind::ATOMIC)
}
