//! The handshake's requests, carried out on real sockets and transports.

use std::io;
use std::time::{Duration, Instant};

use selvedge_process::Descriptor;
use selvedge_protocol::handshake::{
    Channel, Destination, Driver, HandshakeError, Handshakes, Host, Remote,
};

use super::dispatch::Dispatch;
use crate::connect::{Callers, Channels};
use crate::poller::Poller;
use crate::{Event, Fault, LaneId};

type Result<T = ()> = std::result::Result<T, HandshakeError>;

pub(super) struct Connector<'a> {
    transports: &'a mut Dispatch,
    pub channels: &'a mut Channels,
    news: &'a mut Vec<Event>,
    poller: &'a Poller,
    instance: u64,
    listens: bool,
}

impl<'a> Connector<'a> {
    pub fn drive(
        handshakes: &'a mut Handshakes,
        transports: &'a mut Dispatch,
        channels: &'a mut Channels,
        news: &'a mut Vec<Event>,
        poller: &'a Poller,
    ) -> Driver<'a, Self> {
        let (instance, listens) = (handshakes.identity.instance, handshakes.identity.listens);
        handshakes
            .drive(Self { transports, channels, news, poller, instance, listens }, Instant::now())
    }
}

/// A lane address that makes no sense will make none the next time.
fn transport_failure(error: io::Error) -> HandshakeError {
    match error.kind() {
        io::ErrorKind::InvalidData => {
            HandshakeError::Final(Fault::ProtocolViolation, error.to_string())
        }
        _ => Channels::failure(error),
    }
}

impl Host for Connector<'_> {
    fn connect(&mut self, lane: LaneId, to: Destination<'_>) -> Result<bool> {
        self.channels.connect(lane, to)
    }

    fn channel(&mut self, lane: LaneId) -> Result<Option<Channel>> {
        self.channels.channel(lane)
    }

    fn send(&mut self, lane: LaneId, record: &[u8]) -> Result {
        let files = self.transports.opening(lane).map(|transport| transport.files(lane));
        self.channels.send(lane, record, &files.unwrap_or_default())
    }

    fn receive(&mut self, lane: LaneId, room: &mut [u8]) -> Result<usize> {
        self.channels.receive(lane, room)
    }

    fn hang_up(&mut self, lane: LaneId, resets: bool) {
        self.transports.close(lane);
        self.channels.close(lane, resets);
    }

    fn renumber(&mut self, from: LaneId, to: LaneId) -> Result {
        self.channels.renumber(from, to)
    }

    fn nonce(&mut self) -> Result<[u8; 16]> {
        selvedge_process::random().map_err(Channels::failure)
    }

    fn open(&mut self, lane: LaneId, transport: &str, theirs: Option<&[u8]>) -> Result<Vec<u8>> {
        let socket = self.channels.get(lane)?;
        let transport = self.transports.assign(lane, transport);
        let opened = transport.open(lane, socket, theirs);
        transport.next_timer().inspect(|due| self.poller.wake_at(*due));
        socket.files.clear();
        opened.map_err(transport_failure)
    }

    fn confirm(&mut self, lane: LaneId, theirs: &[u8]) -> Result<bool> {
        let socket = self.channels.get(lane)?;
        let confirmed = self.transports.opening(lane).map(|it| it.confirm(lane, socket, theirs));
        confirmed.unwrap_or(Ok(true)).map_err(transport_failure)
    }

    fn establish(&mut self, lane: LaneId, remote: &Remote) -> Result {
        self.transports.assign(lane, remote.transport);
        // A socket that carries frames has its end found behind them. The others are seldom looked at, and
        // the owner of a connected endpoint may be waiting for nothing but its end.
        self.channels.hand_over(
            lane,
            remote,
            !(self.transports.uses_socket(lane) && self.listens),
        )?;
        let socket = self.channels.get(lane)?;
        socket.files = Vec::new();
        self.transports.attach(lane, socket, remote.role, remote.instance == self.instance);
        self.transports.attach_branches(lane, remote);
        self.transports.twins.timer.inspect(|&due| self.poller.wake_at(due));
        self.news.extend(remote.trunk.is_none().then_some(Event::Up(lane)));
        Ok(())
    }

    fn report_down(&mut self, lane: LaneId, fault: Fault) {
        self.transports.take_down(lane);
        self.news.push(Event::Down(lane, fault));
    }

    fn wake_at(&mut self, due: Instant) {
        self.poller.wake_at(due);
    }
}

impl Callers for Driver<'_, Connector<'_>> {
    const MOST: usize = 128;

    fn count(&self) -> usize {
        self.callers()
    }

    fn evict_silent(&mut self, patience: Duration) -> bool {
        self.evict_silent_caller(patience)
    }

    fn admit(&mut self, socket: Descriptor) -> io::Result<()> {
        self.accept(|host, lane| host.channels.admit(lane, socket));
        Ok(())
    }
}
