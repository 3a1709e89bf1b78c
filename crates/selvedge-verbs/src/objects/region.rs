//! Protection domains and memory registration.

use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;

use selvedge_memory::{Access, Registrar};
use selvedge_process::settings;

use super::protection::{self, ForkSafety};
use super::{Context, Owned};
use crate::failure::while_pinning;
use crate::ffi::{self, Verbs};

/// What its releases have reported.
const SOFT_ROCE_VENDORS: [u32; 2] = [0, 0xff_ffff];

struct Inner {
    raw: Owned<ffi::Domain>,
    context: Arc<Context>,
    fork_safety: ForkSafety,
    has_windows: bool,
}

/// A shared handle to a protection domain.
#[derive(Clone)]
pub struct ProtectionDomain(Arc<Inner>);

impl ProtectionDomain {
    pub fn new(context: Arc<Context>) -> io::Result<Self> {
        let verbs = context.verbs;
        // SAFETY: the context is open.
        let allocate = || unsafe { (verbs.ibv_alloc_pd)(context.raw.pointer) };
        let raw = Owned::new("ibv_alloc_pd", verbs.ibv_dealloc_pd, allocate)?;
        // When Soft-RoCE sends again it also binds again, fails at that, and breaks the connection.
        let is_software = SOFT_ROCE_VENDORS.contains(&context.limits.vendor_id);
        let has_windows = context.limits.device_cap_flags & ffi::DEVICE_MEM_WINDOW_TYPE_2B != 0
            && settings::switch("SELVEDGE_VERBS_WINDOWS").unwrap_or(!is_software);
        let fork_safety = ForkSafety::of_process(verbs);
        Ok(Self(Arc::new(Inner { raw, context, fork_safety, has_windows })))
    }

    /// Settles how this process deals with `fork`. Call it before opening a device.
    pub fn prepare() -> io::Result<()> {
        Verbs::get().map(ForkSafety::of_process).map(drop)
    }

    pub fn context(&self) -> &Arc<Context> {
        &self.0.context
    }

    pub(super) fn pointer(&self) -> *mut ffi::Domain {
        self.0.raw.pointer
    }

    /// Whether peers reach registered host memory only through a [`super::Window`].
    pub fn has_windows(&self) -> bool {
        self.0.has_windows
    }

    /// Whether the program's own host memory may be registered.
    pub fn takes_program_memory(&self) -> bool {
        self.0.fork_safety != ForkSafety::OursOnly
    }

    /// With an `origin`, that is what the adapter calls the first byte, and it reaches no other bytes.
    fn pin(
        &self,
        (wanted, origin): (&Range<usize>, Option<u64>),
        rights: u32,
        inherited: bool,
    ) -> io::Result<Region> {
        let (verbs, mut is_exact) = (self.context().verbs, true);
        // SAFETY: the domain is alive, and the kernel checks the range.
        let register = || unsafe {
            let Some(range) = protection::acceptable(verbs, wanted) else {
                *libc::__errno_location() = libc::EFAULT;
                return std::ptr::null_mut();
            };
            is_exact = range == *wanted;
            let (domain, start, len) = (self.pointer(), range.start, range.len());
            let region = match origin.filter(|_| is_exact) {
                Some(origin) => (verbs.ibv_reg_mr_iova2)(domain, start, len, origin, rights),
                None => (verbs.ibv_reg_mr)(domain, start, len, rights),
            };
            if !region.is_null() && inherited {
                // Verbs marks what it registers `MADV_DONTFORK` if anyone has turned that on, even
                // where it is needless. This takes our share of the mark off before any thread can
                // fork, and the zero length stops `ibv_dereg_mr` from taking it off again, by when
                // the addresses may be someone else's.
                (verbs.ibv_dofork_range)(range.start, range.len());
                (*region).length = 0;
            }
            region
        };
        let raw = Owned::new("ibv_reg_mr", verbs.ibv_dereg_mr, register)?;
        if origin.is_some() && !is_exact {
            return Err(io::Error::other("fork protection takes only whole huge pages"));
        }
        Ok(Region { raw, _domain: self.clone() })
    }

    /// Registers exactly `range` of the program's memory, with verbs' `rights`. The adapter calls its first
    /// byte `origin`, which must lie as far into a page.
    pub fn register_at(&self, range: Range<usize>, origin: u64, rights: u32) -> io::Result<Region> {
        let inherited = self.0.fork_safety == ForkSafety::Kernel;
        let pinned = self.pin((&range, Some(origin)), rights, inherited);
        pinned.map_err(|error| while_pinning(range.len(), error))
    }

    /// Registers a GPU's memory through a kernel module such as nvidia-peermem.
    pub fn register_peer_memory(&self, range: Range<usize>, access: Access) -> io::Result<Region> {
        self.pin((&range, None), flags(access), true)
    }

    /// Registers a dma-buf from `offset` on, which is then reached at the addresses in `range`.
    pub fn register_dma_buf(
        &self,
        file: BorrowedFd<'_>,
        offset: u64,
        range: Range<usize>,
        access: Access,
    ) -> io::Result<Region> {
        let (verbs, fd) = (self.context().verbs, file.as_raw_fd());
        let call = verbs.ibv_reg_dmabuf_mr.ok_or(io::ErrorKind::Unsupported)?;
        let address = range.start as u64;
        // SAFETY: the domain is alive, and the kernel checks the rest.
        let register =
            || unsafe { call(self.pointer(), offset, range.len(), address, fd, flags(access)) };
        let raw = Owned::new("ibv_reg_dmabuf_mr", verbs.ibv_dereg_mr, register)?;
        Ok(Region { raw, _domain: self.clone() })
    }
}

fn flags(access: Access) -> u32 {
    match access {
        Access::Read => ffi::ACCESS_REMOTE_READ,
        Access::Write => ffi::ACCESS_LOCAL_WRITE | ffi::ACCESS_REMOTE_WRITE,
        Access::Local => ffi::ACCESS_LOCAL_WRITE,
    }
}

impl Registrar for ProtectionDomain {
    type Registration = Region;

    fn register(&self, range: Range<usize>, access: Access) -> io::Result<Region> {
        let inherited = self.0.fork_safety == ForkSafety::Kernel && access != Access::Local;
        let rights = match self.0.has_windows && access != Access::Local {
            true => flags(access) & ffi::ACCESS_LOCAL_WRITE | ffi::ACCESS_MW_BIND,
            false => flags(access),
        };
        let pinned = self.pin((&range, None), rights, inherited);
        pinned.map_err(|error| while_pinning(range.len(), error))
    }
}

/// Registered memory.
pub struct Region {
    raw: Owned<ffi::Region>,
    _domain: ProtectionDomain,
}

impl Region {
    pub(super) fn pointer(&self) -> *mut ffi::Region {
        self.raw.pointer
    }

    #[inline]
    pub fn local_key(&self) -> u32 {
        self.raw.get().lkey
    }

    pub fn remote_key(&self) -> u32 {
        self.raw.get().rkey
    }
}
