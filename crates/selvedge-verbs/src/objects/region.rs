//! Memory registration, made safe for `fork` and for huge pages whatever the program has told verbs.

use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;

use selvedge_memory::{Access, Registrar};

use super::{Context, Owned};
use crate::failure::while_pinning;
use crate::ffi::{self, Verbs};

/// What keeps a `fork` from taking pinned pages away from the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum ForkSafety {
    /// The kernel gives a child copies of them (Linux 5.12 and later).
    Kernel,
    /// The program has asked verbs to leave them out of a child.
    Program,
    /// We have, for our own pools and queues. The program's memory is then never registered,
    /// because a child would crash on the parts of its heap that were left out.
    OursOnly,
}

impl ForkSafety {
    /// Must come before the first object that pins memory.
    fn establish(verbs: &Verbs) -> Self {
        // Once we have turned protection on, verbs can no longer tell us who asked for it.
        static OURS: std::sync::atomic::AtomicBool = std::sync::atomic::AtomicBool::new(false);
        let order = std::sync::atomic::Ordering::SeqCst;
        let asked = ["IBV_FORK_SAFE", "RDMAV_FORK_SAFE"].map(std::env::var_os) != [None, None];
        // SAFETY: the call takes no argument.
        match verbs.ibv_is_fork_initialized.map_or(ffi::FORK_DISABLED, |call| unsafe { call() }) {
            ffi::FORK_UNNEEDED => Self::Kernel,
            _ if asked => Self::Program,
            ffi::FORK_ENABLED if !OURS.load(order) => Self::Program,
            _ => {
                if !OURS.swap(true, order) {
                    // SAFETY: the call takes no argument.
                    let late = unsafe { (verbs.ibv_fork_init)() } != 0;
                    log::warn!(
                        "this kernel does not copy pinned pages at fork, so long messages are \
                         copied: set IBV_FORK_SAFE=1 for zero-copy RDMA{}",
                        if late { ", and before this program forks" } else { "" }
                    );
                }
                Self::OursOnly
            }
        }
    }
}

struct Inner {
    raw: Owned<ffi::Domain>,
    context: Arc<Context>,
    fork_safety: ForkSafety,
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
        Ok(Self(Arc::new(Inner { raw, context, fork_safety: ForkSafety::of_process(verbs) })))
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

    /// Whether the program's own host memory may be registered.
    pub fn takes_program_memory(&self) -> bool {
        self.0.fork_safety != ForkSafety::OursOnly
    }

    fn pin(&self, range: &Range<usize>, access: Access, inherited: bool) -> io::Result<Region> {
        let verbs = self.context().verbs;
        // SAFETY: the domain is alive, and the kernel checks the range.
        let register = || unsafe {
            let region =
                (verbs.ibv_reg_mr)(self.pointer(), range.start, range.len(), flags(access));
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
        Ok(Region { raw, _domain: self.clone() })
    }

    /// Registers a GPU's memory through a kernel module such as nvidia-peermem.
    pub fn register_peer_memory(&self, range: Range<usize>, access: Access) -> io::Result<Region> {
        self.pin(&range, access, true)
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

impl ForkSafety {
    fn of_process(verbs: &Verbs) -> Self {
        static CHOICE: selvedge_process::PerProcess<ForkSafety> =
            selvedge_process::PerProcess::new();
        *CHOICE.get_or_init(|| Self::establish(verbs))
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
        let mut result = self.pin(&range, access, inherited);
        // With fork protection on, verbs calls `madvise`, which refuses a part of a huge page.
        if result.as_ref().is_err_and(|error| error.kind() != io::ErrorKind::OutOfMemory)
            && let Some(whole) = whole_huge_pages(&range)
        {
            result = self.pin(&whole, access, inherited);
        }
        result.map_err(|error| while_pinning(range.len(), error))
    }
}

/// `range` widened to the pages of the mapping that it starts in, if that makes a difference.
fn whole_huge_pages(range: &Range<usize>) -> Option<Range<usize>> {
    let details = std::fs::read_to_string("/proc/self/smaps").ok()?;
    let holds_start = |line: &&str| {
        let mut bounds = line.split(['-', ' ']).map(|bound| usize::from_str_radix(bound, 16));
        matches!((bounds.next(), bounds.next()), (Some(Ok(a)), Some(Ok(b))) if (a..b).contains(&range.start))
    };
    let mut lines = details.lines().skip_while(|line| !holds_start(line));
    let size = lines.find_map(|line| line.strip_prefix("KernelPageSize:"))?;
    let page = size.split_whitespace().next()?.parse::<usize>().ok()? * 1024;
    let end = range.end.checked_next_multiple_of(page)?;
    Some(range.start - range.start % page..end).filter(|whole| whole != range)
}

/// Registered memory.
pub struct Region {
    raw: Owned<ffi::Region>,
    _domain: ProtectionDomain,
}

impl Region {
    #[inline]
    pub fn local_key(&self) -> u32 {
        self.raw.get().lkey
    }

    pub fn remote_key(&self) -> u32 {
        self.raw.get().rkey
    }
}
