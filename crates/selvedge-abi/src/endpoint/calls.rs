//! An endpoint's tables for control and for connection management.

use std::ffi::c_void;

use selvedge_engine::{Error, Name};
use selvedge_ffi::*;

use super::{Endpoint, Role, open, options};
use crate::boundary::object::Object;
use crate::boundary::unsupported::unsupported;
use crate::boundary::{
    Code, INVALID, Result, array, counted, only, posted, put_bytes, require, status,
};
use crate::connection::active::Connection;
use crate::connection::connection_data;
use crate::work::By;
use crate::{collective, datagram};

pub const NO_OPERATIONS: fi_ops_ep = fi_ops_ep {
    size: size_of::<fi_ops_ep>(),
    cancel: unsupported(),
    getopt: unsupported(),
    setopt: unsupported(),
    tx_ctx: unsupported(),
    rx_ctx: unsupported(),
    rx_size_left: unsupported(),
    tx_size_left: unsupported(),
};

pub static OPS: fi_ops_ep = fi_ops_ep {
    size: size_of::<fi_ops_ep>(),
    cancel,
    getopt: options::get,
    setopt: options::set,
    tx_ctx: open::transmit_context,
    rx_ctx: open::receive_context,
    rx_size_left: size_left::<true>,
    tx_size_left: size_left::<false>,
};

pub static CM: fi_ops_cm = fi_ops_cm {
    size: size_of::<fi_ops_cm>(),
    setname,
    getname,
    getpeer,
    connect,
    listen: unsupported(),
    accept,
    reject: unsupported(),
    shutdown,
    join,
};

/// A receive, collective or trigger that is still waiting fails. Anything else is left to finish if it can.
unsafe extern "C" fn cancel(head: *mut fid, context: *mut c_void) -> isize {
    posted(|| {
        // SAFETY: the contract of fi_endpoint(3).
        let (this, context) =
            (unsafe { Object::<Endpoint>::checked(head)? }.base(), context as usize);
        this.datagrams.get().inspect(|datagrams| datagrams.cancel(context));
        this.root().collectives.get().inspect(|collectives| collectives.cancel(context));
        match this.receiver.get().map(|receiver| receiver.cancel(context)) {
            None | Some(Err(Error::NoMessage)) => {}
            Some(result) => return Ok(result?),
        }
        this.sender.get().map(|sender| sender.cancel(context)).transpose()?;
        let jobs = this.domain.schedule.withdraw(By::Handle(context), |job| job.is_on(this))?;
        jobs.into_iter().for_each(|job| job.fail(Error::Cancelled));
        Ok(())
    })
}

/// Queues grow as needed, so there is always room for as many as were promised.
unsafe extern "C" fn size_left<const IS_RECEIVE: bool>(head: *mut fid_ep) -> isize {
    counted(|| {
        // SAFETY: the contract of fi_endpoint(3).
        let this = unsafe { Object::<Endpoint>::checked(head)? }.base();
        require(this.setup.lock()?.is_enabled, FI_EOPBADSTATE)?;
        Ok(if IS_RECEIVE { this.info.rx.size } else { this.info.tx.size })
    })
}

unsafe extern "C" fn setname(head: *mut fid, name: *mut c_void, len: usize) -> i32 {
    // SAFETY: the contract of fi_cm(3).
    status(|| unsafe {
        let this = Object::<Endpoint>::checked(head)?;
        this.rename(this.domain.names().decode(array(name.cast(), len)?).ok_or(INVALID)?)
    })
}

unsafe fn put_name(this: &Endpoint, name: &Name, buffer: *mut c_void, room: *mut usize) -> Result {
    // SAFETY: the caller passes the program's buffer and its size.
    require(unsafe { put_bytes(&this.domain.names().encode(name), buffer, room)? }, FI_ETOOSMALL)
}

unsafe extern "C" fn getname(head: *mut fid, buffer: *mut c_void, room: *mut usize) -> i32 {
    // SAFETY: the contract of fi_cm(3).
    status(|| unsafe {
        Object::<Endpoint>::checked(head)
            .and_then(|this| put_name(this, &this.name()?, buffer, room))
    })
}

unsafe fn connected<'a>(
    head: *mut fid_ep,
) -> Result<(&'a Object<Endpoint>, &'a std::sync::Arc<Connection>)> {
    // SAFETY: the caller passes an open endpoint.
    let this = unsafe { Object::<Endpoint>::checked(head)? }.base();
    if let Role::Connected(connection) = &this.role {
        Ok((this, connection))
    } else {
        Err(Code(FI_ENOSYS))
    }
}

unsafe extern "C" fn getpeer(head: *mut fid_ep, buffer: *mut c_void, room: *mut usize) -> i32 {
    // SAFETY: the contract of fi_cm(3).
    status(|| unsafe {
        connected(head).and_then(|(this, connection)| {
            put_name(this, &Name::Ip(connection.peer()?), buffer, room)
        })
    })
}

unsafe extern "C" fn connect(
    head: *mut fid_ep,
    peer: *const c_void,
    data: *const c_void,
    len: usize,
) -> i32 {
    // SAFETY: the contract of fi_cm(3).
    status(|| unsafe {
        let ((this, connection), data) = (connected(head)?, connection_data(data, len)?);
        let format = this.domain.names();
        let peer = if peer.is_null() { &this.info.destination } else { format.bytes_at(peer) };
        let Some(Name::Ip(peer)) = format.decode(peer) else { return Err(INVALID) };
        this.enable()?;
        connection.dial(this, peer, data)
    })
}

unsafe extern "C" fn accept(head: *mut fid_ep, data: *const c_void, len: usize) -> i32 {
    // SAFETY: the contract of fi_cm(3).
    status(|| unsafe {
        let ((this, connection), data) = (connected(head)?, connection_data(data, len)?);
        this.enable()?;
        connection.accept(this, data)
    })
}

unsafe extern "C" fn shutdown(head: *mut fid_ep, flags: u64) -> i32 {
    status(|| {
        // SAFETY: the contract of fi_cm(3).
        let (this, connection) = unsafe { connected(head)? };
        only(flags, 0)?;
        connection.shut_down(this)
    })
}

unsafe extern "C" fn join(
    head: *mut fid_ep,
    group: *const c_void,
    flags: u64,
    result: *mut *mut fid_mc,
    context: *mut c_void,
) -> i32 {
    // SAFETY: the contract of fi_cm(3).
    status(|| unsafe {
        let this = Object::<Endpoint>::checked(head)?.base();
        require(!group.is_null() && !result.is_null(), FI_EINVAL)?;
        only(flags, FI_COLLECTIVE | FI_MULTICAST | FI_SEND | FI_RECV)?;
        match this.role {
            Role::Datagram if flags & FI_COLLECTIVE == 0 => {
                datagram::multicast::join(this, group, flags, result, context)
            }
            Role::Reliable | Role::Scalable | Role::Transmit(_) if flags & FI_COLLECTIVE != 0 => {
                collective::join(this, group.cast(), result, context)
            }
            _ => Err(Code(FI_ENOSYS)),
        }
    })
}
