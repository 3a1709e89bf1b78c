//! Memory regions. A key is 64 bits on every transport, so its raw form is those eight bytes.

use std::ffi::c_void;
use std::mem::offset_of;

use selvedge_engine::{Attachment, Buffer, Segment};
use selvedge_ffi::*;
use selvedge_gpu::{Claim, Policy};
use selvedge_process::Lock;

use crate::boundary::object::{Held, Kind, Object};
use crate::boundary::{
    Code, INVALID, Result, array, given, only, prefix, put, put_bytes, require, status,
};
use crate::domain::Domain;
use crate::endpoint::Endpoint;
use crate::provider::offer::IOV_LIMIT;
use crate::queue::counter::Counter;
use crate::queue::events::Subject;

const ACCESS: u64 =
    FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE | FI_COLLECTIVE;
/// Programs often pass their capabilities as the access rights.
const HARMLESS: u64 = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC;

/// Its C descriptor is a pointer to the object.
pub struct Region {
    engine: selvedge_engine::Region,
    /// What a peer calls the first byte.
    base: u64,
    /// Its pieces, with those in GPU memory marked, and the claims on those.
    buffer: Buffer,
    claims: Vec<Claim>,
    counter: Lock<Option<(Attachment, Held<Counter>)>>,
    domain: Held<Domain>,
}

identity!(Region, fid_mr);

impl Region {
    /// `piece`, marked if it is in GPU memory, or `None` if it is not in this region.
    pub fn describe(&self, piece: Segment, policy: Policy) -> Option<Segment> {
        let holds = |own: &Segment| {
            let room = piece
                .address
                .checked_sub(own.address)
                .and_then(|offset| own.len.checked_sub(offset));
            // A region from address 0 stands for all memory, of whichever kind.
            own.address != 0 && room.is_some_and(|room| piece.len <= room)
        };
        let marked = self.claims.iter().find_map(|claim| claim.mark(piece, policy));
        marked.or_else(|| self.buffer.segments().iter().any(holds).then_some(piece))
    }
}

impl Kind for Region {
    fn is_calling_back(this: &Object<Self>) -> bool {
        this.engine.is_calling_back()
    }

    fn closing(this: &Object<Self>) {
        if let Ok(Some((queue, true))) = this.domain.events.lock().as_deref() {
            queue.events.forget(this.fid() as usize);
        }
    }

    unsafe fn bind(this: &Object<Self>, other: *mut fid, flags: u64) -> Result {
        // SAFETY: the caller's promise.
        unsafe {
            // Every endpoint of the domain serves the region already.
            if Object::<Endpoint>::checked(other).is_ok() {
                return only(flags, 0);
            }
            let (counter, mut bound) = (Object::<Counter>::checked(other)?, this.counter.lock()?);
            require(flags == FI_REMOTE_WRITE, FI_EBADFLAGS)?;
            require(bound.is_none(), FI_EINVAL)?;
            this.engine.bind_counter(counter.engine.clone())?;
            *bound = Some((counter.engine.attach(this.domain.endpoints.clone())?, counter.hold()));
            Ok(())
        }
    }

    unsafe fn control(this: &Object<Self>, command: i32, argument: *mut c_void) -> Result {
        match command {
            // Access goes by address, so there are no pages to refresh.
            FI_ENABLE | FI_REFRESH => Ok(()),
            // SAFETY: the caller's promise.
            FI_GET_RAW_MR => unsafe {
                let raw = given(argument.cast::<fi_mr_raw_attr>())?;
                only(raw.flags, 0)?;
                require(
                    put_bytes(&this.engine.key().to_le_bytes(), raw.raw_key.cast(), raw.key_size)?,
                    FI_ETOOSMALL,
                )?;
                put(raw.base_addr, this.base)
            },
            _ => Err(Code(FI_ENOSYS)),
        }
    }
}

/// # Safety
/// `raw` is null or as `fi_mr_map_raw` fills it.
pub unsafe fn map_raw(raw: *const fi_mr_map_raw) -> Result {
    // SAFETY: the caller's promise.
    unsafe {
        let raw = given(raw)?;
        only(raw.flags, 0)?;
        put(
            raw.key,
            u64::from_le_bytes(array(raw.raw_key, raw.key_size)?.try_into().map_err(|_| INVALID)?),
        )
    }
}

pub static OPS: fi_ops_mr = fi_ops_mr { size: size_of::<fi_ops_mr>(), reg, regv, regattr };

unsafe fn register(
    domain: *mut fid,
    attr: &fi_mr_attr,
    flags: u64,
    result: *mut *mut fid_mr,
) -> Result {
    // SAFETY: the contract of fi_mr(3), by which the memory is valid wherever a peer may reach it.
    unsafe {
        let domain = Object::<Domain>::checked(domain)?;
        let dma_buf = if domain.gpu.is_some() { FI_MR_DMABUF } else { 0 };
        only(flags, FI_RMA_EVENT | FI_HMEM_HOST_ALLOC | FI_HMEM_DEVICE_ONLY | dma_buf)?;
        require(attr.access & !(ACCESS | HARMLESS) == 0 && attr.iov_count <= IOV_LIMIT, FI_EINVAL)?;
        require(
            attr.iface == FI_HMEM_SYSTEM || attr.iface == FI_HMEM_CUDA && domain.gpu.is_some(),
            FI_ENOSYS,
        )?;
        // Peers prove a key when they connect, so a region cannot demand another.
        require(
            attr.auth_key_size == 0
                || array(attr.auth_key, attr.auth_key_size)? == domain.info.domain_key,
            FI_ENOSYS,
        )?;
        let dma_buf = (flags & dma_buf != 0)
            .then(|| given(attr.mr_iov.cast::<fi_mr_dmabuf>()))
            .transpose()?;
        let pieces = match dma_buf {
            Some(file) => {
                // Short transfers are copied, so the memory must have an address.
                require(!file.base_addr.is_null() && attr.iov_count == 1, FI_EINVAL)?;
                let address = file.base_addr.expose_provenance().checked_add(file.offset as usize);
                &[Segment { address: address.ok_or(INVALID)?, len: file.len }]
            }
            None => array(attr.mr_iov.cast::<Segment>(), attr.iov_count)?,
        };
        require(
            pieces.iter().all(|piece| piece.address.checked_add(piece.len).is_some()),
            FI_EINVAL,
        )?;
        let mut marked = pieces.to_vec();
        let claims =
            domain.gpu.as_ref().map_or(Ok(Vec::new()), |gpu| gpu.claim(&mut marked, dma_buf))?;
        let buffer = Buffer::from_segments(marked).ok_or(INVALID)?;
        let has = |mode| {
            domain.info.domain.mr_mode == FI_MR_BASIC || domain.info.domain.mr_mode & mode != 0
        };
        let base =
            pieces.first().filter(|_| has(FI_MR_VIRT_ADDR)).map_or(0, |piece| piece.address as u64);
        let requested = (!has(FI_MR_PROV_KEY)).then_some(attr.requested_key);
        let engine = domain.engine.register(buffer, base, attr.access, requested)?;
        let key = engine.key();
        let region = Region {
            engine,
            base,
            buffer,
            claims,
            counter: Lock::new(None),
            domain: domain.hold(),
        };
        let region = Object::publish(region, FI_CLASS_MR, attr.context, result, |fid| fid_mr {
            fid,
            key,
            ..Zeroed::ZERO
        })?;
        (*region.fid().cast::<fid_mr>()).mem_desc = region.fid().cast();
        if let Some((queue, true)) = &*domain.events.lock()? {
            queue.events.completed(FI_MR_COMPLETE, Subject::of(region), 0);
        }
        Ok(())
    }
}

unsafe extern "C" fn reg(
    domain: *mut fid,
    start: *const c_void,
    len: usize,
    access: u64,
    offset: u64,
    key: u64,
    flags: u64,
    result: *mut *mut fid_mr,
    context: *mut c_void,
) -> i32 {
    let piece = iovec { iov_base: start.cast_mut(), iov_len: len };
    // SAFETY: the contract of fi_mr(3).
    unsafe { regv(domain, &piece, 1, access, offset, key, flags, result, context) }
}

unsafe extern "C" fn regv(
    domain: *mut fid,
    mr_iov: *const iovec,
    iov_count: usize,
    access: u64,
    offset: u64,
    requested_key: u64,
    flags: u64,
    result: *mut *mut fid_mr,
    context: *mut c_void,
) -> i32 {
    let attr =
        fi_mr_attr { mr_iov, iov_count, access, offset, requested_key, context, ..Zeroed::ZERO };
    // SAFETY: the contract of fi_mr(3).
    status(|| unsafe { register(domain, &attr, flags, result) })
}

unsafe extern "C" fn regattr(
    domain: *mut fid,
    attr: *const fi_mr_attr,
    flags: u64,
    result: *mut *mut fid_mr,
) -> i32 {
    // SAFETY: the contract of fi_mr(3), and the program's structure is as long as its API version says.
    status(|| unsafe {
        require(!attr.is_null(), FI_EINVAL)?;
        let len = match Object::<Domain>::checked(domain)?.fabric.api_version {
            api if api < version(1, 5) => offset_of!(fi_mr_attr, auth_key_size),
            api if api < version(1, 10) => offset_of!(fi_mr_attr, iface),
            _ => offset_of!(fi_mr_attr, hmem_data),
        };
        register(domain, &prefix(attr, len), flags, result)
    })
}
