//! libibverbs, loaded at first use and never unloaded.

mod types;

use std::ffi::{CStr, c_char, c_int, c_void};
use std::io;

use selvedge_process::PerProcess;
pub use types::*;

selvedge_process::library! {
    Verbs = "libibverbs.so.1", Linked;
    required {
        ibv_get_device_list(*mut c_int) -> *mut *mut Device;
        ibv_free_device_list(*mut *mut Device);
        ibv_open_device(*mut Device) -> *mut Context;
        ibv_close_device(*mut Context) -> c_int;
        ibv_query_device(*mut Context, *mut DeviceAttributes) -> c_int;
        ibv_query_port(*mut Context, u8, *mut PortAttributes) -> c_int;
        ibv_query_pkey(*mut Context, u8, c_int, *mut u16) -> c_int;
        _ibv_query_gid_ex(*mut Context, u32, u32, *mut GidEntry, u32, usize) -> c_int;
        _ibv_query_gid_table(*mut Context, *mut GidEntry, usize, u32, usize) -> isize;
        ibv_get_async_event(*mut Context, *mut Event) -> c_int;
        ibv_ack_async_event(*mut Event);
        ibv_event_type_str(u32) -> *const c_char;
        ibv_wc_status_str(u32) -> *const c_char;
        ibv_fork_init() -> c_int;
        ibv_dontfork_range(usize, usize) -> c_int;
        ibv_dofork_range(usize, usize) -> c_int;
        ibv_alloc_pd(*mut Context) -> *mut Domain;
        ibv_dealloc_pd(*mut Domain) -> c_int;
        ibv_reg_mr(*mut Domain, usize, usize, u32) -> *mut Region;
        ibv_reg_mr_iova2(*mut Domain, usize, usize, u64, u32) -> *mut Region;
        ibv_dereg_mr(*mut Region) -> c_int;
        ibv_create_comp_channel(*mut Context) -> *mut Channel;
        ibv_destroy_comp_channel(*mut Channel) -> c_int;
        ibv_create_cq(*mut Context, c_int, *const c_void, *mut Channel, c_int) -> *mut Cq;
        ibv_destroy_cq(*mut Cq) -> c_int;
        ibv_get_cq_event(*mut Channel, *mut *mut Cq, *mut *mut c_void) -> c_int;
        ibv_ack_cq_events(*mut Cq, u32);
        ibv_create_srq(*mut Domain, *mut SrqSetup) -> *mut Srq;
        ibv_destroy_srq(*mut Srq) -> c_int;
        ibv_create_qp(*mut Domain, *mut QpSetup) -> *mut Qp;
        ibv_modify_qp(*mut Qp, *mut QpAttributes, c_int) -> c_int;
        ibv_query_qp(*mut Qp, *mut QpAttributes, c_int, *mut QpSetup) -> c_int;
        ibv_destroy_qp(*mut Qp) -> c_int;
    }
    optional {
        ibv_is_fork_initialized() -> c_int;
        ibv_reg_dmabuf_mr(*mut Domain, u64, usize, u64, c_int, u32) -> *mut Region;
    }
}

impl Verbs {
    /// The library, or why there is none.
    pub fn get() -> io::Result<&'static Self> {
        static VERBS: PerProcess<Result<Verbs, String>> = PerProcess::new();
        let load = || {
            Self::load().map_err(|error| {
                format!("cannot load libibverbs, from rdma-core 32 or later: {error}")
            })
        };
        let absent = |reason: &String| io::Error::new(io::ErrorKind::NotFound, reason.clone());
        VERBS.get_or_init(load).as_ref().map_err(absent)
    }
}

/// The text in a fixed-size C field.
pub fn text(field: &[c_char]) -> String {
    let bytes = field.iter().take_while(|&&byte| byte != 0).map(|byte| byte.to_ne_bytes()[0]);
    String::from_utf8_lossy(&bytes.collect::<Vec<_>>()).into_owned()
}

/// The library's words for a status or an event.
pub fn describe(name_of: unsafe extern "C" fn(u32) -> *const c_char, number: u32) -> String {
    // SAFETY: these functions return a static string for any number.
    unsafe { CStr::from_ptr(name_of(number)) }.to_string_lossy().into_owned()
}
