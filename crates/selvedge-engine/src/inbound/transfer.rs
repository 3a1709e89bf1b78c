//! Bytes on their way to their place: a receive, a region or a holding buffer.
//!
//! The side whose memory is being filled or served always drives. It copies directly if the peer made
//! an offer that the transport can use, and otherwise asks for frames.

use std::task::Poll;

use selvedge_memory::{Slice, Target};
use selvedge_protocol::Name;
use selvedge_protocol::frame::{Header, Status, flag, kind};
use selvedge_transport::{Direction, Fault, Lanes, Outcome};

use super::Inbound;
use super::early::Early;
use super::frames::Cursor;
use super::serve::CheckedRange;
use crate::bytes::Bytes;
use crate::error::check;
use crate::peer::{Owed, PeerId, Peers};
use crate::receive::{Matched, NOWHERE, Place};
use crate::table::Keyed;
use crate::{Error, Result, staging};

pub(super) enum Stage {
    /// The bytes are with the peer, who made this offer.
    Rendezvous(Bytes),
    /// The rest of the frame brings them.
    Attached,
    /// `DATA` frames will bring them.
    CtsSent,
    Copying,
    /// They have all come, and some are in the holding buffer.
    Whole,
    /// They will never come.
    Lost(Error),
}

pub(super) enum Destination {
    /// An unexpected message, with room for it unless only its `RTS` has come.
    Hold(Bytes),
    Receive(Matched),
    Write(CheckedRange),
    /// The one case in which the bytes go to the peer.
    Read(CheckedRange),
    /// Nothing is kept.
    Discard {
        status: Status,
        owed: Owed,
    },
}

/// What becomes of a transfer once its cancelled copy has let go.
#[derive(Clone, Copy)]
pub(super) enum Sequel {
    /// It is no longer kept from ending.
    Release,
    /// See [`Inbound::divert`].
    Divert(Status, Error),
}

pub(super) struct Transfer {
    pub peer: PeerId,
    pub context: u16,
    /// The peer's request, if it is owed `DONE`, and whether that must wait for a match.
    pub answer: Option<u32>,
    pub on_match: bool,
    /// Bytes that frames or a copy are to bring, and how many have come.
    pub len: usize,
    pub got: usize,
    pub stage: Stage,
    pub destination: Destination,
    /// The sender, if strangers are reported.
    pub sender: Option<Box<Name>>,
    /// Where its receiver put a held message.
    pub place: Place,
    /// It is among its peer's ordered writes.
    pub is_ordered: bool,
    /// Its peer's bytes are in GPU memory on this host.
    pub is_from_device: bool,
    /// A stalled or cancelled copy may yet write its bytes, though frames bring them too.
    pub has_late_copy: bool,
    /// Its memory is being taken away, and gets no more bytes. It ends only by [`Inbound::divert`].
    pub is_recalled: bool,
    pub sequel: Option<Sequel>,
    pub early: Option<Box<Early>>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Key {
    Peer(PeerId),
    /// A peer, and its request.
    Answer(PeerId, u32),
    Region(u64),
}

impl Keyed for Transfer {
    type Key = Key;

    fn keys(&self) -> impl Iterator<Item = Key> {
        let range = match &self.destination {
            Destination::Write(range) | Destination::Read(range) => Some(range),
            _ => None,
        };
        let answer = self.answer.map(|request| Key::Answer(self.peer, request));
        let regions =
            range.into_iter().flat_map(CheckedRange::pieces).map(|it| Key::Region(it.key));
        answer.into_iter().chain([Key::Peer(self.peer)]).chain(regions)
    }
}

impl Transfer {
    /// One for `len` bytes, which follow on the lane unless they come with an `offer`.
    #[inline]
    pub fn new(
        peers: &mut Peers<impl Lanes>,
        peer: PeerId,
        header: &Header,
        (len, offer): (usize, Option<&[u8]>),
        destination: Destination,
    ) -> Self {
        Self {
            peer,
            context: header.context,
            answer: Some(header.id),
            on_match: false,
            len,
            got: 0,
            stage: offer.map_or(Stage::Attached, |it| Stage::Rendezvous(peers.pool().join(&[it]))),
            destination,
            sender: None,
            place: NOWHERE,
            is_ordered: false,
            is_from_device: header.has(flag::ON_DEVICE),
            has_late_copy: false,
            is_recalled: false,
            sequel: None,
            early: None,
        }
    }

    pub fn has_copy(&self) -> bool {
        self.has_late_copy || matches!(self.stage, Stage::Copying)
    }

    /// Moves on from the peer's offer.
    fn enter(&mut self, peers: &mut Peers<impl Lanes>, stage: Stage) {
        if let Stage::Rendezvous(offer) = std::mem::replace(&mut self.stage, stage) {
            peers.pool().give(offer);
        }
    }
}

impl Inbound {
    /// Checks that a `DATA` frame is the next that we asked for.
    pub(super) fn expect_data(&self, id: PeerId, header: &Header) -> Result<(), Fault> {
        check(self.transfers.get(header.id as usize).is_some_and(|transfer| {
            transfer.peer == id
                && matches!(transfer.stage, Stage::CtsSent)
                && header.tag == transfer.got as u64
                && header.len as usize <= transfer.len - transfer.got
        }))
    }

    /// Reads what has come of the `left` bytes that the frame still has.
    pub(super) fn fill_transfer(
        &mut self,
        peers: &mut Peers<impl Lanes>,
        token: u32,
        mut left: usize,
    ) {
        while left > 0 {
            let Transfer { peer, got, destination, is_recalled, .. } =
                &mut self.transfers[token as usize];
            let room = match destination {
                _ if *is_recalled => None,
                Destination::Receive(matched) => Some(matched.buffer.slice(*got, left)),
                Destination::Write(range) => {
                    range.piece_at(*got).and_then(|it| self.regions.memory(it))
                }
                Destination::Hold(bytes) => Some(Slice::from(Target::from(&mut bytes[*got..]))),
                Destination::Read(_) | Destination::Discard { .. } => None,
            };
            let (id, room) = (*peer, room.as_ref().map(|it| it.slice(0, left)));
            let (wanted, count) = match room.filter(|it| !it.is_empty()) {
                Some(room) => (room.len(), self.scratch.read_into((peers.network(), id), &room)),
                None => (left, self.scratch.skip((peers.network(), id), left)),
            };
            (*got, left) = (*got + count, left - count);
            if count < wanted {
                return self.stop(peers, id, Cursor::Transfer { token, left });
            }
        }
        let id = self.transfers[token as usize].peer;
        match self.scratch.land(id) {
            Poll::Pending => return self.stop(peers, id, Cursor::Transfer { token, left }),
            Poll::Ready(false) => self.divert(peers, token, Status::Failed, staging::FAILED),
            Poll::Ready(true) => {}
        }
        let transfer = &self.transfers[token as usize];
        if transfer.got == transfer.len {
            self.arrive(peers, token);
        }
    }

    /// Sets about getting a rendezvous transfer's bytes, now that they have a place.
    pub(super) fn fetch(&mut self, peers: &mut Peers<impl Lanes>, token: u32) {
        let transfer = &mut self.transfers[token as usize];
        match &transfer.destination {
            _ if !matches!(transfer.stage, Stage::Rendezvous(_)) => return,
            Destination::Receive(matched) => transfer.len = matched.wanted(),
            Destination::Write(_) | Destination::Read(_) => {}
            Destination::Hold(_) | Destination::Discard { .. } => transfer.len = 0,
        }
        peers.note_work();
        if transfer.len == 0 {
            self.arrive(peers, token);
        } else if !self.start_copy(peers, token) {
            self.ask_for_frames(peers, token);
        }
    }

    /// Starts a direct copy for a rendezvous transfer, if the peer's offer allows one.
    pub(super) fn start_copy(&mut self, peers: &mut Peers<impl Lanes>, token: u32) -> bool {
        let transfer = &mut self.transfers[token as usize];
        let Stage::Rendezvous(offer) = &transfer.stage else { return false };
        let memory = |range: &CheckedRange| self.regions.memory(range.only_piece()?);
        let (local, direction) = match &transfer.destination {
            Destination::Receive(it) => (Some(it.buffer.slice(0, transfer.len)), Direction::Pull),
            Destination::Write(range) => (memory(range), Direction::Pull),
            Destination::Read(range) => (memory(range), Direction::Push),
            Destination::Hold(_) | Destination::Discard { .. } => return false,
        };
        let offer = peers.get(transfer.peer).and_then(|peer| peer.strip_offer(offer));
        let is_started = local.zip(offer).is_some_and(|(local, offer)| {
            !(offer.is_empty() || local.is_empty())
                && peers.network().copy(transfer.peer, token, &local, offer, direction)
        });
        if is_started {
            transfer.enter(peers, Stage::Copying);
        }
        is_started
    }

    pub(super) fn is_copying(&self, token: u32) -> bool {
        self.transfers.get(token as usize).is_some_and(|it| matches!(it.stage, Stage::Copying))
    }

    /// A direct copy has ended.
    pub fn copied(&mut self, peers: &mut Peers<impl Lanes>, token: u32, outcome: Outcome) {
        let take = |it: &mut Transfer| std::mem::take(&mut it.has_late_copy);
        let was_late = self.transfers.get_mut(token as usize).is_some_and(take);
        if !self.is_copying(token) {
            return;
        }
        let Transfer { peer, answer, destination, .. } = &self.transfers[token as usize];
        let request = (*peer, answer.unwrap_or(0));
        match (outcome, destination) {
            (_, Destination::Read(range)) if was_late => {
                self.end_reply(peers, request, range);
                self.transfers.remove(token as usize);
            }
            _ if was_late => self.arrive(peers, token),
            (Outcome::Stalled, Destination::Read(range)) => {
                self.reply_with_bytes(peers, request, range, false);
                self.transfers[token as usize].has_late_copy = true;
            }
            (Outcome::Stalled, _) => {
                self.transfers[token as usize].has_late_copy = true;
                self.ask_for_frames(peers, token);
            }
            (Outcome::Done, _) => self.arrive(peers, token),
            (Outcome::Declined, _) => {
                let Transfer { peer, is_ordered, .. } = self.transfers[token as usize];
                if !is_ordered || self.restart_writes_from(peers, peer, token) {
                    self.ask_for_frames(peers, token);
                }
            }
        }
    }

    /// Moves the bytes as frames.
    pub(super) fn ask_for_frames(&mut self, peers: &mut Peers<impl Lanes>, token: u32) {
        let transfer = &mut self.transfers[token as usize];
        let (peer, id) = (transfer.peer, transfer.answer.unwrap_or(0));
        if let Destination::Read(range) = &mut transfer.destination {
            let range = std::mem::take(range);
            self.transfers.remove(token as usize);
            return self.reply(peers, peer, id, &range);
        }
        transfer.enter(peers, Stage::CtsSent);
        let (tag, data) = (transfer.len as u64, token.into());
        peers.signal(peer, Header { kind: kind::CTS, id, tag, data, ..Header::default() });
    }

    /// Every byte has come.
    pub(super) fn arrive(&mut self, peers: &mut Peers<impl Lanes>, token: u32) {
        let transfer = &mut self.transfers[token as usize];
        let id = transfer.peer;
        if transfer.has_late_copy {
            transfer.stage = Stage::Copying;
            return;
        }
        if transfer.early.is_some() || transfer.is_recalled {
            transfer.stage = Stage::Whole;
            return;
        }
        if let Destination::Hold(_) = transfer.destination {
            transfer.stage = Stage::Whole;
            if let Some(request) = transfer.answer.take_if(|_| !transfer.on_match) {
                peers.answer(id, request, Status::Done, Owed::Receipt);
            }
            return;
        }
        let Transfer { context, answer, destination, sender, is_ordered, .. } =
            self.transfers.remove(token as usize);
        match (destination, answer) {
            (Destination::Receive(matched), _) => {
                self.finish_receive(context, matched, Ok(sender.map(|name| *name)));
                answer.inspect(|&request| peers.answer(id, request, Status::Done, Owed::Receipt));
            }
            (Destination::Write(range) | Destination::Read(range), Some(request)) => {
                self.finish_access(peers, (id, request), &range, None)
            }
            (Destination::Discard { status, owed }, Some(request)) => {
                peers.answer(id, request, status, owed)
            }
            _ => {}
        }
        if is_ordered {
            self.unqueue_write(peers, id, token);
        }
    }

    pub(super) fn finish_receive(
        &self,
        context: u16,
        matched: Matched,
        result: Result<Option<Name>>,
    ) {
        if let Some((mut state, key)) = self.contexts.lock(context) {
            state.finish(Some(key), matched, result);
        }
    }
}
