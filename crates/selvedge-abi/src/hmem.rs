//! `FI_HMEM`: telling GPU buffers from the host's, and the options that say how they may be reached.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU16};

use selvedge_ffi::*;
use selvedge_gpu::{Claim, Gpu, Host, Override, Policy};
use selvedge_memory::Segment;
use selvedge_process::{Lock, settings};

use crate::boundary::*;

fn refusal(error: io::Error) -> Code {
    log::warn!("cannot use a GPU buffer: {error}");
    Code(if error.kind() == io::ErrorKind::InvalidInput { FI_EINVAL } else { FI_EIO })
}

/// The options of an endpoint. A domain has them too, for its regions.
#[derive(Default)]
struct Choices {
    no_api: AtomicBool,
    /// One of `FI_HMEM_P2P_*`. Zero is `ENABLED`.
    peer_to_peer: AtomicI32,
}

/// A domain's use of GPU memory.
pub struct DomainMemory {
    /// Whatever any endpoint has forbidden, since each of them serves every region.
    strictest: Choices,
    disabled_peer_to_peer: bool,
    copier: AtomicU16,
    /// Operations in flight may still use one that has been replaced.
    overrides: Lock<Vec<Override>>,
    gpu: Gpu,
}

impl DomainMemory {
    /// `None` unless the capabilities have `FI_HMEM`.
    pub fn open(caps: u64) -> Result<Option<Arc<Self>>> {
        if caps & FI_HMEM == 0 {
            return Ok(None);
        }
        let disabled_peer_to_peer = settings::switch("FI_HMEM_DISABLE_P2P") == Some(true);
        let (gpu, (strictest, copier, overrides)) =
            (Gpu::open().map_err(refusal)?, Default::default());
        Ok(Some(Arc::new(Self { strictest, disabled_peer_to_peer, copier, overrides, gpu })))
    }

    fn policy(&self, choices: &Choices) -> Policy {
        let disabled = choices.peer_to_peer.load(Relaxed) == FI_HMEM_P2P_DISABLED;
        Policy {
            no_api: choices.no_api.load(Relaxed),
            no_peer_to_peer: disabled || self.disabled_peer_to_peer,
            copier: self.copier.load(Relaxed),
        }
    }

    /// Marks those of a region's pieces that are in GPU memory, and returns the claims on them. The
    /// driver is asked whatever `iface` says, because NVSHMEM's API version has no such field.
    pub fn claim(
        &self,
        (pieces, iface): (&mut [Segment], u32),
        file: Option<(BorrowedFd<'_>, usize)>,
        has_adapter: impl FnOnce() -> bool,
    ) -> Result<Vec<Claim>> {
        let (mut claims, policy) = (Vec::new(), self.policy(&self.strictest));
        // Making a dma-buf takes a call that will be forbidden once data moves.
        let needs_dma_buf = policy.no_api && !policy.no_peer_to_peer && has_adapter();
        for piece in pieces {
            for part in self.gpu.survey(piece, policy, iface == FI_HMEM_CUDA).map_err(refusal)? {
                claims.push(self.gpu.claim(part, file, needs_dma_buf).map_err(refusal)?);
            }
        }
        Ok(claims)
    }

    /// Takes the program's copy functions, which outlive the domain.
    pub fn set_override(&self, operations: Raw) -> Result {
        let start = operations.as_ptr().cast::<OverrideOperations>();
        // SAFETY: the program passes null or its table, and the size comes first in every version.
        let operations = unsafe { prefix(start, prefix(start, size_of::<usize>()).size) };
        let functions = operations.load.zip(operations.store).ok_or(INVALID)?;
        let copier = move |ordinal, address, host: Host| copy(functions, ordinal, address, host);
        let added = self.gpu.add_override(Arc::new(copier)).map_err(refusal)?;
        self.copier.store(added.number(), Relaxed);
        self.overrides.lock()?.push(added);
        Ok(())
    }
}

/// The use that an endpoint, with its contexts and aliases, makes of GPU memory.
pub struct EndpointMemory {
    choices: Choices,
    domain: Arc<DomainMemory>,
}

impl EndpointMemory {
    pub fn new(domain: &Arc<DomainMemory>) -> Arc<Self> {
        Arc::new(Self { choices: Choices::default(), domain: domain.clone() })
    }

    pub fn policy(&self) -> Policy {
        self.domain.policy(&self.choices)
    }

    /// Asks the driver, and marks `piece` if it is in GPU memory.
    pub fn classify(&self, piece: Segment) -> Result<Segment> {
        self.domain.gpu.classify(piece, self.policy()).map_err(refusal)
    }

    /// Whether `piece` is surely the host's. It is quicker than [`EndpointMemory::classify`].
    pub fn is_host(&self, piece: Segment) -> bool {
        match self.choices.no_api.load(Relaxed) {
            false => self.domain.gpu.is_host(piece.address),
            true => self.classify(piece) == Ok(piece),
        }
    }

    pub fn peer_to_peer(&self) -> i32 {
        match self.domain.disabled_peer_to_peer {
            true => FI_HMEM_P2P_DISABLED,
            false => self.choices.peer_to_peer.load(Relaxed),
        }
    }

    pub fn set_peer_to_peer(&self, mode: i32) -> Result {
        match mode {
            // Short transfers always pass through host memory.
            FI_HMEM_P2P_REQUIRED => return Err(Code(FI_EOPNOTSUPP)),
            FI_HMEM_P2P_DISABLED => self.domain.strictest.peer_to_peer.store(mode, Relaxed),
            FI_HMEM_P2P_ENABLED | FI_HMEM_P2P_PREFERRED => {}
            _ => return Err(INVALID),
        }
        self.choices.peer_to_peer.store(mode, Relaxed);
        Ok(())
    }

    pub fn permit_api(&self, is_permitted: bool) -> Result {
        require(is_permitted || self.domain.gpu.works_without_api(), FI_EOPNOTSUPP)?;
        self.choices.no_api.store(!is_permitted, Relaxed);
        self.domain.strictest.no_api.fetch_or(!is_permitted, Relaxed);
        Ok(())
    }
}

type Load = unsafe extern "C" fn(*mut u8, usize, u32, u64, *const Segment, usize, u64) -> isize;
type Store = unsafe extern "C" fn(u32, u64, *const Segment, usize, u64, *const u8, usize) -> isize;

/// `struct fi_hmem_override_ops`.
#[derive(Clone, Copy)]
#[repr(C)]
struct OverrideOperations {
    size: usize,
    load: Option<Load>,
    store: Option<Store>,
}

// SAFETY: its fields are an integer and optional functions.
unsafe impl Zeroed for OverrideOperations {}

fn copy((load, store): (Load, Store), ordinal: i32, address: usize, host: Host) -> io::Result<()> {
    let (device, len) = (ordinal as u64, host.size());
    let piece = Segment { address, len };
    // SAFETY: the contract of fi_domain(3).
    let result = unsafe {
        match host {
            Host::Into(to) => load(to.as_ptr(), len, FI_HMEM_CUDA, device, &piece, 1, 0),
            Host::From(from) => store(FI_HMEM_CUDA, device, &piece, 1, 0, from.as_ptr(), len),
        }
    };
    let short = || io::Error::other(format!("the program's copy function returned {result}"));
    (result == len as isize).then_some(()).ok_or_else(short)
}
