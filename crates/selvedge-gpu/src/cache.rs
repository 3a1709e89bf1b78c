//! A short list of shared values, of which the least recently used goes first.
//!
//! Leaving the list releases nothing. A value is dropped by whoever lets go of it last, and never
//! under the list's lock.

use std::sync::PoisonError;

use super::sync::{Arc, Mutex};

pub struct Cache<T> {
    /// Each value with its weight. The most recently used is last.
    entries: Mutex<Vec<(Arc<T>, usize)>>,
    most_entries: usize,
    most_weight: usize,
}

impl<T> Cache<T> {
    pub fn new(most_entries: usize, most_weight: usize) -> Self {
        Self { entries: Mutex::new(Vec::new()), most_entries, most_weight }
    }

    fn with<R>(&self, work: impl FnOnce(&mut Vec<(Arc<T>, usize)>) -> R) -> R {
        work(&mut self.entries.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// The most recently used value that is `wanted`.
    pub fn find(&self, wanted: impl Fn(&T) -> bool) -> Option<Arc<T>> {
        self.with(|entries| {
            let index = entries.iter().rposition(|(value, _)| wanted(value))?;
            entries[index..].rotate_left(1);
            entries.last().map(|(value, _)| value.clone())
        })
    }

    /// Adds `new`, unless another thread has added a value that is `wanted`, and returns the winner.
    pub fn insert(&self, new: T, weight: usize, wanted: impl Fn(&T) -> bool) -> Arc<T> {
        let new = Arc::new(new);
        let (winner, _evicted) = self.with(|entries| {
            if let Some((known, _)) = entries.iter().find(|(value, _)| wanted(value)) {
                return (known.clone(), Vec::new());
            }
            if weight <= self.most_weight {
                entries.push((new.clone(), weight));
            }
            let mut total = 0_usize;
            let fits = |(_, weight): &&(Arc<T>, usize)| {
                total = total.saturating_add(*weight);
                total <= self.most_weight
            };
            let kept = entries.iter().rev().take(self.most_entries).take_while(fits).count();
            (new.clone(), entries.drain(..entries.len() - kept).collect())
        });
        winner
    }

    /// Removes the values that are `unwanted`, which may be slow to decide.
    pub fn remove(&self, unwanted: impl Fn(&T) -> bool) {
        let mut doomed: Vec<_> =
            self.with(|entries| entries.iter().map(|(v, _)| v.clone()).collect());
        doomed.retain(|value| unwanted(value));
        if !doomed.is_empty() {
            self.with(|entries| entries.retain(|(v, _)| !doomed.iter().any(|d| Arc::ptr_eq(d, v))));
        }
    }
}
