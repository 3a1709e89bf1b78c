//! Receives that are waiting for a message.

use super::chains::Chains;
use super::list::List;
use super::{Class, Label, Pattern, SCAN, Slot};

/// Receives in the order in which they were posted.
pub struct Posted<T> {
    list: List<(Pattern, T)>,
    index: Chains,
    /// The classes in the index, and some that have left it.
    classes: Vec<Class>,
    /// With more classes than this, the index is built anew to be rid of those.
    most_classes: usize,
}

impl<T> Default for Posted<T> {
    fn default() -> Self {
        Self {
            list: List::default(),
            index: Chains::default(),
            classes: Vec::new(),
            most_classes: 4,
        }
    }
}

impl<T> Posted<T> {
    /// Whether [`Posted::push`] would need no memory.
    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.list.has_room()
    }

    /// Gets the memory for one more receive, if there is any.
    #[inline]
    pub fn make_room(&mut self) -> bool {
        self.list.make_room()
    }

    /// Adds a receive behind all the others.
    #[inline(always)]
    pub fn push(&mut self, pattern: Pattern, receive: T) -> Slot {
        self.list.push((pattern, receive))
    }

    /// The oldest receive that accepts `label`.
    #[inline(always)]
    pub fn find(&mut self, label: Label) -> Option<Slot> {
        let (slot, (pattern, _)) = self.list.oldest()?;
        if pattern.accepts(label) {
            return Some(slot);
        }
        let is_indexed = self.index.covers == self.list.next_serial();
        match self.classes[..] {
            [class] if is_indexed => self.oldest_of(class, label),
            _ => self.search(label),
        }
    }

    #[inline(always)]
    fn oldest_of(&self, class: Class, label: Label) -> Option<Slot> {
        // Whatever else in the bucket accepts the label is older, and so as good.
        self.index.oldest(
            class.key(label),
            #[inline(always)]
            |slot| matches!(self.list.get(slot), Some((pattern, _)) if pattern.accepts(label)),
        )
    }

    #[cold]
    fn search(&mut self, label: Label) -> Option<Slot> {
        if self.list.len() <= SCAN || !self.index.fit(self.list.slots()) {
            return self.list.iter().find(|(_, (pattern, _))| pattern.accepts(label)).map(|e| e.0);
        }
        let is_stale = self.classes.len() > self.most_classes;
        if is_stale {
            self.index.clear();
        }
        if self.list.oldest().is_some_and(|(slot, _)| self.list.serial(slot) >= self.index.covers) {
            self.classes.clear();
        }
        let mut last = None;
        for (slot, (pattern, _)) in self.list.since(self.index.covers) {
            self.index.push(pattern.key(), slot);
            if last.replace(pattern.class()) != Some(pattern.class())
                && !self.classes.contains(&pattern.class())
            {
                self.classes.push(pattern.class());
            }
        }
        self.index.covers = self.list.next_serial();
        if is_stale {
            self.most_classes = 2 * self.classes.len() + 2;
        }
        let oldest = self.classes.iter().filter_map(|&class| self.oldest_of(class, label));
        oldest.min_by_key(|&slot| self.list.serial(slot))
    }

    /// The receive in `slot`.
    #[inline(always)]
    pub fn get(&self, slot: Slot) -> Option<&T> {
        self.list.get(slot).map(|(_, receive)| receive)
    }

    /// Takes out the receive in `slot`.
    #[inline(always)]
    pub fn remove(&mut self, slot: Slot) -> Option<T> {
        let (serial, (_, receive)) = self.list.remove(slot)?;
        if serial < self.index.covers {
            self.index.remove(slot);
        }
        Some(receive)
    }

    /// Takes out the oldest receive that accepts `label`, if `suits` makes something of it.
    #[inline(always)]
    pub fn take<R>(&mut self, label: Label, suits: impl Fn(&T) -> Option<R>) -> Option<R> {
        let slot = self.find(label)?;
        let taken = suits(self.get(slot)?)?;
        self.remove(slot);
        Some(taken)
    }

    /// Every receive, oldest first.
    pub fn iter(&self) -> impl Iterator<Item = (Slot, &T)> {
        self.list.iter().map(|(slot, (_, receive))| (slot, receive))
    }
}
