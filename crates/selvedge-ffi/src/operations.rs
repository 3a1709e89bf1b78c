//! Descriptions of data operations.

use std::ffi::c_void;

use crate::{fi_addr_t, fid_av_set, fid_cntr, fid_ep, iovec};

structures! {
    fi_context {
        internal: [*mut c_void; 4],
    }
    fi_context2 {
        internal: [*mut c_void; 8],
    }
    fi_msg {
        msg_iov: *const iovec,
        desc: *mut *mut c_void,
        iov_count: usize,
        addr: fi_addr_t,
        context: *mut c_void,
        data: u64,
    }
    fi_msg_tagged {
        msg_iov: *const iovec,
        desc: *mut *mut c_void,
        iov_count: usize,
        addr: fi_addr_t,
        tag: u64,
        ignore: u64,
        context: *mut c_void,
        data: u64,
    }
    fi_rma_iov {
        addr: u64,
        len: usize,
        key: u64,
    }
    fi_msg_rma {
        msg_iov: *const iovec,
        desc: *mut *mut c_void,
        iov_count: usize,
        addr: fi_addr_t,
        rma_iov: *const fi_rma_iov,
        rma_iov_count: usize,
        context: *mut c_void,
        data: u64,
    }
    /// Local memory, counted in elements.
    fi_ioc {
        addr: *mut c_void,
        count: usize,
    }
    /// Remote memory, counted in elements.
    fi_rma_ioc {
        addr: u64,
        count: usize,
        key: u64,
    }
    fi_atomic_attr {
        count: usize,
        size: usize,
    }
    fi_msg_atomic {
        msg_iov: *const fi_ioc,
        desc: *mut *mut c_void,
        iov_count: usize,
        addr: fi_addr_t,
        rma_iov: *const fi_rma_ioc,
        rma_iov_count: usize,
        datatype: u32,
        op: u32,
        context: *mut c_void,
        data: u64,
    }
    fi_msg_fetch {
        msg_iov: *mut fi_ioc,
        desc: *mut *mut c_void,
        iov_count: usize,
    }
    fi_msg_compare {
        msg_iov: *const fi_ioc,
        desc: *mut *mut c_void,
        iov_count: usize,
    }
    fi_collective_attr {
        op: u32,
        datatype: u32,
        datatype_attr: fi_atomic_attr,
        max_members: usize,
        mode: u64,
    }
    fi_collective_addr {
        set: *const fid_av_set,
        coll_addr: fi_addr_t,
    }
    fi_msg_collective {
        msg_iov: *const fi_ioc,
        desc: *mut *mut c_void,
        iov_count: usize,
        coll_addr: fi_addr_t,
        root_addr: fi_addr_t,
        coll: u32,
        datatype: u32,
        op: u32,
        context: *mut c_void,
    }
    /// `op_type` says which of the `fi_op_*` structures `op` points to.
    fi_deferred_work {
        context: fi_context2,
        threshold: u64,
        triggering_cntr: *mut fid_cntr,
        completion_cntr: *mut fid_cntr,
        op_type: u32,
        op: *mut c_void,
    }
    fi_op_msg {
        ep: *mut fid_ep,
        msg: fi_msg,
        flags: u64,
    }
    fi_op_tagged {
        ep: *mut fid_ep,
        msg: fi_msg_tagged,
        flags: u64,
    }
    fi_op_rma {
        ep: *mut fid_ep,
        msg: fi_msg_rma,
        flags: u64,
    }
    fi_op_atomic {
        ep: *mut fid_ep,
        msg: fi_msg_atomic,
        flags: u64,
    }
    fi_op_fetch_atomic {
        ep: *mut fid_ep,
        msg: fi_msg_atomic,
        fetch: fi_msg_fetch,
        flags: u64,
    }
    fi_op_compare_atomic {
        ep: *mut fid_ep,
        msg: fi_msg_atomic,
        fetch: fi_msg_fetch,
        compare: fi_msg_compare,
        flags: u64,
    }
    fi_op_cntr {
        cntr: *mut fid_cntr,
        value: u64,
    }
}
