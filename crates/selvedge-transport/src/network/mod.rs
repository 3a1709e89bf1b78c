//! What real endpoints use: a listener, a dialler and a poller around the endpoint's transports.

mod dispatch;
mod host;
mod polling;
mod striping;

use std::io;
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use dispatch::Dispatch;
pub use dispatch::Transports;
use host::Connector;
use polling::PollSchedule;
use rustix::event::epoll::EventFlags;
use selvedge_process::service::{Client, Registration, TICK};
use selvedge_process::stack::with_room;
use selvedge_process::{Descriptor, reserve};
use selvedge_protocol::Name;
use selvedge_protocol::handshake::{Driver, Handshakes, Identity, STOCK};
use selvedge_protocol::rails::Rails;

use crate::connect::{Channels, Listeners, socket};
use crate::poller::{Poller, Token};
use crate::tcp::Tcp;
use crate::{
    Arrivals, Event, Fault, LaneId, Lanes, PeerInfo, RailChoice, RailTraffic, Readiness, Role,
    Transport,
};

/// How an endpoint meets its peers.
pub struct Settings {
    /// Where to listen. Port 0 takes any free port.
    pub name: Name,
    /// False for an endpoint whose one lane comes from [`Network::adopt`].
    pub listen: bool,
    /// The ports to choose from when the name has none.
    pub ports: Option<RangeInclusive<u16>>,
    /// How peers may be reached.
    pub transports: Transports,
    /// What a peer must prove that it has. It may be empty.
    pub key: Vec<u8>,
    /// How long a peer's host may be silent before it counts as gone.
    pub peer_timeout: Duration,
    /// Which interfaces it may use.
    pub rails: RailChoice,
    /// That of its IP packets.
    pub traffic_class: Option<u8>,
    /// Whether peers are told that no call can reach it.
    pub is_firewalled: bool,
    /// Whether its peers end if its process dies, so that no message need outlive that. On TCP an inject may then
    /// wait for the rest of its batch, and what the kernel has taken counts as having left.
    pub shares_fate: bool,
}

/// One endpoint's lanes of every kind, behind one set of numbers.
pub struct Network {
    transports: Dispatch,
    schedule: PollSchedule,
    handshakes: Handshakes,
    channels: Channels,
    listeners: Listeners,
    ports: Option<RangeInclusive<u16>>,
    rails: RailChoice,
    /// Lanes that have come up or gone down, for the next poll to report.
    news: Vec<Event>,
    poller: Arc<Poller>,
}

impl Network {
    /// Takes the name and starts to listen. No peer is answered before [`Lanes::enable`].
    pub fn open(settings: Settings) -> io::Result<Self> {
        let Settings {
            name,
            listen,
            ports,
            transports,
            key,
            peer_timeout,
            rails,
            traffic_class,
            is_firewalled,
            shares_fate,
        } = settings;
        let (poller, remote) = (Arc::new(Poller::new()?), transports.remote_names());
        let (is_local, twins) = (transports.has_local(), transports.twins.clone());
        let tcp = Tcp::new(poller.clone(), peer_timeout, shares_fate);
        let mut network = Self {
            channels: Channels::new(poller.clone(), is_local, !remote.is_empty(), peer_timeout),
            transports: Dispatch::new(transports, tcp)?,
            schedule: PollSchedule::default(),
            handshakes: Handshakes::new(Identity {
                name: name.clone(),
                instance: u64::from_ne_bytes(selvedge_process::random()?),
                key,
                transports: remote,
                twins: twins.as_ref().map(|twins| twins.each_ref().map(|(name, _)| *name)),
                peer_timeout,
                listens: listen,
                rails: Rails::default(),
                is_firewalled,
            }),
            listeners: Listeners::default(),
            ports,
            rails,
            news: Vec::new(),
            poller,
        };
        network.channels.traffic_class = traffic_class;
        network.listen_at(name)?;
        Ok(network)
    }

    /// Where peers reach this endpoint, with the port that it got.
    pub fn name(&self) -> &Name {
        &self.handshakes.identity.name
    }

    /// Listens at another name, and only on that rail. It is for use before [`Lanes::enable`].
    pub fn rename(&mut self, name: Name) -> io::Result<()> {
        if name.fingerprint() == self.name().fingerprint() {
            return Ok(());
        }
        self.rails.is_open = false;
        self.listen_at(name)
    }

    fn listen_at(&mut self, mut name: Name) -> io::Result<()> {
        if self.handshakes.identity.listens {
            let directory = self.channels.directory.as_ref();
            let rails = name.address().map(|address| self.rails.find(address.ip()));
            let mut rails = rails.transpose()?.unwrap_or_default();
            self.listeners =
                Listeners::bind(&mut name, (self.ports.clone(), &mut rails), directory)?;
            for listener in &self.listeners.sockets {
                socket::set_traffic_class(&listener.socket, self.channels.traffic_class);
            }
            self.channels.set_rails(rails.clone());
            self.handshakes.identity.rails = rails;
        }
        self.handshakes.identity.name = name;
        Ok(())
    }

    /// Runs the handshake on a TCP socket that is already connected, as if we had dialled or accepted
    /// it. [`Event::Up`] or [`Event::Down`] follows. A peer that `is_stock` has no more to say first.
    pub fn adopt(&mut self, socket: Descriptor, dialled: bool, is_stock: bool) -> LaneId {
        let role = if dialled { Role::Dialler } else { Role::Acceptor };
        socket::set_traffic_class(&socket, self.channels.traffic_class);
        self.start_handshake(|driver| {
            driver.adopt((role, is_stock), |host, lane| host.channels.install(lane, socket, false))
        })
    }

    /// Why it can have no peer that runs stock libfabric, if it cannot.
    pub fn bars_stock(&self) -> Option<&'static str> {
        self.handshakes.identity.bars_stock()
    }

    fn driver(&mut self) -> Driver<'_, Connector<'_>> {
        let Self { transports, channels, news, poller, handshakes, .. } = self;
        Connector::drive(handshakes, transports, channels, news, poller)
    }

    /// Outside a poll, a handshake may end at once, and nobody may be about to poll.
    fn start_handshake<R>(&mut self, start: impl FnOnce(&mut Driver<'_, Connector<'_>>) -> R) -> R {
        let result = with_room(|| start(&mut self.driver()));
        if !self.news.is_empty() {
            self.poller.wake_at(Instant::now());
        }
        self.force_poll();
        result
    }

    fn close_lane(&mut self, lane: LaneId) {
        self.driver().close(lane);
        self.forget_news(lane);
    }

    fn forget_news(&mut self, lane: LaneId) {
        self.news
            .retain(|event| !matches!(*event, Event::Up(it) | Event::Down(it, _) if it == lane));
    }
}

impl Lanes for Network {
    #[inline(always)]
    fn predict_ready(&mut self) -> Option<Readiness> {
        self.transports.predict_ready()
    }

    #[inline(always)]
    fn poll_adapter(&mut self) -> Option<&mut Arrivals> {
        self.transports.poll_adapter()
    }

    fn dial(&mut self, name: &Name) -> io::Result<LaneId> {
        let claimed = self.driver().claim_call(name);
        match claimed {
            Some(lane) => Ok(lane),
            None if reserve::is_short() => Err(libc::ENOMEM),
            None => self.start_handshake(|driver| driver.dial(name)),
        }
        .map_err(io::Error::from_raw_os_error)
    }

    fn redial(&mut self, lane: LaneId, fault: Fault) -> bool {
        let earlier = self.news.len();
        let has_begun = self.start_handshake(|driver| driver.redial(lane, fault));
        if has_begun {
            let later = self.news.split_off(earlier);
            self.forget_news(lane);
            self.news.extend(later);
        }
        has_begun
    }

    fn halt(&mut self, lane: LaneId) {
        self.transports.take_down(lane);
    }

    fn halt_all(&mut self) {
        // First, so that a peer which takes the end for a reset is refused at once.
        self.listeners.sockets.drain(..).for_each(|listener| self.poller.unwatch(&listener.socket));
        self.transports.take_down_all();
    }

    fn release(&mut self, lane: LaneId) {
        self.handshakes.end_session(lane);
        self.close(lane);
    }

    fn peer(&self, lane: LaneId) -> Option<PeerInfo> {
        Some(PeerInfo::new(self.handshakes.remote(lane)?, self.limits(lane)))
    }

    fn wake_peer(&mut self, lane: LaneId) {
        if let Some(remote) = self.handshakes.remote(lane).filter(|it| it.transport != STOCK) {
            self.channels.wake(lane, &remote.name, self.handshakes.way(lane));
        }
    }

    fn rail_traffic(&mut self) -> Vec<RailTraffic> {
        [self.channels.traffic(), self.transports.twins_traffic()].concat()
    }

    fn enable(&mut self, client: Weak<dyn Client>, may_sleep: bool) -> io::Result<()> {
        let registration = Registration::new(client)?;
        self.prepare(may_sleep);
        for (index, listener) in (0..).zip(&self.listeners.sockets) {
            self.poller.watch(Token::Listener(index), &listener.socket, EventFlags::IN)?;
            registration.watch(&listener.socket)?;
        }
        self.poller.registration.set(registration).map_err(|_| io::ErrorKind::AlreadyExists.into())
    }

    fn wait_descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.poller.epoll.as_fd())
    }

    fn set_watched(&mut self, watched: bool) {
        self.transports.set_away(watched);
        match self.poller.registration.get() {
            Some(registration) if watched => drop(registration.watch(&self.poller.epoll)),
            Some(registration) => registration.unwatch(&self.poller.epoll),
            None => {}
        }
    }

    fn force_poll(&mut self) {
        self.schedule.force_poll();
    }

    fn remind(&mut self) {
        self.poller.remind();
    }

    fn schedule_callback(&mut self, within: Duration) {
        self.poller.wake_at(Instant::now() + within);
    }

    fn postpone_callback(&mut self, delay: impl FnOnce() -> Option<Duration>) {
        self.poller.registration.get().inspect(|registration| registration.postpone(delay));
    }

    fn on_callback(&mut self) -> Option<Duration> {
        let retries = self.listeners.sockets.iter().filter_map(|listener| listener.retry);
        // What a poll has left unfinished cannot count on the program's polling again.
        let unfinished = self.schedule.is_forced().then(|| Instant::now() + TICK);
        let timers = [self.next_timer(), self.handshakes.next_deadline(), unfinished];
        let next = retries.chain(timers.into_iter().flatten()).min();
        self.poller.on_callback(next);
        Some(next?.saturating_duration_since(Instant::now()))
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        self.halt_all();
        self.driver().close_all();
    }
}
