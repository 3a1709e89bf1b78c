//! Links over reliable connections.
//!
//! A link's frames are a byte stream cut into sends, which land in a receive queue that the whole
//! endpoint shares. When that runs dry, the device makes senders wait. Long buffers go by RDMA.

mod buffers;
mod card;
mod connect;
mod direct;
mod express;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod inbox;
mod link;
mod outbox;
mod station;

use std::io;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;

use selvedge_memory::{Access, Buffer, Source, Target};
use selvedge_transport::{
    Carrier, Direction, Events, Fault, Glance, Header, LinkId, Links, Mark, Offer, Traits,
};

use crate::device::Device;
use crate::port::{Port, ports};
use buffers::Buffers;
use card::Card;
use direct::{Pinned, Transfer};
use link::State;
use station::Station;

/// One endpoint's RDMA connections, all on one port.
#[derive(Default)]
pub struct VerbsCarrier {
    station: Option<Box<Station>>,
    /// Stations that broke. Their descriptors may still be watched, so they stay open.
    wrecks: Vec<Station>,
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
        self.station().map(drop)
    }

    fn station(&mut self) -> io::Result<&mut Station> {
        let wreck = self.station.take_if(|station| station.broken && station.links.len() == 0);
        self.wrecks.extend(wreck.map(|station| *station));
        match &mut self.station {
            Some(station) if station.broken => Err(io::Error::other("the RDMA device has failed")),
            Some(station) => Ok(station),
            empty => {
                let port =
                    self.port.clone().map_or_else(|| ports().map(|mut p| p.remove(0)), Ok)?;
                let buffers = Buffers::new(Device::get(&port.device)?)?;
                log::info!("RDMA uses {} port {}", port.device, port.number);
                Ok(empty.insert(Box::new(Station::new(port, buffers))))
            }
        }
    }

    /// A buffer that cannot be registered is no error: its bytes go as frames.
    fn pin(&mut self, buffer: &Buffer, access: Access) -> Option<Pinned> {
        let error = match Pinned::new(&self.station.as_ref()?.buffers.device, buffer, access) {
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
    fn traits(&self) -> Traits {
        Traits {
            name: Self::NAME,
            eager_limit: 16 << 10,
            direct_from: 16 << 10,
            delivers_at_once: false,
            copies_in_order: true,
        }
    }

    fn propose(&mut self, link: LinkId, local: SocketAddr) -> io::Result<Vec<u8>> {
        self.station()?.open(link, local.ip(), None)
    }

    fn answer(&mut self, link: LinkId, local: SocketAddr, card: &[u8]) -> io::Result<Vec<u8>> {
        let card = Card::decode(card)?;
        self.station()?.open(link, local.ip(), Some(&card))
    }

    fn confirm(&mut self, link: LinkId, card: &[u8]) -> io::Result<()> {
        let confirmed = Card::decode(card).and_then(|card| self.station()?.confirm(link, &card));
        confirmed.inspect_err(|_| self.close(link))
    }

    fn hang_up(&mut self, link: LinkId) {
        if let Some(station) = &mut self.station {
            station.fail(link, Fault::Closed);
        }
    }

    fn glance(&mut self) -> Glance {
        self.station.as_mut().map_or(Glance::Quiet, |station| station.glance())
    }

    fn arrived(&mut self, link: LinkId, passed: usize) -> Source<'_> {
        self.station.as_mut().map_or(Source::EMPTY, |station| station.arrived(link, passed))
    }

    fn send_short(&mut self, link: LinkId, frame: Source<'_>) -> bool {
        let Some(station) = &mut self.station else { return false };
        let Some(link) = station.links.get(link).filter(|link| link.state == State::Up) else {
            return false;
        };
        link.outbox.takes_inline(&station.buffers, frame.len())
            && link.outbox.send_inline(&mut station.buffers, frame, 0)
    }

    fn holds_output(&self) -> bool {
        self.station.as_ref().is_some_and(|station| !station.holding.is_empty())
    }

    fn wait_descriptors(&self) -> Vec<BorrowedFd<'_>> {
        self.station.iter().map(|station| station.buffers.queues.wait_fd()).collect()
    }

    fn woken(&mut self) {
        for station in self.wrecks.iter().chain(self.station.as_deref()) {
            station.buffers.queues.quiet();
        }
    }
}

impl Links for VerbsCarrier {
    fn start(&mut self, link: LinkId, header: &Header, payload: &[Source<'_>]) -> Option<usize> {
        self.station
            .as_mut()?
            .send(link, |link, buffers| link.outbox.start(buffers, header, payload))
    }

    fn resume(&mut self, link: LinkId, payload: &[Source<'_>]) -> usize {
        let Some(station) = &mut self.station else { return 0 };
        station.send(link, |link, buffers| Some(link.outbox.resume(buffers, payload))).unwrap_or(0)
    }

    /// Nothing is held back while there is room for it.
    fn flush(&mut self) {}

    fn taken(&mut self, link: LinkId) -> Mark {
        self.station
            .as_mut()
            .and_then(|station| station.links.get(link))
            .map_or(0, |link| link.outbox.taken())
    }

    fn departed(&mut self, id: LinkId) -> Mark {
        let Some(station) = &mut self.station else { return 0 };
        let Some(link) = station.links.get(id) else { return 0 };
        let (departed, is_all) = (link.outbox.confirmed(), link.outbox.in_flight() == 0);
        if !is_all {
            station.send(id, |link, buffers| {
                link.outbox.signal(buffers);
                Some(())
            });
        }
        departed
    }

    fn poll(&mut self, events: &mut Events) {
        if let Some(station) = &mut self.station {
            station.poll(events);
        }
    }

    fn header(&mut self, id: LinkId) -> Option<Header> {
        let station = self.station.as_mut()?;
        station.file();
        let link = station.links.get(id)?;
        link.inbox.header(&mut station.buffers).unwrap_or_else(|_| {
            station.garbled(id);
            None
        })
    }

    fn read(&mut self, link: LinkId, target: Target<'_>) -> usize {
        let Some(station) = &mut self.station else { return 0 };
        station.links.get(link).map_or(0, |link| link.inbox.read(&mut station.buffers, target))
    }

    fn finish(&mut self, link: LinkId, _events: &mut Events) {
        if let Some(station) = &mut self.station {
            station.finish(link);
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
        self.station.as_mut()?.links.get(link)?.offers.insert(token, pinned);
        Some(offer)
    }

    fn withdraw(&mut self, link: LinkId, token: u32) {
        if let Some(link) = self.station.as_mut().and_then(|station| station.links.get(link)) {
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
        let (Some(pinned), Some(station)) = (self.pin(local, access), &mut self.station) else {
            return false;
        };
        let started = station.send(link, |link, buffers| {
            let transfer = Transfer::new(token, pinned, offer, way, link.largest_message)?;
            link.outbox.add_transfer(buffers, transfer);
            Some(())
        });
        started.is_some()
    }

    fn cancel(&mut self, link: LinkId, token: u32) {
        if let Some(station) = &mut self.station {
            station.cancel(link, token);
        }
    }

    fn close(&mut self, link: LinkId) {
        if let Some(station) = &mut self.station {
            station.close(link);
        }
    }

    fn is_drained(&mut self) -> bool {
        let Some(station) = self.station.as_mut().filter(|s| s.buffers.sends > 0) else {
            return true;
        };
        let mut drained = true;
        for id in station.links.ids() {
            station.send(id, |link, buffers| {
                link.outbox.signal(buffers);
                drained &= link.outbox.in_flight() == 0 && !link.outbox.is_holding();
                Some(())
            });
        }
        drained
    }

    fn arm(&mut self) -> bool {
        let Some(station) = &mut self.station else { return true };
        station.tidy();
        let armed = station.broken || station.buffers.queues.arm().is_ok();
        armed && station.harvest() == 0 && station.is_quiet()
    }
}
