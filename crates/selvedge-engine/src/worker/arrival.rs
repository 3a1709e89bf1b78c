//! Bytes on their way to their place: a receive, a region or a holding buffer.
//!
//! The side whose memory is being filled or served always drives. It copies directly if the peer made
//! an offer that the transport can use, and otherwise asks for frames.

use selvedge_memory::{Buffer, Target};
use selvedge_protocol::Name;
use selvedge_protocol::frame::{Header, Status, kind};
use selvedge_transport::{Direction, Event, Fault, LinkId, Outcome, Transport};

use super::Worker;
use super::inbound::{Cursor, read_into};
use super::journal::Phase;
use super::parcel::Then;
use super::serve::Grant;
use super::table::Keyed;
use crate::bytes::Bytes;
use crate::receive::{Matched, NOWHERE, Place};
use crate::staging::{self, Taken};
use crate::{Error, Result};

/// The link of an arrival that needs nothing more from it.
const NO_LINK: LinkId = LinkId::MAX;

pub(super) enum Stage {
    /// The bytes are with the peer, who made this offer.
    Announced(Bytes),
    /// The rest of the frame brings them.
    Attached,
    /// `DATA` frames will bring them.
    Cleared,
    Copying,
    /// They are all in the holding buffer.
    Whole,
    /// They will never come.
    Lost(Error),
}

pub(super) enum Goal {
    /// An unexpected message, with room for it unless it was only announced.
    Hold(Bytes),
    Receive(Matched),
    Write(Grant),
    /// The one case in which the bytes go to the peer.
    Read(Grant),
    /// Nothing is kept. If it was a one-sided request, it counts as being served.
    Discard(Status, Then),
}

pub(super) struct Arrival {
    pub link: LinkId,
    pub context: u16,
    /// The peer's request, if it is owed `DONE`, and whether that must wait for a match.
    pub answer: Option<u32>,
    pub on_match: bool,
    /// Bytes that frames or a copy are to bring, and how many have come.
    pub len: usize,
    pub got: usize,
    pub stage: Stage,
    pub goal: Goal,
    /// The sender, if strangers are reported.
    pub sender: Option<Box<Name>>,
    /// Where its receiver put a held message.
    pub place: Place,
    /// It is among its link's ordered writes.
    pub is_ordered: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum ArrivalKey {
    Link(LinkId),
    /// A link, and the peer's request.
    Answer(LinkId, u32),
    Region(u64),
}

impl Keyed for Arrival {
    type Key = ArrivalKey;

    fn keys(&self) -> impl Iterator<Item = ArrivalKey> {
        let grant = if let Goal::Write(grant) | Goal::Read(grant) = &self.goal {
            Some(grant)
        } else {
            None
        };
        let answer = self.answer.map(|id| ArrivalKey::Answer(self.link, id));
        let regions = grant.into_iter().flat_map(Grant::keys).map(ArrivalKey::Region);
        answer.into_iter().chain([ArrivalKey::Link(self.link)]).chain(regions)
    }
}

impl Arrival {
    #[inline]
    pub fn new(link: LinkId, header: &Header, len: usize, stage: Stage, goal: Goal) -> Self {
        let (context, answer) = (header.context, Some(header.id));
        Self {
            link,
            context,
            answer,
            on_match: false,
            len,
            got: 0,
            stage,
            goal,
            sender: None,
            place: NOWHERE,
            is_ordered: false,
        }
    }
}

impl<T: Transport> Worker<T> {
    /// Checks that a `DATA` frame is the next that we asked for.
    pub(super) fn expect_data(&self, link: LinkId, header: &Header) -> Result<(), Fault> {
        let fits = |arrival: &Arrival| {
            arrival.link == link
                && matches!(arrival.stage, Stage::Cleared)
                && header.tag == arrival.got as u64
                && header.len as usize <= arrival.len - arrival.got
        };
        self.arrivals.get(header.id as usize).is_some_and(fits).then_some(()).ok_or(Fault::Garbled)
    }

    /// Reads the `left` bytes that the frame still has, and says whether they had all come.
    pub(super) fn fill_arrival(&mut self, link: LinkId, token: u32, mut left: usize) -> bool {
        while left > 0 {
            let arrival = &mut self.arrivals[token as usize];
            let place = match &arrival.goal {
                Goal::Receive(matched) => Some((&matched.buffer, arrival.got)),
                Goal::Write(grant) => grant.place(arrival.got),
                _ => None,
            };
            let (wanted, Taken { count, placed }) = if let Some(place) =
                place.filter(|(b, at)| *at < b.len())
            {
                let wanted = left.min(place.0.len() - place.1);
                (wanted, read_into((&mut self.transport, &mut self.scratch), link, place, wanted))
            } else {
                let target = match &mut arrival.goal {
                    Goal::Hold(bytes) => Target::from(&mut bytes[arrival.got..]),
                    _ => Target::from(&mut self.scratch[..]).take(left),
                };
                (target.len(), Taken { count: self.transport.read(link, target), placed: true })
            };
            arrival.got += count;
            left -= count;
            if !placed {
                self.divert_with(token, Status::Failed, staging::FAILED);
            }
            if count < wanted {
                self.links[link as usize].cursor = Cursor::Arrival { token, left };
                return false;
            }
        }
        let arrival = &self.arrivals[token as usize];
        if arrival.got == arrival.len {
            self.arrive(token);
        }
        true
    }

    /// Sets about getting an announced arrival's bytes, now that they have a place.
    pub(super) fn fetch(&mut self, token: u32) {
        let arrival = &mut self.arrivals[token as usize];
        match &arrival.goal {
            _ if !matches!(arrival.stage, Stage::Announced(_)) => return,
            Goal::Receive(matched) => arrival.len = matched.wanted(),
            Goal::Write(_) | Goal::Read(_) => {}
            Goal::Hold(_) | Goal::Discard(..) => arrival.len = 0,
        }
        self.attention.has_work = true;
        if arrival.len == 0 {
            self.arrive(token);
        } else if !self.start_copy(token) {
            self.ask_for_frames(token);
        }
    }

    /// Starts a direct copy for an announced arrival, if the peer's offer allows one.
    pub(super) fn start_copy(&mut self, token: u32) -> bool {
        let arrival = &mut self.arrivals[token as usize];
        let (Stage::Announced(offer), Some(link)) =
            (&arrival.stage, self.links.get(arrival.link as usize))
        else {
            return false;
        };
        let offer = match &link.journal {
            None => Some(&offer[..]),
            Some(journal) => offer
                .strip_prefix(&journal.peer_connection.to_le_bytes())
                .filter(|_| journal.phase == Phase::Open),
        };
        let (local, direction): (Option<Buffer>, _) = match &arrival.goal {
            Goal::Receive(matched) => (Some(matched.buffer.slice(0, arrival.len)), Direction::Pull),
            Goal::Write(grant) => (grant.only_buffer(), Direction::Pull),
            Goal::Read(grant) => (grant.only_buffer(), Direction::Push),
            Goal::Hold(_) | Goal::Discard(..) => (None, Direction::Pull),
        };
        let is_started = local.zip(offer).is_some_and(|(local, offer)| {
            !(offer.is_empty() || local.is_empty())
                && self.transport.copy(arrival.link, token, &local, offer, direction)
        });
        if is_started
            && let Stage::Announced(offer) = std::mem::replace(&mut arrival.stage, Stage::Copying)
        {
            self.spares.give(offer);
        }
        is_started
    }

    pub(super) fn copied(&mut self, token: u32, outcome: Outcome) {
        match outcome {
            _ if !self
                .arrivals
                .get(token as usize)
                .is_some_and(|it| matches!(it.stage, Stage::Copying)) => {}
            Outcome::Done => self.arrive(token),
            Outcome::Declined => self.fall_back(token),
        }
    }

    /// Goes on without a direct copy that has ended unfinished.
    pub(super) fn fall_back(&mut self, token: u32) {
        let arrival = &self.arrivals[token as usize];
        if !arrival.is_ordered || self.restart_writes_from(arrival.link, token) {
            self.ask_for_frames(token);
        }
    }

    /// Moves the bytes as frames.
    fn ask_for_frames(&mut self, token: u32) {
        let arrival = &mut self.arrivals[token as usize];
        let (link, id) = (arrival.link, arrival.answer.unwrap_or(0));
        if let Goal::Read(grant) = &mut arrival.goal {
            let grant = std::mem::take(grant);
            self.arrivals.remove(token as usize);
            return self.reply(link, id, &grant);
        }
        if let Stage::Announced(offer) = std::mem::replace(&mut arrival.stage, Stage::Cleared) {
            self.spares.give(offer);
        }
        let (tag, data) = (arrival.len as u64, token.into());
        self.signal(
            link,
            Header { kind: kind::CLEAR, id, tag, data, ..Header::default() },
            Then::Nothing,
        );
    }

    /// Every byte has come.
    pub(super) fn arrive(&mut self, token: u32) {
        let arrival = &mut self.arrivals[token as usize];
        let link = arrival.link;
        if let Goal::Hold(_) = arrival.goal {
            arrival.stage = Stage::Whole;
            if let Some(id) = arrival.answer.take_if(|_| !arrival.on_match) {
                self.answer(link, id, Status::Done, Then::Nothing);
            }
            return;
        }
        let Arrival { context, answer, goal, sender, is_ordered, .. } =
            self.arrivals.remove(token as usize);
        match (goal, answer) {
            (Goal::Receive(matched), _) => {
                self.finish_receive(context, matched, Ok(sender.map(|name| *name)));
                answer
                    .into_iter()
                    .for_each(|id| self.answer(link, id, Status::Done, Then::Nothing));
            }
            (Goal::Write(grant) | Goal::Read(grant), Some(id)) => {
                self.finish_access(link, id, &grant, None)
            }
            (Goal::Discard(status, then), Some(id)) => self.answer(link, id, status, then),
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
        let is_held = |arrival: &&mut Arrival| matches!(arrival.goal, Goal::Hold(_));
        let Some(arrival) = self.arrivals.get_mut(token as usize).filter(is_held) else {
            return matched;
        };
        let goal = matched.map_or(Goal::Discard(Status::Done, Then::Nothing), Goal::Receive);
        let Goal::Hold(bytes) = std::mem::replace(&mut arrival.goal, goal) else { return None };
        let written = match &arrival.goal {
            Goal::Receive(matched) => {
                staging::write(&matched.buffer, 0, bytes[..arrival.got].into())
            }
            _ => Ok(0),
        };
        let context = arrival.context;
        match arrival.stage {
            _ if written.is_err() => self.divert_with(token, Status::Failed, staging::FAILED),
            Stage::Announced(_) => self.fetch(token),
            Stage::Whole => self.arrive(token),
            Stage::Lost(error) => self.fail_arrival(token, error),
            Stage::Attached | Stage::Cleared | Stage::Copying => {}
        }
        if let Some(mut state) = self.context(context).and_then(|c| c.receiver.state.lock().ok()) {
            state.spares.give(bytes);
        }
        self.arrivals.trim(1 << 16);
        None
    }

    fn fail_arrival(&mut self, token: u32, error: Error) {
        let Arrival { context, goal, .. } = self.arrivals.remove(token as usize);
        if let Goal::Receive(matched) = goal {
            self.finish_receive(context, matched, Err(error));
        }
    }

    /// Ends what was arriving on a closed link. A message that had come whole can still be received.
    pub(super) fn fail_arrivals(&mut self, link: LinkId, error: Error) {
        for token in self.arrivals.find(ArrivalKey::Link(link), usize::MAX) {
            let arrival = &mut self.arrivals[token as usize];
            (arrival.link, arrival.answer) = (NO_LINK, None);
            match (&arrival.goal, &arrival.stage) {
                (Goal::Hold(_), Stage::Whole) => {}
                // No receive may take a lost message. One that is claimed stays, and fails its receive.
                (Goal::Hold(_), _) => {
                    arrival.stage = Stage::Lost(error);
                    if self.unlist_held(token) {
                        self.arrivals.remove(token as usize);
                    }
                }
                _ => self.fail_arrival(token, error),
            }
        }
        self.arrivals.trim(1 << 16);
    }

    /// Takes a held message out of its receiver's queue, unless a receive or a claim has it already.
    pub(super) fn unlist_held(&self, token: u32) -> bool {
        let arrival = &self.arrivals[token as usize];
        self.context(arrival.context).is_some_and(|context| {
            let state = context.receiver.state.lock();
            state.is_ok_and(|mut state| state.drop_held(arrival.place, context.key, token))
        })
    }

    /// Takes an arrival's memory away from it at once. What is still to come is thrown away, and the
    /// peer hears `status`.
    pub(super) fn divert(&mut self, token: u32, status: Status) {
        self.divert_with(token, status, Error::Cancelled);
    }

    /// The same, with the error for its receive.
    pub(super) fn divert_with(&mut self, token: u32, status: Status, error: Error) {
        let arrival = &mut self.arrivals[token as usize];
        let then = match arrival.goal {
            Goal::Write(_) | Goal::Read(_) => Then::Answered,
            Goal::Discard(..) => return,
            Goal::Hold(_) | Goal::Receive(_) => Then::Nothing,
        };
        let goal = std::mem::replace(&mut arrival.goal, Goal::Discard(status, then));
        let (link, context) = (arrival.link, arrival.context);
        match arrival.stage {
            Stage::Attached | Stage::Cleared => {}
            Stage::Copying => {
                self.transport.cancel(link, token);
                self.events
                    .retain(|event| !matches!(*event, Event::Copied(other, _) if other == token));
                self.arrive(token);
            }
            Stage::Announced(_) | Stage::Whole | Stage::Lost(_) => self.arrive(token),
        }
        if let Goal::Receive(matched) = goal {
            self.finish_receive(context, matched, Err(error));
        }
    }
}
