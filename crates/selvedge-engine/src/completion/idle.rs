//! Giving way on a crowded host. A program that polls in vain may be keeping its peer off the CPU.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use selvedge_process::clock::rough_nanos;
use selvedge_process::{Lock, service};

/// How long polling is in vain before the CPU is offered to others: usually, and when those others
/// have been seen to keep it for a whole time slice.
const USUAL_PATIENCE_NS: u64 = 40_000;
const LONGEST_PATIENCE_NS: u64 = 2_000_000;
/// A yield that takes this long has let another thread run.
const SWITCH_NS: u64 = 2_500;
const SLICE_NS: u64 = 1_000_000;
/// A thread that has not yielded for this long has been doing something else.
const ABSENCE_NS: u64 = 2_000_000_000;

thread_local! {
    /// This thread's reviews that found work, on any queue. One idle queue does not make an idle thread.
    static FRUITFUL: Cell<u32> = const { Cell::new(0) };
    static MANNER: Cell<Manner> = const { Cell::new(Manner::Usual) };
}

/// How a program polls.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Manner {
    /// It may be doing nothing else.
    Usual,
    /// It yields by itself. It knows better when to, and two yields cost it two turns.
    Yielding,
    /// It is busy with other traffic between polls. So none yields, and each that finds work is a [spell](fruitful_spells).
    Seldom,
}

/// A count that goes up now and then for as long as this thread's polls find work.
pub fn fruitful_spells() -> u32 {
    FRUITFUL.get()
}

static SHARING: Sharing = Sharing::new();

/// Whether the program takes turns on its core: it yields by itself, or our yields for it have lately let others run.
pub(crate) fn shares_its_core() -> bool {
    SHARING.holds(rough_nanos())
}

/// That verdict. It lapses, since a program that has stopped polling in vain makes no yield that could undo it.
struct Sharing {
    /// It has been given again since it was last asked for. Whoever asks reads the clock.
    is_renewed: AtomicBool,
    until: AtomicU64,
}

impl Sharing {
    const LASTS_NS: u64 = 40_000_000;

    const fn new() -> Self {
        Self { is_renewed: AtomicBool::new(false), until: AtomicU64::new(0) }
    }

    fn note(&self, is_shared: bool) {
        if self.is_renewed.load(Relaxed) != is_shared {
            self.is_renewed.store(is_shared, Relaxed);
        }
        if !is_shared {
            self.until.store(0, Relaxed);
        }
    }

    fn holds(&self, now: u64) -> bool {
        if self.is_renewed.load(Relaxed) {
            self.is_renewed.store(false, Relaxed);
            self.until.store(now.wrapping_add(Self::LASTS_NS), Relaxed);
        }
        now < self.until.load(Relaxed)
    }
}

impl Manner {
    /// Runs polls that are made in this manner.
    pub fn poll<R>(self, poll: impl FnOnce() -> R) -> R {
        if self == Self::Yielding {
            SHARING.note(true);
        }
        let before = MANNER.replace(self);
        let result = poll();
        MANNER.set(before);
        result
    }
}

/// Threads that poll at once may lose each other's notes, which only shifts a yield.
#[derive(Default)]
pub(super) struct Idle {
    /// Polls until the next review.
    countdown: AtomicU32,
    found_work: AtomicBool,
    patience: Lock<Patience>,
}

struct Patience {
    nanoseconds: u64,
    /// When polls were first seen to be in vain.
    since: Option<u64>,
    fruitful: u32,
    quiet: Option<Quiet>,
}

/// A spell without work. It is noted only before a yield or a sleep, where a few stores are lost in the cost.
#[derive(Clone, Copy)]
struct Quiet {
    since: u64,
    /// The last yield, or `None` if the thread has gone to sleep.
    polled: Option<u64>,
    fruitful: u32,
}

impl Default for Patience {
    fn default() -> Self {
        Self { nanoseconds: USUAL_PATIENCE_NS, since: None, fruitful: 0, quiet: None }
    }
}

impl Idle {
    /// Notes a poll, and may yield. Call it with no lock held.
    #[inline(always)]
    pub fn note(&self, found_work: bool) {
        if found_work {
            self.found_work.store(true, Relaxed);
        }
        match self.countdown.load(Relaxed).checked_sub(1) {
            Some(countdown) => self.countdown.store(countdown, Relaxed),
            None => self.review(),
        }
    }

    #[cold]
    fn review(&self) {
        let Some(mut patience) = self.patience.try_lock() else { return };
        let (manner, countdown) = (MANNER.get(), if patience.takes_turns() { 3 } else { 127 });
        self.countdown.store(if manner == Manner::Seldom { 0 } else { countdown }, Relaxed);
        self.count_work();
        if manner == Manner::Usual && patience.has_run_out() {
            drop(patience);
            let before = rough_nanos();
            let is_telling = service::sleeps_through(std::thread::yield_now);
            if let Some(mut patience) = self.patience.try_lock() {
                // A turn of our own thread's is no sign of a crowd.
                if is_telling {
                    patience.learn(rough_nanos().wrapping_sub(before));
                }
                patience.since = None;
                patience.note_quiet(before, true);
                SHARING.note(patience.takes_turns());
            }
        }
    }

    #[inline(always)]
    fn count_work(&self) {
        if self.found_work.load(Relaxed) {
            self.found_work.store(false, Relaxed);
            FRUITFUL.set(FRUITFUL.get().wrapping_add(1));
        }
    }

    /// Notes that a thread is about to sleep.
    pub fn note_sleep(&self) {
        self.count_work();
        if let Some(mut patience) = self.patience.try_lock() {
            patience.note_quiet(rough_nanos(), false);
        }
    }

    /// For how many rough nanoseconds polls and sleeps have found nothing, if that is known.
    pub fn quiet_for(&self) -> Option<u64> {
        let (quiet, now) = (self.patience.lock_soon()?.quiet?, rough_nanos());
        (quiet.lasts_until(now) && !self.found_work.load(Relaxed))
            .then(|| now.saturating_sub(quiet.since))
    }
}

impl Quiet {
    fn lasts_until(&self, now: u64) -> bool {
        self.polled.is_none_or(|polled| now.saturating_sub(polled) < ABSENCE_NS)
    }
}

impl Patience {
    fn takes_turns(&self) -> bool {
        self.nanoseconds < 2_000
    }

    fn note_quiet(&mut self, now: u64, is_polling: bool) {
        let fruitful = FRUITFUL.get();
        let ongoing = self.quiet.filter(|it| it.fruitful == fruitful && it.lasts_until(now));
        let since = ongoing.map_or(now, |quiet| quiet.since);
        self.quiet = Some(Quiet { since, polled: is_polling.then_some(now), fruitful });
    }

    fn has_run_out(&mut self) -> bool {
        if std::mem::replace(&mut self.fruitful, FRUITFUL.get()) != self.fruitful {
            self.since = None;
            return false;
        }
        let now = rough_nanos();
        now.wrapping_sub(*self.since.get_or_insert(now)) >= self.nanoseconds
    }

    /// Threads that hand the CPU back soon are waiting as we are, so we yield to them readily.
    fn learn(&mut self, yield_took: u64) {
        let before = self.nanoseconds;
        self.nanoseconds = match yield_took {
            ..SWITCH_NS => (2 * before + 500).min(USUAL_PATIENCE_NS.max(before / 2)),
            SWITCH_NS..SLICE_NS => before / 8,
            _ => (4 * before + 2_000).min(LONGEST_PATIENCE_NS),
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_that_a_seldom_poll_finds_counts_at_once() {
        for (manner, spells) in [(Manner::Usual, 0), (Manner::Seldom, 1)] {
            let (idle, before) = (Idle::default(), fruitful_spells());
            manner.poll(|| [false, true].map(|found_work| idle.note(found_work)));
            assert_eq!(fruitful_spells() - before, spells);
        }
    }

    #[test]
    fn a_shared_core_is_forgotten_unless_it_is_seen_again() {
        let (sharing, lasts) = (Sharing::new(), Sharing::LASTS_NS);
        sharing.note(true);
        assert_eq!([1, lasts, lasts + 1].map(|now| sharing.holds(now)), [true, true, false]);
        sharing.note(true);
        assert!(sharing.holds(2 * lasts));
        sharing.note(false);
        assert!(!sharing.holds(2 * lasts));
    }
}
