//! Passive endpoints.

use std::net::SocketAddr;
use std::sync::Arc;

use selvedge_ffi::*;
use selvedge_process::{Descriptor, Lock};

use super::check_data;
use super::listener::{Listener, Reception};
use crate::boundary::{
    Code, Command, Context, Fid, Held, INVALID, Kind, Object, Out, Own, Raw, Reply, Result, only,
    require, unsupported,
};
use crate::events::{EventQueue, Subject};
use crate::fabric::Fabric;
use crate::info::{Info, address};
use crate::provider::offer::CM_DATA_SIZE;
use crate::request::RequestHandle;
use crate::socket;

struct State {
    address: SocketAddr,
    /// Bound, and not yet listening.
    socket: Option<Descriptor>,
    listener: Option<Arc<Listener>>,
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

pub struct Passive {
    info: Info,
    state: Lock<State>,
    fabric: Held<Fabric>,
}

identity!(Passive, fid_pep);

impl Kind for Passive {
    fn closing(this: &Object<Self>) {
        if let Ok(state) = this.state.lock() {
            state.listener.iter().for_each(|listener| listener.stop());
            state.queue.iter().for_each(|queue| queue.events.forget(this.address()));
        }
    }

    fn bind(this: &Object<Self>, other: Fid, flags: u64) -> Result {
        only(flags, 0)?;
        let mut state = this.state.lock()?;
        require(state.queue.is_none(), FI_EINVAL)?;
        state.queue = Some(other.hold()?);
        Ok(())
    }

    fn control(this: &Object<Self>, command: Command) -> Result {
        let Command::Backlog(backlog) = command else { return Err(Code(FI_ENOSYS)) };
        let mut state = this.state.lock()?;
        state.backlog = backlog;
        state.listener.as_ref().map_or(Ok(()), |listener| listener.set_backlog(state.backlog))
    }
}

impl Passive {
    /// Hands its address to an active endpoint, as fi_endpoint(3) allows until it listens.
    pub fn surrender(&self) -> Result<Descriptor> {
        let mut state = self.state.lock()?;
        state.bind()?;
        state.socket.take().ok_or(Code(FI_EOPBADSTATE))
    }
}

pub fn open(
    fabric: &Object<Fabric>,
    info: Raw<fi_info>,
    result: Out<*mut fid_pep>,
    context: Context,
) -> Result {
    let info = fabric.read_info(info)?;
    require(fabric.provider.has(FI_EP_MSG), FI_ENOSYS)?;
    require(info.endpoint.r#type == FI_EP_MSG, FI_EINVAL)?;
    let mut state = State {
        address: address::source_or_any(&info)?,
        socket: None,
        listener: None,
        queue: None,
        backlog: i32::MAX,
    };
    if state.address.port() != 0 {
        state.bind()?;
    }
    let passive = Passive { info, state: Lock::new(state), fabric: fabric.hold() };
    let head = |fid| fid_pep { fid, ops: &OPTIONS, cm: &CM };
    Object::publish(passive, FI_CLASS_PEP, (result, context), head).map(drop)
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
    let address = address::decode_socket(passive.info.addr_format, name).ok_or(INVALID)?;
    let mut state = passive.state.lock()?;
    require(state.listener.is_none(), FI_EOPBADSTATE)?;
    (state.address, state.socket) = (address, None);
    state.bind()
}

fn getname(passive: &Object<Passive>, name: Reply) -> Result {
    let mut state = passive.state.lock()?;
    state.bind()?;
    name.put(&address::encode_socket(passive.info.addr_format, state.address))
}

fn listen(Own(passive): Own<Passive>) -> Result {
    let mut state = passive.state.lock()?;
    let events = state.queue.as_ref().ok_or(Code(FI_ENOEQ))?.events.clone();
    state.bind()?;
    let socket = state.socket.take().ok_or(Code(FI_EOPBADSTATE))?;
    rustix::net::listen(&socket, state.backlog)?;
    let (subject, fabric) = (Subject::of(passive), passive.fabric.address());
    let reception = Reception { events, subject, fabric, info: passive.info.clone() };
    state.listener = Some(Listener::start(socket, reception)?);
    Ok(())
}

fn reject(_: Fid, handle: Raw<fid>, data: &[u8]) -> Result {
    check_data(data)?;
    RequestHandle(handle.address()).consume().map(|request| request.reject(data))
}
