//! The driver and the caches, which last while any domain or region uses GPU memory.

use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};

use selvedge_process::{PerProcess, locked, settings, stdio};

use crate::address::Marked;
use crate::cache::Cache;
use crate::device::{Allocation, Device};
use crate::registration::Registration;
use crate::share::Imported;
use crate::{Copier, cuda};

/// Registrations reach to multiples of this, so that neighbouring buffers share one.
pub const GRAIN: usize = 2 << 20;
/// Mappings use up the GPU's window on the bus, which may be as small as 256 MiB.
const MOST_MAPPED: usize = 64 << 20;
const MOST_REGISTERED: usize = 16 << 30;
const MOST_ENTRIES: usize = 128;

/// What a registration is for. Each use has its own cache, so that a mapping is always short.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Use {
    Copy,
    Direct,
}

type Shared = Arc<Registration>;

pub struct Runtime {
    caches: [Cache<Registration>; 2],
    /// The registrations of open regions, oldest first.
    pub claims: Mutex<Vec<Shared>>,
    pub imports: Cache<Imported>,
    pub copiers: Mutex<Vec<Option<Arc<Copier>>>>,
    /// Held while an atomic operation reads, changes and writes back.
    pub updating: Mutex<()>,
    /// Tells this process's offers from those of others.
    pub identity: u64,
    pub device: Arc<dyn Device>,
}

static CURRENT: PerProcess<Mutex<Weak<Runtime>>> = PerProcess::new();

impl Runtime {
    pub fn get_or_start() -> io::Result<Arc<Self>> {
        let mut current = locked(CURRENT.get_or_init(Mutex::default));
        if let Some(runtime) = current.upgrade() {
            return Ok(runtime);
        }
        let entries = settings::number("FI_MR_CACHE_MAX_COUNT").unwrap_or(MOST_ENTRIES);
        let entries = entries.min(8 * MOST_ENTRIES);
        let bytes = settings::number("FI_MR_CACHE_MAX_SIZE").unwrap_or(MOST_REGISTERED);
        let runtime = Arc::new(Self {
            caches: [bytes.min(MOST_MAPPED), bytes].map(|bytes| Cache::new(entries, bytes)),
            claims: Mutex::default(),
            imports: Cache::new(entries, bytes),
            copiers: Mutex::default(),
            updating: Mutex::default(),
            identity: u64::from_ne_bytes(selvedge_process::random()?),
            device: Arc::new(cuda::Cuda::new()?),
        });
        *current = Arc::downgrade(&runtime);
        Ok(runtime)
    }

    /// The runtime, if this process has one.
    pub fn current() -> io::Result<Arc<Self>> {
        let runtime = CURRENT.get().and_then(|current| locked(current).upgrade());
        runtime.ok_or_else(|| io::Error::other("no domain of this process uses GPU memory"))
    }

    /// The newest open region that holds `range`.
    pub fn claim_on(&self, range: &Range<usize>) -> Option<Shared> {
        locked(&self.claims).iter().rfind(|claim| claim.holds(range)).cloned()
    }

    /// The allocation that holds all of `range`, and whether one id stands for all of it. Memory from
    /// the virtual-memory API can be several mappings, each of which may be replaced alone.
    pub fn locate(&self, range: &Range<usize>) -> io::Result<(Allocation, bool)> {
        let outside =
            || io::Error::new(io::ErrorKind::InvalidInput, "not inside one GPU allocation");
        let mut first = self.device.locate(range.start)?.ok_or_else(outside)?;
        if first.shareable {
            return if range.end <= first.range.end { Ok((first, true)) } else { Err(outside()) };
        }
        let last = self.device.locate(range.end.max(range.start + 1) - 1)?.ok_or_else(outside)?;
        first.range.end = last.range.end;
        first.resident &= last.resident;
        let uniform = first.id == last.id;
        Ok((first, uniform))
    }

    /// [`Runtime::find_or_make`], for a transfer that is about to start.
    pub fn register(&self, place: Marked, len: usize, purpose: Use) -> io::Result<Shared> {
        let registration = self.find_or_make(place, len, purpose)?;
        if !registration.is_ordered && !place.policy.no_api {
            self.device.await_copies(&registration.allocation);
        }
        Ok(registration)
    }

    /// A registration of the memory that is at `place` now.
    pub fn find_or_make(&self, place: Marked, len: usize, purpose: Use) -> io::Result<Shared> {
        let range = place.address..place.address + len;
        let (allocation, uniform) = match place.claimed.then(|| self.claim_on(&range)).flatten() {
            Some(claim) if purpose == Use::Direct => return Ok(claim),
            // An open region's memory cannot have been freed. But if it is several mappings, its id
            // is only the first one's, and the rest must be checked unless that is forbidden.
            Some(claim) if claim.allocation.shareable || place.policy.no_api => {
                (claim.allocation.clone(), true)
            }
            None if place.policy.no_api => {
                return Err(io::Error::other("its region has been closed"));
            }
            _ => self.locate(&range)?,
        };
        let cache = &self.caches[purpose as usize];
        let wanted =
            |known: &Registration| known.allocation.id == allocation.id && known.holds(&range);
        if uniform && let Some(known) = cache.find(wanted) {
            return Ok(known);
        }
        if !place.policy.no_api {
            self.sweep();
        }
        let is_ordered = !place.policy.no_api && self.device.adopt(&allocation);
        let start = (range.start - range.start % GRAIN).max(allocation.range.start);
        let wide = start..range.end.next_multiple_of(GRAIN).min(allocation.range.end);
        let (device, len) = (self.device.clone(), wide.len());
        let new = Registration::new(device, allocation.clone(), is_ordered, wide, None);
        Ok(if uniform { cache.insert(new, len, wanted) } else { Arc::new(new) })
    }

    /// Lets go of what has been freed, since a pin can keep its memory from being used again.
    pub fn sweep(&self) {
        let freed = |known: &Registration| {
            let now = self.device.locate(known.range.start).ok().flatten();
            now.is_none_or(|now| now.id != known.allocation.id)
        };
        self.caches.iter().for_each(|cache| cache.remove(freed));
    }

    /// Lets go of everything that is cached for `range`.
    pub fn forget(&self, range: &Range<usize>) {
        let overlaps =
            |known: &Registration| known.range.start < range.end && range.start < known.range.end;
        self.caches.iter().for_each(|cache| cache.remove(overlaps));
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        if settings::switch("SELVEDGE_STATS") == Some(true) {
            stdio::print_error(&format!("selvedge: gpu bytes:{}\n", crate::statistics::summary()));
        }
    }
}
