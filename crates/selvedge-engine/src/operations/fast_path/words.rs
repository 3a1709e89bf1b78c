//! Fast paths for our reads, writes and atomics of one word, and for short answers.

use selvedge_memory::{Buffer, Run, Source};
use selvedge_protocol::atomic::{Datatype, Operation};
use selvedge_protocol::frame::{Access, Header, Span, flag, kind};
use selvedge_transport::Lanes;

use crate::operation::{WORD, updates_word};
use crate::operations::Operations;
use crate::operations::request::{Request, Stage, header_for};
use crate::peer::{Demand, PeerId, Peers, Sort};
use crate::{Address, Completion, CompletionBatch, flags};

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

impl Operations {
    /// Starts a one-word request.
    #[inline(always)]
    pub fn start_word(
        &mut self,
        peers: &mut Peers<impl Lanes>,
        sender: u32,
        word: &Word<'_>,
    ) -> bool {
        let &Word { update, operand, result, to, span, context, flags: asked } = word;
        let Some(id) = peers.known_route(to) else { return false };
        let Some((peer, network)) = peers.split(id) else { return false };
        let (len, fetches) = (span.len as usize, result.is_some());
        let one_span = Access { spans: 1, ..Access::default() };
        let (frame, access, takes_operand) = match update {
            Some(update) if !updates_word(update, len) => return false,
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
        let has_room = self.has_room()
            && self.senders.get(sender as usize).is_some_and(|bindings| !bindings.is_full());
        if !(fits && is_plain && peer.takes_access_at_once() && has_room) {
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
        if !peer.start_short((network, id), &header, |room| room.put_words(payload)) {
            return false;
        }
        peer.note_access_sent(frame);
        let class = if update.is_some() { flags::ATOMIC } else { flags::RMA };
        let kind = class | if fetches { flags::READ } else { flags::WRITE };
        let (sort, len) = (Sort::OneSided, span.len as usize);
        let demand = Demand { sort, len, asked, is_copied: false, is_watched: false };
        self.requests.insert(Request {
            stage: Stage::Sent,
            buffer: result.map_or_else(Buffer::default, Into::into),
            ..Request::new((id, sender), header, demand, (context, kind))
        });
        true
    }

    /// Completes requests that have had their whole answer, and says whether there were any.
    #[inline(never)]
    pub fn read_answers_in_place(
        &mut self,
        peers: &mut Peers<impl Lanes>,
        id: PeerId,
        batch: &mut CompletionBatch<'_>,
    ) -> bool {
        let Some((peer, network)) = peers.split(id) else { return false };
        if !peer.is_between_frames() || peer.has_barriers() || peer.has_loans() {
            return false;
        }
        let count = network.read_in_place(
            id,
            #[inline(always)]
            |header, payload| {
                let Some(request) = self.requests.get(header.id as usize) else { return false };
                let is_ours = request.peer == id
                    && request.stage == Stage::Sent
                    && !(request.is_offered | request.is_abandoned);
                if !is_ours || header.tag != 0 || batch.is_full() {
                    return false;
                }
                if request.fetches() {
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
                    batch.succeed(bindings, completion, request.demand.asked);
                }
                peer.note_ended(request.demand.sort, request.demand.is_copied);
                self.requests.try_remove(header.id as usize);
                true
            },
        );
        peer.note_frames(count);
        count > 0
    }
}
