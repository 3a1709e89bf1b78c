//! Making and ending a device endpoint's links. Whichever step fails, only that link is touched.

use std::io;
use std::net::IpAddr;
use std::time::Duration;

use selvedge_transport::{Fault, LinkId};
use zerocopy::IntoBytes;

use super::device_endpoint::DeviceEndpoint;
use super::inbox::Inbox;
use super::link::{Link, State};
use super::link_address::{Half, LinkAddress, choose_gid};
use super::outbox::{DEPTH, INLINE, Outbox};
use crate::objects::QueuePair;

/// Long enough for one retransmission.
const PROBE_LIMIT: Duration = Duration::from_secs(3);
/// A device flushes a halted queue at once, unless the device itself has failed.
const FLUSH_LIMIT: Duration = Duration::from_millis(100);
/// A request can be stuck behind a send for which the peer has no buffer.
const CANCEL_LIMIT: Duration = Duration::from_secs(5);

impl DeviceEndpoint {
    /// Makes our half of a link, joins it to the peer's if that is known, and returns our link address.
    pub fn open(
        &mut self,
        id: LinkId,
        local: IpAddr,
        peer: Option<&LinkAddress>,
    ) -> io::Result<Vec<u8>> {
        self.close(id);
        let context = self.buffers.device.domain().context();
        self.port.check_addresses(context);
        let gid = choose_gid(&self.port, local, peer)?;
        let depth = DEPTH.min(context.limits.max_qp_wr.max(1) as u32);
        // Inline data spares an adapter a read across the bus. Software gains nothing for the room it takes.
        let inline = if self.port.pci.is_some() { INLINE as u32 } else { 48 };
        let pair = QueuePair::new(self.buffers.queues.clone(), self.port.number, depth, inline)?;
        let half = Half::new(context, self.port.number, gid, pair.number())?;
        let link_address = half.link_address.as_bytes().to_vec();
        let mut link = Link {
            state: State::Proposed,
            outbox: Outbox::new(pair, id, depth),
            inbox: Inbox::EMPTY,
            own_slots: Vec::new(),
            deaf: false,
            listed_readable: false,
            listed_holding: false,
            offers: Default::default(),
            largest_message: 0,
            half,
        };
        let equipped = self.buffers.equip(&link.outbox.pair, depth, &mut link.own_slots);
        let joined = equipped.and_then(|()| peer.map_or(Ok(()), |peer| join(&mut link, peer)));
        self.links.insert(id, link);
        joined.map(|()| link_address).inspect_err(|_| self.close(id))
    }

    /// Joins a proposed link to the peer's half, and checks that packets get through. Two hosts can
    /// each have an adapter and yet be on separate fabrics, and only a probe shows it.
    pub fn confirm(&mut self, id: LinkId, peer: &LinkAddress) -> io::Result<()> {
        let link = self.links.get(id).filter(|link| link.state == State::Proposed);
        join(link.ok_or(io::ErrorKind::NotFound)?, peer)?;
        while self.buffers.sends >= self.buffers.most_sends {
            if self.harvest() == 0 {
                return Ok(());
            }
        }
        self.send(id, |link, buffers| {
            link.outbox.probe(buffers);
            Some(())
        });
        let answered = self.wait(id, PROBE_LIMIT, |link| link.outbox.in_flight() == 0);
        if answered && self.links.get(id).is_some_and(|link| link.state == State::Up) {
            return Ok(());
        }
        let (device, port) = (&self.port.device, self.port.number);
        let reason = format!("RDMA packets from {device} port {port} do not reach the peer");
        Err(io::Error::new(io::ErrorKind::HostUnreachable, reason))
    }

    /// Stops a transfer, and waits until the device has let go of its memory.
    pub fn cancel(&mut self, id: LinkId, token: u32) {
        let Some(link) = self.links.get(id) else { return };
        link.outbox.cancel(token);
        self.copied.retain(|ended| (ended.link, ended.token) != (id, token));
        if !self.wait(id, CANCEL_LIMIT, |link| !link.outbox.is_cancelling()) {
            self.fail(id, Fault::TimedOut);
            self.halt(id);
        }
    }

    /// Stops a queue pair and collects all its completions. mlx5 discards those of one that is
    /// destroyed, and the receive slots that they name would be lost.
    pub fn halt(&mut self, id: LinkId) {
        let Some(link) = self.links.get(id).filter(|link| link.largest_message > 0) else { return };
        link.outbox.abandon();
        if link.outbox.pair.halt().is_ok() {
            link.outbox.probe(&mut self.buffers);
            if !self.wait(id, FLUSH_LIMIT, |link| link.outbox.in_flight() == 0) {
                log::debug!("a halted queue pair was not flushed");
            }
        }
    }

    pub fn close(&mut self, id: LinkId) {
        self.file();
        let Some(link) = self.links.get(id) else { return };
        let running = std::mem::replace(&mut link.state, State::Down) != State::Down;
        link.deaf = true;
        self.copied.retain(|ended| ended.link != id);
        if running {
            self.halt(id);
        }
        if let Some(link) = self.links.remove(id) {
            let Link { outbox, mut inbox, offers, own_slots, .. } = *link;
            outbox.destroy(&mut self.buffers);
            inbox.discard(&mut self.buffers);
            self.buffers.take_back(own_slots);
            drop(offers);
        }
        for list in [&mut self.readable, &mut self.holding, &mut self.failing] {
            list.retain(|&listed| listed != id);
        }
        self.advance();
    }
}

fn join(link: &mut Link, peer: &LinkAddress) -> io::Result<()> {
    link.outbox.pair.connect(link.half.route(peer)?)?;
    link.largest_message = link.half.largest_message(peer);
    link.state = State::Up;
    Ok(())
}
