//! Getting frames onto a link, in order, when it has room.
//!
//! Requests leave in the order in which they were accepted, and may have to wait for credit or for a
//! fence. Answers to the peer never wait for a request, so two endpoints cannot block each other.

use std::collections::VecDeque;

use selvedge_memory::Buffer;
use selvedge_protocol::credit::SendMode;
use selvedge_protocol::frame::{Header, Status, flag, kind};
use selvedge_transport::{Direction, Event, Fault, LaneId, Lanes};

use super::Worker;
use super::link::Link;
use super::outbound_frame::{OnSent, OutboundFrame};
use super::request::{Request, Stage};
use crate::bytes::Bytes;
use crate::{flags, staging};

/// A longer write goes by rendezvous, since it would hold up the link for too long as one frame.
const LONGEST_WRITE: usize = 64 << 20;
/// One-sided requests that a peer may have unanswered.
pub(super) const MOST_UNANSWERED: u32 = 1024;

/// Memory for the queues of links that are behind. The others hold none.
pub(super) struct SpareQueues(Vec<(VecDeque<OutboundFrame>, VecDeque<u32>)>);

impl SpareQueues {
    const MOST: usize = 64;

    pub fn new() -> Self {
        let mut spares = Vec::with_capacity(Self::MOST);
        spares.push((VecDeque::with_capacity(8), VecDeque::with_capacity(64)));
        Self(spares)
    }

    fn lend(&mut self, link: &mut Link) {
        if link.frames.is_empty() && link.queued.is_empty() {
            (link.frames, link.queued) = self.0.pop().unwrap_or_default();
        }
    }

    fn take_back(&mut self, link: &mut Link) {
        let (mut frames, queued) =
            (std::mem::take(&mut link.frames), std::mem::take(&mut link.queued));
        if self.0.len() < Self::MOST {
            frames.shrink_to(1024);
            self.0.push((frames, queued));
        }
    }
}

impl<T: Lanes> Worker<T> {
    /// Sends a frame that has no payload.
    #[inline]
    pub(super) fn signal(&mut self, link: LaneId, header: Header, on_sent: OnSent) {
        let state = &mut self.links[link as usize];
        if state.frames.is_empty() && state.start_short(&mut self.transport, link, &header, |_| ())
        {
            return self.sent(link, on_sent, 0);
        }
        self.post(link, OutboundFrame::new(header, Bytes::default(), Buffer::default(), on_sent));
    }

    /// Ends the peer's request `id`.
    #[inline]
    pub(super) fn answer(&mut self, link: LaneId, id: u32, status: Status, on_sent: OnSent) {
        let done = Header { kind: kind::DONE, id, tag: status as u64, ..Header::default() };
        self.signal(link, done, on_sent);
    }

    #[inline]
    pub(super) fn post(&mut self, id: LaneId, mut frame: OutboundFrame) {
        if self.links[id as usize].frames.is_empty() {
            while self.offer(id, &mut frame) {
                if !frame.next_chunk() {
                    self.buffer_pool.give(frame.lead);
                    return self.sent(id, frame.on_sent, frame.header.context);
                }
            }
        }
        self.note_backlog(id);
        self.links[id as usize].frames.push_back(frame);
    }

    /// Gives a link what it will take of the current frame of a run, and says whether that was the rest.
    #[inline]
    fn offer(&mut self, id: LaneId, frame: &mut OutboundFrame) -> bool {
        if frame.taken.is_none() && self.links[id as usize].journal.is_some() {
            return self.offer_and_keep(id, frame);
        }
        frame.offer_to(&mut self.transport, id)
    }

    #[inline]
    pub(super) fn submit(&mut self, request: Request) {
        let id = request.link;
        let token = self.requests.insert(request);
        if self.links[id as usize].clear
            && let Some(frame) = self.launch(token)
        {
            return self.post(id, frame);
        }
        self.note_backlog(id);
        let link = &mut self.links[id as usize];
        link.queued.push_back(token);
        // A sender that never polls still makes way for itself, without a look at every send.
        if link.queued.len().is_multiple_of(16) {
            self.pump(id);
        }
    }

    /// Call before anything is put in a link's queues.
    pub(super) fn note_backlog(&mut self, id: LaneId) {
        let link = &mut self.links[id as usize];
        (link.clear, self.attention.has_work) = (false, true);
        // A link is pumped when it comes up, and needs no callbacks until then.
        if link.up && !std::mem::replace(&mut link.in_backlog, true) {
            self.spare_queues.lend(link);
            self.backlog.push(id);
            self.ensure_callbacks();
        }
    }

    pub(super) fn pump_backlog(&mut self) -> bool {
        let mut moved = false;
        for index in 0..self.backlog.len() {
            moved |= self.pump(self.backlog[index]);
        }
        self.backlog.retain(|&id| {
            let link = &mut self.links[id as usize];
            link.in_backlog = !(link.frames.is_empty() && link.queued.is_empty());
            if !link.in_backlog {
                self.spare_queues.take_back(link);
            }
            link.in_backlog
        });
        self.attention.stall.take_if(|_| moved);
        moved
    }

    /// Sends what a link will take, and says whether it took anything.
    pub(super) fn pump(&mut self, id: LaneId) -> bool {
        let mut moved = false;
        while self.links[id as usize].is_writable() {
            if self.links[id as usize].is_ack_or_ask_due() {
                self.send_acknowledgements(id);
            }
            let link = &self.links[id as usize];
            if let Some(&token) = link.queued.front().filter(|_| !link.launching)
                && let Some(frame) = self.launch(token)
            {
                let link = &mut self.links[id as usize];
                link.queued.pop_front();
                link.frames.push_back(frame);
            }
            let Some(mut frame) = self.links[id as usize].frames.pop_front() else { break };
            let before = frame.taken;
            if !self.offer(id, &mut frame) {
                moved |= frame.taken != before;
                // The protocol cannot take back bytes that were promised, so the link must go.
                if let Some(error) = frame.staged.error() {
                    self.links[id as usize].is_doomed = true;
                    self.events.push_back(Event::Down(id, Fault::System(error.code())));
                    moved = true;
                }
                self.links[id as usize].frames.push_front(frame);
                break;
            }
            moved = true;
            self.pass_frame(id, frame);
        }
        let link = &mut self.links[id as usize];
        link.has_moved |= moved;
        if link.frames.is_empty() && link.queued.is_empty() {
            link.review_clearance();
        } else {
            self.note_backlog(id);
        }
        moved
    }

    /// Goes on from a frame that was first in a link's queue, and has been taken.
    #[inline]
    pub(super) fn pass_frame(&mut self, id: LaneId, mut frame: OutboundFrame) {
        let frames = &mut self.links[id as usize].frames;
        if !frame.next_chunk() {
            self.buffer_pool.give(frame.lead);
            self.sent(id, frame.on_sent, frame.header.context);
        } else if matches!(frame.on_sent, OnSent::Read { last: false, .. }) {
            // The parts of one read must stay in order.
            frames.push_front(frame);
        } else {
            frames.push_back(frame);
        }
    }

    #[inline]
    fn sent(&mut self, id: LaneId, on_sent: OnSent, context: u16) {
        let link = &mut self.links[id as usize];
        match on_sent {
            OnSent::Nothing | OnSent::Read { last: false, .. } => {}
            OnSent::Answered => link.serving -= 1,
            OnSent::Read { last: true, counts, .. } => {
                link.serving -= 1;
                if counts {
                    self.count_read(context);
                }
            }
            OnSent::Streamed(token) => self.requests[token as usize].stage = Stage::Sent,
            OnSent::Resent(token) => self.requests[token as usize].loans -= 1,
            OnSent::Relaunched(token) => self.complete_on_departure(id, token),
            OnSent::Launched(token) => {
                link.launching = false;
                let request = &mut self.requests[token as usize];
                match request.header.kind {
                    kind::MESSAGE if !request.header.has(flag::ACKNOWLEDGE) => {
                        self.complete_on_departure(id, token)
                    }
                    _ if request.is_rendezvous() => request.stage = Stage::Rendezvous,
                    _ => request.stage = Stage::Sent,
                }
            }
        }
    }

    /// Makes a request's first frame, unless it has to wait.
    #[inline]
    fn launch(&mut self, token: u32) -> Option<OutboundFrame> {
        let request = &mut self.requests[token as usize];
        let link = &mut self.links[request.link as usize];
        let len = request.buffer.len();
        let is_long =
            len >= link.limits.direct_from.min(LONGEST_WRITE) || request.is_long_on_device();
        // The peer keeps rendezvous writes in order among themselves.
        if link.barriers > 0 && !(is_long && request.header.kind == kind::WRITE)
            || link.is_fenced(request.asked)
        {
            return None;
        }
        let by_offer = if request.is_message() {
            let len = len + request.lead.len();
            let mode = match request.is_inject() {
                _ if !link.send_credit.is_open => SendMode::Wait,
                true if link.send_credit.covers(len) => SendMode::Eager,
                true => SendMode::Wait,
                false => link.send_credit.mode(len, link.limits.eager_limit),
            };
            match mode {
                SendMode::Wait => return None,
                SendMode::Rendezvous => {}
                SendMode::Eager => link.send_credit.spend(len),
            }
            link.sending += 1;
            mode == SendMode::Rendezvous
        } else if link.unanswered >= MOST_UNANSWERED {
            return None;
        } else {
            link.unanswered += 1;
            request.header.kind != kind::ATOMIC && is_long
        };
        (link.launching, request.stage, request.header.id) = (true, Stage::Sending, token);
        if by_offer {
            return Some(self.launch_with_offer(token));
        }
        let body = if request.kind & flags::READ == 0 { request.buffer } else { Buffer::default() };
        let lead = std::mem::take(&mut request.lead);
        Some(OutboundFrame::new(request.header, lead, body, OnSent::Launched(token)))
    }

    fn launch_with_offer(&mut self, token: u32) -> OutboundFrame {
        let request = &mut self.requests[token as usize];
        let link = &mut self.links[request.link as usize];
        let (len, is_read) = (request.buffer.len(), request.header.kind == kind::READ);
        let direction = if is_read { Direction::Push } else { Direction::Pull };
        let on_device = request.is_long_on_device();
        let offer = (len >= link.limits.direct_from || on_device)
            .then(|| self.transport.offer(request.link, token, &request.buffer, direction))
            .flatten();
        request.offered = offer.is_some();
        self.attention.has_work = true;
        let connection = link.journal.as_ref().map(|journal| journal.connection.to_le_bytes());
        let connection = connection.as_ref().filter(|_| request.offered).map_or(&[][..], |it| it);
        let offer = offer.as_ref().map_or(&[][..], |offer| offer.bytes());
        let mut body = Buffer::default();
        let lead = if request.is_message() {
            request.header.kind = kind::RTS;
            self.buffer_pool.join(&[
                &((len + request.lead.len()) as u64).to_le_bytes(),
                connection,
                offer,
            ])
        } else {
            if !is_read
                && (request.offered
                    || link.barriers > 0
                    || len >= if on_device { staging::FRAME } else { LONGEST_WRITE })
            {
                request.header.flags |= flag::RENDEZVOUS;
                if self.options.ordered_writes {
                    request.header.flags |= flag::ORDERED;
                    (link.barriers, link.clear) = (link.barriers + 1, false);
                }
            } else if !is_read {
                body = request.buffer;
            }
            let spans = std::mem::take(&mut request.lead);
            let lead = self.buffer_pool.join(&[&spans, connection, offer]);
            self.buffer_pool.give(spans);
            lead
        };
        OutboundFrame::new(request.header, lead, body, OnSent::Launched(token))
    }
}
