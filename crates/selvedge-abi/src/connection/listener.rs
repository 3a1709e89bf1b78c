//! A listening socket, which the service thread turns into connection requests.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::net;
use selvedge_ffi::*;
use selvedge_process::service::{self, Client};
use selvedge_process::{Descriptor, Lock, reserve};

use super::greeting::{self, Incoming};
use super::request::{Request, RequestHandle};
use crate::boundary::{Code, Result};
use crate::info::{Info, address};
use crate::queue::events::{Events, Subject};
use crate::socket;

/// Peers that have connected and not yet said what they want. Others wait in the kernel's backlog.
const MAX_SILENT: usize = 256;
const PATIENCE: Duration = Duration::from_secs(10);
/// How long one may stay silent while others wait for its place.
const CROWDED_PATIENCE: Duration = Duration::from_millis(250);
/// How soon to accept again when descriptors or places have run out.
const BACK_OFF: Duration = Duration::from_millis(50);

/// What a request is reported with.
pub struct Reception {
    pub events: Arc<Events>,
    pub subject: Subject,
    pub fabric: usize,
    pub info: Info,
}

struct Listening {
    socket: Descriptor,
    reception: Reception,
    registration: service::Registration,
    silent: VecDeque<(Descriptor, Incoming, Instant)>,
    /// A shortage has been logged, and nothing accepted since.
    has_warned: bool,
}

pub struct Listener(Lock<Option<Listening>>);

impl Listener {
    pub fn start(socket: Descriptor, reception: Reception) -> Result<Arc<Self>> {
        let listener = Arc::new(Self(Lock::new(None)));
        let registration = service::Registration::new(Arc::downgrade(&listener) as _)?;
        let mut state = listener.0.lock()?;
        registration.watch(&socket)?;
        *state = Some(Listening {
            socket,
            reception,
            registration,
            silent: VecDeque::new(),
            has_warned: false,
        });
        drop(state);
        Ok(listener)
    }

    pub fn set_backlog(&self, backlog: i32) -> Result {
        self.0.lock()?.as_ref().map_or(Ok(()), |state| Ok(net::listen(&state.socket, backlog)?))
    }

    /// Closes the socket now, even if the service thread still refers to the listener.
    pub fn stop(&self) {
        let _ = self.0.lock().map(|mut state| state.take());
    }
}

impl Client for Listener {
    fn on_ready(&self, _: bool) -> Option<Duration> {
        let mut guard = self.0.lock().ok()?;
        let state = guard.as_mut()?;
        let is_drained = state.accept_all();
        state.read_requests();
        let oldest =
            state.silent.front().map(|(.., since)| PATIENCE.saturating_sub(since.elapsed()));
        if is_drained { oldest } else { Some(BACK_OFF) }
    }

    fn exiting(&self) {}
}

impl Listening {
    /// False if some peers are left in the backlog.
    fn accept_all(&mut self) -> bool {
        loop {
            let is_mute = |(.., since): &(_, _, Instant)| since.elapsed() > CROWDED_PATIENCE;
            if self.silent.len() >= MAX_SILENT {
                self.read_requests();
            }
            if self.silent.len() >= MAX_SILENT && !self.silent.front().is_some_and(is_mute) {
                return false;
            }
            match self.accept() {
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
        let peer = Descriptor::open(|| net::accept_with(&self.socket, socket::FLAGS))?;
        self.registration.watch_for_input(&peer).map(|()| peer)
    }

    fn read_requests(&mut self) {
        for (peer, mut incoming, since) in std::mem::take(&mut self.silent) {
            match incoming.receive(&peer) {
                Err(Code(FI_EAGAIN)) if since.elapsed() < PATIENCE => {
                    self.silent.push_back((peer, incoming, since))
                }
                Ok((greeting::REQUEST, data)) => {
                    self.registration.unwatch(&peer);
                    let _ = self.reception.announce(peer, &data);
                }
                Err(Code(FI_EAGAIN)) => log::warn!("dropping a caller whose request stalled"),
                // A stranger, or one who left, costs only its own socket.
                _ => {}
            }
        }
    }
}

impl Reception {
    fn announce(&self, socket: Descriptor, data: &[u8]) -> Result {
        let (local, peer) = (socket::local_address(&socket)?, socket::peer_address(&socket)?);
        let handle = RequestHandle::issue(Request { socket, local, peer }, self.fabric);
        let info = Info {
            source: address::encode_socket(self.info.addr_format, local),
            destination: address::encode_socket(self.info.addr_format, peer),
            handle: handle.0 as _,
            ..self.info.clone()
        };
        self.events.request(self.subject, &info, handle, data);
        Ok(())
    }
}
