//! The fabric: a provider and an API version, from which everything else is opened.

use std::ffi::c_void;

use selvedge_ffi::*;

use crate::boundary::object::{Kind, Object};
use crate::boundary::{Code, Result, require};
use crate::connection::{self, passive};
use crate::provider::Provider;
use crate::queue::{events, wait};
use crate::{Info, domain};

pub struct Fabric {
    pub provider: &'static Provider,
    pub api_version: u32,
}

identity!(Fabric, fid_fabric);

impl Kind for Fabric {
    /// Mercury keeps one fabric for the whole process, and opens a child's domains on it.
    const SERVES_CHILDREN: bool = true;

    fn closing(this: &Object<Self>) {
        connection::refuse_all_of(this.fid() as usize);
        // With its last fabric closed, a program may close every descriptor.
        selvedge_process::service::settle();
    }
}

impl Fabric {
    /// Reads an `fi_info` that the program passes to open something here.
    ///
    /// # Safety
    /// `info` is null or well formed.
    pub unsafe fn read_info(&self, info: *const fi_info) -> Result<Info> {
        require(!info.is_null(), FI_EINVAL)?;
        // SAFETY: the caller's promise.
        let mut info = unsafe { Info::read(info, Layout::implied_by(self.api_version)) };
        info.fabric.api_version = self.api_version;
        Ok(info)
    }
}

/// # Safety
/// `result` is null or valid.
pub unsafe fn open(
    provider: &str,
    api_version: u32,
    result: *mut *mut fid_fabric,
    context: *mut c_void,
) -> Result {
    static OPS: fi_ops_fabric = fi_ops_fabric {
        size: size_of::<fi_ops_fabric>(),
        domain: domain::open,
        passive_ep: passive::open,
        eq_open: events::open,
        wait_open: wait::open,
        trywait: wait::try_wait,
        domain2: domain::open_with_flags,
    };
    let fabric =
        Fabric { provider: Provider::named(provider).ok_or(Code(FI_ENODEV))?, api_version };
    // SAFETY: the caller's promise.
    unsafe {
        Object::publish(fabric, FI_CLASS_FABRIC, context, result, |fid| fid_fabric {
            fid,
            ops: &OPS,
            api_version,
        })
        .map(drop)
    }
}
