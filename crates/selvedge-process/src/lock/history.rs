//! Who has been taking a lock, and so whether a thread has earned its bias.
//!
//! Withdrawing a bias interrupts every running thread of the process, and takes up to tens of microseconds. One
//! thread that polls while another posts now and then would pay that for each operation. So a bias that the
//! program's own threads soon take from each other becomes harder to earn.

use crate::sync::STREAK;

/// A bias that has lasted for this many rough nanoseconds has paid for its withdrawal.
const WORTHWHILE_NS: u64 = 100_000_000;
/// The longest streak then takes about as long as that to poll through.
const MOST_DOUBLINGS: u8 = 12;

/// A change of bias.
#[derive(Clone, Copy)]
pub struct Event {
    /// In rough nanoseconds.
    pub at: u64,
    /// The thread is not one of ours. Those come when the program is away, and it does not wait for them.
    pub is_by_program: bool,
}

#[derive(Default)]
pub struct History {
    last: u64,
    streak: u32,
    doublings: u8,
    grant: Option<Event>,
}

impl History {
    /// Says whether `thread`, which has held the mutex once more, has earned the bias.
    pub fn note_holder(&mut self, thread: u64) -> bool {
        self.streak = if self.last == thread { self.streak + 1 } else { 1 };
        self.last = thread;
        let has_earned = self.streak >= STREAK << self.doublings;
        if has_earned {
            self.streak = 0;
        }
        has_earned
    }

    pub fn note_grant(&mut self, grant: Event) {
        self.grant = Some(grant);
    }

    pub fn note_withdrawal(&mut self, withdrawal: Event) {
        let Some(grant) = self.grant.take() else { return };
        self.doublings = if withdrawal.at.wrapping_sub(grant.at) >= WORTHWHILE_NS {
            0
        } else if grant.is_by_program && withdrawal.is_by_program {
            (self.doublings + 2).min(MOST_DOUBLINGS)
        } else {
            self.doublings.saturating_sub(1)
        };
    }
}
