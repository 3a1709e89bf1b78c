//! The calls of the network and the engine, each handed to its lane.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use rustix::event::epoll::EventFlags;
use selvedge_memory::{Buffer, Source, Target};
use selvedge_protocol::handshake::SHM;

use super::{Lane, LaneAddress, Shm};
use crate::{
    Direction, Event, Events, Fault, FrameSink, Header, LaneId, LaneLimits, Mark, Offer, OneSided,
    Readiness, Role, Socket, Transport,
};

/// Up to this size, two copies through the pool beat a handshake and a system call, even for a message that
/// is unexpected and so needs a third.
const EAGER_LIMIT: usize = 64 << 10;
/// The same where the kernel's copy is slow, as long as the sender has nothing left to do once its call returns.
const EAGER_IF_ROOM: usize = 256 << 10;

fn no_memory_sent() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "it sent no shared memory")
}

impl OneSided for Shm {
    fn offer(&mut self, id: LaneId, token: u32, buffer: &Buffer, way: Direction) -> Option<Offer> {
        self.activate(id);
        let (lane, common) = self.lane(id)?;
        lane.offer(common, (id, token), buffer, way)
    }

    fn offer_spare(&mut self, id: LaneId, token: u32, buffer: &Buffer) -> Option<Offer> {
        self.activate(id);
        let (lane, common) = self.lane(id)?;
        lane.offer_spare(common, (id, token), buffer)
    }

    fn withdraw(&mut self, id: LaneId, token: u32) {
        self.lane(id).into_iter().for_each(|(lane, common)| lane.withdraw(common, token));
    }

    fn revoke(&mut self, id: LaneId) -> bool {
        self.lanes.get_mut(id).into_iter().for_each(Lane::revoke);
        true
    }

    fn copy(
        &mut self,
        id: LaneId,
        token: u32,
        local: &Buffer,
        offer: &[u8],
        way: Direction,
    ) -> bool {
        self.activate(id);
        self.lane(id).is_some_and(|(lane, common)| lane.copy(common, token, local, offer, way))
    }

    fn cancel(&mut self, id: LaneId, token: u32) {
        self.lanes.get_mut(id).into_iter().for_each(|lane| lane.cancel(token));
    }

    fn has_let_go(&mut self, id: LaneId) -> bool {
        self.closed.retain_mut(|(other, lane)| *other != id || !lane.has_let_go());
        self.closed.iter().all(|&(other, _)| other != id)
            && self.lanes.get_mut(id).is_none_or(Lane::has_let_go)
    }

    fn grant(&mut self, id: LaneId, buffer: &Buffer) -> Option<Offer> {
        self.lane(id).filter(|(_, common)| common.direct.is_allowed())?.0.grant(buffer)
    }

    fn read_granted(&mut self, id: LaneId, grant: &[u8], offset: u64, target: Target<'_>) -> bool {
        let lane = self.lane(id).filter(|(_, common)| common.direct.is_allowed());
        lane.is_some_and(|(lane, _)| lane.read_granted(grant, offset, target))
    }
}

impl Transport for Shm {
    fn prepare(&mut self, may_sleep: bool) {
        self.common.iter_mut().for_each(|common| common.may_sleep = may_sleep);
    }

    fn open(&mut self, id: LaneId, socket: &Socket, theirs: Option<&[u8]>) -> io::Result<Vec<u8>> {
        let common = self.common.as_ref().ok_or(io::ErrorKind::Unsupported)?;
        match (theirs.map(LaneAddress::decode), &socket.files[..]) {
            (None, _) => {}
            (Some(Some(theirs)), [pool]) => {
                let (parts, rings) = Lane::create_parts(theirs, pool)?;
                self.halves.insert(id, (parts, Some(rings)));
            }
            _ => return Err(no_memory_sent()),
        }
        Ok(common.lane_address(id))
    }

    /// Our pool, in which a peer reads our payloads and rings our doorbell, and from the acceptor the rings.
    fn files(&self, id: LaneId) -> Vec<BorrowedFd<'_>> {
        let rings = self.halves.get(&id).and_then(|(_, rings)| rings.as_ref());
        self.common.iter().map(|common| common.pool.file()).chain(rings).map(AsFd::as_fd).collect()
    }

    fn confirm(&mut self, id: LaneId, socket: &Socket, theirs: &[u8]) -> io::Result<bool> {
        let (Some(theirs), [pool, rings]) = (LaneAddress::decode(theirs), &socket.files[..]) else {
            return Err(no_memory_sent());
        };
        self.halves.insert(id, (Lane::map_parts(theirs, pool, rings)?, None));
        Ok(true)
    }

    fn attach(&mut self, id: LaneId, socket: &Socket, role: Role, is_own: bool) {
        let Some((parts, _)) = self.halves.remove(&id) else { return };
        let mut lane = Lane::new(parts, socket.descriptor.clone(), role, socket.pid.unwrap_or(0));
        lane.is_own = is_own;
        self.lanes.insert(id, lane);
        self.activate(id);
    }

    fn limits(&self, _: LaneId) -> LaneLimits {
        let copies_pay = self.common.as_ref().is_some_and(|common| common.direct.pays());
        LaneLimits {
            name: SHM,
            eager_limit: EAGER_LIMIT,
            eager_if_room: if copies_pay { 0 } else { EAGER_IF_ROOM },
            direct_from: if copies_pay { EAGER_LIMIT + 1 } else { usize::MAX },
            delivers_at_once: true,
            copies_in_order: true,
            needs_grants: false,
            is_stock: false,
        }
    }

    #[inline(always)]
    fn start(&mut self, id: LaneId, header: &Header, payload: &[Source<'_>]) -> Option<usize> {
        let (lane, common) = self.lane(id)?;
        lane.start(common, header, payload)
    }

    fn has_room(&mut self, id: LaneId, len: usize) -> bool {
        self.lane(id).is_some_and(|(lane, common)| lane.has_room(common, len))
    }

    fn resume(&mut self, id: LaneId, payload: &[Source<'_>]) -> usize {
        self.lane(id).map_or(0, |(lane, common)| lane.write(common, None, payload))
    }

    /// What a ring has taken has left, so the marks need not move.
    fn taken(&mut self, _: LaneId) -> Mark {
        0
    }

    fn departed(&mut self, _: LaneId) -> Mark {
        0
    }

    #[inline(always)]
    fn poll(&mut self, events: &mut Events) {
        self.poll_rings(events);
    }

    #[inline(always)]
    fn header(&mut self, id: LaneId) -> Option<Header> {
        self.lanes.get_mut(id)?.header()
    }

    #[inline(always)]
    fn read(&mut self, id: LaneId, target: Target<'_>) -> usize {
        let Some(lane) = self.lanes.get_mut(id) else { return 0 };
        lane.read(target)
    }

    #[inline(always)]
    fn finish(&mut self, id: LaneId, events: &mut Events) {
        let Some(lane) = self.lanes.get_mut(id) else { return };
        if lane.protocol_violation {
            return events.push_back(Event::Down(id, Fault::ProtocolViolation));
        }
        let has_hung_up = lane.hung_up;
        lane.finish();
        if has_hung_up && !lane.is_readable() {
            events.push_back(Event::Down(id, Fault::Closed));
        }
    }

    fn close(&mut self, id: LaneId) {
        self.halves.remove(&id);
        self.hot.retain(|&other| other != id);
        if let Some((mut lane, common)) = self.lanes.remove(id).zip(self.common.as_mut()) {
            lane.close(common, id);
            self.closed.extend((!lane.has_let_go()).then_some((id, lane)));
        }
    }

    fn is_drained(&mut self) -> bool {
        true
    }

    fn arm(&mut self) -> bool {
        self.fall_asleep()
    }

    fn on_socket(&mut self, id: LaneId, _: EventFlags, _: &mut Events) -> bool {
        self.lanes.get_mut(id).into_iter().for_each(Lane::drain_socket);
        self.activate(id);
        true
    }

    fn sweep(&mut self, is_forced: bool, _: &mut Events) {
        self.sweep_rings(is_forced);
    }

    fn next_timer(&self) -> Option<Instant> {
        self.recheck.into_iter().chain(self.next_look_at_gpu()).min()
    }

    #[inline(always)]
    fn poll_ready(&mut self) -> Readiness {
        self.find_ready_ring()
    }

    #[inline(always)]
    fn upcoming(&mut self, id: LaneId) -> Option<u8> {
        self.lanes.get(id)?.upcoming()
    }

    #[inline(always)]
    fn read_in_place_with<S: FrameSink>(&mut self, id: LaneId, sink: S) -> S::Outcome {
        let Some(lane) = self.lanes.get_mut(id) else { return S::Outcome::default() };
        sink.run(lane)
    }

    #[inline]
    fn keeps_input(&self, id: LaneId) -> bool {
        self.has(id)
    }

    #[inline]
    fn preview(&mut self, id: LaneId) -> Option<Header> {
        self.lanes.get(id)?.preview()
    }

    fn await_room(&mut self, id: LaneId) -> bool {
        self.lanes.get_mut(id).is_some_and(Lane::await_room)
    }

    #[inline(always)]
    fn note_lone_answer(&mut self, id: LaneId) {
        if let Some(lane) = self.lanes.get_mut(id).filter(|lane| lane.is_readable()) {
            lane.note_longer_turn();
        }
    }

    #[inline(always)]
    fn start_short(&mut self, id: LaneId, header: &Header, fill: impl FnOnce(Target<'_>)) -> bool {
        let Some(lane) = self.lanes.get_mut(id) else { return false };
        lane.start_short(header, fill)
    }

    #[inline(always)]
    fn start_whole(&mut self, id: LaneId, header: &Header, payload: Source<'_>) -> bool {
        let Some((lane, common)) = self.lane(id) else { return false };
        lane.start_whole(common, header, payload)
    }

    #[inline(never)]
    fn start_behind(
        &mut self,
        id: LaneId,
        header: &Header,
        lead: [u64; 3],
        body: Source<'_>,
    ) -> bool {
        let Some((lane, common)) = self.lane(id) else { return false };
        lane.start_behind(common, header, lead, body)
    }
}
