//! The queue in which dials on this host wait their turn.
//!
//! In an all-to-all most peers then call us before we call them, which halves the handshakes. And the
//! descriptors that handshakes have in flight count against one limit for all the user's processes.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use selvedge_protocol::handshake::Role;
use selvedge_protocol::{Fingerprint, Name};

use super::{Handshake, Step};
use crate::network::{Network, Slot};
use crate::{Events, LaneId};

/// How many are under way at once.
const AT_ONCE: usize = 4;
/// If none of them ends for this long, their peers may be stopped, and as many more start.
const PATIENCE: Duration = Duration::from_millis(500);
/// The pause after the kernel has refused descriptors doubles between these.
const PAUSES: (Duration, Duration) = (Duration::from_millis(1), Duration::from_millis(256));

#[derive(Default)]
pub(in crate::network) struct DialQueue {
    /// Each has its slot, but is not listed among the handshakes yet.
    waiting: VecDeque<(LaneId, Fingerprint)>,
    moved: Option<Instant>,
    /// When to send descriptors again. A timer for each handshake would fill the host with retries.
    retry: Option<Instant>,
    pause: Duration,
}

impl DialQueue {
    pub(super) fn find(&self, peer: Fingerprint) -> Option<LaneId> {
        self.waiting.iter().find(|(_, name)| *name == peer).map(|&(lane, _)| lane)
    }

    pub fn leave(&mut self, lane: LaneId) {
        self.waiting.retain(|&(other, _)| other != lane);
    }

    pub(super) fn is_backing_off(&self) -> bool {
        self.retry.is_some()
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.retry.or(self.moved.filter(|_| !self.waiting.is_empty()).map(|moved| moved + PATIENCE))
    }
}

impl Network {
    fn is_near(&self, name: &Name) -> bool {
        let (Name::Ip(theirs), Name::Ip(ours)) = (name, &self.settings.name) else { return true };
        theirs.ip() == ours.ip() || theirs.ip().is_loopback() || ours.ip().is_unspecified()
    }

    fn has_free_turn(&self) -> bool {
        let has_turn = |(_, handshake): &(_, &Handshake)| {
            handshake.wire.is_some()
                && handshake.target.as_ref().is_some_and(|name| self.is_near(name))
        };
        !self.dial_queue.is_backing_off()
            && self.all_handshakes().filter(has_turn).nth(AT_ONCE - 1).is_none()
    }

    pub(super) fn must_wait(&self, name: &Name) -> bool {
        self.is_near(name) && !self.has_free_turn()
    }

    pub(super) fn queue_dial(&mut self, lane: LaneId, name: &Name, handshake: Box<Handshake>) {
        self.slots[lane as usize] = Slot::Handshake(handshake);
        if self.dial_queue.waiting.is_empty() {
            let now = *self.dial_queue.moved.insert(Instant::now());
            self.note_timer(now + PATIENCE);
        }
        self.dial_queue.waiting.push_back((lane, name.fingerprint()));
    }

    /// The kernel has too many descriptors in flight.
    pub(super) fn back_off(&mut self) {
        if !self.dial_queue.is_backing_off() {
            self.dial_queue.pause = (2 * self.dial_queue.pause).clamp(PAUSES.0, PAUSES.1);
            let retry = *self.dial_queue.retry.insert(Instant::now() + self.dial_queue.pause);
            self.note_timer(retry);
        }
    }

    /// Answers go before our own terms, since each finishes a lane.
    fn resend(&mut self, events: &mut Events) {
        let is_refused =
            |(_, handshake): &(_, &Handshake)| matches!(handshake.step, Step::Resending { .. });
        while !self.dial_queue.is_backing_off() {
            let refused = self.all_handshakes().filter(is_refused);
            let Some((lane, _)) =
                refused.min_by_key(|(_, handshake)| handshake.role == Role::Dialler)
            else {
                self.dial_queue.pause /= 2;
                return;
            };
            self.step_handshake(lane, events);
        }
    }

    /// Goes on with the handshakes and dials whose turn has come.
    pub(super) fn advance_dial_queue(&mut self, events: &mut Events) {
        if self.dial_queue.retry.take_if(|retry| *retry <= Instant::now()).is_some() {
            self.resend(events);
        }
        let is_stuck =
            self.dial_queue.deadline().is_some_and(|deadline| deadline <= Instant::now());
        let mut started = 0;
        while !self.dial_queue.waiting.is_empty()
            && (is_stuck && started < AT_ONCE || self.has_free_turn())
            && let Some((lane, _)) = self.dial_queue.waiting.pop_front()
            && let Some(mut handshake) = self.take_handshake(lane)
        {
            started += 1;
            handshake.began = *self.dial_queue.moved.insert(Instant::now());
            self.handshakes.push(lane);
            let outcome = self.connect(lane, &mut handshake);
            self.settle(lane, handshake, outcome, events);
        }
    }
}
