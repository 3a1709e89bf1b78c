//! Asking for the service thread's callbacks, and what is done on the slowest of them.

use std::time::{Duration, Instant};

use selvedge_process::service::TICK;
use selvedge_transport::Lanes;

use super::{PeerId, Peers};

/// How long after frames were kept the service thread looks in. That has an idle peer let go of them, and
/// finds a reset while the program computes. The wait doubles for as long as nothing changes.
const PERIODS: (Duration, Duration) = (Duration::from_millis(500), Duration::from_secs(8));

#[derive(Default)]
pub(super) struct Timer {
    /// The service thread will come back after this long without being asked.
    interval: Option<Duration>,
    /// The peers that keep frames.
    pub journals: Vec<PeerId>,
    /// Present while it runs. The first callback after its start says when it is due.
    period: Option<Duration>,
    due: Option<Instant>,
}

impl<T: Lanes> Peers<T> {
    /// Something waits to be done, and the program may go off to compute.
    pub fn ensure_callbacks(&mut self) {
        if self.timer.interval.is_none() {
            self.timer.interval = Some(TICK);
            self.network.remind();
        }
    }

    /// Notes when the service thread will come back unasked, and returns what was noted before.
    pub fn replace_interval(&mut self, interval: Option<Duration>) -> Option<Duration> {
        std::mem::replace(&mut self.timer.interval, interval)
    }

    #[cold]
    pub(super) fn time_journal(&mut self, id: PeerId) {
        self.timer.journals.push(id);
        self.start_timer();
    }

    /// Has the service thread come within the shortest period.
    pub(super) fn start_timer(&mut self) {
        if self.timer.period.replace(PERIODS.0) != Some(PERIODS.0) {
            self.timer.due = None;
            self.network.schedule_callback(PERIODS.0);
        }
    }

    /// Does what is due by `now`, and says whether anything was.
    pub fn run_timer(&mut self, now: Instant) -> bool {
        let Some(period) = self.timer.period else { return false };
        if *self.timer.due.get_or_insert(now + period) > now {
            return false;
        }
        let (mut journals, mut has_changed) = (std::mem::take(&mut self.timer.journals), false);
        journals.retain(|&id| {
            let Some(journal) = &mut self.table[id as usize].journal else { return false };
            let (is_timed, asks) = (journal.trim(&mut self.pool), journal.has_unasked_frames());
            (journal.is_timed, journal.owes_ask) = (is_timed, asks);
            if asks {
                has_changed = true;
                self.note_unsettled(id);
            }
            is_timed
        });
        self.timer.journals.append(&mut journals);
        has_changed |= self.review_retired(true);
        let period = if has_changed { PERIODS.0 } else { (2 * period).min(PERIODS.1) };
        let is_needed = !(self.timer.journals.is_empty() && self.retired.is_empty());
        (self.timer.period, self.timer.due) = is_needed.then_some((period, now + period)).unzip();
        true
    }

    /// How long after `now` the timer next needs a callback.
    pub fn next_timer(&self, now: Instant) -> Option<Duration> {
        self.timer.due.map(|due| due - now).or(self.timer.period)
    }
}
