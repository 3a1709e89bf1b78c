//! Connections: an endpoint with exactly one peer, for programs that are clients and servers.

use std::collections::VecDeque;
use std::net::{SocketAddr, ToSocketAddrs};
use std::ops::Deref;
use std::os::fd::AsFd;
use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::sync::{Arc, Mutex, OnceLock, TryLockError, Weak};
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::io::Errno;
use selvedge_engine::{self as engine, Fault};
use selvedge_process::{Descriptor, Generation, limits, locked};
use selvedge_transport::connection::{self, Incoming, Request};

use crate::alarm::Alarm;
use crate::error::During;
use crate::socket::Waiter;
use crate::{Builder, Endpoint, Peer, Result, socket};

/// How soon a task tries again to accept while a thread is doing so.
const TURN: Duration = Duration::from_millis(5);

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
    /// Made when a task first accepts.
    alarm: OnceLock<Arc<Alarm>>,
}

#[derive(Debug)]
struct Callers {
    listener: connection::Listener,
    requests: VecDeque<Request>,
}

impl Callers {
    /// The next request, or else how long to wait at most for input on the listener's sockets.
    fn next(&mut self) -> std::result::Result<Request, Option<Duration>> {
        let Self { listener, requests } = self;
        let mut timeout = None;
        if requests.is_empty() {
            let make_room = |socket: &Descriptor| {
                limits::make_room_beyond(socket.as_fd());
                Ok(())
            };
            timeout = listener.poll(make_room, |request| requests.push_back(request));
        }
        requests.pop_front().ok_or(timeout)
    }

    fn wait_for_request(&mut self) -> engine::Result<Request> {
        loop {
            match self.next() {
                Ok(request) => return Ok(request),
                Err(timeout) => socket::wait_for(self.listener.awaited(), PollFlags::IN, timeout)?,
            };
        }
    }

    /// [`Callers::next`], which has `alarm` ring for that input.
    fn next_for(
        &mut self,
        alarm: &Alarm,
    ) -> engine::Result<std::result::Result<Request, Option<Duration>>> {
        let next = self.next();
        if next.is_err() {
            self.listener.awaited().try_for_each(|socket| alarm.watch(socket))?;
            // An alarm rings only for new input, and a poll may have left some.
            if socket::wait_for(self.listener.awaited(), PollFlags::IN, Some(Duration::ZERO))? {
                return Ok(Err(Some(Duration::ZERO)));
            }
        }
        Ok(next)
    }
}

/// Asks the listener at the other end of `socket` for a connection, and waits until it accepts.
async fn request(socket: &Descriptor, waiter: &Waiter) -> engine::Result {
    let deadline = Instant::now() + engine::Config::peer_timeout();
    let mut answer = Incoming::default();
    let mut heard =
        connection::send(socket, connection::REQUEST, &[]).and_then(|()| answer.receive(socket));
    while heard == Err(Errno::AGAIN) {
        let left = deadline.checked_duration_since(Instant::now());
        waiter.wait_for(socket, PollFlags::IN, Some(left.ok_or(engine::Error::TimedOut)?)).await?;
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
        let connect = |address| Waiter::block_on(socket::connect(address, &Waiter::Thread));
        let socket = socket::at_any(address, connect).during("connect")?;
        Waiter::block_on(request(&socket, &Waiter::Thread)).during("connect")?;
        let (connection, outcome) = self.adopt(socket, true, Weak::new())?;
        connection.unless(outcome.recv().unwrap_or(Err(Fault::Closed)))
    }

    /// As [`Builder::connect`], but it never blocks. It takes no host's name, since looking one up would.
    pub async fn connect_async(self, address: impl Into<SocketAddr>) -> Result<Connection> {
        let alarm = Alarm::new().during("start a thread")?;
        let waiter = Waiter::Task(alarm.clone());
        let socket = socket::connect(address.into(), &waiter).await.during("connect")?;
        request(&socket, &waiter).await.during("connect")?;
        alarm.unwatch(&socket);
        let (connection, outcome) = self.adopt(socket, true, Arc::downgrade(&alarm))?;
        loop {
            let rings = alarm.rings();
            let told = outcome.try_recv();
            if told != Err(TryRecvError::Empty) {
                return connection.unless(told.unwrap_or(Err(Fault::Closed)));
            }
            alarm.wait(rings, None).await.during("connect")?;
        }
    }

    /// Listens at `address` for connections, which get these settings.
    pub fn listener(self, address: impl ToSocketAddrs) -> Result<Listener> {
        let socket = socket::listen(address).during("listen")?;
        let address = socket::local_address(&socket).during("listen")?;
        let listener = connection::Listener::new(socket);
        let callers = Mutex::new(Callers { listener, requests: VecDeque::new() });
        let (generation, alarm) = (Generation::current(), OnceLock::new());
        Ok(Listener { address, callers, generation, builder: self, alarm })
    }

    /// The service thread runs the handshake, and the channel tells how it went. `alarm` rings then.
    fn adopt(
        self,
        socket: Descriptor,
        dialled: bool,
        alarm: Weak<Alarm>,
    ) -> Result<(Connection, Receiver<Outcome>)> {
        let endpoint = self.open_at(socket::local_address(&socket).during("connect")?, false)?;
        endpoint.peer(socket::peer_address(&socket).during("connect")?)?;
        let (ended, (report, outcome)) = (Arc::new(OnceLock::new()), mpsc::channel());
        let (record, receiver) = (ended.clone(), endpoint.0.tracker.receiver.clone());
        let watcher = Box::new(move |state: Outcome| {
            if let Err(fault) = state {
                let _ = (record.set(fault), receiver.shut());
            }
            let _ = report.send(state);
            alarm.upgrade().inspect(|alarm| alarm.ring_within(Duration::ZERO));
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
            if let Some(connection) = self.admit(request.during("accept a connection")?)? {
                return Ok(connection);
            }
        }
    }

    /// As [`Listener::accept`], but it never blocks. Dropping the future loses no caller.
    pub async fn accept_async(&self) -> Result<Connection> {
        const ACTION: &str = "accept a connection";
        self.check_owner().during(ACTION)?;
        let alarm = match self.alarm.get() {
            Some(alarm) => alarm,
            None => {
                Alarm::new().map(|new| self.alarm.get_or_init(|| new)).during("start a thread")?
            }
        };
        loop {
            let rings = alarm.rings();
            let next = match self.callers.try_lock() {
                Ok(mut callers) => callers.next_for(alarm),
                Err(TryLockError::Poisoned(callers)) => callers.into_inner().next_for(alarm),
                Err(TryLockError::WouldBlock) => Ok(Err(Some(TURN))),
            };
            match next.during(ACTION)?.map(|request| self.admit(request)) {
                Ok(Ok(None)) => {}
                Ok(Ok(Some(connection))) => return Ok(connection),
                Ok(Err(error)) => return Err(error),
                Err(timeout) => alarm.wait(rings, timeout).await.during(ACTION)?,
            }
        }
    }

    /// Gives `None` for a caller that has hung up already, which is no reason for a server to stop.
    fn admit(&self, Request { socket, .. }: Request) -> Result<Option<Connection>> {
        self.alarm.get().inspect(|alarm| alarm.unwatch(&socket));
        if connection::send(&socket, connection::ACCEPT, &[]).is_err() {
            return Ok(None);
        }
        match self.builder.clone().adopt(socket, false, Weak::new()) {
            Err(error) if error.is_hang_up() => Ok(None),
            adopted => Ok(Some(adopted?.0)),
        }
    }

    fn check_owner(&self) -> engine::Result {
        self.generation.is_current().then_some(()).ok_or(engine::Error::Inherited)
    }
}

impl Connection {
    fn unless(self, handshake: Outcome) -> Result<Self> {
        handshake.map(|()| self).map_err(engine::Error::Peer).during("connect")
    }

    /// See [`Endpoint::close`].
    pub fn close(self) -> impl Future<Output = Result<()>> + Send + use<> {
        self.endpoint.close()
    }

    /// See [`Endpoint::abort`].
    pub fn abort(self) {
        self.endpoint.abort();
    }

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
