//! A hash index over a list: for each bucket, its entries in order of arrival.

use std::hash::BuildHasher;

use super::list::NONE;
use super::{Pattern, Slot};

#[derive(Clone, Copy)]
struct Place {
    bucket: u32,
    older: Slot,
    newer: Slot,
}

/// Programs count their tags up, so this many in a row get buckets that share two cache lines.
const NEIGHBOURS: u64 = 16;

/// Spreads keys over buckets.
#[derive(Clone, Copy)]
pub(super) struct Scatter {
    /// Random and odd, so that a peer cannot pick tags that collide.
    multiplier: u64,
    shift: u32,
}

impl Default for Scatter {
    fn default() -> Self {
        let multiplier = foldhash::quality::RandomState::default().hash_one(0_u8) | 1;
        Self { multiplier, shift: 63 }
    }
}

impl Scatter {
    /// `count` is a power of two, and at least [`NEIGHBOURS`].
    pub fn set_buckets(&mut self, count: usize) {
        self.shift = 64 - count.ilog2();
    }

    #[inline(always)]
    pub fn bucket(&self, key: Pattern) -> usize {
        let word = key.tag ^ key.source.map_or(0, Into::into) ^ key.ignore.rotate_left(29);
        let mixed = (word / NEIGHBOURS).wrapping_mul(self.multiplier);
        let spread = (mixed ^ mixed >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> self.shift;
        (spread ^ (word % NEIGHBOURS)) as usize
    }
}

#[derive(Default)]
pub(super) struct Chains {
    /// The oldest and the newest entry of each bucket. There are at least as many as places.
    buckets: Vec<(Slot, Slot)>,
    /// By slot.
    places: Vec<Place>,
    scatter: Scatter,
    /// Entries of the list with a lower serial than this are in the index.
    pub covers: u64,
}

impl Chains {
    /// Makes room for slots below `slots`, which may empty the index. False if there is no memory.
    pub fn fit(&mut self, slots: usize) -> bool {
        if slots <= self.places.len() {
            return true;
        }
        let slots = slots.max(NEIGHBOURS as usize).next_power_of_two();
        let fits = self.places.try_reserve_exact(slots - self.places.len()).is_ok()
            && self.buckets.try_reserve_exact(2 * slots - self.buckets.len()).is_ok();
        if fits {
            self.places.resize(slots, Place { bucket: 0, older: NONE, newer: NONE });
            self.buckets.resize(2 * slots, (NONE, NONE));
            self.buckets.fill((NONE, NONE));
            self.scatter.set_buckets(2 * slots);
            self.covers = 0;
        }
        fits
    }

    #[inline(always)]
    pub fn push(&mut self, key: Pattern, slot: Slot) {
        let bucket = self.scatter.bucket(key);
        let (oldest, newest) = &mut self.buckets[bucket];
        let older = std::mem::replace(newest, slot);
        match self.places.get_mut(older as usize) {
            Some(place) => place.newer = slot,
            None => *oldest = slot,
        }
        self.places[slot as usize] = Place { bucket: bucket as u32, older, newer: NONE };
    }

    /// The oldest entry in `key`'s bucket that `is_wanted`.
    #[inline(always)]
    pub fn oldest(&self, key: Pattern, is_wanted: impl Fn(Slot) -> bool) -> Option<Slot> {
        let mut slot = self.buckets.get(self.scatter.bucket(key))?.0;
        loop {
            let place = self.places.get(slot as usize)?;
            if is_wanted(slot) {
                return Some(slot);
            }
            slot = place.newer;
        }
    }

    #[inline(always)]
    pub fn remove(&mut self, slot: Slot) {
        let Place { bucket, older, newer } = self.places[slot as usize];
        let (oldest, newest) = &mut self.buckets[bucket as usize];
        match self.places.get_mut(older as usize) {
            Some(place) => place.newer = newer,
            None => *oldest = newer,
        }
        match self.places.get_mut(newer as usize) {
            Some(place) => place.older = older,
            None => *newest = older,
        }
    }
}
