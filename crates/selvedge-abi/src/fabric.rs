//! The fabric: a provider and an API version, from which everything else is opened.

use selvedge_ffi::*;

use crate::boundary::*;
use crate::info::Info;
use crate::provider::Provider;
use crate::{mpi, request};

pub struct Fabric {
    pub provider: &'static Provider,
    pub api_version: u32,
}

identity!(Fabric, fid_fabric);

impl Kind for Fabric {
    /// Mercury keeps one fabric for the whole process, and opens a child's domains on it.
    const SERVES_CHILDREN: bool = true;

    /// MPICH aborts in `MPI_Finalize` otherwise, if the program has not freed a window. On UCX it does not.
    fn overlooks_use() -> bool {
        mpi::is_mpich_calling()
    }

    fn closing(this: &Object<Self>) {
        request::refuse_all_of(this.address());
        // With its last fabric closed, a program may close every descriptor.
        selvedge_process::service::settle();
    }
}

impl Fabric {
    /// Reads an `fi_info` that the program passes to open something here.
    pub fn read_info(&self, info: Raw<fi_info>) -> Result<Info> {
        require(!info.is_null(), FI_EINVAL)?;
        // SAFETY: it is well formed, and no older than the API version that opened the fabric.
        let mut info = unsafe { Info::read(info.as_ptr(), Layout::implied_by(self.api_version)) };
        info.fabric.api_version = self.api_version;
        Ok(info)
    }
}
