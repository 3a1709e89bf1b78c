//! Lanes over reliable connections.
//!
//! A lane's frames are a byte stream cut into sends, which land in a receive queue that the whole
//! endpoint shares. When that runs dry, the device makes senders wait. Long buffers go by RDMA.

mod buffers;
mod connect;
mod device_endpoint;
mod direct;
mod fast_path;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod inbox;
mod lane;
mod lane_address;
mod outbox;

use std::io;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;

use selvedge_memory::{Access, Buffer, Source, Target};
use selvedge_transport::{
    Carrier, Direction, Events, Fault, Header, LaneId, LaneLimits, Mark, Offer, Readiness,
    Transport,
};

use crate::device::Device;
use crate::port::{Port, ports};
use buffers::Buffers;
use device_endpoint::DeviceEndpoint;
use direct::{Pinned, Transfer};
use lane::State;
use lane_address::LaneAddress;

/// One endpoint's RDMA connections, all on one port.
#[derive(Default)]
pub struct VerbsCarrier {
    device_endpoint: Option<Box<DeviceEndpoint>>,
    /// Device endpoints that broke. Their descriptors may still be watched, so they stay open.
    wrecks: Vec<DeviceEndpoint>,
    /// `None` means the best one.
    port: Option<Port>,
    warned_of_pinning: bool,
}

impl VerbsCarrier {
    /// The name in the handshake, in statistics and in `SELVEDGE_TRANSPORTS`.
    pub const NAME: &str = "verbs";

    /// A carrier on `port`, or on the best one. It touches no device until its first lane.
    pub fn new(port: Option<Port>) -> Self {
        Self { port, ..Self::default() }
    }

    /// Opens the device now, so that a shortage is reported to the caller and not in the background.
    pub fn open(&mut self) -> io::Result<()> {
        self.device_endpoint().map(drop)
    }

    fn device_endpoint(&mut self) -> io::Result<&mut DeviceEndpoint> {
        let wreck = self
            .device_endpoint
            .take_if(|device_endpoint| device_endpoint.broken && device_endpoint.lanes.len() == 0);
        self.wrecks.extend(wreck.map(|device_endpoint| *device_endpoint));
        match &mut self.device_endpoint {
            Some(device_endpoint) if device_endpoint.broken => {
                Err(io::Error::other("the RDMA device has failed"))
            }
            Some(device_endpoint) => Ok(device_endpoint),
            empty => {
                let port =
                    self.port.clone().map_or_else(|| ports().map(|mut p| p.remove(0)), Ok)?;
                let buffers = Buffers::new(Device::get(&port.device)?)?;
                log::info!("RDMA uses {} port {}", port.device, port.number);
                Ok(empty.insert(Box::new(DeviceEndpoint::new(port, buffers))))
            }
        }
    }

    /// A buffer that cannot be registered is no error: its bytes go as frames.
    fn pin(&mut self, buffer: &Buffer, access: Access) -> Option<Pinned> {
        let error =
            match Pinned::new(&self.device_endpoint.as_ref()?.buffers.device, buffer, access) {
                Ok(pinned) => return Some(pinned),
                Err(error) => error,
            };
        let news = error.kind() == io::ErrorKind::OutOfMemory
            && !std::mem::replace(&mut self.warned_of_pinning, true);
        let level = if news { log::Level::Warn } else { log::Level::Debug };
        log::log!(
            level,
            "{} bytes are copied, because they cannot be pinned: {error}",
            buffer.len()
        );
        None
    }
}

impl Carrier for VerbsCarrier {
    fn limits(&self) -> LaneLimits {
        LaneLimits {
            name: Self::NAME,
            eager_limit: 16 << 10,
            direct_from: 16 << 10,
            delivers_at_once: false,
            copies_in_order: true,
        }
    }

    fn propose(&mut self, lane: LaneId, local: SocketAddr) -> io::Result<Vec<u8>> {
        self.device_endpoint()?.open(lane, local.ip(), None)
    }

    fn answer(
        &mut self,
        lane: LaneId,
        local: SocketAddr,
        lane_address: &[u8],
    ) -> io::Result<Vec<u8>> {
        let lane_address = LaneAddress::decode(lane_address)?;
        self.device_endpoint()?.open(lane, local.ip(), Some(&lane_address))
    }

    fn confirm(&mut self, lane: LaneId, lane_address: &[u8]) -> io::Result<()> {
        let confirmed = LaneAddress::decode(lane_address)
            .and_then(|lane_address| self.device_endpoint()?.confirm(lane, &lane_address));
        confirmed.inspect_err(|_| self.close(lane))
    }

    fn hang_up(&mut self, lane: LaneId) {
        if let Some(device_endpoint) = &mut self.device_endpoint {
            device_endpoint.fail(lane, Fault::Closed);
        }
    }

    fn poll_ready(&mut self) -> Readiness {
        self.device_endpoint
            .as_mut()
            .map_or(Readiness::Quiet, |device_endpoint| device_endpoint.poll_ready())
    }

    fn arrived(&mut self, lane: LaneId, passed: usize) -> Source<'_> {
        self.device_endpoint
            .as_mut()
            .map_or(Source::EMPTY, |device_endpoint| device_endpoint.arrived(lane, passed))
    }

    fn send_short(&mut self, lane: LaneId, frame: Source<'_>, is_awaited: bool) -> bool {
        let Some(device_endpoint) = &mut self.device_endpoint else { return false };
        let Some(lane) = device_endpoint.lanes.get(lane).filter(|lane| lane.state == State::Up)
        else {
            return false;
        };
        lane.outbox.takes_inline(&device_endpoint.buffers, frame.len())
            && lane.outbox.send_inline(
                &mut device_endpoint.buffers,
                frame,
                u32::from(is_awaited) * crate::ffi::SEND_SIGNALED,
            )
    }

    fn holds_output(&self) -> bool {
        self.device_endpoint
            .as_ref()
            .is_some_and(|device_endpoint| !device_endpoint.holding.is_empty())
    }

    fn wait_descriptors(&self) -> Vec<BorrowedFd<'_>> {
        self.device_endpoint
            .iter()
            .map(|device_endpoint| device_endpoint.buffers.queues.wait_fd())
            .collect()
    }

    fn woken(&mut self) {
        for device_endpoint in self.wrecks.iter().chain(self.device_endpoint.as_deref()) {
            device_endpoint.buffers.queues.quiet();
        }
    }
}

impl Transport for VerbsCarrier {
    fn start(&mut self, lane: LaneId, header: &Header, payload: &[Source<'_>]) -> Option<usize> {
        self.device_endpoint
            .as_mut()?
            .send(lane, |lane, buffers| lane.outbox.start(buffers, header, payload))
    }

    fn resume(&mut self, lane: LaneId, payload: &[Source<'_>]) -> usize {
        let Some(device_endpoint) = &mut self.device_endpoint else { return 0 };
        device_endpoint
            .send(lane, |lane, buffers| Some(lane.outbox.resume(buffers, payload)))
            .unwrap_or(0)
    }

    /// Nothing is held back while there is room for it.
    fn flush(&mut self) {}

    fn taken(&mut self, lane: LaneId) -> Mark {
        self.device_endpoint
            .as_mut()
            .and_then(|device_endpoint| device_endpoint.lanes.get(lane))
            .map_or(0, |lane| lane.outbox.taken())
    }

    fn departed(&mut self, id: LaneId) -> Mark {
        let Some(device_endpoint) = &mut self.device_endpoint else { return 0 };
        let Some(lane) = device_endpoint.lanes.get(id) else { return 0 };
        let departed = lane.outbox.confirmed();
        if !lane.outbox.is_all_signalled() {
            device_endpoint.send(id, |lane, buffers| {
                lane.outbox.signal(buffers);
                Some(())
            });
        }
        departed
    }

    fn poll(&mut self, events: &mut Events) {
        if let Some(device_endpoint) = &mut self.device_endpoint {
            device_endpoint.poll(events);
        }
    }

    fn header(&mut self, id: LaneId) -> Option<Header> {
        let device_endpoint = self.device_endpoint.as_mut()?;
        device_endpoint.file();
        let lane = device_endpoint.lanes.get(id)?;
        lane.inbox.header(&mut device_endpoint.buffers).unwrap_or_else(|_| {
            device_endpoint.protocol_violation(id);
            None
        })
    }

    fn read(&mut self, lane: LaneId, target: Target<'_>) -> usize {
        let Some(device_endpoint) = &mut self.device_endpoint else { return 0 };
        device_endpoint
            .lanes
            .get(lane)
            .map_or(0, |lane| lane.inbox.read(&mut device_endpoint.buffers, target))
    }

    fn finish(&mut self, lane: LaneId, _events: &mut Events) {
        if let Some(device_endpoint) = &mut self.device_endpoint {
            device_endpoint.finish(lane);
        }
    }

    fn offer(
        &mut self,
        lane: LaneId,
        token: u32,
        buffer: &Buffer,
        way: Direction,
    ) -> Option<Offer> {
        let access = if way == Direction::Pull { Access::Read } else { Access::Write };
        let pinned = self.pin(buffer, access)?;
        let offer = pinned.offer()?;
        self.device_endpoint.as_mut()?.lanes.get(lane)?.offers.insert(token, pinned);
        Some(offer)
    }

    fn withdraw(&mut self, lane: LaneId, token: u32) {
        if let Some(lane) = self
            .device_endpoint
            .as_mut()
            .and_then(|device_endpoint| device_endpoint.lanes.get(lane))
        {
            lane.offers.remove(&token).inspect(|pinned| _ = pinned.finish());
        }
    }

    fn copy(
        &mut self,
        lane: LaneId,
        token: u32,
        local: &Buffer,
        offer: &[u8],
        way: Direction,
    ) -> bool {
        let access = if way == Direction::Pull { Access::Write } else { Access::Read };
        let (Some(pinned), Some(device_endpoint)) =
            (self.pin(local, access), &mut self.device_endpoint)
        else {
            return false;
        };
        let started = device_endpoint.send(lane, |lane, buffers| {
            let transfer = Transfer::new(token, pinned, offer, way, lane.largest_message)?;
            lane.outbox.add_transfer(buffers, transfer);
            Some(())
        });
        started.is_some()
    }

    fn cancel(&mut self, lane: LaneId, token: u32) {
        if let Some(device_endpoint) = &mut self.device_endpoint {
            device_endpoint.cancel(lane, token);
        }
    }

    fn close(&mut self, lane: LaneId) {
        if let Some(device_endpoint) = &mut self.device_endpoint {
            device_endpoint.close(lane);
        }
    }

    fn is_drained(&mut self) -> bool {
        let Some(device_endpoint) = self.device_endpoint.as_mut().filter(|s| s.buffers.sends > 0)
        else {
            return true;
        };
        let mut drained = true;
        for id in device_endpoint.lanes.ids() {
            device_endpoint.send(id, |lane, buffers| {
                lane.outbox.signal(buffers);
                drained &= lane.outbox.in_flight() == 0 && !lane.outbox.is_holding();
                Some(())
            });
        }
        drained
    }

    fn arm(&mut self) -> bool {
        let Some(device_endpoint) = &mut self.device_endpoint else { return true };
        device_endpoint.tidy();
        let armed = device_endpoint.broken || device_endpoint.buffers.queues.arm().is_ok();
        armed && device_endpoint.harvest() == 0 && device_endpoint.is_quiet()
    }
}
