//! The cheapest check for work, which sees only busy rings and a carrier's input.

use selvedge_process::clock::rough_nanos;
use selvedge_process::cold_path;

use super::polling::QUIET_EPOLL_NS;
use super::{Network, Slot};
use crate::Readiness;

/// Calls in a row that may find a ring ready before the other lanes get a poll.
const STREAK: u32 = 32;

impl Network {
    #[inline(always)]
    pub(super) fn poll_ready_lanes(&mut self) -> Readiness {
        if self.schedule.restless {
            return Readiness::Unsure;
        }
        if let Some(shm) = &mut self.shm {
            shm.epoch = shm.epoch.wrapping_add(1);
            for (index, &lane) in self.hot_rings.iter().enumerate() {
                if let Some(Slot::Shm(ring)) = self.slots.get(lane as usize)
                    && let Some(kind) = ring.upcoming()
                {
                    (self.schedule.streak, self.schedule.rings_used) =
                        (self.schedule.streak + 1, true);
                    // One poll reads every ring that is ready: the program may yield before its next.
                    let is_last = index + 1 == self.hot_rings.len();
                    return match self.schedule.streak {
                        ..STREAK if is_last || !self.is_ring_ready_after(index) => {
                            Readiness::ready(lane, kind)
                        }
                        _ => Readiness::Unsure,
                    };
                }
            }
            if shm.doorbell().has_rung() {
                return Readiness::Unsure;
            }
        }
        let Some(countdown) = self.schedule.countdown.checked_sub(1) else {
            return Readiness::Unsure;
        };
        (self.schedule.countdown, self.schedule.streak) = (countdown, 0);
        if self.schedule.has_remote_lanes() {
            cold_path();
            if countdown % 16 == 0 {
                cold_path();
                if self.schedule.sockets > 0 && self.is_epoll_due() {
                    return Readiness::Unsure;
                }
            }
            if self.schedule.carried > 0 {
                // An endpoint seldom has two kinds of network hardware.
                let [carrier] = &mut self.carriers[..] else { return Readiness::Unsure };
                match carrier.poll_ready() {
                    Readiness::Quiet => {}
                    Readiness::Next { lane, kind, .. } => return Readiness::ready(lane, kind),
                    _ => return Readiness::Unsure,
                }
            }
        }
        self.predict_ready()
    }

    /// Waiting for one ring would keep the others waiting, so it is done only for a sole busy one.
    #[inline(always)]
    fn predict_ready(&mut self) -> Readiness {
        if let [lane] = self.hot_rings[..]
            && let Some(Slot::Shm(ring)) = self.slots.get_mut(lane as usize)
            && let Some(shm) = &mut self.shm
            && let Some(kind) = ring.expect_answer(shm)
        {
            return Readiness::Next { lane, kind, has_come: false };
        }
        Readiness::Quiet
    }

    #[cold]
    fn is_ring_ready_after(&self, index: usize) -> bool {
        let mut rest =
            self.hot_rings.iter().skip(index + 1).map(|&lane| self.slots.get(lane as usize));
        rest.any(|slot| matches!(slot, Some(Slot::Shm(ring)) if ring.is_readable()))
    }

    #[inline(never)]
    fn is_epoll_due(&self) -> bool {
        // Rings that are in use are worth more than sockets that have long been idle.
        let interval = if self.schedule.rings_used { 8 * QUIET_EPOLL_NS } else { QUIET_EPOLL_NS };
        rough_nanos().wrapping_sub(self.schedule.asked) >= interval
    }
}
