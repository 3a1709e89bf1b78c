//! Operations that we start, from acceptance to completion.

use selvedge_memory::{Buffer, Run, Source, Target};
use selvedge_protocol::atomic::{Datatype, Operation};
use selvedge_protocol::credit::Manner;
use selvedge_protocol::frame::{Access, Header, Span, Status, flag, kind};
use selvedge_transport::{Fault, LinkId, Transport};

use super::outbound::{Parcel, Then};
use super::{Word, Worker};
use crate::bytes::{Bytes, NO_MEMORY, can_grow};
use crate::{
    Address, Atomic, CONTEXT_SHIFT, Completion, Error, Failure, INJECT_SIZE, MAX_ATOMIC_BYTES,
    Result, Rma, flags,
};

/// Requests that may wait for one link before more are refused.
const MOST_QUEUED: usize = 4096;
pub(super) const LEVELS: u64 =
    flags::TRANSMIT_COMPLETE | flags::DELIVERY_COMPLETE | flags::MATCH_COMPLETE;

/// Among the flags that a request came with: see [`crate::Sender::cancel`].
const CANCELLED: u64 = 1 << 62;

/// A message's bytes.
#[derive(Clone, Copy)]
pub(crate) enum Payload<'a> {
    /// Ours until the send completes.
    Lent(&'a Buffer),
    /// Ours until the call returns.
    Passing(Source<'a>),
}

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
    /// The usual send leaves nothing behind: it goes straight out and is complete.
    #[inline(never)]
    pub fn send(
        &mut self,
        sender: u32,
        payload: Payload<'_>,
        (to, tag, data): (Address, u64, u64),
        context: usize,
        asked: u64,
    ) -> Result {
        let mut header = header_for(kind::MESSAGE, to, tag, data, asked);
        let source = match payload {
            Payload::Passing(source) => Some(source),
            Payload::Lent(buffer) => buffer.as_source(),
        };
        let mut taken = None;
        if let (Some(source), Some(id)) = (source, self.known_route(to))
            && let Some(link) = self.links.get_mut(id as usize)
            && link.clear
            && link.allowance.messages > 0
            && (asked & LEVELS == 0
                || asked & LEVELS == flags::TRANSMIT_COMPLETE && link.traits.delivers_at_once)
            && asked & flags::FENCE == 0
            && link.allowance.manner(source.len(), link.traits.eager_limit) == Manner::Eager
        {
            header.len = source.len() as u32;
            taken = self.transport.start(id, &header, &[source]);
            if taken.is_none() && self.transport.await_room(id) {
                taken = self.transport.start(id, &header, &[source]);
            }
            if taken == Some(source.len()) {
                link.allowance.messages -= 1;
                link.allowance.spend(source.len());
                link.counts.sent += 1;
                link.counts.bytes += source.len() as u64;
                if let Some(sinks) = self.senders.get(sender as usize) {
                    sinks.succeed(Completion::new(context, send_kind(asked)), asked);
                }
                return Ok(());
            }
        }
        self.send_later(sender, payload, (to, header), (context, asked), taken)
    }

    /// `taken` is how much of the message the link already has.
    #[inline(never)]
    fn send_later(
        &mut self,
        sender: u32,
        payload: Payload<'_>,
        (to, mut header): (Address, Header),
        (context, mut asked): (usize, u64),
        taken: Option<usize>,
    ) -> Result {
        let id = self.route(to)?;
        (taken.is_some() || can_grow(&self.requests)).then_some(()).ok_or(NO_MEMORY)?;
        let link = &self.links[id as usize];
        if link.allowance.messages == 0 || link.queued.len() >= MOST_QUEUED {
            return self.refuse();
        }
        let (lead, buffer) = match payload {
            Payload::Lent(buffer) if asked & flags::INJECT == 0 => (Ok(Bytes::default()), *buffer),
            Payload::Lent(buffer) => (self.copy_of(&[], &[buffer]), Buffer::default()),
            Payload::Passing(source) => {
                let mut copy = self.spares.take(source.len());
                copy.iter_mut().for_each(|copy| _ = Target::from(&mut copy[..]).copy_from(source));
                (copy, Buffer::default())
            }
        };
        let lead = lead.inspect_err(|&error| taken.iter().for_each(|_| self.cut(id, error)))?;
        let is_watched = |sinks: &crate::Sinks| sinks.messages.is_some();
        if asked & flags::COMPLETION == 0
            && !self.senders.get(sender as usize).is_some_and(is_watched)
        {
            asked &= !LEVELS;
        }
        if asked & LEVELS != 0 && taken.is_none() {
            let on_match = u8::from(asked & flags::MATCH_COMPLETE != 0) * flag::ON_MATCH;
            header.flags |= flag::ACKNOWLEDGE | on_match;
        }
        let link = &mut self.links[id as usize];
        link.allowance.messages -= 1;
        link.counts.sent += 1;
        link.counts.bytes += (lead.len() + buffer.len()) as u64;
        let injected = asked & (flags::INJECT | flags::SILENT) != 0;
        let request = Request { injected, lead, buffer, ..Self::request(id, sender, header) };
        let request = Request { kind: send_kind(asked), asked, context, ..request };
        match taken {
            None => self.submit(request),
            Some(_) => self.take_over(request, taken),
        }
        Ok(())
    }

    /// Queues the rest of a message that the link has begun to take.
    fn take_over(&mut self, mut request: Request, taken: Option<usize>) {
        let (id, lead) = (request.link, std::mem::take(&mut request.lead));
        let (header, body) = (request.header, request.buffer);
        let token = self.requests.insert(Request { stage: Stage::Sending, ..request }) as u32;
        self.note_backlog(id);
        let link = &mut self.links[id as usize];
        link.allowance.spend(header.len as usize);
        link.launching = true;
        let then = Then::Launched(token);
        link.parcels.push_back(Parcel { header, lead, body, taken, then, staged: None });
    }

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

    /// A caller that only retries must get through in the end.
    #[cold]
    fn refuse(&mut self) -> Result {
        let moved = self.step();
        self.note_unattended_work();
        if !moved {
            std::thread::yield_now();
        }
        Err(Error::Again)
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
    fn copy_of(&mut self, spans: &[Span], buffers: &[&Buffer]) -> Result<Bytes> {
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

    /// Checks a one-sided request's spans, and finds it a link with room.
    #[inline]
    fn admit(&mut self, to: Address, spans: &[Span], len: usize) -> Result<LinkId> {
        let total = spans.iter().try_fold(0_u64, |total, span| total.checked_add(span.len));
        if spans.len() > Access::MAX_SPANS || total != Some(len as u64) {
            return Err(Error::Lengths);
        }
        let link = self.route(to)?;
        can_grow(&self.requests).then_some(()).ok_or(NO_MEMORY)?;
        if self.links[link as usize].queued.len() >= MOST_QUEUED {
            self.refuse()?;
        }
        Ok(link)
    }

    /// Tries the short cut, for a request that may be of one word.
    #[inline(always)]
    fn try_word(
        &mut self,
        sender: u32,
        rma: &Rma<'_>,
        update: Option<(Operation, Datatype)>,
        result: Option<&Buffer>,
    ) -> bool {
        let &Rma { ref buffer, to, spans, context, flags, .. } = rma;
        let (&[span @ Span { len: ..=8, .. }], Some(operand)) = (spans, buffer.as_source()) else {
            return false;
        };
        let Some(result) = result.map_or(Some(None), |result| Run::of(result).map(Some)) else {
            return false;
        };
        self.start_word(sender, &Word { update, operand, result, to, span, context, flags })
    }

    pub fn read(&mut self, sender: u32, rma: &Rma<'_>) -> Result {
        if self.try_word(
            sender,
            &Rma { buffer: Buffer::default(), ..*rma },
            None,
            Some(&rma.buffer),
        ) {
            return Ok(());
        }
        let link = self.admit(rma.to, rma.spans, rma.buffer.len())?;
        let access = Access { spans: rma.spans.len() as u8, ..Access::default() };
        let header = header_for(kind::READ, rma.to, access.encode(), 0, 0);
        let request = Request {
            lead: self.copy_of(rma.spans, &[])?,
            buffer: rma.buffer,
            kind: flags::RMA | flags::READ,
            asked: rma.flags,
            context: rma.context,
            ..Self::request(link, sender, header)
        };
        self.links[link as usize].counts.reads += 1;
        self.submit(request);
        Ok(())
    }

    pub fn write(&mut self, sender: u32, rma: &Rma<'_>) -> Result {
        if self.try_word(sender, rma, None, None) {
            return Ok(());
        }
        let injected = rma.flags & flags::INJECT != 0;
        if injected && rma.buffer.len() > INJECT_SIZE {
            return Err(Error::TooLong);
        }
        let link = self.admit(rma.to, rma.spans, rma.buffer.len())?;
        let access = Access { spans: rma.spans.len() as u8, ..Access::default() };
        let header = header_for(kind::WRITE, rma.to, access.encode(), rma.data, rma.flags);
        let request = Request {
            injected,
            lead: self.copy_of(rma.spans, &[&rma.buffer][..usize::from(injected)])?,
            buffer: if injected { Buffer::default() } else { rma.buffer },
            kind: flags::RMA | flags::WRITE,
            asked: rma.flags,
            context: rma.context,
            ..Self::request(link, sender, header)
        };
        self.links[link as usize].counts.writes += 1;
        self.submit(request);
        Ok(())
    }

    pub fn atomic(&mut self, sender: u32, atomic: &Atomic<'_>) -> Result {
        let &Atomic { operation, datatype, spans, ref result, to, data, context, flags, .. } =
            atomic;
        let as_write = Rma { buffer: atomic.operand, to, spans, data, context, flags };
        if self.try_word(sender, &as_write, Some((operation, datatype)), result.as_ref()) {
            return Ok(());
        }
        let needs_result = operation == Operation::Read || operation.compares();
        if !operation.applies_to(datatype) || needs_result && result.is_none() {
            return Err(Error::Unsupported);
        }
        let arrays = &[&atomic.operand, &atomic.compare][..operation.arrays()];
        let len = result.as_ref().unwrap_or(&atomic.operand).len();
        if len > MAX_ATOMIC_BYTES {
            return Err(Error::TooLong);
        }
        let is_whole = |span: &Span| span.len as usize & (datatype.size() - 1) == 0;
        if arrays.iter().any(|array| array.len() != len) || !spans.iter().all(is_whole) {
            return Err(Error::Lengths);
        }
        let link = self.admit(atomic.to, spans, len)?;
        let access = Access {
            spans: spans.len() as u8,
            operation: operation as u8,
            datatype: datatype as u8,
        };
        let mut header =
            header_for(kind::ATOMIC, atomic.to, access.encode(), atomic.data, atomic.flags);
        header.flags |= u8::from(result.is_some()) * flag::FETCH;
        let request = Request {
            injected: atomic.flags & flags::INJECT != 0 && result.is_none(),
            lead: self.copy_of(spans, arrays)?,
            buffer: result.unwrap_or_default(),
            kind: flags::ATOMIC | if result.is_some() { flags::READ } else { flags::WRITE },
            asked: atomic.flags,
            context: atomic.context,
            ..Self::request(link, sender, header)
        };
        self.links[link as usize].counts.atomics += 1;
        self.submit(request);
        Ok(())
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
                    sinks.fail(Failure::new(completion, error), request.asked);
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
        if self.requests.is_empty() {
            self.requests.shrink_to_fit();
        }
        doomed.iter().filter(|(_, silent)| *silent).count()
    }
}
