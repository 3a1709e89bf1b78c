//! Holding a name, and accepting callers so that neither a crowd nor a silent one holds up the rest.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net;
use selvedge_process::{Descriptor, reserve};
use selvedge_protocol::Name;
use selvedge_protocol::rails::Rails;

use super::{Directory, explain, socket};

/// Callers taken in one poll, so that a crowd of them cannot keep the program inside one call.
const ACCEPTS_A_POLL: usize = 32;
/// How long a caller may stay silent while others wait for its place.
const CROWDED_PATIENCE: Duration = Duration::from_millis(250);
/// How soon to accept again when places have run out, and when descriptors or memory have.
const CROWDED_PAUSE: Duration = Duration::from_millis(10);
const SHORTAGE_PAUSE: Duration = Duration::from_millis(50);

/// How many ports are tried for one that is free on every rail.
const PORT_TRIES: u32 = 32;

/// Those who have been accepted, and have yet to say what they want.
pub(crate) trait Callers {
    /// More than this wait in the kernel's queue, where they cost us no descriptor.
    const MOST: usize;

    fn count(&self) -> usize;

    /// Drops one that has been silent for `patience`, if there is one.
    fn evict_silent(&mut self, patience: Duration) -> bool;

    fn admit(&mut self, socket: Descriptor) -> io::Result<()>;
}

#[derive(Debug)]
pub(crate) struct ListeningSocket {
    pub socket: Descriptor,
    /// Callers were left in the kernel's queue. The socket is not to be watched until this time.
    pub retry: Option<Instant>,
    /// A shortage has been logged, and nothing accepted since.
    has_warned: bool,
}

impl ListeningSocket {
    pub fn new(socket: Descriptor) -> Self {
        Self { socket, retry: None, has_warned: false }
    }

    /// Takes as many callers as it may, and sets [`Self::retry`].
    pub fn accept<C: Callers>(&mut self, callers: &mut C) {
        self.retry = self.accept_until_paused(callers).map(|pause| Instant::now() + pause);
    }

    fn accept_until_paused<C: Callers>(&mut self, callers: &mut C) -> Option<Duration> {
        for _ in 0..ACCEPTS_A_POLL {
            if callers.count() >= C::MOST && !callers.evict_silent(CROWDED_PATIENCE) {
                return Some(CROWDED_PAUSE);
            }
            let accept = || match reserve::is_needed() {
                true => Err(Errno::NOMEM),
                false => net::accept_with(&self.socket, socket::FLAGS),
            };
            match Descriptor::open(accept).and_then(|socket| callers.admit(socket)) {
                Ok(()) => self.has_warned = false,
                Err(error) if error.kind() == ErrorKind::WouldBlock => return None,
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    if !std::mem::replace(&mut self.has_warned, true) {
                        log::warn!("cannot accept callers for now: {}", explain(&error));
                    }
                    return Some(SHORTAGE_PAUSE);
                }
            }
        }
        Some(Duration::ZERO)
    }
}

/// The sockets that hold an endpoint's name.
#[derive(Default)]
pub(crate) struct Listeners {
    pub sockets: Vec<ListeningSocket>,
    file: Option<PathBuf>,
}

impl Listeners {
    /// Listens on each of `rails`, and drops those on which it cannot. It puts the port that it got into
    /// `name`, with as many of the rails as that holds. With a `directory`, it listens there too.
    pub fn bind(
        name: &mut Name,
        (ports, rails): (Option<RangeInclusive<u16>>, &mut Rails),
        directory: Option<&Directory>,
    ) -> io::Result<Self> {
        let mut listeners = Self::default();
        if let Some(address) = name.address() {
            let sockets = listen_on_rails(address, ports, rails);
            let sockets = sockets.inspect_err(|e| log::warn!("cannot listen at {address}: {e}"))?;
            *name = name_on_rails(socket::local_address(&sockets[0])?, rails);
            listeners.sockets.extend(sockets.into_iter().map(ListeningSocket::new));
        }
        if let Some(directory) = directory {
            let socket;
            (socket, listeners.file) = directory.bind(name)?;
            net::listen(&socket, i32::MAX)?;
            listeners.sockets.push(ListeningSocket::new(socket));
        }
        Ok(listeners)
    }
}

/// The socket at `address`, and then one at the same port on each other rail.
fn listen_on_rails(
    address: SocketAddr,
    mut ports: Option<RangeInclusive<u16>>,
    rails: &mut Rails,
) -> io::Result<Vec<Descriptor>> {
    let mut tries = if address.port() == 0 { PORT_TRIES } else { 1 };
    'another_port: loop {
        let mut sockets = vec![socket::bind_in_range(address, ports.clone(), socket::listen)?];
        let (port, mut usable) = (socket::local_address(&sockets[0])?.port(), Vec::new());
        tries -= 1;
        for rail in &rails.usable {
            let ip = rail.address.addr();
            let is_other = ip != address.ip() && !address.ip().is_unspecified();
            match is_other.then(|| socket::listen(rail.locate(ip, port))).transpose() {
                Ok(socket) => {
                    sockets.extend(socket);
                    usable.push(rail.clone());
                }
                Err(error) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {
                    return Err(error);
                }
                Err(error)
                    if error.kind() == ErrorKind::AddrInUse
                        && tries > 0
                        && ports.as_ref().is_none_or(|it| port < *it.end()) =>
                {
                    ports = ports.map(|ports| port + 1..=*ports.end());
                    continue 'another_port;
                }
                Err(error) => log::info!("not using {}, at port {port}: {error}", rail.name),
            }
        }
        rails.usable = usable;
        return Ok(sockets);
    }
}

fn name_on_rails(address: SocketAddr, rails: &Rails) -> Name {
    let spare = |index: usize| match rails.usable.get(index)?.address.addr() {
        IpAddr::V4(ip) => Some(ip),
        IpAddr::V6(_) => None,
    };
    match (address, spare(1)) {
        (SocketAddr::V4(first), Some(second)) if !first.ip().is_unspecified() => {
            Name::Multihomed(first, [second, spare(2).unwrap_or(Ipv4Addr::UNSPECIFIED)])
        }
        _ => Name::Ip(address),
    }
}

impl Drop for Listeners {
    fn drop(&mut self) {
        if let Some(file) = &self.file {
            let _ = std::fs::remove_file(file);
        }
    }
}
