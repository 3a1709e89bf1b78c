//! Links over reliable connections.
//!
//! A link's frames are a byte stream cut into sends, which land in a receive queue that the whole
//! endpoint shares. When that runs dry, the device makes senders wait. Long buffers go by RDMA.

mod buffers;
mod connect;
mod device_endpoint;
mod direct;
mod fast_path;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod inbox;
mod link;
mod link_address;
mod outbox;

use std::io;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;

use selvedge_memory::{Access, Buffer, Source, Target};
use selvedge_transport::{
    Carrier, Direction, Events, Fault, Header, LinkId, LinkLimits, Links, Mark, Offer, Readiness,
};

use crate::device::Device;
use crate::port::{Port, ports};
use buffers::Buffers;
use device_endpoint::DeviceEndpoint;
use direct::{Pinned, Transfer};
use link::State;
use link_address::LinkAddress;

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

    /// A carrier on `port`, or on the best one. It touches no device until its first link.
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
            .take_if(|device_endpoint| device_endpoint.broken && device_endpoint.links.len() == 0);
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
    fn limits(&self) -> LinkLimits {
        LinkLimits {
            name: Self::NAME,
            eager_limit: 16 << 10,
            direct_from: 16 << 10,
            delivers_at_once: false,
            copies_in_order: true,
        }
    }

    fn propose(&mut self, link: LinkId, local: SocketAddr) -> io::Result<Vec<u8>> {
        self.device_endpoint()?.open(link, local.ip(), None)
    }

    fn answer(
        &mut self,
        link: LinkId,
        local: SocketAddr,
        link_address: &[u8],
    ) -> io::Result<Vec<u8>> {
        let link_address = LinkAddress::decode(link_address)?;
        self.device_endpoint()?.open(link, local.ip(), Some(&link_address))
    }

    fn confirm(&mut self, link: LinkId, link_address: &[u8]) -> io::Result<()> {
        let confirmed = LinkAddress::decode(link_address)
            .and_then(|link_address| self.device_endpoint()?.confirm(link, &link_address));
        confirmed.inspect_err(|_| self.close(link))
    }

    fn hang_up(&mut self, link: LinkId) {
        if let Some(device_endpoint) = &mut self.device_endpoint {
            device_endpoint.fail(link, Fault::Closed);
        }
    }

    fn poll_ready(&mut self) -> Readiness {
        self.device_endpoint
            .as_mut()
            .map_or(Readiness::Quiet, |device_endpoint| device_endpoint.poll_ready())
    }

    fn arrived(&mut self, link: LinkId, passed: usize) -> Source<'_> {
        self.device_endpoint
            .as_mut()
            .map_or(Source::EMPTY, |device_endpoint| device_endpoint.arrived(link, passed))
    }

    fn send_short(&mut self, link: LinkId, frame: Source<'_>, is_awaited: bool) -> bool {
        let Some(device_endpoint) = &mut self.device_endpoint else { return false };
        let Some(link) = device_endpoint.links.get(link).filter(|link| link.state == State::Up)
        else {
            return false;
        };
        link.outbox.takes_inline(&device_endpoint.buffers, frame.len())
            && link.outbox.send_inline(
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

impl Links for VerbsCarrier {
    fn start(&mut self, link: LinkId, header: &Header, payload: &[Source<'_>]) -> Option<usize> {
        self.device_endpoint
            .as_mut()?
            .send(link, |link, buffers| link.outbox.start(buffers, header, payload))
    }

    fn resume(&mut self, link: LinkId, payload: &[Source<'_>]) -> usize {
        let Some(device_endpoint) = &mut self.device_endpoint else { return 0 };
        device_endpoint
            .send(link, |link, buffers| Some(link.outbox.resume(buffers, payload)))
            .unwrap_or(0)
    }

    /// Nothing is held back while there is room for it.
    fn flush(&mut self) {}

    fn taken(&mut self, link: LinkId) -> Mark {
        self.device_endpoint
            .as_mut()
            .and_then(|device_endpoint| device_endpoint.links.get(link))
            .map_or(0, |link| link.outbox.taken())
    }

    fn departed(&mut self, id: LinkId) -> Mark {
        let Some(device_endpoint) = &mut self.device_endpoint else { return 0 };
        let Some(link) = device_endpoint.links.get(id) else { return 0 };
        let departed = link.outbox.confirmed();
        if !link.outbox.is_all_signalled() {
            device_endpoint.send(id, |link, buffers| {
                link.outbox.signal(buffers);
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

    fn header(&mut self, id: LinkId) -> Option<Header> {
        let device_endpoint = self.device_endpoint.as_mut()?;
        device_endpoint.file();
        let link = device_endpoint.links.get(id)?;
        link.inbox.header(&mut device_endpoint.buffers).unwrap_or_else(|_| {
            device_endpoint.protocol_violation(id);
            None
        })
    }

    fn read(&mut self, link: LinkId, target: Target<'_>) -> usize {
        let Some(device_endpoint) = &mut self.device_endpoint else { return 0 };
        device_endpoint
            .links
            .get(link)
            .map_or(0, |link| link.inbox.read(&mut device_endpoint.buffers, target))
    }

    fn finish(&mut self, link: LinkId, _events: &mut Events) {
        if let Some(device_endpoint) = &mut self.device_endpoint {
            device_endpoint.finish(link);
        }
    }

    fn offer(
        &mut self,
        link: LinkId,
        token: u32,
        buffer: &Buffer,
        way: Direction,
    ) -> Option<Offer> {
        let access = if way == Direction::Pull { Access::Read } else { Access::Write };
        let pinned = self.pin(buffer, access)?;
        let offer = pinned.offer()?;
        self.device_endpoint.as_mut()?.links.get(link)?.offers.insert(token, pinned);
        Some(offer)
    }

    fn withdraw(&mut self, link: LinkId, token: u32) {
        if let Some(link) = self
            .device_endpoint
            .as_mut()
            .and_then(|device_endpoint| device_endpoint.links.get(link))
        {
            link.offers.remove(&token).inspect(|pinned| _ = pinned.finish());
        }
    }

    fn copy(
        &mut self,
        link: LinkId,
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
        let started = device_endpoint.send(link, |link, buffers| {
            let transfer = Transfer::new(token, pinned, offer, way, link.largest_message)?;
            link.outbox.add_transfer(buffers, transfer);
            Some(())
        });
        started.is_some()
    }

    fn cancel(&mut self, link: LinkId, token: u32) {
        if let Some(device_endpoint) = &mut self.device_endpoint {
            device_endpoint.cancel(link, token);
        }
    }

    fn close(&mut self, link: LinkId) {
        if let Some(device_endpoint) = &mut self.device_endpoint {
            device_endpoint.close(link);
        }
    }

    fn is_drained(&mut self) -> bool {
        let Some(device_endpoint) = self.device_endpoint.as_mut().filter(|s| s.buffers.sends > 0)
        else {
            return true;
        };
        let mut drained = true;
        for id in device_endpoint.links.ids() {
            device_endpoint.send(id, |link, buffers| {
                link.outbox.signal(buffers);
                drained &= link.outbox.in_flight() == 0 && !link.outbox.is_holding();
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
