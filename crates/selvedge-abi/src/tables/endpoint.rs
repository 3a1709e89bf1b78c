//! Opens a domain's endpoints and shared contexts, and gives them their function tables.

use selvedge_ffi::*;

use crate::boundary::{Context, Object, Optional, Out, Raw, Result, convert, only, require};
use crate::cm;
use crate::connection::active::Connection;
use crate::data::{atomic, collective, message, rma};
use crate::domain::Domain;
use crate::endpoint::calls::{self, ContextAttributes, ReceiveAttributes, TransmitAttributes};
use crate::endpoint::{Endpoint, Role};
use crate::info::Info;
use crate::provider::offer::MAX_CONTEXTS;

/// A `fid_stx` is the start of a `fid_ep`, so `Head` is either.
fn publish<Head>(endpoint: Endpoint, class: usize, place: (Out<*mut Head>, Context)) -> Result {
    let head = |fid| fid_ep {
        fid,
        ops: &calls::OPS,
        cm: &cm::OPS,
        msg: &message::UNTAGGED,
        rma: &rma::OPS,
        tagged: &message::TAGGED,
        atomic: &atomic::OPS,
        collective: &collective::OPS,
    };
    Object::publish(endpoint, class, place, head).map(drop)
}

fn read_info(domain: &Domain, info: Raw<fi_info>) -> Result<Info> {
    let info = domain.fabric.read_info(info)?;
    require(domain.fabric.provider.has(info.endpoint.r#type), FI_EINVAL).map(|()| info)
}

pub fn open<Flags: Optional>(
    domain: &Object<Domain>,
    info: Raw<fi_info>,
    result: Out<*mut fid_ep>,
    flags: Flags,
    context: Context,
) -> Result {
    only(flags.value(), 0).and(result.check())?;
    let info = read_info(domain, info)?;
    let role = match info.endpoint.r#type {
        // SAFETY: the handle is null, an open passive endpoint, or a request's, which is never freed.
        FI_EP_MSG => Role::Connected(Connection::new(&info, unsafe { convert(info.handle)? })?),
        FI_EP_DGRAM => Role::Datagram,
        _ => Role::Reliable,
    };
    publish(Endpoint::new(domain, info, role)?, FI_CLASS_EP, (result, context))
}

pub fn open_scalable(
    domain: &Object<Domain>,
    info: Raw<fi_info>,
    result: Out<*mut fid_ep>,
    context: Context,
) -> Result {
    let info = read_info(domain, info)?;
    require(info.endpoint.r#type == FI_EP_RDM, FI_ENOSYS)?;
    require(info.endpoint.tx_ctx_cnt.max(info.endpoint.rx_ctx_cnt) <= MAX_CONTEXTS, FI_EINVAL)?;
    publish(Endpoint::new(domain, info, Role::Scalable)?, FI_CLASS_SEP, (result, context))
}

fn shared(domain: &Object<Domain>, attr: impl ContextAttributes, role: Role) -> Result<Endpoint> {
    require(!domain.fabric.provider.has(FI_EP_DGRAM), FI_ENOSYS)?;
    Endpoint::new(domain, attr.refine(&domain.info), role)
}

pub fn open_shared_transmit(
    domain: &Object<Domain>,
    attr: TransmitAttributes,
    result: Out<*mut fid_stx>,
    context: Context,
) -> Result {
    publish(shared(domain, attr, Role::SharedTransmit)?, FI_CLASS_STX_CTX, (result, context))
}

pub fn open_shared_receive(
    domain: &Object<Domain>,
    attr: ReceiveAttributes,
    result: Out<*mut fid_ep>,
    context: Context,
) -> Result {
    publish(shared(domain, attr, Role::SharedReceive)?, FI_CLASS_SRX_CTX, (result, context))
}
