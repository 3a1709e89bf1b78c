//! Memory regions. A key is 64 bits on every transport, so its raw form is those eight bytes.

use std::mem::offset_of;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use selvedge_engine::{Attachment, Buffer, Segment};
use selvedge_ffi::*;
use selvedge_gpu::{Claim, Policy};
use selvedge_process::Lock;
use selvedge_transport::Rights;
use selvedge_verbs::{Regions, Registration};

use crate::boundary::*;
use crate::domain::{Domain, selection};
use crate::events::Subject;
use crate::provider::offer::IOV_LIMIT;
use crate::queue::counter::Counter;

const ACCESS: u64 =
    FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE | FI_COLLECTIVE;
/// Programs often pass their capabilities as the access rights.
const HARMLESS: u64 = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC;
/// The classes of active endpoints and their contexts.
const ENDPOINTS: std::ops::RangeInclusive<usize> = FI_CLASS_EP..=FI_CLASS_STX_CTX;

/// Its C descriptor is a pointer to the object.
pub struct Region {
    engine: selvedge_engine::Region,
    adapter: Option<Registration>,
    /// What a peer calls the first byte.
    base: u64,
    /// Its pieces, with those in GPU memory marked, and the claims on those.
    buffer: Buffer,
    claims: Vec<Claim>,
    /// Its first piece if that is known to be host memory, and otherwise none.
    host: Segment,
    counter: Lock<Option<(Attachment, Held<Counter>)>>,
    domain: Held<Domain>,
}

identity!(Region, fid_mr);

impl Region {
    #[inline(always)]
    pub fn has_host_memory(&self, address: usize, len: usize) -> bool {
        let room = self.host.len.checked_sub(address.wrapping_sub(self.host.address));
        room.is_some_and(|room| len <= room)
    }

    pub fn has_gpu_memory(&self) -> bool {
        !self.claims.is_empty()
    }

    /// `piece`, marked if it is in GPU memory, or `None` if it is not in this region.
    pub fn describe(&self, piece: Segment, policy: Policy) -> Option<Segment> {
        let holds = |own: &Segment| {
            let offset = piece.address.checked_sub(own.address);
            let room = offset.and_then(|offset| own.len.checked_sub(offset));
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
            queue.events.forget(this.address());
        }
    }

    fn bind(this: &Object<Self>, other: Fid, flags: u64) -> Result {
        // Every endpoint of the domain serves the region already.
        if ENDPOINTS.contains(&other.read()?.fclass) {
            return only(flags, 0);
        }
        let (counter, mut bound) = (other.hold::<Counter>()?, this.counter.lock()?);
        require(flags == FI_REMOTE_WRITE, FI_EBADFLAGS)?;
        require(bound.is_none(), FI_EINVAL)?;
        this.engine.bind_counter(counter.engine.clone())?;
        // An adapter counts nothing. A peer that it refuses connects again, and then sends frames.
        this.domain.regions.as_deref().inspect(|regions| regions.withhold());
        this.adapter.as_ref().inspect(|adapter| adapter.revoke());
        *bound = Some((counter.engine.attach(this.domain.endpoints.clone())?, counter));
        Ok(())
    }

    fn control(this: &Object<Self>, command: Command) -> Result {
        match command {
            // Access goes by address, so there are no pages to refresh.
            Command::Enable | Command::Refresh => Ok(()),
            Command::GetRawKey(raw) => {
                only(raw.flags, 0)?;
                raw.key()?.put(&this.engine.key().to_le_bytes())?;
                raw.base()?.put(this.base)
            }
            _ => Err(Code(FI_ENOSYS)),
        }
    }
}

/// What these access flags let peers do.
pub fn rights(access: u64) -> Rights {
    Rights { read: access & FI_REMOTE_READ != 0, write: access & FI_REMOTE_WRITE != 0 }
}

pub fn map_raw(raw: &Given<fi_mr_map_raw>) -> Result {
    only(raw.flags, 0)?;
    raw.result()?.put(u64::from_le_bytes(raw.bytes()?.try_into().map_err(|_| INVALID)?))
}

pub static OPS: fi_ops_mr = table!(fi_ops_mr {
    reg: register_pieces::<_, false>,
    regv: register_pieces::<_, true>,
    regattr
});

/// `start` and `len` are an array of pieces if `IS_ARRAY`, and otherwise the one piece.
fn register_pieces<T, const IS_ARRAY: bool>(
    domain: &Object<Domain>,
    start: Raw<T>,
    len: usize,
    access: u64,
    _offset: u64,
    requested_key: u64,
    flags: u64,
    result: New<fid_mr>,
) -> Result {
    require(IS_ARRAY || flags & FI_MR_DMABUF == 0, FI_EBADFLAGS)?;
    let piece = iovec { iov_base: start.as_ptr().cast(), iov_len: len };
    let (mr_iov, iov_count) =
        if IS_ARRAY { (piece.iov_base as _, len) } else { (&raw const piece, 1) };
    let attr = fi_mr_attr { mr_iov, iov_count, access, requested_key, ..Zeroed::ZERO };
    // SAFETY: these are the attributes that the program's arguments stand for.
    unsafe { register(domain, &attr, flags, result) }
}

fn regattr(
    domain: &Object<Domain>,
    attr: Raw<fi_mr_attr>,
    flags: u64,
    result: Out<*mut fid_mr>,
) -> Result {
    require(!attr.is_null(), FI_EINVAL)?;
    let len = match domain.fabric.api_version {
        api if api < version(1, 5) => offset_of!(fi_mr_attr, auth_key_size),
        api if api < version(1, 10) => offset_of!(fi_mr_attr, iface),
        _ => offset_of!(fi_mr_attr, hmem_data),
    };
    // SAFETY: the program's attributes are as long as its API version says.
    unsafe {
        let attr = prefix(attr.as_ptr(), len);
        register(domain, &attr, flags, New(result, convert(attr.context)?))
    }
}

/// # Safety
/// `attr` is as fi_mr(3) has it with these flags, and the memory is valid wherever a peer may reach it.
unsafe fn register(
    domain: &Object<Domain>,
    attr: &fi_mr_attr,
    flags: u64,
    result: New<fid_mr>,
) -> Result {
    let dma_buf = if domain.gpu.is_some() { FI_MR_DMABUF } else { 0 };
    only(flags, FI_RMA_EVENT | FI_HMEM_HOST_ALLOC | FI_HMEM_DEVICE_ONLY | dma_buf)?;
    require(attr.access & !(ACCESS | HARMLESS) == 0 && attr.iov_count <= IOV_LIMIT, FI_EINVAL)?;
    let is_served =
        attr.iface == FI_HMEM_SYSTEM || attr.iface == FI_HMEM_CUDA && domain.gpu.is_some();
    require(is_served, FI_ENOSYS)?;
    // SAFETY: the caller's promise. The program keeps a file open during the call.
    let (key, mut pieces, file) = unsafe {
        let key = array(attr.auth_key, attr.auth_key_size)?;
        if flags & dma_buf == 0 {
            (key, array(attr.mr_iov.cast::<Segment>(), attr.iov_count)?.to_vec(), None)
        } else {
            let file = attr.mr_iov.cast::<fi_mr_dmabuf>().as_ref().ok_or(INVALID)?;
            let base = file.base_addr.expose_provenance();
            // Short transfers are copied, so the memory must have an address.
            require(base != 0 && attr.iov_count == 1 && file.fd >= 0, FI_EINVAL)?;
            let address = base.checked_add(file.offset as usize).ok_or(INVALID)?;
            let pieces = vec![Segment { address, len: file.len }];
            (key, pieces, Some((BorrowedFd::borrow_raw(file.fd), base)))
        }
    };
    // Peers prove a key when they connect, so a region cannot demand another.
    require(key.is_empty() || key == domain.info.domain_key, FI_ENOSYS)?;
    require(pieces.iter().all(|piece| piece.address.checked_add(piece.len).is_some()), FI_EINVAL)?;
    let mode = domain.info.domain.mr_mode;
    let has = |bit| mode == FI_MR_BASIC || mode & bit != 0;
    let base =
        pieces.first().filter(|_| has(FI_MR_VIRT_ADDR)).map_or(0, |piece| piece.address as u64);
    let has_adapter = || {
        selection(domain.fabric.provider.path, &domain.info).is_some_and(|it| it.may_use_verbs())
    };
    let claims = domain
        .gpu
        .as_ref()
        .map_or(Ok(Vec::new()), |gpu| gpu.claim((&mut pieces, attr.iface), file, has_adapter))?;
    if attr.access & (FI_REMOTE_READ | FI_REMOTE_WRITE) != 0
        && !claims.iter().all(Claim::is_ordered)
    {
        log::warn!(
            "peers cannot be given GPU memory on which SYNC_MEMOPS cannot be set, such as virtual or pooled \
             memory before CUDA 12.1: they could overtake cudaMemcpy"
        );
        return Err(Code(FI_EOPNOTSUPP));
    }
    let host =
        pieces.first().filter(|it| !it.is_device() && it.address != 0).copied().unwrap_or_default();
    // SAFETY: the caller's promise.
    let buffers =
        unsafe { Buffer::from_segments(pieces).map(|buffer| (buffer.duplicate(), buffer)) };
    let (exposed, buffer) = buffers.ok_or(INVALID)?;
    let register = |regions: &Arc<Regions>| {
        // A region that is to be counted gets only a key.
        let served = if flags & FI_RMA_EVENT == 0 { &buffer } else { &Buffer::default() };
        regions.register(served, rights(attr.access), attr.access & (FI_READ | FI_RECV) != 0)
    };
    let adapter = domain.regions.as_ref().map(register).transpose();
    let adapter = adapter.map_err(selvedge_engine::Error::from)?;
    let requested = (!has(FI_MR_PROV_KEY)).then_some(attr.requested_key);
    let requested = adapter.as_ref().map(Registration::key).or(requested);
    let engine = domain.engine.register(exposed, base, attr.access, requested)?;
    adapter.as_ref().and_then(Registration::words).map(|it| engine.bind_words(it)).transpose()?;
    let key = engine.key();
    let region = Region {
        engine,
        adapter,
        base,
        buffer,
        claims,
        host,
        counter: Lock::new(None),
        domain: domain.hold(),
    };
    let head = |fid, mem_desc| fid_mr { fid, key, mem_desc };
    let region = result.publish_at(region, FI_CLASS_MR, head)?;
    region.adapter.as_ref().inspect(|adapter| adapter.describe(region.address()));
    if let Some((queue, true)) = &*domain.events.lock()? {
        queue.events.completed(FI_MR_COMPLETE, Subject::of(region), 0);
    }
    Ok(())
}
