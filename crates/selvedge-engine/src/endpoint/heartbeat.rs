//! Telling whether a program is polling, without taking its endpoint's lock.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// A program that makes no poll for this long is away. For shorter gaps, waking the service thread would cost
/// more than it saves.
pub(super) const GAP: Duration = Duration::from_micros(200);
/// The shortest and the longest time between looks. It grows for as long as the program is found polling,
/// which then loses about a thousandth of its core.
const PERIODS: (Duration, Duration) = (Duration::from_micros(400), Duration::from_micros(12_800));
/// With polls this far apart on average, they may have come in bursts with long gaps between.
const SPARSE: Duration = Duration::from_micros(20);

/// Counts the program's polls. Only the holder of the endpoint's lock adds to it.
#[derive(Default)]
pub(super) struct Heartbeat(AtomicU32);

impl Heartbeat {
    #[inline(always)]
    pub fn beat(&self) {
        self.0.store(self.0.load(Relaxed).wrapping_add(1), Relaxed);
    }

    pub fn count(&self) -> u32 {
        self.0.load(Relaxed)
    }
}

/// What the service thread knows of a heartbeat.
#[derive(Default)]
pub(super) struct Monitor {
    /// The count when it was last seen to have changed, and when that was.
    last: Option<(u32, Instant)>,
    /// The polls before that were sparse, so the next look is to follow soon.
    is_sparse: bool,
    /// The count had changed at the last look.
    has_polled: bool,
    period: Duration,
    /// When the worker next needs a callback for a reason of its own.
    due: Option<Instant>,
}

impl Monitor {
    /// Whether the program is away.
    pub fn look(&mut self, heartbeat: &Heartbeat, now: Instant) -> bool {
        let count = heartbeat.0.load(Relaxed);
        let (before, since) = *self.last.get_or_insert((count, now));
        let (polls, elapsed) = (count.wrapping_sub(before), now.saturating_duration_since(since));
        self.has_polled = polls > 0;
        if self.has_polled {
            (self.last, self.is_sparse) =
                (Some((count, now)), !self.is_sparse && SPARSE * polls < elapsed);
        }
        polls == 0 && elapsed >= GAP
    }

    pub fn has_polled(&self) -> bool {
        self.has_polled
    }

    /// Notes when the worker needs its next callback, and returns how soon that is or, if the program is to
    /// be `looked_at`, the next look. Looks are frequent after the service thread `has_served` in its place.
    pub fn plan(
        &mut self,
        now: Instant,
        again: Option<Duration>,
        looked_at: bool,
        has_served: bool,
    ) -> Option<Duration> {
        self.due = again.map(|again| now + again);
        self.period = if has_served { PERIODS.0 } else { self.period.max(PERIODS.0) };
        again.into_iter().chain(looked_at.then(|| self.next_look())).min()
    }

    /// How soon to look again, if the timer has come only for a look and the program is polling.
    pub fn pass(&mut self, heartbeat: &Heartbeat, now: Instant) -> Option<Duration> {
        (self.due.is_none_or(|due| due > now) && !self.look(heartbeat, now)).then_some(())?;
        self.period = (2 * self.period).clamp(PERIODS.0, PERIODS.1);
        Some(self.due.map_or(Duration::MAX, |due| due - now).min(self.next_look()))
    }

    fn next_look(&self) -> Duration {
        if self.is_sparse { GAP } else { self.period }
    }
}
