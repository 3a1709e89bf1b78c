//! Messages that are waiting for a receive.

use super::chains::Chains;
use super::list::List;
use super::{Class, Label, Pattern, SCAN, Slot};

/// Each class of receive that searches deep gets an index of its own, up to this many.
const MOST_INDEXES: usize = 8;

/// Messages in one order of arrival across all senders.
pub struct Unexpected<T> {
    list: List<(Label, T)>,
    /// The one most lately used comes first.
    indexes: Vec<(Class, Chains)>,
}

impl<T> Default for Unexpected<T> {
    fn default() -> Self {
        Self { list: List::default(), indexes: Vec::new() }
    }
}

impl<T> Unexpected<T> {
    /// How many messages there are.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.list.len()
    }

    /// Whether there are none.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Gets the memory for one more message, if there is any.
    #[inline]
    pub fn make_room(&mut self) -> bool {
        self.list.make_room()
    }

    /// Adds a message behind all the others.
    #[inline(always)]
    pub fn push(&mut self, label: Label, message: T) -> Slot {
        self.list.push((label, message))
    }

    /// The oldest message that `pattern` accepts.
    #[inline(always)]
    pub fn find(&mut self, pattern: &Pattern) -> Option<Slot> {
        match self.list.oldest()? {
            (slot, &(label, _)) if pattern.accepts(label) => Some(slot),
            _ => self.search(pattern),
        }
    }

    #[inline(never)]
    fn search(&mut self, pattern: &Pattern) -> Option<Slot> {
        let scan = || self.list.iter().find(|(_, (label, _))| pattern.accepts(*label)).map(|e| e.0);
        if self.list.len() <= SCAN {
            return scan();
        }
        match self.indexes.iter().position(|(class, _)| *class == pattern.class()) {
            Some(at) => self.indexes[..=at].rotate_right(1),
            None => {
                self.indexes.truncate(MOST_INDEXES - 1);
                self.indexes.insert(0, (pattern.class(), Chains::default()));
            }
        }
        let (class, index) = &mut self.indexes[0];
        if !index.fit(self.list.slots()) {
            return scan();
        }
        for (slot, &(label, _)) in self.list.since(index.covers) {
            index.push(class.key(label), slot);
        }
        index.covers = self.list.next_serial();
        let accepts = |slot| self.list.get(slot).is_some_and(|&(label, _)| pattern.accepts(label));
        index.oldest(pattern.key(), accepts)
    }

    /// The message in `slot`.
    #[inline]
    pub fn get(&self, slot: Slot) -> Option<&(Label, T)> {
        self.list.get(slot)
    }

    /// Takes out the message in `slot`.
    #[inline(always)]
    pub fn remove(&mut self, slot: Slot) -> Option<(Label, T)> {
        let (serial, entry) = self.list.remove(slot)?;
        if !self.indexes.is_empty() || self.list.is_bloated() {
            self.unindex(slot, serial);
        }
        Some(entry)
    }

    #[inline(never)]
    fn unindex(&mut self, slot: Slot, serial: u64) {
        for (_, index) in self.indexes.iter_mut().filter(|(_, index)| serial < index.covers) {
            index.remove(slot);
        }
        if self.list.is_bloated() {
            *self = Self::default();
        }
    }

    /// The message in `slot` and every later one.
    pub fn iter_from(&self, slot: Slot) -> impl Iterator<Item = (Slot, &(Label, T))> {
        self.list.iter_from(slot)
    }

    /// Every message's label, oldest first.
    pub fn labels(&self) -> impl Iterator<Item = Label> {
        self.list.iter().map(|(_, (label, _))| *label)
    }

    /// Every message, oldest first.
    pub fn iter(&self) -> impl Iterator<Item = (Slot, &T)> {
        self.list.iter().map(|(slot, (_, message))| (slot, message))
    }
}
