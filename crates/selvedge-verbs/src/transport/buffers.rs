//! An endpoint's registered buffers and the queues that they are posted to. All lanes draw on them,
//! so an idle lane holds none, provided that the device has shared receive queues.

use std::io;
use std::ptr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use selvedge_memory::pool::{Pool, SLAB};
use selvedge_memory::{Run, Source, Target};

use super::window::WINDOW;
use crate::device::Device;
use crate::ffi::Piece;
use crate::objects::{QueuePair, Queues, Region, Window};

/// The most bytes in one send. Both ends must agree on it.
pub const SLOT: usize = 8 << 10;
/// Three quarters of the first slab wait for input, and the rest is for sending.
const FIRST_RECEIVES: u32 = (SLAB / SLOT * 3 / 4) as u32;
const MOST_RECEIVES: u32 = 2048;
/// Where a device has no shared receive queue, as irdma has not, each lane holds this many slots.
const OWN_RECEIVES: u32 = 8;
const MOST_OWN_RECEIVES: u32 = 4096 * OWN_RECEIVES;
const MOST_SENDS: u32 = 6143;
/// Receives are posted this many at a time.
const BATCH: usize = 32;
const GROWTH_PAUSE: Duration = Duration::from_millis(100);

/// Marks the end of a chain of slots.
pub const NO_SLOT: u32 = u32::MAX;

/// A filled receive slot's place in its lane's input.
#[derive(Clone, Copy, Default)]
pub struct Chunk {
    pub len: u32,
    pub next: u32,
}

/// Fields are dropped in order: the receive queue must go before the memory that is posted to it.
pub struct Buffers {
    pub queues: Arc<Queues>,
    pool: Pool<Region>,
    /// By slot.
    pub chunks: Vec<Chunk>,
    wholes: Vec<Piece>,
    /// Slots that have been read, and are to be posted again.
    spent: Vec<u32>,
    /// How many of those are worth posting to the shared queue. It is 0 if there is none.
    batch: usize,
    /// Slots set aside for receiving, and the most that the queue takes.
    receives: u32,
    most_receives: u32,
    /// Requests on send queues, and the most there may be. After an error every one of them
    /// completes, signalled or not, and the completion queue must have room.
    pub sends: u32,
    pub most_sends: u32,
    last_failure: Option<Instant>,
    pub spare_windows: Vec<Window>,
    pub device: Arc<Device>,
}

impl Buffers {
    pub fn new(device: Arc<Device>) -> io::Result<Self> {
        let limits = &device.domain().context().limits;
        let is_shared = limits.max_srq > 0;
        let wanted = if is_shared {
            (limits.max_srq_wr.max(0) as u32).min(MOST_RECEIVES)
        } else {
            MOST_OWN_RECEIVES
        };
        let completions = (limits.max_cqe.max(0) as u32).min(wanted + MOST_SENDS);
        // Some drivers keep one entry of a receive queue for themselves.
        let most_receives = wanted.min(completions / 4 * 3).saturating_sub(1);
        let shared = is_shared.then_some(most_receives);
        let mut buffers = Self {
            queues: Arc::new(Queues::new(device.domain().clone(), shared, completions)?),
            pool: Pool::new(SLOT),
            chunks: Vec::new(),
            wholes: Vec::new(),
            spent: Vec::new(),
            batch: 0,
            receives: 0,
            most_receives,
            sends: 0,
            // One entry is left for the request with which a closing lane is flushed.
            most_sends: completions.saturating_sub(most_receives + 1),
            last_failure: None,
            spare_windows: Vec::new(),
            device,
        };
        buffers.add_slab()?;
        if is_shared {
            buffers.add_receives(FIRST_RECEIVES);
            buffers.batch = (buffers.receives as usize / 2).clamp(1, BATCH);
        }
        if !buffers.spent.is_empty() {
            return Err(io::Error::other("ibv_post_srq_recv failed"));
        }
        Ok(buffers)
    }

    fn add_slab(&mut self) -> io::Result<()> {
        let domain = self.device.domain();
        // The cache may be what has used up the locked-memory limit.
        self.pool.grow(domain).or_else(|error| {
            if self.device.cache.clear() { self.pool.grow(domain) } else { Err(error) }
        })?;
        self.chunks.resize(self.pool.capacity(), Chunk::default());
        for slot in self.wholes.len()..self.pool.capacity() {
            let (address, region) = self.pool.locate(slot as u32);
            self.wholes.push(Piece {
                addr: address as u64,
                length: SLOT as u32,
                lkey: region.local_key(),
            });
        }
        Ok(())
    }

    /// Failure is not an error: traffic goes on with the slots that there are.
    #[cold]
    fn grow(&mut self) -> bool {
        if self.pool.capacity() >= (self.most_receives + self.most_sends) as usize
            || self.last_failure.is_some_and(|at| at.elapsed() < GROWTH_PAUSE)
        {
            return false;
        }
        let Err(error) = self.add_slab() else { return true };
        let first = self.last_failure.replace(Instant::now()).is_none();
        let level = if first { log::Level::Warn } else { log::Level::Debug };
        log::log!(level, "cannot add RDMA buffers: {error}");
        false
    }

    fn add_receives(&mut self, count: u32) {
        let count = count.min(self.most_receives - self.receives);
        self.spent
            .extend((0..count).map_while(|_| self.pool.take()).inspect(|_| self.receives += 1));
        self.post_spent(None);
    }

    /// Notes that `burst` receives completed with no pause. If that was most of them and the lanes'
    /// windows add up to more, senders are probably being told to wait, and more are posted.
    #[cold]
    pub fn after_burst(&mut self, burst: u32, lanes: usize) {
        let deserved = (lanes as u32).saturating_mul(WINDOW).min(self.most_receives);
        if self.is_shared()
            && burst >= self.receives * 3 / 4
            && self.receives < deserved
            && self.grow()
        {
            self.add_receives((SLAB / SLOT) as u32);
        }
    }

    /// A slot to send from.
    #[inline]
    pub fn take(&mut self) -> Option<u32> {
        self.pool.take().or_else(|| self.grow().then(|| self.pool.take())?)
    }

    /// Frees a slot that [`Buffers::take`] returned.
    #[inline]
    pub fn give_back(&mut self, slot: u32) {
        self.pool.give_back(slot);
    }

    /// Returns a receive slot whose bytes are no longer needed.
    #[inline(always)]
    pub fn recycle(&mut self, slot: u32) {
        self.spent.push(slot);
        if self.is_shared() && self.spent.len() >= self.batch {
            self.post_spent(None);
        }
    }

    /// The same, if it calls for nothing to be posted or allocated, and otherwise returns false.
    #[inline(always)]
    pub fn recycle_quickly(&mut self, slot: u32) -> bool {
        let is_quick =
            self.spent.len() + 1 < self.batch && self.spent.len() != self.spent.capacity();
        if is_quick {
            self.spent.push(slot);
        }
        is_quick
    }

    /// Gives a lane its own receive slots, if it needs them. They are added to `own` as they are taken.
    pub fn add_own_receives(
        &mut self,
        pair: &QueuePair,
        depth: u32,
        own: &mut Vec<u32>,
    ) -> io::Result<()> {
        let wanted = if self.is_shared() { 0 } else { OWN_RECEIVES.min(depth) };
        for _ in 0..wanted {
            let slot = (self.receives < self.most_receives).then(|| self.take()).flatten();
            own.push(slot.ok_or(io::ErrorKind::OutOfMemory)?);
            self.receives += 1;
        }
        self.spent.extend(&*own);
        self.refill(pair).then_some(()).ok_or_else(|| io::Error::other("ibv_post_recv failed"))
    }

    /// Posts again the slots that were just read from a lane, if they are its own. False if that fails.
    #[inline(always)]
    pub fn refill(&mut self, pair: &QueuePair) -> bool {
        self.is_shared() || {
            self.post_spent(Some(pair));
            self.spent.drain(..).count() == 0
        }
    }

    /// Returns a receive slot that brought no bytes, even while another lane is being read. False if that fails.
    pub fn pass_over(&mut self, slot: u32, pair: &QueuePair) -> bool {
        self.discard(slot);
        let whole = (&[slot][..], &self.wholes[..]);
        // SAFETY: the slot is registered, and the pool outlives the queue.
        self.is_shared() || unsafe { self.queues.post_receives::<1>(Some(pair), whole) }.is_ok()
    }

    /// Returns a receive slot of a lane that takes no more input. The lane's own stay with it.
    pub fn discard(&mut self, slot: u32) {
        if self.is_shared() {
            self.recycle(slot);
        }
    }

    /// Takes back a lane's own receive slots, once its queue pair has gone.
    pub fn take_back(&mut self, own: Vec<u32>) {
        self.spent.retain(|slot| !own.contains(slot));
        self.receives -= own.len() as u32;
        own.into_iter().for_each(|slot| self.pool.give_back(slot));
    }

    /// Slots that the driver refuses stay on the list, for the next call.
    #[inline(never)]
    pub fn post_spent(&mut self, own: Option<&QueuePair>) {
        while !self.spent.is_empty() {
            let from = self.spent.len().saturating_sub(BATCH);
            let batch = (&self.spent[from..], &self.wholes[..]);
            // SAFETY: the slots are registered, and the pool outlives the queue.
            match unsafe { self.queues.post_receives::<BATCH>(own, batch) } {
                Ok(()) => self.spent.truncate(from),
                Err(taken) => return drop(self.spent.drain(from..from + taken)),
            }
        }
    }

    /// The first `len` bytes of a slot, as the device names them.
    #[inline(always)]
    pub fn piece(&self, slot: u32, len: usize) -> Piece {
        Piece { length: len as u32, ..self.wholes[slot as usize] }
    }

    /// The bytes that arrived in a slot.
    #[inline(always)]
    pub fn received(&self, slot: u32) -> Source<'_> {
        let len = (self.chunks[slot as usize].len as usize).min(SLOT);
        // SAFETY: the slot lies in the pool, which this borrows.
        unsafe { Source::from_raw(ptr::with_exposed_provenance(self.pool.locate(slot).0), len) }
    }

    /// The first `len` bytes of a receive slot, if that is any. They stay as they are until it is recycled.
    #[inline(always)]
    pub fn run(&self, slot: u32, len: u32) -> Option<Run> {
        let (address, len) = (self.wholes.get(slot as usize)?.addr as usize, len as usize);
        // SAFETY: the slot lies in the pool, which outlasts the device endpoint's use of the run.
        (1..=SLOT)
            .contains(&len)
            .then(|| unsafe { Run::new(ptr::with_exposed_provenance(address), len) })
    }

    /// Whether lanes share one receive queue.
    #[inline(always)]
    pub fn is_shared(&self) -> bool {
        self.batch > 0
    }

    /// All of a slot, for filling.
    #[inline(always)]
    pub fn room(&self, slot: u32) -> Target<'_> {
        // SAFETY: the slot lies in the pool, which this borrows.
        unsafe {
            Target::from_raw(ptr::with_exposed_provenance_mut(self.pool.locate(slot).0), SLOT)
        }
    }
}
