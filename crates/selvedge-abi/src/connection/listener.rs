//! A listening socket, which the service thread turns into connection requests.

use std::sync::Arc;
use std::time::Duration;

use rustix::net;
use selvedge_process::service::{self, Client};
use selvedge_process::{Descriptor, Lock};
use selvedge_transport::connection;

use crate::boundary::Result;
use crate::events::{Events, Subject};
use crate::info::{Info, address};
use crate::request::{Request, RequestHandle};
use crate::socket;

/// What a request is reported with.
pub struct Reception {
    pub events: Arc<Events>,
    pub subject: Subject,
    pub fabric: usize,
    pub info: Info,
}

struct Listening {
    listener: connection::Listener,
    reception: Reception,
    registration: service::Registration,
}

pub struct Listener(Lock<Option<Listening>>);

impl Listener {
    pub fn start(socket: Descriptor, reception: Reception) -> Result<Arc<Self>> {
        let listener = Arc::new(Self(Lock::new(None)));
        let registration = service::Registration::new(Arc::downgrade(&listener) as _)?;
        let mut state = listener.0.lock()?;
        registration.watch(&socket)?;
        *state = Some(Listening {
            listener: connection::Listener::new(socket),
            reception,
            registration,
        });
        drop(state);
        Ok(listener)
    }

    pub fn set_backlog(&self, backlog: i32) -> Result {
        self.0
            .lock()?
            .as_ref()
            .map_or(Ok(()), |state| Ok(net::listen(state.listener.socket(), backlog)?))
    }

    /// Closes the socket now, even if the service thread still refers to the listener.
    pub fn stop(&self) {
        let _ = self.0.lock().map(|mut state| state.take());
    }
}

impl Client for Listener {
    fn on_ready(&self, _: bool) -> Option<Duration> {
        let mut guard = self.0.lock().ok()?;
        let Listening { listener, reception, registration } = guard.as_mut()?;
        listener.poll(
            |caller| registration.watch_for_input(caller),
            |request| {
                registration.unwatch(&request.socket);
                // A caller that has left costs only its own socket.
                let _ = reception.report(request.socket, &request.data);
            },
        )
    }
}

impl Reception {
    fn report(&self, socket: Descriptor, data: &[u8]) -> Result {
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
