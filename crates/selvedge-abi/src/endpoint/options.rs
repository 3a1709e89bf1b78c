//! `fi_control`, `fi_getopt` and `fi_setopt` on an endpoint.

use std::ffi::c_void;

use selvedge_engine::{CompletionBindings, Receiver};
use selvedge_ffi::*;

use super::defaults::Defaults;
use super::{Endpoint, Role};
use crate::boundary::object::Object;
use crate::boundary::{Code, INVALID, Result, array, given, only, put, put_bytes, require, status};
use crate::provider::Path;
use crate::provider::offer::*;

/// The direction that `flags` names, and the default flags that it may have.
fn direction(endpoint: &Endpoint, flags: u64) -> Result<(&Defaults, u64)> {
    match flags & (FI_SEND | FI_RECV) {
        FI_SEND => Ok((&endpoint.transmit, TRANSMIT_DEFAULTS | FI_TRIGGER | FI_FENCE)),
        FI_RECV => Ok((&endpoint.receive, RECEIVE_DEFAULTS | FI_TRIGGER)),
        _ => Err(INVALID),
    }
}

fn set_defaults(endpoint: &Endpoint, flags: u64) -> Result {
    let ((defaults, known), flags) = (direction(endpoint, flags)?, flags & !(FI_SEND | FI_RECV));
    only(flags, known).map(|()| defaults.set(flags, defaults.forced()))
}

/// # Safety
/// `argument` is null or what `command` takes.
pub unsafe fn control(this: &Object<Endpoint>, command: i32, argument: *mut c_void) -> Result {
    // SAFETY: the caller's promise.
    unsafe {
        match command {
            FI_ENABLE => this.enable(),
            FI_GETOPSFLAG => {
                put(argument.cast(), direction(this, *given(argument.cast())?)?.0.asked())
            }
            FI_SETOPSFLAG => set_defaults(this, *given(argument.cast())?),
            FI_ALIAS => {
                let (request, base) = (given(argument.cast::<fi_alias>())?, this.base());
                let alias =
                    Endpoint::new(&base.domain, base.info.clone(), Role::Alias(base.hold()))?;
                alias.transmit.set(this.transmit.asked(), base.transmit.forced());
                alias.receive.set(this.receive.asked(), base.receive.forced());
                alias.route.set_context_bits(base.vector().map_or(0, |vector| vector.context_bits));
                set_defaults(&alias, request.flags)?;
                alias.publish((*base.fid()).fclass, base.context(), request.fid.cast())
            }
            _ => Err(Code(FI_ENOSYS)),
        }
    }
}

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

pub unsafe extern "C" fn get(
    head: *mut fid,
    level: i32,
    option: i32,
    value: *mut c_void,
    room: *mut usize,
) -> i32 {
    // SAFETY: the contract of fi_endpoint(3).
    status(|| unsafe {
        require(level == FI_OPT_ENDPOINT, FI_ENOPROTOOPT)?;
        let this = Object::<Endpoint>::checked(head)?.base();
        let bytes = match option {
            FI_OPT_MIN_MULTI_RECV => {
                match (this.receiver.get(), this.setup.lock()?.min_multi_receive) {
                    (Some(receiver), _) => receiver.min_multi_receive()?,
                    (None, Some(bytes)) => bytes,
                    (None, None) => {
                        Receiver::new(CompletionBindings::default()).min_multi_receive()?
                    }
                }
                .to_ne_bytes()
                .to_vec()
            }
            FI_OPT_SHARED_MEMORY_PERMITTED => vec![this.root().setup.lock()?.may_use_shm.into()],
            FI_OPT_FI_HMEM_P2P if this.gpu.is_some() => {
                this.gpu.as_ref().ok_or(INVALID)?.peer_to_peer().to_ne_bytes().to_vec()
            }
            _ => limit(this, option)?.to_ne_bytes().to_vec(),
        };
        require(put_bytes(&bytes, value, room)?, FI_ETOOSMALL)
    })
}

pub unsafe extern "C" fn set(
    head: *mut fid,
    level: i32,
    option: i32,
    value: *const c_void,
    len: usize,
) -> i32 {
    status(|| {
        require(level == FI_OPT_ENDPOINT, FI_ENOPROTOOPT)?;
        // SAFETY: the contract of fi_endpoint(3).
        let (this, value) =
            unsafe { (Object::<Endpoint>::checked(head)?.base(), array(value.cast::<u8>(), len)?) };
        let size = || value.try_into().map(usize::from_ne_bytes).map_err(|_| INVALID);
        let switch = || if let [byte] = value { Ok(*byte != 0) } else { Err(INVALID) };
        match option {
            FI_OPT_MIN_MULTI_RECV => {
                this.setup.lock()?.min_multi_receive = Some(size()?);
                this.receiver
                    .get()
                    .map_or(Ok(()), |receiver| Ok(receiver.set_min_multi_receive(size()?)?))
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
    })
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
