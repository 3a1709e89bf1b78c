//! What a network does by the clock: ending stalled handshakes, and noticing silent hosts.

use std::time::{Duration, Instant};

use super::{Network, Slot};
use crate::tcp::socket;
use crate::{Events, Fault, LaneId};

/// How often lanes with unacknowledged output are looked at.
pub(super) const LANE_TIMER: Duration = Duration::from_millis(500);

impl Network {
    pub(super) fn next_timer(&self) -> Option<Instant> {
        let stream = |&lane: &LaneId| match &self.slots[lane as usize] {
            Slot::Tcp(stream) => Some(stream),
            _ => None,
        };
        let stuck = self.lane_timer.0.iter().filter_map(stream).any(|stream| stream.has_output());
        let stuck = stuck || self.carriers.iter().any(|carrier| carrier.holds_output());
        let retry = stuck.then(|| Instant::now() + Duration::from_millis(5));
        let timers = [self.lane_timer.1, self.listeners.paused_until, retry, self.next_deadline()];
        timers.into_iter().flatten().min()
    }

    pub(super) fn run_timers(&mut self, events: &mut Events) {
        let now = Instant::now();
        self.expire_handshakes(now, events);
        self.resume_listening(now, events);
        if self.lane_timer.1.is_some_and(|due| due <= now) {
            self.scratch.append(&mut self.lane_timer.0);
            while let Some(lane) = self.scratch.pop() {
                let Slot::Tcp(stream) = &mut self.slots[lane as usize] else { continue };
                if stream.is_drained() {
                    stream.listed.is_timed = false;
                } else if socket::is_silent(&stream.socket, self.settings.peer_timeout) {
                    self.take_down(lane, Fault::TimedOut, events);
                } else {
                    self.lane_timer.0.push(lane);
                }
            }
            self.lane_timer.1 = (!self.lane_timer.0.is_empty()).then(|| now + LANE_TIMER);
        }
    }
}
