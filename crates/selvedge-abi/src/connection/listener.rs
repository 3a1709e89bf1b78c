//! A listening socket, which the service thread turns into connection requests.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::net;
use selvedge_ffi::*;
use selvedge_process::service::{self, Client};
use selvedge_process::{Descriptor, Lock};

use super::greeting::{self, Incoming};
use super::request::{Request, Ticket};
use crate::boundary::{Code, Result};
use crate::info::{Info, address};
use crate::queue::events::{Events, Subject};
use crate::socket;

/// Peers that have connected and not yet said what they want. Others wait in the kernel's backlog.
const MAX_SILENT: usize = 256;
const PATIENCE: Duration = Duration::from_secs(10);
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
    ticket: service::Ticket,
    silent: VecDeque<(Descriptor, Incoming, Instant)>,
}

pub struct Listener(Lock<Option<Listening>>);

impl Listener {
    pub fn start(socket: Descriptor, reception: Reception) -> Result<Arc<Self>> {
        let listener = Arc::new(Self(Lock::new(None)));
        let ticket = service::Ticket::new(Arc::downgrade(&listener) as _)?;
        let mut state = listener.0.lock()?;
        ticket.watch(&socket)?;
        *state = Some(Listening { socket, reception, ticket, silent: VecDeque::new() });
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
    fn visit(&self, _: bool) -> Option<Duration> {
        let mut guard = self.0.lock().ok()?;
        let state = guard.as_mut()?;
        let is_drained = state.accept_all();
        state.hear_all();
        let oldest =
            state.silent.front().map(|(.., since)| PATIENCE.saturating_sub(since.elapsed()));
        if is_drained { oldest } else { Some(BACK_OFF) }
    }

    fn exiting(&self) {}
}

impl Listening {
    /// False if some peers are left in the backlog.
    fn accept_all(&mut self) -> bool {
        while self.silent.len() < MAX_SILENT {
            match Descriptor::open(|| net::accept_with(&self.socket, socket::FLAGS))
                .map_err(Code::from)
            {
                Ok(peer) if self.ticket.watch(&peer).is_ok() => {
                    self.silent.push_back((peer, Incoming::default(), Instant::now()))
                }
                Ok(_) | Err(Code(FI_ECONNABORTED | FI_EINTR)) => {}
                Err(Code(code)) => return code == FI_EAGAIN,
            }
        }
        false
    }

    fn hear_all(&mut self) {
        for (peer, mut incoming, since) in std::mem::take(&mut self.silent) {
            match incoming.receive(&peer) {
                Err(Code(FI_EAGAIN)) if since.elapsed() < PATIENCE => {
                    self.silent.push_back((peer, incoming, since))
                }
                Ok((greeting::REQUEST, data)) => {
                    self.ticket.unwatch(&peer);
                    let _ = self.reception.announce(peer, &data);
                }
                // A stranger, or one who left or took too long, costs only its own socket.
                _ => {}
            }
        }
    }
}

impl Reception {
    fn announce(&self, socket: Descriptor, data: &[u8]) -> Result {
        let (local, peer) = (socket::local_address(&socket)?, socket::peer_address(&socket)?);
        let ticket = Ticket::issue(Request { socket, local, peer }, self.fabric);
        let info = Info {
            source: address::encode_socket(self.info.addr_format, local),
            destination: address::encode_socket(self.info.addr_format, peer),
            handle: ticket.0 as _,
            ..self.info.clone()
        };
        self.events.request(self.subject, &info, ticket, data);
        Ok(())
    }
}
