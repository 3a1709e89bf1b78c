//! Turns a listening socket's callers into connection requests. No caller can hold up another.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{self, SocketFlags};
use selvedge_process::{Descriptor, reserve};

use super::{Incoming, REQUEST};

/// Peers that have connected and not yet said what they want. Others wait in the kernel's backlog.
const MAX_SILENT: usize = 256;
const PATIENCE: Duration = Duration::from_secs(10);
/// How long one may stay silent while others wait for its place.
const CROWDED_PATIENCE: Duration = Duration::from_millis(250);
/// How soon to accept again when descriptors or places have run out.
const BACK_OFF: Duration = Duration::from_millis(50);

/// A caller that waits for an answer. Dropping it refuses the caller.
#[derive(Debug)]
pub struct Request {
    pub socket: Descriptor,
    /// What the calling program sent with it.
    pub data: Vec<u8>,
}

/// A listening socket, and the callers whose requests have not arrived yet.
#[derive(Debug)]
pub struct Listener {
    socket: Descriptor,
    silent: VecDeque<(Descriptor, Incoming, Instant)>,
    /// The last poll left callers in the backlog.
    is_backing_off: bool,
    /// A shortage has been logged, and nothing accepted since.
    has_warned: bool,
}

impl Listener {
    /// `socket` listens already, and does not block.
    pub fn new(socket: Descriptor) -> Self {
        Self { socket, silent: VecDeque::new(), is_backing_off: false, has_warned: false }
    }

    pub fn socket(&self) -> &Descriptor {
        &self.socket
    }

    /// The sockets on which input calls for another [`Listener::poll`].
    pub fn awaited(&self) -> impl Iterator<Item = &Descriptor> {
        let callers = self.silent.iter().map(|(caller, ..)| caller);
        callers.chain((!self.is_backing_off).then_some(&self.socket))
    }

    /// Takes callers and reads what they have sent, without waiting. `watch` is shown each new socket,
    /// and `deliver` gets each whole request. Gives the time after which to poll even with no input.
    pub fn poll(
        &mut self,
        watch: impl Fn(&Descriptor) -> io::Result<()>,
        mut deliver: impl FnMut(Request),
    ) -> Option<Duration> {
        self.is_backing_off = !self.accept_all(watch, &mut deliver);
        self.hear_all(&mut deliver);
        let oldest =
            self.silent.front().map(|(.., since)| PATIENCE.saturating_sub(since.elapsed()));
        if self.is_backing_off { Some(BACK_OFF) } else { oldest }
    }

    /// False if some peers are left in the backlog.
    fn accept_all(
        &mut self,
        watch: impl Fn(&Descriptor) -> io::Result<()>,
        deliver: &mut impl FnMut(Request),
    ) -> bool {
        loop {
            let is_mute = |(.., since): &(_, _, Instant)| since.elapsed() > CROWDED_PATIENCE;
            if self.silent.len() >= MAX_SILENT {
                self.hear_all(deliver);
            }
            if self.silent.len() >= MAX_SILENT && !self.silent.front().is_some_and(is_mute) {
                return false;
            }
            match self.accept().and_then(|peer| watch(&peer).map(|()| peer)) {
                Ok(peer) => {
                    self.has_warned = false;
                    self.silent.push_back((peer, Incoming::default(), Instant::now()));
                    self.silent.drain(..self.silent.len().saturating_sub(MAX_SILENT));
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => return true,
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    if !std::mem::replace(&mut self.has_warned, true) {
                        log::warn!("cannot accept connections for now: {error}");
                    }
                    return false;
                }
            }
        }
    }

    fn accept(&self) -> io::Result<Descriptor> {
        if reserve::is_needed() {
            return Err(ErrorKind::OutOfMemory.into());
        }
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        Descriptor::open(|| net::accept_with(&self.socket, flags))
    }

    fn hear_all(&mut self, deliver: &mut impl FnMut(Request)) {
        for (peer, mut incoming, since) in std::mem::take(&mut self.silent) {
            match incoming.receive(&peer) {
                Err(Errno::AGAIN) if since.elapsed() < PATIENCE => {
                    self.silent.push_back((peer, incoming, since))
                }
                Ok((REQUEST, data)) => deliver(Request { socket: peer, data }),
                Err(Errno::AGAIN) => log::warn!("dropping a caller whose request stalled"),
                // A stranger, or one who left, costs only its own socket.
                _ => {}
            }
        }
    }
}
