//! Dials on this host take turns.
//!
//! In an all-to-all most peers then call us before we call them, which halves the handshakes. And the
//! descriptors that handshakes have in flight count against one limit for all the user's processes.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use selvedge_protocol::handshake::Role;
use selvedge_protocol::{Fingerprint, Name};

use super::{Meeting, Step};
use crate::network::{Network, Slot};
use crate::{Events, LinkId};

/// How many are under way at once.
const AT_ONCE: usize = 4;
/// If none of them ends for this long, their peers may be stopped, and as many more start.
const PATIENCE: Duration = Duration::from_millis(500);
/// The pause after the kernel has refused descriptors doubles between these.
const PAUSES: (Duration, Duration) = (Duration::from_millis(1), Duration::from_millis(256));

#[derive(Default)]
pub(in crate::network) struct Turns {
    /// Each has its slot, but is not listed among the meetings yet.
    waiting: VecDeque<(LinkId, Fingerprint)>,
    moved: Option<Instant>,
    /// When to send descriptors again. A timer for each handshake would fill the host with retries.
    retry: Option<Instant>,
    pause: Duration,
}

impl Turns {
    pub(super) fn find(&self, peer: Fingerprint) -> Option<LinkId> {
        self.waiting.iter().find(|(_, name)| *name == peer).map(|&(link, _)| link)
    }

    pub fn leave(&mut self, link: LinkId) {
        self.waiting.retain(|&(other, _)| other != link);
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
        let has_turn = |(_, meeting): &(_, &Meeting)| {
            meeting.wire.is_some() && meeting.target.as_ref().is_some_and(|name| self.is_near(name))
        };
        !self.turns.is_backing_off()
            && self.all_meetings().filter(has_turn).nth(AT_ONCE - 1).is_none()
    }

    pub(super) fn must_wait(&self, name: &Name) -> bool {
        self.is_near(name) && !self.has_free_turn()
    }

    pub(super) fn await_turn(&mut self, link: LinkId, name: &Name, meeting: Box<Meeting>) {
        self.slots[link as usize] = Slot::Meeting(meeting);
        if self.turns.waiting.is_empty() {
            let now = *self.turns.moved.insert(Instant::now());
            self.note_timer(now + PATIENCE);
        }
        self.turns.waiting.push_back((link, name.fingerprint()));
    }

    /// The kernel has too many descriptors in flight.
    pub(super) fn back_off(&mut self) {
        if !self.turns.is_backing_off() {
            self.turns.pause = (2 * self.turns.pause).clamp(PAUSES.0, PAUSES.1);
            let retry = *self.turns.retry.insert(Instant::now() + self.turns.pause);
            self.note_timer(retry);
        }
    }

    /// Answers go before our own terms, since each finishes a link.
    fn resend(&mut self, events: &mut Events) {
        let is_refused =
            |(_, meeting): &(_, &Meeting)| matches!(meeting.step, Step::Resending { .. });
        while !self.turns.is_backing_off() {
            let refused = self.all_meetings().filter(is_refused);
            let Some((link, _)) = refused.min_by_key(|(_, meeting)| meeting.role == Role::Dialler)
            else {
                self.turns.pause /= 2;
                return;
            };
            self.step_meeting(link, events);
        }
    }

    /// Goes on with the handshakes and dials whose turn has come.
    pub(super) fn take_turns(&mut self, events: &mut Events) {
        if self.turns.retry.take_if(|retry| *retry <= Instant::now()).is_some() {
            self.resend(events);
        }
        let is_stuck = self.turns.deadline().is_some_and(|deadline| deadline <= Instant::now());
        let mut started = 0;
        while !self.turns.waiting.is_empty()
            && (is_stuck && started < AT_ONCE || self.has_free_turn())
            && let Some((link, _)) = self.turns.waiting.pop_front()
            && let Some(mut meeting) = self.take_meeting(link)
        {
            started += 1;
            meeting.began = *self.turns.moved.insert(Instant::now());
            self.meetings.push(link);
            let outcome = self.connect(link, &mut meeting);
            self.settle(link, meeting, outcome, events);
        }
    }
}
