//! Accepting messages to send.

use selvedge_memory::{Buffer, Source};
use selvedge_protocol::credit::Manner;
use selvedge_protocol::frame::{Header, flag, kind};
use selvedge_transport::{LinkId, Transport};

use super::Worker;
use super::outbound::{Parcel, Then};
use super::request::{LEVELS, MOST_QUEUED, Request, Stage, header_for, send_kind};
use crate::bytes::Bytes;
use crate::{Address, Completion, Result, flags};

/// A message's bytes.
#[derive(Clone, Copy)]
pub(crate) enum Payload<'a> {
    /// Ours until the send completes.
    Lent(&'a Buffer),
    /// Ours until the call returns.
    Passing(Source<'a>),
}

impl<T: Transport> Worker<T> {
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
        let mut taken = None;
        if let (Some(source), Some(id)) = (source, self.known_route(to))
            && let Some(link) = self.links.get_mut(id as usize)
            && link.completes_at_once(asked)
            && link.allowance.manner(source.len(), link.traits.eager_limit) == Manner::Eager
        {
            header.len = source.len() as u32;
            let transport = &mut self.transport;
            taken = transport
                .start(id, &header, &[source])
                .or_else(|| start_again(transport, id, header, source));
            if taken == Some(source.len()) {
                link.note_message(source.len());
                link.allowance.spend(source.len());
                if let Some(sinks) = self.senders.get(sender as usize) {
                    sinks.succeed(Completion::new(context, send_kind(asked)), asked);
                }
                return Ok(());
            }
        }
        self.send_later(sender, payload, (to, header), (context, asked), taken)
    }

    /// `taken` is how much of the message the link already has.
    #[inline(never)]
    fn send_later(
        &mut self,
        sender: u32,
        payload: Payload<'_>,
        (to, mut header): (Address, Header),
        (context, mut asked): (usize, u64),
        taken: Option<usize>,
    ) -> Result {
        let id = self.route(to)?;
        let link = &self.links[id as usize];
        if link.allowance.messages == 0 || link.queued.len() >= MOST_QUEUED {
            return self.refuse(id);
        }
        let (lead, buffer) = match payload {
            Payload::Lent(buffer) if asked & flags::INJECT == 0 => (Ok(Bytes::default()), *buffer),
            Payload::Lent(buffer) => (self.copy_of(&[], &[buffer]), Buffer::default()),
            Payload::Passing(source) => (self.spares.copy_of(source), Buffer::default()),
        };
        let lead = lead.inspect_err(|&error| taken.iter().for_each(|_| self.cut(id, error)))?;
        let is_watched = |sinks: &crate::Sinks| sinks.messages.is_some();
        if asked & flags::COMPLETION == 0
            && !self.senders.get(sender as usize).is_some_and(is_watched)
        {
            asked &= !LEVELS;
        }
        if asked & LEVELS != 0 && taken.is_none() {
            let on_match = u8::from(asked & flags::MATCH_COMPLETE != 0) * flag::ON_MATCH;
            header.flags |= flag::ACKNOWLEDGE | on_match;
        }
        self.links[id as usize].note_message(lead.len() + buffer.len());
        let injected = asked & (flags::INJECT | flags::SILENT) != 0;
        let request = Request { injected, lead, buffer, ..Self::request(id, sender, header) };
        let request = Request { kind: send_kind(asked), asked, context, ..request };
        match taken {
            None => self.submit(request),
            Some(_) => self.take_over(request, taken),
        }
        Ok(())
    }

    /// Queues the rest of a message that the link has begun to take.
    fn take_over(&mut self, mut request: Request, taken: Option<usize>) {
        let (id, lead) = (request.link, std::mem::take(&mut request.lead));
        let (header, body) = (request.header, request.buffer);
        let token = self.requests.insert(Request { stage: Stage::Sending, ..request }) as u32;
        self.note_backlog(id);
        let link = &mut self.links[id as usize];
        link.allowance.spend(header.len as usize);
        link.launching = true;
        let then = Then::Launched(token);
        link.parcels.push_back(Parcel {
            header,
            lead,
            body,
            taken,
            then,
            staged: Default::default(),
        });
    }
}

#[cold]
fn start_again(
    transport: &mut impl Transport,
    id: LinkId,
    header: Header,
    source: Source<'_>,
) -> Option<usize> {
    transport.await_room(id).then(|| transport.start(id, &header, &[source]))?
}
