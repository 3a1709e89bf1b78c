//! Reads and writes of a peer's memory: fi_rma(3).

use std::ffi::c_void;
use std::ptr::null_mut;

use selvedge_engine::{Buffer, Rma};
use selvedge_ffi::*;

use super::{Context, Descriptor, INJECTED, Operation, Spans, endpoint};
use crate::boundary::{Result, given, posted};
use crate::endpoint::Endpoint;

pub static OPS: fi_ops_rma = fi_ops_rma {
    size: size_of::<fi_ops_rma>(),
    read,
    readv: with_pieces::<FI_READ>,
    readmsg: described::<FI_READ>,
    write,
    writev: with_pieces::<FI_WRITE>,
    writemsg: described::<FI_WRITE>,
    inject,
    writedata,
    injectdata,
};

/// A peer, an address there, and its key.
type Place = (fi_addr_t, u64, u64);

/// `direction` is `FI_READ` or `FI_WRITE`.
#[inline(always)]
fn operation(direction: u64, mut rma: Rma<'static>, spans: Spans) -> Operation {
    if direction == FI_WRITE {
        return Operation::Write(rma, spans);
    }
    rma.flags &= !(FI_INJECT | FI_REMOTE_CQ_DATA);
    Operation::Read(rma, spans)
}

#[inline(always)]
fn one_range(
    ep: &Endpoint,
    direction: u64,
    buffer: Buffer,
    (to, address, key): Place,
    data: u64,
    context: Context,
    flags: u64,
) -> Operation {
    let rma =
        Rma { buffer, to: ep.route.to(to), spans: &[], data, context: context as usize, flags };
    operation(direction, rma, Spans::one(address, buffer.len(), key))
}

/// # Safety
/// The message is well formed, and its memory outlasts the operation.
#[inline(always)]
pub unsafe fn to_access(
    ep: &Endpoint,
    direction: u64,
    message: &fi_msg_rma,
    flags: u64,
) -> Result<Operation> {
    // SAFETY: the caller's promise.
    let (buffer, spans) = unsafe {
        (
            ep.gather(message.msg_iov, message.desc, message.iov_count, 1)?,
            Spans::read(message.rma_iov, message.rma_iov_count, 1)?,
        )
    };
    let (to, context, flags) =
        (ep.route.to(message.addr), message.context as usize, ep.transmit_flags(flags)?);
    Ok(operation(
        direction,
        Rma { buffer, to, spans: &[], data: message.data, context, flags },
        spans,
    ))
}

unsafe extern "C" fn read(
    head: *mut fid_ep,
    start: *mut c_void,
    len: usize,
    descriptor: Descriptor,
    to: fi_addr_t,
    address: u64,
    key: u64,
    context: Context,
) -> isize {
    // SAFETY: the contract of fi_rma(3).
    posted(|| unsafe {
        let ep = endpoint(head);
        let (buffer, flags) = (ep.buffer(start, len, descriptor)?, ep.transmit.flags());
        ep.post(one_range(ep, FI_READ, buffer, (to, address, key), 0, context, flags))
    })
}

unsafe extern "C" fn with_pieces<const DIRECTION: u64>(
    head: *mut fid_ep,
    pieces: *const iovec,
    descriptors: *mut Descriptor,
    count: usize,
    to: fi_addr_t,
    address: u64,
    key: u64,
    context: Context,
) -> isize {
    // SAFETY: the contract of fi_rma(3).
    posted(|| unsafe {
        let ep = endpoint(head);
        let (buffer, flags) = (ep.gather(pieces, descriptors, count, 1)?, ep.transmit.flags());
        ep.post(one_range(ep, DIRECTION, buffer, (to, address, key), 0, context, flags))
    })
}

unsafe extern "C" fn described<const DIRECTION: u64>(
    head: *mut fid_ep,
    message: *const fi_msg_rma,
    flags: u64,
) -> isize {
    // SAFETY: the contract of fi_rma(3).
    posted(|| unsafe {
        endpoint(head).post(to_access(endpoint(head), DIRECTION, given(message)?, flags)?)
    })
}

unsafe extern "C" fn write(
    head: *mut fid_ep,
    start: *const c_void,
    len: usize,
    descriptor: Descriptor,
    to: fi_addr_t,
    address: u64,
    key: u64,
    context: Context,
) -> isize {
    // SAFETY: the contract of fi_rma(3).
    posted(|| unsafe {
        let ep = endpoint(head);
        let (buffer, flags) = (ep.buffer(start, len, descriptor)?, ep.transmit.flags());
        ep.post(one_range(ep, FI_WRITE, buffer, (to, address, key), 0, context, flags))
    })
}

unsafe extern "C" fn writedata(
    head: *mut fid_ep,
    start: *const c_void,
    len: usize,
    descriptor: Descriptor,
    data: u64,
    to: fi_addr_t,
    address: u64,
    key: u64,
    context: Context,
) -> isize {
    // SAFETY: the contract of fi_rma(3).
    posted(|| unsafe {
        let ep = endpoint(head);
        let (buffer, flags) =
            (ep.buffer(start, len, descriptor)?, ep.transmit.flags() | FI_REMOTE_CQ_DATA);
        ep.post(one_range(ep, FI_WRITE, buffer, (to, address, key), data, context, flags))
    })
}

unsafe extern "C" fn inject(
    head: *mut fid_ep,
    start: *const c_void,
    len: usize,
    to: fi_addr_t,
    address: u64,
    key: u64,
) -> isize {
    // SAFETY: the contract of fi_rma(3).
    posted(|| unsafe {
        let ep = endpoint(head);
        let (buffer, flags) = (ep.buffer(start, len, null_mut())?, INJECTED);
        ep.post(one_range(ep, FI_WRITE, buffer, (to, address, key), 0, null_mut(), flags))
    })
}

unsafe extern "C" fn injectdata(
    head: *mut fid_ep,
    start: *const c_void,
    len: usize,
    data: u64,
    to: fi_addr_t,
    address: u64,
    key: u64,
) -> isize {
    // SAFETY: the contract of fi_rma(3).
    posted(|| unsafe {
        let ep = endpoint(head);
        let (buffer, flags) = (ep.buffer(start, len, null_mut())?, INJECTED | FI_REMOTE_CQ_DATA);
        ep.post(one_range(ep, FI_WRITE, buffer, (to, address, key), data, null_mut(), flags))
    })
}
