//! Accepting messages to send, and refusing what a link could not hold or deliver.

use selvedge_memory::{Buffer, Source};
use selvedge_protocol::credit::SendMode;
use selvedge_protocol::frame::{Header, flag, kind};
use selvedge_transport::{LaneId, Lanes};

use super::Worker;
use super::outbound::MOST_UNANSWERED;
use super::outbound_frame::{OnSent, OutboundFrame};
use super::request::{LEVELS, Request, Stage, header_for, send_kind};
use crate::bytes::Bytes;
use crate::{Address, Completion, Result, flags};

/// What one link holds before more is refused: requests that wait for it, messages that wait for the peer,
/// and copies of payloads. With what its journal keeps, that is under 64 MiB.
const MOST_QUEUED: usize = 4096;
pub(super) const MOST_SENDING: u32 = 100_000;
const MOST_COPIES: u32 = 2048;

/// A message's bytes.
#[derive(Clone, Copy)]
pub(crate) enum Payload<'a> {
    /// Ours until the send completes.
    Lent(&'a Buffer),
    /// Ours until the call returns.
    Passing(Source<'a>),
}

/// What an operation asks of its link.
#[derive(Clone, Copy)]
pub(super) struct Demand {
    /// The length of a message, or `None` for a one-sided request.
    pub message: Option<usize>,
    pub asked: u64,
    pub is_copied: bool,
    pub is_watched: bool,
}

impl<T: Lanes> Worker<T> {
    /// Whether the success of an operation of this `kind` would go to a queue or a counter.
    #[inline(always)]
    pub(super) fn is_watched(&self, sender: u32, kind: u64, asked: u64) -> bool {
        asked & flags::COMPLETION != 0
            || self
                .senders
                .get(sender as usize)
                .is_some_and(|bindings| bindings.counter(kind).is_some())
    }

    /// The usual send leaves nothing behind: it goes straight out and is complete.
    #[inline(always)]
    pub fn send(
        &mut self,
        sender: u32,
        payload: Payload<'_>,
        (to, tag, data): (Address, u64, u64),
        context: usize,
        asked: u64,
    ) -> Result {
        self.make_room_for_request(sender)?;
        let mut header = header_for(kind::MESSAGE, to, tag, data, asked);
        let source = match payload {
            Payload::Passing(source) => Some(source),
            Payload::Lent(buffer) => buffer.as_source(),
        };
        if let (Some(source), Some(id)) = (source, self.known_route(to))
            && let Some(link) = self.links.get(id as usize)
            && link.leaves_at_once(asked, || self.is_watched(sender, flags::SEND, asked))
            && link.send_credit.mode(source.len(), link.limits.eager_limit) == SendMode::Eager
        {
            header.len = source.len() as u32;
            let taken = self
                .start_message(id, &header, source)
                .or_else(|| self.start_again(id, header, source));
            if taken == Some(source.len()) {
                let link = &mut self.links[id as usize];
                link.note_message(source.len());
                link.send_credit.spend(source.len());
                if link.journal.is_some() && self.is_watched(sender, flags::SEND, asked) {
                    self.await_departure(id, sender, (context, asked));
                } else if let Some(bindings) = self.senders.get(sender as usize) {
                    bindings.succeed(Completion::new(context, send_kind(asked)), asked);
                }
                return Ok(());
            }
            if taken.is_some() {
                return self.take_over(id, sender, (payload, header), (context, asked), taken);
            }
        }
        self.send_later(sender, payload, (to, header), (context, asked))
    }

    /// Has a message that a link between hosts has taken whole complete once it has left.
    #[inline(never)]
    fn await_departure(&mut self, id: LaneId, sender: u32, wishes: (usize, u64)) {
        let token = self.insert_sent_message(id, sender, wishes);
        self.links[id as usize].sending += 1;
        self.complete_on_departure(id, token);
    }

    /// The request for such a message, which needs no buffer.
    #[inline]
    pub(super) fn insert_sent_message(
        &mut self,
        id: LaneId,
        sender: u32,
        (context, asked): (usize, u64),
    ) -> u32 {
        let request =
            Self::request(id, sender, Header { kind: kind::MESSAGE, ..Header::default() });
        self.requests.insert(Request {
            is_watched: true,
            kind: send_kind(asked),
            asked,
            context,
            ..request
        })
    }

    #[cold]
    fn start_again(&mut self, id: LaneId, header: Header, source: Source<'_>) -> Option<usize> {
        self.transport.await_room(id).then(|| self.start_message(id, &header, source))?
    }

    #[inline(never)]
    fn send_later(
        &mut self,
        sender: u32,
        payload: Payload<'_>,
        (to, mut header): (Address, Header),
        (context, asked): (usize, u64),
    ) -> Result {
        let (len, is_copied) = match payload {
            Payload::Lent(buffer) => (buffer.len(), asked & flags::INJECT != 0),
            Payload::Passing(source) => (source.len(), true),
        };
        let is_watched = self.is_watched(sender, flags::SEND, asked);
        let id = self.admit(to, Demand { message: Some(len), asked, is_copied, is_watched })?;
        if asked & LEVELS != 0 && is_watched {
            let on_match = u8::from(asked & flags::MATCH_COMPLETE != 0) * flag::ON_MATCH;
            header.flags |= flag::ACKNOWLEDGE | on_match;
        }
        let request = self.message(id, sender, (payload, header), (context, asked))?;
        self.submit(request);
        Ok(())
    }

    /// Accepts a message as a request.
    #[inline]
    fn message(
        &mut self,
        id: LaneId,
        sender: u32,
        (payload, header): (Payload<'_>, Header),
        (context, asked): (usize, u64),
    ) -> Result<Request> {
        let (lead, buffer, is_copied) = match payload {
            Payload::Lent(buffer) if asked & flags::INJECT == 0 => {
                (Bytes::default(), *buffer, false)
            }
            Payload::Lent(buffer) => (self.copy_of(&[], &[buffer])?, Buffer::default(), true),
            Payload::Passing(source) => {
                (self.buffer_pool.copy_of(source)?, Buffer::default(), true)
            }
        };
        let link = &mut self.links[id as usize];
        link.note_message(lead.len() + buffer.len());
        link.copies += u32::from(is_copied);
        let (kind, is_watched) = (send_kind(asked), self.is_watched(sender, flags::SEND, asked));
        Ok(Request {
            is_copied,
            is_watched,
            lead,
            buffer,
            kind,
            asked,
            context,
            ..Self::request(id, sender, header)
        })
    }

    /// Queues the rest of a message of which the link has `taken` some.
    #[inline(never)]
    fn take_over(
        &mut self,
        id: LaneId,
        sender: u32,
        message: (Payload<'_>, Header),
        wishes: (usize, u64),
        taken: Option<usize>,
    ) -> Result {
        let mut request =
            self.message(id, sender, message, wishes).inspect_err(|&error| self.cut(id, error))?;
        let (header, lead, body) =
            (request.header, std::mem::take(&mut request.lead), request.buffer);
        let token = self.requests.insert(Request { stage: Stage::Sending, ..request });
        self.note_backlog(id);
        let link = &mut self.links[id as usize];
        link.send_credit.spend(header.len as usize);
        (link.launching, link.sending) = (true, link.sending + 1);
        link.frames.push_back(OutboundFrame {
            taken,
            ..OutboundFrame::new(header, lead, body, OnSent::Launched(token))
        });
        Ok(())
    }

    /// Finds an operation a link that can take it.
    #[inline]
    pub(super) fn admit(&mut self, to: Address, demand: Demand) -> Result<LaneId> {
        let is_inject = demand.is_copied && !demand.is_watched;
        if is_inject && !self.unreachable.is_empty() {
            let name = self.addresses.as_ref().and_then(|addresses| addresses.lookup(to));
            name.and_then(|name| self.unreachable.remove(&name.fingerprint()))
                .map_or(Ok(()), Err)?;
        }
        let id = self.route(to)?;
        let link = &self.links[id as usize];
        let has_room = link.queued.len() < MOST_QUEUED
            && !(demand.is_copied && link.copies >= MOST_COPIES)
            && (demand.message.is_none()
                || link.send_credit.messages > 0 && link.sending < MOST_SENDING)
            && !link.is_parting;
        if !has_room || is_inject && !self.can_inject(id, demand) {
            self.refuse(id)?;
        }
        Ok(id)
    }

    /// Nothing tells a program to stay for an inject, so one is accepted only as the next to leave. The
    /// exception is one that would never get its turn, on a link that keeps moving.
    fn can_inject(&mut self, id: LaneId, demand: Demand) -> bool {
        if !self.links[id as usize].clear {
            self.pump(id);
        }
        let link = &mut self.links[id as usize];
        let has_credit = match demand.message {
            Some(len) => link.send_credit.is_open && link.send_credit.covers(len),
            None => link.unanswered < MOST_UNANSWERED,
        };
        let is_fenced = link.is_fenced(demand.asked);
        let is_next =
            link.frames.is_empty() && link.queued.is_empty() && link.barriers == 0 && !is_fenced;
        let is_overdue = link.inject_waits && link.has_moved;
        link.inject_waits = !(link.is_writable() && has_credit && (is_next || is_overdue));
        link.has_moved = false;
        !link.inject_waits
    }
}
