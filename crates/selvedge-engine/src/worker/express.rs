//! Short cuts for frames that come and go in one piece, and need nothing unusual.
//!
//! Each either does the whole job or changes nothing, and then the general path does it. They keep
//! values in registers: copying a structure through the stack can stall behind the store to a ring,
//! which is itself waiting for the peer's cache.

use selvedge_memory::{Buffer, Run, Source, Target};
use selvedge_protocol::atomic::{Datatype, Operation};
use selvedge_protocol::credit::FREE_BYTES;
use selvedge_protocol::frame::{Access, Header, Span, Status, flag, kind};
use selvedge_protocol::matching::Label;
use selvedge_transport::{LinkId, Transport};

use super::Worker;
use super::inbound::Cursor;
use super::outbound::{MOST_UNANSWERED, Parcel, Then};
use super::request::{LEVELS, Request, Stage, header_for, send_kind};
use crate::completion::Outlet;
use crate::receive::{Entry, Envelope};
use crate::{Address, Completion, flags};

/// The most bytes that a one-sided short cut moves.
const WORD: usize = 8;

/// A read, write or atomic of one word in one span.
#[derive(Clone, Copy)]
pub struct Word<'a> {
    /// For an atomic that takes no `compare`.
    pub update: Option<(Operation, Datatype)>,
    /// What is written, or the operand. It is empty if nothing is.
    pub operand: Source<'a>,
    /// Where what is read or fetched goes.
    pub result: Option<Run>,
    pub to: Address,
    pub span: Span,
    pub context: usize,
    pub flags: u64,
}

impl<T: Transport> Worker<T> {
    /// Sends a short message and completes it.
    #[inline(always)]
    pub fn send_short(
        &mut self,
        sender: u32,
        source: Source<'_>,
        (to, tag, data): (Address, u64, u64),
        context: usize,
        asked: u64,
    ) -> bool {
        let Some(id) = self.known_route(to) else { return false };
        let Some(link) = self.links.get_mut(id as usize) else { return false };
        let is_plain = match asked & (LEVELS | flags::FENCE) {
            0 => true,
            flags::TRANSMIT_COMPLETE => link.traits.delivers_at_once,
            _ => false,
        };
        if !(is_plain && link.clear && link.allowance.messages > 0 && source.len() <= FREE_BYTES) {
            return false;
        }
        let header =
            Header { len: source.len() as u32, ..header_for(kind::MESSAGE, to, tag, data, asked) };
        if !self.transport.start_short(id, &header, source) {
            return false;
        }
        link.allowance.messages -= 1;
        link.counts.sent += 1;
        link.counts.bytes += source.len() as u64;
        if let Some(sinks) = self.senders.get(sender as usize) {
            sinks.succeed(Completion::new(context, send_kind(asked)), asked);
        }
        true
    }

    /// The tightest case of [`Worker::skim_messages`]: short and tagged, for the queue's own reader.
    #[inline(always)]
    pub(super) fn skim_short(&mut self, id: LinkId, outlet: &mut Outlet<'_>) -> bool {
        let (Some(link), Some(Some(context))) =
            (self.links.get_mut(id as usize), self.contexts.first())
        else {
            return false;
        };
        let is_between = link.up && matches!(link.cursor, Cursor::Between);
        if !is_between || self.options.report_strangers || !outlet.stands_for(&context.member.sinks)
        {
            return false;
        }
        let Some(mut state) = context.receiver.state.enter_if_favoured() else { return false };
        let address = context.member.sources.as_ref().and_then(|vector| link.known_as(vector));
        let (posted, source, mut room) = (&mut state.queues(true).posted, link.source, *outlet);
        let count = self.transport.skim(
            id,
            #[inline(always)]
            |header, payload| {
                let (len, flags) = (payload.len(), header.flags & flag::DATA | flag::TAGGED);
                let is_plain =
                    (header.kind, header.flags, header.context) == (kind::MESSAGE, flags, 0);
                if !is_plain || len > FREE_BYTES || room.is_full() {
                    return false;
                }
                let label = Label { source, tag: header.tag };
                let taken = posted.take(label, |entry| match *entry {
                    Entry::Plain { run, context, completes: true } if run.target().len() >= len => {
                        Some((run, context))
                    }
                    _ => None,
                });
                let Some((run, context)) = taken else { return false };
                run.target().take(len).copy_from(payload);
                let envelope = Envelope { label, len, data: header.data, flags };
                room.put(Completion {
                    buf: run.address(),
                    ..envelope.completion(context, address)
                });
                true
            },
        );
        *outlet = room;
        link.counts.received += u64::from(count);
        link.account.admit_matched(count);
        count > 0
    }

    /// Puts messages straight into receives that wait for them, and says whether there were any.
    #[inline(never)]
    pub(super) fn skim_messages(&mut self, id: LinkId, outlet: &mut Outlet<'_>) -> bool {
        let (Some(link), Some(Some(context))) =
            (self.links.get_mut(id as usize), self.contexts.first())
        else {
            return false;
        };
        if !link.up || !matches!(link.cursor, Cursor::Between) || self.options.report_strangers {
            return false;
        }
        let Ok(mut state) = context.receiver.state.lock() else { return false };
        let sinks = &context.member.sinks;
        let source = context.member.sources.as_ref().and_then(|vector| link.known_as(vector));
        self.transport.skim(
            id,
            #[inline(always)]
            |header, payload| {
                let is_plain = header.kind == kind::MESSAGE
                    && header.context == 0
                    && !header.has(flag::ACKNOWLEDGE);
                if !is_plain || !link.account.would_admit(header.len) || outlet.is_full() {
                    return false;
                }
                let label = Label { source: link.source, tag: header.tag };
                let envelope =
                    Envelope { label, len: payload.len(), data: header.data, flags: header.flags };
                let posted = &mut state.queues(envelope.is_tagged()).posted;
                let Some(slot) = posted.find(label) else { return false };
                let Some(&Entry::Plain { run, context, completes }) = posted.get(slot) else {
                    return false;
                };
                if run.target().len() < payload.len() {
                    return false;
                }
                run.target().take(payload.len()).copy_from(payload);
                let completion =
                    Completion { buf: run.address(), ..envelope.completion(context, source) };
                outlet.succeed(sinks, completion, u64::from(completes) * flags::COMPLETION);
                posted.remove(slot);
                link.counts.received += 1;
                link.account.admit(header.len)
            },
        ) > 0
    }

    /// Starts a one-word request.
    #[inline(always)]
    pub fn start_word(&mut self, sender: u32, word: &Word<'_>) -> bool {
        let &Word { update, operand, result, to, span, context, flags: asked } = word;
        let Some(id) = self.known_route(to) else { return false };
        let link = &mut self.links[id as usize];
        let (len, fetches) = (span.len as usize, result.is_some());
        let (frame, access, takes_operand) = match update {
            Some((operation, datatype)) => {
                let is_sound = operation.applies_to(datatype)
                    && !operation.compares()
                    && datatype.size() == len;
                if !is_sound || operation == Operation::Read && !fetches {
                    return false;
                }
                let access =
                    Access { spans: 1, operation: operation as u8, datatype: datatype as u8 };
                (kind::ATOMIC, access, operation != Operation::Read)
            }
            None => (
                if fetches { kind::READ } else { kind::WRITE },
                Access { spans: 1, ..Access::default() },
                !fetches,
            ),
        };
        let fits = len <= WORD
            && operand.len() == usize::from(takes_operand) * len
            && result.is_none_or(|result| result.source().len() == len);
        let is_plain = asked & (flags::FENCE | flags::REMOTE_CQ_DATA) == 0;
        if !(fits && is_plain && link.clear && link.unanswered < MOST_UNANSWERED) {
            return false;
        }
        let mut payload = [0; Span::LEN + WORD];
        payload[..Span::LEN].copy_from_slice(&span.encode());
        Target::from(&mut payload[Span::LEN..]).copy_from(operand);
        let header = Header {
            flags: u8::from(fetches && update.is_some()) * flag::FETCH,
            len: (Span::LEN + operand.len()) as u32,
            id: self.requests.vacant_key() as u32,
            ..header_for(frame, to, access.encode(), 0, 0)
        };
        if !self.transport.start_short(
            id,
            &header,
            Source::from(&payload[..]).take(header.len as usize),
        ) {
            return false;
        }
        link.unanswered += 1;
        *match frame {
            kind::READ => &mut link.counts.reads,
            kind::WRITE => &mut link.counts.writes,
            _ => &mut link.counts.atomics,
        } += 1;
        let class = if update.is_some() { flags::ATOMIC } else { flags::RMA };
        self.requests.insert(Request {
            stage: Stage::Sent,
            buffer: result.map_or_else(Buffer::default, Into::into),
            kind: class | if fetches { flags::READ } else { flags::WRITE },
            asked,
            context,
            ..Self::request(id, sender, header)
        });
        true
    }

    /// Completes requests that have had their whole answer, and serves up to one one-word request. It
    /// says whether it did either.
    #[inline(never)]
    pub(super) fn skim_words(&mut self, id: LinkId, outlet: &mut Outlet<'_>) -> bool {
        let Some(link) = self.links.get_mut(id as usize) else { return false };
        if !link.up || !matches!(link.cursor, Cursor::Between) || link.barrier.is_some() {
            return false;
        }
        let (mut reply, mut value) = (None, [0; WORD]);
        let can_serve = link.parcels.is_empty() && link.serving < MOST_UNANSWERED;
        let count = self.transport.skim(
            id,
            #[inline(always)]
            |header, payload| {
                let mut step = || match header.kind {
                    _ if reply.is_some() || outlet.is_full() => None,
                    kind::REPLY | kind::DONE => {
                        let request = self.requests.get(header.id as usize)?;
                        let is_ours =
                            request.link == id && request.stage == Stage::Sent && !request.offered;
                        let is_reply = header.kind == kind::REPLY && header.has(flag::LAST);
                        let wanted = if is_reply { request.buffer.len() } else { 0 };
                        let is_whole =
                            request.received == 0 && payload.len() == wanted && header.tag == 0;
                        let is_expected = (request.kind & flags::READ != 0) == is_reply
                            && (is_reply || header.kind == kind::DONE);
                        (is_ours && is_whole && is_expected).then_some(())?;
                        if is_reply {
                            request.buffer.first_target(wanted)?.copy_from(payload);
                        }
                        if let Some(sinks) = self.senders.get(request.sender as usize) {
                            outlet.succeed(
                                sinks,
                                Completion::new(request.context, request.kind),
                                request.asked,
                            );
                        }
                        link.unanswered -= u32::from(!request.is_message());
                        self.requests.try_remove(header.id as usize).map(drop)
                    }
                    kind::READ | kind::WRITE | kind::ATOMIC if can_serve => {
                        let mut bytes = [0; Span::LEN + WORD];
                        let len = Target::from(&mut bytes[..]).copy_from(payload);
                        let (span, access) = (Span::decode(&bytes)?, Access::decode(header.tag)?);
                        let is_plain = access.spans == 1 && header.flags & !flag::FETCH == 0;
                        (is_plain && len == payload.len() && span.len <= WORD as u64)
                            .then_some(())?;
                        let operand = bytes.get(Span::LEN..len)?;
                        let fetches = header.kind == kind::READ
                            || header.kind == kind::ATOMIC && header.has(flag::FETCH);
                        let rights = (u64::from(fetches) * flags::REMOTE_READ)
                            | (u64::from(!operand.is_empty()) * flags::REMOTE_WRITE);
                        let region = self.regions.get(&span.key)?;
                        let is_allowed =
                            rights != 0 && self.options.remote_access & rights == rights;
                        (is_allowed && region.counter.get().is_none()).then_some(())?;
                        let memory = region.resolve(&span, rights)?;
                        let value = &mut value[..span.len as usize];
                        serve_word(
                            header.kind,
                            access,
                            memory.first_target(value.len())?,
                            operand,
                            value,
                        )?;
                        let sinks =
                            self.contexts.get(usize::from(header.context)).and_then(Option::as_ref);
                        let counted =
                            if fetches { flags::REMOTE_READ } else { flags::REMOTE_WRITE };
                        sinks
                            .and_then(|context| context.member.sinks.counter(counted))
                            .inspect(|c| c.count());
                        let (kind, flags) =
                            if fetches { (kind::REPLY, flag::LAST) } else { (kind::DONE, 0) };
                        let (len, tag) =
                            (u32::from(fetches) * span.len as u32, Status::Done as u64);
                        reply = Some(Header {
                            kind,
                            flags,
                            len,
                            id: header.id,
                            tag,
                            ..Header::default()
                        });
                        Some(())
                    }
                    _ => None,
                };
                step().is_some()
            },
        );
        if let Some(header) = reply {
            let value = &value[..header.len as usize];
            if !self.transport.start_short(id, &header, value.into()) {
                link.serving += 1;
                let lead = self.spares.join(&[value]);
                self.post(id, Parcel::new(header, lead, Buffer::default(), Then::Answered));
            }
        }
        count > 0
    }
}

/// Carries out a request on `memory`, and leaves what it held in `old`. `None` means that it did nothing.
#[inline(always)]
fn serve_word(
    frame: u8,
    access: Access,
    memory: Target<'_>,
    operand: &[u8],
    old: &mut [u8],
) -> Option<()> {
    match frame {
        kind::READ if operand.is_empty() => _ = Target::from(old).copy_from(memory.as_source()),
        kind::WRITE if operand.len() == memory.len() => _ = memory.copy_from(operand.into()),
        kind::ATOMIC => {
            let operation = Operation::from_number(access.operation.into())?;
            let datatype = Datatype::from_number(access.datatype.into())?;
            let is_sound = operation.applies_to(datatype) && !operation.compares();
            let fits = datatype.size() == memory.len()
                && operand.len() == operation.arrays() * memory.len();
            let change = |value: &mut [u8]| {
                Target::from(&mut *old).copy_from((&*value).into());
                operation.apply(datatype, value, operand, &[]);
            };
            (is_sound && fits && memory.update(change)).then_some(())?;
        }
        _ => return None,
    }
    Some(())
}
