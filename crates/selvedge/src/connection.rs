//! Connections: an endpoint with exactly one peer, for programs that are clients and servers.

use std::net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::ops::Deref;
use std::sync::{Arc, OnceLock, mpsc};

use selvedge_engine::{self as engine, Fault};
use selvedge_process::Descriptor;

use crate::error::During;
use crate::{Builder, Endpoint, Peer, Result};

/// An [`Endpoint`] that is linked to one peer and listens for no other. It uses RDMA or TCP.
///
/// When the peer goes, operations in flight fail, waiting receives are cancelled, and messages that had
/// arrived can still be received.
#[derive(Debug)]
pub struct Connection {
    endpoint: Endpoint,
    ended: Arc<OnceLock<Fault>>,
}

/// Accepts [`Connection`]s.
#[derive(Debug)]
pub struct Listener {
    socket: TcpListener,
    builder: Builder,
}

impl Builder {
    /// Connects to a [`Listener`], and blocks until it has accepted.
    pub fn connect(self, address: impl ToSocketAddrs) -> Result<Connection> {
        let (connection, outcome) =
            self.adopt(TcpStream::connect(address).during("connect")?, true)?;
        outcome
            .recv()
            .unwrap_or(Err(Fault::Closed))
            .map_err(engine::Error::Link)
            .during("connect")?;
        Ok(connection)
    }

    /// Listens at `address` for connections, which get these settings.
    pub fn listener(self, address: impl ToSocketAddrs) -> Result<Listener> {
        Ok(Listener { socket: TcpListener::bind(address).during("listen")?, builder: self })
    }

    /// The service thread runs the handshake, and the channel tells how it went.
    fn adopt(
        self,
        socket: TcpStream,
        dialled: bool,
    ) -> Result<(Connection, mpsc::Receiver<Outcome>)> {
        socket.set_nonblocking(true).during("connect")?;
        let endpoint = self.open_at(socket.local_addr().during("connect")?, false)?;
        endpoint.peer(socket.peer_addr().during("connect")?)?;
        let socket = Descriptor::open(|| std::io::Result::Ok(socket.into())).during("connect")?;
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
        self.socket.local_addr().during("find the listener's address")
    }

    /// Blocks until someone calls. The caller's key is checked in the background, so that a slow one
    /// holds up nobody; if it is wrong, the connection ends before any message passes.
    pub fn accept(&self) -> Result<Connection> {
        let (socket, _) = self.socket.accept().during("accept a connection")?;
        Ok(self.builder.clone().adopt(socket, false)?.0)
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
