//! Messages: fi_msg(3).

use std::ffi::c_void;
use std::ptr::null_mut;

use selvedge_engine::{Receive, Send};
use selvedge_ffi::*;

use super::fast_path::flags_of;
use super::{Context, Descriptor, Operation, endpoint};
use crate::boundary::{Result, given, posted};
use crate::endpoint::Endpoint;

pub static OPS: fi_ops_msg = fi_ops_msg {
    size: size_of::<fi_ops_msg>(),
    recv,
    recvv,
    recvmsg,
    send,
    sendv,
    sendmsg,
    inject,
    senddata,
    injectdata,
};

/// # Safety
/// For this and the next: the message is well formed, and its memory outlasts the operation.
#[inline(always)]
pub unsafe fn to_send(ep: &Endpoint, message: &fi_msg, flags: u64) -> Result<Operation> {
    Ok(Operation::Send(Send {
        // SAFETY: the caller's promise.
        buffer: unsafe { ep.gather(message.msg_iov, message.desc, message.iov_count, 1)? },
        to: ep.route.to(message.addr),
        tag: 0,
        data: message.data,
        context: message.context as usize,
        flags: ep.transmit_flags(flags)?,
    }))
}

#[inline(always)]
pub unsafe fn to_receive(ep: &Endpoint, message: &fi_msg, flags: u64) -> Result<Operation> {
    Ok(Operation::Receive(Receive {
        // SAFETY: the caller's promise.
        buffer: unsafe { ep.gather(message.msg_iov, message.desc, message.iov_count, 1)? },
        from: ep.route.from(message.addr, FI_MSG),
        tag: 0,
        ignore: 0,
        context: message.context as usize,
        flags: ep.receive_flags(flags)?,
    }))
}

entry! {
    fn recv(
        head, start: *mut c_void, len: usize, descriptor: Descriptor,
        from: fi_addr_t, context: Context
    )
    |ep| {
        let flags = flags_of(ep.receive.flags(), FI_MSG);
        ep.try_receive((start, len), (from, 0, 0), context, flags)
    },
    {
        // libfabric takes a null buffer of any length, and it serves for an empty message.
        let len = if start.is_null() { 0 } else { len };
        let (buffer, from) = (ep.buffer(start, len, descriptor)?, ep.route.from(from, FI_MSG));
        let (context, flags) = (context as usize, ep.receive.flags());
        ep.post(Operation::Receive(Receive { buffer, from, tag: 0, ignore: 0, context, flags }))
    }
}

unsafe extern "C" fn recvv(
    head: *mut fid_ep,
    pieces: *const iovec,
    descriptors: *mut Descriptor,
    count: usize,
    from: fi_addr_t,
    context: Context,
) -> isize {
    // SAFETY: the contract of fi_msg(3).
    posted(|| unsafe {
        let ep = endpoint(head);
        let (buffer, from) =
            (ep.gather(pieces, descriptors, count, 1)?, ep.route.from(from, FI_MSG));
        let (context, flags) = (context as usize, ep.receive.flags());
        ep.post(Operation::Receive(Receive { buffer, from, tag: 0, ignore: 0, context, flags }))
    })
}

unsafe extern "C" fn recvmsg(head: *mut fid_ep, message: *const fi_msg, flags: u64) -> isize {
    // SAFETY: the contract of fi_msg(3).
    posted(|| unsafe { endpoint(head).post(to_receive(endpoint(head), given(message)?, flags)?) })
}

entry! {
    fn send(
        head, start: *const c_void, len: usize, descriptor: Descriptor,
        to: fi_addr_t, context: Context
    )
    |ep| send((start, len), (to, 0, 0), context, flags_of(ep.transmit.of_send(), FI_MSG)),
    {
        let (buffer, to) = (ep.buffer(start, len, descriptor)?, ep.route.to(to));
        let (context, flags) = (context as usize, ep.transmit.of_send());
        ep.post(Operation::Send(Send { buffer, to, tag: 0, data: 0, context, flags }))
    }
}

unsafe extern "C" fn sendv(
    head: *mut fid_ep,
    pieces: *const iovec,
    descriptors: *mut Descriptor,
    count: usize,
    to: fi_addr_t,
    context: Context,
) -> isize {
    // SAFETY: the contract of fi_msg(3).
    posted(|| unsafe {
        let ep = endpoint(head);
        let (buffer, to) = (ep.gather(pieces, descriptors, count, 1)?, ep.route.to(to));
        let (context, flags) = (context as usize, ep.transmit.flags());
        ep.post(Operation::Send(Send { buffer, to, tag: 0, data: 0, context, flags }))
    })
}

unsafe extern "C" fn sendmsg(head: *mut fid_ep, message: *const fi_msg, flags: u64) -> isize {
    // SAFETY: the contract of fi_msg(3).
    posted(|| unsafe { endpoint(head).post(to_send(endpoint(head), given(message)?, flags)?) })
}

entry! {
    fn senddata(
        head, start: *const c_void, len: usize, descriptor: Descriptor,
        data: u64, to: fi_addr_t, context: Context
    )
    |ep| send(
        (start, len), (to, 0, data), context,
        flags_of(ep.transmit.flags(), FI_MSG | FI_REMOTE_CQ_DATA)
    ),
    {
        let (buffer, to) = (ep.buffer(start, len, descriptor)?, ep.route.to(to));
        let (context, flags) = (context as usize, ep.transmit.flags() | FI_REMOTE_CQ_DATA);
        ep.post(Operation::Send(Send { buffer, to, tag: 0, data, context, flags }))
    }
}

entry! {
    fn inject(head, start: *const c_void, len: usize, to: fi_addr_t)
    |ep| send((start, len), (to, 0, 0), null_mut(), FI_MSG),
    ep.inject(start, len, to, 0, 0, 0)
}

entry! {
    fn injectdata(head, start: *const c_void, len: usize, data: u64, to: fi_addr_t)
    |ep| send((start, len), (to, 0, data), null_mut(), FI_MSG | FI_REMOTE_CQ_DATA),
    ep.inject(start, len, to, 0, data, FI_REMOTE_CQ_DATA)
}
