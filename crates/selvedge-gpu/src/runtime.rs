//! The driver and the caches, which last while any domain or region uses GPU memory.

use std::collections::VecDeque;
use std::io;
use std::ops::{Deref, Range};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use selvedge_process::{PerProcess, locked, settings, stdio};

use crate::address::Marked;
use crate::cache::Cache;
use crate::claims::Claims;
use crate::device::{Allocation, Device, Site, Way};
use crate::keeper::Keeper;
use crate::queue::{Queue, Queues};
use crate::registration::Registration;
use crate::{Copier, cuda, pinned, release, share, update};

/// Registrations reach to multiples of this, so that neighbouring buffers share one.
pub const GRAIN: usize = 2 << 20;
/// Mappings use up the GPU's window on the bus, which may be as small as 256 MiB.
const MOST_MAPPED: usize = 64 << 20;
const MOST_REGISTERED: usize = 16 << 30;
const MOST_ENTRIES: usize = 128;
/// What the driver has refused is not asked for again within this time.
pub const REFUSAL_LASTS: Duration = Duration::from_secs(1);

/// What a registration is for. Each use has its own cache, so that a mapping is always short.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Use {
    Copy,
    Direct,
}

type Shared = Arc<Registration>;

pub struct Runtime {
    caches: [Cache<Registration>; 2],
    pub claims: Claims,
    /// How many entries each cache may have.
    pub most_entries: usize,
    queues: Queues,
    pub pinned: pinned::Pool,
    pub keeper: Keeper,
    pub copiers: Mutex<Vec<Option<Arc<Copier>>>>,
    /// Atomic operations, of which only the first is under way.
    pub updates: Mutex<VecDeque<update::Job>>,
    pub device: Arc<dyn Device>,
}

/// The runtime, for all but its own thread, which ends with this.
pub struct Session(Option<Arc<Runtime>>);

impl Deref for Session {
    type Target = Runtime;

    #[inline]
    fn deref(&self) -> &Runtime {
        self.0.as_ref().expect("it is taken only on drop")
    }
}

static CURRENT: PerProcess<Mutex<Weak<Session>>> = PerProcess::new();

pub fn overlap(one: &Range<usize>, other: &Range<usize>) -> bool {
    one.start < other.end && other.start < one.end
}

pub fn covers(outer: &Range<usize>, inner: &Range<usize>) -> bool {
    outer.start <= inner.start && inner.end <= outer.end
}

pub fn outside() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, "not inside one GPU allocation")
}

impl Runtime {
    pub fn get_or_start() -> io::Result<Arc<Session>> {
        let mut current = locked(CURRENT.get_or_init(Mutex::default));
        if let Some(runtime) = current.upgrade() {
            return Ok(runtime);
        }
        let entries = settings::number("FI_MR_CACHE_MAX_COUNT").unwrap_or(MOST_ENTRIES);
        let entries = entries.min(8 * MOST_ENTRIES);
        let bytes = settings::number("FI_MR_CACHE_MAX_SIZE").unwrap_or(MOST_REGISTERED);
        let device = Arc::new(cuda::Cuda::new()?);
        let runtime = Arc::new_cyclic(|this| Self {
            caches: [bytes.min(MOST_MAPPED), bytes].map(|bytes| Cache::new(entries, bytes)),
            claims: Claims::default(),
            most_entries: entries,
            queues: Queues::default(),
            pinned: pinned::Pool::default(),
            keeper: Keeper::new(this.clone()),
            copiers: Mutex::default(),
            updates: Mutex::default(),
            device,
        });
        let runtime = Arc::new(Session(Some(runtime)));
        *current = Arc::downgrade(&runtime);
        Ok(runtime)
    }

    /// The runtime, if this process has one.
    pub fn current() -> io::Result<Arc<Session>> {
        let runtime = CURRENT.get().and_then(|current| locked(current).upgrade());
        runtime.ok_or_else(|| io::Error::other("no domain of this process uses GPU memory"))
    }

    pub fn queue(&self, site: Site, way: Way) -> io::Result<Arc<Queue>> {
        self.queues.get(&*self.device, site, way)
    }

    /// Whether the allocation with this `id` is still at `address`.
    pub fn is_allocated(&self, id: u64, address: usize) -> bool {
        self.device.locate(address).ok().flatten().is_some_and(|now| now.id == id)
    }

    /// The allocation that holds all of `range`, and whether one id stands for all of it. Memory from
    /// the virtual-memory API can be several mappings, each of which may be replaced alone.
    pub fn locate(&self, range: &Range<usize>) -> io::Result<(Allocation, bool)> {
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
        if !place.claimed {
            self.keeper.expect_frees();
        }
        Ok(registration)
    }

    /// A registration of the memory that is at `place` now.
    pub fn find_or_make(&self, place: Marked, len: usize, purpose: Use) -> io::Result<Shared> {
        let range = place.address..place.address + len;
        let (allocation, uniform) = match place.claimed.then(|| self.claims.find(&range)).flatten()
        {
            Some(claim) if purpose == Use::Direct => return Ok(claim),
            // Older regions may have outlived their memory, but not the newest. If it is several mappings, its id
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
        let start = (range.start - range.start % GRAIN).max(allocation.range.start);
        let wide = start..range.end.next_multiple_of(GRAIN).min(allocation.range.end);
        let (device, len) = (self.device.clone(), wide.len());
        let new = Registration::new(device, allocation.clone(), wide, None);
        Ok(if uniform { cache.insert(new, len, wanted) } else { Arc::new(new) })
    }

    /// Lets go of what has been freed, since a pin can keep its memory from being used again. It says
    /// whether anything is left that no region vouches for.
    pub fn sweep(&self) -> bool {
        let is_any_left = std::cell::Cell::new(false);
        self.evict(|known| {
            let vouches = |it: &Registration| {
                it.allocation.id == known.allocation.id && overlap(&it.range, &known.range)
            };
            if self.claims.any(vouches) {
                return false;
            }
            let is_left = self.is_allocated(known.allocation.id, known.range.start);
            is_any_left.set(is_any_left.get() | is_left);
            !is_left
        });
        is_any_left.get()
    }

    /// Lets go of everything that is cached for `range`.
    pub fn forget(&self, range: &Range<usize>) {
        self.evict(|known| overlap(&known.range, range));
    }

    pub fn evict(&self, unwanted: impl Fn(&Registration) -> bool) {
        self.caches.iter().for_each(|cache| cache.remove(&unwanted));
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        share::recall(self, |_| true);
        self.keeper.stop();
        self.0 = None;
        release::backlog().finish();
        if settings::switch("SELVEDGE_STATS") == Some(true) {
            stdio::print_error(&format!("selvedge: gpu bytes:{}\n", crate::statistics::summary()));
        }
    }
}
