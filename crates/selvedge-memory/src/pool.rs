//! Registered buffers of one size, cut from slabs that lie on huge pages when there are some.

use std::io;

use crate::{Access, Mapping, Registrar};

/// The size of every slab, which is one huge page.
pub const SLAB: usize = 2 << 20;

/// [`SLAB`] registered bytes. Neither half can exist without the other, so a failure part of the way
/// through leaves nothing behind.
struct Slab<R> {
    /// Declared first, so that it is released before the memory is.
    registration: R,
    _mapping: Mapping,
}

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

    /// Adds one slab's worth of slots, on a huge page if one can be had and registered. On failure the
    /// pool is as it was.
    pub fn grow(&mut self, device: &impl Registrar<Registration = R>) -> io::Result<()> {
        let make = |is_huge| {
            let mapping = Mapping::private(SLAB, is_huge)?;
            let start = mapping.start().as_ptr().expose_provenance();
            let registration = device.register(start..start + SLAB, Access::Local)?;
            io::Result::Ok((start, Slab { registration, _mapping: mapping }))
        };
        let (start, slab) = make(true).or_else(|error| {
            log::debug!("a pool uses small pages, because a huge one failed: {error}");
            make(false)
        })?;
        let first = self.slots.len() as u32;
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
        (address, &self.slabs[slab].registration)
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
}
