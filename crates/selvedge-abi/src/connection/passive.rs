//! Passive endpoints.

use std::ffi::c_void;
use std::net::SocketAddr;
use std::sync::Arc;

use selvedge_ffi::*;
use selvedge_process::{Descriptor, Lock};

use super::listener::{Listener, Reception};
use super::{RequestHandle, connection_data};
use crate::boundary::object::{Held, Kind, Object};
use crate::boundary::unsupported::unsupported;
use crate::boundary::{Code, INVALID, Result, array, given, only, put_bytes, require, status};
use crate::fabric::Fabric;
use crate::info::{Info, address};
use crate::provider::offer::CM_DATA_SIZE;
use crate::queue::events::{EventQueue, Subject};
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
            state.queue.iter().for_each(|queue| queue.events.forget(this.fid() as usize));
        }
    }

    unsafe fn bind(this: &Object<Self>, other: *mut fid, flags: u64) -> Result {
        only(flags, 0)?;
        let mut state = this.state.lock()?;
        require(state.queue.is_none(), FI_EINVAL)?;
        // SAFETY: the caller's promise.
        state.queue = Some(unsafe { Object::<EventQueue>::checked(other)? }.hold());
        Ok(())
    }

    unsafe fn control(this: &Object<Self>, command: i32, argument: *mut c_void) -> Result {
        require(command == FI_BACKLOG, FI_ENOSYS)?;
        let mut state = this.state.lock()?;
        // SAFETY: the caller's promise.
        state.backlog = *unsafe { given(argument.cast())? };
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

pub unsafe extern "C" fn open(
    fabric: *mut fid_fabric,
    info: *mut fi_info,
    result: *mut *mut fid_pep,
    context: *mut c_void,
) -> i32 {
    // SAFETY: the contract of fi_endpoint(3).
    status(|| unsafe {
        let fabric = Object::<Fabric>::checked(fabric)?.hold();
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
        let passive = Passive { info, state: Lock::new(state), fabric };
        Object::publish(passive, FI_CLASS_PEP, context, result, |fid| fid_pep {
            fid,
            ops: &OPTIONS,
            cm: &CM,
        })
        .map(drop)
    })
}

static OPTIONS: fi_ops_ep = fi_ops_ep { getopt, ..crate::endpoint::NO_OPERATIONS };

static CM: fi_ops_cm = fi_ops_cm {
    size: size_of::<fi_ops_cm>(),
    setname,
    getname,
    getpeer: unsupported(),
    connect: unsupported(),
    listen,
    accept: unsupported(),
    reject,
    shutdown: unsupported(),
    join: unsupported(),
};

unsafe extern "C" fn getopt(
    _: *mut fid,
    level: i32,
    option: i32,
    value: *mut c_void,
    room: *mut usize,
) -> i32 {
    status(|| {
        require((level, option) == (FI_OPT_ENDPOINT, FI_OPT_CM_DATA_SIZE), FI_ENOPROTOOPT)?;
        // SAFETY: the contract of fi_endpoint(3).
        require(unsafe { put_bytes(&CM_DATA_SIZE.to_ne_bytes(), value, room)? }, FI_ETOOSMALL)
    })
}

unsafe extern "C" fn setname(passive: *mut fid, name: *mut c_void, len: usize) -> i32 {
    // SAFETY: the contract of fi_cm(3).
    status(|| unsafe {
        let passive = Object::<Passive>::own(passive);
        let address = address::decode_socket(passive.info.addr_format, array(name.cast(), len)?)
            .ok_or(INVALID)?;
        let mut state = passive.state.lock()?;
        require(state.listener.is_none(), FI_EOPBADSTATE)?;
        (state.address, state.socket) = (address, None);
        state.bind()
    })
}

unsafe extern "C" fn getname(passive: *mut fid, name: *mut c_void, room: *mut usize) -> i32 {
    // SAFETY: the contract of fi_cm(3).
    status(|| unsafe {
        let passive = Object::<Passive>::own(passive);
        let mut state = passive.state.lock()?;
        state.bind()?;
        require(
            put_bytes(
                &address::encode_socket(passive.info.addr_format, state.address),
                name,
                room,
            )?,
            FI_ETOOSMALL,
        )
    })
}

unsafe extern "C" fn listen(passive: *mut fid_pep) -> i32 {
    status(|| {
        // SAFETY: the contract of fi_cm(3).
        let passive = unsafe { Object::<Passive>::own(passive) };
        let mut state = passive.state.lock()?;
        let events = state.queue.as_ref().ok_or(Code(FI_ENOEQ))?.events.clone();
        state.bind()?;
        let socket = state.socket.take().ok_or(Code(FI_EOPBADSTATE))?;
        rustix::net::listen(&socket, state.backlog)?;
        let (subject, fabric) = (Subject::of(passive), passive.fabric.fid() as usize);
        state.listener = Some(Listener::start(
            socket,
            Reception { events, subject, fabric, info: passive.info.clone() },
        )?);
        Ok(())
    })
}

unsafe extern "C" fn reject(
    _: *mut fid_pep,
    handle: *mut fid,
    data: *const c_void,
    len: usize,
) -> i32 {
    status(|| {
        // SAFETY: the contract of fi_cm(3).
        let data = unsafe { connection_data(data, len)? };
        RequestHandle(handle as usize).consume()?.reject(data);
        Ok(())
    })
}
