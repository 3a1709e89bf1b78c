//! Getting frames onto a link, in order, when it has room.
//!
//! Requests leave in the order in which they were accepted, and may have to wait for credit or for a
//! fence. Answers to the peer never wait for a request, so two endpoints cannot block each other.

use std::collections::VecDeque;

use selvedge_memory::{Buffer, MAX_SEGMENTS, Source};
use selvedge_protocol::credit::Manner;
use selvedge_protocol::frame::{Header, Status, flag, kind};
use selvedge_transport::{Direction, Event, Fault, LinkId, Transport};

use super::Worker;
use super::link::Link;
use super::request::{Request, Stage};
use crate::bytes::Bytes;
use crate::flags;
use crate::staging::{self, Staged};

/// A long transfer is cut into frames of this size, so that others can go in between.
const CHUNK: usize = 2 << 20;
/// A longer write is announced, since it would hold up the link for too long as one frame.
const LONGEST_WRITE: usize = 64 << 20;
/// One-sided requests that a peer may have unanswered.
pub(super) const MOST_UNANSWERED: u32 = 1024;

/// What follows once a parcel has been taken whole.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Then {
    Nothing,
    /// It was this request's first frame.
    Launched(u32),
    /// It was this request's bytes, which the peer had asked for.
    Streamed(u32),
    /// It answered one of the peer's one-sided requests.
    Answered,
    /// It is part of a read of the region with this key, and perhaps the last part.
    Read {
        key: u64,
        last: bool,
    },
}

/// A frame to send, or for `DATA` and `REPLY` as many as its body needs.
pub(super) struct Parcel {
    pub header: Header,
    pub lead: Bytes,
    pub body: Buffer,
    /// Bytes of this frame's payload that the link has, once it has the header.
    pub taken: Option<usize>,
    pub then: Then,
    /// This frame's part of a body in GPU memory.
    pub staged: Staged,
}

impl Parcel {
    #[inline]
    pub fn new(header: Header, lead: Bytes, body: Buffer, then: Then) -> Self {
        let header = Header { len: (lead.len() + body.len()) as u32, ..header };
        Self { header, lead, body, taken: None, then, staged: Staged::default() }
    }

    #[inline]
    pub fn chunked(header: Header, lead: Bytes, body: Buffer, then: Then) -> Self {
        let mut parcel = Self { header, lead, body, taken: None, then, staged: Staged::default() };
        parcel.cut_chunk();
        parcel
    }

    #[inline]
    fn cut_chunk(&mut self) {
        let staged = self.body.len() > staging::FRAME && self.body.has_device_memory();
        let chunk = if staged { staging::FRAME } else { CHUNK };
        self.header.len = (self.lead.len() + self.body.len().min(chunk)) as u32;
        if matches!(self.then, Then::Read { last: true, .. }) && self.body.len() <= chunk {
            self.header.flags |= flag::LAST;
        }
    }

    /// Whether the peer is waiting for it to complete an operation that has had its effect here.
    pub fn is_answer(&self) -> bool {
        self.header.kind == kind::DONE || self.then == Then::Answered
    }

    /// Moves on to the next frame, if there is one.
    #[inline]
    fn next_chunk(&mut self) -> bool {
        let sent = self.header.len as usize - self.lead.len();
        if sent == self.body.len() {
            return false;
        }
        (self.body, self.staged) = (self.body.slice(sent, usize::MAX), Staged::default());
        (self.header.tag, self.taken) = (self.header.tag + sent as u64, None);
        self.cut_chunk();
        true
    }

    /// Gives the link what it will take of the current frame, and says whether that was the rest.
    #[inline]
    fn offer_to(&mut self, transport: &mut impl Transport, link: LinkId) -> bool {
        let (done, len) = (self.taken.unwrap_or(0), self.header.len as usize);
        let lead = Source::from(&self.lead[..]).skip(done);
        let (offset, left) = (done.saturating_sub(self.lead.len()), len - done - lead.len());
        let mut sources = [lead; MAX_SEGMENTS + 1];
        let sources = match self.body.as_source() {
            _ if left == 0 => &sources[..1],
            Some(body) => {
                sources[1] = body.skip(offset).take(left);
                &sources[usize::from(lead.is_empty())..2]
            }
            None if self.body.has_device_memory() => {
                let Some(bytes) = self.staged.bytes(&self.body, len - self.lead.len()) else {
                    return false;
                };
                sources[1] = Source::from(&bytes[offset..]);
                &sources[usize::from(lead.is_empty())..2]
            }
            None => {
                sources[1..].copy_from_slice(&self.body.sources(offset, left));
                &sources[..]
            }
        };
        self.taken = match self.taken {
            None => transport.start(link, &self.header, sources),
            Some(done) => Some(done + transport.resume(link, sources)),
        };
        self.taken == Some(len)
    }
}

/// Memory for the queues of links that are behind. The others hold none.
pub(super) struct SpareQueues(Vec<(VecDeque<Parcel>, VecDeque<u32>)>);

impl SpareQueues {
    const MOST: usize = 64;

    pub fn new() -> Self {
        let mut spares = Vec::with_capacity(Self::MOST);
        spares.push((VecDeque::with_capacity(8), VecDeque::with_capacity(64)));
        Self(spares)
    }

    fn lend(&mut self, link: &mut Link) {
        if link.parcels.is_empty() && link.queued.is_empty() {
            (link.parcels, link.queued) = self.0.pop().unwrap_or_default();
        }
    }

    fn take_back(&mut self, link: &mut Link) {
        let (mut parcels, queued) =
            (std::mem::take(&mut link.parcels), std::mem::take(&mut link.queued));
        if self.0.len() < Self::MOST {
            parcels.shrink_to(1024);
            self.0.push((parcels, queued));
        }
    }
}

impl<T: Transport> Worker<T> {
    /// Sends a frame that has no payload.
    #[inline]
    pub(super) fn signal(&mut self, link: LinkId, header: Header, then: Then) {
        let is_next = self.links[link as usize].parcels.is_empty();
        if is_next && self.transport.start(link, &header, &[]).is_some() {
            return self.sent(link, then, 0);
        }
        self.post(link, Parcel::new(header, Bytes::default(), Buffer::default(), then));
    }

    /// Ends the peer's request `id`.
    #[inline]
    pub(super) fn answer(&mut self, link: LinkId, id: u32, status: Status, then: Then) {
        let done = Header { kind: kind::DONE, id, tag: status as u64, ..Header::default() };
        self.signal(link, done, then);
    }

    #[inline]
    pub(super) fn post(&mut self, id: LinkId, mut parcel: Parcel) {
        if self.links[id as usize].parcels.is_empty() {
            while parcel.offer_to(&mut self.transport, id) {
                if !parcel.next_chunk() {
                    self.spares.give(parcel.lead);
                    return self.sent(id, parcel.then, parcel.header.context);
                }
            }
        }
        self.note_backlog(id);
        self.links[id as usize].parcels.push_back(parcel);
    }

    #[inline]
    pub(super) fn submit(&mut self, request: Request) {
        let id = request.link;
        let token = self.requests.insert(request) as u32;
        if self.links[id as usize].clear
            && let Some(parcel) = self.launch(token)
        {
            return self.post(id, parcel);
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
    pub(super) fn note_backlog(&mut self, id: LinkId) {
        let link = &mut self.links[id as usize];
        link.clear = false;
        // A link is pumped when it comes up, and needs no visits until then.
        if link.up && !std::mem::replace(&mut link.in_backlog, true) {
            self.spare_queues.lend(link);
            self.backlog.push(id);
            self.ensure_visits();
        }
    }

    pub(super) fn pump_backlog(&mut self) -> bool {
        let mut moved = false;
        for index in 0..self.backlog.len() {
            moved |= self.pump(self.backlog[index]);
        }
        self.backlog.retain(|&id| {
            let link = &mut self.links[id as usize];
            link.in_backlog = !(link.parcels.is_empty() && link.queued.is_empty());
            if !link.in_backlog {
                self.spare_queues.take_back(link);
            }
            link.in_backlog
        });
        self.attention.stall.take_if(|_| moved);
        moved
    }

    /// Sends what a link will take, and says whether it took anything.
    pub(super) fn pump(&mut self, id: LinkId) -> bool {
        let mut moved = false;
        while self.links[id as usize].up {
            let link = &self.links[id as usize];
            if let Some(&token) = link.queued.front().filter(|_| !link.launching)
                && let Some(parcel) = self.launch(token)
            {
                let link = &mut self.links[id as usize];
                link.queued.pop_front();
                link.parcels.push_back(parcel);
            }
            let link = &mut self.links[id as usize];
            let Some(parcel) = link.parcels.front_mut() else { break };
            let before = parcel.taken;
            if !parcel.offer_to(&mut self.transport, id) {
                moved |= parcel.taken != before;
                // The protocol cannot take back bytes that were promised, so the link must go.
                if let Some(error) = parcel.staged.error() {
                    self.events.push_back(Event::Down(id, Fault::System(error.code())));
                    moved = true;
                }
                break;
            }
            moved = true;
            if parcel.next_chunk() {
                // The parts of one read must stay in order.
                if !matches!(parcel.then, Then::Read { last: false, .. }) {
                    link.parcels.rotate_left(1);
                }
            } else if let Some(parcel) = link.parcels.pop_front() {
                self.spares.give(parcel.lead);
                self.sent(id, parcel.then, parcel.header.context);
            }
        }
        let link = &mut self.links[id as usize];
        if link.parcels.is_empty() && link.queued.is_empty() {
            link.clear = link.up && link.barrier.is_none();
        } else {
            self.note_backlog(id);
        }
        moved
    }

    #[inline]
    fn sent(&mut self, id: LinkId, then: Then, context: u16) {
        let link = &mut self.links[id as usize];
        match then {
            Then::Nothing | Then::Read { last: false, .. } => {}
            Then::Answered => link.serving -= 1,
            Then::Read { last: true, .. } => {
                link.serving -= 1;
                self.count_read(context);
            }
            Then::Streamed(token) => self.requests[token as usize].stage = Stage::Sent,
            Then::Launched(token) => {
                link.launching = false;
                let request = &mut self.requests[token as usize];
                match request.header.kind {
                    kind::MESSAGE if !request.header.has(flag::ACKNOWLEDGE) => {
                        self.complete(token, Ok(()));
                    }
                    kind::ANNOUNCE => request.stage = Stage::Announced,
                    _ if request.header.has(flag::ANNOUNCED) => {
                        request.stage = Stage::Announced;
                        link.clear &= link.barrier.is_none();
                    }
                    _ => request.stage = Stage::Sent,
                }
            }
        }
    }

    /// Makes a request's first frame, unless it has to wait.
    #[inline]
    fn launch(&mut self, token: u32) -> Option<Parcel> {
        let request = &mut self.requests[token as usize];
        let link = &mut self.links[request.link as usize];
        if link.barrier.is_some() || request.asked & flags::FENCE != 0 && link.unanswered > 0 {
            return None;
        }
        let len = request.buffer.len();
        let by_offer = if request.is_message() {
            let len = len + request.lead.len();
            match link.allowance.manner(len, link.traits.eager_limit) {
                Manner::Wait => return None,
                Manner::Announce => true,
                Manner::Eager => {
                    link.allowance.spend(len);
                    false
                }
            }
        } else if link.unanswered >= MOST_UNANSWERED {
            return None;
        } else {
            link.unanswered += 1;
            request.header.kind != kind::ATOMIC
                && (len >= link.traits.direct_from.min(LONGEST_WRITE)
                    || request.is_long_on_device())
        };
        (link.launching, request.stage, request.header.id) = (true, Stage::Sending, token);
        if by_offer {
            return Some(self.launch_with_offer(token));
        }
        let body = if request.kind & flags::READ == 0 { request.buffer } else { Buffer::default() };
        let lead = std::mem::take(&mut request.lead);
        Some(Parcel::new(request.header, lead, body, Then::Launched(token)))
    }

    fn launch_with_offer(&mut self, token: u32) -> Parcel {
        let request = &mut self.requests[token as usize];
        let link = &mut self.links[request.link as usize];
        let (len, is_read) = (request.buffer.len(), request.header.kind == kind::READ);
        let direction = if is_read { Direction::Push } else { Direction::Pull };
        let on_device = request.is_long_on_device();
        let offer = (len >= link.traits.direct_from || on_device)
            .then(|| self.transport.offer(request.link, token, &request.buffer, direction))
            .flatten();
        request.offered = offer.is_some();
        let offer = offer.as_ref().map_or(&[][..], |offer| offer.bytes());
        let mut body = Buffer::default();
        let lead = if request.is_message() {
            request.header.kind = kind::ANNOUNCE;
            self.spares.join(&[&((len + request.lead.len()) as u64).to_le_bytes(), offer])
        } else {
            if !is_read
                && (request.offered
                    || len >= if on_device { staging::FRAME } else { LONGEST_WRITE })
            {
                request.header.flags |= flag::ANNOUNCED;
                link.barrier = self.options.ordered_writes.then_some(token);
            } else if !is_read {
                body = request.buffer;
            }
            let spans = std::mem::take(&mut request.lead);
            let lead = self.spares.join(&[&spans, offer]);
            self.spares.give(spans);
            lead
        };
        Parcel::new(request.header, lead, body, Then::Launched(token))
    }
}
