//! Bytes on their way to their place: a receive, a region or a holding buffer.
//!
//! The side whose memory is being filled or served always drives. It copies directly if the peer made
//! an offer that the transport can use, and otherwise asks for frames.

use selvedge_memory::{Buffer, Target};
use selvedge_protocol::Name;
use selvedge_protocol::frame::{Header, Status, kind};
use selvedge_transport::{Direction, Event, Fault, LaneId, Lanes, Outcome};

use super::Worker;
use super::inbound::{Cursor, read_into};
use super::journal::Phase;
use super::outbound_frame::OnSent;
use super::serve::CheckedRange;
use super::table::Keyed;
use crate::bytes::Bytes;
use crate::receive::{Matched, NOWHERE, Place};
use crate::staging::{self, Taken};
use crate::{Error, Result};

/// The link of a transfer that needs nothing more from it.
const NO_LINK: LaneId = LaneId::MAX;

pub(super) enum Stage {
    /// The bytes are with the peer, who made this offer.
    Rendezvous(Bytes),
    /// The rest of the frame brings them.
    Attached,
    /// `DATA` frames will bring them.
    CtsSent,
    Copying,
    /// They are all in the holding buffer.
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
    /// Nothing is kept. If it was a one-sided request, it counts as being served.
    Discard(Status, OnSent),
}

pub(super) struct InboundTransfer {
    pub link: LaneId,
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
    /// It is among its link's ordered writes.
    pub is_ordered: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum TransferKey {
    Link(LaneId),
    /// A link, and the peer's request.
    Answer(LaneId, u32),
    Region(u64),
}

impl Keyed for InboundTransfer {
    type Key = TransferKey;

    fn keys(&self) -> impl Iterator<Item = TransferKey> {
        let range = if let Destination::Write(range) | Destination::Read(range) = &self.destination
        {
            Some(range)
        } else {
            None
        };
        let answer = self.answer.map(|id| TransferKey::Answer(self.link, id));
        let regions = range.into_iter().flat_map(CheckedRange::keys).map(TransferKey::Region);
        answer.into_iter().chain([TransferKey::Link(self.link)]).chain(regions)
    }
}

impl InboundTransfer {
    #[inline]
    pub fn new(
        link: LaneId,
        header: &Header,
        len: usize,
        stage: Stage,
        destination: Destination,
    ) -> Self {
        let (context, answer) = (header.context, Some(header.id));
        Self {
            link,
            context,
            answer,
            on_match: false,
            len,
            got: 0,
            stage,
            destination,
            sender: None,
            place: NOWHERE,
            is_ordered: false,
        }
    }
}

impl<T: Lanes> Worker<T> {
    /// Checks that a `DATA` frame is the next that we asked for.
    pub(super) fn expect_data(&self, link: LaneId, header: &Header) -> Result<(), Fault> {
        let fits = |transfer: &InboundTransfer| {
            transfer.link == link
                && matches!(transfer.stage, Stage::CtsSent)
                && header.tag == transfer.got as u64
                && header.len as usize <= transfer.len - transfer.got
        };
        self.transfers
            .get(header.id as usize)
            .is_some_and(fits)
            .then_some(())
            .ok_or(Fault::ProtocolViolation)
    }

    /// Reads the `left` bytes that the frame still has, and says whether they had all come.
    pub(super) fn fill_transfer(&mut self, link: LaneId, token: u32, mut left: usize) -> bool {
        while left > 0 {
            let transfer = &mut self.transfers[token as usize];
            let place = match &transfer.destination {
                Destination::Receive(matched) => Some((&matched.buffer, transfer.got)),
                Destination::Write(range) => range.place(transfer.got),
                _ => None,
            };
            let (wanted, Taken { count, placed }) = if let Some(place) =
                place.filter(|(b, at)| *at < b.len())
            {
                let wanted = left.min(place.0.len() - place.1);
                (wanted, read_into((&mut self.transport, &mut self.scratch), link, place, wanted))
            } else {
                let target = match &mut transfer.destination {
                    Destination::Hold(bytes) => Target::from(&mut bytes[transfer.got..]),
                    _ => Target::from(&mut self.scratch[..]).take(left),
                };
                (target.len(), Taken { count: self.transport.read(link, target), placed: true })
            };
            transfer.got += count;
            left -= count;
            if !placed {
                self.divert_with(token, Status::Failed, staging::FAILED);
            }
            if count < wanted {
                self.links[link as usize].cursor = Cursor::InboundTransfer { token, left };
                return false;
            }
        }
        let transfer = &self.transfers[token as usize];
        if transfer.got == transfer.len {
            self.arrive(token);
        }
        true
    }

    /// Sets about getting a rendezvous transfer's bytes, now that they have a place.
    pub(super) fn fetch(&mut self, token: u32) {
        let transfer = &mut self.transfers[token as usize];
        match &transfer.destination {
            _ if !matches!(transfer.stage, Stage::Rendezvous(_)) => return,
            Destination::Receive(matched) => transfer.len = matched.wanted(),
            Destination::Write(_) | Destination::Read(_) => {}
            Destination::Hold(_) | Destination::Discard(..) => transfer.len = 0,
        }
        self.attention.has_work = true;
        if transfer.len == 0 {
            self.arrive(token);
        } else if !self.start_copy(token) {
            self.ask_for_frames(token);
        }
    }

    /// Starts a direct copy for a rendezvous transfer, if the peer's offer allows one.
    pub(super) fn start_copy(&mut self, token: u32) -> bool {
        let transfer = &mut self.transfers[token as usize];
        let (Stage::Rendezvous(offer), Some(link)) =
            (&transfer.stage, self.links.get(transfer.link as usize))
        else {
            return false;
        };
        let offer = match &link.journal {
            None => Some(&offer[..]),
            Some(journal) => offer
                .strip_prefix(&journal.peer_connection.to_le_bytes())
                .filter(|_| journal.phase == Phase::Open),
        };
        let (local, direction): (Option<Buffer>, _) = match &transfer.destination {
            Destination::Receive(matched) => {
                (Some(matched.buffer.slice(0, transfer.len)), Direction::Pull)
            }
            Destination::Write(range) => (range.only_buffer(), Direction::Pull),
            Destination::Read(range) => (range.only_buffer(), Direction::Push),
            Destination::Hold(_) | Destination::Discard(..) => (None, Direction::Pull),
        };
        let is_started = local.zip(offer).is_some_and(|(local, offer)| {
            !(offer.is_empty() || local.is_empty())
                && self.transport.copy(transfer.link, token, &local, offer, direction)
        });
        if is_started
            && let Stage::Rendezvous(offer) = std::mem::replace(&mut transfer.stage, Stage::Copying)
        {
            self.buffer_pool.give(offer);
        }
        is_started
    }

    pub(super) fn copied(&mut self, token: u32, outcome: Outcome) {
        match outcome {
            _ if !self
                .transfers
                .get(token as usize)
                .is_some_and(|it| matches!(it.stage, Stage::Copying)) => {}
            Outcome::Done => self.arrive(token),
            Outcome::Declined => self.fall_back(token),
        }
    }

    /// Stops a direct copy, whose end may be among the events already.
    pub(super) fn cancel_copy(&mut self, link: LaneId, token: u32) {
        self.transport.cancel(link, token);
        self.events.retain(|event| !matches!(*event, Event::Copied(other, _) if other == token));
    }

    /// Goes on without a direct copy that has ended unfinished.
    pub(super) fn fall_back(&mut self, token: u32) {
        let transfer = &self.transfers[token as usize];
        if !transfer.is_ordered || self.restart_writes_from(transfer.link, token) {
            self.ask_for_frames(token);
        }
    }

    /// Moves the bytes as frames.
    fn ask_for_frames(&mut self, token: u32) {
        let transfer = &mut self.transfers[token as usize];
        let (link, id) = (transfer.link, transfer.answer.unwrap_or(0));
        if let Destination::Read(range) = &mut transfer.destination {
            let range = std::mem::take(range);
            self.transfers.remove(token as usize);
            return self.reply(link, id, &range);
        }
        if let Stage::Rendezvous(offer) = std::mem::replace(&mut transfer.stage, Stage::CtsSent) {
            self.buffer_pool.give(offer);
        }
        let (tag, data) = (transfer.len as u64, token.into());
        self.signal(
            link,
            Header { kind: kind::CTS, id, tag, data, ..Header::default() },
            OnSent::Nothing,
        );
    }

    /// Every byte has come.
    pub(super) fn arrive(&mut self, token: u32) {
        let transfer = &mut self.transfers[token as usize];
        let link = transfer.link;
        if let Destination::Hold(_) = transfer.destination {
            transfer.stage = Stage::Whole;
            if let Some(id) = transfer.answer.take_if(|_| !transfer.on_match) {
                self.answer(link, id, Status::Done, OnSent::Nothing);
            }
            return;
        }
        let InboundTransfer { context, answer, destination, sender, is_ordered, .. } =
            self.transfers.remove(token as usize);
        match (destination, answer) {
            (Destination::Receive(matched), _) => {
                self.finish_receive(context, matched, Ok(sender.map(|name| *name)));
                answer
                    .into_iter()
                    .for_each(|id| self.answer(link, id, Status::Done, OnSent::Nothing));
            }
            (Destination::Write(range) | Destination::Read(range), Some(id)) => {
                self.finish_access(link, id, &range, None)
            }
            (Destination::Discard(status, on_sent), Some(id)) => {
                self.answer(link, id, status, on_sent)
            }
            _ => {}
        }
        if is_ordered {
            self.unqueue_write(link, token);
        }
    }

    pub(super) fn finish_receive(
        &self,
        context: u16,
        matched: Matched,
        result: Result<Option<Name>>,
    ) {
        if let Some(context) = self.context(context)
            && let Ok(mut state) = context.receiver.state.lock()
        {
            state.finish(Some(context.key), matched, result);
        }
    }

    /// Gives a held message to a receive, or with none discards it.
    pub fn deliver(&mut self, token: u32, matched: Option<Matched>) -> Option<Matched> {
        let is_held =
            |transfer: &&mut InboundTransfer| matches!(transfer.destination, Destination::Hold(_));
        let Some(transfer) = self.transfers.get_mut(token as usize).filter(is_held) else {
            return matched;
        };
        let destination = matched
            .map_or(Destination::Discard(Status::Done, OnSent::Nothing), Destination::Receive);
        let Destination::Hold(bytes) = std::mem::replace(&mut transfer.destination, destination)
        else {
            return None;
        };
        let written = match &transfer.destination {
            Destination::Receive(matched) => {
                staging::write(&matched.buffer, 0, bytes[..transfer.got].into())
            }
            _ => Ok(0),
        };
        let context = transfer.context;
        match transfer.stage {
            _ if written.is_err() => self.divert_with(token, Status::Failed, staging::FAILED),
            Stage::Rendezvous(_) => self.fetch(token),
            Stage::Whole => self.arrive(token),
            Stage::Lost(error) => self.fail_transfer(token, error),
            Stage::Attached | Stage::CtsSent | Stage::Copying => {}
        }
        if let Some(mut state) = self.context(context).and_then(|c| c.receiver.state.lock().ok()) {
            state.buffer_pool.give(bytes);
        }
        self.transfers.trim(1 << 16);
        None
    }

    fn fail_transfer(&mut self, token: u32, error: Error) {
        let InboundTransfer { context, destination, .. } = self.transfers.remove(token as usize);
        if let Destination::Receive(matched) = destination {
            self.finish_receive(context, matched, Err(error));
        }
    }

    /// Ends what was arriving on a closed link. A message that had come whole can still be received.
    pub(super) fn fail_transfers(&mut self, link: LaneId, error: Error) {
        for token in self.transfers.find(TransferKey::Link(link), usize::MAX) {
            let transfer = &mut self.transfers[token as usize];
            (transfer.link, transfer.answer) = (NO_LINK, None);
            match (&transfer.destination, &transfer.stage) {
                (Destination::Hold(_), Stage::Whole) => {}
                // No receive may take a lost message. One that is claimed stays, and fails its receive.
                (Destination::Hold(_), _) => {
                    transfer.stage = Stage::Lost(error);
                    if self.unlist_held(token) {
                        self.transfers.remove(token as usize);
                    }
                }
                _ => self.fail_transfer(token, error),
            }
        }
        self.transfers.trim(1 << 16);
    }

    /// Takes a held message out of its receiver's queue, unless a receive or a claim has it already.
    pub(super) fn unlist_held(&self, token: u32) -> bool {
        let transfer = &self.transfers[token as usize];
        self.context(transfer.context).is_some_and(|context| {
            let state = context.receiver.state.lock();
            state.is_ok_and(|mut state| state.drop_held(transfer.place, context.key, token))
        })
    }

    /// Takes a transfer's memory away from it at once. What is still to come is thrown away, and the
    /// peer is sent `status`.
    pub(super) fn divert(&mut self, token: u32, status: Status) {
        self.divert_with(token, status, Error::Cancelled);
    }

    /// The same, with the error for its receive.
    pub(super) fn divert_with(&mut self, token: u32, status: Status, error: Error) {
        let transfer = &mut self.transfers[token as usize];
        let on_sent = match transfer.destination {
            Destination::Write(_) | Destination::Read(_) => OnSent::Answered,
            Destination::Discard(..) => return,
            Destination::Hold(_) | Destination::Receive(_) => OnSent::Nothing,
        };
        let destination =
            std::mem::replace(&mut transfer.destination, Destination::Discard(status, on_sent));
        let (link, context) = (transfer.link, transfer.context);
        match transfer.stage {
            Stage::Attached | Stage::CtsSent => {}
            Stage::Copying => {
                self.cancel_copy(link, token);
                self.arrive(token);
            }
            Stage::Rendezvous(_) | Stage::Whole | Stage::Lost(_) => self.arrive(token),
        }
        if let Destination::Receive(matched) = destination {
            self.finish_receive(context, matched, Err(error));
        }
    }
}
