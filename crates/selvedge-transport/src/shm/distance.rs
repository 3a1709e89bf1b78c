//! Whether a lane's two cores share a cache, which can change whenever a thread is moved.
//!
//! Between those that do, a line comes so soon that claiming it early only takes it from the reader once more.

use selvedge_process::clock::settled_nanos;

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

    /// Times `look`, which loads a word and says whether the other core has written it since the last.
    #[inline(never)]
    pub fn sample(&mut self, look: impl FnOnce() -> bool) {
        let (before, start) = (settled_nanos(), settled_nanos());
        if look() {
            let took = settled_nanos().wrapping_sub(start);
            self.note(took.saturating_sub(start.wrapping_sub(before)));
        }
    }

    fn note(&mut self, nanoseconds: u64) {
        self.0 = (self.0 + if nanoseconds > FAR_NS { 1 } else { -1 }).clamp(1 - FIRMNESS, FIRMNESS);
    }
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
