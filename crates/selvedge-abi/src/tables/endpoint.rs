//! Opens a domain's endpoints and shared contexts, and gives them their function tables.

use selvedge_engine::Mpi;
use selvedge_ffi::*;

use super::btl;
use crate::boundary::*;
use crate::cm;
use crate::connection::active::Connection;
use crate::data::{atomic, collective, message, rma};
use crate::domain::Domain;
use crate::endpoint::calls::{self, ContextAttributes};
use crate::endpoint::{Endpoint, Role};
use crate::info::Info;
use crate::provider::Path;
use crate::provider::offer::MAX_CONTEXTS;

/// A `fid_stx` is the start of a `fid_ep`, so `Head` is either.
fn publish<Head>(endpoint: Endpoint, class: usize, result: New<Head>) -> Result {
    let is_verbs = endpoint.domain.fabric.provider.path == Path::Verbs;
    let is_direct = is_verbs && endpoint.domain.regions.is_some();
    let memory = usize::from(endpoint.gpu.is_some());
    let is_btl = endpoint.mpi == Some(Mpi::OpenMpiBtl);
    let head = |fid| fid_ep {
        fid,
        ops: &calls::OPS,
        cm: &cm::OPS,
        msg: if is_btl { &btl::UNTAGGED[memory] } else { &message::UNTAGGED[memory] },
        rma: if is_direct { &rma::DIRECT_OPS[memory] } else { &rma::OPS[memory] },
        tagged: &message::TAGGED[memory],
        atomic: &atomic::OPS[memory],
        collective: &collective::OPS,
    };
    result.publish(endpoint, class, head)
}

fn read_info(domain: &Domain, info: Raw<fi_info>) -> Result<Info> {
    let info = domain.fabric.read_info(info)?;
    require(domain.fabric.provider.has(info.endpoint.r#type), FI_EINVAL).map(|()| info)
}

pub fn open(domain: &Object<Domain>, info: Raw<fi_info>, result: New<fid_ep>) -> Result {
    result.0.check()?;
    let info = read_info(domain, info)?;
    let role = match info.endpoint.r#type {
        // SAFETY: the handle is null, an open passive endpoint, or a request's, which is never freed.
        FI_EP_MSG => Role::Connected(Connection::new(&info, unsafe { convert(info.handle)? })?),
        FI_EP_DGRAM => Role::Datagram,
        _ => Role::Reliable,
    };
    publish(Endpoint::new(domain, info, role)?, FI_CLASS_EP, result)
}

pub fn open_scalable(domain: &Object<Domain>, info: Raw<fi_info>, result: New<fid_ep>) -> Result {
    let info = read_info(domain, info)?;
    require(info.endpoint.r#type == FI_EP_RDM, FI_ENOSYS)?;
    require(info.endpoint.tx_ctx_cnt.max(info.endpoint.rx_ctx_cnt) <= MAX_CONTEXTS, FI_EINVAL)?;
    publish(Endpoint::new(domain, info, Role::Scalable)?, FI_CLASS_SEP, result)
}

pub fn open_shared<A: ContextAttributes, Head>(
    domain: &Object<Domain>,
    attr: A,
    result: New<Head>,
) -> Result {
    require(!domain.fabric.provider.has(FI_EP_DGRAM), FI_ENOSYS)?;
    let (role, class) = A::SHARED;
    publish(Endpoint::new(domain, attr.refine(&domain.info), role)?, class, result)
}
