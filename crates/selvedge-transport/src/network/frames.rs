//! Hands each call to the kind of link that it is for.

use selvedge_memory::{Buffer, Source, Target};

use super::{Network, Slot};
use crate::tcp::{self, Tcp};
use crate::{Direction, Event, Events, Fault, Header, LinkId, Links, Mark, Offer, Transport};

impl Links for Network {
    #[inline(always)]
    fn start(&mut self, link: LinkId, header: &Header, payload: &[Source<'_>]) -> Option<usize> {
        match (self.slots.get_mut(link as usize), &mut self.shm) {
            (Some(Slot::Shm(ring)), Some(shm)) => ring.start(shm, header, payload),
            _ => self.start_elsewhere(link, *header, payload),
        }
    }

    fn resume(&mut self, link: LinkId, payload: &[Source<'_>]) -> usize {
        match (self.slots.get_mut(link as usize), &mut self.shm) {
            (Some(Slot::Shm(ring)), Some(shm)) => ring.write(shm, None, payload),
            (Some(Slot::Tcp(stream)), _) => {
                let taken = stream.resume(&mut self.tcp, payload);
                self.wrote(link);
                taken
            }
            (Some(&mut Slot::Carried { carrier, .. }), _) => {
                let taken = self.carriers[carrier].resume(link, payload);
                self.carried(carrier);
                taken
            }
            _ => 0,
        }
    }

    #[inline(always)]
    fn flush(&mut self) {
        if self.schedule.has_remote_links() {
            self.flush_remote();
        }
    }

    #[inline]
    fn taken(&mut self, link: LinkId) -> Mark {
        match self.slots.get_mut(link as usize) {
            Some(Slot::Tcp(stream)) => stream.taken(),
            Some(Slot::Carried { carrier, .. }) => self.carriers[*carrier].taken(link),
            _ => 0,
        }
    }

    #[inline]
    fn departed(&mut self, link: LinkId) -> Mark {
        match self.slots.get_mut(link as usize) {
            Some(Slot::Tcp(stream)) => {
                let departed = stream.departed();
                if departed != stream.taken()
                    && !std::mem::replace(&mut stream.listed.departing, true)
                {
                    self.departing.push(link);
                }
                departed
            }
            Some(Slot::Carried { carrier, .. }) => self.carriers[*carrier].departed(link),
            Some(&mut Slot::Down(departed)) => departed,
            _ => 0,
        }
    }

    #[inline(always)]
    fn poll(&mut self, events: &mut Events) {
        self.poll_everything(events);
    }

    #[inline(always)]
    fn header(&mut self, link: LinkId) -> Option<Header> {
        match self.slots.get_mut(link as usize)? {
            Slot::Shm(ring) => ring.header(),
            Slot::Tcp(stream) => stream.header(&mut self.tcp),
            Slot::Carried { carrier, .. } => self.carriers[*carrier].header(link),
            _ => None,
        }
    }

    #[inline(always)]
    fn read(&mut self, link: LinkId, target: Target<'_>) -> usize {
        match self.slots.get_mut(link as usize) {
            Some(Slot::Shm(ring)) => ring.read(target),
            _ => self.read_elsewhere(link, target),
        }
    }

    #[inline(always)]
    fn finish(&mut self, link: LinkId, events: &mut Events) {
        match self.slots.get_mut(link as usize) {
            Some(Slot::Shm(ring)) if !(ring.protocol_violation | ring.hung_up) => ring.finish(),
            _ => self.finish_elsewhere(link, events),
        }
    }

    fn offer(
        &mut self,
        link: LinkId,
        token: u32,
        buffer: &Buffer,
        direction: Direction,
    ) -> Option<Offer> {
        match self.slots.get_mut(link as usize)? {
            Slot::Shm(ring) => {
                let offer = ring.offer(self.shm.as_mut()?, (link, token), buffer, direction);
                self.heat_ring(link);
                offer
            }
            Slot::Carried { carrier, .. } => {
                self.carriers[*carrier].offer(link, token, buffer, direction)
            }
            _ => None,
        }
    }

    fn withdraw(&mut self, link: LinkId, token: u32) {
        match (self.slots.get_mut(link as usize), &mut self.shm) {
            (Some(Slot::Shm(ring)), Some(shm)) => ring.withdraw(shm, token),
            (Some(Slot::Carried { carrier, .. }), _) => {
                self.carriers[*carrier].withdraw(link, token)
            }
            _ => {}
        }
    }

    fn revoke(&mut self, link: LinkId) -> bool {
        match self.slots.get_mut(link as usize) {
            Some(Slot::Shm(ring)) => {
                ring.revoke();
                true
            }
            Some(Slot::Carried { carrier, .. }) => self.carriers[*carrier].revoke(link),
            _ => true,
        }
    }

    fn copy(
        &mut self,
        link: LinkId,
        token: u32,
        local: &Buffer,
        offer: &[u8],
        direction: Direction,
    ) -> bool {
        match (self.slots.get_mut(link as usize), &self.shm) {
            (Some(Slot::Shm(ring)), Some(shm)) => {
                let started = ring.copy(shm, token, local, offer, direction);
                self.heat_ring(link);
                started
            }
            (Some(Slot::Carried { carrier, .. }), _) => {
                self.carriers[*carrier].copy(link, token, local, offer, direction)
            }
            _ => false,
        }
    }

    fn cancel(&mut self, link: LinkId, token: u32) {
        match self.slots.get_mut(link as usize) {
            Some(Slot::Shm(ring)) => ring.cancel(token),
            Some(Slot::Carried { carrier, .. }) => self.carriers[*carrier].cancel(link, token),
            _ => {}
        }
    }

    fn close(&mut self, link: LinkId) {
        self.vacate(link);
        self.sessions.get_mut(link as usize).map(Option::take);
        self.early.retain(|event| !matches!(*event, Event::Down(other, _) if other == link));
        // A carrier can report a link whose handshake has meanwhile failed.
        if !self.free.contains(&link) {
            self.free.push(link);
        }
    }

    fn is_drained(&mut self) -> bool {
        let drained = |&link: &LinkId| match &self.slots[link as usize] {
            Slot::Tcp(stream) => stream.is_drained(),
            _ => true,
        };
        self.link_timer.0.iter().all(drained) && self.carriers.iter_mut().all(|c| c.is_drained())
    }

    fn arm(&mut self) -> bool {
        self.prepare_to_sleep()
    }
}

impl Network {
    #[inline(never)]
    fn start_elsewhere(
        &mut self,
        link: LinkId,
        header: Header,
        payload: &[Source<'_>],
    ) -> Option<usize> {
        match self.slots.get_mut(link as usize)? {
            &mut Slot::Carried { carrier, .. } => {
                let taken = self.carriers[carrier].start(link, &header, payload);
                self.carried(carrier);
                taken
            }
            _ => self.write_to_stream(link, |stream, tcp| stream.start(tcp, &header, payload))?,
        }
    }

    #[inline(always)]
    pub(super) fn write_to_stream<R>(
        &mut self,
        link: LinkId,
        write: impl FnOnce(&mut tcp::Link, &mut Tcp) -> R,
    ) -> Option<R> {
        let Some(Slot::Tcp(stream)) = self.slots.get_mut(link as usize) else { return None };
        let (result, listed) = (write(stream, &mut self.tcp), &stream.listed);
        let is_unlisted = !listed.is_timed || stream.has_output() && !listed.unflushed;
        if stream.blocked || is_unlisted || self.own_sockets.contains(&link) {
            self.wrote(link);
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
    fn read_elsewhere(&mut self, link: LinkId, target: Target<'_>) -> usize {
        match self.slots.get_mut(link as usize) {
            Some(Slot::Tcp(stream)) => stream.read(&mut self.tcp, target),
            Some(Slot::Carried { carrier, .. }) => self.carriers[*carrier].read(link, target),
            _ => 0,
        }
    }

    #[inline(never)]
    fn finish_elsewhere(&mut self, link: LinkId, events: &mut Events) {
        let fault = match self.slots.get_mut(link as usize) {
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
                return self.carriers[*carrier].finish(link, events);
            }
            _ => None,
        };
        if let Some(fault) = fault {
            self.take_down(link, fault, events);
        }
    }

    fn flush_remote(&mut self) {
        self.tcp.epoch = self.tcp.epoch.wrapping_add(1);
        if !self.unflushed.is_empty() {
            while let Some(link) = self.unflushed.pop() {
                if let Slot::Tcp(stream) = &mut self.slots[link as usize] {
                    stream.listed.unflushed = false;
                    stream.flush(&mut self.tcp);
                    self.wrote(link);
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
