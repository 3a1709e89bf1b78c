//! A slab that can also be searched, at a cost that follows what is found.
//!
//! Searches are for cancelling and closing, so the index is built only when one is made of a large table,
//! and is dropped when it has outlived its use. Until then an insertion pays one test for it.

use std::collections::BTreeSet;
use std::ops::{Deref, DerefMut};

use selvedge_process::reserve;
use slab::Slab;

/// Up to this capacity, a scan beats the index.
const SCAN: usize = 128;

/// Something that is searched for by keys. It may lose keys in the table, but never gains one.
pub(crate) trait Keyed {
    type Key: Copy + Ord;

    fn keys(&self) -> impl Iterator<Item = Self::Key>;
}

pub(crate) struct Table<T: Keyed> {
    slab: Slab<T>,
    index: Option<Box<Index<T::Key>>>,
}

struct Index<K> {
    /// It may list entries that have gone, which a search then takes out.
    tokens: BTreeSet<(K, u32)>,
    /// Insertions until it is dropped, which is as many as it would take to build it again.
    credit: usize,
}

impl<T: Keyed> Default for Table<T> {
    fn default() -> Self {
        Self { slab: Slab::new(), index: None }
    }
}

impl<T: Keyed> Table<T> {
    #[inline(always)]
    pub fn insert(&mut self, entry: T) -> u32 {
        let token = self.slab.insert(entry) as u32;
        if self.index.is_some() {
            self.enter(token);
        }
        token
    }

    #[cold]
    fn enter(&mut self, token: u32) {
        let Some(index) =
            self.index.as_mut().filter(|index| index.credit > 0 && !reserve::is_needed())
        else {
            self.index = None;
            return;
        };
        index.credit -= 1;
        index.tokens.extend(self.slab[token as usize].keys().map(|key| (key, token)));
    }

    /// Up to `most` tokens of the entries that have `key`.
    pub fn find(&mut self, key: T::Key, most: usize) -> Vec<u32> {
        let has_key = |entry: &T| entry.keys().any(|other| other == key);
        if self.index.is_none() && self.slab.capacity() > SCAN && !reserve::is_short() {
            let credit = self.slab.capacity() + self.slab.len();
            self.index = Some(Box::new(Index { tokens: BTreeSet::new(), credit }));
            let mut token = 0;
            while self.index.is_some() && token < self.slab.capacity() {
                if self.slab.contains(token) {
                    self.enter(token as u32);
                }
                token += 1;
            }
        }
        let Some(index) = &mut self.index else {
            let found = self.slab.iter().filter(|(_, entry)| has_key(entry));
            return found.map(|(token, _)| token as u32).take(most).collect();
        };
        let (mut found, mut gone) = (Vec::new(), Vec::new());
        for &(_, token) in index.tokens.range((key, 0)..=(key, u32::MAX)) {
            let is_there = self.slab.get(token as usize).is_some_and(has_key);
            if is_there { &mut found } else { &mut gone }.push(token);
            if found.len() == most {
                break;
            }
        }
        gone.into_iter().for_each(|token| _ = index.tokens.remove(&(key, token)));
        found
    }

    /// Gives back the memory of a flood, once it has passed.
    pub fn trim(&mut self, kept: usize) {
        if self.slab.is_empty() {
            self.index = self.index.take().filter(|_| self.slab.capacity() <= kept);
            if self.slab.capacity() > kept {
                self.slab = Slab::new();
            }
        }
    }
}

impl<T: Keyed> Deref for Table<T> {
    type Target = Slab<T>;

    #[inline(always)]
    fn deref(&self) -> &Slab<T> {
        &self.slab
    }
}

impl<T: Keyed> DerefMut for Table<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Slab<T> {
        &mut self.slab
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    thread_local!(static LOOKS: Cell<usize> = const { Cell::new(0) });

    impl Keyed for u32 {
        type Key = u32;

        fn keys(&self) -> impl Iterator<Item = u32> {
            LOOKS.set(LOOKS.get() + 1);
            std::iter::once(*self)
        }
    }

    #[test]
    fn searches_among_insertions_find_everything_and_look_at_little() {
        const COUNT: u32 = 20_000;
        let mut table = Table::default();
        (0..COUNT).for_each(|key| _ = table.insert(key));
        for key in (0..4 * COUNT).map(|round| round * 7 % COUNT) {
            let [token] = table.find(key, usize::MAX)[..] else {
                panic!("{key} is not there once")
            };
            table.remove(token as usize);
            assert_eq!(table.find(key, 1), []);
            table.insert(key);
        }
        assert!(LOOKS.get() < 30 * COUNT as usize);
    }
}
