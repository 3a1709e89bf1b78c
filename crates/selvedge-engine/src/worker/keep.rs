//! Writing to a link between hosts: keeping its frames, acknowledging the peer's, and completing a
//! message only once it no longer depends on this process.

use std::sync::Arc;
use std::time::{Duration, Instant};

use selvedge_memory::{Buffer, Source};
use selvedge_protocol::frame::{Header, flag, kind};
use selvedge_transport::{Fault, LaneId, Lanes, Mark};

use super::Worker;
use super::inbound::Cursor;
use super::journal::{Frame, Journal, LONG, Leaving, Lender, Phase, has_reached};
use super::outbound_frame::{OnSent, OutboundFrame};
use super::request::Stage;
use crate::staging;

/// How long after frames were kept the service thread looks in. That has an idle link let go of them, and
/// finds a reset while the program computes. The wait doubles for as long as nothing changes.
const TIMER: (Duration, Duration) = (Duration::from_millis(500), Duration::from_secs(8));

/// The links that keep frames, and when to look at them.
#[derive(Default)]
pub(super) struct Timer {
    pub links: Vec<LaneId>,
    due: Option<Instant>,
    period: Duration,
}

/// The header that goes on the wire, which may ask for an acknowledgement.
#[inline]
fn asking(journal: &Journal, header: &Header) -> Header {
    let asks = journal.is_time_to_ask(header.len as usize);
    Header { kind: header.kind | (u8::from(asks) * kind::ASKING), ..*header }
}

impl<T: Lanes> Worker<T> {
    /// [`selvedge_transport::Transport::start`] on any link, for a message that has not been queued. It
    /// may decline a long one.
    #[inline(always)]
    pub(super) fn start_message(
        &mut self,
        id: LaneId,
        header: &Header,
        source: Source<'_>,
    ) -> Option<usize> {
        let Some(journal) =
            self.links[id as usize].journal.as_mut().filter(|journal| journal.keeps)
        else {
            return self.transport.start(id, header, &[source]);
        };
        (source.len() < LONG && journal.admits(source.len(), &mut self.buffer_pool))
            .then_some(())?;
        let sent = asking(journal, header);
        let taken = self.transport.start(id, &sent, &[source])?;
        journal.room(source.len()).copy_from(source);
        journal.keep_short(header);
        self.note_kept(id, sent.kind);
        Some(taken)
    }

    /// [`OutboundFrame::offer_to`], for a frame that has not been begun.
    #[inline(never)]
    pub(super) fn offer_and_keep(&mut self, id: LaneId, frame: &mut OutboundFrame) -> bool {
        let (header, len) = (frame.header, frame.header.len as usize);
        let lender = if len < LONG { Lender::Nobody } else { self.lender_of(frame) };
        let Some(journal) = self.links[id as usize].journal.as_mut() else { return false };
        if !journal.keeps {
            return frame.offer_to(&mut self.transport, id);
        }
        if journal.phase != Phase::Open || !journal.admits(len, &mut self.buffer_pool) {
            return false;
        }
        let copied = if matches!(lender, Lender::Nobody) { len } else { frame.lead.len() };
        let Ok(mut lead) = self.buffer_pool.take(if len < LONG { 0 } else { copied }) else {
            return false;
        };
        frame.header = asking(journal, &header);
        let is_whole = frame.offer_to(&mut self.transport, id);
        let sent = std::mem::replace(&mut frame.header, header).kind;
        if frame.taken.is_none() {
            self.buffer_pool.give(lead);
            return false;
        }
        // After the write, so that the peer is reading meanwhile.
        let room = if len < LONG { journal.room(len) } else { (&mut lead[..]).into() };
        let room = room.skip(room.copy_from(frame.lead[..].into()));
        match frame.staged.bytes_so_far() {
            Some(staged) => _ = room.copy_from(staged.into()),
            None => _ = staging::read(&frame.body, 0, room),
        }
        if len < LONG {
            journal.keep_short(&header);
        } else {
            if let Lender::Request(token) = lender {
                let request = &mut self.requests[token as usize];
                (request.loans, request.last_loan) =
                    (request.loans + 1, journal.sent.wrapping_add(1));
            }
            let body = if copied < len { frame.frame_body() } else { Buffer::default() };
            journal.keep_long(Frame { header, lead, body, lender });
        }
        self.note_kept(id, sent);
        is_whole
    }

    /// Who can vouch for a long frame's body until it has been acknowledged, or copied at leisure.
    fn lender_of(&self, frame: &OutboundFrame) -> Lender {
        match (frame.on_sent, frame.on_sent.request()) {
            _ if frame.body.is_empty() => Lender::Nobody,
            (_, Some(token)) if self.requests[token as usize].outlives_its_frames() => {
                Lender::Request(token)
            }
            // Once a read has been counted, the program may change its bytes.
            (OnSent::Read { key: Some(key), .. }, _)
                if self.read_counter(frame.header.context).is_none() =>
            {
                self.regions
                    .get(&key)
                    .map_or(Lender::Nobody, |it| Lender::Region(key, Arc::downgrade(it)))
            }
            _ => Lender::Nobody,
        }
    }

    #[inline]
    fn note_kept(&mut self, id: LaneId, sent_kind: u8) {
        let Some(journal) = &mut self.links[id as usize].journal else { return };
        if sent_kind & kind::ASKING != 0 {
            journal.note_asked();
        }
        if !std::mem::replace(&mut journal.is_timed, true) {
            self.timer.links.push(id);
            self.start_timer();
        }
    }

    /// Has the service thread come within the timer's shortest period.
    #[cold]
    pub(super) fn start_timer(&mut self) {
        if self.timer.due.is_none() || self.timer.period > TIMER.0 {
            let due = self.transport.now() + TIMER.0;
            (self.timer.due, self.timer.period) = (Some(due), TIMER.0);
            self.transport.schedule_callback(TIMER.0);
        }
    }

    /// Does what is due by the clock, and returns how soon that is next.
    pub(super) fn run_timer(&mut self) -> Option<Duration> {
        let now = self.transport.now();
        if self.timer.due? <= now {
            let (mut links, mut has_changed) = (std::mem::take(&mut self.timer.links), false);
            links.retain(|&id| {
                let Some(journal) = &mut self.links[id as usize].journal else { return false };
                journal.trim(&mut self.buffer_pool);
                (journal.is_timed, journal.owes_ask) =
                    (!journal.is_empty(), journal.has_unasked_frames());
                let (is_timed, asks) = (journal.is_timed, journal.owes_ask);
                if asks {
                    has_changed = true;
                    self.note_leaving(id);
                }
                is_timed
            });
            self.timer.links.append(&mut links);
            has_changed |= self.review_retired(true);
            self.settle_links(true);
            self.transport.flush();
            self.timer.period =
                if has_changed { TIMER.0 } else { (2 * self.timer.period).min(TIMER.1) };
            let is_needed = !(self.timer.links.is_empty() && self.retired.is_empty());
            self.timer.due = is_needed.then_some(now + self.timer.period);
        }
        Some(self.timer.due? - now)
    }

    /// The peer wants to know how many of its frames we have.
    #[cold]
    pub(super) fn on_ask(&mut self, id: LaneId) -> Result<(), Fault> {
        // Not in this round: the program may be about to answer, and that should go first.
        self.links[id as usize]
            .journal
            .as_mut()
            .ok_or(Fault::ProtocolViolation)?
            .ack_in
            .get_or_insert(1);
        self.note_leaving(id);
        Ok(())
    }

    /// The peer has read `count` frames whole.
    pub(super) fn acknowledge(&mut self, id: LaneId, count: u32) -> Result<(), Fault> {
        let journal = self.links[id as usize].journal.as_mut().ok_or(Fault::ProtocolViolation)?;
        let repaid = |token| self.requests[token as usize].loans -= 1;
        journal
            .acknowledge(count, &mut self.buffer_pool, repaid)
            .then_some(())
            .ok_or(Fault::ProtocolViolation)
    }

    /// Sends `RESUME`, `ACK` and `ASK` as they are due, if the link is between frames. None is kept.
    #[cold]
    pub(super) fn send_acknowledgements(&mut self, id: LaneId) {
        let link = &mut self.links[id as usize];
        let is_between = link.frames.front().is_none_or(|first| first.taken.is_none());
        let Some(journal) = link.journal.as_mut().filter(|_| is_between) else { return };
        let mut start = |header: Header| self.transport.start(id, &header, &[]).is_some();
        if journal.phase == Phase::Greeting {
            let (tag, data) =
                (journal.cut.as_ref().map_or(0, Cursor::missing) as u64, journal.connection.into());
            if start(Header { kind: kind::RESUME, id: link.heard, tag, data, ..Header::default() })
            {
                journal.phase = Phase::Resuming;
            }
        } else if journal.phase == Phase::Open {
            let whole = link.heard.wrapping_sub(u32::from(!matches!(link.cursor, Cursor::Between)));
            if journal.ack_in == Some(0)
                && start(Header { kind: kind::ACK, id: whole, ..Header::default() })
            {
                journal.ack_in = None;
            }
            if journal.owes_ask && start(Header { kind: kind::ASK, ..Header::default() }) {
                journal.note_asked();
            }
        }
    }

    /// Completes a message that its link has taken and the peer will not answer, now or when it has left.
    #[inline]
    pub(super) fn complete_on_departure(&mut self, id: LaneId, token: u32) {
        match &self.links[id as usize].journal {
            Some(journal) if self.requests[token as usize].is_watched => {
                let (end, mark) = (journal.sent, self.transport.taken(id));
                self.await_mark(id, token, end, mark);
            }
            _ => self.complete(token, Ok(())),
        }
    }

    /// Has a message complete once `mark` has left, or the first `end` frames have been acknowledged.
    #[inline]
    pub(super) fn await_mark(&mut self, id: LaneId, token: u32, end: u32, mark: Mark) {
        self.requests[token as usize].stage = Stage::Leaving;
        if let Some(journal) = &mut self.links[id as usize].journal {
            journal.leaving.push_back(Leaving { token, end, mark: Some(mark) });
        }
        self.note_leaving(id);
    }

    #[inline]
    pub(super) fn note_leaving(&mut self, id: LaneId) {
        self.attention.has_work = true;
        if let Some(journal) = &mut self.links[id as usize].journal
            && !std::mem::replace(&mut journal.is_leaving, true)
        {
            self.leaving.push(id);
        }
    }

    /// Sends the acknowledgements that are due and completes the messages that have left, and says whether
    /// any had. Nothing is put off if it `is_urgent`.
    pub(super) fn settle_links(&mut self, is_urgent: bool) -> bool {
        if self.leaving.is_empty() {
            return false;
        }
        self.transport.flush();
        let (mut moved, mut index) = (false, 0);
        while let Some(&id) = self.leaving.get(index) {
            moved |= self.settle_link(id, is_urgent);
            match &mut self.links[id as usize].journal {
                Some(journal) if journal.phase != Phase::Broken && journal.is_unsettled() => {
                    index += 1
                }
                journal => {
                    journal.iter_mut().for_each(|journal| journal.is_leaving = false);
                    self.leaving.swap_remove(index);
                }
            }
        }
        moved
    }

    pub(super) fn settle_link(&mut self, id: LaneId, is_urgent: bool) -> bool {
        let link = &mut self.links[id as usize];
        let is_backed_up = !link.frames.is_empty();
        let Some(journal) = &mut link.journal else { return false };
        // A copy takes long, and is wasted if the acknowledgement comes first, as it does in a stream.
        let is_idle =
            std::mem::replace(&mut journal.seen, journal.sent) == journal.sent && !is_backed_up;
        let (mut copies, phase) =
            (if is_urgent { usize::MAX } else { is_idle.into() }, journal.phase);
        let ack_in = journal.ack_in.map(|rounds| if is_urgent { 0 } else { rounds });
        journal.ack_in = ack_in;
        if ack_in == Some(0) || journal.owes_ask || phase == Phase::Greeting {
            self.send_acknowledgements(id);
        }
        let (mut departed, mut moved) = (None, false);
        while let Some(journal) = &mut self.links[id as usize].journal {
            journal.ack_in = journal.ack_in.map(|_| 0);
            let Some(&Leaving { token, end, mut mark }) = journal.leaving.front() else { break };
            if !journal.is_acknowledged(end) {
                let mut has_left = |mark: &mut u32| {
                    phase == Phase::Open
                        && has_reached(
                            *departed.get_or_insert_with(|| self.transport.departed(id)),
                            *mark,
                        )
                };
                mark.take_if(&mut has_left);
                journal.leaving[0].mark = mark;
                if mark.is_some() {
                    // The peer may need waking before it takes the rest.
                    self.ensure_callbacks();
                    break;
                }
                if self.requests[token as usize].loans > 0 {
                    if copies == 0
                        || !matches!(
                            journal.copy_loan(&mut self.buffer_pool, |it| it == token),
                            Ok(Some(_))
                        )
                    {
                        break;
                    }
                    (copies, self.requests[token as usize].loans) = (copies - 1, 0);
                }
            }
            journal.leaving.pop_front();
            self.complete(token, Ok(()));
            moved = true;
        }
        self.attention.stall.take_if(|_| moved);
        moved
    }
}

impl Journal {
    fn is_unsettled(&self) -> bool {
        !self.leaving.is_empty()
            || self.ack_in.is_some()
            || self.owes_ask
            || self.phase == Phase::Greeting
    }
}

impl super::request::Request {
    /// Whether it is still there once its frames have been taken.
    fn outlives_its_frames(&self) -> bool {
        self.is_watched || self.header.kind != kind::MESSAGE || self.header.has(flag::ACKNOWLEDGE)
    }
}
