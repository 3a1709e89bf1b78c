//! Writing to a peer on another host: keeping the frames, acknowledging its own, and telling when a
//! message no longer depends on this process.

use std::task::Poll;

use selvedge_memory::{Source, Target};
use selvedge_protocol::credit::FREE_BYTES;
use selvedge_protocol::frame::{Header, flag, kind};
use selvedge_transport::{Fault, Lanes, Mark};

use super::journal::{FEW, Journal, LONG, Leaving, has_reached, weight};
use super::state::Phase;
use super::{Body, Buffers, OutboundFrame, Peer, PeerId, Peers};
use crate::error::check;
use crate::{Result, staging};

/// Where a message ends: as a count of frames, and as the transport's mark.
pub(crate) type End = (u32, Mark);

/// Copying this many bytes takes about as long as another round of progress.
const COPIED_IN_A_ROUND: usize = 128 << 10;

/// One look at which of a peer's messages have left.
pub(crate) struct Settling {
    departed: Option<Mark>,
    /// While this many bytes are left, long messages are copied, so that they need not wait for the
    /// acknowledgement.
    copies: usize,
}

/// Has a message that needs no answer say how many frames we have `read`. In two-way traffic the peer then
/// keeps few copies, which stay in its cache.
fn acking(header: Header, read: u32) -> Header {
    Header { kind: header.kind | kind::ACKING, id: read, ..header }
}

fn is_unanswered(header: &Header) -> bool {
    header.kind == kind::MESSAGE && !header.has(flag::ACKNOWLEDGE)
}

impl Peer {
    /// [`Peer::start_short`], for a message to another host whose leaving is awaited.
    #[inline(always)]
    pub fn start_awaited(
        &mut self,
        (network, id): (&mut impl Lanes, PeerId),
        header: &Header,
        fill: impl FnOnce(Target<'_>),
    ) -> Option<End> {
        self.journal.as_mut()?.start_short::<true>((network, id), header, fill)
    }

    fn expects_copy(&self, len: usize) -> bool {
        self.journal.as_ref().is_some_and(|journal| journal.expects_copy(len))
    }

    /// Whether any frame may be sent again from a request's buffer.
    #[inline(always)]
    pub fn has_loans(&self) -> bool {
        self.journal.as_ref().is_some_and(|journal| journal.has_loans())
    }
}

impl<T: Lanes> Peers<T> {
    /// [`selvedge_transport::Transport::start`], for a peer that is clear and a payload that is ours only
    /// for the call. It may decline a long one. If it `is_awaited`, [`Peers::await_departure`] is to follow.
    #[inline(always)]
    pub fn start(
        &mut self,
        id: PeerId,
        (header, payload): (&Header, Source<'_>),
        is_awaited: bool,
    ) -> Option<usize> {
        if payload.len() >= LONG && is_awaited && self[id].expects_copy(payload.len()) {
            return self.start_and_copy(id, *header, payload);
        }
        self.start_with(id, header, payload, |network, header| {
            if is_awaited {
                network.note_awaited(id);
            }
            network.start(id, header, &[payload])
        })
    }

    /// Spares a long message the loan of its buffer, which would only be copied later.
    #[inline(never)]
    fn start_and_copy(&mut self, id: PeerId, header: Header, payload: Source<'_>) -> Option<usize> {
        let read = self[id].frames_read();
        let journal = self.table[id as usize].journal.as_mut()?;
        journal.admits(payload.len(), &mut self.pool).then_some(())?;
        let mut copy = self.pool.take(payload.len()).ok()?;
        let sent = acking(journal.asking(&header, payload.len()), read);
        self.network.note_awaited(id);
        let Some(taken) = self.network.start(id, &sent, &[payload]) else {
            self.pool.give(copy);
            return None;
        };
        Target::from(&mut copy[..]).copy_from(payload);
        journal.keep_long(header, copy, Body::default());
        self.note_kept(id, sent.kind, true);
        Some(taken)
    }

    /// [`Peers::start`], for all of the payload or nothing.
    #[inline(always)]
    pub fn start_whole(&mut self, id: PeerId, header: &Header, payload: Source<'_>) -> bool {
        let Some((peer, network)) = self.split(id) else { return false };
        if payload.len() <= FREE_BYTES {
            return peer.start_short(
                (network, id),
                header,
                #[inline(always)]
                |room| _ = room.copy_from(payload),
            );
        }
        if !peer.is_remote() {
            return network.start_whole(id, header, payload);
        }
        self.start_whole_remote(id, *header, payload)
    }

    #[inline(never)]
    fn start_whole_remote(&mut self, id: PeerId, header: Header, payload: Source<'_>) -> bool {
        let is_overdue = |it: &Journal| it.is_overdue(it.asking(&header, payload.len()).kind);
        let start = |network: &mut T, header: &Header| {
            network.start_whole(id, header, payload).then_some(())
        };
        !self[id].journal.as_deref().is_some_and(is_overdue)
            && self.start_with(id, &header, payload, start).is_some()
    }

    #[inline(always)]
    fn start_with<R>(
        &mut self,
        id: PeerId,
        header: &Header,
        payload: Source<'_>,
        start: impl FnOnce(&mut T, &Header) -> Option<R>,
    ) -> Option<R> {
        let peer = &mut self.table[id as usize];
        let read = peer.frames_read();
        let Some(journal) = peer.journal.as_mut().filter(|it| it.keeps) else {
            return start(&mut self.network, header);
        };
        (payload.len() < LONG && journal.admits(payload.len(), &mut self.pool)).then_some(())?;
        let mut sent = journal.asking(header, header.len as usize);
        if is_unanswered(header) && journal.acks_in_passing(payload.len(), read) {
            sent = acking(sent, read);
        }
        let started = start(&mut self.network, &sent)?;
        journal.room(payload.len()).copy_from(payload);
        journal.keep_short(header);
        self.note_kept(id, sent.kind, false);
        Some(started)
    }

    /// [`OutboundFrame::offer_to`], for a frame that has not been begun and is to be kept.
    #[inline(never)]
    pub(super) fn offer_and_keep(
        &mut self,
        id: PeerId,
        frame: &mut OutboundFrame,
        requests: &impl Buffers,
    ) -> Result<bool> {
        let (header, len) = (frame.header, frame.header.len as usize);
        let read = self[id].frames_read();
        let Some(journal) = &mut self.table[id as usize].journal else { return Ok(false) };
        // A message may need a copy in order to complete, and one that is staged has that at hand.
        let is_at_hand = frame.body.is_on_device && header.kind == kind::MESSAGE;
        let is_lent = len >= LONG && frame.body.is_lasting && frame.body.len > 0 && !is_at_hand;
        let copied = if is_lent { frame.lead.len() } else { len };
        if !journal.admits(len, &mut self.pool) {
            return Ok(false);
        }
        let Ok(mut lead) = self.pool.take(if len < LONG { 0 } else { copied }) else {
            return Ok(false);
        };
        // The answer to such a write acknowledges it.
        if !(is_lent && header.kind == kind::PUT && header.has(flag::ACKNOWLEDGE)) {
            frame.header =
                journal.asking(&header, if is_lent { weight(&header, &frame.body) } else { len });
        }
        if len >= LONG && is_unanswered(&header) {
            frame.header.kind |= u8::from(is_lent && journal.asks_alone(len)) * kind::ASKING;
            frame.header = acking(frame.header, read);
        }
        let is_awaited = is_lent && header.kind == kind::MESSAGE;
        if is_awaited {
            self.network.note_awaited(id);
        }
        let is_whole = frame.offer_to(&mut self.network, id, requests);
        let sent = std::mem::replace(&mut frame.header, header).kind;
        if frame.taken.is_none() {
            self.pool.give(lead);
            return is_whole;
        }
        // After the write, so that the peer is reading meanwhile.
        let room = if len < LONG { journal.room(len) } else { (&mut lead[..]).into() };
        let room = room.skip(room.copy_from(frame.lead[..].into()));
        match frame.staged.bytes_so_far() {
            Some(staged) => room.copy_from(staged),
            None => frame.body.lend(requests, room.len(), |body| staging::read(body, 0, room))?,
        };
        if len < LONG {
            journal.keep_short(&header);
        } else {
            let body =
                if is_lent { frame.body.slice(0, frame.body_len()) } else { Body::default() };
            journal.keep_long(header, lead, body);
        }
        self.note_kept(id, sent, is_awaited);
        is_whole
    }

    #[inline]
    fn note_kept(&mut self, id: PeerId, sent_kind: u8, is_awaited: bool) {
        let Some(journal) = &mut self.table[id as usize].journal else { return };
        if sent_kind & kind::ASKING != 0 {
            // A program that awaits a completion will poll.
            self.is_poll_due |= !is_awaited && journal.is_overdue(sent_kind);
            journal.note_asked();
        }
        journal.ack_in.take_if(|_| sent_kind & kind::ACKING != 0);
        if !std::mem::replace(&mut journal.is_timed, true) {
            self.time_journal(id);
        }
    }

    /// Whether a journal has been found [overdue](Journal::is_overdue) since this was last asked.
    #[inline(always)]
    pub fn take_poll_due(&mut self) -> bool {
        std::mem::take(&mut self.is_poll_due)
    }

    /// The journal that a peer's frame refers to.
    pub(super) fn journal(&mut self, id: PeerId) -> Result<&mut Journal, Fault> {
        self[id].journal.as_deref_mut().ok_or(Fault::ProtocolViolation)
    }

    /// The peer wants to know how many of its frames we have.
    pub(super) fn on_ask(&mut self, id: PeerId) -> Result<(), Fault> {
        // Not in this round: the program may be about to answer, and that should go first.
        self.journal(id)?.ack_in.get_or_insert(1);
        self.note_unsettled(id);
        Ok(())
    }

    /// The same by the frame that is about to be counted, which the answer should include.
    pub(super) fn on_asking(&mut self, id: PeerId) -> Result<(), Fault> {
        let end = self[id].heard.wrapping_add(1);
        self.journal(id)?.asking_frame.replace(end).map_or(Ok(()), |_| self.on_ask(id))
    }

    /// Takes that up once the frame has been read.
    #[inline(never)]
    pub(super) fn review_asking(&mut self, id: PeerId) {
        let read = self[id].frames_read();
        let Ok(journal) = self.journal(id) else { return };
        if journal.asking_frame.take_if(|end| has_reached(read, *end)).is_some() {
            let _ = self.on_ask(id);
        }
    }

    /// The peer has read `count` frames whole.
    pub(super) fn acknowledge(&mut self, id: PeerId, count: u32) -> Result<(), Fault> {
        let journal = self.table[id as usize].journal.as_mut();
        check(journal.is_some_and(|journal| journal.acknowledge(count, &mut self.pool)))
    }

    /// The same, by a message of its own.
    pub(super) fn acknowledge_in_passing(&mut self, id: PeerId, count: u32) -> Result<(), Fault> {
        self.journal(id)?.bet.note_two_way();
        self.acknowledge(id, count)
    }

    /// The peer has answered the request `token`, which shows that it has all its frames.
    #[inline]
    pub fn note_answered(&mut self, id: PeerId, token: u32) -> Result<(), Fault> {
        let last_loan = |peers: &Self| peers[id].journal.as_ref()?.last_loan(token);
        let Some(end) = last_loan(self) else { return Ok(()) };
        self.acknowledge(id, end)?;
        check(last_loan(self).is_none())
    }

    /// Sends `RESUME`, `ACK` and `ASK` as they are due, if the lane is between frames. None is kept.
    #[cold]
    pub(super) fn send_acknowledgements(&mut self, id: PeerId) {
        let peer = &mut self.table[id as usize];
        let whole = peer.frames_read();
        let is_between = peer.frames.front().is_none_or(|first| first.taken.is_none());
        let resume_data = peer.resume_data();
        let Some(journal) = peer.journal.as_mut().filter(|_| is_between) else { return };
        let mut start = |kind, number, tag, data| {
            let header = Header { kind, id: number, tag, data, ..Header::default() };
            self.network.start(id, &header, &[]).is_some()
        };
        let missing = peer.missing.unwrap_or(0);
        if peer.phase == Phase::Greeting {
            if start(kind::RESUME, peer.heard, missing.into(), resume_data) {
                peer.phase = Phase::Resuming;
            }
        } else if peer.phase == Phase::Open {
            journal.ack_in.take_if(|rounds| *rounds == 0 && start(kind::ACK, whole, 0, 0));
            if journal.owes_ask && start(kind::ASK, 0, 0, 0) {
                journal.note_asked();
            }
        }
    }

    /// Has [`Peers::next_departed`] give a message once it has left, or has been acknowledged. With no
    /// `end`, it is the last frame that the lane took.
    #[inline]
    pub fn await_departure(&mut self, id: PeerId, token: u32, end: Option<End>) {
        let Some(journal) = &mut self.table[id as usize].journal else { return };
        let (end, mark) = end.unwrap_or_else(|| (journal.sent, self.network.taken(id)));
        journal.leaving.push_back(Leaving { token, end, mark: Some(mark) });
        self.note_unsettled(id);
    }

    #[inline]
    pub(super) fn note_unsettled(&mut self, id: PeerId) {
        self.has_work = true;
        if let Some(journal) = &mut self[id].journal
            && !std::mem::replace(&mut journal.is_unsettled, true)
        {
            self.unsettled.push(id);
        }
    }

    /// The peers that are waiting for [`Peers::begin_settling`].
    pub fn unsettled(&self) -> &[PeerId] {
        &self.unsettled
    }

    /// Whether all that waits is a few messages that may have left, and for which no input could save a copy.
    pub fn are_few_leaving(&self) -> bool {
        let has_few = |&id: &PeerId| {
            let journal = self[id].journal.as_ref();
            journal.is_some_and(|it| (1..=FEW).contains(&it.leaving.len()) && !it.awaits_ack())
        };
        self.arrears_of_output() == 0
            && self.unsettled.len() <= FEW
            && self.unsettled.iter().all(has_few)
    }

    /// Call once each has had it.
    pub fn trim_unsettled(&mut self) {
        self.unsettled.retain(|&id| {
            let Peer { journal: Some(journal), phase, .. } = &mut self.table[id as usize] else {
                return false;
            };
            let has_work = !journal.leaving.is_empty() || journal.ack_in.is_some();
            journal.is_unsettled = *phase == Phase::Greeting
                || *phase != Phase::Broken && (has_work || journal.owes_ask);
            journal.is_unsettled
        });
    }

    /// Sends the acknowledgements that are due. Nothing is put off if it `is_urgent`.
    pub fn begin_settling(&mut self, id: PeerId, is_urgent: bool) -> Settling {
        let peer = &mut self[id];
        let Some(journal) = &mut peer.journal else {
            return Settling { departed: None, copies: 0 };
        };
        // A copy takes long, and is wasted if the acknowledgement comes first, as it does in a stream.
        let is_last = std::mem::replace(&mut journal.seen, journal.sent) == journal.sent;
        let is_idle = (is_last || journal.leaving.len() <= FEW)
            && peer.frames.is_empty()
            && !journal.bet.is_open();
        journal.ack_in = journal.ack_in.map(|rounds| if is_urgent { 0 } else { rounds });
        if journal.is_ack_due() || peer.phase == Phase::Greeting {
            self.send_acknowledgements(id);
        }
        self[id].journal.iter_mut().for_each(|it| it.ack_in = it.ack_in.map(|_| 0));
        let copies = if is_urgent { usize::MAX } else { usize::from(is_idle) * COPIED_IN_A_ROUND };
        Settling { departed: None, copies }
    }

    /// The oldest message that waits to leave, if it has, and its buffer is free.
    pub fn next_departed(
        &mut self,
        id: PeerId,
        Settling { departed, copies }: &mut Settling,
        requests: &impl Buffers,
    ) -> Option<u32> {
        let peer = &mut self.table[id as usize];
        let journal = peer.journal.as_mut()?;
        let Leaving { token, end, .. } = *journal.leaving.front()?;
        if !journal.is_acknowledged(end) {
            let mark = &mut journal.leaving[0].mark;
            mark.take_if(|mark| {
                peer.phase == Phase::Open
                    && has_reached(
                        *departed.get_or_insert_with(|| self.network.departed(id)),
                        *mark,
                    )
            });
            if mark.is_some() {
                // The peer may need waking before it takes the rest.
                self.ensure_callbacks();
                return None;
            }
            if journal.last_loan(token).is_some() {
                (*copies > 0).then_some(())?;
                let copied = journal.copy_loan(requests, &mut self.pool, |it| it == token);
                let Ok(Poll::Ready(Some(copied))) = copied else {
                    let landings: Vec<_> = journal.landings().collect();
                    self.await_landings(id, landings);
                    return None;
                };
                *copies = copies.saturating_sub(copied);
            }
        }
        journal.leaving.pop_front();
        self.stall.end_if(true);
        Some(token)
    }
}
