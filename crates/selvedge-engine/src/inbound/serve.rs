//! Peers' reads and writes. Every key, range and right is checked before a byte moves.

use std::task::Poll;

use selvedge_protocol::frame::{Header, Span, Status, flag, kind};
use selvedge_transport::{Fault, Lanes};

use super::Inbound;
use super::regions::{Ask, Piece};
use super::transfer::{Destination, Transfer};
use crate::bytes::Bytes;
use crate::error::check;
use crate::peer::{Body, OnSent, OutboundFrame, Owed, PeerId, Peers};
use crate::{ANY, Completion, CompletionQueue, flags};

/// All that a request has been allowed to touch.
#[derive(Default)]
pub(super) struct CheckedRange {
    first: Piece,
    rest: Vec<Piece>,
    pub len: usize,
    /// The flags of the completion that it may make.
    kind: u64,
    data: u64,
    context: u16,
    pub owed: Owed,
    /// It may change a region that has a counter.
    is_counted: bool,
}

impl CheckedRange {
    /// One for a read of `first`, which has been checked.
    pub fn of(first: Piece, context: u16) -> Self {
        Self { first, len: first.len, context, ..Self::default() }
    }

    #[inline]
    pub fn pieces(&self) -> impl Iterator<Item = Piece> {
        std::iter::once(self.first).chain(self.rest.iter().copied()).filter(|piece| piece.len > 0)
    }

    /// From byte `offset` to the end of the piece that holds it.
    pub fn piece_at(&self, mut offset: usize) -> Option<Piece> {
        self.pieces().find_map(|piece| {
            let skipped = offset.min(piece.len);
            offset -= skipped;
            let len = piece.len - skipped;
            (len > 0).then_some(Piece { offset: piece.offset + skipped, len, ..piece })
        })
    }

    pub fn only_piece(&self) -> Option<Piece> {
        self.pieces().next().filter(|_| self.rest.is_empty())
    }
}

/// What a peer is owed for a one-sided `request`.
pub(super) fn owed_to(request: &Header) -> Owed {
    if request.is_silent_write() { Owed::Refusal } else { Owed::Answer }
}

impl Inbound {
    /// Starts on a `PUT`, as the `WRITE` that it stands for.
    pub(super) fn serve_put(
        &mut self,
        peers: &mut Peers<impl Lanes>,
        id: PeerId,
        put: &Header,
    ) -> Result<(), Fault> {
        let len = put.len.checked_add(Span::LEN as u32).ok_or(Fault::ProtocolViolation)?;
        let (write, span) = put.as_write();
        self.serve(peers, id, (&Header { len, ..write }, owed_to(put)), &span.encode())
    }

    /// Starts on a one-sided request, of whose payload `prefix` has been read.
    pub(super) fn serve(
        &mut self,
        peers: &mut Peers<impl Lanes>,
        id: PeerId,
        (header, owed): (&Header, Owed),
        prefix: &[u8],
    ) -> Result<(), Fault> {
        if owed == Owed::Answer {
            peers[id].begin_serving()?;
        }
        let attached = header.len as usize - prefix.len();
        let checked = self.regions.decode(header).and_then(|ask| {
            let (spans, rest) = prefix.split_at(usize::from(ask.spans) * Span::LEN);
            Ok((ask, CheckedRange { owed, ..self.check_range(header, &ask, spans)? }, rest))
        });
        if let (Ok((_, range, _)), true) = (&checked, self.is_away && header.kind == kind::READ) {
            self.grant_reads(peers, id, range);
        }
        let (mut got, len) = (0, checked.as_ref().map_or(0, |(_, range, _)| range.len));
        let destination = match checked {
            Err(status) => Destination::Discard { status, owed },
            Ok((ask @ Ask { update: Some(update), .. }, range, arrays)) => {
                return self.serve_atomic(peers, (id, header.id), (&ask, update), range, arrays);
            }
            Ok((ask, range, [])) if ask.fetches() => {
                self.reply(peers, id, header.id, &range);
                return Ok(());
            }
            Ok((ask, range, offer)) if ask.fetches() || header.has(flag::RENDEZVOUS) => {
                let place = if ask.fetches() { Destination::Read } else { Destination::Write };
                let transfer = Transfer::new(peers, id, header, (len, Some(offer)), place(range));
                let token = self.transfers.insert(transfer);
                match ask.writes() && header.has(flag::ORDERED) {
                    true => self.queue_write(peers, id, token),
                    false => self.fetch(peers, token),
                }
                return Ok(());
            }
            Ok((_, range, _)) => {
                check(len == attached)?;
                let memory = self.regions.memory(range.first);
                let has_place = memory.is_some();
                got = memory
                    .map_or(0, |memory| self.scratch.read_into((peers.network(), id), &memory));
                match if got == len { self.scratch.land(id) } else { Poll::Pending } {
                    Poll::Ready(true) => {
                        self.finish_access(peers, (id, header.id), &range, None);
                        return Ok(());
                    }
                    Poll::Pending if has_place => Destination::Write(range),
                    _ => Destination::Discard { status: Status::Failed, owed },
                }
            }
        };
        let transfer = Transfer::new(peers, id, header, (attached, None), destination);
        let token = self.transfers.insert(Transfer { got, ..transfer });
        self.fill_transfer(peers, token, attached - got);
        Ok(())
    }

    #[inline]
    fn check_range(
        &mut self,
        header: &Header,
        ask: &Ask,
        spans: &[u8],
    ) -> Result<CheckedRange, Status> {
        let has_data = if header.has(flag::DATA) { flags::REMOTE_CQ_DATA } else { 0 };
        let (kind, data, context) = (ask.kind() | has_data, header.data, header.context);
        let mut range = CheckedRange { kind, data, context, ..CheckedRange::default() };
        if self.queue_for(&range).is_some_and(|queue| !queue.has_memory()) {
            return Err(Status::Failed);
        }
        for span in spans.chunks_exact(Span::LEN).filter_map(Span::decode) {
            self.regions.look_up(span.key);
            let (lease, offset) = match self.regions.authorize(ask, &span) {
                Some(allowed) => allowed,
                // An empty span touches nothing, and programs send them with any key to carry queue data.
                None if span.len == 0 => continue,
                None => return Err(Status::Denied),
            };
            range.is_counted |= ask.writes() && lease.counter().is_some();
            let piece = Piece { key: span.key, offset, len: span.len as usize };
            if range.len == 0 {
                range.first = piece;
            } else {
                range.rest.push(piece);
            }
            range.len = range.len.checked_add(piece.len).ok_or(Status::Denied)?;
        }
        Ok(range)
    }

    /// Answers the `read` with frames, which take their bytes from the region as the lane has room.
    #[inline]
    pub(super) fn reply(
        &mut self,
        peers: &mut Peers<impl Lanes>,
        id: PeerId,
        read: u32,
        range: &CheckedRange,
    ) {
        self.reply_with_bytes(peers, (id, read), range, true);
    }

    /// The frames of [`Inbound::reply`]. Unless they `complete` the read, [`Inbound::end_reply`] must follow.
    #[inline]
    pub(super) fn reply_with_bytes(
        &self,
        peers: &mut Peers<impl Lanes>,
        (id, read): (PeerId, u32),
        range: &CheckedRange,
        complete: bool,
    ) {
        let mut header = Header { kind: kind::REPLY, id: read, ..Header::default() };
        let counter = self.contexts.bindings(range.context).and_then(|it| it.reads.as_ref());
        for Piece { key, offset, len } in
            range.pieces().chain((range.len == 0).then(Piece::default))
        {
            let lease = self.regions.lease(key).filter(|_| len > 0);
            let body =
                lease.map_or_else(Body::default, |lease| Body::of_region(lease, offset, len));
            let last = complete && header.tag as usize + len == range.len;
            peers.post(id, OutboundFrame::reply(header, body, last, counter.cloned()), &());
            header.tag += len as u64;
        }
    }

    /// Completes a read whose bytes have been sent, with an empty frame. Like any last one, that gives way to a
    /// refusal if the region closes before they have left.
    #[cold]
    pub(super) fn end_reply(
        &self,
        peers: &mut Peers<impl Lanes>,
        (id, read): (PeerId, u32),
        range: &CheckedRange,
    ) {
        let tag = range.len as u64;
        let header = Header { kind: kind::REPLY, id: read, tag, ..Header::default() };
        let counter = self.contexts.bindings(range.context).and_then(|it| it.reads.clone());
        peers.post(id, OutboundFrame::reply(header, Body::default(), true, counter), &());
    }

    /// The queue that gets an entry for an access, if one does.
    #[inline]
    fn queue_for(&self, range: &CheckedRange) -> Option<&CompletionQueue> {
        (range.kind & flags::REMOTE_CQ_DATA != 0).then(|| self.contexts.queue(range.context))?
    }

    /// Reports a peer's `request` that has been carried out, and answers it with what it has `fetched`.
    /// While its queue is crowded the answer waits, which holds the initiator back and nobody else.
    #[inline]
    pub(super) fn finish_access(
        &mut self,
        peers: &mut Peers<impl Lanes>,
        (id, request): (PeerId, u32),
        range: &CheckedRange,
        fetched: Option<Bytes>,
    ) {
        let (has_memory, is_crowded) =
            self.queue_for(range).map_or((true, false), |it| (it.has_memory(), it.is_crowded()));
        if !has_memory {
            return peers.answer(id, request, Status::Failed, range.owed);
        }
        self.report_access(peers, id, range);
        let header = match fetched {
            None if !is_crowded || range.owed == Owed::Refusal => {
                return peers.answer(id, request, Status::Done, range.owed);
            }
            None => Header::done(request, Status::Done),
            Some(_) => Header::whole_reply(request, 0),
        };
        let answer = OutboundFrame::new(
            header,
            fetched.unwrap_or_default(),
            Body::default(),
            OnSent::Answered,
        );
        if is_crowded {
            self.held_back.push_back((id, range.context, answer));
            peers.ensure_callbacks();
        } else {
            peers.post(id, answer, &());
        }
    }

    /// Sends the answers whose queue has been read since, or all of them at the end.
    pub(super) fn release_answers(&mut self, peers: &mut Peers<impl Lanes>) {
        while let Some(&(_, context, _)) = self.held_back.front()
            && (self.is_closing || !self.contexts.queue(context).is_some_and(|it| it.is_crowded()))
            && let Some((id, _, answer)) = self.held_back.pop_front()
        {
            peers.post(id, answer, &());
        }
    }

    /// Tells the program of a peer's access, if it has asked to know.
    #[inline]
    fn report_access(&self, peers: &Peers<impl Lanes>, id: PeerId, range: &CheckedRange) {
        if let Some(context) = self.contexts.get(range.context) {
            let has_data = range.kind & flags::REMOTE_CQ_DATA != 0;
            let source = has_data.then(|| context.member.source_of(peers[id].source()));
            let (len, data, source) = (range.len, range.data, source.flatten().unwrap_or(ANY));
            let completion = Completion { len, data, source, ..Completion::new(0, range.kind) };
            context.member.bindings.succeed(completion, u64::from(has_data) * flags::COMPLETION);
        }
        if range.is_counted {
            let keys = || std::iter::once(&range.first).chain(&range.rest).map(|piece| piece.key);
            for (index, key) in keys().enumerate() {
                let is_first = keys().position(|other| other == key) == Some(index);
                let counter = self.regions.lease(key).and_then(|lease| lease.counter());
                counter.filter(|_| is_first).inspect(|counter| counter.count());
            }
        }
    }
}
