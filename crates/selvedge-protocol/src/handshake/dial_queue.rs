//! The queue in which dials on this host wait their turn.
//!
//! In an all-to-all most peers then call us before we call them, which halves the handshakes. And the
//! descriptors that handshakes have in flight count against one limit for all the user's processes.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::steps::{Handshake, Step};
use super::{Driver, Handshakes, Host, Role};
use crate::{Fingerprint, LaneId, Name};

/// How many are under way at once.
const AT_ONCE: usize = 4;
/// If none of them ends for this long, their peers may be stopped, and as many more start.
const PATIENCE: Duration = Duration::from_millis(500);
/// The pause after the kernel has refused descriptors doubles between these.
const PAUSES: (Duration, Duration) = (Duration::from_millis(1), Duration::from_millis(256));

#[derive(Default)]
pub(super) struct DialQueue {
    /// Each has its handshake, which is not listed as under way yet.
    waiting: VecDeque<(LaneId, Fingerprint)>,
    moved: Option<Instant>,
    /// When to send descriptors again. A timer for each handshake would fill the host with retries.
    retry: Option<Instant>,
    pause: Duration,
}

impl DialQueue {
    pub fn find(&self, peer: Fingerprint) -> Option<LaneId> {
        self.waiting.iter().find(|(_, name)| *name == peer).map(|&(lane, _)| lane)
    }

    pub fn leave(&mut self, lane: LaneId) {
        self.waiting.retain(|&(other, _)| other != lane);
    }

    pub fn is_backing_off(&self) -> bool {
        self.retry.is_some()
    }

    /// The kernel has too many descriptors in flight. Returns when to try again.
    pub fn back_off(&mut self, now: Instant) -> Instant {
        *self.retry.get_or_insert_with(|| {
            self.pause = (2 * self.pause).clamp(PAUSES.0, PAUSES.1);
            now + self.pause
        })
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.retry.or(self.moved.filter(|_| !self.waiting.is_empty()).map(|moved| moved + PATIENCE))
    }
}

impl Handshakes {
    fn is_near(&self, name: &Name) -> bool {
        let Some((theirs, ours)) = name.address().zip(self.identity.name.address()) else {
            return true;
        };
        theirs.ip() == ours.ip() || theirs.ip().is_loopback() || ours.ip().is_unspecified()
    }

    fn has_free_turn(&self) -> bool {
        let has_turn = |dial: &&Handshake| {
            dial.step != Step::Resting && dial.target.as_ref().is_some_and(|it| self.is_near(it))
        };
        !self.dial_queue.is_backing_off()
            && self.under_way().filter(has_turn).nth(AT_ONCE - 1).is_none()
    }

    pub(super) fn must_wait(&self, name: &Name) -> bool {
        self.is_near(name) && !self.has_free_turn()
    }
}

impl<H: Host> Driver<'_, H> {
    pub(super) fn queue_dial(&mut self, handshake: Box<Handshake>, name: &Name) {
        let queue = &mut self.all.dial_queue;
        if queue.waiting.is_empty() {
            self.host.wake_at(*queue.moved.insert(self.now) + PATIENCE);
        }
        queue.waiting.push_back((handshake.lane, name.fingerprint()));
        self.all.put_back(handshake);
    }

    /// Answers go before our own terms, since each finishes a lane.
    fn resend(&mut self) {
        while !self.all.dial_queue.is_backing_off() {
            let held = self.all.under_way().filter(|it| matches!(it.step, Step::Resending(_)));
            let Some(next) = held.min_by_key(|it| it.role == Role::Dialler) else {
                self.all.dial_queue.pause /= 2;
                return;
            };
            self.step(next.lane);
        }
    }

    /// Goes on with the handshakes and dials whose turn has come.
    pub(super) fn advance_dial_queue(&mut self) {
        if self.all.dial_queue.retry.take_if(|retry| *retry <= self.now).is_some() {
            self.resend();
        }
        let is_stuck = self.all.dial_queue.deadline().is_some_and(|due| due <= self.now);
        let mut started = 0;
        while !self.all.dial_queue.waiting.is_empty()
            && (is_stuck && started < AT_ONCE || self.all.has_free_turn())
            && let Some((lane, _)) = self.all.dial_queue.waiting.pop_front()
            && let Some(mut handshake) = self.all.take(lane)
        {
            started += 1;
            handshake.began = *self.all.dial_queue.moved.insert(self.now);
            let outcome = self.connect(&mut handshake);
            self.start(handshake, outcome);
        }
    }
}
