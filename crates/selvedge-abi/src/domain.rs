//! The domain: one space of memory keys, and the parent of endpoints, queues and address vectors.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use selvedge_ffi::*;
use selvedge_process::Lock;

use crate::boundary::object::{Held, Kind, Object};
use crate::boundary::{Code, Result, only, require, status};
use crate::fabric::Fabric;
use crate::hmem::DomainMemory;
use crate::provider::Path;
use crate::queue::events::EventQueue;
use crate::queue::{completions, counter, poll};
use crate::work::{Schedule, deferred};
use crate::{Info, address, collective, data, endpoint, region};

pub struct Domain {
    pub engine: Arc<selvedge_engine::Domain>,
    pub info: Info,
    pub schedule: Arc<Schedule>,
    /// A counter that is bound only to a region can be moved by a write that arrives at any endpoint,
    /// so reading it drives them all.
    pub endpoints: Arc<selvedge_engine::Group>,
    /// Whether a counter that can be slept on has been opened. It may never be bound to an endpoint.
    pub has_sleepers: AtomicBool,
    /// The event queue of endpoints that have none, and whether registrations report to it.
    pub events: Lock<Option<(Held<EventQueue>, bool)>>,
    pub gpu: Option<Arc<DomainMemory>>,
    pub fabric: Held<Fabric>,
}

identity!(Domain, fid_domain);

impl Kind for Domain {
    unsafe fn bind(this: &Object<Self>, other: *mut fid, flags: u64) -> Result {
        only(flags, FI_REG_MR)?;
        let mut events = this.events.lock()?;
        require(events.is_none(), FI_EINVAL)?;
        // SAFETY: the caller's promise.
        *events = Some((unsafe { Object::<EventQueue>::checked(other)? }.hold(), flags != 0));
        Ok(())
    }

    unsafe fn set_operations(this: &Object<Self>, name: &str, operations: *mut c_void) -> Result {
        let gpu = this.gpu.as_ref().filter(|_| name == "hmem_override_ops");
        // SAFETY: the caller's promise.
        unsafe { gpu.ok_or(Code(FI_ENOSYS))?.set_override(operations) }
    }

    unsafe fn control(this: &Object<Self>, command: i32, argument: *mut c_void) -> Result {
        // SAFETY: the caller's promise.
        unsafe {
            match command {
                FI_MAP_RAW_MR => region::map_raw(argument.cast()),
                FI_UNMAP_KEY => Ok(()),
                FI_QUEUE_WORK => deferred::queue(this, argument.cast()),
                FI_CANCEL_WORK => deferred::cancel(this, argument.cast()),
                FI_FLUSH_WORK => deferred::flush(this, argument.cast()),
                _ => Err(Code(FI_ENOSYS)),
            }
        }
    }
}

impl Domain {
    pub fn names(&self) -> address::Format {
        match self.fabric.provider.path {
            Path::Shm => address::Format::Local,
            _ => address::Format::Ip(self.info.addr_format),
        }
    }
}

static OPS: fi_ops_domain = fi_ops_domain {
    size: size_of::<fi_ops_domain>(),
    av_open: address::open,
    cq_open: completions::open,
    endpoint: endpoint::open::endpoint,
    scalable_ep: endpoint::open::scalable,
    cntr_open: counter::open,
    poll_open: poll::open,
    stx_ctx: endpoint::open::shared_transmit,
    srx_ctx: endpoint::open::shared_receive,
    query_atomic: data::atomic::query,
    query_collective: collective::query,
    endpoint2: endpoint::open::endpoint_with_flags,
};

pub unsafe extern "C" fn open(
    fabric: *mut fid_fabric,
    info: *mut fi_info,
    result: *mut *mut fid_domain,
    context: *mut c_void,
) -> i32 {
    // SAFETY: the contract of fi_domain(3).
    unsafe { open_with_flags(fabric, info, result, 0, context) }
}

pub unsafe extern "C" fn open_with_flags(
    fabric: *mut fid_fabric,
    info: *mut fi_info,
    result: *mut *mut fid_domain,
    flags: u64,
    context: *mut c_void,
) -> i32 {
    // SAFETY: the contract of fi_domain(3).
    status(|| unsafe {
        only(flags, 0)?;
        let fabric = Object::<Fabric>::checked(fabric)?.hold();
        let info = fabric.read_info(info)?;
        let domain = Domain {
            engine: selvedge_engine::Domain::new(),
            gpu: DomainMemory::open(info.caps)?,
            info,
            schedule: Schedule::new(),
            endpoints: Arc::default(),
            has_sleepers: false.into(),
            events: Lock::new(None),
            fabric,
        };
        Object::publish(domain, FI_CLASS_DOMAIN, context, result, |fid| fid_domain {
            fid,
            ops: &OPS,
            mr: &region::OPS,
        })
        .map(drop)
    })
}
