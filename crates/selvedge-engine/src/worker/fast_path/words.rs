//! Fast paths for reads, writes and atomics of one word.

use std::sync::Arc;

use foldhash::HashMap;
use selvedge_memory::{Buffer, Run, Source, Target};
use selvedge_protocol::atomic::{Datatype, Operation};
use selvedge_protocol::frame::{Access, Header, Span, Status, flag, kind};
use selvedge_transport::{LaneId, Lanes};

use crate::region::Exposed;
use crate::worker::Worker;
use crate::worker::outbound::MOST_UNANSWERED;
use crate::worker::outbound_frame::{OnSent, OutboundFrame};
use crate::worker::request::{Request, Stage, header_for};
use crate::{Address, Completion, CompletionBatch, flags};

/// The most bytes that a one-sided fast path moves.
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

/// Whether an update is one that the fast paths carry out on `len` bytes.
#[inline(always)]
fn is_simple((operation, datatype): (Operation, Datatype), len: usize) -> bool {
    operation.applies_to(datatype) && !operation.compares() && datatype.size() == len
}

impl<T: Lanes> Worker<T> {
    /// Starts a one-word request.
    #[inline(always)]
    pub fn start_word(&mut self, sender: u32, word: &Word<'_>) -> bool {
        let &Word { update, operand, result, to, span, context, flags: asked } = word;
        let Some(id) = self.known_route(to) else { return false };
        let Some(link) = self.links.get_mut(id as usize) else { return false };
        let (len, fetches) = (span.len as usize, result.is_some());
        let one_span = Access { spans: 1, ..Access::default() };
        let (frame, access, takes_operand) = match update {
            Some(update) if !is_simple(update, len) => return false,
            Some((Operation::Read, _)) if !fetches => return false,
            Some((operation, datatype)) => (
                kind::ATOMIC,
                Access { operation: operation as u8, datatype: datatype as u8, ..one_span },
                operation != Operation::Read,
            ),
            None => (if fetches { kind::READ } else { kind::WRITE }, one_span, !fetches),
        };
        let fits = len <= WORD
            && operand.len() == usize::from(takes_operand) * len
            && result.is_none_or(|result| result.source().len() == len);
        let is_plain = asked & (flags::FENCE | flags::REMOTE_CQ_DATA) == 0;
        let has_room = link.unanswered < MOST_UNANSWERED
            && self.requests.len() + self.departures.len() < self.requests.capacity()
            && self.senders.get(sender as usize).is_some_and(|bindings| !bindings.is_full());
        if !(fits && is_plain && link.clear && has_room) {
            return false;
        }
        let header = Header {
            flags: u8::from(fetches && update.is_some()) * flag::FETCH,
            len: (Span::LEN + operand.len()) as u32,
            id: self.requests.vacant_key() as u32,
            ..header_for(frame, to, access.encode(), 0, 0)
        };
        let [address, len, key] = span.to_words();
        let payload = [address, len, key, operand.to_word()];
        if !link.start_short(&mut self.transport, id, &header, |room| room.put_words(payload)) {
            return false;
        }
        link.unanswered += 1;
        *link.counts.of(frame) += 1;
        let class = if update.is_some() { flags::ATOMIC } else { flags::RMA };
        self.requests.insert(Request {
            stage: Stage::Sent,
            expected: usize::from(fetches) * span.len as usize,
            buffer: result.map_or_else(Buffer::default, Into::into),
            kind: class | if fetches { flags::READ } else { flags::WRITE },
            asked,
            context,
            ..Self::request(id, sender, header)
        });
        true
    }

    /// Completes requests that have had their whole answer, and says whether there were any.
    #[inline(never)]
    pub(super) fn read_answers_in_place(
        &mut self,
        id: LaneId,
        batch: &mut CompletionBatch<'_>,
    ) -> bool {
        let Some(link) = self.links.get_mut(id as usize) else { return false };
        if !link.is_between_frames() || link.barriers > 0 {
            return false;
        }
        let count = self.transport.read_in_place(
            id,
            #[inline(always)]
            |header, payload| {
                let Some(request) = self.requests.get(header.id as usize) else { return false };
                let is_ours = request.link == id
                    && request.stage == Stage::Sent
                    && !(request.offered | request.is_abandoned)
                    && request.loans == 0;
                if !is_ours || header.tag != 0 || batch.is_full() {
                    return false;
                }
                if request.kind & flags::READ != 0 {
                    let is_whole = header.kind == kind::REPLY
                        && header.has(flag::LAST)
                        && (request.received, request.buffer.len()) == (0, payload.len());
                    let target = request.buffer.first_target(payload.len()).filter(|_| is_whole);
                    let Some(target) = target else { return false };
                    target.copy_from(payload);
                } else if header.kind != kind::DONE || !payload.is_empty() {
                    return false;
                }
                if let Some(bindings) = self.senders.get(request.sender as usize) {
                    let completion = Completion::new(request.context, request.kind);
                    batch.succeed(bindings, completion, request.asked);
                }
                *if request.is_message() { &mut link.sending } else { &mut link.unanswered } -= 1;
                link.copies -= u32::from(request.is_copied);
                self.requests.try_remove(header.id as usize);
                true
            },
        );
        link.heard = link.heard.wrapping_add(count);
        count > 0
    }

    /// Serves one request for one word, and says whether it did.
    #[inline(never)]
    pub(super) fn read_request_in_place(&mut self, id: LaneId) -> bool {
        let Some(link) = self.links.get_mut(id as usize) else { return false };
        if !(link.is_between_frames() && link.frames.is_empty() && link.serving < MOST_UNANSWERED) {
            return false;
        }
        let (mut answer, allowed) = (None, self.options.remote_access);
        self.transport.read_in_place(
            id,
            #[inline(always)]
            |header, payload| {
                answer.is_none() && {
                    answer = serve(&self.regions, allowed, header, payload);
                    answer.is_some()
                }
            },
        );
        let Some(answer @ Answer { context, fetched, old, .. }) = answer else { return false };
        link.heard = link.heard.wrapping_add(1);
        let counted = if fetched.is_some() { flags::REMOTE_READ } else { flags::REMOTE_WRITE };
        if let Some(counter) =
            self.context(context).and_then(|c| c.member.bindings.counter(counted))
        {
            counter.count();
        }
        if !self.links[id as usize]
            .start_short(&mut self.transport, id, &answer.header(), |room| room.put_words([old]))
        {
            self.answer_later(id, answer);
        }
        true
    }

    #[inline(never)]
    fn answer_later(&mut self, id: LaneId, answer: Answer) {
        let (header, old) = (answer.header(), answer.old);
        self.links[id as usize].serving += 1;
        let lead = self.buffer_pool.join(&[&old.to_ne_bytes()[..header.len as usize]]);
        self.post(id, OutboundFrame::new(header, lead, Buffer::default(), OnSent::Answered));
    }
}

/// What a request that has been carried out is answered with.
#[derive(Clone, Copy)]
struct Answer {
    id: u32,
    /// The receive context that counts the request.
    context: u16,
    /// How many bytes of `old` go back, if the request fetches.
    fetched: Option<u8>,
    old: u64,
}

impl Answer {
    #[inline(always)]
    fn header(&self) -> Header {
        let done =
            Header { kind: kind::DONE, id: self.id, tag: Status::Done as u64, ..Header::default() };
        self.fetched.map_or(done, |len| Header {
            kind: kind::REPLY,
            flags: flag::LAST,
            len: len.into(),
            ..done
        })
    }
}

/// Carries out a request for one word, if `allowed` and the region allow it, and it needs nothing else.
#[inline(always)]
fn serve(
    regions: &HashMap<u64, Arc<Exposed>>,
    allowed: u64,
    header: &Header,
    payload: Source<'_>,
) -> Option<Answer> {
    let ask = Ask::decode(header, payload).filter(|ask| allowed & ask.rights == ask.rights)?;
    let region = regions.get(&ask.span.key).filter(|region| region.counter.get().is_none())?;
    let old = ask.carry_out(region.resolve_run(&ask.span, ask.rights)?)?;
    let fetched = (ask.rights & flags::REMOTE_READ != 0).then_some(ask.span.len as u8);
    Some(Answer { id: header.id, context: header.context, fetched, old })
}

/// A peer's request for one word.
struct Ask {
    span: Span,
    update: Option<(Operation, Datatype)>,
    operand: u64,
    /// `REMOTE_READ` if the old value goes back, and `REMOTE_WRITE` if there is an operand.
    rights: u64,
}

impl Ask {
    /// `None` for any other frame, sound or not.
    #[inline(always)]
    fn decode(header: &Header, payload: Source<'_>) -> Option<Self> {
        let (span, access) =
            (Span::decode(&payload.first::<{ Span::LEN }>()?)?, Access::decode(header.tag)?);
        let (len, operand) = (span.len as usize, payload.skip(Span::LEN));
        let (update, fetches, takes_operand) = match (header.kind, header.flags) {
            (kind::READ, 0) => (None, true, false),
            (kind::WRITE, 0) => (None, false, true),
            (kind::ATOMIC, 0 | flag::FETCH) => {
                let operation = Operation::from_number(access.operation.into())?;
                let update = (operation, Datatype::from_number(access.datatype.into())?);
                is_simple(update, len).then_some(())?;
                (Some(update), header.has(flag::FETCH), operation != Operation::Read)
            }
            _ => return None,
        };
        let rights = (u64::from(fetches) * flags::REMOTE_READ)
            | (u64::from(takes_operand) * flags::REMOTE_WRITE);
        let fits = span.len <= WORD as u64 && operand.len() == usize::from(takes_operand) * len;
        (fits && access.spans == 1 && rights != 0).then_some(())?;
        Some(Self { span, update, operand: operand.to_word(), rights })
    }

    /// Returns what `memory` held, if that is wanted. `None` means that nothing was done.
    #[inline(always)]
    fn carry_out(&self, memory: Target<'_>) -> Option<u64> {
        match self.update {
            Some((operation, datatype)) => {
                let operand = self.operand;
                let old = memory.update_word(
                    #[inline(always)]
                    move |old| operation.combine(datatype, old, operand),
                )?;
                Some(if self.rights & flags::REMOTE_READ != 0 { old } else { 0 })
            }
            None if self.rights == flags::REMOTE_READ => Some(memory.as_source().to_word()),
            None => {
                memory.copy_from(self.operand.to_ne_bytes()[..].into());
                Some(0)
            }
        }
    }
}
