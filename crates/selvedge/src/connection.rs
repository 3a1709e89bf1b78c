//! Connections: an endpoint with exactly one peer, for programs that are clients and servers.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::ops::Deref;
use std::sync::{Arc, OnceLock, mpsc};

use selvedge_engine::{self as engine, Fault};
use selvedge_process::{Descriptor, Generation};

use crate::error::During;
use crate::{Builder, Endpoint, Peer, Result, socket};

/// An [`Endpoint`] that is linked to one peer and listens for no other. It uses RDMA or TCP.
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
    socket: Descriptor,
    generation: Generation,
    builder: Builder,
}

impl Builder {
    /// Connects to a [`Listener`], and blocks until it has accepted.
    pub fn connect(self, address: impl ToSocketAddrs) -> Result<Connection> {
        let (connection, outcome) =
            self.adopt(socket::connect(address).during("connect")?, true)?;
        outcome
            .recv()
            .unwrap_or(Err(Fault::Closed))
            .map_err(engine::Error::Link)
            .during("connect")?;
        Ok(connection)
    }

    /// Listens at `address` for connections, which get these settings.
    pub fn listener(self, address: impl ToSocketAddrs) -> Result<Listener> {
        let socket = socket::listen(address).during("listen")?;
        Ok(Listener { socket, generation: Generation::current(), builder: self })
    }

    /// The service thread runs the handshake, and the channel tells how it went.
    fn adopt(
        self,
        socket: Descriptor,
        dialled: bool,
    ) -> Result<(Connection, mpsc::Receiver<Outcome>)> {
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
        self.use_socket(socket::local_address).during("find the listener's address")
    }

    /// Blocks until someone calls. The caller's key is checked in the background, so that a slow one
    /// holds up nobody; if it is wrong, the connection ends before any message passes.
    pub fn accept(&self) -> Result<Connection> {
        loop {
            let socket = self.use_socket(socket::accept).during("accept a connection")?;
            match self.builder.clone().adopt(socket, false) {
                // A caller that has hung up already is no reason for a server to stop.
                Err(error) if error.is_hang_up() => {}
                adopted => return Ok(adopted?.0),
            }
        }
    }

    fn use_socket<T>(&self, call: fn(&Descriptor) -> io::Result<T>) -> engine::Result<T> {
        self.generation.is_current().then_some(()).ok_or(engine::Error::Inherited)?;
        Ok(call(&self.socket)?)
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
        self.ended
            .get()
            .map_or(Ok(()), |&fault| Err(engine::Error::Link(fault)))
            .during("stay connected")
    }
}

impl Deref for Connection {
    type Target = Endpoint;

    fn deref(&self) -> &Endpoint {
        &self.endpoint
    }
}
