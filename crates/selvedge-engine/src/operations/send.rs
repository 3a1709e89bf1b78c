//! Accepting messages to send.

use std::ops::ControlFlow::{self, Break, Continue};

use selvedge_memory::{Buffer, Source};
use selvedge_protocol::frame::{Header, flag, kind};
use selvedge_transport::Lanes;

use super::Operations;
use super::request::{Request, Stage, header_for, send_kind};
use crate::bytes::{BufferPool, Bytes};
use crate::peer::{Demand, End, LEVELS, PeerId, Peers, Sort};
use crate::{Address, Completion, Result, flags};

/// The longest message in pieces that is copied into one.
const GATHERED: usize = 2 << 10;

/// The peer whose lane has taken a part of a message, and how much.
type Begun = Option<(PeerId, usize)>;

/// A message's bytes.
pub(crate) enum Payload<'a> {
    /// Taken if the send is accepted, and ours until it completes.
    Lent(&'a mut Buffer),
    /// Ours until the call returns.
    Passing(Source<'a>),
}

impl Payload<'_> {
    /// Its bytes if they are one piece of host memory, and otherwise its buffer.
    #[inline(always)]
    fn as_source(&self) -> std::result::Result<Source<'_>, &Buffer> {
        match self {
            Self::Lent(buffer) => buffer.as_source().ok_or(buffer),
            Self::Passing(source) => Ok(*source),
        }
    }

    /// As a request's lead and buffer.
    #[inline]
    fn keep(self, is_copied: bool, pool: &mut BufferPool) -> Result<(Bytes, Buffer)> {
        Ok(match self {
            Self::Lent(buffer) if !is_copied => (Bytes::default(), std::mem::take(buffer)),
            Self::Lent(buffer) => (pool.copy_behind(&[], buffer)?, Buffer::default()),
            Self::Passing(source) => (pool.copy_of(source)?, Buffer::default()),
        })
    }
}

impl Operations {
    /// The usual send leaves nothing behind: it goes straight out and is complete.
    #[inline(always)]
    pub fn send(
        &mut self,
        peers: &mut Peers<impl Lanes>,
        (sender, payload): (u32, Payload<'_>),
        (to, tag, data): (Address, u64, u64),
        (context, asked): (usize, u64),
    ) -> Result {
        self.make_room(sender)?;
        let mut header = header_for(kind::MESSAGE, to, tag, data, asked);
        let (destination, report) = ((to, &mut header), (context, asked));
        let begun = match payload.as_source() {
            Ok(source) => self.send_one_piece(peers, (sender, source), destination, report),
            Err(pieces) => self.gather_and_send(peers, (sender, pieces), destination, report),
        };
        let Continue(begun) = begun else { return Ok(()) };
        self.send_later(peers, (sender, payload), (to, header), (context, asked), begun)
    }

    /// Gives a message to its lane, if that is ready for it. It breaks if the lane has taken it all.
    #[inline(always)]
    fn send_one_piece<T: Lanes>(
        &mut self,
        peers: &mut Peers<T>,
        (sender, source): (u32, Source<'_>),
        destination: (Address, &mut Header),
        report @ (_, asked): (usize, u64),
    ) -> ControlFlow<(), Begun> {
        if asked & LEVELS != 0
            && self.send_for_answer(
                peers,
                (sender, source),
                (destination.0, *destination.1),
                report,
            )
        {
            return Break(());
        }
        self.send_now(
            peers,
            (sender, source.len()),
            destination,
            report,
            #[inline(always)]
            move |peers: &mut Peers<T>, id, header: &Header, is_awaited| {
                peers.start(id, (header, source), is_awaited)
            },
        )
    }

    /// The same for a message in pieces. A short one is best copied into one, and shared memory can gather the others.
    #[inline(never)]
    fn gather_and_send<T: Lanes>(
        &mut self,
        peers: &mut Peers<T>,
        (sender, buffer): (u32, &Buffer),
        destination: (Address, &mut Header),
        report: (usize, u64),
    ) -> ControlFlow<(), Begun> {
        let is_ready = |id: &PeerId| peers[*id].is_clear() && !buffer.has_device_memory();
        let Some(id) = peers.known_route(destination.0).filter(is_ready) else {
            return Continue(None);
        };
        let is_short = buffer.len() <= GATHERED;
        if !(is_short || peers[id].is_remote()) {
            let pieces = buffer.sources(0, buffer.len());
            let start = |peers: &mut Peers<T>, id, header: &Header, _| {
                peers.network().start(id, header, &pieces)
            };
            return self.send_now(peers, (sender, buffer.len()), destination, report, start);
        }
        let Some(Ok(whole)) = is_short.then(|| peers.pool().copy_behind(&[], buffer)) else {
            return Continue(None);
        };
        let begun = self.send_one_piece(peers, (sender, whole[..].into()), destination, report);
        peers.pool().give(whole);
        begun
    }

    /// The same for any message of `len` bytes, which `start` gives to a lane as [`Peers::start`] does.
    #[inline(always)]
    fn send_now<T: Lanes>(
        &mut self,
        peers: &mut Peers<T>,
        (sender, len): (u32, usize),
        (to, header): (Address, &mut Header),
        (context, asked): (usize, u64),
        start: impl Fn(&mut Peers<T>, PeerId, &Header, bool) -> Option<usize> + Copy,
    ) -> ControlFlow<(), Begun> {
        let is_watched = || self.is_watched(sender, flags::SEND, asked);
        if let Some(id) = peers.known_route(to)
            && peers[id].leaves_at_once(asked, is_watched)
            && peers[id].is_eager(len)
        {
            header.len = len as u32;
            let is_awaited = peers[id].is_remote() && is_watched();
            let taken = start(peers, id, header, is_awaited);
            let taken = taken.or_else(|| start_again(peers, id, *header, start));
            if taken == Some(len) {
                peers[id].note_message_sent(len);
                if is_awaited {
                    self.await_departure(peers, (id, sender), (context, asked), None);
                } else if let Some(bindings) = self.senders.get(sender as usize) {
                    bindings.succeed(Completion::new(context, send_kind(asked)), asked);
                }
                return Break(());
            }
            return Continue(taken.map(|taken| (id, taken)));
        }
        Continue(None)
    }

    /// Sends a message that its receiver is to answer, if it can go whole and at once.
    #[inline(never)]
    fn send_for_answer(
        &mut self,
        peers: &mut Peers<impl Lanes>,
        (sender, source): (u32, Source<'_>),
        (to, header): (Address, Header),
        (context, asked): (usize, u64),
    ) -> bool {
        let (len, is_watched) = (source.len(), self.is_watched(sender, flags::SEND, asked));
        let Some(id) = peers.known_route(to) else { return false };
        let peer = &peers[id];
        let header = Header {
            flags: header.flags | flags_for_answer(asked),
            len: len as u32,
            id: self.requests.vacant_key() as u32,
            ..header
        };
        let is_sent = is_watched
            && !(peer.completes_at_once(asked, || true) || peer.is_stock())
            && peer.leaves_at_once(asked & !LEVELS, || true)
            && peer.is_eager(len)
            && (peers.start_whole(id, &header, source)
                || peers.await_room_for(id, len) && peers.start_whole(id, &header, source));
        if is_sent {
            let demand = Demand { sort: Sort::Message, len, asked, is_copied: false, is_watched };
            let request = Request::new((id, sender), header, demand, (context, send_kind(asked)));
            self.requests.insert(Request { stage: Stage::Sent, ..request });
            peers[id].note_message_sent(len);
            peers[id].note_lingering();
        }
        is_sent
    }

    /// Makes a request for a message that a lane to another host has taken whole, and that ends at `end`.
    #[inline(never)]
    pub(super) fn await_departure(
        &mut self,
        peers: &mut Peers<impl Lanes>,
        (id, sender): (PeerId, u32),
        (context, asked): (usize, u64),
        end: Option<End>,
    ) {
        let demand =
            Demand { sort: Sort::Message, len: 0, asked, is_copied: false, is_watched: true };
        let request =
            Request::new((id, sender), Header::default(), demand, (context, send_kind(asked)));
        let token = self.requests.insert(Request { stage: Stage::Leaving, ..request });
        peers[id].note_lingering();
        peers.await_departure(id, token, end);
    }

    /// Accepts a message as a request.
    #[inline(never)]
    fn send_later(
        &mut self,
        peers: &mut Peers<impl Lanes>,
        (sender, payload): (u32, Payload<'_>),
        (to, mut header): (Address, Header),
        (context, asked): (usize, u64),
        begun: Begun,
    ) -> Result {
        let (len, is_copied) = match &payload {
            Payload::Lent(buffer) => (buffer.len(), asked & flags::INJECT != 0),
            Payload::Passing(source) => (source.len(), true),
        };
        let is_watched = self.is_watched(sender, flags::SEND, asked);
        let demand = Demand { sort: Sort::Message, len, asked, is_copied, is_watched };
        let id = begun.map_or_else(|| self.admit(peers, to, &demand), |(id, _)| Ok(id))?;
        if asked & LEVELS != 0 && is_watched && begun.is_none() {
            header.flags |= flags_for_answer(asked);
        }
        let (lead, buffer) = payload.keep(is_copied, peers.pool()).inspect_err(|error| {
            begun.inspect(|_| peers.doom(id, error.into_fault()));
        })?;
        let request = Request::new((id, sender), header, demand, (context, send_kind(asked)));
        let request = Request { lead, buffer, ..request };
        match begun {
            None => self.submit(peers, request),
            Some((_, taken)) => self.take_over(peers, request, taken),
        }
        Ok(())
    }
}

/// What the header says of a message that was sent with a completion level.
fn flags_for_answer(asked: u64) -> u8 {
    flag::ACKNOWLEDGE | (u8::from(asked & flags::MATCH_COMPLETE != 0) * flag::ON_MATCH)
}

#[cold]
fn start_again<T: Lanes>(
    peers: &mut Peers<T>,
    id: PeerId,
    header: Header,
    start: impl Fn(&mut Peers<T>, PeerId, &Header, bool) -> Option<usize>,
) -> Option<usize> {
    peers.network().await_room(id).then(|| start(peers, id, &header, false))?
}
