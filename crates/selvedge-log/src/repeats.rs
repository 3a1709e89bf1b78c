//! Counting a warning that repeats. There is no lock, since a thread may fork at any moment; threads
//! that race can only show a line more or fewer.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{SystemTime, UNIX_EPOCH};

/// How many different lines one site may show in a period.
const DIFFERENT: u64 = 16;
const PERIOD_SECONDS: u64 = 600;

/// What one site has said lately.
#[derive(Default)]
pub struct Repeats {
    /// When the period began, and how many lines have been raised and shown in it.
    since: AtomicU64,
    raised: AtomicU64,
    shown: AtomicU64,
    /// Lines that were raised after the last one shown, and a hash of that one.
    hidden: AtomicU64,
    last: AtomicU64,
}

impl Repeats {
    /// Of a site that has said nothing.
    pub const fn new() -> Self {
        let [since, raised, shown, hidden, last] = [const { AtomicU64::new(0) }; 5];
        Self { since, raised, shown, hidden, last }
    }

    /// If `text` is to be shown, how many lines were hidden before it.
    pub(crate) fn admit(&self, text: &str) -> Option<u64> {
        // A forked child is another process to whoever reads the log.
        let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one((std::process::id(), text));
        self.admit_at(hash, SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |t| t.as_secs()))
    }

    /// A flood shows at its 100th line, its 1,000th and so on.
    fn admit_at(&self, hash: u64, seconds: u64) -> Option<u64> {
        if seconds.abs_diff(self.since.load(Relaxed)) >= PERIOD_SECONDS {
            self.since.store(seconds, Relaxed);
            [&self.raised, &self.shown, &self.last].iter().for_each(|word| word.store(0, Relaxed));
        }
        let raised = self.raised.fetch_add(1, Relaxed) + 1;
        let is_news = hash != self.last.load(Relaxed) && self.shown.load(Relaxed) < DIFFERENT;
        if !(is_news || raised >= 100 && raised == 10_u64.pow(raised.ilog10())) {
            self.hidden.fetch_add(1, Relaxed);
            return None;
        }
        self.shown.fetch_add(1, Relaxed);
        self.last.store(hash, Relaxed);
        Some(self.hidden.swap(0, Relaxed))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_counted_whether_or_not_its_lines_differ() {
        for (hash, lines) in [((|_| 7) as fn(u64) -> u64, 1), (|index| index + 1, DIFFERENT)] {
            let site = Repeats::new();
            let shown: Vec<_> = (0..10_000).filter_map(|at| site.admit_at(hash(at), 1)).collect();
            assert_eq!(shown.len() as u64, lines + 3);
            assert_eq!(shown.iter().map(|hidden| hidden + 1).sum::<u64>(), 10_000);
            assert_eq!(site.admit_at(7, 2), None);
            assert_eq!(site.admit_at(7, 1 + PERIOD_SECONDS), Some(1));
        }
    }
}
