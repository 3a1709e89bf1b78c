//! The domain: one space of memory keys, and the parent of endpoints, queues and address vectors.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use selvedge_ffi::*;
use selvedge_process::Lock;
use selvedge_selection::Selection;
use selvedge_verbs::Regions;

use crate::boundary::*;
use crate::events::EventQueue;
use crate::fabric::Fabric;
use crate::hmem::DomainMemory;
use crate::info::{Format, Info};
use crate::provider::Path;
use crate::schedule::Schedule;

pub struct Domain {
    pub engine: Arc<selvedge_engine::Domain>,
    pub info: Info,
    /// Present if an adapter serves its regions.
    pub regions: Option<Arc<Regions>>,
    pub schedule: Arc<Schedule>,
    /// A counter that is bound only to a region can be moved by a write that arrives at any endpoint,
    /// so reading it drives them all.
    pub endpoints: Arc<selvedge_engine::Group>,
    /// Whether a counter that can be slept on has been opened. It may never be bound to an endpoint.
    pub has_sleepers: AtomicBool,
    /// The event queue of endpoints that have none, and whether registrations report to it.
    pub events: Lock<Option<(Held<EventQueue>, bool)>>,
    pub gpu: Option<Arc<DomainMemory>>,
    /// Serves `fi_control`, whose commands concern its regions, counters and endpoints.
    pub control: fn(&Object<Self>, Command) -> Result,
    pub fabric: Held<Fabric>,
}

identity!(Domain, fid_domain);

impl Kind for Domain {
    fn bind(this: &Object<Self>, other: Fid, flags: u64) -> Result {
        only(flags, FI_REG_MR)?;
        let mut events = this.events.lock()?;
        require(events.is_none(), FI_EINVAL)?;
        *events = Some((other.hold()?, flags != 0));
        Ok(())
    }

    fn set_operations(this: &Object<Self>, name: &str, operations: Raw) -> Result {
        let gpu = this.gpu.as_ref().filter(|_| name == "hmem_override_ops");
        gpu.ok_or(Code(FI_ENOSYS))?.set_override(operations)
    }

    fn control(this: &Object<Self>, command: Command) -> Result {
        (this.control)(this, command)
    }
}

/// The transports that the endpoints of a domain like `info` may have.
pub fn selection(path: Path, info: &Info) -> Option<Selection<'_>> {
    let domain = info.domain_name.as_deref().unwrap_or_default();
    // An adapter serves regions if we choose their keys, their pages stay in place, peers address them by offset,
    // and no access is counted.
    let needed = FI_MR_PROV_KEY | FI_MR_ALLOCATED;
    let pins_regions = info.domain.mr_mode & (needed | FI_MR_VIRT_ADDR) == needed
        && info.caps & FI_RMA_EVENT == 0
        && info.endpoint.r#type != FI_EP_MSG;
    Some(Selection { domain, gpu: info.caps & FI_HMEM != 0, pins_regions, ..path.selection()? })
}

pub fn adapter_regions(path: Path, info: &Info) -> Result<Option<Arc<Regions>>> {
    let Some(selection) = selection(path, info).filter(|it| it.pins_regions) else {
        return Ok(None);
    };
    Ok(selection.regions(info.caps & FI_ATOMIC != 0).map_err(selvedge_engine::Error::from)?)
}

impl Domain {
    pub fn names(&self) -> Format {
        match self.fabric.provider.path {
            Path::Shm => Format::Local,
            Path::Best => Format::Multihomed(self.info.addr_format),
            _ => Format::Ip(self.info.addr_format),
        }
    }
}
