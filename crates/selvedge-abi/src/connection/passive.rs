//! Passive endpoints. The service thread turns their callers into connection requests.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use selvedge_ffi::*;
use selvedge_process::service::{Client, Registration};
use selvedge_process::{Descriptor, Lock};

use selvedge_transport::connection::{self, Listener, Request};

use super::check_data;
use crate::boundary::*;
use crate::events::{EventQueue, Subject};
use crate::fabric::Fabric;
use crate::info::{Info, address};
use crate::provider::offer::CM_DATA_SIZE;
use crate::request::{Caller, RequestHandle};
use crate::socket;

struct State {
    address: SocketAddr,
    /// Bound, and not yet listening.
    socket: Option<Descriptor>,
    listener: Option<(Listener, Registration, Subject)>,
    queue: Option<Held<EventQueue>>,
    backlog: i32,
}

impl State {
    fn bind(&mut self) -> Result {
        if self.socket.is_none() && self.listener.is_none() {
            self.address =
                socket::local_address(self.socket.insert(socket::bound_stream(self.address)?))?;
        }
        Ok(())
    }
}

/// The part of a passive endpoint that the service thread refers to.
struct Reception {
    info: Info,
    /// The fabric's address.
    fabric: usize,
    state: Lock<State>,
}

impl Reception {
    fn report(&self, queue: &EventQueue, subject: Subject, request: Request) -> Result {
        let Request { socket, data, is_stock } = request;
        let (local, peer) = (socket::local_address(&socket)?, socket::peer_address(&socket)?);
        let handle = RequestHandle::issue(Caller { socket, is_stock }, (local, peer), self.fabric);
        let [source, destination] =
            [local, peer].map(|end| address::encode_socket(self.info.addr_format, end));
        let info = Info { source, destination, handle: handle.0 as _, ..self.info.clone() };
        queue.events.request(subject, &info, handle, &data);
        Ok(())
    }
}

impl Client for Reception {
    fn on_ready(&self, _: bool) -> Option<Duration> {
        let State { listener, queue, .. } = &mut *self.state.lock().ok()?;
        let ((listener, registration, subject), queue) = listener.as_mut().zip(queue.as_ref())?;
        let deliver = |request: Request| {
            registration.unwatch(&request.socket);
            // A caller that has left costs only its own socket.
            let _ = self.report(queue, *subject, request);
        };
        listener.poll(|caller| registration.watch_for_input(caller), deliver)
    }
}

pub struct Passive {
    reception: Arc<Reception>,
    _fabric: Held<Fabric>,
}

identity!(Passive, fid_pep);

impl Kind for Passive {
    /// It lets go of everything now, even if the service thread still refers to the reception.
    fn closing(this: &Object<Self>) {
        let Ok(mut state) = this.reception.state.lock() else { return };
        let (_sockets, queue) = ((state.socket.take(), state.listener.take()), state.queue.take());
        drop(state);
        queue.inspect(|queue| queue.events.forget(this.address()));
    }

    fn bind(this: &Object<Self>, other: Fid, flags: u64) -> Result {
        only(flags, 0)?;
        let mut state = this.reception.state.lock()?;
        require(state.queue.is_none(), FI_EINVAL)?;
        state.queue = Some(other.hold()?);
        Ok(())
    }

    fn control(this: &Object<Self>, command: Command) -> Result {
        let Command::Backlog(backlog) = command else { return Err(Code(FI_ENOSYS)) };
        let mut state = this.reception.state.lock()?;
        state.backlog = backlog;
        let Some((listener, ..)) = &state.listener else { return Ok(()) };
        Ok(rustix::net::listen(listener.socket(), backlog)?)
    }
}

impl Passive {
    /// Hands its address to an active endpoint, as fi_endpoint(3) allows until it listens.
    pub fn surrender(&self) -> Result<Descriptor> {
        let mut state = self.reception.state.lock()?;
        state.bind()?;
        state.socket.take().ok_or(Code(FI_EOPBADSTATE))
    }
}

pub fn open(fabric: &Object<Fabric>, info: Raw<fi_info>, result: New<fid_pep>) -> Result {
    let info = fabric.read_info(info)?;
    require(fabric.provider.has(FI_EP_MSG), FI_ENOSYS)?;
    require(info.endpoint.r#type == FI_EP_MSG, FI_EINVAL)?;
    let address = address::source_or_any(&info)?;
    let mut state = State { address, socket: None, listener: None, queue: None, backlog: i32::MAX };
    if state.address.port() != 0 {
        state.bind()?;
    }
    let reception = Reception { info, fabric: fabric.address(), state: Lock::new(state) };
    let passive = Passive { reception: Arc::new(reception), _fabric: fabric.hold() };
    result.publish(passive, FI_CLASS_PEP, |fid| fid_pep { fid, ops: &OPTIONS, cm: &CM })
}

static OPTIONS: fi_ops_ep = table!(fi_ops_ep {
    cancel: unsupported,
    getopt,
    setopt: unsupported,
    tx_ctx: unsupported,
    rx_ctx: unsupported,
    rx_size_left: unsupported,
    tx_size_left: unsupported
});

static CM: fi_ops_cm = table!(fi_ops_cm {
    setname,
    getname,
    getpeer: unsupported,
    connect: unsupported,
    listen,
    accept: unsupported,
    reject,
    shutdown: unsupported,
    join: unsupported
});

fn getopt(_: Fid, level: i32, option: i32, value: Reply) -> Result {
    require((level, option) == (FI_OPT_ENDPOINT, FI_OPT_CM_DATA_SIZE), FI_ENOPROTOOPT)?;
    value.put(&CM_DATA_SIZE.to_ne_bytes())
}

fn setname(passive: &Object<Passive>, name: &[u8]) -> Result {
    let address =
        address::decode_socket(passive.reception.info.addr_format, name).ok_or(INVALID)?;
    let mut state = passive.reception.state.lock()?;
    require(state.listener.is_none(), FI_EOPBADSTATE)?;
    (state.address, state.socket) = (address, None);
    state.bind()
}

fn getname(passive: &Object<Passive>, name: Reply) -> Result {
    let mut state = passive.reception.state.lock()?;
    state.bind()?;
    name.put(&address::encode_socket(passive.reception.info.addr_format, state.address))
}

fn listen(Own(passive): Own<Passive>) -> Result {
    let mut state = passive.reception.state.lock()?;
    require(state.queue.is_some(), FI_ENOEQ)?;
    state.bind()?;
    let socket = state.socket.take().ok_or(Code(FI_EOPBADSTATE))?;
    rustix::net::listen(&socket, state.backlog)?;
    let registration = Registration::new(Arc::downgrade(&passive.reception) as _)?;
    registration.watch(&socket)?;
    let mut listener = Listener::new(socket);
    listener.admits_stock = true;
    state.listener = Some((listener, registration, Subject::of(passive)));
    Ok(())
}

fn reject(_: Fid, handle: Raw<fid>, data: &[u8]) -> Result {
    check_data(data)?;
    let socket = RequestHandle(handle.address()).consume()?.socket;
    // A peer that has gone needs no answer.
    connection::send(&socket, connection::REJECT, data).or(Ok(()))
}
