//! Receives that are waiting for a message.

use super::chains::Chains;
use super::list::List;
use super::{Class, Label, Pattern, SCAN, Slot};

/// Receives in the order in which they were posted.
pub struct Posted<T> {
    list: List<(Pattern, T)>,
    index: Chains,
    /// The classes in the index, and how many entries each has.
    classes: Vec<(Class, usize)>,
}

impl<T> Default for Posted<T> {
    fn default() -> Self {
        Self { list: List::default(), index: Chains::default(), classes: Vec::new() }
    }
}

impl<T> Posted<T> {
    /// Adds a receive behind all the others.
    #[inline(always)]
    pub fn push(&mut self, pattern: Pattern, receive: T) -> Slot {
        self.list.push((pattern, receive))
    }

    /// The oldest receive that accepts `label`.
    #[inline(always)]
    pub fn find(&mut self, label: Label) -> Option<Slot> {
        match self.list.oldest()? {
            (slot, (pattern, _)) if pattern.accepts(label) => Some(slot),
            _ => self.search(label),
        }
    }

    #[inline(never)]
    fn search(&mut self, label: Label) -> Option<Slot> {
        if self.list.len() <= SCAN {
            return self.list.iter().find(|(_, (pattern, _))| pattern.accepts(label)).map(|e| e.0);
        }
        for (slot, (pattern, _)) in self.list.since(self.index.covers) {
            self.index.push(pattern.key(), slot);
            match self.classes.iter_mut().find(|(class, _)| *class == pattern.class()) {
                Some((_, count)) => *count += 1,
                None => self.classes.push((pattern.class(), 1)),
            }
        }
        self.index.covers = self.list.next_serial();
        let oldest =
            self.classes.iter().filter_map(|(class, _)| self.index.oldest(&class.key(label)));
        oldest.min_by_key(|&slot| self.list.serial(slot))
    }

    /// The receive in `slot`.
    #[inline(always)]
    pub fn get_mut(&mut self, slot: Slot) -> Option<&mut T> {
        self.list.get_mut(slot).map(|(_, receive)| receive)
    }

    /// Takes out the receive in `slot`.
    #[inline(always)]
    pub fn remove(&mut self, slot: Slot) -> Option<T> {
        if self.list.serial(slot) < self.index.covers {
            self.unindex(slot);
        }
        self.list.remove(slot).map(|(_, receive)| receive)
    }

    #[inline(never)]
    fn unindex(&mut self, slot: Slot) {
        let Some((pattern, _)) = self.list.get(slot) else { return };
        self.index.remove(pattern.key(), slot);
        if let Some(at) = self.classes.iter().position(|(class, _)| *class == pattern.class()) {
            self.classes[at].1 -= 1;
            if self.classes[at].1 == 0 {
                self.classes.swap_remove(at);
            }
        }
    }

    /// Every receive, oldest first.
    pub fn iter(&self) -> impl Iterator<Item = (Slot, &T)> {
        self.list.iter().map(|(slot, (_, receive))| (slot, receive))
    }
}
