//! One end of a connection, from dialling or accepting until the engine has the socket.

use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{self, sockopt};
use selvedge_engine::{Config, Endpoint, Error, Fault};
use selvedge_ffi::*;
use selvedge_process::service::{self, Client};
use selvedge_process::{Descriptor, Lock};
use selvedge_transport::connection::{self, Incoming};

use super::passive::Passive;
use crate::boundary::*;
use crate::events::{Events, Subject};
use crate::info::{Info, address};
use crate::request::{Caller, RequestHandle};
use crate::socket;

enum Stage {
    /// With a socket once it has been asked for its name.
    Idle(Option<Descriptor>),
    Requested(RequestHandle),
    Dialling(Dial),
    Adopted,
    Over,
}

struct Dial {
    socket: Descriptor,
    /// The program's data, until the socket has connected.
    unsent: Option<Vec<u8>>,
    answer: Incoming,
    registration: service::Registration,
    /// A closing endpoint ends the dial first, so this is never the last reference.
    endpoint: Arc<Endpoint>,
}

struct State {
    stage: Stage,
    local: SocketAddr,
    peer: Option<SocketAddr>,
    /// Whether its source was chosen to suit a destination.
    has_destination: bool,
}

/// An event queue, and what its events are about.
type ReportTo = (Arc<Events>, Subject);

/// Tells the program of at most one `FI_CONNECTED`, and then of at most one end.
#[derive(Default)]
struct Reporter {
    to: Option<ReportTo>,
    is_up: bool,
}

impl Reporter {
    fn up(&mut self, data: &[u8]) {
        self.is_up = true;
        if let Some((events, subject)) = &self.to {
            events.connection(FI_CONNECTED, *subject, data);
        }
    }

    fn down(&mut self, code: i32, data: &[u8]) {
        match self.to.take() {
            Some((events, subject)) if self.is_up => events.connection(FI_SHUTDOWN, subject, &[]),
            Some((events, subject)) => events.failed(subject, code, data),
            None => {}
        }
    }
}

pub struct Connection {
    state: Lock<State>,
    /// Apart from the state, because the engine reports with its own lock held.
    reporter: Arc<Lock<Reporter>>,
}

impl Connection {
    /// `handle` is the entry's: null, a request, or a passive endpoint.
    pub fn new(info: &Info, handle: Fid) -> Result<Arc<Self>> {
        let (local, has_destination) =
            (address::source_or_any(info)?, !info.destination.is_empty());
        let mut state = State { stage: Stage::Idle(None), local, peer: None, has_destination };
        if let Ok(passive) = handle.get::<Passive>() {
            let socket = passive.surrender()?;
            (state.local, state.stage) =
                (socket::local_address(&socket)?, Stage::Idle(Some(socket)));
        } else if handle != Fid::NULL {
            let handle = RequestHandle(handle.as_ptr() as usize);
            let (local, peer) = handle.claim()?;
            state = State { stage: Stage::Requested(handle), local, peer: Some(peer), ..state };
        }
        Ok(Arc::new(Self { state: Lock::new(state), reporter: Arc::default() }))
    }

    pub fn local(&self) -> Result<SocketAddr> {
        let state = &mut *self.state.lock()?;
        if let Stage::Idle(unbound @ None) = &mut state.stage {
            state.local =
                socket::local_address(unbound.insert(socket::bound_stream(state.local)?))?;
        }
        Ok(state.local)
    }

    pub fn peer(&self) -> Result<SocketAddr> {
        self.state.lock()?.peer.ok_or(Code(FI_ENOTCONN))
    }

    pub fn rebind(&self, address: SocketAddr) -> Result {
        let mut state = self.state.lock()?;
        require(matches!(state.stage, Stage::Idle(_)), FI_EOPBADSTATE)?;
        (state.stage, state.local) = (Stage::Idle(None), address);
        drop(state);
        self.local().map(drop)
    }

    fn report(&self, report: impl FnOnce(&mut Reporter)) {
        let _ = self.reporter.lock().map(|mut reporter| report(&mut reporter));
    }

    pub fn dial(
        self: &Arc<Self>,
        endpoint: &Arc<Endpoint>,
        to: ReportTo,
        peer: SocketAddr,
        data: &[u8],
    ) -> Result {
        let state = &mut *self.state.lock()?;
        let Stage::Idle(bound) = &mut state.stage else { return Err(Code(FI_EOPBADSTATE)) };
        // A source that nobody chose must not stand in the way of the route to this peer.
        let is_chosen = state.local.port() != 0 || state.has_destination;
        let is_routed = !peer.ip().is_loopback() && state.local.is_ipv4() == peer.is_ipv4();
        let socket = match bound.take() {
            Some(socket) => socket,
            None if is_chosen || is_routed => socket::bound_stream(state.local)?,
            None => socket::tcp(peer)?,
        };
        socket::limit_silence(&socket, Config::peer_timeout())?;
        let registration = service::Registration::new(Arc::downgrade(self) as _)?;
        self.report(|reporter| reporter.to = Some(to));
        (state.stage, state.peer) = (Stage::Over, Some(peer));
        match net::connect(&socket, &peer) {
            Ok(()) | Err(Errno::INPROGRESS) => {
                state.local = socket::local_address(&socket)?;
                registration.watch(&socket)?;
                let (unsent, endpoint) = (Some(data.to_vec()), endpoint.clone());
                let answer = Incoming::from_anyone();
                state.stage =
                    Stage::Dialling(Dial { socket, unsent, answer, registration, endpoint });
            }
            Err(error) => self.report(|reporter| reporter.down(error.raw_os_error(), &[])),
        }
        Ok(())
    }

    pub fn accept(&self, endpoint: &Endpoint, to: ReportTo, data: &[u8]) -> Result {
        let mut state = self.state.lock()?;
        let Stage::Requested(handle) = state.stage else { return Err(Code(FI_EOPBADSTATE)) };
        state.stage = Stage::Over;
        let Caller { socket, is_stock } = handle.consume()?;
        if let Some(reason) = endpoint.bars_stock()?.filter(|_| is_stock) {
            log::warn!("rejecting a connection: {reason}");
            let _ = connection::send(&socket, connection::REJECT, &[]);
            return Err(Code(FI_EACCES));
        }
        // Stock is connected as soon as it hears, and whatever it does next must come behind our own event.
        let late = is_stock.then(|| Descriptor::open(|| socket.as_fd().try_clone_to_owned()));
        let (late, data) = (late.transpose()?, data.to_vec());
        if late.is_none() {
            connection::send(&socket, connection::ACCEPT, &data)?;
        }
        self.report(|reporter| reporter.to = Some(to));
        self.hand_over(endpoint, socket, (false, is_stock), move |reporter| {
            reporter.up(&[]);
            // A peer that has gone is seen by the lane.
            late.inspect(|socket| _ = connection::send(socket, connection::ACCEPT, &data));
        })?;
        state.stage = Stage::Adopted;
        Ok(())
    }

    /// `on_up` runs once the engine's handshake is over, before any frame is sent.
    fn hand_over(
        &self,
        to: &Endpoint,
        socket: Descriptor,
        (dialled, is_stock): (bool, bool),
        on_up: impl FnOnce(&mut Reporter) + Send + 'static,
    ) -> Result {
        let (reporter, mut on_up) = (self.reporter.clone(), Some(on_up));
        let watcher = move |news: std::result::Result<(), Fault>| match (reporter.lock(), news) {
            (Ok(mut reporter), Ok(())) => on_up.take().into_iter().for_each(|it| it(&mut reporter)),
            (Ok(mut reporter), Err(fault)) => {
                on_up = None;
                reporter.down(Error::Peer(fault).code(), &[]);
            }
            (Err(_), _) => {}
        };
        Ok(to.adopt_any(socket, (dialled, is_stock), Box::new(watcher))?)
    }

    pub fn shut_down(&self, endpoint: Result<&Arc<Endpoint>>) -> Result {
        let mut state = self.state.lock()?;
        require(!matches!(state.stage, Stage::Idle(_) | Stage::Requested(_)), FI_ENOTCONN)?;
        let was_adopted =
            matches!(std::mem::replace(&mut state.stage, Stage::Over), Stage::Adopted);
        drop(state);
        let flushed = if was_adopted { endpoint?.disconnect() } else { Ok(()) };
        self.report(|reporter| reporter.down(FI_ECONNABORTED, &[]));
        Ok(flushed?)
    }

    /// The endpoint is closing. A request that it never accepted is refused.
    pub fn stop(&self) {
        self.report(|reporter| reporter.to = None);
        if let Ok(Stage::Requested(handle)) =
            self.state.lock().map(|mut state| std::mem::replace(&mut state.stage, Stage::Over))
        {
            let _ = handle.consume();
        }
    }
}

impl Dial {
    /// The peer's answer, or `FI_EAGAIN` until it has come.
    fn advance(&mut self) -> Result<(u8, Vec<u8>)> {
        if let Some(data) = &self.unsent {
            sockopt::socket_error(&self.socket)??;
            // A socket that is still connecting has no room.
            connection::send(&self.socket, connection::REQUEST, data)?;
            self.unsent = None;
        }
        Ok(self.answer.receive(&self.socket)?)
    }
}

impl Client for Connection {
    fn on_ready(&self, _: bool) -> Option<Duration> {
        let mut state = self.state.lock().ok()?;
        let Stage::Dialling(dial) = &mut state.stage else { return None };
        let answer = Some(dial.advance()).filter(|answer| *answer != Err(Code(FI_EAGAIN)))?;
        let Stage::Dialling(dial) = std::mem::replace(&mut state.stage, Stage::Over) else {
            return None;
        };
        dial.registration.unwatch(&dial.socket);
        let (code, data) = match answer {
            Ok((connection::ACCEPT, data)) => {
                let roles = (true, dial.answer.is_stock());
                let on_up = move |reporter: &mut Reporter| reporter.up(&data);
                let Err(Code(code)) = self.hand_over(&dial.endpoint, dial.socket, roles, on_up)
                else {
                    state.stage = Stage::Adopted;
                    return None;
                };
                (code, Vec::new())
            }
            Ok((_, data)) => (FI_ECONNREFUSED, data),
            Err(Code(code)) => (code, Vec::new()),
        };
        self.report(|reporter| reporter.down(code, &data));
        None
    }
}
