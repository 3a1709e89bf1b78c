//! How fast a stripe is, going by its answers, and how much it may be asked for.

use std::time::{Duration, Instant};

/// The bytes that may be unanswered grow by each answer's, between these. So a rail that only starts
/// quickly is never far behind.
const WINDOWS: (usize, usize) = (64 << 10, 8 << 20);
/// What is left of an answer's weight after the next.
const MEMORY: f64 = 0.875;

pub(super) struct Pace {
    /// What it has lately carried, and how long that took.
    bytes: f64,
    seconds: f64,
    /// Since when the oldest piece has been the oldest.
    since: Instant,
    /// The bytes that are unanswered.
    pub backlog: usize,
    pub window: usize,
}

impl Pace {
    pub fn new(now: Instant) -> Self {
        Self { bytes: WINDOWS.0 as f64, seconds: 1e-3, since: now, backlog: 0, window: WINDOWS.0 }
    }

    pub fn note_request(&mut self, len: usize, now: Instant) {
        if self.backlog == 0 {
            self.since = now;
        }
        self.backlog += len;
    }

    /// A piece that was refused tells nothing of the rail.
    pub fn note_answer(&mut self, len: usize, is_carried: bool, now: Instant) {
        let took = now - std::mem::replace(&mut self.since, now);
        self.backlog -= len;
        if is_carried {
            // Answers that are read together count as one.
            let kept = if took.is_zero() { 1.0 } else { MEMORY };
            self.bytes = kept * self.bytes + len as f64;
            self.seconds = kept * self.seconds + took.as_secs_f64();
            self.window = (self.window + len).min(WINDOWS.1);
        }
    }

    /// This much of the wait was not the rail's doing.
    pub fn excuse(&mut self, pause: Duration, now: Instant) {
        self.since = now.min(self.since + pause);
    }

    /// Bytes a second. It falls for as long as the `oldest` piece, of that length, is overdue.
    pub fn rate(&self, oldest: Option<usize>, now: Instant) -> f64 {
        let waited = (now - self.since).as_secs_f64();
        let at_best = oldest.map(|len| (self.bytes + len as f64) / (self.seconds + waited));
        (self.bytes / self.seconds).min(at_best.unwrap_or(f64::MAX))
    }
}
