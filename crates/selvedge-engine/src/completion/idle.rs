//! Giving way on a crowded host. A program that polls in vain may be keeping its peer off the CPU.

use std::cell::Cell;

use selvedge_process::clock::rough_nanos;

/// How long polling is in vain before the CPU is offered to others: usually, and when those others
/// have been seen to keep it for a whole time slice.
const USUAL_PATIENCE_NS: u64 = 40_000;
const LONGEST_PATIENCE_NS: u64 = 2_000_000;
/// A yield that takes this long has let another thread run.
const SWITCH_NS: u64 = 2_500;
const SLICE_NS: u64 = 1_000_000;

thread_local! {
    /// This thread's polls that found work, on any queue. One idle queue does not make an idle thread.
    static FRUITFUL: Cell<u32> = const { Cell::new(0) };
}

pub(super) struct Idle {
    /// Vain polls until the clock is next read, and how many that starts from.
    countdown: u32,
    stride: u32,
    since: Option<u64>,
    patience: u64,
    fruitful: u32,
}

impl Default for Idle {
    fn default() -> Self {
        Self { countdown: 64, stride: 64, since: None, patience: USUAL_PATIENCE_NS, fruitful: 0 }
    }
}

impl Idle {
    /// Notes a poll, and says whether to yield now.
    #[inline(always)]
    pub fn should_yield(&mut self, found_work: bool) -> bool {
        if found_work {
            (self.countdown, self.since) = (self.stride, None);
            FRUITFUL.set(FRUITFUL.get().wrapping_add(1));
            return false;
        }
        self.countdown -= 1;
        self.countdown == 0 && self.has_lost_patience()
    }

    #[cold]
    fn has_lost_patience(&mut self) -> bool {
        self.countdown = self.stride;
        if std::mem::replace(&mut self.fruitful, FRUITFUL.get()) != self.fruitful {
            self.since = None;
            return false;
        }
        let now = rough_nanos();
        now.wrapping_sub(*self.since.get_or_insert(now)) >= self.patience
    }

    /// Yields, and returns how long that took.
    #[cold]
    pub fn give_way() -> u64 {
        let before = rough_nanos();
        std::thread::yield_now();
        rough_nanos().wrapping_sub(before)
    }

    /// Threads that hand the CPU back soon are waiting as we are, so we yield to them readily.
    #[cold]
    pub fn learn(&mut self, took: u64) {
        self.patience = match took {
            ..SWITCH_NS => (2 * self.patience + 500).min(USUAL_PATIENCE_NS.max(self.patience / 2)),
            SWITCH_NS..SLICE_NS => self.patience / 8,
            _ => (4 * self.patience + 2_000).min(LONGEST_PATIENCE_NS),
        };
        self.stride = if self.patience < 2_000 { 4 } else { 64 };
        (self.countdown, self.since) = (self.stride, None);
    }
}
