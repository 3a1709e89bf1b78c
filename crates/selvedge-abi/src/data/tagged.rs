//! Tagged messages: fi_tagged(3).

use std::ffi::c_void;
use std::ptr::null_mut;

use selvedge_engine::{Receive, Send};
use selvedge_ffi::*;

use super::fast_path::flags_of;
use super::{Context, Descriptor, Operation, endpoint};
use crate::boundary::{Result, given, posted};
use crate::endpoint::Endpoint;

pub static OPS: fi_ops_tagged = fi_ops_tagged {
    size: size_of::<fi_ops_tagged>(),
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
pub unsafe fn to_send(ep: &Endpoint, message: &fi_msg_tagged, flags: u64) -> Result<Operation> {
    Ok(Operation::Send(Send {
        // SAFETY: the caller's promise.
        buffer: unsafe { ep.gather(message.msg_iov, message.desc, message.iov_count, 1)? },
        to: ep.route.to(message.addr),
        tag: message.tag,
        data: message.data,
        context: message.context as usize,
        flags: ep.transmit_flags(flags)? | FI_TAGGED,
    }))
}

#[inline(always)]
pub unsafe fn to_receive(ep: &Endpoint, message: &fi_msg_tagged, flags: u64) -> Result<Operation> {
    // A peek or a discard fills no buffer, and programs leave rubbish in its place.
    let count = if flags & (FI_PEEK | FI_DISCARD) == 0 { message.iov_count } else { 0 };
    Ok(Operation::Receive(Receive {
        // SAFETY: the caller's promise.
        buffer: unsafe { ep.gather(message.msg_iov, message.desc, count, 1)? },
        from: ep.route.from(message.addr, FI_TAGGED),
        tag: message.tag,
        ignore: message.ignore,
        context: message.context as usize,
        flags: ep.receive_flags(flags)? | FI_TAGGED,
    }))
}

entry! {
    fn recv(
        head, start: *mut c_void, len: usize, descriptor: Descriptor,
        from: fi_addr_t, tag: u64, ignore: u64, context: Context
    )
    |ep| {
        let flags = ep.receive.flags() & !FI_MULTI_RECV | FI_TAGGED;
        ep.try_receive((start, len), (from, tag, ignore), context, flags)
    },
    {
        let (buffer, from) = (ep.buffer(start, len, descriptor)?, ep.route.from(from, FI_TAGGED));
        let (context, flags) = (context as usize, ep.receive.flags() & !FI_MULTI_RECV | FI_TAGGED);
        ep.post(Operation::Receive(Receive { buffer, from, tag, ignore, context, flags }))
    }
}

unsafe extern "C" fn recvv(
    head: *mut fid_ep,
    pieces: *const iovec,
    descriptors: *mut Descriptor,
    count: usize,
    from: fi_addr_t,
    tag: u64,
    ignore: u64,
    context: Context,
) -> isize {
    // SAFETY: the contract of fi_tagged(3).
    posted(|| unsafe {
        let ep = endpoint(head);
        let (buffer, from) =
            (ep.gather(pieces, descriptors, count, 1)?, ep.route.from(from, FI_TAGGED));
        let (context, flags) = (context as usize, ep.receive.flags() & !FI_MULTI_RECV | FI_TAGGED);
        ep.post(Operation::Receive(Receive { buffer, from, tag, ignore, context, flags }))
    })
}

unsafe extern "C" fn recvmsg(
    head: *mut fid_ep,
    message: *const fi_msg_tagged,
    flags: u64,
) -> isize {
    // SAFETY: the contract of fi_tagged(3).
    posted(|| unsafe { endpoint(head).post(to_receive(endpoint(head), given(message)?, flags)?) })
}

entry! {
    fn send(
        head, start: *const c_void, len: usize, descriptor: Descriptor,
        to: fi_addr_t, tag: u64, context: Context
    )
    |ep| send((start, len), (to, tag, 0), context, flags_of(ep.transmit.flags(), FI_TAGGED)),
    {
        let (buffer, to) = (ep.buffer(start, len, descriptor)?, ep.route.to(to));
        let (context, flags) = (context as usize, ep.transmit.flags() | FI_TAGGED);
        ep.post(Operation::Send(Send { buffer, to, tag, data: 0, context, flags }))
    }
}

unsafe extern "C" fn sendv(
    head: *mut fid_ep,
    pieces: *const iovec,
    descriptors: *mut Descriptor,
    count: usize,
    to: fi_addr_t,
    tag: u64,
    context: Context,
) -> isize {
    // SAFETY: the contract of fi_tagged(3).
    posted(|| unsafe {
        let ep = endpoint(head);
        let (buffer, to) = (ep.gather(pieces, descriptors, count, 1)?, ep.route.to(to));
        let (context, flags) = (context as usize, ep.transmit.flags() | FI_TAGGED);
        ep.post(Operation::Send(Send { buffer, to, tag, data: 0, context, flags }))
    })
}

unsafe extern "C" fn sendmsg(
    head: *mut fid_ep,
    message: *const fi_msg_tagged,
    flags: u64,
) -> isize {
    // SAFETY: the contract of fi_tagged(3).
    posted(|| unsafe { endpoint(head).post(to_send(endpoint(head), given(message)?, flags)?) })
}

entry! {
    fn senddata(
        head, start: *const c_void, len: usize, descriptor: Descriptor,
        data: u64, to: fi_addr_t, tag: u64, context: Context
    )
    |ep| send(
        (start, len), (to, tag, data), context,
        flags_of(ep.transmit.flags(), FI_TAGGED | FI_REMOTE_CQ_DATA)
    ),
    {
        let (buffer, to) = (ep.buffer(start, len, descriptor)?, ep.route.to(to));
        let (context, flags) =
            (context as usize, ep.transmit.flags() | FI_TAGGED | FI_REMOTE_CQ_DATA);
        ep.post(Operation::Send(Send { buffer, to, tag, data, context, flags }))
    }
}

entry! {
    fn inject(head, start: *const c_void, len: usize, to: fi_addr_t, tag: u64)
    |ep| send((start, len), (to, tag, 0), null_mut(), FI_TAGGED),
    ep.inject(start, len, to, tag, 0, FI_TAGGED)
}

entry! {
    fn injectdata(head, start: *const c_void, len: usize, data: u64, to: fi_addr_t, tag: u64)
    |ep| send((start, len), (to, tag, data), null_mut(), FI_TAGGED | FI_REMOTE_CQ_DATA),
    ep.inject(start, len, to, tag, data, FI_REMOTE_CQ_DATA | FI_TAGGED)
}
