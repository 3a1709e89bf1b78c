//! Hands each call to the kind of lane that it is for.

use selvedge_memory::{Buffer, Source, Target};

use super::{Network, Slot};
use crate::tcp::{self, Tcp};
use crate::{Direction, Event, Events, Fault, Header, LaneId, Lanes, Mark, Offer, Transport};

impl Transport for Network {
    #[inline(always)]
    fn start(&mut self, lane: LaneId, header: &Header, payload: &[Source<'_>]) -> Option<usize> {
        match (self.slots.get_mut(lane as usize), &mut self.shm) {
            (Some(Slot::Shm(ring)), Some(shm)) => ring.start(shm, header, payload),
            _ => self.start_elsewhere(lane, *header, payload),
        }
    }

    fn resume(&mut self, lane: LaneId, payload: &[Source<'_>]) -> usize {
        match (self.slots.get_mut(lane as usize), &mut self.shm) {
            (Some(Slot::Shm(ring)), Some(shm)) => ring.write(shm, None, payload),
            (Some(Slot::Tcp(stream)), _) => {
                let taken = stream.resume(&mut self.tcp, payload);
                self.wrote(lane);
                taken
            }
            (Some(&mut Slot::Carried { carrier, .. }), _) => {
                let taken = self.carriers[carrier].resume(lane, payload);
                self.carried(carrier);
                taken
            }
            _ => 0,
        }
    }

    #[inline(always)]
    fn flush(&mut self) {
        if self.schedule.has_remote_lanes() {
            self.flush_remote();
        }
    }

    #[inline]
    fn taken(&mut self, lane: LaneId) -> Mark {
        match self.slots.get_mut(lane as usize) {
            Some(Slot::Tcp(stream)) => stream.taken(),
            Some(Slot::Carried { carrier, .. }) => self.carriers[*carrier].taken(lane),
            _ => 0,
        }
    }

    #[inline]
    fn departed(&mut self, lane: LaneId) -> Mark {
        match self.slots.get_mut(lane as usize) {
            Some(Slot::Tcp(stream)) => {
                let departed = stream.departed();
                if departed != stream.taken()
                    && !std::mem::replace(&mut stream.listed.departing, true)
                {
                    self.departing.push(lane);
                }
                departed
            }
            Some(Slot::Carried { carrier, .. }) => self.carriers[*carrier].departed(lane),
            Some(&mut Slot::Down(departed)) => departed,
            _ => 0,
        }
    }

    #[inline(always)]
    fn poll(&mut self, events: &mut Events) {
        self.poll_everything(events);
    }

    #[inline(always)]
    fn header(&mut self, lane: LaneId) -> Option<Header> {
        match self.slots.get_mut(lane as usize)? {
            Slot::Shm(ring) => ring.header(),
            Slot::Tcp(stream) => stream.header(&mut self.tcp),
            Slot::Carried { carrier, .. } => self.carriers[*carrier].header(lane),
            _ => None,
        }
    }

    #[inline(always)]
    fn read(&mut self, lane: LaneId, target: Target<'_>) -> usize {
        match self.slots.get_mut(lane as usize) {
            Some(Slot::Shm(ring)) => ring.read(target),
            _ => self.read_elsewhere(lane, target),
        }
    }

    #[inline(always)]
    fn finish(&mut self, lane: LaneId, events: &mut Events) {
        match self.slots.get_mut(lane as usize) {
            Some(Slot::Shm(ring)) if !(ring.protocol_violation | ring.hung_up) => ring.finish(),
            _ => self.finish_elsewhere(lane, events),
        }
    }

    fn offer(
        &mut self,
        lane: LaneId,
        token: u32,
        buffer: &Buffer,
        direction: Direction,
    ) -> Option<Offer> {
        match self.slots.get_mut(lane as usize)? {
            Slot::Shm(ring) => {
                let offer = ring.offer(self.shm.as_mut()?, (lane, token), buffer, direction);
                self.heat_ring(lane);
                offer
            }
            Slot::Carried { carrier, .. } => {
                self.carriers[*carrier].offer(lane, token, buffer, direction)
            }
            _ => None,
        }
    }

    fn withdraw(&mut self, lane: LaneId, token: u32) {
        match (self.slots.get_mut(lane as usize), &mut self.shm) {
            (Some(Slot::Shm(ring)), Some(shm)) => ring.withdraw(shm, token),
            (Some(Slot::Carried { carrier, .. }), _) => {
                self.carriers[*carrier].withdraw(lane, token)
            }
            _ => {}
        }
    }

    fn revoke(&mut self, lane: LaneId) -> bool {
        match self.slots.get_mut(lane as usize) {
            Some(Slot::Shm(ring)) => {
                ring.revoke();
                true
            }
            Some(Slot::Carried { carrier, .. }) => self.carriers[*carrier].revoke(lane),
            _ => true,
        }
    }

    fn copy(
        &mut self,
        lane: LaneId,
        token: u32,
        local: &Buffer,
        offer: &[u8],
        direction: Direction,
    ) -> bool {
        match (self.slots.get_mut(lane as usize), &self.shm) {
            (Some(Slot::Shm(ring)), Some(shm)) => {
                let started = ring.copy(shm, token, local, offer, direction);
                self.heat_ring(lane);
                started
            }
            (Some(Slot::Carried { carrier, .. }), _) => {
                self.carriers[*carrier].copy(lane, token, local, offer, direction)
            }
            _ => false,
        }
    }

    fn cancel(&mut self, lane: LaneId, token: u32) {
        match self.slots.get_mut(lane as usize) {
            Some(Slot::Shm(ring)) => ring.cancel(token),
            Some(Slot::Carried { carrier, .. }) => self.carriers[*carrier].cancel(lane, token),
            _ => {}
        }
    }

    fn close(&mut self, lane: LaneId) {
        self.vacate(lane);
        self.sessions.get_mut(lane as usize).map(Option::take);
        self.early.retain(|event| !matches!(*event, Event::Down(other, _) if other == lane));
        // A carrier can report a lane whose handshake has meanwhile failed.
        if !self.free.contains(&lane) {
            self.free.push(lane);
        }
    }

    fn is_drained(&mut self) -> bool {
        let drained = |&lane: &LaneId| match &self.slots[lane as usize] {
            Slot::Tcp(stream) => stream.is_drained(),
            _ => true,
        };
        self.lane_timer.0.iter().all(drained) && self.carriers.iter_mut().all(|c| c.is_drained())
    }

    fn arm(&mut self) -> bool {
        self.prepare_to_sleep()
    }
}

impl Network {
    #[inline(never)]
    fn start_elsewhere(
        &mut self,
        lane: LaneId,
        header: Header,
        payload: &[Source<'_>],
    ) -> Option<usize> {
        match self.slots.get_mut(lane as usize)? {
            &mut Slot::Carried { carrier, .. } => {
                let taken = self.carriers[carrier].start(lane, &header, payload);
                self.carried(carrier);
                taken
            }
            _ => self.write_to_stream(lane, |stream, tcp| stream.start(tcp, &header, payload))?,
        }
    }

    #[inline(always)]
    pub(super) fn write_to_stream<R>(
        &mut self,
        lane: LaneId,
        write: impl FnOnce(&mut tcp::Lane, &mut Tcp) -> R,
    ) -> Option<R> {
        let Some(Slot::Tcp(stream)) = self.slots.get_mut(lane as usize) else { return None };
        let (result, listed) = (write(stream, &mut self.tcp), &stream.listed);
        let is_unlisted = !listed.is_timed || stream.has_output() && !listed.unflushed;
        if stream.blocked || is_unlisted || self.own_sockets.contains(&lane) {
            self.wrote(lane);
        }
        Some(result)
    }

    /// After a write to a carrier: makes sure that what it kept is sent if the program stops polling.
    #[inline(always)]
    fn carried(&mut self, carrier: usize) {
        if !self.reminded && self.carriers[carrier].holds_output() {
            self.remind();
        }
    }

    #[inline(never)]
    fn read_elsewhere(&mut self, lane: LaneId, target: Target<'_>) -> usize {
        match self.slots.get_mut(lane as usize) {
            Some(Slot::Tcp(stream)) => stream.read(&mut self.tcp, target),
            Some(Slot::Carried { carrier, .. }) => self.carriers[*carrier].read(lane, target),
            _ => 0,
        }
    }

    #[inline(never)]
    fn finish_elsewhere(&mut self, lane: LaneId, events: &mut Events) {
        let fault = match self.slots.get_mut(lane as usize) {
            Some(Slot::Shm(ring)) if ring.protocol_violation => Some(Fault::ProtocolViolation),
            Some(Slot::Shm(ring)) => {
                ring.finish();
                (!ring.is_readable()).then_some(Fault::Closed)
            }
            Some(Slot::Tcp(stream)) => {
                stream.finish(&mut self.tcp);
                stream.fault
            }
            Some(Slot::Carried { carrier, .. }) => {
                return self.carriers[*carrier].finish(lane, events);
            }
            _ => None,
        };
        if let Some(fault) = fault {
            self.take_down(lane, fault, events);
        }
    }

    fn flush_remote(&mut self) {
        self.tcp.epoch = self.tcp.epoch.wrapping_add(1);
        if !self.unflushed.is_empty() {
            while let Some(lane) = self.unflushed.pop() {
                if let Slot::Tcp(stream) = &mut self.slots[lane as usize] {
                    stream.listed.unflushed = false;
                    stream.flush(&mut self.tcp);
                    self.wrote(lane);
                }
            }
            if let Some(registration) = self.registration.as_ref().filter(|_| !self.reminded) {
                registration.withdraw();
            }
        }
        if self.schedule.carried > 0 {
            self.carriers.iter_mut().for_each(|carrier| carrier.flush());
        }
    }
}
