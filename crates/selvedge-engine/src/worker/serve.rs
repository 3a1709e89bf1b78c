//! Peers' reads, writes and atomics. Every key, range and right is checked before a byte moves.

use selvedge_memory::{Buffer, Target};
use selvedge_protocol::atomic::{Datatype, MAX_ELEMENT, Operation};
use selvedge_protocol::frame::{Access, Header, Span, Status, flag, kind};
use selvedge_transport::{Fault, LaneId, Lanes};

use super::Worker;
use super::inbound::read_into;
use super::inbound_transfer::{Destination, InboundTransfer, Stage, TransferKey};
use super::outbound::MOST_UNANSWERED;
use super::outbound_frame::{OnSent, OutboundFrame};
use crate::bytes::Bytes;
use crate::staging::{self, Taken};
use crate::{ANY, Completion, CompletionQueue, Counter, MAX_ATOMIC_BYTES, Result, flags};

/// Memory that a request has been allowed to touch, each piece with its region's key.
#[derive(Default)]
pub(super) struct CheckedRange {
    first: (Buffer, u64),
    rest: Vec<(Buffer, u64)>,
    len: usize,
    /// The flags of the completion that it may make.
    kind: u64,
    data: u64,
    context: u16,
    /// One of its regions has a counter.
    counted: bool,
}

impl CheckedRange {
    #[inline]
    fn pieces(&self) -> impl Iterator<Item = &(Buffer, u64)> {
        std::iter::once(&self.first).chain(&self.rest)
    }

    /// The keys of its regions.
    pub fn keys(&self) -> impl Iterator<Item = u64> {
        self.pieces().map(|&(_, key)| key)
    }

    /// The piece that holds byte `offset`, and where in it that is.
    pub fn place(&self, mut offset: usize) -> Option<(&Buffer, usize)> {
        self.pieces().find_map(|(buffer, _)| match offset.checked_sub(buffer.len()) {
            Some(beyond) => {
                offset = beyond;
                None
            }
            None => Some((buffer, offset)),
        })
    }

    pub fn only_buffer(&self) -> Option<Buffer> {
        self.rest.is_empty().then_some(self.first.0)
    }
}

impl<T: Lanes> Worker<T> {
    /// Starts on a one-sided request, and says whether its frame is all done with.
    pub(super) fn serve(
        &mut self,
        link: LaneId,
        header: &Header,
        prefix: &[u8],
    ) -> Result<bool, Fault> {
        let serving = &mut self.links[link as usize].serving;
        *serving += 1;
        let access = Access::decode(header.tag).filter(|_| *serving <= MOST_UNANSWERED);
        let access = access.ok_or(Fault::ProtocolViolation)?;
        let (spans, rest) = prefix.split_at(usize::from(access.spans) * Span::LEN);
        let attached = header.len as usize - prefix.len();
        let outcome = match header.kind {
            kind::READ => self.serve_read(link, header, spans, rest),
            kind::ATOMIC => self.serve_atomic(link, header, access, spans, rest)?,
            _ => match self.authorize(
                header,
                spans,
                flags::RMA | flags::REMOTE_WRITE,
                flags::REMOTE_WRITE,
            ) {
                Ok(range) if header.has(flag::RENDEZVOUS) => {
                    self.drive(link, header, rest, range.len, Destination::Write(range));
                    Ok(())
                }
                Ok(range) if range.len == attached => {
                    return Ok(self.take_write(link, header, range));
                }
                Ok(_) => return Err(Fault::ProtocolViolation),
                Err(status) => Err(status),
            },
        };
        let Err(status) = outcome else { return Ok(true) };
        let destination = Destination::Discard(status, OnSent::Answered);
        let token = self.transfers.insert(InboundTransfer::new(
            link,
            header,
            attached,
            Stage::Attached,
            destination,
        ));
        Ok(self.fill_transfer(link, token, attached))
    }

    #[inline]
    fn authorize(
        &mut self,
        header: &Header,
        spans: &[u8],
        kind: u64,
        access: u64,
    ) -> Result<CheckedRange, Status> {
        let has_data = if header.has(flag::DATA) { flags::REMOTE_CQ_DATA } else { 0 };
        let (kind, data, context) = (kind | has_data, header.data, header.context);
        let mut range = CheckedRange { kind, data, context, ..CheckedRange::default() };
        if self.options.remote_access & access != access {
            return Err(Status::Denied);
        }
        if self.queue_for(&range).is_some_and(|queue| !queue.has_memory()) {
            return Err(Status::Failed);
        }
        // An empty span touches nothing, and programs send them with any key to carry queue data.
        for span in spans.chunks_exact(Span::LEN).filter_map(Span::decode) {
            let region = match self.regions.get(&span.key) {
                Some(region) => region,
                None => match self.domain.lend(span.key, &self.as_user) {
                    Some(region) => self.regions.entry(span.key).or_insert(region),
                    None if span.len == 0 => continue,
                    None => return Err(Status::Denied),
                },
            };
            let buffer = match region.resolve(&span, access) {
                Some(buffer) => buffer,
                None if span.len == 0 => continue,
                None => return Err(Status::Denied),
            };
            range.counted |= region.counter.get().is_some();
            if range.len == 0 {
                range.first = (buffer, span.key);
            } else {
                range.rest.push((buffer, span.key));
            }
            range.len = range.len.checked_add(buffer.len()).ok_or(Status::Denied)?;
        }
        Ok(range)
    }

    fn drive(
        &mut self,
        link: LaneId,
        header: &Header,
        offer: &[u8],
        len: usize,
        destination: Destination,
    ) {
        let stage = Stage::Rendezvous(self.buffer_pool.join(&[offer]));
        let token =
            self.transfers.insert(InboundTransfer::new(link, header, len, stage, destination));
        match header.kind == kind::WRITE && header.has(flag::ORDERED) {
            true => self.queue_write(link, token),
            false => self.fetch(token),
        }
    }

    #[inline]
    fn take_write(&mut self, link: LaneId, header: &Header, range: CheckedRange) -> bool {
        let (len, from) = (range.len, (&mut self.transport, &mut self.scratch));
        let Taken { count: got, placed } = read_into(from, link, (&range.first.0, 0), len);
        if got == len && placed {
            self.finish_access(link, header.id, &range, None);
            return true;
        }
        let destination = if placed {
            Destination::Write(range)
        } else {
            Destination::Discard(Status::Failed, OnSent::Answered)
        };
        let transfer = InboundTransfer {
            got,
            ..InboundTransfer::new(link, header, len, Stage::Attached, destination)
        };
        let token = self.transfers.insert(transfer);
        self.fill_transfer(link, token, len - got)
    }

    #[inline]
    fn serve_read(
        &mut self,
        link: LaneId,
        header: &Header,
        spans: &[u8],
        offer: &[u8],
    ) -> Result<(), Status> {
        let range =
            self.authorize(header, spans, flags::RMA | flags::REMOTE_READ, flags::REMOTE_READ)?;
        if offer.is_empty() {
            self.reply(link, header.id, &range);
        } else {
            self.drive(link, header, offer, range.len, Destination::Read(range));
        }
        Ok(())
    }

    /// Answers a read with frames, which take their bytes from the region as the link has room.
    #[inline]
    pub(super) fn reply(&mut self, link: LaneId, id: u32, range: &CheckedRange) {
        let mut header =
            Header { kind: kind::REPLY, id, context: range.context, ..Header::default() };
        for (index, &(body, key)) in range.pieces().enumerate() {
            let on_sent =
                OnSent::Read { key: Some(key), last: index == range.rest.len(), counts: true };
            self.post(link, OutboundFrame::chunked(header, Bytes::default(), body, on_sent));
            header.tag += body.len() as u64;
        }
    }

    /// Counts a read, once the last of its bytes has left the region.
    #[inline]
    pub(super) fn count_read(&self, context: u16) {
        self.read_counter(context).inspect(|counter| counter.count());
    }

    #[inline]
    pub(super) fn read_counter(&self, context: u16) -> Option<&Counter> {
        self.context(context)?.member.bindings.reads.as_deref()
    }

    fn serve_atomic(
        &mut self,
        link: LaneId,
        header: &Header,
        access: Access,
        spans: &[u8],
        arrays: &[u8],
    ) -> Result<Result<(), Status>, Fault> {
        let operation = Operation::from_number(access.operation.into());
        let known = operation.zip(Datatype::from_number(access.datatype.into()));
        let Some((operation, datatype)) = known.filter(|(how, what)| how.applies_to(*what)) else {
            return Ok(Err(Status::Unsupported));
        };
        let (fetches, writes) = (header.has(flag::FETCH), operation != Operation::Read);
        let rights =
            (u64::from(fetches) * flags::REMOTE_READ) | (u64::from(writes) * flags::REMOTE_WRITE);
        let kind = flags::ATOMIC | if fetches { flags::REMOTE_READ } else { flags::REMOTE_WRITE };
        let mut range = match self.authorize(header, spans, kind, rights) {
            Ok(range) => range,
            Err(status) => return Ok(Err(status)),
        };
        range.counted &= writes;
        let size = datatype.size();
        if range.len > MAX_ATOMIC_BYTES
            || rights == 0
            || arrays.len() != range.len * operation.arrays()
            || range.pieces().any(|(buffer, _)| buffer.len() & (size - 1) != 0)
        {
            return Err(Fault::ProtocolViolation);
        }
        let mut old = self.buffer_pool.take(range.len).map_err(Self::shortage)?;
        let mut at = 0;
        let mut apply = |buffer: staging::Updated<'_>| {
            for offset in (0..buffer.len()).step_by(size) {
                let element = |array: usize| {
                    arrays.get(array * range.len + at..).and_then(|rest| rest.get(..size))
                };
                let (operand, compare) = (element(0).unwrap_or(&[]), element(1).unwrap_or(&[]));
                let old = &mut old[at..at + size];
                let mut change = |value: &mut [u8]| {
                    Target::from(&mut *old).copy_from((&*value).into());
                    operation.apply(datatype, value, operand, compare);
                };
                let target = buffer.target_at(offset).take(size);
                if target.len() < size || !target.update(&mut change) {
                    let (_alone, value) =
                        (self.domain.wide_atomics.lock(), &mut [0; MAX_ELEMENT][..size]);
                    buffer.read(offset, (&mut *value).into());
                    change(value);
                    if writes {
                        buffer.write(offset, (&*value).into());
                    }
                }
                at += size;
            }
        };
        if !range.pieces().all(|(buffer, _)| staging::update(buffer, &mut apply).is_ok()) {
            return Ok(Err(Status::Failed));
        }
        if fetches {
            self.finish_access(link, header.id, &range, Some(old));
        } else {
            self.buffer_pool.give(old);
            self.finish_access(link, header.id, &range, None);
        }
        Ok(Ok(()))
    }

    /// The queue that gets an entry for an access, if one does.
    #[inline]
    fn queue_for(&self, range: &CheckedRange) -> Option<&CompletionQueue> {
        (range.kind & flags::REMOTE_CQ_DATA != 0).then_some(())?;
        self.context(range.context)?.member.bindings.queue.as_deref()
    }

    /// Reports an access that has been carried out, and answers it with what it has `fetched`. While its
    /// queue is crowded the answer waits, which holds the initiator back and nobody else.
    #[inline]
    pub(super) fn finish_access(
        &mut self,
        link: LaneId,
        id: u32,
        range: &CheckedRange,
        fetched: Option<Bytes>,
    ) {
        let (has_memory, is_crowded) =
            self.queue_for(range).map_or((true, false), |it| (it.has_memory(), it.is_crowded()));
        if !has_memory {
            return self.answer(link, id, Status::Failed, OnSent::Answered);
        }
        self.report_access(link, range);
        let header = match fetched {
            None if !is_crowded => return self.answer(link, id, Status::Done, OnSent::Answered),
            None => Header { kind: kind::DONE, id, tag: Status::Done as u64, ..Header::default() },
            Some(_) => Header { kind: kind::REPLY, flags: flag::LAST, id, ..Header::default() },
        };
        let answer = OutboundFrame::new(
            header,
            fetched.unwrap_or_default(),
            Buffer::default(),
            OnSent::Answered,
        );
        if is_crowded {
            self.held_back.push_back((link, range.context, answer));
            self.ensure_callbacks();
        } else {
            self.post(link, answer);
        }
    }

    /// Sends the answers whose queue has been read since, or all of them at the end.
    pub(super) fn release_answers(&mut self) {
        while let Some(&(_, context, _)) = self.held_back.front() {
            let queue =
                self.context(context).and_then(|context| context.member.bindings.queue.as_ref());
            if queue.is_some_and(|queue| queue.is_crowded()) && !self.is_closing() {
                return;
            }
            self.held_back
                .pop_front()
                .into_iter()
                .for_each(|(link, _, answer)| self.post(link, answer));
        }
    }

    /// Tells the program of a peer's access, if it has asked to know.
    #[inline]
    fn report_access(&self, link: LaneId, range: &CheckedRange) {
        if let Some(context) = self.context(range.context) {
            let has_data = range.kind & flags::REMOTE_CQ_DATA != 0;
            let source =
                has_data.then(|| context.member.source_of(self.links[link as usize].source));
            let (len, data, source) = (range.len, range.data, source.flatten().unwrap_or(ANY));
            let completion = Completion { len, data, source, ..Completion::new(0, range.kind) };
            context.member.bindings.succeed(completion, u64::from(has_data) * flags::COMPLETION);
        }
        if range.counted && range.kind & (flags::REMOTE_WRITE | flags::ATOMIC) != 0 {
            for (index, (_, key)) in range.pieces().enumerate() {
                let is_first = range.pieces().position(|(_, other)| other == key) == Some(index);
                let counter = self.regions.get(key).and_then(|region| region.counter.get());
                counter.filter(|_| is_first).inspect(|counter| counter.count());
            }
        }
    }

    /// Stops every use of a region that is closing. Those requests fail at their initiators.
    pub fn revoke(&mut self, key: u64) {
        self.regions.remove(&key);
        // Those that wait go first, since the end of an ordered write starts the next.
        let mut users = self.transfers.find(TransferKey::Region(key), usize::MAX);
        users.sort_by_key(|&token| {
            !matches!(self.transfers[token as usize].stage, Stage::Rendezvous(_))
        });
        for token in users {
            if self.transfers.contains(token as usize) {
                self.divert(token, Status::Denied);
            }
        }
        let is_serving = |&link: &LaneId| self.links[link as usize].serving > 0;
        let waiting = self.backlog.iter().chain(&self.suspended).copied().filter(is_serving);
        for link in waiting.collect::<Vec<_>>() {
            while let Some(id) = self.links[link as usize].frames.iter().find_map(|frame| {
                matches!(frame.on_sent, OnSent::Read { key: used, .. } if used == Some(key))
                    .then_some(frame.header.id)
            }) {
                if let Err(error) = self.break_off_read(link, id) {
                    self.cut(link, error);
                }
            }
        }
    }

    /// Fails the read `id`, unless its last frame has been begun or it has failed already.
    pub(super) fn break_off_read(&mut self, link: LaneId, id: u32) -> Result {
        let (frames, mut is_unanswered) = (&mut self.links[link as usize].frames, false);
        let mut is_part = |frame: &OutboundFrame| {
            let OnSent::Read { last, .. } = frame.on_sent else { return false };
            is_unanswered |= last && frame.header.id == id;
            frame.header.id == id
        };
        // A frame that has been begun must be finished, so it gets a copy of its bytes.
        if let Some(begun) = frames.front_mut()
            && (begun.taken.is_some() || begun.header.kind == kind::REST)
            && is_part(begun)
        {
            begun.detach(&mut self.buffer_pool)?;
            if begun.header.has(flag::LAST) {
                begun.on_sent = OnSent::Answered;
                return Ok(());
            }
            begun.on_sent = OnSent::Nothing;
        }
        frames.retain(|frame| !is_part(frame));
        if is_unanswered {
            self.answer(link, id, Status::Denied, OnSent::Answered);
        }
        Ok(())
    }
}
