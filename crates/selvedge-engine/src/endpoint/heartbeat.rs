//! Telling whether a program is polling, without taking its endpoint's lock.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::{Duration, Instant};

use selvedge_process::clock::rough_nanos;

use crate::completion::shares_its_core;

/// A program that makes no poll for this long is away. For shorter gaps, waking the service thread would cost
/// more than it saves.
const GAP: Duration = Duration::from_micros(200);
/// The shortest and the longest time between looks. It grows for as long as the program is found polling.
/// One that leaves just after a look is missed at the next but one.
const PERIODS: (Duration, Duration) = (Duration::from_micros(400), Duration::from_micros(6_400));
/// With polls this far apart on average, they may have come in bursts with long gaps between.
const SPARSE: Duration = Duration::from_micros(20);
/// A program checks the time once in so many polls, and [puts off](Monitor::put_off) a look once in so many
/// rough nanoseconds. Those are a half to a whole of a true one, so that comes well within the longest period.
const PUTTING_OFF: (u32, u64) = (128, 4_000_000);
/// After standing in has been in vain so many times in a row, it waits for the longest period.
const IN_VAIN: u8 = 4;
/// A program that posts a byte in every so many nanoseconds is doing little else.
const POSTING_NS: u128 = 4;

/// How many times as long [`GAP`] and [`SPARSE`] are for a program that spends most of its time waiting for its turn on a core.
fn crowding() -> u32 {
    if shares_its_core() { 10 } else { 1 }
}

/// [`GAP`], for this program.
pub(super) fn gap() -> Duration {
    GAP * crowding()
}

fn are_sparse(polls: u32, elapsed: Duration) -> bool {
    SPARSE * crowding() * polls < elapsed
}

/// What the program shows of itself. Only the holder of the endpoint's lock writes it.
pub(super) struct Heartbeat {
    polls: AtomicU32,
    /// Their count when it last got ready to block.
    slept_at: AtomicU32,
    /// When it last tried to put off a look, in rough nanoseconds.
    put_off_at: AtomicU64,
}

impl Heartbeat {
    pub fn new() -> Self {
        Self { polls: 0.into(), slept_at: u32::MAX.into(), put_off_at: 0.into() }
    }

    /// Counts a poll. Now and then it says to ask [`Heartbeat::is_time_to_put_off`].
    #[inline(always)]
    pub fn beat(&self) -> bool {
        let count = self.count().wrapping_add(1);
        self.polls.store(count, Relaxed);
        count.is_multiple_of(PUTTING_OFF.0)
    }

    pub fn is_time_to_put_off(&self) -> bool {
        let now = rough_nanos();
        let is_time = now.wrapping_sub(self.put_off_at.load(Relaxed)) > PUTTING_OFF.1;
        if is_time {
            self.put_off_at.store(now, Relaxed);
        }
        is_time
    }

    pub fn note_sleep(&self) {
        self.slept_at.store(self.count(), Relaxed);
    }

    #[inline(always)]
    pub fn count(&self) -> u32 {
        self.polls.load(Relaxed)
    }
}

/// What a program does in the library other than polling.
#[derive(Clone, Copy, Default)]
pub(super) struct Activity {
    /// It has made many calls in quick succession.
    pub has_returned: bool,
    /// The bytes of its long operations that the calls have moved or queued.
    pub posted: usize,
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
    /// The program's last call was to get ready to block, so input will wake it. It is given the longest period,
    /// and no more, since it need not have blocked after all.
    is_asleep: bool,
    /// See [`Monitor::look_closely`].
    looked_closely: Option<Instant>,
    /// See [`IN_VAIN`].
    in_vain: u8,
    /// Looks are planned, at this period.
    is_looking: bool,
    period: Duration,
    /// When the worker next needs a callback for a reason of its own.
    due: Option<Instant>,
}

impl Monitor {
    /// Whether the program is away.
    pub fn look(&mut self, heartbeat: &Heartbeat, now: Instant) -> bool {
        let count = heartbeat.count();
        let (before, since) = *self.last.get_or_insert((count, now));
        let (polls, elapsed) = (count.wrapping_sub(before), now.saturating_duration_since(since));
        self.has_polled = polls > 0;
        if self.has_polled {
            (self.last, self.is_sparse) =
                (Some((count, now)), !self.is_sparse && are_sparse(polls, elapsed));
        }
        self.is_asleep = heartbeat.slept_at.load(Relaxed) == count;
        polls == 0 && elapsed >= if self.is_asleep { PERIODS.1 } else { gap() }
    }

    /// The same under the endpoint's lock, which tells of its `activity` since the last such look. A burst of long
    /// operations leaves it no time to poll, and standing in would only take its core.
    pub fn look_closely(
        &mut self,
        heartbeat: &Heartbeat,
        activity: Activity,
        was_away: bool,
        now: Instant,
    ) -> bool {
        let since = self.looked_closely.replace(now).unwrap_or(now);
        let is_busy = activity.has_returned
            || POSTING_NS * activity.posted as u128
                > now.saturating_duration_since(since).as_nanos();
        let seems_away = self.look(heartbeat, now) || was_away;
        if seems_away && is_busy {
            (self.last, self.is_sparse) = (Some((heartbeat.count(), now)), true);
        }
        seems_away && !is_busy
    }

    /// Learns whether standing in `was_needed`. If it seldom is, the looks that lead to it become rare.
    pub fn review_worth(&mut self, was_needed: bool) {
        self.in_vain = if was_needed { 0 } else { IN_VAIN.min(self.in_vain + 1) };
        if self.in_vain == IN_VAIN {
            (self.period, self.is_sparse) = (PERIODS.1, false);
        }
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
        (self.due, self.is_looking) = (again.map(|again| now + again), looked_at);
        self.period = if has_served { PERIODS.0 } else { self.period.max(PERIODS.0) };
        again.into_iter().chain(looked_at.then(|| self.next_look())).min()
    }

    /// How soon to look again, if the timer has come only for a look and the program is polling. So is one that
    /// `is_inside` a call: moving a long message takes as long as a gap.
    pub fn pass(
        &mut self,
        heartbeat: &Heartbeat,
        is_inside: bool,
        now: Instant,
    ) -> Option<Duration> {
        self.due.is_none_or(|due| due > now).then_some(())?;
        if is_inside {
            (self.last, self.is_sparse) = (Some((heartbeat.count(), now)), false);
        }
        (!self.look(heartbeat, now)).then_some(())?;
        self.lengthen_period();
        Some(self.next_callback(now))
    }

    /// A look that a program makes at itself, since the service thread's would take its core for longer. It gives
    /// the time to the next callback, unless the polls have not been steady and that is to stay as it is.
    pub fn put_off(&mut self, heartbeat: &Heartbeat, now: Instant) -> Option<Duration> {
        let (before, since) = self.last?;
        let polls = heartbeat.count().wrapping_sub(before);
        let is_steady = self.period == PERIODS.1
            && !self.is_sparse
            && !are_sparse(polls, now.saturating_duration_since(since));
        (self.is_looking && is_steady).then(|| {
            self.look(heartbeat, now);
            self.next_callback(now)
        })
    }

    fn next_callback(&self, now: Instant) -> Duration {
        let own = self.due.map_or(Duration::MAX, |due| due.saturating_duration_since(now));
        own.min(self.next_look())
    }

    /// A look has found nothing to stand in for.
    pub fn slow_down(&mut self) {
        self.is_sparse = false;
        self.lengthen_period();
    }

    fn lengthen_period(&mut self) {
        self.period = (2 * self.period).clamp(PERIODS.0, PERIODS.1);
    }

    fn next_look(&self) -> Duration {
        match (self.is_asleep, self.is_sparse) {
            (true, _) => PERIODS.1,
            (_, true) => gap(),
            _ => self.period,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after_a_poll() -> (Heartbeat, Monitor, Instant) {
        let (heartbeat, mut monitor, now) = (Heartbeat::new(), Monitor::default(), Instant::now());
        heartbeat.beat();
        assert!(!monitor.look(&heartbeat, now));
        (heartbeat, monitor, now)
    }

    #[test]
    fn a_program_in_a_long_call_is_not_away_until_it_has_left() {
        let (heartbeat, mut monitor, start) = after_a_poll();
        assert!(monitor.pass(&heartbeat, true, start + 10 * GAP).is_some());
        assert!(monitor.pass(&heartbeat, false, start + 12 * GAP).is_none());
    }

    #[test]
    fn one_that_leaves_at_any_moment_is_missed_within_13_ms() {
        let step = Duration::from_micros(5);
        for polls in (10_000..14_000).step_by(37) {
            let (heartbeat, mut monitor, start) = after_a_poll();
            let (left, mut look) = (start + polls * step, start);
            while let Some(pause) = monitor.pass(&heartbeat, false, look) {
                let next = look + pause;
                let polling = next.min(left).saturating_duration_since(look);
                (0..polling.as_micros()).for_each(|_| _ = heartbeat.beat());
                look = next;
            }
            assert!(look > left && look - left <= Duration::from_millis(13), "{:?}", look - left);
        }
    }

    /// After `polls` in the longest period, at which the service thread has been `looking` or not.
    fn put_off(polls: u32, is_looking: bool, own: Option<Duration>) -> Option<Duration> {
        let (heartbeat, mut monitor, start) = after_a_poll();
        (0..5).for_each(|_| monitor.slow_down());
        monitor.plan(start, own, is_looking, false);
        (0..polls).for_each(|_| _ = heartbeat.beat());
        monitor.put_off(&heartbeat, start + PERIODS.1 / 2)
    }

    #[test]
    fn steady_polls_put_off_a_look_but_no_other_callback() {
        assert_eq!(put_off(1000, true, None), Some(PERIODS.1));
        assert_eq!(put_off(1000, true, Some(PERIODS.1)), Some(PERIODS.1 / 2));
        assert_eq!(put_off(10, true, None), None);
        assert_eq!(put_off(1000, false, None), None);
    }

    #[test]
    fn looks_are_rare_while_standing_in_is_in_vain() {
        let (_, mut monitor, now) = after_a_poll();
        let mut next_look = |was_needed| {
            monitor.plan(now, None, true, true);
            monitor.review_worth(was_needed);
            monitor.plan(now, None, true, false)
        };
        let looks = [false, false, false, false, false, true, false].map(&mut next_look);
        let [short, long] = [PERIODS.0, PERIODS.1].map(Some);
        assert_eq!(looks, [short, short, short, long, long, short, short]);
    }

    #[test]
    fn one_that_only_posts_is_away_unless_that_fills_its_time() {
        for (len, was_away, is_away) in
            [(1 << 20, false, false), (1 << 20, true, false), (16 << 10, false, true)]
        {
            let (heartbeat, mut monitor, start) = after_a_poll();
            let mut activity = Activity::default();
            assert!(!monitor.look_closely(&heartbeat, activity, false, start));
            activity.posted = len;
            let later = start + 5 * GAP;
            assert_eq!(monitor.look_closely(&heartbeat, activity, was_away, later), is_away);
            // It is missed as soon as one that had polled.
            assert!(is_away || monitor.plan(later, None, true, false) == Some(GAP));
            assert!(monitor.look_closely(&heartbeat, Activity::default(), false, later + GAP));
        }
    }

    #[test]
    fn one_that_got_ready_to_block_is_away_only_after_the_longest_period() {
        let (heartbeat, mut monitor, start) = after_a_poll();
        heartbeat.note_sleep();
        assert_eq!(monitor.pass(&heartbeat, false, start + 10 * GAP), Some(PERIODS.1));
        assert!(monitor.look(&heartbeat, start + PERIODS.1));
    }
}
