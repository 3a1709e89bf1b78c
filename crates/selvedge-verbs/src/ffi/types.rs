//! libibverbs' structures and constants, with C's own field names. Objects that the library allocates
//! are declared only as far as we read them. A test compares all this with the system's header.

use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;

/// Declares C structures, and for the test lists where each field lies. Names that begin with an
/// underscore stand for fields that we skip.
macro_rules! structures {
    ($($extent:ident $name:ident = $c:literal { $($field:ident: $type:ty,)* })*) => {
        $(#[repr(C)] pub struct $name { $(pub $field: $type,)* })*

        #[cfg(test)]
        pub fn layout_facts() -> Vec<(String, usize)> {
            let mut facts = Vec::new();
            $(
                if stringify!($extent) == "whole" {
                    facts.push((format!("sizeof(struct {})", $c), size_of::<$name>()));
                }
                $(if !stringify!($field).starts_with('_') {
                    let fact = format!("offsetof(struct {}, {})", $c, stringify!($field));
                    facts.push((fact, std::mem::offset_of!($name, $field)));
                })*
            )*
            facts
        }
    };
}

/// Declares constants, each of which has `IBV_` before its name in C.
macro_rules! constants {
    ($($type:ty { $($name:ident = $value:expr,)* })*) => {
        $($(pub const $name: $type = $value;)*)*

        #[cfg(test)]
        pub fn constant_facts() -> Vec<(String, usize)> {
            vec![$($((concat!("IBV_", stringify!($name)).to_owned(), $name as usize),)*)*]
        }
    };
}

pub type Domain = c_void;
type Post<Queue, Request> =
    unsafe extern "C" fn(*mut Queue, *mut Request, *mut *mut Request) -> c_int;

structures! {
    start Device = "ibv_device" {
        _operations: [usize; 2], node_type: c_int, transport_type: c_int, name: [c_char; 64],
    }
    whole Operations = "ibv_context_ops" {
        _before_windows: [usize; 7],
        alloc_mw: Option<unsafe extern "C" fn(*mut Domain, u32) -> *mut Window>,
        _bind: usize,
        dealloc_mw: Option<unsafe extern "C" fn(*mut Window) -> c_int>,
        _before_poll: usize,
        poll_cq: unsafe extern "C" fn(*mut Cq, c_int, *mut Completion) -> c_int,
        req_notify_cq: unsafe extern "C" fn(*mut Cq, c_int) -> c_int,
        _before_receive: [usize; 7],
        post_srq_recv: Option<Post<Srq, ReceiveRequest>>,
        _before_send: [usize; 4],
        post_send: Post<Qp, SendRequest>,
        post_recv: Post<Qp, ReceiveRequest>,
        _rest: [usize; 5],
    }
    start Context = "ibv_context" {
        device: *mut Device, ops: Operations, cmd_fd: c_int, async_fd: c_int,
    }
    whole DeviceAttributes = "ibv_device_attr" {
        fw_ver: [c_char; 64], _guids: [u64; 2], max_mr_size: u64, _page_sizes: u64,
        vendor_id: u32, _part: [u32; 2], max_qp: c_int, max_qp_wr: c_int, device_cap_flags: u32, _entries: [c_int; 3],
        max_cqe: c_int, _regions: [c_int; 2], max_qp_rd_atom: c_int, _resources: [c_int; 2],
        max_qp_init_rd_atom: c_int, _contexts: c_int, atomic_cap: u32, _others: [c_int; 11],
        max_srq: c_int, max_srq_wr: c_int,
        _receive_entries: c_int, _partitions: u16, local_ca_ack_delay: u8, phys_port_cnt: u8,
    }
    start PortAttributes = "ibv_port_attr" {
        state: u32, max_mtu: u32, active_mtu: u32, gid_tbl_len: c_int, _capabilities: u32,
        max_msg_sz: u32, _counters: [u32; 2], pkey_tbl_len: u16, lid: u16, _manager: [u8; 7],
        active_width: u8, active_speed: u8, _physical_state: u8, link_layer: u8, flags: u8,
        _later_fields: [u32; 8],
    }
    whole GidEntry = "ibv_gid_entry" {
        gid: [u64; 2], gid_index: u32, port_num: u32, gid_type: u32, ndev_ifindex: u32,
    }
    whole Event = "ibv_async_event" { element: usize, event_type: u32, }
    whole Region = "ibv_mr" {
        _owners: [usize; 2], addr: usize, length: usize, _handle: u32, lkey: u32, rkey: u32,
    }
    whole Window = "ibv_mw" { _owners: [usize; 2], rkey: u32, _handle_and_type: [u32; 2], }
    whole Extent = "ibv_mw_bind_info" {
        mr: *mut Region, addr: u64, length: u64, mw_access_flags: u32,
    }
    start Channel = "ibv_comp_channel" { context: *mut Context, fd: c_int, }
    start Cq = "ibv_cq" { _owners: [usize; 2], cq_context: *const c_void, }
    start Srq = "ibv_srq" { _owner: usize, srq_context: *const c_void, }
    start Qp = "ibv_qp" {
        _owner: usize, qp_context: *const c_void, _queues: [usize; 4], _handle: u32, qp_num: u32,
    }
    whole SrqLimits = "ibv_srq_attr" { max_wr: u32, max_sge: u32, srq_limit: u32, }
    whole SrqSetup = "ibv_srq_init_attr" { srq_context: *const c_void, attr: SrqLimits, }
    whole QpLimits = "ibv_qp_cap" {
        max_send_wr: u32, max_recv_wr: u32, max_send_sge: u32, max_recv_sge: u32,
        max_inline_data: u32,
    }
    whole QpSetup = "ibv_qp_init_attr" {
        qp_context: *const c_void, send_cq: *mut Cq, recv_cq: *mut Cq, srq: *mut Srq,
        cap: QpLimits, qp_type: u32, sq_sig_all: c_int,
    }
    whole GlobalRoute = "ibv_global_route" {
        dgid: [u64; 2], flow_label: u32, sgid_index: u8, hop_limit: u8, traffic_class: u8,
    }
    whole Path = "ibv_ah_attr" {
        grh: GlobalRoute, dlid: u16, sl: u8, src_path_bits: u8, static_rate: u8, is_global: u8,
        port_num: u8,
    }
    whole QpAttributes = "ibv_qp_attr" {
        qp_state: u32, _current_state: u32, path_mtu: u32, _migration_and_key: [u32; 2],
        rq_psn: u32, sq_psn: u32, dest_qp_num: u32, qp_access_flags: u32, cap: QpLimits,
        ah_attr: Path, _alternate: Path, pkey_index: u16, _draining: [u8; 4], max_rd_atomic: u8,
        max_dest_rd_atomic: u8, min_rnr_timer: u8, port_num: u8, timeout: u8, retry_cnt: u8,
        rnr_retry: u8, _alternate_port: [u8; 2], rate_limit: u32,
    }
    whole Piece = "ibv_sge" { addr: u64, length: u32, lkey: u32, }
    whole SendRequest = "ibv_send_wr" {
        wr_id: u64, next: *mut SendRequest, sg_list: *mut Piece, num_sge: c_int, opcode: u32,
        send_flags: u32, imm_data: u32, wr: Far, _shared_queue: MaybeUninit<u32>,
        bind_mw: MaybeUninit<Bind>,
    }
    whole ReceiveRequest = "ibv_recv_wr" {
        wr_id: u64, next: *mut ReceiveRequest, sg_list: *mut Piece, num_sge: c_int,
    }
    whole Completion = "ibv_wc" {
        wr_id: u64, status: u32, opcode: u32, vendor_err: u32, byte_len: u32, imm_data: u32,
        qp_num: u32, src_qp: u32, wc_flags: u32, pkey_index: u16, slid: u16, sl: u8, dlid_path_bits: u8,
    }
}

/// The far side of an RDMA read or write.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Remote {
    pub address: u64,
    pub key: u32,
}

/// The far side of an atomic.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct RemoteWord {
    pub address: u64,
    pub compare_add: u64,
    pub swap: u64,
    pub key: u32,
}

/// Whichever of those a request's opcode calls for.
#[derive(Clone, Copy)]
#[repr(C)]
pub union Far {
    pub rdma: Remote,
    pub atomic: RemoteWord,
    /// A send has none.
    pub none: (),
}

/// What a window is to be bound to, and its key from then on.
#[repr(C)]
pub struct Bind {
    pub mw: *mut Window,
    pub rkey: u32,
    pub bind_info: Extent,
}

constants! {
    c_int {
        TRANSPORT_IB = 0, TRANSPORT_IWARP = 1, FORK_DISABLED = 0, FORK_ENABLED = 1,
        FORK_UNNEEDED = 2, QP_STATE = 1 << 0, QP_ACCESS_FLAGS = 1 << 3, QP_PKEY_INDEX = 1 << 4,
        QP_PORT = 1 << 5, QP_AV = 1 << 7, QP_PATH_MTU = 1 << 8, QP_TIMEOUT = 1 << 9,
        QP_RETRY_CNT = 1 << 10, QP_RNR_RETRY = 1 << 11, QP_RQ_PSN = 1 << 12,
        QP_MAX_QP_RD_ATOMIC = 1 << 13, QP_MIN_RNR_TIMER = 1 << 15, QP_SQ_PSN = 1 << 16,
        QP_MAX_DEST_RD_ATOMIC = 1 << 17, QP_DEST_QPN = 1 << 20,
    }
    u8 { LINK_LAYER_ETHERNET = 2, QPF_GRH_REQUIRED = 1, }
    u32 {
        PORT_ACTIVE = 4, GID_TYPE_ROCE_V2 = 2, QPT_RC = 2, QPS_INIT = 1, QPS_RTR = 2, QPS_RTS = 3, QPS_ERR = 6,
        MTU_256 = 1, MTU_4096 = 5, ACCESS_LOCAL_WRITE = 1, ACCESS_REMOTE_WRITE = 2,
        ACCESS_REMOTE_READ = 4, WR_RDMA_WRITE = 0, WR_SEND = 2, WR_RDMA_READ = 4, WC_RETRY_EXC_ERR = 12,
        SEND_SIGNALED = 2, SEND_INLINE = 8, WC_SUCCESS = 0, EVENT_CQ_ERR = 0, EVENT_QP_FATAL = 1,
        EVENT_QP_REQ_ERR = 2, EVENT_QP_ACCESS_ERR = 3, EVENT_DEVICE_FATAL = 8,
        EVENT_PORT_ACTIVE = 9, EVENT_PORT_ERR = 10, EVENT_SRQ_ERR = 14,
        EVENT_QP_LAST_WQE_REACHED = 16, WR_SEND_WITH_IMM = 3, WC_WITH_IMM = 2,
        ACCESS_REMOTE_ATOMIC = 8, WR_ATOMIC_CMP_AND_SWP = 5, WR_ATOMIC_FETCH_AND_ADD = 6, ATOMIC_NONE = 0,
        ATOMIC_GLOB = 2, WC_REM_INV_REQ_ERR = 9, WC_REM_ACCESS_ERR = 10, WR_LOCAL_INV = 7, WR_BIND_MW = 8,
        ACCESS_MW_BIND = 16, MW_TYPE_2 = 2, DEVICE_MEM_WINDOW_TYPE_2B = 1 << 24,
    }
}

/// C structures of integers and pointers, for which all zeroes is the usual starting value.
macro_rules! zeroable {
    ($($name:ident),*) => {$(
        impl Default for $name {
            #[inline(always)]
            fn default() -> Self {
                // SAFETY: every field is an integer or a raw pointer.
                unsafe { std::mem::zeroed() }
            }
        }
    )*};
}

zeroable!(DeviceAttributes, PortAttributes, GidEntry, Event, QpLimits, Path, QpAttributes);
zeroable!(Piece, Completion, QpSetup);

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::mem::offset_of;
    use std::process::{Command, Stdio};

    use super::{Bind, SendRequest};

    #[test]
    fn layouts_and_constants_are_those_of_the_system_header() {
        let mut source = String::from("#include <stddef.h>\n#include <infiniband/verbs.h>\n");
        let bind = offset_of!(SendRequest, bind_mw);
        let nested = [
            ("wr.rdma.rkey", offset_of!(SendRequest, wr.rdma.key)),
            ("wr.atomic.compare_add", offset_of!(SendRequest, wr.atomic.compare_add)),
            ("wr.atomic.swap", offset_of!(SendRequest, wr.atomic.swap)),
            ("wr.atomic.rkey", offset_of!(SendRequest, wr.atomic.key)),
            ("bind_mw.rkey", bind + offset_of!(Bind, rkey)),
            ("bind_mw.bind_info", bind + offset_of!(Bind, bind_info)),
        ];
        let nested = nested.map(|(it, at)| (format!("offsetof(struct ibv_send_wr, {it})"), at));
        for (fact, value) in
            [super::layout_facts(), super::constant_facts(), nested.into()].concat()
        {
            source += &format!("_Static_assert({fact} == {value}, \"{fact}\");\n");
        }
        let mut command = Command::new("cc");
        command.args(["-fsyntax-only", "-xc", "-"]).stdin(Stdio::piped());
        let mut compiler = command.spawn().unwrap();
        compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
        assert!(compiler.wait().unwrap().success(), "this test needs libibverbs-dev");
    }
}
