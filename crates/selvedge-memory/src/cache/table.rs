//! The cache's entries. Nothing here calls the device: what is removed is set aside, to be dropped
//! once the lock has been released.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Limits;
use super::journal::Journal;
use super::ranges::Ranges;
use crate::Access;

struct Entry<R> {
    registration: Arc<R>,
    last_use: u64,
}

pub struct Table<R> {
    /// One set for each [`Access`], so that no key allows more than its user asked for.
    entries: [Ranges<Entry<R>>; 3],
    /// Mappings found to be private and anonymous, which saves reading the process's map again.
    pub watchable: Ranges<()>,
    /// Ranges lately found to be of another kind, and when the first was. A stale one only costs speed.
    unwatchable: (Ranges<()>, Instant),
    bytes: usize,
    clock: u64,
    /// The journal has been applied up to here.
    position: u64,
    pub retired: Vec<Arc<R>>,
}

impl<R> Table<R> {
    pub fn new() -> Self {
        Self {
            entries: [const { Ranges::new() }; 3],
            watchable: Ranges::new(),
            unwatchable: (Ranges::new(), Instant::now()),
            bytes: 0,
            clock: 0,
            position: 0,
            retired: Vec::new(),
        }
    }

    /// One set of entries, and what to do with those that leave it.
    fn set(&mut self, index: usize) -> (&mut Ranges<Entry<R>>, impl FnMut(usize, Entry<R>)) {
        let Self { entries, bytes, retired, .. } = self;
        (&mut entries[index], |len, entry| {
            *bytes -= len;
            retired.push(entry.registration);
        })
    }

    /// Forgets everything that overlaps `range`.
    pub fn forget(&mut self, range: &Range<usize>) {
        self.watchable.remove_overlapping(range, |_, ()| {});
        for index in 0..self.entries.len() {
            let (set, retire) = self.set(index);
            set.remove_overlapping(range, retire);
        }
    }

    /// Forgets what the journal says has changed, and returns the position reached.
    pub fn catch_up(&mut self, journal: &Journal) -> u64 {
        let news = self.position..journal.position();
        self.position = news.end;
        if !news.is_empty() && journal.replay(news, |range| self.forget(&range)).is_err() {
            self.forget(&(0..usize::MAX));
        }
        self.position
    }

    /// The ranges that need not be looked at again yet. No event tells when they change.
    pub fn unwatchable(&mut self) -> &mut Ranges<()> {
        if self.unwatchable.1.elapsed() > Duration::from_secs(1) {
            self.unwatchable = (Ranges::new(), Instant::now());
        }
        &mut self.unwatchable.0
    }

    pub fn find(&mut self, range: &Range<usize>, access: Access) -> Option<Arc<R>> {
        let (_, entry) = self.entries[access as usize].covering(range)?;
        self.clock += 1;
        entry.last_use = self.clock;
        Some(entry.registration.clone())
    }

    /// Adds an entry, and makes room by retiring those used least recently.
    pub fn insert(&mut self, range: Range<usize>, access: Access, new: Arc<R>, limits: Limits) {
        self.clock += 1;
        self.bytes += range.len();
        let entry = Entry { registration: new, last_use: self.clock };
        let (set, retire) = self.set(access as usize);
        set.insert(range, entry, retire);
        while self.count() > limits.count || self.bytes > limits.bytes {
            let ages = self.entries.iter().enumerate().flat_map(|(index, set)| {
                set.iter().map(move |(start, entry)| (entry.last_use, index, start))
            });
            let Some((_, index, start)) = ages.min() else { break };
            let (set, retire) = self.set(index);
            set.remove(start, retire);
        }
    }

    pub fn count(&self) -> usize {
        self.entries.iter().map(Ranges::len).sum()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }
}
