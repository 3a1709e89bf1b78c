//! Fast paths for a peer's read or write of one span, and its atomic of one element or one that fetches nothing.

use selvedge_memory::{Source, Target, prefetch};
use selvedge_protocol::atomic::{Datatype, Operation};
use selvedge_protocol::frame::{Header, Span, Status, flag, kind};
use selvedge_transport::Lanes;

use crate::inbound::Inbound;
use crate::inbound::regions::{Ask, Piece, Regions};
use crate::inbound::serve::CheckedRange;
use crate::peer::{Body, OnSent, OutboundFrame, Peer, PeerId, Peers, Receipts};
use crate::receive::Member;
use crate::{ANY, Completion, CompletionBatch, CompletionBindings, MAX_ATOMIC_BYTES, flags};

impl Regions {
    /// What a request asks for and the memory that it names, if that is allowed, is in one piece of host
    /// memory, and needs nothing else.
    #[inline(always)]
    fn resolve(&self, header: &Header, span: &Span) -> Option<(Ask, usize, Target<'_>)> {
        let ask =
            self.decode(header).ok().filter(|it| it.spans == 1 && !header.has(!flag::FETCH))?;
        let (lease, offset) = self.authorize(&ask, span).filter(|(it, _)| it.is_plain())?;
        Some((ask, offset, lease.buffer().first_target(offset + span.len as usize)?.skip(offset)))
    }
}

/// A request's span, and what follows it.
#[inline(always)]
fn split(payload: Source<'_>) -> Option<(Span, Source<'_>)> {
    Some((Span::decode(&payload.first::<{ Span::LEN }>()?)?, payload.skip(Span::LEN)))
}

impl Inbound {
    /// Counts a request that has been carried out.
    #[inline(always)]
    fn count(&self, context: u16, ask: &Ask) {
        if let Some(counter) = self.contexts.bindings(context).and_then(|it| it.counter(ask.kind()))
        {
            counter.count();
        }
    }

    /// Carries out a run of writes, and says whether there were any.
    #[inline(never)]
    pub(super) fn write_in_place(&mut self, peers: &mut Peers<impl Lanes>, id: PeerId) -> bool {
        let Some((peer, network)) = peers.split(id).filter(|(it, _)| it.is_between_frames()) else {
            return false;
        };
        // Those that want no answer need not wait for room in the other direction.
        let awkward = if peer.can_serve_at_once() { 0 } else { flag::ACKNOWLEDGE };
        let mut receipts = Receipts::default();
        let count = network.read_in_place(
            id,
            #[inline(always)]
            |put, payload| {
                let (write, span) = put.as_write();
                let is_plain = put.kind == kind::PUT && !receipts.is_full() && !put.has(awkward);
                let Some((ask, _, memory)) =
                    is_plain.then(|| self.regions.resolve(&write, &span)).flatten()
                else {
                    return false;
                };
                memory.copy_from(payload);
                self.count(put.context, &ask);
                receipts.add_if(put.has(flag::ACKNOWLEDGE), put.id);
                true
            },
        );
        self.end_writes(peers, id, count, &receipts)
    }

    /// Follows a run of so many writes, of which some are owed `receipts`, and says whether there were any.
    #[inline(always)]
    fn end_writes(
        &mut self,
        peers: &mut Peers<impl Lanes>,
        id: PeerId,
        count: u32,
        receipts: &Receipts,
    ) -> bool {
        if peers[id].note_puts(count, count - receipts.len() as u32) {
            self.grant_credit(peers, id);
        }
        peers.send_receipts(id, receipts);
        count > 0
    }

    /// [`Inbound::write_in_place`], for writes that bring queue data.
    #[inline(never)]
    pub(super) fn write_and_report_in_place(
        &mut self,
        peers: &mut Peers<impl Lanes>,
        id: PeerId,
        batch: &mut CompletionBatch<'_>,
    ) -> bool {
        let Some((peer, network)) = peers.split(id).filter(|(it, _)| it.can_serve_at_once()) else {
            return false;
        };
        let mut receipts = Receipts::default();
        let count = network.read_in_place(
            id,
            #[inline(always)]
            |header, payload| {
                if receipts.is_full() || batch.is_full() {
                    return false;
                }
                let Some((bindings, completion)) = self.write_with_data(peer, header, payload)
                else {
                    return false;
                };
                batch.succeed(bindings, completion, flags::COMPLETION);
                receipts.add_if(!header.has(flag::UNASKED), header.id);
                true
            },
        );
        self.end_writes(peers, id, count, &receipts)
    }

    /// Gives what is to be reported, and where. `None` means that nothing was done.
    #[inline(always)]
    fn write_with_data(
        &self,
        peer: &mut Peer,
        header: &Header,
        payload: Source<'_>,
    ) -> Option<(&CompletionBindings, Completion)> {
        ((header.kind, header.flags & !flag::UNASKED) == (kind::WRITE, flag::DATA)).then_some(())?;
        let (span, bytes) = split(payload).filter(|(it, rest)| it.len == rest.len() as u64)?;
        let Member { bindings, sources, .. } = &self.contexts.get(header.context)?.member;
        bindings.queue.as_ref().filter(|queue| !(queue.is_full() || queue.is_crowded()))?;
        let (ask, _, memory) = self.regions.resolve(&Header { flags: 0, ..*header }, &span)?;
        peer.admits_write(header.flags).then_some(())?;
        memory.copy_from(bytes);
        let source = sources.as_ref().and_then(|vector| peer.known_as(vector)).unwrap_or(ANY);
        let completion = Completion::new(0, ask.kind() | flags::REMOTE_CQ_DATA);
        Some((bindings, Completion { len: bytes.len(), data: header.data, source, ..completion }))
    }

    /// Answers one read, and says whether it did.
    #[inline(never)]
    pub(super) fn reply_in_place(&mut self, peers: &mut Peers<impl Lanes>, id: PeerId) -> bool {
        // A program that is away has its reads go by the general path, which grants the region.
        let may_serve = |(peer, _): &(&mut Peer, _)| peer.can_serve_at_once() && !self.is_away;
        let Some((peer, network)) = peers.split(id).filter(may_serve) else { return false };
        let mut read = None;
        network.read_in_place(
            id,
            #[inline(always)]
            |header, payload| {
                let is_first = read.is_none() && header.kind == kind::READ;
                let Some((span, _)) =
                    split(payload).filter(|(_, offer)| is_first && offer.is_empty())
                else {
                    return false;
                };
                let resolved = self.regions.resolve(&Header { kind: kind::READ, ..*header }, &span);
                read = resolved.map(|it| (it, span.key, header.id, header.context));
                read.is_some()
            },
        );
        let Some(((ask, offset, memory), key, request, context)) = read else { return false };
        peer.note_frames(1);
        let len = memory.len();
        if u32::try_from(len).is_ok_and(|len| {
            peers.start_whole(id, &Header::whole_reply(request, len), memory.as_source())
        }) {
            self.count(context, &ask);
        } else {
            self.reply_later(peers, (id, request), (Piece { key, offset, len }, context));
        }
        true
    }

    #[inline(never)]
    fn reply_later(
        &mut self,
        peers: &mut Peers<impl Lanes>,
        (id, request): (PeerId, u32),
        (piece, context): (Piece, u16),
    ) {
        let _ = peers[id].begin_serving();
        self.reply(peers, id, request, &CheckedRange::of(piece, context));
    }

    /// Carries out one atomic, and says whether it did.
    #[inline(never)]
    pub(super) fn update_in_place(&mut self, peers: &mut Peers<impl Lanes>, id: PeerId) -> bool {
        let Some((peer, network)) = peers.split(id).filter(|(it, _)| it.can_serve_at_once()) else {
            return false;
        };
        let mut done = None;
        network.read_in_place(
            id,
            #[inline(always)]
            |header, payload| {
                done.is_none() && header.kind == kind::ATOMIC && {
                    done = self.update(&Header { kind: kind::ATOMIC, ..*header }, payload);
                    done.is_some()
                }
            },
        );
        let Some((answer, old)) = done else { return false };
        peer.note_frames(1);
        if !peer.start_short((network, id), &answer, |room| room.put_words([old])) {
            answer_later(peers, id, answer, old);
        }
        true
    }

    /// Gives the answer, and the word that it may bring. `None` means that nothing was done.
    #[inline(always)]
    fn update(&self, header: &Header, payload: Source<'_>) -> Option<(Header, u64)> {
        let (span, operand) = split(payload)?;
        let (ask, _, memory) = self.regions.resolve(header, &span)?;
        let (operation, datatype) = ask.update?;
        (operand.len() == operation.arrays() * memory.len()).then_some(())?;
        if datatype.size() != memory.len() {
            selvedge_process::cold_path();
            (!ask.fetches() && accumulate(memory, (operation, datatype), operand)).then_some(())?;
            self.count(header.context, &ask);
            return Some((Header::done(header.id, Status::Done), 0));
        }
        let compare = operation.compares().then(|| operand.skip(memory.len()).to_word());
        let operand = operand.take(memory.len()).to_word();
        let old = memory.update_word(
            #[inline(always)]
            move |old| operation.combine(datatype, old, operand, compare.unwrap_or(operand)),
        )?;
        self.count(header.context, &ask);
        // The word goes where the peer can see it, even when the answer leaves it out.
        Some(match ask.fetches() {
            true => (Header::whole_reply(header.id, span.len as u32), old),
            false => (Header::done(header.id, Status::Done), 0),
        })
    }
}

/// Updates each element of `memory` with its operand, if they make whole words, and otherwise does nothing.
#[inline(never)]
fn accumulate(
    memory: Target<'_>,
    (operation, datatype): (Operation, Datatype),
    operands: Source<'_>,
) -> bool {
    const AT_ONCE: usize = 256;
    let is_plain =
        memory.is_words() && datatype.size() <= size_of::<u64>() && !operation.compares();
    if !(is_plain && memory.len() <= MAX_ATOMIC_BYTES) {
        return false;
    }
    // No load gets ahead of an atomic instruction, so each line would be waited for in turn.
    (0..operands.len()).step_by(64).for_each(|at| prefetch(operands.skip(at).as_ptr()));
    if operation == Operation::Sum && datatype.is_adapter_word() {
        memory.add_words(operands);
        return true;
    }
    let [mut old, mut copy] = [[0; AT_ONCE]; 2];
    for start in (0..memory.len()).step_by(AT_ONCE) {
        Target::from(&mut copy[..]).copy_from(operands.skip(start));
        memory.skip(start).update_words(&mut old, |at, values| {
            operation.apply(datatype, values, &copy[at..], &[]);
        });
    }
    true
}

#[inline(never)]
fn answer_later(peers: &mut Peers<impl Lanes>, id: PeerId, answer: Header, old: u64) {
    let _ = peers[id].begin_serving();
    let lead = peers.pool().join(&[&old.to_ne_bytes()[..answer.len as usize]]);
    peers.post(id, OutboundFrame::new(answer, lead, Body::default(), OnSent::Answered), &());
}
