//! Holding a name, and accepting callers so that neither a crowd nor a silent one holds up the rest.

use std::io::{self, ErrorKind};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net;
use selvedge_process::{Descriptor, reserve};
use selvedge_protocol::Name;

use super::{Directory, explain, socket};

/// Callers taken in one poll, so that a crowd of them cannot keep the program inside one call.
const ACCEPTS_A_POLL: usize = 32;
/// How long a caller may stay silent while others wait for its place.
const CROWDED_PATIENCE: Duration = Duration::from_millis(250);
/// How soon to accept again when places have run out, and when descriptors or memory have.
const CROWDED_PAUSE: Duration = Duration::from_millis(10);
const SHORTAGE_PAUSE: Duration = Duration::from_millis(50);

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
    /// Also puts the port that it got into `name`. With a `directory`, it listens there too.
    pub fn bind(
        name: &mut Name,
        ports: Option<RangeInclusive<u16>>,
        directory: Option<&Directory>,
    ) -> io::Result<Self> {
        let mut listeners = Self::default();
        if let Name::Ip(address) = name {
            let socket = socket::bind_in_range(*address, ports, socket::listen);
            let socket = socket.inspect_err(|e| log::warn!("cannot listen at {address}: {e}"))?;
            address.set_port(socket::local_address(&socket)?.port());
            listeners.sockets.push(ListeningSocket::new(socket));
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

impl Drop for Listeners {
    fn drop(&mut self) {
        if let Some(file) = &self.file {
            let _ = std::fs::remove_file(file);
        }
    }
}
