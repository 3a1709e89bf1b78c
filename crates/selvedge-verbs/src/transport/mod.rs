//! Lanes over reliable connections.
//!
//! A lane's frames are a byte stream cut into sends, which land in a receive queue that the whole
//! endpoint shares. Each lane has a window; if many together run it dry, the device makes them wait.
//! Long buffers go by RDMA.

mod access;
mod batch;
mod buffers;
mod connect;
mod device_endpoint;
mod direct;
mod fast_path;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod inbox;
mod key;
mod lane;
mod lane_address;
mod loans;
mod loopback;
mod outage;
mod outbox;
mod partitions;
mod regions;
mod window;

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use access::Reach;
use buffers::Buffers;
use device_endpoint::DeviceEndpoint;
use direct::{Pinned, Transfer};
use key::Key;
use lane::{Lane, State};
use lane_address::LaneAddress;
pub use regions::{Atomics, Regions, Registration};
use rustix::event::epoll::EventFlags;
use selvedge_memory::{Access, Buffer, Source, Target};
use selvedge_transport::{
    Aftermath, Arrivals, Direction, Events, Fault, Header, LaneId, LaneLimits, LaneTable, Mark,
    Offer, OneSided, Posting, Rights, Role, Socket, Transport,
};

use crate::device::Device;
use crate::port::{Port, local_rank, port_for, ports};

/// How soon to look again whether a send queue has room for what waits.
const RETRY: Duration = Duration::from_millis(5);

/// What an endpoint asks of its connections.
#[derive(Clone, Copy, Debug, Default)]
pub struct Preferences {
    /// In place of the port's.
    pub traffic_class: Option<u8>,
    /// TCP or another port can take a connection's traffic over.
    pub has_spare: bool,
}

/// One endpoint's RDMA connections, all on one port.
#[derive(Default)]
pub struct Verbs {
    /// Opened with the first lane.
    endpoint: Option<Box<DeviceEndpoint>>,
    /// Those that broke. Their descriptors may still be watched, so they stay open.
    broken: Vec<DeviceEndpoint>,
    /// `None` means this rank's among the best.
    port: Option<Port>,
    preferences: Preferences,
    local_rank: usize,
    warned_of_pinning: bool,
    /// Those of the endpoint's domain, and what peers may do to them by this endpoint.
    regions: Option<(Arc<Regions>, Rights)>,
    aftermaths: LaneTable<Aftermath>,
}

impl Verbs {
    /// On `port`, or on one of the best. It touches no device until its first lane.
    pub fn new(
        port: Option<Port>,
        preferences: Preferences,
        regions: Option<(Arc<Regions>, Rights)>,
    ) -> Self {
        Self {
            port,
            preferences,
            regions,
            local_rank: local_rank().unwrap_or(0),
            ..Self::default()
        }
    }

    /// Opens the device now, so that a shortage is reported to the caller and not in the background.
    pub fn open_device(&mut self) -> io::Result<()> {
        self.opened().map(drop)
    }

    fn opened(&mut self) -> io::Result<&mut DeviceEndpoint> {
        let unused = self.endpoint.take_if(|it| it.broken && it.lanes.len() == 0);
        self.broken.extend(unused.map(|endpoint| *endpoint));
        match &mut self.endpoint {
            Some(it) if it.broken => Err(io::Error::other("the RDMA device has failed")),
            Some(endpoint) => Ok(endpoint),
            empty => {
                let dealt = || ports().map(|ports| port_for(self.local_rank, &ports).clone());
                let port = self.port.clone().map_or_else(dealt, Ok)?;
                let buffers = Buffers::new(Device::get(&port)?)?;
                log::info!("RDMA uses {} port {}", port.device, port.number);
                Ok(empty.insert(Box::new(DeviceEndpoint::new(port, buffers))))
            }
        }
    }

    #[inline(always)]
    fn lane(&mut self, id: LaneId) -> Option<(&mut Lane, &mut Buffers)> {
        let endpoint = self.endpoint.as_mut()?;
        Some((endpoint.lanes.get(id)?, &mut endpoint.buffers))
    }

    /// A buffer that cannot be registered is no error: its bytes go as frames.
    fn pin(&mut self, buffer: &Buffer, access: Access) -> Option<Pinned> {
        let pinned = Pinned::new(&self.endpoint.as_ref()?.flusher, buffer, access);
        let log_failure = |error: &io::Error| {
            let is_news = error.kind() == io::ErrorKind::OutOfMemory
                && !std::mem::replace(&mut self.warned_of_pinning, true);
            let (level, len) =
                (if is_news { log::Level::Warn } else { log::Level::Debug }, buffer.len());
            log::log!(level, "{len} bytes are copied, because they cannot be pinned: {error}");
        };
        pinned.inspect_err(log_failure).ok()
    }
}

impl OneSided for Verbs {
    fn offer(&mut self, id: LaneId, token: u32, buffer: &Buffer, way: Direction) -> Option<Offer> {
        let access = if way == Direction::Pull { Access::Read } else { Access::Write };
        let mut pinned = self.pin(buffer, access)?;
        let offer = |lane: &mut Lane, buffers: &mut Buffers| {
            let is_lent = !buffers.device.domain().has_windows()
                || pinned.lend(|piece, right| lane.outbox.loans.lend(buffers, piece, right));
            let offer = pinned.offer().filter(|_| is_lent);
            lane.offers.insert(token, pinned);
            lane.outbox.post_commands(buffers);
            offer
        };
        let offer = self.endpoint.as_mut()?.send(id, offer)?;
        if offer.is_none() {
            self.withdraw(id, token);
        }
        offer
    }

    fn withdraw(&mut self, id: LaneId, token: u32) {
        let Some(endpoint) = &mut self.endpoint else { return };
        let Some(lane) = endpoint.lanes.get(id) else { return };
        let Some(pinned) = lane.offers.remove(&token) else { return };
        pinned.finish();
        pinned.loans.into_iter().flatten().for_each(|key| lane.outbox.loans.recall(key));
        endpoint.send(id, |lane, buffers| lane.outbox.post_commands(buffers));
    }

    fn copy(
        &mut self,
        id: LaneId,
        token: u32,
        local: &Buffer,
        offer: &[u8],
        way: Direction,
    ) -> bool {
        let access = if way == Direction::Pull { Access::Write } else { Access::Read };
        let (Some(pinned), Some(endpoint)) = (self.pin(local, access), &mut self.endpoint) else {
            return false;
        };
        let started = endpoint.send(id, |lane, buffers| {
            let transfer = Transfer::new(token, pinned, offer, way, lane.largest_message);
            transfer.map(|transfer| lane.outbox.add_transfer(buffers, transfer))
        });
        started.flatten().is_some()
    }

    fn cancel(&mut self, id: LaneId, token: u32) {
        self.endpoint.iter_mut().for_each(|endpoint| endpoint.cancel(id, token));
    }

    fn is_one_sided(&mut self, id: LaneId, key: Option<u64>) -> bool {
        self.lane(id).is_some_and(|(lane, _)| lane.reach.rights != 0)
            && key.is_none_or(|key| Key(key).is_registered())
    }

    fn access(&mut self, id: LaneId, access: &selvedge_transport::Access<'_>) -> Posting {
        let Some(endpoint) = &mut self.endpoint else { return Posting::Busy };
        let regions = || self.regions.as_ref().map(|(regions, _)| &**regions);
        endpoint
            .send(id, |lane, buffers| lane.access(buffers, regions, access))
            .unwrap_or(Posting::Busy)
    }

    fn accessed(&mut self, id: LaneId) -> Option<u32> {
        self.endpoint.as_mut()?.retire_accesses(id)
    }

    fn recall_accesses(&mut self, id: LaneId) {
        self.endpoint.iter_mut().for_each(|endpoint| endpoint.recall_accesses(id));
    }

    fn has_let_go(&mut self, id: LaneId) -> bool {
        self.endpoint.as_mut().is_none_or(|endpoint| endpoint.has_let_go(id))
    }

    fn aftermath(&mut self, id: LaneId) -> Option<Aftermath> {
        self.aftermaths.remove(id).map(|aftermath| *aftermath)
    }
}

impl Transport for Verbs {
    fn open(&mut self, id: LaneId, socket: &Socket, theirs: Option<&[u8]>) -> io::Result<Vec<u8>> {
        let theirs = theirs.map(LaneAddress::decode).transpose()?;
        let local = socket.local.unwrap_or(Ipv4Addr::UNSPECIFIED.into());
        let (regions, preferences) = (self.regions.clone(), self.preferences);
        let endpoint = self.opened()?;
        let offered = regions.and_then(|(regions, rights)| {
            let space = regions.space_on(&endpoint.port, &endpoint.buffers.device)?;
            Some(Reach { space, rights: regions::access_flags(rights, true) })
        });
        endpoint.open(id, (local, preferences, offered.unwrap_or_default()), theirs.as_ref())
    }

    fn confirm(&mut self, id: LaneId, _: &Socket, theirs: &[u8]) -> io::Result<bool> {
        let theirs = LaneAddress::decode(theirs)?;
        self.opened()?.confirm(id, &theirs)
    }

    fn attach(&mut self, id: LaneId, _: &Socket, _: Role, _: bool) {
        self.endpoint.iter_mut().for_each(|endpoint| endpoint.attach(id));
    }

    fn limits(&self, _: LaneId) -> LaneLimits {
        LaneLimits {
            name: "verbs",
            eager_limit: 16 << 10,
            eager_if_room: 0,
            direct_from: 16 << 10,
            delivers_at_once: false,
            copies_in_order: true,
            needs_grants: false,
            is_stock: false,
        }
    }

    fn start(&mut self, id: LaneId, header: &Header, payload: &[Source<'_>]) -> Option<usize> {
        self.endpoint
            .as_mut()?
            .send(id, |lane, buffers| lane.outbox.start(buffers, header, payload))?
    }

    fn resume(&mut self, id: LaneId, payload: &[Source<'_>]) -> usize {
        let Some(endpoint) = &mut self.endpoint else { return 0 };
        endpoint.send(id, |lane, buffers| lane.outbox.resume(buffers, payload)).unwrap_or(0)
    }

    fn taken(&mut self, id: LaneId) -> Mark {
        self.lane(id).map_or(0, |(lane, _)| lane.outbox.taken())
    }

    fn departed(&mut self, id: LaneId) -> Mark {
        let Some(endpoint) = &mut self.endpoint else { return 0 };
        match endpoint.lanes.get(id) {
            Some(lane) if lane.outbox.is_all_signalled() => lane.outbox.confirmed(),
            _ => endpoint.signal(id),
        }
    }

    fn poll(&mut self, events: &mut Events) {
        self.endpoint.iter_mut().for_each(|endpoint| endpoint.poll(events));
    }

    fn header(&mut self, id: LaneId) -> Option<Header> {
        let endpoint = self.endpoint.as_mut()?;
        endpoint.handle_batch();
        endpoint.lanes.get(id)?.inbox.header(&mut endpoint.buffers).unwrap_or_else(|_| {
            endpoint.protocol_violation(id);
            None
        })
    }

    fn read(&mut self, id: LaneId, target: Target<'_>) -> usize {
        self.endpoint.iter_mut().for_each(|endpoint| endpoint.handle_batch());
        self.lane(id).map_or(0, |(lane, buffers)| lane.inbox.read(buffers, target))
    }

    fn finish(&mut self, id: LaneId, _: &mut Events) {
        self.endpoint.iter_mut().for_each(|endpoint| endpoint.finish(id));
    }

    fn close(&mut self, id: LaneId) {
        let aftermath = self.endpoint.as_mut().and_then(|endpoint| endpoint.close(id));
        aftermath.inspect(|&aftermath| self.aftermaths.insert(id, aftermath));
    }

    fn is_drained(&mut self) -> bool {
        let Some(endpoint) = self.endpoint.as_mut().filter(|it| it.buffers.sends > 0) else {
            return true;
        };
        let signal = |lane: &mut Lane, buffers: &mut Buffers| {
            lane.outbox.signal(buffers);
            lane.outbox.in_flight() == 0 && !lane.outbox.is_holding()
        };
        let ids = endpoint.lanes.ids().into_iter();
        ids.fold(true, |all, id| endpoint.send(id, signal).unwrap_or(true) & all)
    }

    fn arm(&mut self) -> bool {
        let Some(endpoint) = &mut self.endpoint else { return true };
        endpoint.sweep();
        let armed = endpoint.broken || endpoint.buffers.queues.arm().is_ok();
        if !armed || endpoint.poll_completions() > 0 {
            return false;
        }
        endpoint.end_stalled_lanes();
        endpoint.is_quiet()
    }

    fn wait_descriptors(&self) -> Vec<(BorrowedFd<'_>, EventFlags)> {
        let Some(DeviceEndpoint { buffers, .. }) = self.endpoint.as_deref() else {
            return Vec::new();
        };
        vec![
            (buffers.queues.wait_fd(), EventFlags::IN),
            (buffers.device.events.bell(), EventFlags::IN | EventFlags::ET),
        ]
    }

    fn woken(&mut self) {
        let all = self.broken.iter().chain(self.endpoint.as_deref());
        all.for_each(|endpoint| endpoint.buffers.queues.quiet());
    }

    fn hang_up(&mut self, id: LaneId) {
        self.endpoint.iter_mut().for_each(|endpoint| endpoint.fail(id, Fault::Closed));
    }

    fn next_timer(&self) -> Option<Instant> {
        let endpoint = self.endpoint.as_ref()?;
        let retry = (!endpoint.holding.is_empty()).then(|| Instant::now() + RETRY);
        endpoint.suspects.values().filter_map(|suspect| suspect.due).chain(retry).min()
    }

    fn poll_arrivals<'a>(&'a mut self, spare: &'a mut Arrivals) -> &'a mut Arrivals {
        self.endpoint.as_mut().map_or(spare, |endpoint| endpoint.poll_arrivals())
    }

    fn arrived(&mut self, id: LaneId, passed: usize) -> Source<'_> {
        self.endpoint.as_mut().map_or(Source::EMPTY, |endpoint| endpoint.arrived(id, passed))
    }

    fn start_frame(&mut self, id: LaneId, frame: Source<'_>, is_awaited: bool) -> Option<Mark> {
        let (lane, buffers) = self.lane(id).filter(|(lane, _)| lane.state == State::Up)?;
        lane.outbox.try_inline(buffers, frame, is_awaited)
    }
}
