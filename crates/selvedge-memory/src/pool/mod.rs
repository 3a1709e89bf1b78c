//! Registered buffers of one size, cut from slabs that lie on huge pages when there are some.

mod slab;

use std::io;

use crate::Registrar;
pub use slab::{SLAB, Slab};

/// Slots of one size, named by number. It grows a slab at a time, and shrinks only when dropped.
pub struct Pool<R> {
    slabs: Vec<Slab<R>>,
    /// Each slot's address and slab.
    slots: Vec<(usize, usize)>,
    /// The slot given back last is taken first, while it is still in the CPU's cache.
    free: Vec<u32>,
    slot_size: usize,
}

impl<R> Pool<R> {
    /// An empty pool.
    ///
    /// # Panics
    /// If no slot of this size fits in a slab.
    pub fn new(slot_size: usize) -> Self {
        assert!((1..=SLAB).contains(&slot_size));
        Self { slabs: Vec::new(), slots: Vec::new(), free: Vec::new(), slot_size }
    }

    /// Adds one slab's worth of slots. On failure the pool is as it was.
    pub fn grow(&mut self, device: &impl Registrar<Registration = R>) -> io::Result<()> {
        let slab = Slab::new(device)?;
        let (first, start) = (self.slots.len() as u32, slab.range().start);
        let addresses = (0..SLAB / self.slot_size).map(|index| start + index * self.slot_size);
        self.slots.extend(addresses.map(|address| (address, self.slabs.len())));
        self.free.reserve(self.slots.len() - self.free.len());
        self.free.extend((first..self.slots.len() as u32).rev());
        self.slabs.push(slab);
        Ok(())
    }

    /// A free slot, if there is one.
    #[inline]
    pub fn take(&mut self) -> Option<u32> {
        self.free.pop()
    }

    /// Frees a slot that [`Pool::take`] returned.
    #[inline]
    pub fn give_back(&mut self, slot: u32) {
        debug_assert!(!self.free.contains(&slot));
        self.free.push(slot);
    }

    /// A slot's address, which is valid for as long as the pool, and its registration.
    #[inline]
    pub fn locate(&self, slot: u32) -> (usize, &R) {
        let (address, slab) = self.slots[slot as usize];
        (address, self.slabs[slab].registration())
    }

    /// How many slots there are, free or not.
    pub fn capacity(&self) -> usize {
        self.slots.len()
    }

    /// How many slots are free.
    #[inline]
    pub fn available(&self) -> usize {
        self.free.len()
    }

    /// The slabs that it has grown so far.
    pub fn slabs(&self) -> &[Slab<R>] {
        &self.slabs
    }
}
