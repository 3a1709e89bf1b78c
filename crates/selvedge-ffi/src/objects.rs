//! The public head of each object, and the attributes and entries that go with it.

use std::ffi::{c_char, c_void};

use crate::*;

type Source<'a> = Option<&'a fi_provider>;
type LogEnabled = unsafe extern "C" fn(Source, u32, u32, u64) -> i32;
type LogReady = unsafe extern "C" fn(Source, u32, u32, u64, *mut u64) -> i32;
type LogWrite = unsafe extern "C" fn(Source, u32, u32, *const c_char, i32, *const c_char);

structures! {
    /// The start of every object.
    fid {
        fclass: usize,
        context: *mut c_void,
        ops: *const fi_ops,
    }
    fid_fabric {
        fid: fid,
        ops: *const fi_ops_fabric,
        api_version: u32,
    }
    fid_domain {
        fid: fid,
        ops: *const fi_ops_domain,
        mr: *const fi_ops_mr,
    }
    fid_ep {
        fid: fid,
        ops: *const fi_ops_ep,
        cm: *const fi_ops_cm,
        msg: *const fi_ops_msg,
        rma: *const fi_ops_rma,
        tagged: *const fi_ops_tagged,
        atomic: *const fi_ops_atomic,
        collective: *const fi_ops_collective,
    }
    fid_pep {
        fid: fid,
        ops: *const fi_ops_ep,
        cm: *const fi_ops_cm,
    }
    fid_stx {
        fid: fid,
        ops: *const fi_ops_ep,
    }
    fid_mc {
        fid: fid,
        fi_addr: fi_addr_t,
    }
    fi_alias {
        fid: *mut *mut fid,
        flags: u64,
    }
    fid_av {
        fid: fid,
        ops: *const fi_ops_av,
    }
    fi_av_attr {
        r#type: u32,
        rx_ctx_bits: i32,
        count: usize,
        ep_per_node: usize,
        name: *const c_char,
        map_addr: *mut c_void,
        flags: u64,
    }
    fid_av_set {
        fid: fid,
        ops: *const fi_ops_av_set,
    }
    fi_av_set_attr {
        count: usize,
        start_addr: fi_addr_t,
        end_addr: fi_addr_t,
        stride: u64,
        comm_key_size: usize,
        comm_key: *mut u8,
        flags: u64,
    }
    fid_mr {
        fid: fid,
        mem_desc: *mut c_void,
        key: u64,
    }
    /// Older programs pass a shorter one: it ends before `auth_key_size` up to API 1.4, before
    /// `hmem_data` up to 1.18, and before `page_size` up to 1.21.
    fi_mr_attr {
        mr_iov: *const iovec,
        iov_count: usize,
        access: u64,
        offset: u64,
        requested_key: u64,
        context: *mut c_void,
        auth_key_size: usize,
        auth_key: *mut u8,
        iface: u32,
        device: u64,
        hmem_data: *mut c_void,
        page_size: usize,
        base_mr: *const fid_mr,
        sub_mr_cnt: usize,
    }
    fi_mr_dmabuf {
        fd: i32,
        offset: u64,
        len: usize,
        base_addr: *mut c_void,
    }
    fi_mr_raw_attr {
        flags: u64,
        base_addr: *mut u64,
        raw_key: *mut u8,
        key_size: *mut usize,
    }
    fi_mr_map_raw {
        flags: u64,
        base_addr: u64,
        raw_key: *mut u8,
        key_size: usize,
        key: *mut u64,
    }
    fid_wait {
        fid: fid,
        ops: *const fi_ops_wait,
    }
    fi_wait_attr {
        wait_obj: u32,
        flags: u64,
    }
    fi_wait_pollfd {
        change_index: u64,
        nfds: usize,
        fd: *mut libc::pollfd,
    }
    fid_poll {
        fid: fid,
        ops: *const fi_ops_poll,
    }
    fi_poll_attr {
        flags: u64,
    }
    fid_eq {
        fid: fid,
        ops: *const fi_ops_eq,
    }
    fi_eq_attr {
        size: usize,
        flags: u64,
        wait_obj: u32,
        signaling_vector: i32,
        wait_set: *mut fid_wait,
    }
    fi_eq_entry {
        fid: *mut fid,
        context: *mut c_void,
        data: u64,
    }
    /// The peer's connection data follows it.
    fi_eq_cm_entry {
        fid: *mut fid,
        info: *mut fi_info,
    }
    /// Ends before `err_data_size` up to API 1.4.
    fi_eq_err_entry {
        fid: *mut fid,
        context: *mut c_void,
        data: u64,
        err: i32,
        prov_errno: i32,
        err_data: *mut c_void,
        err_data_size: usize,
    }
    fid_cq {
        fid: fid,
        ops: *const fi_ops_cq,
    }
    fi_cq_attr {
        size: usize,
        flags: u64,
        format: u32,
        wait_obj: u32,
        signaling_vector: i32,
        wait_cond: u32,
        wait_set: *mut fid_wait,
    }
    fi_cq_entry {
        op_context: *mut c_void,
    }
    fi_cq_msg_entry {
        op_context: *mut c_void,
        flags: u64,
        len: usize,
    }
    fi_cq_data_entry {
        op_context: *mut c_void,
        flags: u64,
        len: usize,
        buf: *mut c_void,
        data: u64,
    }
    fi_cq_tagged_entry {
        op_context: *mut c_void,
        flags: u64,
        len: usize,
        buf: *mut c_void,
        data: u64,
        tag: u64,
    }
    /// Ends before `err_data_size` up to API 1.4, and before `src_addr` up to 1.19.
    fi_cq_err_entry {
        op_context: *mut c_void,
        flags: u64,
        len: usize,
        buf: *mut c_void,
        data: u64,
        tag: u64,
        olen: usize,
        err: i32,
        prov_errno: i32,
        err_data: *mut c_void,
        err_data_size: usize,
        src_addr: fi_addr_t,
    }
    fid_cntr {
        fid: fid,
        ops: *const fi_ops_cntr,
    }
    fi_cntr_attr {
        events: u32,
        wait_obj: u32,
        wait_set: *mut fid_wait,
        flags: u64,
    }
    /// Names the source of a log line or a parameter.
    fi_provider {
        version: u32,
        fi_version: u32,
        context: fi_context,
        name: *const c_char,
        getinfo: *const c_void,
        fabric: *const c_void,
        cleanup: *const c_void,
    }
    fid_logging {
        fid: fid,
        ops: *const fi_ops_log,
    }
    /// The program fills this table, and may leave slots null.
    fi_ops_log {
        size: usize,
        enabled: Option<LogEnabled>,
        ready: Option<LogReady>,
        log: Option<LogWrite>,
    }
}
