//! A frame that waits for its lane, or a run of them.
//!
//! A frame never holds the program's memory. It names a range of a request's buffer or of a region, which
//! is looked up for each write, and so cannot be touched once its owner has let go of it.

use std::sync::{Arc, Weak};

use selvedge_memory::{Buffer, MAX_SEGMENTS, Source};
use selvedge_protocol::frame::{Header, flag, kind};
use selvedge_transport::Lanes;

use super::PeerId;
use crate::bytes::{BufferPool, Bytes};
use crate::region::Lease;
use crate::staging::{self, Staged};
use crate::{Counter, Error, Result};

/// A long transfer is cut into frames of this size, so that others can go in between.
const CHUNK: usize = 2 << 20;

/// The requests whose buffers frames may name.
pub(crate) trait Buffers {
    fn buffer(&self, token: u32) -> Option<&Buffer>;
}

/// For frames that name none.
impl Buffers for () {
    fn buffer(&self, _: u32) -> Option<&Buffer> {
        None
    }
}

#[derive(Clone, Default)]
pub(super) enum Lender {
    #[default]
    Nobody,
    Request(u32),
    Region(Weak<Lease>),
}

/// The part of a payload that stays in the program's memory.
#[derive(Clone, Default)]
pub(crate) struct Body {
    pub(super) lender: Lender,
    offset: usize,
    pub(super) len: usize,
    pub(super) is_on_device: bool,
    /// Its lender leaves the bytes alone until the peer has them, so that they can be sent again.
    pub(super) is_lasting: bool,
}

impl Body {
    /// The first `len` bytes of the request `token`'s buffer, which is `buffer`.
    #[inline]
    pub fn of_request(token: u32, buffer: &Buffer, len: usize, is_lasting: bool) -> Self {
        let (len, is_on_device) = (len.min(buffer.len()), buffer.has_device_memory());
        Self { lender: Lender::Request(token), offset: 0, len, is_on_device, is_lasting }
    }

    pub fn of_region(lease: &Arc<Lease>, offset: usize, len: usize) -> Self {
        let (lender, is_on_device) =
            (Lender::Region(Arc::downgrade(lease)), lease.buffer().has_device_memory());
        Self { lender, offset, len, is_on_device, is_lasting: true }
    }

    /// At most `len` bytes, from `offset` on.
    pub(super) fn slice(&self, offset: usize, len: usize) -> Self {
        let len = len.min(self.len.saturating_sub(offset));
        Self { offset: self.offset + offset, len, ..self.clone() }
    }

    pub(super) fn is_in(&self, region: &Arc<Lease>) -> bool {
        matches!(&self.lender, Lender::Region(lease) if lease.as_ptr() == Arc::as_ptr(region))
    }

    /// Lets `work` read the first `len` bytes. It fails if their lender no longer has them.
    #[inline]
    pub(super) fn lend<R>(
        &self,
        requests: &impl Buffers,
        len: usize,
        work: impl FnOnce(&Buffer) -> Result<R>,
    ) -> Result<R> {
        let (lease, nothing);
        let buffer = match &self.lender {
            Lender::Request(token) if len > 0 => requests.buffer(*token),
            Lender::Region(weak) if len > 0 => {
                lease = weak.upgrade();
                lease.as_deref().map(Lease::buffer)
            }
            _ => {
                nothing = Buffer::default();
                Some(&nothing)
            }
        };
        let slice = buffer.map(|buffer| buffer.slice(self.offset, len));
        work(&*slice.filter(|slice| slice.len() == len).ok_or(Error::Cancelled)?)
    }
}

/// What follows once an [`OutboundFrame`] has been taken whole.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum OnSent {
    #[default]
    Nothing,
    /// It was this request's first frame.
    Launched(u32),
    /// It was this request's bytes, which the peer had asked for.
    Streamed(u32),
    /// It answered one of the peer's one-sided requests.
    Answered,
    /// It is part of the reply to a read, and perhaps the last part.
    Read { last: bool },
    /// It was a frame of this request's that had been lost, and whose body is still the request's buffer.
    Resent(u32),
    /// It was this message, which had been lost before it could complete.
    Relaunched(u32),
}

impl OnSent {
    /// The request whose frame it is.
    pub(super) fn request(self) -> Option<u32> {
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
#[derive(Default)]
pub(crate) struct OutboundFrame {
    pub(super) header: Header,
    /// What goes before the body: spans, and whatever was copied.
    pub(super) lead: Bytes,
    pub(super) body: Body,
    /// Bytes of this frame's payload that the lane has, once it has the header.
    pub(super) taken: Option<usize>,
    pub(super) on_sent: OnSent,
    /// Counts the read that it answers, once the last of the bytes has left the region.
    pub(super) counter: Option<Arc<Counter>>,
    /// This frame's part of a body in GPU memory.
    pub(super) staged: Staged,
}

impl OutboundFrame {
    #[inline]
    pub fn new(header: Header, lead: Bytes, body: Body, on_sent: OnSent) -> Self {
        let header = Header { len: (lead.len() + body.len) as u32, ..header };
        Self { header, lead, body, on_sent, ..Self::default() }
    }

    #[inline]
    pub fn chunked(header: Header, lead: Bytes, body: Body, on_sent: OnSent) -> Self {
        let mut frame = Self::new(header, lead, body, on_sent);
        frame.cut_chunk();
        frame
    }

    /// Part of the reply to a read. Once that has been counted the program may change the bytes.
    pub fn reply(
        header: Header,
        mut body: Body,
        last: bool,
        counter: Option<Arc<Counter>>,
    ) -> Self {
        body.is_lasting &= counter.is_none();
        Self { counter, ..Self::chunked(header, Bytes::default(), body, OnSent::Read { last }) }
    }

    #[inline]
    fn cut_chunk(&mut self) {
        let chunk = if self.body.is_on_device { staging::FRAME } else { CHUNK };
        self.header.len = (self.lead.len() + self.body.len.min(chunk)) as u32;
        if self.on_sent == (OnSent::Read { last: true }) && self.body.len <= chunk {
            self.header.flags |= flag::LAST;
        }
    }

    /// Whether the peer is waiting for it to complete an operation that has had its effect here.
    pub(super) fn is_answer(&self) -> bool {
        let is_copy = matches!(self.body.lender, Lender::Nobody);
        self.header.kind == kind::DONE
            || self.on_sent == OnSent::Answered
            || matches!(self.on_sent, OnSent::Read { .. }) && is_copy
    }

    /// Whether it is an operation that the program takes to be sent, and that a lane lost.
    pub(super) fn is_replay(&self) -> bool {
        self.on_sent == OnSent::Nothing && is_operation(&self.header)
    }

    /// How much of the body the current frame has.
    #[inline]
    pub(super) fn body_len(&self) -> usize {
        self.header.len as usize - self.lead.len()
    }

    /// Makes the current frame its last, with a copy in place of its body. False means that this has yet to come
    /// from a GPU, which it has for a frame that has been begun.
    pub(super) fn detach(
        &mut self,
        requests: &impl Buffers,
        pool: &mut BufferPool,
    ) -> Result<bool> {
        if self.body.len > 0 {
            let len = self.body_len();
            let copy = |body: &Buffer| self.staged.copy_behind(&self.lead, body, pool);
            let Some(whole) = self.body.lend(requests, len, copy)? else { return Ok(false) };
            pool.give(std::mem::replace(&mut self.lead, whole));
            (self.body, self.staged) = Default::default();
        }
        Ok(true)
    }

    /// Moves on to the next frame, if there is one.
    #[inline]
    pub(super) fn next_chunk(&mut self) -> bool {
        let sent = self.body_len();
        if sent == self.body.len {
            return false;
        }
        (self.body.offset, self.body.len) = (self.body.offset + sent, self.body.len - sent);
        (self.header.tag, self.taken) = (self.header.tag + sent as u64, None);
        self.staged.advance();
        self.cut_chunk();
        true
    }

    /// Gives the lane what it will take of the current frame, and says whether that was the rest.
    #[inline]
    pub(super) fn offer_to(
        &mut self,
        network: &mut impl Lanes,
        id: PeerId,
        requests: &impl Buffers,
    ) -> Result<bool> {
        if self.body.is_on_device {
            return self.offer_staged(network, id, requests);
        }
        let (done, len) = (self.taken.unwrap_or(0), self.header.len as usize);
        let lead = Source::from(&self.lead[..]).skip(done);
        let offset = done.saturating_sub(self.lead.len());
        self.taken = self.body.lend(requests, len - self.lead.len(), |body| {
            let mut sources = [lead; MAX_SEGMENTS + 1];
            let first = usize::from(lead.is_empty());
            let sources = match body.as_source() {
                _ if offset == body.len() => &sources[..1],
                Some(body) => {
                    sources[1] = body.skip(offset);
                    &sources[first..2]
                }
                None => {
                    sources[1..].copy_from_slice(&body.sources(offset, usize::MAX));
                    &sources[..]
                }
            };
            Ok(match self.taken {
                None => network.start(id, &self.header, sources),
                Some(done) => Some(done + network.resume(id, sources)),
            })
        })?;
        Ok(self.taken == Some(len))
    }

    /// Has the GPU start on the bytes of the current frame, or if it `is_next` of the one after.
    pub(super) fn stage(&mut self, requests: &impl Buffers, is_next: bool) {
        let len = self.body_len();
        let body =
            if is_next { self.body.slice(len, staging::FRAME) } else { self.body.slice(0, len) };
        if body.is_on_device && body.len > 0 {
            // A body that is gone is found out when its frame is offered.
            let _ = body.lend(requests, body.len, |body| {
                self.staged.start(body, is_next);
                Ok(())
            });
        }
    }

    /// [`OutboundFrame::offer_to`], for a body in GPU memory. The frame keeps its place until its bytes have come from there.
    #[cold]
    fn offer_staged(
        &mut self,
        network: &mut impl Lanes,
        id: PeerId,
        requests: &impl Buffers,
    ) -> Result<bool> {
        let (done, len) = (self.taken.unwrap_or(0), self.body_len());
        let offset = done.saturating_sub(self.lead.len());
        let mut body = Source::EMPTY;
        if offset < len {
            self.body.lend(requests, len, |body| self.staged.fetch(body))?;
            let Some(staged) = self.staged.bytes_so_far() else { return Ok(false) };
            body = staged.take(len).skip(offset);
        }
        let sources = [Source::from(&self.lead[..]).skip(done), body];
        let sources = &sources[usize::from(sources[0].is_empty())..];
        self.taken = match self.taken {
            None => network.start(id, &self.header, sources),
            Some(done) => Some(done + network.resume(id, sources)),
        };
        Ok(self.taken == Some(self.header.len as usize))
    }
}

/// The kind of a frame, or of the one that it finishes.
pub(super) fn original_kind(header: &Header) -> u8 {
    if header.kind == kind::REST { header.data as u8 } else { header.kind }
}

/// Whether a frame has an effect of its own at the peer.
pub(super) fn is_operation(header: &Header) -> bool {
    matches!(original_kind(header), kind::MESSAGE | kind::PUT | kind::WRITE | kind::ATOMIC)
}
