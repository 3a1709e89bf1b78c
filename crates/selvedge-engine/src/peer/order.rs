//! Which of our requests a peer can take, and when each may leave.
//!
//! They leave in the order in which they were accepted, and may have to wait for credit or for a fence.

use std::collections::VecDeque;

use selvedge_protocol::credit::SendMode;

use super::state::Phase;
use super::{OutboundFrame, Peer};
use crate::flags;

/// What one peer holds before more is refused: requests that wait for its lane, messages that wait for it,
/// and copies of payloads. With what its journal keeps, that is under 64 MiB.
const MOST_QUEUED: usize = 4096;
const MOST_SENDING: u32 = 100_000;
const MOST_COPIES: u32 = 2048;
/// One-sided requests that may be unanswered.
pub(crate) const MOST_UNANSWERED: u32 = 1024;
pub(crate) const LEVELS: u64 =
    flags::TRANSMIT_COMPLETE | flags::DELIVERY_COMPLETE | flags::MATCH_COMPLETE;

#[derive(Default)]
pub(super) struct Order {
    /// Requests that have yet to become frames.
    pub queued: VecDeque<u32>,
    /// A request's first frame is among those that are queued.
    pub is_launching: bool,
    /// One-sided requests that the peer has not answered, and those that later requests must wait for.
    pub unanswered: u32,
    pub barriers: u32,
    /// Messages that have been launched and are not complete, and requests that hold a copy of a payload.
    sending: u32,
    copies: u32,
    /// An inject was refused, and whether the lane has taken anything since.
    pub inject_waits: bool,
    pub has_moved: bool,
}

impl Order {
    /// How many requests have been launched and have not ended.
    #[inline(always)]
    pub fn len(&self) -> u32 {
        self.unanswered + self.sending
    }

    #[inline(always)]
    pub fn is_fenced(&self, asked: u64) -> bool {
        asked & flags::FENCE != 0 && self.len() > 0
    }
}

/// What a request counts as.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Sort {
    Message,
    OneSided,
}

/// What an operation asks of its peer.
#[derive(Clone, Copy)]
pub(crate) struct Demand {
    pub sort: Sort,
    /// The length of a message, or of what is read or written.
    pub len: usize,
    pub asked: u64,
    /// It holds a copy of its payload, and the program has its buffer back.
    pub is_copied: bool,
    /// Its success goes to a queue or a counter.
    pub is_watched: bool,
}

impl Demand {
    /// Whether the program takes it to be sent, and waits for nothing.
    #[inline(always)]
    pub fn is_inject(&self) -> bool {
        self.is_copied && !self.is_watched
    }
}

/// Requests that go straight out.
impl Peer {
    /// How many requests to it have been launched and have not ended.
    pub fn requests(&self) -> u32 {
        self.order.len()
    }

    /// Whether a message with these flags may go straight out, and is complete once it has. Between
    /// hosts that takes longer, so it goes only for a message that nobody `is_watching`.
    #[inline(always)]
    pub fn completes_at_once(&self, asked: u64, is_watching: impl FnOnce() -> bool) -> bool {
        let is_plain = match self.journal {
            None => asked & (LEVELS | flags::FENCE) & !flags::TRANSMIT_COMPLETE == 0,
            Some(_) => asked & flags::FENCE == 0 && !is_watching(),
        };
        is_plain && self.is_clear && self.send_credit.messages > 0
    }

    /// Whether such a message may go straight out, even if it completes only once it has left.
    #[inline(always)]
    pub fn leaves_at_once(&self, asked: u64, is_watching: impl FnOnce() -> bool) -> bool {
        let is_usual = asked & (LEVELS | flags::FENCE) == 0 && self.order.sending < MOST_SENDING;
        if is_usual {
            return self.is_clear && self.send_credit.messages > 0;
        }
        self.completes_at_once(asked, is_watching)
    }

    /// Whether a message of `len` bytes may bring them now.
    #[inline(always)]
    pub fn is_eager(&self, len: usize) -> bool {
        self.send_credit.mode(len, self.limits.eager_limit) == SendMode::Eager
    }

    /// Whether a longer one may, if the lane has room for it.
    pub fn is_eager_if_room(&self, len: usize) -> bool {
        len > self.limits.eager_limit
            && self.send_credit.mode(len, self.limits.eager_if_room) == SendMode::Eager
    }

    /// Accounts for a message that has gone straight out.
    #[inline(always)]
    pub fn note_message_sent(&mut self, len: usize) {
        self.note_message(len);
        self.send_credit.spend(len);
    }

    /// Such a message is not complete yet, and has become a request.
    #[inline(always)]
    pub fn note_lingering(&mut self) {
        self.order.sending += 1;
    }

    /// Whether a one-sided request with no fence may go straight out.
    #[inline(always)]
    pub fn takes_access_at_once(&self) -> bool {
        self.is_clear && self.order.unanswered < MOST_UNANSWERED
    }

    /// Accounts for one that has, whose frame is of this `kind`.
    #[inline(always)]
    pub fn note_access_sent(&mut self, kind: u8) {
        self.order.unanswered += 1;
        self.count(kind);
    }

    /// Counts a one-sided request, whose frame is or would be of this `kind`, for the statistics.
    #[inline(always)]
    pub fn count(&mut self, kind: u8) {
        *self.counts.of(kind) += 1;
    }

    /// Whether a write that asks for no answer may go straight out.
    #[inline(always)]
    pub fn takes_put_at_once(&self) -> bool {
        self.is_clear && self.send_credit.messages > 0
    }

    #[inline(always)]
    pub fn note_put_sent(&mut self) {
        self.send_credit.messages -= 1;
        self.counts.writes += 1;
    }

    /// The same for one with data. See [`Peer::admits_write`]. While it may be keeping an answer back, all ask for one.
    #[inline(always)]
    pub fn takes_unasked_write(&self) -> bool {
        self.takes_put_at_once() && self.order.unanswered == 0 && self.unasked_writes.sent < u8::MAX
    }

    /// Counts a write with data that has gone straight out.
    #[inline(always)]
    pub fn note_write_with_data(&mut self, is_unasked: bool) {
        self.unasked_writes.sent = if is_unasked { self.unasked_writes.sent + 1 } else { 0 };
    }

    /// Counts its refusal of one of those. False if there have not been so many.
    pub fn note_put_refused(&mut self) -> bool {
        self.refused_writes += 1;
        self.refused_writes <= self.counts.writes
    }

    #[inline(always)]
    fn note_message(&mut self, len: usize) {
        self.send_credit.messages -= 1;
        self.counts.sent += 1;
        self.counts.bytes += len as u64;
    }
}

/// Requests that may have to wait.
impl Peer {
    #[inline(always)]
    pub fn is_clear(&self) -> bool {
        self.is_clear
    }

    #[inline]
    pub fn has_room_for(&mut self, demand: &Demand) -> bool {
        self.renew_credit_if_stock();
        self.order.queued.len() < MOST_QUEUED
            && !(demand.is_copied && self.order.copies >= MOST_COPIES)
            && (demand.sort == Sort::OneSided
                || self.send_credit.messages > 0 && self.order.sending < MOST_SENDING)
            && !self.is_parting
    }

    /// Nothing tells a program to stay for an inject, so one is accepted only as the next to leave. The
    /// exception is one that would never get its turn, on a lane that keeps moving.
    pub fn can_inject(&mut self, demand: &Demand) -> bool {
        let has_credit = match demand.sort {
            Sort::Message => self.send_credit.is_open && self.send_credit.covers(demand.len),
            Sort::OneSided => self.order.unanswered < MOST_UNANSWERED,
        };
        let (has_backlog, order) = (self.has_backlog(), &mut self.order);
        let is_next = !has_backlog && order.barriers == 0 && !order.is_fenced(demand.asked);
        let is_overdue = std::mem::take(&mut order.has_moved) && order.inject_waits;
        order.inject_waits = !(self.phase == Phase::Open && has_credit && (is_next || is_overdue));
        !order.inject_waits
    }

    /// Accounts for a request that has been accepted, whose frame is of this `kind`.
    #[inline]
    pub fn accept(&mut self, demand: &Demand, kind: u8) {
        self.order.copies += u32::from(demand.is_copied);
        match demand.sort {
            Sort::Message => self.note_message(demand.len),
            Sort::OneSided => self.count(kind),
        }
    }

    /// Accounts for requests that hold a copy of their payload, and were made after they had left.
    pub fn note_copies(&mut self, count: u32) {
        self.order.copies += count;
    }

    /// The oldest request that waits, unless an earlier one's first frame does.
    pub fn next_queued(&self) -> Option<u32> {
        self.order.queued.front().copied().filter(|_| !self.order.is_launching)
    }

    /// Whether the request that is about to leave has others before or behind it.
    pub fn is_in_burst(&self) -> bool {
        self.order.len() > 0 || self.order.queued.len() > 1
    }

    /// That request has left with no frame.
    pub fn pass_queued(&mut self) {
        self.order.queued.pop_front();
    }

    /// Puts that request's first frame in its place.
    pub fn dequeue(&mut self, frame: OutboundFrame) {
        self.order.queued.pop_front();
        self.frames.push_back(frame);
    }

    pub fn retain_queued(&mut self, is_kept: impl Fn(u32) -> bool) {
        self.order.queued.retain(|&token| is_kept(token));
    }

    /// Accounts for a request's leaving now, unless it has to wait. Only a rendezvous write `passes_barriers`,
    /// since the peer keeps those in order among themselves. A message of over `eager_limit` bytes goes by rendezvous.
    #[inline]
    pub fn launch(
        &mut self,
        demand: &Demand,
        passes_barriers: bool,
        eager_limit: usize,
    ) -> SendMode {
        let (order, credit) = (&mut self.order, &mut self.send_credit);
        let mode = match demand.sort {
            _ if order.barriers > 0 && !passes_barriers => SendMode::Wait,
            _ if order.is_fenced(demand.asked) => SendMode::Wait,
            Sort::OneSided if order.unanswered < MOST_UNANSWERED => SendMode::Eager,
            Sort::Message if self.limits.is_stock => SendMode::Eager,
            Sort::Message if credit.is_open && !demand.is_inject() => {
                credit.mode(demand.len, eager_limit)
            }
            Sort::Message if credit.is_open && credit.covers(demand.len) => SendMode::Eager,
            _ => SendMode::Wait,
        };
        match (demand.sort, mode) {
            (_, SendMode::Wait) => return mode,
            (Sort::OneSided, _) => order.unanswered += 1,
            (Sort::Message, _) => {
                let is_charged = mode == SendMode::Eager && !self.limits.is_stock;
                credit.spend(if is_charged { demand.len } else { 0 });
                order.sending += 1;
            }
        }
        order.is_launching = true;
        mode
    }

    pub fn has_barriers(&self) -> bool {
        self.order.barriers > 0
    }

    /// Has later requests wait for the one that is being launched.
    pub fn raise_barrier(&mut self) {
        (self.order.barriers, self.is_clear) = (self.order.barriers + 1, false);
    }

    pub fn lower_barrier(&mut self) {
        self.order.barriers -= 1;
        self.review_clearance();
    }

    /// Accounts for the end of a request that had been launched.
    #[inline(always)]
    pub fn note_ended(&mut self, sort: Sort, is_copied: bool) {
        self.order.copies -= u32::from(is_copied);
        match sort {
            Sort::Message => self.order.sending -= 1,
            Sort::OneSided => self.order.unanswered -= 1,
        }
    }

    /// Accounts for the end of one that had not.
    pub fn note_dropped(&mut self, sort: Sort, is_copied: bool) {
        self.order.copies -= u32::from(is_copied);
        self.send_credit.messages += u32::from(sort == Sort::Message);
    }
}
