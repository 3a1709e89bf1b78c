//! One connection, and the table of an endpoint's.

use std::time::Instant;

use foldhash::HashMap;
use selvedge_transport::{Fault, LaneId, LaneTable};

use super::access::Reach;
use super::direct::Pinned;
use super::inbox::Inbox;
use super::lane_address::Half;
use super::outbox::Outbox;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// The peer's lane address has not come.
    Proposed,
    Up,
    /// It is reported once the input that came before the fault has been delivered.
    Failing(Fault),
    Down,
}

/// Fields are dropped in order: the queue pair must go before the registrations that it uses.
pub struct Lane {
    pub state: State,
    pub outbox: Outbox,
    pub inbox: Inbox,
    /// Its own receive slots, on a device with no shared receive queue.
    pub own_slots: Vec<u32>,
    /// Its handshake has ended.
    pub is_attached: bool,
    pub probed_at: Instant,
    /// When the engine asked for memory that it has yet to get back.
    pub asked_back: Option<Instant>,
    /// Whatever still arrives is dropped.
    pub drops_input: bool,
    /// Whether it is on the endpoint's lists of lanes with input, and of lanes that wait for room.
    pub listed_readable: bool,
    pub listed_holding: bool,
    pub offers: HashMap<u32, Pinned>,
    /// Zero until it has been connected.
    pub largest_message: u32,
    pub half: Half,
    pub reach: Reach,
    /// The sequence number of the peer's first packet.
    pub first_received: u32,
}

#[derive(Default)]
pub struct Table {
    lanes: LaneTable<Lane>,
    /// A shared receive queue says only which queue pair a message came by.
    by_number: HashMap<u32, LaneId>,
    /// Recent answers, each at its number's low bits. No reliable queue pair has the number 0.
    recent: [(u32, LaneId); 16],
}

impl Table {
    #[inline(always)]
    pub fn get(&mut self, id: LaneId) -> Option<&mut Lane> {
        self.lanes.get_mut(id)
    }

    #[inline(always)]
    pub fn with_number(&mut self, number: u32) -> Option<(LaneId, &mut Lane)> {
        let id = match self.recent[number as usize % self.recent.len()] {
            (recent, id) if recent == number => id,
            _ => self.look_up(number)?,
        };
        Some((id, self.get(id)?))
    }

    /// The same, if it has been asked for lately.
    #[inline(always)]
    pub fn recent(&mut self, number: u32) -> Option<(LaneId, &mut Lane)> {
        let (recent, id) = self.recent[number as usize % self.recent.len()];
        Some((id, (recent == number).then(|| self.get(id))??))
    }

    #[cold]
    fn look_up(&mut self, number: u32) -> Option<LaneId> {
        let id = *self.by_number.get(&number)?;
        self.recent[number as usize % self.recent.len()] = (number, id);
        Some(id)
    }

    pub fn insert(&mut self, id: LaneId, lane: Lane) {
        self.by_number.insert(lane.outbox.pair.number(), id);
        self.lanes.insert(id, lane);
    }

    pub fn remove(&mut self, id: LaneId) -> Option<Box<Lane>> {
        let lane = self.lanes.remove(id)?;
        self.by_number.remove(&lane.outbox.pair.number());
        self.recent = Default::default();
        Some(lane)
    }

    pub fn ids(&self) -> Vec<LaneId> {
        self.by_number.values().copied().collect()
    }

    pub fn len(&self) -> usize {
        self.by_number.len()
    }
}
