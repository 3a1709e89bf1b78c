//! The calls that make endpoints and contexts.

use std::ffi::c_void;
use std::sync::OnceLock;

use selvedge_engine::{CompletionBindings, Receiver};
use selvedge_ffi::*;
use selvedge_process::Lock;

use super::defaults::{Defaults, Route};
use super::{Endpoint, Role, Setup, calls, settings};
use crate::boundary::object::Object;
use crate::boundary::{INVALID, Result, only, prefix, require, status};
use crate::connection::active::Connection;
use crate::domain::Domain;
use crate::provider::offer::{MAX_AUTH_KEY, MAX_CONTEXTS, RECEIVE_DEFAULTS, TRANSMIT_DEFAULTS};
use crate::{Info, collective, data, mpi};

impl Endpoint {
    pub(super) fn new(domain: &Object<Domain>, mut info: Info, role: Role) -> Result<Self> {
        require(info.endpoint_key.len() <= MAX_AUTH_KEY, FI_EINVAL)?;
        let mut transmit = Defaults::new(info.tx.op_flags & TRANSMIT_DEFAULTS, FI_COMPLETION);
        mpi::prepare(&domain.info, &mut info, &mut transmit);
        let setup = Setup {
            bindings: Default::default(),
            is_enabled: false,
            name: settings::first_name(domain, &info)?,
            may_use_shm: true,
            min_multi_receive: None,
            contexts: Vec::new(),
            deferred_senders: Default::default(),
        };
        let gpu = match &role {
            Role::Alias(other) | Role::Transmit(other) | Role::Receive(other, _) => {
                other.gpu.clone()
            }
            Role::Datagram => None,
            _ => domain.gpu.as_ref().map(crate::hmem::EndpointMemory::new),
        };
        Ok(Self {
            gpu,
            engine: OnceLock::new(),
            sender: OnceLock::new(),
            receiver: OnceLock::new(),
            transmit,
            receive: Defaults::new(info.rx.op_flags & RECEIVE_DEFAULTS, FI_COMPLETION),
            route: Route::new(info.endpoint.r#type, info.caps | info.rx.caps),
            datagrams: OnceLock::new(),
            collectives: OnceLock::new(),
            setup: Lock::new(setup),
            role,
            info,
            domain: domain.hold(),
        })
    }

    /// # Safety
    /// `result` is null or valid.
    pub(super) unsafe fn publish(
        self,
        class: usize,
        context: *mut c_void,
        result: *mut *mut fid_ep,
    ) -> Result {
        let head = |fid| fid_ep {
            fid,
            ops: &calls::OPS,
            cm: &calls::CM,
            msg: &data::message::OPS,
            rma: &data::rma::OPS,
            tagged: &data::tagged::OPS,
            atomic: &data::atomic::OPS,
            collective: &collective::OPS,
        };
        // SAFETY: the caller's promise.
        unsafe { Object::publish(self, class, context, result, head).map(drop) }
    }
}

unsafe fn described<'a>(
    domain: *mut fid_domain,
    info: *const fi_info,
) -> Result<(&'a Object<Domain>, Info)> {
    // SAFETY: the caller passes an open domain, and a null or well-formed entry.
    let (domain, info) = unsafe {
        Object::<Domain>::checked(domain)
            .and_then(|domain| Ok((domain, domain.fabric.read_info(info)?)))?
    };
    require(domain.fabric.provider.has(info.endpoint.r#type), FI_EINVAL)?;
    Ok((domain, info))
}

pub unsafe extern "C" fn endpoint(
    domain: *mut fid_domain,
    info: *mut fi_info,
    result: *mut *mut fid_ep,
    context: *mut c_void,
) -> i32 {
    // SAFETY: the contract of fi_endpoint(3).
    unsafe { endpoint_with_flags(domain, info, result, 0, context) }
}

pub unsafe extern "C" fn endpoint_with_flags(
    domain: *mut fid_domain,
    info: *mut fi_info,
    result: *mut *mut fid_ep,
    flags: u64,
    context: *mut c_void,
) -> i32 {
    // SAFETY: the contract of fi_endpoint(3).
    status(|| unsafe {
        only(flags, 0)?;
        require(!result.is_null(), FI_EINVAL)?;
        let (domain, info) = described(domain, info)?;
        let role = match info.endpoint.r#type {
            FI_EP_MSG => Role::Connected(Connection::new(&info)?),
            FI_EP_DGRAM => Role::Datagram,
            _ => Role::Reliable,
        };
        Endpoint::new(domain, info, role)?.publish(FI_CLASS_EP, context, result)
    })
}

pub unsafe extern "C" fn scalable(
    domain: *mut fid_domain,
    info: *mut fi_info,
    result: *mut *mut fid_ep,
    context: *mut c_void,
) -> i32 {
    // SAFETY: the contract of fi_endpoint(3).
    status(|| unsafe {
        let (domain, info) = described(domain, info)?;
        require(info.endpoint.r#type == FI_EP_RDM, FI_ENOSYS)?;
        require(info.endpoint.tx_ctx_cnt.max(info.endpoint.rx_ctx_cnt) <= MAX_CONTEXTS, FI_EINVAL)?;
        Endpoint::new(domain, info, Role::Scalable)?.publish(FI_CLASS_SEP, context, result)
    })
}

/// `info` with the attributes that a context was given in place of its own.
unsafe fn refined(info: &Info, tx: *const fi_tx_attr, rx: *const fi_rx_attr) -> Info {
    let mut info = info.clone();
    // SAFETY: the caller passes null or valid attributes. Every layout has these fields.
    unsafe {
        if !tx.is_null() {
            info.tx.op_flags = prefix(tx, Layout::ABI_1_0.transmit).op_flags;
        }
        if let Some(rx) = rx.as_ref() {
            (info.rx.op_flags, info.rx.caps) = (rx.op_flags, info.rx.caps | rx.caps);
        }
    }
    info
}

/// The parent of context `index`, if it is scalable and has so many.
unsafe fn parent<'a>(
    head: *mut fid_ep,
    index: i32,
    count: fn(&fi_ep_attr) -> usize,
) -> Result<&'a Object<Endpoint>> {
    // SAFETY: the caller passes an open endpoint.
    let parent = unsafe { Object::<Endpoint>::checked(head)? };
    require(matches!(parent.role, Role::Scalable), FI_ENOSYS)?;
    require(
        usize::try_from(index).map_err(|_| INVALID)? < count(&parent.info.endpoint).max(1),
        FI_EINVAL,
    )?;
    Ok(parent)
}

pub unsafe extern "C" fn transmit_context(
    head: *mut fid_ep,
    index: i32,
    attr: *mut fi_tx_attr,
    result: *mut *mut fid_ep,
    context: *mut c_void,
) -> i32 {
    // SAFETY: the contract of fi_endpoint(3).
    status(|| unsafe {
        let parent = parent(head, index, |attr| attr.tx_ctx_cnt)?;
        let info = refined(&parent.info, attr, std::ptr::null());
        Endpoint::new(&parent.domain, info, Role::Transmit(parent.hold()))?.publish(
            FI_CLASS_TX_CTX,
            context,
            result,
        )
    })
}

pub unsafe extern "C" fn receive_context(
    head: *mut fid_ep,
    index: i32,
    attr: *mut fi_rx_attr,
    result: *mut *mut fid_ep,
    context: *mut c_void,
) -> i32 {
    // SAFETY: the contract of fi_endpoint(3).
    status(|| unsafe {
        let (parent, index) = (parent(head, index, |attr| attr.rx_ctx_cnt)?, index as u16);
        let mut setup = parent.setup.lock()?;
        require(!setup.contexts.contains(&index), FI_EBUSY)?;
        let info = refined(&parent.info, std::ptr::null(), attr);
        Endpoint::new(&parent.domain, info, Role::Receive(parent.hold(), index))?.publish(
            FI_CLASS_RX_CTX,
            context,
            result,
        )?;
        setup.contexts.push(index);
        Ok(())
    })
}

unsafe fn shared(
    domain: *mut fid_domain,
    tx: *const fi_tx_attr,
    rx: *const fi_rx_attr,
    role: Role,
) -> Result<Endpoint> {
    // SAFETY: the caller passes an open domain, and null or valid attributes.
    unsafe {
        let domain = Object::<Domain>::checked(domain)?;
        require(!domain.fabric.provider.has(FI_EP_DGRAM), FI_ENOSYS)?;
        Endpoint::new(domain, refined(&domain.info, tx, rx), role)
    }
}

pub unsafe extern "C" fn shared_transmit(
    domain: *mut fid_domain,
    attr: *mut fi_tx_attr,
    result: *mut *mut fid_stx,
    context: *mut c_void,
) -> i32 {
    // SAFETY: the contract of fi_endpoint(3), and a `fid_stx` is the start of a `fid_ep`.
    status(|| unsafe {
        shared(domain, attr, std::ptr::null(), Role::SharedTransmit)?.publish(
            FI_CLASS_STX_CTX,
            context,
            result.cast(),
        )
    })
}

pub unsafe extern "C" fn shared_receive(
    domain: *mut fid_domain,
    attr: *mut fi_rx_attr,
    result: *mut *mut fid_ep,
    context: *mut c_void,
) -> i32 {
    // SAFETY: the contract of fi_endpoint(3).
    status(|| unsafe {
        let shared = shared(domain, std::ptr::null(), attr, Role::SharedReceive)?;
        let _ = shared.receiver.set(Receiver::new(CompletionBindings::default()));
        shared.publish(FI_CLASS_SRX_CTX, context, result)
    })
}
