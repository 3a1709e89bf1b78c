//! Finding input cheaply: busy rings are polled, and idle ones are parked behind the doorbell.

use std::time::{Duration, Instant};

use super::{Lane, Shm};
use crate::{Event, Events, LaneId, Readiness};

/// Calls in a row that may find a ring ready before the other lanes get a poll.
const STREAK: u32 = 32;
/// With more polled rings than this, going to sleep leaves the idle ones to the doorbell.
const HOT_RINGS_ASLEEP: usize = 8;
/// By then a frame has shown whose writer did not see that its ring had just been parked.
const RECHECK: Duration = Duration::from_micros(200);
/// Nothing tells of the end of a GPU's copy, so the service thread looks for a program that does not.
const GPU_LOOK: Duration = Duration::from_millis(1);

impl Shm {
    /// Has a lane's ring polled.
    pub(super) fn activate(&mut self, id: LaneId) {
        let Some(lane) = self.lanes.get_mut(id) else { return };
        lane.set_parked(false);
        if !std::mem::replace(&mut lane.hot, true) {
            // As with TCP, what an endpoint sent to itself comes first.
            self.hot.insert(if lane.is_own { 0 } else { self.hot.len() }, id);
        }
    }

    #[inline(always)]
    pub(super) fn find_ready_ring(&mut self) -> Readiness {
        let Some(common) = &mut self.common else { return Readiness::Quiet };
        common.epoch = common.epoch.wrapping_add(1);
        for (index, &id) in self.hot.iter().enumerate() {
            if let Some(lane) = self.lanes.get(id)
                && let Some(kind) = lane.upcoming()
            {
                (self.streak, self.in_use) = (self.streak + 1, true);
                // One poll reads every ring that is ready: the program may yield before its next.
                let is_last = index + 1 == self.hot.len();
                return match self.streak {
                    ..STREAK if is_last || !self.is_ready_after(index) => {
                        Readiness::ready(id, kind)
                    }
                    _ => Readiness::Unsure,
                };
            }
        }
        self.streak = 0;
        if common.pool.doorbell().has_rung() { Readiness::Unsure } else { Readiness::Quiet }
    }

    #[cold]
    fn is_ready_after(&self, index: usize) -> bool {
        let mut rest = self.hot.iter().skip(index + 1).filter_map(|&id| self.lanes.get(id));
        rest.any(|lane| lane.is_readable())
    }

    /// The answer that is about to come, when nothing else has. Waiting for one ring would keep the others
    /// waiting, so it is done only for a sole busy one.
    #[inline(always)]
    pub fn predict_ready(&mut self) -> Option<Readiness> {
        let [id] = self.hot[..] else { return None };
        let (lane, common) = self.lane(id)?;
        Some(Readiness::Next { lane: id, kind: lane.expect_answer(common)?, has_come: false })
    }

    #[inline(always)]
    pub(super) fn poll_rings(&mut self, events: &mut Events) {
        (self.streak, self.is_busy) = (0, false);
        if self.common.as_ref().is_some_and(|common| common.pool.doorbell().has_rung()) {
            self.answer_doorbell();
        }
        let Some(common) = &mut self.common else { return };
        common.epoch = common.epoch.wrapping_add(1);
        for &id in &self.hot {
            let Some(lane) = self.lanes.get_mut(id) else { continue };
            if lane.has_copies() {
                lane.advance_copies(common, id, events);
            }
            self.is_busy |= lane.has_copies() | lane.hung_up;
            if lane.is_readable() | lane.hung_up {
                events.push_back(Event::Readable(id));
            }
        }
    }

    #[cold]
    fn answer_doorbell(&mut self) {
        if let Some(common) = &self.common {
            common.pool.doorbell().answer(self.lanes.bound() as usize, &mut self.rung);
        }
        while let Some(id) = self.rung.pop() {
            self.activate(id);
        }
    }

    pub(super) fn next_look_at_gpu(&self) -> Option<Instant> {
        let is_driving = |&id: &LaneId| self.lanes.get(id).is_some_and(Lane::is_driving_gpu);
        self.hot.iter().any(is_driving).then(|| Instant::now() + GPU_LOOK)
    }

    /// Parks idle rings, and looks at one lane in turn.
    pub(super) fn sweep_rings(&mut self, is_forced: bool) {
        let Some(common) = &mut self.common else { return };
        if std::mem::take(&mut self.is_asleep) {
            common.pool.doorbell().wake_up();
        }
        self.recheck.take_if(|due| *due <= Instant::now());
        // The last ring stays hot: polling it costs no more than polling the doorbell.
        let mut others = self.hot.len().saturating_sub(1);
        self.hot.retain(|&id| match self.lanes.get_mut(id) {
            Some(lane) if others > 0 && !is_forced && !lane.hung_up => {
                lane.hot = !lane.park_if_idle();
                others -= usize::from(!lane.hot);
                lane.hot
            }
            _ => true,
        });
        self.swept = (self.swept + 1) % self.lanes.bound().max(1);
        if let Some(lane) = self.lanes.get_mut(self.swept) {
            lane.reclaim(common);
            if !lane.hot && lane.is_readable() {
                self.activate(self.swept);
            }
        }
    }

    pub(super) fn fall_asleep(&mut self) -> bool {
        let Some(common) = &self.common else { return true };
        self.is_asleep = true;
        let is_news = self.lanes.iter_mut().fold(false, |any, lane| lane.ask_to_be_woken() | any);
        if is_news && !common.may_sleep {
            self.recheck = Some(Instant::now() + RECHECK);
        }
        common.pool.doorbell().fall_asleep();
        let is_quiet =
            self.lanes.iter_mut().fold(true, |is_quiet, lane| lane.can_sleep() & is_quiet);
        // A program that sleeps between messages never polls long enough for a sweep to do this.
        if self.hot.len() > HOT_RINGS_ASLEEP {
            self.hot.retain(|&id| {
                self.lanes.get_mut(id).is_some_and(|lane| {
                    lane.hot = lane.is_readable() || lane.has_copies() || lane.hung_up;
                    lane.hot
                })
            });
        }
        is_quiet && !common.pool.doorbell().has_rung()
    }
}
