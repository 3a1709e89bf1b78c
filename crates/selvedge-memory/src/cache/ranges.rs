//! Values filed under address ranges.

use std::collections::BTreeMap;
use std::ops::Range;

/// Ranges may overlap, but none lies inside another. So they are in order of end as well as of start,
/// and only the last one that starts at or before an address can reach furthest past it.
pub struct Ranges<T>(BTreeMap<usize, (usize, T)>);

impl<T> Ranges<T> {
    pub const fn new() -> Self {
        Self(BTreeMap::new())
    }

    /// An entry that holds all of `range`.
    pub fn covering(&mut self, range: &Range<usize>) -> Option<(Range<usize>, &mut T)> {
        let (&start, (end, value)) = self.0.range_mut(..=range.start).next_back()?;
        (*end >= range.end).then_some((start..*end, value))
    }

    /// Files `value`. Whichever entries that makes needless, itself included, go to `removed`.
    pub fn insert(&mut self, range: Range<usize>, value: T, mut removed: impl FnMut(usize, T)) {
        if self.covering(&range).is_some() {
            return removed(range.len(), value);
        }
        while let Some((&start, &(end, _))) = self.0.range(range.start..).next()
            && end <= range.end
        {
            self.remove(start, &mut removed);
        }
        self.0.insert(range.start, (range.end, value));
    }

    /// Passes the length and value of the entry that begins at `start` to `removed`.
    pub fn remove(&mut self, start: usize, mut removed: impl FnMut(usize, T)) {
        if let Some((end, value)) = self.0.remove(&start) {
            removed(end - start, value);
        }
    }

    /// Removes each entry that shares an address with `range`.
    pub fn remove_overlapping(&mut self, range: &Range<usize>, mut removed: impl FnMut(usize, T)) {
        while let Some((&start, &(end, _))) = self.0.range(..range.end).next_back()
            && end > range.start
        {
            self.remove(start, &mut removed);
        }
    }

    /// Each entry's start and value.
    pub fn iter(&self) -> impl Iterator<Item = (usize, &T)> {
        self.0.iter().map(|(&start, (_, value))| (start, value))
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_three_ranges_behave_like_a_list() {
        let all: Vec<_> = (0..5).flat_map(|a| (a + 1..6).map(move |b| a..b)).collect();
        let holds = |a: &Range<usize>, b: &Range<usize>| a.start <= b.start && b.end <= a.end;
        for index in 0..all.len().pow(4) {
            let [a, b, c, probe] = [0, 1, 2, 3].map(|n| &all[index / all.len().pow(n) % all.len()]);
            let mut ranges = Ranges::new();
            for range in [a, b, c] {
                ranges.insert(range.clone(), range.clone(), |_, _| {});
            }
            let expected = [a, b, c].iter().any(|range| holds(range, probe));
            assert_eq!(ranges.covering(probe).is_some(), expected);
            let overlaps =
                |range: &Range<usize>| range.start < probe.end && probe.start < range.end;
            ranges.remove_overlapping(probe, |_, range| assert!(overlaps(&range)));
            assert!(ranges.iter().all(|(_, range)| !overlaps(range)));
        }
    }
}
