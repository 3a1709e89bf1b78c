//! Peers' reads, writes and atomics. Every key, range and right is checked before a byte moves.

use selvedge_memory::{Buffer, Target};
use selvedge_protocol::atomic::{Datatype, MAX_ELEMENT, Operation};
use selvedge_protocol::frame::{Access, Header, Span, Status, flag, kind};
use selvedge_transport::{Fault, LinkId, Transport};

use super::Worker;
use super::arrival::{Arrival, ArrivalKey, Goal, Stage};
use super::inbound::read_into;
use super::outbound::MOST_UNANSWERED;
use super::parcel::{Parcel, Then};
use crate::bytes::Bytes;
use crate::staging::{self, Taken};
use crate::{ANY, Completion, CompletionQueue, Counter, MAX_ATOMIC_BYTES, Result, flags};

/// Memory that a request has been allowed to touch, each piece with its region's key.
#[derive(Default)]
pub(super) struct Grant {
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

impl Grant {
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

impl<T: Transport> Worker<T> {
    /// Starts on a one-sided request, and says whether its frame is all done with.
    pub(super) fn serve(
        &mut self,
        link: LinkId,
        header: &Header,
        prefix: &[u8],
    ) -> Result<bool, Fault> {
        let serving = &mut self.links[link as usize].serving;
        *serving += 1;
        let access = Access::decode(header.tag).filter(|_| *serving <= MOST_UNANSWERED);
        let access = access.ok_or(Fault::Garbled)?;
        let (spans, rest) = prefix.split_at(usize::from(access.spans) * Span::LEN);
        let attached = header.len as usize - prefix.len();
        let outcome = match header.kind {
            kind::READ => self.serve_read(link, header, spans, rest),
            kind::ATOMIC => self.serve_atomic(link, header, access, spans, rest)?,
            _ => match self.grant(
                header,
                spans,
                flags::RMA | flags::REMOTE_WRITE,
                flags::REMOTE_WRITE,
            ) {
                Ok(grant) if header.has(flag::ANNOUNCED) => {
                    self.drive(link, header, rest, grant.len, Goal::Write(grant));
                    Ok(())
                }
                Ok(grant) if grant.len == attached => {
                    return Ok(self.take_write(link, header, grant));
                }
                Ok(_) => return Err(Fault::Garbled),
                Err(status) => Err(status),
            },
        };
        let Err(status) = outcome else { return Ok(true) };
        let goal = Goal::Discard(status, Then::Answered);
        let token =
            self.arrivals.insert(Arrival::new(link, header, attached, Stage::Attached, goal));
        Ok(self.fill_arrival(link, token, attached))
    }

    #[inline]
    fn grant(
        &mut self,
        header: &Header,
        spans: &[u8],
        kind: u64,
        access: u64,
    ) -> Result<Grant, Status> {
        let has_data = if header.has(flag::DATA) { flags::REMOTE_CQ_DATA } else { 0 };
        let (kind, data, context) = (kind | has_data, header.data, header.context);
        let mut grant = Grant { kind, data, context, ..Grant::default() };
        if self.options.remote_access & access != access {
            return Err(Status::Denied);
        }
        if self.queue_for(&grant).is_some_and(|queue| !queue.has_memory()) {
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
            grant.counted |= region.counter.get().is_some();
            if grant.len == 0 {
                grant.first = (buffer, span.key);
            } else {
                grant.rest.push((buffer, span.key));
            }
            grant.len = grant.len.checked_add(buffer.len()).ok_or(Status::Denied)?;
        }
        Ok(grant)
    }

    fn drive(&mut self, link: LinkId, header: &Header, offer: &[u8], len: usize, goal: Goal) {
        let stage = Stage::Announced(self.spares.join(&[offer]));
        let token = self.arrivals.insert(Arrival::new(link, header, len, stage, goal));
        match header.kind == kind::WRITE && header.has(flag::ORDERED) {
            true => self.queue_write(link, token),
            false => self.fetch(token),
        }
    }

    #[inline]
    fn take_write(&mut self, link: LinkId, header: &Header, grant: Grant) -> bool {
        let (len, from) = (grant.len, (&mut self.transport, &mut self.scratch));
        let Taken { count: got, placed } = read_into(from, link, (&grant.first.0, 0), len);
        if got == len && placed {
            self.finish_access(link, header.id, &grant, None);
            return true;
        }
        let goal =
            if placed { Goal::Write(grant) } else { Goal::Discard(Status::Failed, Then::Answered) };
        let arrival = Arrival { got, ..Arrival::new(link, header, len, Stage::Attached, goal) };
        let token = self.arrivals.insert(arrival);
        self.fill_arrival(link, token, len - got)
    }

    #[inline]
    fn serve_read(
        &mut self,
        link: LinkId,
        header: &Header,
        spans: &[u8],
        offer: &[u8],
    ) -> Result<(), Status> {
        let grant =
            self.grant(header, spans, flags::RMA | flags::REMOTE_READ, flags::REMOTE_READ)?;
        if offer.is_empty() {
            self.reply(link, header.id, &grant);
        } else {
            self.drive(link, header, offer, grant.len, Goal::Read(grant));
        }
        Ok(())
    }

    /// Answers a read with frames, which take their bytes from the region as the link has room.
    #[inline]
    pub(super) fn reply(&mut self, link: LinkId, id: u32, grant: &Grant) {
        let mut header =
            Header { kind: kind::REPLY, id, context: grant.context, ..Header::default() };
        for (index, &(body, key)) in grant.pieces().enumerate() {
            let then = Then::Read { key: Some(key), last: index == grant.rest.len(), counts: true };
            self.post(link, Parcel::chunked(header, Bytes::default(), body, then));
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
        self.context(context)?.member.sinks.reads.as_deref()
    }

    fn serve_atomic(
        &mut self,
        link: LinkId,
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
        let mut grant = match self.grant(header, spans, kind, rights) {
            Ok(grant) => grant,
            Err(status) => return Ok(Err(status)),
        };
        grant.counted &= writes;
        let size = datatype.size();
        if grant.len > MAX_ATOMIC_BYTES
            || rights == 0
            || arrays.len() != grant.len * operation.arrays()
            || grant.pieces().any(|(buffer, _)| buffer.len() & (size - 1) != 0)
        {
            return Err(Fault::Garbled);
        }
        let mut old = self.spares.take(grant.len).map_err(Self::shortage)?;
        let mut at = 0;
        let mut apply = |buffer: staging::Updated<'_>| {
            for offset in (0..buffer.len()).step_by(size) {
                let element = |array: usize| {
                    arrays.get(array * grant.len + at..).and_then(|rest| rest.get(..size))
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
        if !grant.pieces().all(|(buffer, _)| staging::update(buffer, &mut apply).is_ok()) {
            return Ok(Err(Status::Failed));
        }
        if fetches {
            self.finish_access(link, header.id, &grant, Some(old));
        } else {
            self.spares.give(old);
            self.finish_access(link, header.id, &grant, None);
        }
        Ok(Ok(()))
    }

    /// The queue that gets an entry for an access, if one does.
    #[inline]
    fn queue_for(&self, grant: &Grant) -> Option<&CompletionQueue> {
        (grant.kind & flags::REMOTE_CQ_DATA != 0).then_some(())?;
        self.context(grant.context)?.member.sinks.queue.as_deref()
    }

    /// Reports an access that has been carried out, and answers it with what it has `fetched`. While its
    /// queue is crowded the answer waits, which holds the initiator back and nobody else.
    #[inline]
    pub(super) fn finish_access(
        &mut self,
        link: LinkId,
        id: u32,
        grant: &Grant,
        fetched: Option<Bytes>,
    ) {
        let (has_memory, is_crowded) =
            self.queue_for(grant).map_or((true, false), |it| (it.has_memory(), it.is_crowded()));
        if !has_memory {
            return self.answer(link, id, Status::Failed, Then::Answered);
        }
        self.report_access(link, grant);
        let header = match fetched {
            None if !is_crowded => return self.answer(link, id, Status::Done, Then::Answered),
            None => Header { kind: kind::DONE, id, tag: Status::Done as u64, ..Header::default() },
            Some(_) => Header { kind: kind::REPLY, flags: flag::LAST, id, ..Header::default() },
        };
        let answer =
            Parcel::new(header, fetched.unwrap_or_default(), Buffer::default(), Then::Answered);
        if is_crowded {
            self.held_back.push_back((link, grant.context, answer));
            self.ensure_visits();
        } else {
            self.post(link, answer);
        }
    }

    /// Sends the answers whose queue has been read since, or all of them at the end.
    pub(super) fn release_answers(&mut self) {
        while let Some(&(_, context, _)) = self.held_back.front() {
            let queue =
                self.context(context).and_then(|context| context.member.sinks.queue.as_ref());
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
    fn report_access(&self, link: LinkId, grant: &Grant) {
        if let Some(context) = self.context(grant.context) {
            let has_data = grant.kind & flags::REMOTE_CQ_DATA != 0;
            let source =
                has_data.then(|| context.member.source_of(self.links[link as usize].source));
            let (len, data, source) = (grant.len, grant.data, source.flatten().unwrap_or(ANY));
            let completion = Completion { len, data, source, ..Completion::new(0, grant.kind) };
            context.member.sinks.succeed(completion, u64::from(has_data) * flags::COMPLETION);
        }
        if grant.counted && grant.kind & (flags::REMOTE_WRITE | flags::ATOMIC) != 0 {
            for (index, (_, key)) in grant.pieces().enumerate() {
                let is_first = grant.pieces().position(|(_, other)| other == key) == Some(index);
                let counter = self.regions.get(key).and_then(|region| region.counter.get());
                counter.filter(|_| is_first).inspect(|counter| counter.count());
            }
        }
    }

    /// Stops every use of a region that is closing. Those requests fail at their initiators.
    pub fn revoke(&mut self, key: u64) {
        self.regions.remove(&key);
        // Those that wait go first, since the end of an ordered write starts the next.
        let mut users = self.arrivals.find(ArrivalKey::Region(key), usize::MAX);
        users.sort_by_key(|&token| {
            !matches!(self.arrivals[token as usize].stage, Stage::Announced(_))
        });
        for token in users {
            if self.arrivals.contains(token as usize) {
                self.divert(token, Status::Denied);
            }
        }
        let is_serving = |&link: &LinkId| self.links[link as usize].serving > 0;
        let waiting = self.backlog.iter().chain(&self.suspended).copied().filter(is_serving);
        for link in waiting.collect::<Vec<_>>() {
            while let Some(id) = self.links[link as usize].parcels.iter().find_map(|parcel| {
                matches!(parcel.then, Then::Read { key: used, .. } if used == Some(key))
                    .then_some(parcel.header.id)
            }) {
                if let Err(error) = self.break_off_read(link, id) {
                    self.cut(link, error);
                }
            }
        }
    }

    /// Fails the read `id`, unless its last frame has been begun or it has failed already.
    pub(super) fn break_off_read(&mut self, link: LinkId, id: u32) -> Result {
        let (parcels, mut is_unanswered) = (&mut self.links[link as usize].parcels, false);
        let mut is_part = |parcel: &Parcel| {
            let Then::Read { last, .. } = parcel.then else { return false };
            is_unanswered |= last && parcel.header.id == id;
            parcel.header.id == id
        };
        // A frame that has been begun must be finished, so it gets a copy of its bytes.
        if let Some(begun) = parcels.front_mut()
            && (begun.taken.is_some() || begun.header.kind == kind::REST)
            && is_part(begun)
        {
            begun.detach(&mut self.spares)?;
            if begun.header.has(flag::LAST) {
                begun.then = Then::Answered;
                return Ok(());
            }
            begun.then = Then::Nothing;
        }
        parcels.retain(|parcel| !is_part(parcel));
        if is_unanswered {
            self.answer(link, id, Status::Denied, Then::Answered);
        }
        Ok(())
    }
}
