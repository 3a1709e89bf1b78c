//! An operation that we have started and that is not complete yet.

use selvedge_memory::{Buffer, Target};
use selvedge_protocol::frame::{Header, Span, Status, flag, kind};
use selvedge_transport::{Fault, LinkId, Transport};

use super::Worker;
use super::outbound::{Parcel, Then};
use crate::bytes::{Bytes, NO_MEMORY, can_grow};
use crate::{Address, CONTEXT_SHIFT, Completion, Error, Failure, Result, flags};

/// Requests that may wait for one link before more are refused.
pub(super) const MOST_QUEUED: usize = 4096;
pub(super) const LEVELS: u64 =
    flags::TRANSMIT_COMPLETE | flags::DELIVERY_COMPLETE | flags::MATCH_COMPLETE;

/// Among the flags that a request came with: see [`crate::Sender::cancel`].
const CANCELLED: u64 = 1 << 62;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    Queued,
    /// One of its frames is among the link's parcels.
    Sending,
    /// The peer may ask for its bytes, or end it.
    Announced,
    /// The peer will end it.
    Sent,
}

pub(super) struct Request {
    pub link: LinkId,
    pub sender: u32,
    pub stage: Stage,
    /// The transport has an open offer of `buffer`.
    pub offered: bool,
    /// It holds a copy of data that the program believes to be sent.
    pub injected: bool,
    /// Part of its reply could not be stored in GPU memory.
    pub spoiled: bool,
    pub header: Header,
    /// What goes before `buffer` in the frame: spans, and whatever was copied.
    pub lead: Bytes,
    /// What is sent, or where the reply goes.
    pub buffer: Buffer,
    /// Bytes of the reply so far.
    pub received: usize,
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

impl<T: Transport> Worker<T> {
    pub fn cancel(&mut self, sender: u32, context: usize) {
        let mut requests = self.requests.iter_mut().map(|(_, request)| request);
        match requests.find(|request| (request.sender, request.context) == (sender, context)) {
            Some(request) => request.asked |= CANCELLED,
            None => {
                let queue =
                    self.senders.get(sender as usize).and_then(|sinks| sinks.queue.as_ref());
                queue.inspect(|queue| queue.blame_cancellation(context));
            }
        }
    }

    /// Gets the memory for one more request of `sender`'s, and for its result.
    #[inline]
    pub(super) fn make_room_for_request(&mut self, sender: u32) -> Result {
        self.senders.get(sender as usize).map_or(Ok(()), crate::Sinks::admit)?;
        self.sent.reopen();
        if self.requests.len() == self.requests.capacity() {
            let wanted = 16.max(2 * self.requests.capacity());
            can_grow(&self.requests).then_some(()).ok_or(NO_MEMORY)?;
            self.reservation.cover(wanted)?;
            self.requests.reserve_exact(wanted - self.requests.len());
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn request(link: LinkId, sender: u32, header: Header) -> Request {
        Request {
            link,
            sender,
            stage: Stage::Queued,
            offered: false,
            injected: false,
            spoiled: false,
            header,
            lead: Bytes::default(),
            buffer: Buffer::default(),
            received: 0,
            kind: 0,
            asked: 0,
            context: 0,
        }
    }

    #[inline]
    pub(super) fn copy_of(&mut self, spans: &[Span], buffers: &[&Buffer]) -> Result<Bytes> {
        let len =
            spans.len() * Span::LEN + buffers.iter().map(|buffer| buffer.len()).sum::<usize>();
        let mut bytes = self.spares.take(len)?;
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
    pub(super) fn awaited(&mut self, link: LinkId, token: u32) -> Result<&mut Request, Fault> {
        let is_awaited = |request: &&mut Request| {
            request.link == link && matches!(request.stage, Stage::Announced | Stage::Sent)
        };
        self.requests.get_mut(token as usize).filter(is_awaited).ok_or(Fault::Garbled)
    }

    pub(super) fn hear_done(&mut self, link: LinkId, header: &Header) -> Result<(), Fault> {
        self.awaited(link, header.id)?;
        self.complete(header.id, Error::check(Status::decode(header.tag)));
        Ok(())
    }

    /// The peer wants an announced message's or write's bytes as frames.
    pub(super) fn hear_clear(&mut self, link: LinkId, header: &Header) -> Result<(), Fault> {
        let request = self.awaited(link, header.id)?;
        let wanted = header.tag as usize;
        if request.stage != Stage::Announced || wanted > request.lead.len() + request.buffer.len() {
            return Err(Fault::Garbled);
        }
        request.stage = Stage::Sending;
        let (mut lead, body) = (std::mem::take(&mut request.lead), request.buffer.slice(0, wanted));
        lead.truncate(wanted);
        let data = Header { kind: kind::DATA, id: header.data as u32, ..Header::default() };
        self.post(link, Parcel::chunked(data, lead, body, Then::Streamed(header.id)));
        Ok(())
    }

    /// Ends a request that is in no queue.
    #[inline]
    pub(super) fn complete(&mut self, token: u32, result: Result) {
        let Some(request) = self.requests.get_mut(token as usize) else { return };
        let link = &mut self.links[request.link as usize];
        if link.up {
            if request.offered {
                self.transport.withdraw(request.link, token);
            }
            link.unanswered -= u32::from(!request.is_message());
            if link.barrier.take_if(|barrier| *barrier == token).is_some() {
                link.clear = link.parcels.is_empty() && link.queued.is_empty();
            }
        }
        if let Some(sinks) = self.senders.get(request.sender as usize) {
            let completion = Completion::new(request.context, request.kind);
            match result {
                Ok(()) => sinks.succeed(completion, request.asked),
                Err(error) => {
                    let error =
                        if request.asked & CANCELLED != 0 { Error::Cancelled } else { error };
                    sinks.fail(Failure::new(completion, error));
                }
            }
        }
        if let Some(error) = result.err().filter(|_| link.up && request.asked & flags::SILENT != 0)
        {
            self.statistics.note_silent_failure(error);
        }
        self.spares.give(std::mem::take(&mut request.lead));
        self.requests.remove(token as usize);
    }

    /// Fails a closed link's requests, and returns how many had nobody to tell.
    pub(super) fn fail_requests(&mut self, link: LinkId, error: Error) -> usize {
        let doomed = self.requests.iter().filter(|(_, request)| request.link == link);
        let doomed: Vec<_> =
            doomed.map(|(token, r)| (token, r.asked & flags::SILENT != 0)).collect();
        doomed.iter().for_each(|&(token, _)| self.complete(token as u32, Err(error)));
        if self.requests.is_empty() && self.requests.capacity() > 1024 {
            self.requests.shrink_to_fit();
        }
        doomed.iter().filter(|(_, silent)| *silent).count()
    }
}
