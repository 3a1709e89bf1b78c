//! Reads and writes that the provider carries out by itself, on regions that their owner has granted.
//!
//! Each is checked against its grant here, so the provider never meets a wrong key, range or right.

use std::collections::{HashMap, VecDeque};

use selvedge_ffi::{FI_READ, FI_REMOTE_READ, FI_REMOTE_WRITE, FI_WRITE};
use selvedge_memory::{Buffer, Run, Segment};
use selvedge_protocol::frame::Span;
use selvedge_transport::{Access, Direction, Event, Fault, LaneId, Offer, Posting, Rights, Work};

use super::packets::PACKET;
use super::patience::{self, Wait};
use super::regions::Pinned;
use super::traffic::Traffic;
use super::transfer::Transfer;
use super::wire::Grant;

/// Set in the tokens of accesses. Those of the engine's copies are small.
pub const ACCESS: u32 = 1 << 31;
/// A region is asked for at this access, and now and then after it. One that is opened for a single transfer would
/// gain nothing, and its closing would wait for a round trip.
const ASKED_AT: (u32, u32) = (3, 1024);
/// The most grants that a lane holds, and the most keys whose accesses it counts.
const MOST_KEYS: usize = 4096;

struct Flight {
    token: u32,
    key: u64,
    /// The slot that its bytes pass through, and where they then go.
    slot: Option<(u32, Run)>,
    has_succeeded: bool,
}

/// One lane's.
#[derive(Default)]
pub struct Accesses {
    /// The peer grants its regions.
    pub are_possible: bool,
    grants: HashMap<u64, (Span, Grant)>,
    /// By key, how many have gone as frames.
    framed: HashMap<u64, u32>,
    /// Oldest first. One that has failed stays, so no later one completes.
    flights: VecDeque<Flight>,
    pub completed: u32,
    /// The lane has taken a message since `behind`, the count of packets that must arrive before the next access.
    pub follows_message: bool,
    behind: u32,
    refusal: Wait,
}

impl Accesses {
    pub fn is_granted(&self, key: u64) -> bool {
        self.grants.contains_key(&key)
    }

    /// See [`selvedge_transport::OneSided::wants_grant`].
    pub fn wants_grant(&mut self, key: u64) -> bool {
        if self.is_granted(key) || self.grants.len() >= MOST_KEYS {
            return false;
        }
        if self.framed.len() >= MOST_KEYS {
            self.framed.clear();
        }
        let count = self.framed.entry(key).or_default();
        *count = count.wrapping_add(1);
        *count == ASKED_AT.0 || *count >= ASKED_AT.1 && count.is_power_of_two()
    }

    /// Keeps a grant that was made on the lane whose other end has this `cookie`.
    pub fn take_grant(&mut self, cookie: u64, region: Span, grant: &[u8]) {
        let grant = Grant::decode(grant, region.len).filter(|it| it.cookie == cookie);
        if let Some(grant) = grant.filter(|_| self.grants.len() < MOST_KEYS) {
            self.framed.remove(&region.key);
            self.grants.insert(region.key, (region, grant));
        }
    }

    /// See [`selvedge_transport::OneSided::drop_grant`].
    pub fn drop_grant(&mut self, key: u64) -> bool {
        self.grants.remove(&key);
        self.flights.iter().all(|flight| flight.key != key || flight.has_succeeded)
    }

    /// The vendor's address and key for `len` bytes of an access, if its grant allows it.
    fn locate(&self, access: &Access<'_>, len: usize, way: Direction) -> Option<(u64, u64)> {
        let (region, Grant { base, key, rights, .. }) = self.grants.get(&access.key)?;
        let offset = access.address.checked_sub(region.address)?;
        let has_right = if way == Direction::Push { rights.write } else { rights.read };
        (has_right && offset.checked_add(len as u64)? <= region.len).then(|| (base + offset, *key))
    }

    /// The slots that it still holds.
    pub fn into_slots(self) -> impl Iterator<Item = u32> {
        self.flights.into_iter().filter_map(|flight| Some(flight.slot?.0))
    }
}

impl Traffic {
    /// See [`selvedge_transport::OneSided::expose`].
    pub fn expose(
        &mut self,
        lane: LaneId,
        key: u64,
        buffer: &Buffer,
        rights: Rights,
    ) -> Option<Offer> {
        let cookie = self.lane(lane)?.cookie;
        if !self.exposed.contains_key(&key) {
            let access = (u64::from(rights.read) * FI_REMOTE_READ)
                | (u64::from(rights.write) * FI_REMOTE_WRITE);
            // A region from address 0 stands for all memory.
            let &[piece @ Segment { address: 1.., .. }] = buffer.segments() else { return None };
            (access != 0 && !piece.is_device()).then_some(())?;
            self.exposed.insert(key, Pinned::of(&self.endpoint, piece, access)?);
        }
        let (base, key) = self.exposed[&key].remote()?;
        Grant { cookie, base, key, rights }.encode()
    }

    /// See [`selvedge_transport::OneSided::access`].
    pub fn access(&mut self, lane: LaneId, access: &Access<'_>) -> Posting {
        let (bytes, way) = match access.work {
            Work::Write(source) => (source, Direction::Push),
            Work::Read(target) => (target.as_source(), Direction::Pull),
            Work::Update(..) => return Posting::Declined,
        };
        let Some(state) = self.lanes.get_mut(lane) else { return Posting::Busy };
        let (accesses, len) = (&mut state.accesses, bytes.len());
        let remote = accesses.locate(access, len, way).filter(|_| len <= self.endpoint.max_size);
        let Some((remote, (peer, _))) = remote.zip(state.peer) else { return Posting::Declined };
        if std::mem::take(&mut accesses.follows_message) {
            accesses.behind = state.sent;
        }
        // Few providers keep a read or write behind a message.
        if state.fault.is_some() || (state.confirmed.wrapping_sub(accesses.behind) as i32) < 0 {
            self.confirm(lane);
            return Posting::Busy;
        }
        accesses.behind = state.confirmed;
        let (mut slot, address) = (None, bytes.as_ptr().expose_provenance());
        let pinned = if len <= PACKET {
            let Some(taken) = self.packets.take(&self.endpoint) else { return Posting::Declined };
            let result = match way {
                Direction::Push => {
                    self.packets.target(taken).copy_from(bytes);
                    Run::EMPTY
                }
                // SAFETY: the memory is ours until the access has completed, or its lane has let go.
                Direction::Pull => unsafe { Run::new(bytes.as_ptr(), len) },
            };
            slot = Some((taken, result));
            Some(Pinned::Packet(self.packets.locate(taken)))
        } else {
            let right = if way == Direction::Push { FI_WRITE } else { FI_READ };
            Pinned::of(&self.endpoint, Segment { address, len }, right)
        };
        let Some(pinned) = pinned else { return Posting::Declined };
        let token = ACCESS | self.last_access;
        let mut transfer = Transfer::between((lane, peer), token, (pinned, len), remote, way);
        let goes_on = transfer.post(&self.endpoint);
        if !transfer.is_posted {
            slot.inspect(|&(slot, _)| self.packets.give_back(slot));
            self.was_busy = true;
            let waits = goes_on && !accesses.refusal.is_over(patience::REFUSAL);
            return if waits { Posting::Busy } else { Posting::Declined };
        }
        accesses.refusal.end();
        accesses.flights.push_back(Flight { token, key: access.key, slot, has_succeeded: false });
        self.transfers.insert(token, transfer);
        self.last_access = (self.last_access + 1) % ACCESS;
        Posting::Posted(0)
    }

    /// The provider has ended the access `token`.
    pub fn accessed(&mut self, lane: LaneId, token: u32, has_succeeded: bool) {
        let Some(state) = self.lanes.get_mut(lane) else { return };
        let accesses = &mut state.accesses;
        let Some(flight) = accesses.flights.iter_mut().find(|it| it.token == token) else { return };
        if let Some((slot, result)) = flight.slot.take() {
            has_succeeded.then(|| result.target().copy_from(self.packets.source(slot)));
            self.packets.give_back(slot);
        }
        if !has_succeeded {
            let fault =
                if state.hung_up.is_some() { Fault::Closed } else { Fault::System(libc::EIO) };
            return self.fail(lane, fault);
        }
        flight.has_succeeded = true;
        let count = accesses.flights.iter().take_while(|it| it.has_succeeded).count();
        if count > 0 {
            accesses.flights.drain(..count);
            accesses.completed = accesses.completed.wrapping_add(count as u32);
            self.news.push((lane, Event::Accessed(lane, accesses.completed)));
        }
    }
}
