//! Fast paths for reads, writes and atomics of one span, whose frames go out in one piece.

use selvedge_memory::{Buffer, Run, Source};
use selvedge_protocol::atomic::{Datatype, Operation};
use selvedge_protocol::frame::{Access, Header, Span, flag, kind};
use selvedge_transport::Lanes;

use crate::operation::updates_word;
use crate::operations::Operations;
use crate::operations::request::{Request, Stage, header_for};
use crate::peer::{Demand, PeerId, Peers, Sort};
use crate::{Address, Completion, CompletionBindings, INJECT_SIZE, flags};

/// The longest read that is copied within its call.
const LONGEST_GRANTED: usize = 16 << 20;

/// A read, write or atomic of one span.
#[derive(Clone, Copy)]
pub struct Short<'a> {
    /// For an atomic.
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

impl Short<'_> {
    /// Whether it is an injected write whose success nobody hears of.
    #[inline(always)]
    pub(super) fn is_unwatched(&self, bindings: &CompletionBindings) -> bool {
        self.flags & (flags::INJECT | flags::COMPLETION) == flags::INJECT
            && bindings.writes.is_none()
    }

    /// Whether its parts agree, and it asks for nothing that a fast path lacks.
    #[inline(always)]
    pub(in crate::operations) fn is_plain(&self) -> bool {
        let &Self { update, operand, result, span, flags: asked, .. } = self;
        let len = span.len as usize;
        let takes_operand = update.map_or(result.is_none(), |(how, _)| how != Operation::Read);
        operand.len() == usize::from(takes_operand) * len
            && result.map_or(takes_operand, |result| result.source().len() == len)
            && update.is_none_or(|update| updates_word(update, len))
            && asked & (flags::FENCE | flags::REMOTE_CQ_DATA) == 0
    }
}

impl Operations {
    #[inline(always)]
    pub fn start_short(
        &mut self,
        peers: &mut Peers<impl Lanes>,
        sender: u32,
        short: &Short<'_>,
    ) -> bool {
        let &Short { update, operand, result, to, span, context, flags: asked } = short;
        let Some(id) = peers.known_route(to) else { return false };
        let Some((peer, network)) = peers.split(id) else { return false };
        let Some(bindings) = self.senders.get(sender as usize) else { return false };
        let (len, fetches) = (span.len as usize, result.is_some());
        if !short.is_plain() || bindings.is_full() || peer.is_one_sided() {
            return false;
        }
        let is_ready = peer.takes_access_at_once() && self.has_room();
        let token = self.requests.vacant_key() as u32;
        let frame = match (update, result) {
            (None, None) => {
                let is_inject = asked & flags::INJECT != 0;
                let is_silent = short.is_unwatched(bindings);
                let (may_start, request, answer) = match is_silent {
                    true => (peer.takes_put_at_once(), sender, 0),
                    false => (is_ready, token, flag::ACKNOWLEDGE),
                };
                let header = Header {
                    flags: answer,
                    len: len as u32,
                    id: request,
                    data: span.key,
                    ..header_for(kind::PUT, to, span.address, 0, 0)
                };
                let fits = len <= INJECT_SIZE || !is_inject && len < peer.limits().direct_from;
                if !(may_start && fits && peers.start_whole(id, &header, operand)) {
                    return false;
                }
                if is_silent {
                    peers[id].note_put_sent();
                    return true;
                }
                kind::WRITE
            }
            _ => {
                let (frame, access) = match update {
                    Some((how, what)) => (
                        kind::ATOMIC,
                        Access { spans: 1, operation: how as u8, datatype: what as u8 },
                    ),
                    None => (kind::READ, Access { spans: 1, ..Access::default() }),
                };
                if let (None, Some(result), true) = (update, result, peer.has_grants()) {
                    selvedge_process::cold_path();
                    return self.read_granted(
                        peers,
                        (id, sender),
                        (span, result),
                        (context, asked),
                    );
                }
                let header = Header {
                    flags: u8::from(fetches && update.is_some()) * flag::FETCH,
                    len: (Span::LEN + operand.len()) as u32,
                    id: token,
                    ..header_for(frame, to, access.encode(), 0, 0)
                };
                let is_short = update.is_some() || len < peer.limits().direct_from;
                let [address, len, key] = span.to_words();
                let payload = [address, len, key, operand.to_word()];
                if !(is_ready
                    && is_short
                    && peer.start_short((network, id), &header, |room| room.put_words(payload)))
                {
                    return false;
                }
                frame
            }
        };
        self.await_answer(peers, (id, sender), frame, short);
        true
    }

    /// Makes a request for an access that has gone out as a `frame` of this kind.
    #[inline(always)]
    pub(super) fn await_answer(
        &mut self,
        peers: &mut Peers<impl Lanes>,
        (id, sender): (PeerId, u32),
        frame: u8,
        &Short { update, result, span, context, flags: asked, .. }: &Short<'_>,
    ) {
        peers[id].note_access_sent(frame);
        let class = if update.is_some() { flags::ATOMIC } else { flags::RMA };
        let kind = class | if result.is_some() { flags::READ } else { flags::WRITE };
        let len = span.len as usize;
        let demand =
            Demand { sort: Sort::OneSided, len, asked, is_copied: false, is_watched: false };
        self.requests.insert(Request {
            stage: Stage::Sent,
            buffer: result.map_or_else(Buffer::default, Into::into),
            ..Request::new((id, sender), Header::default(), demand, (context, kind))
        });
    }

    /// Carries out a read without the peer's help, or else leaves it to the general path.
    #[inline(never)]
    fn read_granted(
        &mut self,
        peers: &mut Peers<impl Lanes>,
        (id, sender): (PeerId, u32),
        (span, result): (Span, Run),
        (context, asked): (usize, u64),
    ) -> bool {
        let is_read =
            span.len as usize <= LONGEST_GRANTED && peers.read_granted(id, &span, result.target());
        if is_read {
            self.senders[sender as usize]
                .succeed(Completion::new(context, flags::RMA | flags::READ), asked);
        }
        is_read
    }
}
