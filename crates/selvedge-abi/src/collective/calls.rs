//! The C calls. Those with the same signature are one function, generic over the collective.

use std::ffi::c_void;
use std::ptr::null_mut;

use selvedge_ffi::*;

use super::{BARRIER, Call};
use crate::boundary::{array, given, posted, require};
use crate::data::{Context, Descriptor};

pub static OPS: fi_ops_collective = fi_ops_collective {
    size: size_of::<fi_ops_collective>(),
    barrier,
    broadcast,
    alltoall: exchange::<FI_ALLTOALL>,
    allreduce: reduce_for_all::<FI_ALLREDUCE>,
    allgather: exchange::<FI_ALLGATHER>,
    reduce_scatter: reduce_for_all::<FI_REDUCE_SCATTER>,
    reduce,
    scatter: exchange_with_root::<FI_SCATTER>,
    gather: exchange_with_root::<FI_GATHER>,
    msg,
    barrier2,
};

unsafe extern "C" fn barrier(head: *mut fid_ep, group: fi_addr_t, context: Context) -> isize {
    // SAFETY: the contract of fi_collective(3).
    unsafe { Call { group, context, ..BARRIER }.start(head) }
}

unsafe extern "C" fn barrier2(
    head: *mut fid_ep,
    group: fi_addr_t,
    flags: u64,
    context: Context,
) -> isize {
    // SAFETY: the contract of fi_collective(3).
    unsafe { Call { group, flags, context, ..BARRIER }.start(head) }
}

unsafe extern "C" fn broadcast(
    head: *mut fid_ep,
    output: *mut c_void,
    count: usize,
    _: Descriptor,
    group: fi_addr_t,
    root: fi_addr_t,
    datatype: u32,
    flags: u64,
    context: Context,
) -> isize {
    // SAFETY: the contract of fi_collective(3).
    unsafe {
        Call {
            collective: FI_BROADCAST,
            output,
            count,
            group,
            root: Some(root),
            datatype,
            flags,
            context,
            ..BARRIER
        }
        .start(head)
    }
}

unsafe extern "C" fn exchange<const COLLECTIVE: u32>(
    head: *mut fid_ep,
    input: *const c_void,
    count: usize,
    _: Descriptor,
    output: *mut c_void,
    _: Descriptor,
    group: fi_addr_t,
    datatype: u32,
    flags: u64,
    context: Context,
) -> isize {
    // SAFETY: the contract of fi_collective(3).
    unsafe {
        Call {
            collective: COLLECTIVE,
            input,
            output,
            count,
            group,
            root: None,
            datatype,
            op: FI_NOOP,
            flags,
            context,
        }
        .start(head)
    }
}

unsafe extern "C" fn exchange_with_root<const COLLECTIVE: u32>(
    head: *mut fid_ep,
    input: *const c_void,
    count: usize,
    _: Descriptor,
    output: *mut c_void,
    _: Descriptor,
    group: fi_addr_t,
    root: fi_addr_t,
    datatype: u32,
    flags: u64,
    context: Context,
) -> isize {
    // SAFETY: the contract of fi_collective(3).
    unsafe {
        Call {
            collective: COLLECTIVE,
            input,
            output,
            count,
            group,
            root: Some(root),
            datatype,
            op: FI_NOOP,
            flags,
            context,
        }
        .start(head)
    }
}

unsafe extern "C" fn reduce_for_all<const COLLECTIVE: u32>(
    head: *mut fid_ep,
    input: *const c_void,
    count: usize,
    _: Descriptor,
    output: *mut c_void,
    _: Descriptor,
    group: fi_addr_t,
    datatype: u32,
    op: u32,
    flags: u64,
    context: Context,
) -> isize {
    // SAFETY: the contract of fi_collective(3).
    unsafe {
        Call {
            collective: COLLECTIVE,
            input,
            output,
            count,
            group,
            root: None,
            datatype,
            op,
            flags,
            context,
        }
        .start(head)
    }
}

unsafe extern "C" fn reduce(
    head: *mut fid_ep,
    input: *const c_void,
    count: usize,
    _: Descriptor,
    output: *mut c_void,
    _: Descriptor,
    group: fi_addr_t,
    root: fi_addr_t,
    datatype: u32,
    op: u32,
    flags: u64,
    context: Context,
) -> isize {
    // SAFETY: the contract of fi_collective(3).
    unsafe {
        Call {
            collective: FI_REDUCE,
            input,
            output,
            count,
            group,
            root: Some(root),
            datatype,
            op,
            flags,
            context,
        }
        .start(head)
    }
}

unsafe extern "C" fn msg(
    head: *mut fid_ep,
    message: *const fi_msg_collective,
    results: *const fi_ioc,
    _: *mut Descriptor,
    result_count: usize,
    flags: u64,
) -> isize {
    // SAFETY: the contract of fi_collective(3).
    posted(|| unsafe {
        let &fi_msg_collective {
            msg_iov,
            iov_count,
            coll_addr: group,
            root_addr,
            coll: collective,
            datatype,
            op,
            context,
            ..
        } = given(message)?;
        require(iov_count <= 1 && result_count <= 1, FI_EINVAL)?;
        let (input, result) =
            (array(msg_iov, iov_count)?.first(), array(results, result_count)?.first());
        let count = input.or(result).map_or(0, |piece| piece.count);
        let start = |piece: Option<&fi_ioc>| piece.map_or(null_mut(), |piece| piece.addr);
        let output = start(if collective == FI_BROADCAST { input } else { result });
        let root = matches!(collective, FI_BROADCAST | FI_REDUCE | FI_SCATTER | FI_GATHER)
            .then_some(root_addr);
        let code = Call {
            collective,
            input: start(input),
            output,
            count,
            group,
            root,
            datatype,
            op,
            flags,
            context,
        }
        .start(head);
        require(code == 0, -code as i32)
    })
}
