//! An operation that we have started and that is not complete yet.

use selvedge_memory::{Buffer, Target};
use selvedge_protocol::frame::{Header, Span, Status, flag, kind};
use selvedge_transport::{Fault, LaneId, Lanes};
use slab::Slab;

use super::Worker;
use super::outbound_frame::{OnSent, OutboundFrame};
use super::table::Keyed;
use crate::bytes::{Bytes, NO_MEMORY, can_grow};
use crate::{
    ANY, Address, CONTEXT_SHIFT, Completion, CompletionBindings, Error, Failure, Result, flags,
};

/// The sender of a request whose result goes nowhere.
pub(super) const NO_SENDER: u32 = u32::MAX;
pub(super) const LEVELS: u64 =
    flags::TRANSMIT_COMPLETE | flags::DELIVERY_COMPLETE | flags::MATCH_COMPLETE;

/// Among the flags that a request came with: see [`crate::Sender::cancel`].
const CANCELLED: u64 = 1 << 62;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    Queued,
    /// One of its frames is queued on the link.
    Sending,
    /// The peer may ask for its bytes, or end it.
    Rendezvous,
    /// The peer will end it.
    Sent,
    /// It ends once it has left this host.
    Leaving,
}

pub(super) struct Request {
    pub link: LaneId,
    pub sender: u32,
    pub stage: Stage,
    /// The transport has an open offer of `buffer`.
    pub offered: bool,
    /// It holds a copy of its payload, and the program has its buffer back.
    pub is_copied: bool,
    /// Its success goes to a queue or a counter.
    pub is_watched: bool,
    /// Its buffer has been taken away, and its result has been reported.
    pub is_abandoned: bool,
    /// Frames that have been sent and may be sent again from its buffer, and the count that the last ends.
    pub loans: u32,
    pub last_loan: u32,
    /// Part of its reply could not be stored in GPU memory.
    pub spoiled: bool,
    pub header: Header,
    /// What goes before `buffer` in the frame: spans, and whatever was copied.
    pub lead: Bytes,
    /// What is sent, or where the reply goes.
    pub buffer: Buffer,
    /// Bytes of the reply so far, and in all.
    pub received: usize,
    pub expected: usize,
    /// The flags of its completion, and the ones that it came with.
    pub kind: u64,
    pub asked: u64,
    pub context: usize,
}

impl Request {
    #[inline]
    pub fn is_long_on_device(&self) -> bool {
        self.buffer.len() >= crate::staging::DIRECT_FROM && self.buffer.has_device_memory()
    }

    pub fn is_message(&self) -> bool {
        self.kind & flags::SEND != 0
    }

    /// Whether the program takes it to be sent, and waits for nothing.
    #[inline]
    pub fn is_inject(&self) -> bool {
        self.is_copied && !self.is_watched
    }

    #[inline]
    pub fn is_rendezvous(&self) -> bool {
        self.header.kind == kind::RTS
            || self.header.kind == kind::WRITE && self.header.has(flag::RENDEZVOUS)
    }

    /// Tells its sender how it ended. The failure of an inject names its `peer`, having no context.
    #[inline]
    pub fn report(&self, senders: &Slab<CompletionBindings>, result: Result, peer: Address) {
        let Some(bindings) = senders.get(self.sender as usize) else { return };
        let completion = Completion::new(self.context, self.kind);
        match result {
            Ok(()) => bindings.succeed(completion, self.asked),
            Err(error) => {
                let error = if self.asked & CANCELLED != 0 { Error::Cancelled } else { error };
                let source = if self.asked & flags::SILENT != 0 { peer } else { ANY };
                bindings.fail(Failure::new(Completion { source, ..completion }, error));
            }
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum RequestKey {
    Link(LaneId),
    Sender(u32),
    /// A sender, and the caller's word.
    Context(u32, usize),
}

impl Keyed for Request {
    type Key = RequestKey;

    fn keys(&self) -> impl Iterator<Item = RequestKey> {
        use RequestKey::*;
        [Link(self.link), Sender(self.sender), Context(self.sender, self.context)].into_iter()
    }
}

#[inline(always)]
pub(super) fn header_for(kind: u8, to: Address, tag: u64, data: u64, asked: u64) -> Header {
    let tagged = asked & flags::TAGGED != 0 && kind == kind::MESSAGE;
    let has_data = asked & flags::REMOTE_CQ_DATA != 0;
    Header {
        kind,
        flags: (u8::from(tagged) * flag::TAGGED) | (u8::from(has_data) * flag::DATA),
        context: (to >> CONTEXT_SHIFT) as u16,
        len: 0,
        id: 0,
        tag: if tagged || kind != kind::MESSAGE { tag } else { 0 },
        data: if has_data { data } else { 0 },
    }
}

#[inline(always)]
pub(super) fn send_kind(asked: u64) -> u64 {
    flags::SEND | if asked & flags::TAGGED != 0 { flags::TAGGED } else { flags::MSG }
}

impl<T: Lanes> Worker<T> {
    pub fn cancel(&mut self, sender: u32, context: usize) {
        match self.requests.find(RequestKey::Context(sender, context), 1).first() {
            Some(&token) => self.requests[token as usize].asked |= CANCELLED,
            None => {
                let queue =
                    self.senders.get(sender as usize).and_then(|bindings| bindings.queue.as_ref());
                queue.inspect(|queue| queue.blame_cancellation(context));
            }
        }
    }

    /// Gets the memory for one more request of `sender`'s, and for its result.
    #[inline]
    pub(super) fn make_room_for_request(&mut self, sender: u32) -> Result {
        self.senders.get(sender as usize).map_or(Ok(()), CompletionBindings::admit)?;
        self.sent.reopen();
        if self.requests.len() == self.requests.capacity() {
            let wanted = 16.max(2 * self.requests.capacity());
            can_grow(&self.requests).then_some(()).ok_or(NO_MEMORY)?;
            self.reservation.cover(wanted)?;
            let more = wanted - self.requests.len();
            self.requests.reserve_exact(more);
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn request(link: LaneId, sender: u32, header: Header) -> Request {
        Request {
            link,
            sender,
            stage: Stage::Queued,
            offered: false,
            is_copied: false,
            is_watched: false,
            is_abandoned: false,
            loans: 0,
            last_loan: 0,
            spoiled: false,
            header,
            lead: Bytes::default(),
            buffer: Buffer::default(),
            received: 0,
            expected: 0,
            kind: 0,
            asked: 0,
            context: 0,
        }
    }

    #[inline]
    pub(super) fn copy_of(&mut self, spans: &[Span], buffers: &[&Buffer]) -> Result<Bytes> {
        let len =
            spans.len() * Span::LEN + buffers.iter().map(|buffer| buffer.len()).sum::<usize>();
        let mut bytes = self.buffer_pool.take(len)?;
        let mut room = Target::from(&mut bytes[..]);
        for span in spans {
            room = room.skip(room.copy_from(span.encode()[..].into()));
        }
        for buffer in buffers {
            room = room.skip(crate::staging::read(buffer, 0, room)?);
        }
        Ok(bytes)
    }

    /// The request that a peer's frame names, if it is that peer's to answer.
    #[inline]
    pub(super) fn awaited(&mut self, link: LaneId, token: u32) -> Result<&mut Request, Fault> {
        let is_awaited = |request: &&mut Request| {
            request.link == link && matches!(request.stage, Stage::Rendezvous | Stage::Sent)
        };
        self.requests.get_mut(token as usize).filter(is_awaited).ok_or(Fault::ProtocolViolation)
    }

    pub(super) fn on_done(&mut self, link: LaneId, header: &Header) -> Result<(), Fault> {
        self.awaited(link, header.id)?;
        let (token, request) = (header.id, &self.requests[header.id as usize]);
        let result = Error::check(Status::decode(header.tag));
        // The answer shows that the peer has all its frames.
        if request.loans > 0 {
            self.acknowledge(link, request.last_loan)?;
            (self.requests[token as usize].loans == 0)
                .then_some(())
                .ok_or(Fault::ProtocolViolation)?;
        }
        self.complete(token, result);
        Ok(())
    }

    /// The peer wants the bytes of a rendezvous message or write as frames.
    pub(super) fn on_cts(&mut self, link: LaneId, header: &Header) -> Result<(), Fault> {
        let request = self.awaited(link, header.id)?;
        let wanted = header.tag as usize;
        // `WITHDRAW` has crossed it.
        if request.is_abandoned {
            return Ok(());
        }
        if request.stage != Stage::Rendezvous || wanted > request.lead.len() + request.buffer.len()
        {
            return Err(Fault::ProtocolViolation);
        }
        request.stage = Stage::Sending;
        let (mut lead, body) = (std::mem::take(&mut request.lead), request.buffer.slice(0, wanted));
        lead.truncate(wanted);
        let data = Header { kind: kind::DATA, id: header.data as u32, ..Header::default() };
        self.post(link, OutboundFrame::chunked(data, lead, body, OnSent::Streamed(header.id)));
        Ok(())
    }

    /// Ends a request that is in no queue.
    #[inline]
    pub(super) fn complete(&mut self, token: u32, result: Result) {
        let Some(request) = self.requests.get_mut(token as usize) else { return };
        let link = &mut self.links[request.link as usize];
        if request.offered {
            self.transport.withdraw(request.link, token);
        }
        link.copies -= u32::from(request.is_copied);
        if request.stage != Stage::Queued {
            *if request.is_message() { &mut link.sending } else { &mut link.unanswered } -= 1;
            if request.is_rendezvous() && request.header.has(flag::ORDERED) && !request.is_message()
            {
                link.barriers -= 1;
                link.review_clearance();
            }
        }
        request.report(&self.senders, result, ANY);
        self.buffer_pool.give(std::mem::take(&mut request.lead));
        self.requests.remove(token as usize);
    }

    /// Fails the requests of a link to `peer` that has closed.
    pub(super) fn fail_requests(&mut self, link: LaneId, error: Error, peer: Address) {
        let mut lost = 0;
        for token in self.requests.find(RequestKey::Link(link), usize::MAX) {
            let request = self.requests.remove(token as usize);
            request.report(&self.senders, Err(error), peer);
            lost += usize::from(request.is_inject() && request.stage != Stage::Sent);
        }
        if lost > 0 {
            log::warn!("{lost} injected operations were never sent: {error}");
            self.attention.loss = Some(error);
        }
        self.requests.trim(1024);
    }
}
