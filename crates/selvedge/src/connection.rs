//! Connections: an endpoint with exactly one peer, for programs that are clients and servers.

use std::collections::VecDeque;
use std::net::{SocketAddr, ToSocketAddrs};
use std::ops::Deref;
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Instant;

use rustix::event::PollFlags;
use rustix::io::Errno;
use selvedge_engine::{self as engine, Fault};
use selvedge_process::{Descriptor, Generation, locked};
use selvedge_transport::connection::{self, Incoming, Request};

use crate::error::During;
use crate::{Builder, Endpoint, Peer, Result, socket};

/// An [`Endpoint`] that is connected to one peer and listens for no other. It never uses shared memory.
///
/// The peer may be a C program's `FI_EP_MSG` endpoint, which must then use the tagged calls.
///
/// When the peer goes, operations in flight fail, waiting receives are cancelled, and messages that had
/// arrived can still be received.
#[derive(Debug)]
pub struct Connection {
    endpoint: Endpoint,
    ended: Arc<OnceLock<Fault>>,
}

/// Accepts [`Connection`]s. Like an endpoint, it belongs to the process that made it.
#[derive(Debug)]
pub struct Listener {
    address: SocketAddr,
    /// Threads that accept take turns. A forked child is turned away before it can touch the mutex.
    callers: Mutex<Callers>,
    generation: Generation,
    builder: Builder,
}

#[derive(Debug)]
struct Callers {
    listener: connection::Listener,
    requests: VecDeque<Request>,
}

impl Callers {
    fn wait_for_request(&mut self) -> engine::Result<Request> {
        let Self { listener, requests } = self;
        loop {
            if let Some(request) = requests.pop_front() {
                return Ok(request);
            }
            let timeout = listener.poll(|_| Ok(()), |request| requests.push_back(request));
            if requests.is_empty() {
                socket::wait_for(listener.awaited(), PollFlags::IN, timeout)?;
            }
        }
    }
}

/// Asks the listener at the other end of `socket` for a connection, and waits until it accepts.
fn request(socket: &Descriptor) -> engine::Result {
    let deadline = Instant::now() + engine::Config::peer_timeout();
    let mut answer = Incoming::default();
    let mut heard =
        connection::send(socket, connection::REQUEST, &[]).and_then(|()| answer.receive(socket));
    while heard == Err(Errno::AGAIN) {
        let left = deadline.checked_duration_since(Instant::now());
        socket::wait_for([socket], PollFlags::IN, Some(left.ok_or(engine::Error::TimedOut)?))?;
        heard = answer.receive(socket);
    }
    Err(engine::Error::Peer(match heard {
        Ok((connection::ACCEPT, _)) => return Ok(()),
        Ok((connection::REJECT, _)) | Err(Errno::CONNREFUSED | Errno::CONNRESET | Errno::PIPE) => {
            Fault::Unreachable
        }
        Ok(_) | Err(Errno::PROTO) => Fault::ProtocolViolation,
        Err(errno) => Fault::System(errno.raw_os_error()),
    }))
}

impl Builder {
    /// Connects to a [`Listener`] or a C program's passive endpoint, and blocks until it has accepted,
    /// for at most `SELVEDGE_PEER_TIMEOUT`. A rejection is [`crate::ErrorKind::Unreachable`].
    pub fn connect(self, address: impl ToSocketAddrs) -> Result<Connection> {
        let socket = socket::connect(address).during("connect")?;
        request(&socket).during("connect")?;
        let (connection, outcome) = self.adopt(socket, true)?;
        let outcome = outcome.recv().unwrap_or(Err(Fault::Closed));
        outcome.map_err(engine::Error::Peer).during("connect")?;
        Ok(connection)
    }

    /// Listens at `address` for connections, which get these settings.
    pub fn listener(self, address: impl ToSocketAddrs) -> Result<Listener> {
        let socket = socket::listen(address).during("listen")?;
        let address = socket::local_address(&socket).during("listen")?;
        let listener = connection::Listener::new(socket);
        let callers = Mutex::new(Callers { listener, requests: VecDeque::new() });
        Ok(Listener { address, callers, generation: Generation::current(), builder: self })
    }

    /// The service thread runs the handshake, and the channel tells how it went.
    fn adopt(self, socket: Descriptor, dialled: bool) -> Result<(Connection, Receiver<Outcome>)> {
        let endpoint = self.open_at(socket::local_address(&socket).during("connect")?, false)?;
        endpoint.peer(socket::peer_address(&socket).during("connect")?)?;
        let (ended, (report, outcome)) = (Arc::new(OnceLock::new()), mpsc::channel());
        let (record, receiver) = (ended.clone(), endpoint.0.tracker.receiver.clone());
        let watcher = Box::new(move |state: Outcome| {
            if let Err(fault) = state {
                let _ = (record.set(fault), receiver.shut());
            }
            let _ = report.send(state);
        });
        endpoint.0.engine.adopt(socket, dialled, watcher).during("connect")?;
        Ok((Connection { endpoint, ended }, outcome))
    }
}

type Outcome = std::result::Result<(), Fault>;

impl Listener {
    /// Where it listens.
    pub fn address(&self) -> Result<SocketAddr> {
        self.check_owner().map(|()| self.address).during("find the listener's address")
    }

    /// Blocks until someone asks to connect. The caller's key is checked in the background, so that a slow one
    /// holds up nobody; if it is wrong, the connection ends before any message passes.
    pub fn accept(&self) -> Result<Connection> {
        loop {
            let request =
                self.check_owner().and_then(|()| locked(&self.callers).wait_for_request());
            let Request { socket, .. } = request.during("accept a connection")?;
            // A caller that has hung up already is no reason for a server to stop.
            if connection::send(&socket, connection::ACCEPT, &[]).is_err() {
                continue;
            }
            match self.builder.clone().adopt(socket, false) {
                Err(error) if error.is_hang_up() => {}
                adopted => return Ok(adopted?.0),
            }
        }
    }

    fn check_owner(&self) -> engine::Result {
        self.generation.is_current().then_some(()).ok_or(engine::Error::Inherited)
    }
}

impl Connection {
    /// The other end.
    pub fn other_end(&self) -> Peer {
        Peer(0)
    }

    /// Makes progress, and gives the reason if the connection has ended.
    pub fn check(&self) -> Result<()> {
        self.progress();
        let Some(&fault) = self.ended.get() else { return Ok(()) };
        Err(engine::Error::Peer(fault)).during("stay connected")
    }
}

impl Deref for Connection {
    type Target = Endpoint;

    fn deref(&self) -> &Endpoint {
        &self.endpoint
    }
}
