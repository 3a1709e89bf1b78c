//! The message calls of Open MPI's `ofi` btl, whose receives [hold more than it says](btl_frags).

use std::ffi::c_void;
use std::sync::LazyLock;

use selvedge_ffi::{fi_addr_t, fi_ops_msg, fid_ep};

use crate::data::message;
use crate::mpi::btl_frags;

/// In place of [`message::UNTAGGED`].
pub static UNTAGGED: LazyLock<[fi_ops_msg; 2]> = LazyLock::new(|| {
    [
        fi_ops_msg { recv: receive::<0>, ..message::UNTAGGED[0] },
        fi_ops_msg { recv: receive::<1>, ..message::UNTAGGED[1] },
    ]
});

unsafe extern "C" fn receive<const MEMORY: usize>(
    ep: *mut fid_ep,
    buffer: *mut c_void,
    len: usize,
    descriptor: *mut c_void,
    from: fi_addr_t,
    context: *mut c_void,
) -> isize {
    let (receive, len) = (message::UNTAGGED[MEMORY].recv, btl_frags::room(len));
    // SAFETY: the caller's promises are those of `fi_recv`, and the buffer is a fragment of that length.
    unsafe { receive(ep, buffer, len, descriptor, from, context) }
}
