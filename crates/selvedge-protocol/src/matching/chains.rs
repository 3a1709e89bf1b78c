//! A hash index over a list: for each key, its entries in order of arrival.

use std::collections::hash_map::Entry;

use foldhash::HashMap;

use super::list::NONE;
use super::{Pattern, Slot};

#[derive(Default)]
pub(super) struct Chains {
    /// The oldest and the newest entry for each key.
    ends: HashMap<Pattern, (Slot, Slot)>,
    /// By slot, the older and the newer entry with the same key.
    neighbours: Vec<(Slot, Slot)>,
    /// Entries of the list with a lower serial than this are in the index.
    pub covers: u64,
}

impl Chains {
    pub fn push(&mut self, key: Pattern, slot: Slot) {
        if self.neighbours.len() <= slot as usize {
            self.neighbours.resize(slot as usize + 1, (NONE, NONE));
        }
        let (_, newest) = self.ends.entry(key).or_insert((slot, NONE));
        let older = std::mem::replace(newest, slot);
        self.neighbours[slot as usize] = (older, NONE);
        if let Some((_, newer)) = self.neighbours.get_mut(older as usize) {
            *newer = slot;
        }
    }

    pub fn oldest(&self, key: &Pattern) -> Option<Slot> {
        self.ends.get(key).map(|&(oldest, _)| oldest)
    }

    pub fn remove(&mut self, key: Pattern, slot: Slot) {
        let Entry::Occupied(mut ends) = self.ends.entry(key) else { return };
        let (older, newer) = self.neighbours[slot as usize];
        match self.neighbours.get_mut(older as usize) {
            Some(neighbours) => neighbours.1 = newer,
            None => ends.get_mut().0 = newer,
        }
        match self.neighbours.get_mut(newer as usize) {
            Some(neighbours) => neighbours.0 = older,
            None => ends.get_mut().1 = older,
        }
        if ends.get().0 == NONE {
            ends.remove();
        }
    }
}
