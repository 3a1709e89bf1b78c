//! Entries in order of arrival, any of which can be removed at once.

use super::Slot;

pub(super) const NONE: Slot = Slot::MAX;
/// A list that empties keeps room for this many.
const KEPT: usize = 1 << 17;

struct Node<T> {
    value: Option<T>,
    serial: u64,
    older: Slot,
    /// For a free node, the next free one.
    newer: Slot,
}

pub(super) struct List<T> {
    nodes: Vec<Node<T>>,
    oldest: Slot,
    newest: Slot,
    free: Slot,
    len: u32,
    serial: u64,
}

impl<T> Default for List<T> {
    fn default() -> Self {
        Self { nodes: Vec::new(), oldest: NONE, newest: NONE, free: NONE, len: 0, serial: 0 }
    }
}

impl<T> List<T> {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len as usize
    }

    /// The number that the next entry will get. Numbers rise with each entry.
    #[inline(always)]
    pub fn next_serial(&self) -> u64 {
        self.serial
    }

    #[inline(always)]
    fn serial(&self, slot: Slot) -> u64 {
        self.nodes.get(slot as usize).map_or(u64::MAX, |node| node.serial)
    }

    #[inline(always)]
    pub fn get(&self, slot: Slot) -> Option<&T> {
        self.nodes.get(slot as usize)?.value.as_ref()
    }

    /// Every slot is below this.
    pub fn slots(&self) -> usize {
        self.nodes.len()
    }

    #[inline(always)]
    fn has_room(&self) -> bool {
        (self.free as usize) < self.nodes.len()
    }

    /// Doubles its memory if it must, or failing that takes a little more.
    #[inline]
    pub fn make_room(&mut self) -> bool {
        self.has_room()
            || self.nodes.try_reserve(1).is_ok()
            || self.nodes.try_reserve_exact(64).is_ok()
    }

    #[inline(always)]
    pub fn oldest(&self) -> Option<(Slot, &T)> {
        Some((self.oldest, self.get(self.oldest)?))
    }

    #[inline(always)]
    pub fn push(&mut self, value: T) -> Slot {
        if !self.has_room() {
            self.grow();
        }
        let slot = self.free;
        let node = &mut self.nodes[slot as usize];
        self.free = std::mem::replace(&mut node.newer, NONE);
        (node.serial, node.older) = (self.serial, self.newest);
        // A free node holds nothing, so there is nothing to drop.
        std::mem::forget(node.value.replace(value));
        match self.nodes.get_mut(self.newest as usize) {
            Some(newest) => newest.newer = slot,
            None => self.oldest = slot,
        }
        self.newest = slot;
        self.serial += 1;
        self.len += 1;
        slot
    }

    #[cold]
    fn grow(&mut self) {
        self.free = self.nodes.len() as Slot;
        self.nodes.push(Node { value: None, serial: 0, older: NONE, newer: NONE });
    }

    /// Also gives its serial.
    #[inline(always)]
    pub fn remove(&mut self, slot: Slot) -> Option<(u64, T)> {
        let node = self.nodes.get_mut(slot as usize)?;
        let value = (node.serial, node.value.take()?);
        let (older, newer) = (node.older, std::mem::replace(&mut node.newer, self.free));
        self.free = slot;
        match self.nodes.get_mut(older as usize) {
            Some(node) => node.newer = newer,
            None => self.oldest = newer,
        }
        match self.nodes.get_mut(newer as usize) {
            Some(node) => node.older = older,
            None => self.newest = older,
        }
        self.len -= 1;
        Some(value)
    }

    /// Whether it is empty, and holds the memory of a flood.
    #[inline(always)]
    pub fn is_bloated(&self) -> bool {
        self.len == 0 && self.nodes.len() > KEPT
    }

    /// Oldest first.
    pub fn iter(&self) -> impl Iterator<Item = (Slot, &T)> {
        self.iter_from(self.oldest)
    }

    /// The entries numbered `serial` and up, oldest first.
    pub fn since(&self, serial: u64) -> impl Iterator<Item = (Slot, &T)> {
        let (mut first, mut slot) = (NONE, self.newest);
        if self.serial(self.oldest) >= serial {
            (first, slot) = (self.oldest, NONE);
        }
        while let Some(node) = self.nodes.get(slot as usize).filter(|node| node.serial >= serial) {
            (first, slot) = (slot, node.older);
        }
        self.iter_from(first)
    }

    /// Oldest first, starting at `slot`.
    pub fn iter_from(&self, mut slot: Slot) -> impl Iterator<Item = (Slot, &T)> {
        std::iter::from_fn(move || {
            let node = self.nodes.get(slot as usize)?;
            Some((std::mem::replace(&mut slot, node.newer), node.value.as_ref()?))
        })
    }
}
