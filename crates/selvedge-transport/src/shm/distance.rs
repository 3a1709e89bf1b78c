//! Whether a lane's two cores share a cache, which can change whenever a thread is moved.
//!
//! Between those that do, a line comes so soon that claiming it early only takes it from the reader once more.

use std::sync::atomic::Ordering::Relaxed;

use selvedge_process::clock::settled_nanos;

use crate::sync::AtomicU32;

/// A line that takes longer than this has come from another chiplet or socket.
const FAR_NS: u64 = 90;
/// So many samples in a row turn a firm verdict round.
const FIRMNESS: i8 = 2;

/// Above zero, the other core is far.
#[derive(Default)]
pub(super) struct Distance(i8);

impl Distance {
    #[inline(always)]
    pub fn is_far(&self) -> bool {
        self.0 > 0
    }

    /// Times a load of `word`, if the other core has written it since it held `last`.
    ///
    /// It is compared with a word of our own, by the same code, whose first run may itself have to be fetched.
    #[inline(never)]
    pub fn sample(&mut self, word: &AtomicU32, last: u32) {
        let own = AtomicU32::new(0);
        let [_, (_, usual), (value, took)] = [&own, &own, word].map(timed_load);
        if value != last {
            self.note(took.saturating_sub(usual));
        }
    }

    fn note(&mut self, nanoseconds: u64) {
        self.0 = (self.0 + if nanoseconds > FAR_NS { 1 } else { -1 }).clamp(1 - FIRMNESS, FIRMNESS);
    }
}

#[inline(never)]
fn timed_load(word: &AtomicU32) -> (u32, u64) {
    let start = settled_nanos();
    (word.load(Relaxed), settled_nanos().wrapping_sub(start))
}

#[test]
fn one_odd_sample_changes_nothing() {
    let mut distance = Distance::default();
    let verdicts = [30, 30, 9000, 30, 200, 200, 200, 30, 200, 30, 30].map(|nanoseconds| {
        distance.note(nanoseconds);
        u8::from(distance.is_far())
    });
    assert_eq!(verdicts, [0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 0]);
}
