//! Making and ending a device endpoint's lanes. Whichever step fails, only that lane is touched.

use std::io;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use selvedge_transport::{Aftermath, Event, Fault, LaneId, Mark};
use zerocopy::IntoBytes;

use super::Preferences;
use super::access::Reach;
use super::batch::BATCH;
use super::buffers::Buffers;
use super::device_endpoint::DeviceEndpoint;
use super::inbox::Inbox;
use super::lane::{Lane, State};
use super::lane_address::{Half, LaneAddress, choose_gid};
use super::outbox::{DEPTH, INLINE, Outbox, packet_mark};
use crate::ffi;
use crate::objects::QueuePair;

/// Long enough for one retransmission.
const PROBE_LIMIT: Duration = Duration::from_secs(3);
/// The same for a port that did not answer the last one. It is probably on another fabric, and has many endpoints.
const SECOND_PROBE_LIMIT: Duration = Duration::from_millis(250);
/// How many of those are remembered.
const MOST_UNREACHABLE: usize = 1 << 16;
/// A device flushes a halted queue at once, unless the device itself has failed.
const FLUSH_LIMIT: Duration = Duration::from_millis(100);
/// A request can be stuck behind a send for which the peer has no buffer.
const CANCEL_LIMIT: Duration = Duration::from_secs(5);
/// Mellanox's, whose drivers report the packet that a queue pair expects next. Others may only repeat what was set.
const REPORTING_VENDOR: u32 = 0x02c9;

impl DeviceEndpoint {
    /// Makes our half of a lane, joins it to the peer's if that is known, and returns our lane address.
    pub fn open(
        &mut self,
        id: LaneId,
        (local, preferences, offered): (IpAddr, Preferences, Reach),
        peer: Option<&LaneAddress>,
    ) -> io::Result<Vec<u8>> {
        let context = self.buffers.device.domain().context();
        self.port.check_addresses(context);
        let gid = choose_gid(&self.port, local, peer)?;
        let depth = DEPTH.min(context.limits.max_qp_wr.max(1) as u32);
        // Inline data spares an adapter a read across the bus. Software gains nothing for the room it takes.
        let inline = if self.port.pci.is_some() { INLINE as u32 } else { 48 };
        let pair = QueuePair::new(self.buffers.queues.clone(), self.port.number, depth, inline)?;
        let mut half = Half::new(context, &self.port, gid, pair.number())?;
        half.prefer(preferences);
        half.lane_address.offer(offered);
        let lane_address = half.lane_address.as_bytes().to_vec();
        let mut lane = Lane {
            state: State::Proposed,
            outbox: Outbox::new(pair, id, depth),
            inbox: Inbox::EMPTY,
            own_slots: Vec::new(),
            is_attached: false,
            probed_at: Instant::now(),
            asked_back: None,
            drops_input: false,
            listed_readable: false,
            listed_holding: false,
            offers: Default::default(),
            largest_message: 0,
            half,
            reach: Reach::default(),
            first_received: 0,
        };
        let posted = self.buffers.add_own_receives(&lane.outbox.pair, depth, &mut lane.own_slots);
        let joined =
            posted.and_then(|()| peer.map_or(Ok(()), |peer| join(&mut lane, &self.buffers, peer)));
        self.lanes.insert(id, lane);
        joined.map(|()| lane_address)
    }

    /// Joins a proposed lane to the peer's half, and says whether packets are known to get through. Two
    /// hosts can each have an adapter and yet be on separate fabrics, and only a probe shows it.
    pub fn confirm(&mut self, id: LaneId, peer: &LaneAddress) -> io::Result<bool> {
        while self.poll_completions() == BATCH {}
        let lane = self.lanes.get(id).ok_or(io::ErrorKind::NotFound)?;
        if lane.state == State::Proposed {
            join(lane, &self.buffers, peer)?;
            // With the completion queue full of other lanes' work, the probe is left out.
            if self.buffers.sends >= self.buffers.most_sends {
                return Ok(true);
            }
            lane.probed_at = Instant::now();
            self.send(id, |lane, buffers| lane.outbox.probe(buffers));
            return self.confirm(id, peer);
        }
        let is_answered = lane.outbox.in_flight() == 0;
        if lane.state == State::Up
            && let Ok(mut unreachable) = self.buffers.device.unreachable.lock()
        {
            let limit =
                if unreachable.contains(&peer.gid) { SECOND_PROBE_LIMIT } else { PROBE_LIMIT };
            if is_answered {
                unreachable.remove(&peer.gid);
            }
            if is_answered || lane.probed_at.elapsed() < limit {
                return Ok(is_answered);
            }
            if unreachable.len() < MOST_UNREACHABLE {
                unreachable.insert(peer.gid);
            }
        }
        let (device, port) = (&self.port.device, self.port.number);
        let reason = format!(
            "RDMA packets from {device} port {port} do not reach the peer (FI_VERBS_DEVICE_NAME chooses the device)"
        );
        Err(io::Error::new(io::ErrorKind::HostUnreachable, reason))
    }

    /// The engine now knows of the lane, and can be told if it has failed meanwhile.
    pub fn attach(&mut self, id: LaneId) {
        let Some(lane) = self.lanes.get(id) else { return };
        lane.is_attached = true;
        self.failing.extend(matches!(lane.state, State::Failing(_)).then_some(id));
    }

    /// Stops a transfer.
    pub fn cancel(&mut self, id: LaneId, token: u32) {
        let Some(lane) = self.lanes.get(id) else { return };
        lane.outbox.cancel(token);
        lane.asked_back.get_or_insert_with(Instant::now);
        self.copied.retain(|ended| !matches!(ended.event, Event::Copied(other, _) if (ended.lane, other) == (id, token)));
    }

    /// See [`selvedge_transport::OneSided::recall_accesses`].
    pub fn recall_accesses(&mut self, id: LaneId) {
        let Some(lane) = self.lanes.get(id) else { return };
        lane.outbox.recall_accesses();
        lane.asked_back.get_or_insert_with(Instant::now);
    }

    /// See [`selvedge_transport::OneSided::has_let_go`].
    pub fn has_let_go(&mut self, id: LaneId) -> bool {
        let Some(since) = self.lanes.get(id).and_then(|lane| lane.asked_back) else { return true };
        while self.poll_completions() == BATCH {}
        if self.lanes.get(id).is_some_and(|lane| !lane.outbox.has_let_go()) {
            if !self.broken && since.elapsed() <= CANCEL_LIMIT {
                return false;
            }
            self.fail(id, Fault::Reset);
            self.halt(id);
        }
        self.lanes.get(id).into_iter().for_each(|lane| lane.asked_back = None);
        true
    }

    /// How far a stopped queue pair got with the peer's packets, or 0 if that is unknown or of no interest.
    fn received_mark(&self, lane: &Lane) -> Mark {
        let device = &self.buffers.device;
        let reports = self.port.pci.is_none()
            || device.domain().context().limits.vendor_id == REPORTING_VENDOR;
        if !reports || lane.half.lane_address.reach().rights == 0 {
            return 0;
        }
        // An adapter may have counted a packet that it then refused.
        device.events.read();
        let pair = Some(&lane.outbox.pair).filter(|pair| !pair.alarm.is_raised() && !self.broken);
        let next = pair.and_then(|pair| pair.next_packet().ok());
        next.map_or(0, |next| packet_mark(next.wrapping_sub(lane.first_received)))
    }

    /// Stops a queue pair and collects all its completions. mlx5 discards those of one that is
    /// destroyed, and the receive slots that they name would be lost. Only the device's event says that the
    /// last of those is on the queue.
    pub fn halt(&mut self, id: LaneId) {
        let Some(lane) = self.lanes.get(id).filter(|lane| lane.largest_message > 0) else { return };
        lane.outbox.abandon();
        if lane.outbox.pair.halt().is_ok() {
            lane.outbox.probe(&mut self.buffers);
            let (events, is_shared) =
                (self.buffers.device.events.clone(), self.buffers.is_shared());
            let is_adapter = self.port.pci.is_some();
            // This may be the service thread, so it cannot be left to read the event.
            let has_let_go = |lane: &Lane| {
                events.read();
                lane.outbox.pair.alarm.has_let_go() || !(is_adapter || events.tells_of_letting_go())
            };
            let is_flushed =
                |lane: &Lane| (!is_shared || has_let_go(lane)) && lane.outbox.in_flight() == 0;
            if !self.poll_until(id, FLUSH_LIMIT, is_flushed) {
                log::debug!("a halted queue pair was not flushed");
            }
            while self.poll_completions() == BATCH {}
        }
    }

    /// Says how its accesses ended, if it had come up.
    pub fn close(&mut self, id: LaneId) -> Option<Aftermath> {
        self.handle_batch();
        let lane = self.lanes.get(id)?;
        let running = std::mem::replace(&mut lane.state, State::Down) != State::Down;
        lane.drops_input = true;
        if running {
            self.halt(id);
        }
        self.copied.retain(|ended| ended.lane != id);
        self.suspects.remove(&id);
        let lane = self.lanes.remove(id)?;
        let aftermath = lane.is_attached.then(|| lane.outbox.aftermath(self.received_mark(&lane)));
        let Lane { outbox, mut inbox, offers, own_slots, .. } = *lane;
        outbox.destroy(&mut self.buffers);
        inbox.discard(&mut self.buffers);
        self.buffers.take_back(own_slots);
        drop(offers);
        for list in [&mut self.readable, &mut self.holding, &mut self.failing] {
            list.retain(|&listed| listed != id);
        }
        self.advance();
        aftermath
    }
}

fn join(lane: &mut Lane, buffers: &Buffers, peer: &LaneAddress) -> io::Result<()> {
    let route = lane.half.route(peer)?;
    (lane.outbox.packet_bits, lane.first_received) = (7 + route.mtu, route.first_received);
    lane.outbox.pair.connect(route)?;
    lane.reach = peer.reach();
    if buffers.device.domain().context().limits.atomic_cap == ffi::ATOMIC_NONE {
        lane.reach.rights &= !ffi::ACCESS_REMOTE_ATOMIC;
    }
    lane.largest_message = lane.half.largest_message(peer);
    lane.state = State::Up;
    Ok(())
}
