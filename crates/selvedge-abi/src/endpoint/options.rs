//! `fi_getopt` and `fi_setopt` on an endpoint.

use selvedge_engine::{CompletionBindings, Config, Receiver};
use selvedge_ffi::*;

use super::Endpoint;
use crate::boundary::*;
use crate::provider::Path;
use crate::provider::offer::*;

/// The value of an option that is a fixed size.
fn limit(endpoint: &Endpoint, option: i32) -> Result<usize> {
    let is_datagram = endpoint.info.endpoint.r#type == FI_EP_DGRAM;
    Ok(match option {
        FI_OPT_CM_DATA_SIZE if endpoint.info.endpoint.r#type == FI_EP_MSG => CM_DATA_SIZE,
        FI_OPT_TX_SIZE => endpoint.info.tx.size,
        FI_OPT_RX_SIZE => endpoint.info.rx.size,
        FI_OPT_INJECT_MSG_SIZE => INJECT_SIZE,
        FI_OPT_MAX_MSG_SIZE if is_datagram => DATAGRAM_SIZE,
        _ if is_datagram => return Err(Code(FI_ENOPROTOOPT)),
        FI_OPT_MAX_MSG_SIZE | FI_OPT_MAX_TAGGED_SIZE | FI_OPT_MAX_RMA_SIZE => usize::MAX,
        FI_OPT_INJECT_TAGGED_SIZE | FI_OPT_INJECT_RMA_SIZE => INJECT_SIZE,
        FI_OPT_MAX_ATOMIC_SIZE | FI_OPT_INJECT_ATOMIC_SIZE => ATOMIC_SIZE,
        _ => return Err(Code(FI_ENOPROTOOPT)),
    })
}

fn is_dialled_over_ip(endpoint: &Endpoint) -> bool {
    endpoint.info.endpoint.r#type == FI_EP_RDM && endpoint.domain.fabric.provider.path != Path::Shm
}

pub fn get(this: &Object<Endpoint>, level: i32, option: i32, value: Reply) -> Result {
    require(level == FI_OPT_ENDPOINT, FI_ENOPROTOOPT)?;
    let this = this.base();
    match (option, &this.gpu) {
        (FI_OPT_MIN_MULTI_RECV, _) => {
            let bytes = match (this.receiver.get(), this.setup.lock()?.min_multi_receive) {
                (Some(receiver), _) => receiver.min_multi_receive()?,
                (None, Some(bytes)) => bytes,
                (None, None) => Receiver::new(CompletionBindings::default()).min_multi_receive()?,
            };
            value.put(&bytes.to_ne_bytes())
        }
        (FI_OPT_SHARED_MEMORY_PERMITTED, _) => {
            value.put(&[this.root().setup.lock()?.may_use_shm.into()])
        }
        (FI_OPT_FIREWALL_ADDR, _) if is_dialled_over_ip(this) => {
            value.put(&i32::from(Config::is_firewalled()).to_ne_bytes())
        }
        (FI_OPT_FI_HMEM_P2P, Some(gpu)) => value.put(&gpu.peer_to_peer().to_ne_bytes()),
        _ => value.put(&limit(this, option)?.to_ne_bytes()),
    }
}

pub fn set(this: &Object<Endpoint>, level: i32, option: i32, value: &[u8]) -> Result {
    require(level == FI_OPT_ENDPOINT, FI_ENOPROTOOPT)?;
    let this = this.base();
    let size = || value.try_into().map(usize::from_ne_bytes).map_err(|_| INVALID);
    let switch = || if let [byte] = value { Ok(*byte != 0) } else { Err(INVALID) };
    match option {
        FI_OPT_MIN_MULTI_RECV => {
            this.setup.lock()?.min_multi_receive = Some(size()?);
            let Some(receiver) = this.receiver.get() else { return Ok(()) };
            Ok(receiver.set_min_multi_receive(size()?)?)
        }
        FI_OPT_SHARED_MEMORY_PERMITTED => permit_shared_memory(this.root(), switch()?),
        FI_OPT_CUDA_API_PERMITTED => match &this.gpu {
            Some(gpu) => gpu.permit_api(switch()?),
            // Without `FI_HMEM` we never call CUDA.
            None => switch().map(drop),
        },
        FI_OPT_FI_HMEM_P2P if this.gpu.is_some() => {
            let mode = value.try_into().map(i32::from_ne_bytes).map_err(|_| INVALID)?;
            this.gpu.as_ref().ok_or(INVALID)?.set_peer_to_peer(mode)
        }
        FI_OPT_CM_DATA_SIZE => Err(Code(FI_ENOPROTOOPT)),
        FI_OPT_TX_SIZE | FI_OPT_RX_SIZE => require(size()? <= MAX_QUEUE, FI_EINVAL),
        // A lower limit would save nothing here, so one that we can meet is simply granted.
        _ => require(limit(this, option)? >= size()?, FI_EINVAL),
    }
}

fn permit_shared_memory(root: &Object<Endpoint>, is_permitted: bool) -> Result {
    let mut setup = root.setup.lock()?;
    match root.domain.fabric.provider.path {
        _ if is_permitted == setup.may_use_shm => {}
        Path::Shm => return Err(Code(FI_EOPNOTSUPP)),
        // Once it has a name, its peers on this host may be counting on shared memory.
        Path::Best if root.engine.get().is_some() => return Err(Code(FI_EOPNOTSUPP)),
        _ => setup.may_use_shm = is_permitted,
    }
    Ok(())
}
