//! Opens fabrics and domains, whose function tables lead to everything else.

mod btl;
mod endpoint;

use std::sync::Arc;

use selvedge_ffi::*;
use selvedge_process::Lock;

use crate::boundary::*;
use crate::connection::passive;
use crate::data::{atomic, collective, deferred};
use crate::domain::Domain;
use crate::endpoint::calls::{ReceiveAttributes, TransmitAttributes};
use crate::fabric::Fabric;
use crate::hmem::DomainMemory;
use crate::queue::{completions, counter, poll};
use crate::{address, events, region, wait};

static FABRIC: fi_ops_fabric = table!(fi_ops_fabric {
    domain: open_domain,
    passive_ep: passive::open,
    eq_open: events::open,
    wait_open: wait::open,
    trywait: poll::try_wait,
    domain2: open_domain
});

static DOMAIN: fi_ops_domain = table!(fi_ops_domain {
    av_open: address::calls::open,
    cq_open: completions::open,
    endpoint: endpoint::open,
    scalable_ep: endpoint::open_scalable,
    cntr_open: counter::open,
    poll_open: poll::open,
    stx_ctx: endpoint::open_shared::<TransmitAttributes, _>,
    srx_ctx: endpoint::open_shared::<ReceiveAttributes, _>,
    query_atomic: atomic::query,
    query_collective: collective::query,
    endpoint2: endpoint::open
});

pub fn open_fabric(fabric: Fabric, result: New<fid_fabric>) -> Result {
    let api_version = fabric.api_version;
    result.publish(fabric, FI_CLASS_FABRIC, |fid| fid_fabric { fid, ops: &FABRIC, api_version })
}

fn open_domain(fabric: &Object<Fabric>, info: Raw<fi_info>, result: New<fid_domain>) -> Result {
    let info = fabric.read_info(info)?;
    let domain = Domain {
        engine: selvedge_engine::Domain::new(),
        gpu: DomainMemory::open(info.caps)?,
        regions: crate::domain::adapter_regions(fabric.provider.path, &info)?,
        info,
        schedule: Arc::default(),
        endpoints: Arc::default(),
        has_sleepers: false.into(),
        events: Lock::new(None),
        control: control_domain,
        fabric: fabric.hold(),
    };
    let head = |fid| fid_domain { fid, ops: &DOMAIN, mr: &region::OPS };
    result.publish(domain, FI_CLASS_DOMAIN, head)
}

fn control_domain(domain: &Object<Domain>, command: Command) -> Result {
    match command {
        Command::MapRawKey(raw) => region::map_raw(&raw),
        Command::UnmapKey => Ok(()),
        Command::QueueWork(work) => deferred::queue(domain, &work),
        Command::CancelWork(work) => deferred::cancel(domain, work.address()),
        Command::FlushWork(work) => deferred::flush(domain, work),
        _ => Err(Code(FI_ENOSYS)),
    }
}
