//! The cheapest look for work, which sees only busy rings and a carrier's input.

use selvedge_process::clock::rough_nanos;
use selvedge_process::seldom;

use super::polling::QUIET_EPOLL_NS;
use super::{Network, Slot};
use crate::Glance;

/// Glances in a row that may find a ring ready before the other links get a poll.
const STREAK: u32 = 32;

impl Network {
    #[inline(always)]
    pub(super) fn glance_at_links(&mut self) -> Glance {
        if self.pace.restless {
            return Glance::Unsure;
        }
        if let Some(shm) = &mut self.shm {
            shm.epoch = shm.epoch.wrapping_add(1);
            for (index, &link) in self.hot_rings.iter().enumerate() {
                if let Some(Slot::Shm(ring)) = self.slots.get(link as usize)
                    && let Some(kind) = ring.upcoming()
                {
                    (self.pace.streak, self.pace.rings_used) = (self.pace.streak + 1, true);
                    // One poll reads every ring that is ready: the program may yield before its next.
                    let is_last = index + 1 == self.hot_rings.len();
                    return match self.pace.streak {
                        ..STREAK if is_last || !self.is_ring_ready_after(index) => {
                            Glance::ready(link, kind)
                        }
                        _ => Glance::Unsure,
                    };
                }
            }
            if shm.doorbell().has_rung() {
                return Glance::Unsure;
            }
        }
        let Some(countdown) = self.pace.countdown.checked_sub(1) else { return Glance::Unsure };
        (self.pace.countdown, self.pace.streak) = (countdown, 0);
        if self.pace.has_remote_links() {
            seldom();
            if countdown % 16 == 0 {
                seldom();
                if self.pace.sockets > 0 && self.is_epoll_due() {
                    return Glance::Unsure;
                }
            }
            if self.pace.carried > 0 {
                // An endpoint seldom has two kinds of network hardware.
                let [carrier] = &mut self.carriers[..] else { return Glance::Unsure };
                match carrier.glance() {
                    Glance::Quiet => {}
                    Glance::Next { link, kind, .. } => return Glance::ready(link, kind),
                    _ => return Glance::Unsure,
                }
            }
        }
        self.glance_ahead()
    }

    /// Waiting for one ring would keep the others waiting, so it is done only for a sole busy one.
    #[inline(always)]
    fn glance_ahead(&mut self) -> Glance {
        if let [link] = self.hot_rings[..]
            && let Some(Slot::Shm(ring)) = self.slots.get_mut(link as usize)
            && let Some(shm) = &mut self.shm
            && let Some(kind) = ring.expect_answer(shm)
        {
            return Glance::Next { link, kind, has_come: false };
        }
        Glance::Quiet
    }

    #[cold]
    fn is_ring_ready_after(&self, index: usize) -> bool {
        let mut rest =
            self.hot_rings.iter().skip(index + 1).map(|&link| self.slots.get(link as usize));
        rest.any(|slot| matches!(slot, Some(Slot::Shm(ring)) if ring.is_readable()))
    }

    #[inline(never)]
    fn is_epoll_due(&self) -> bool {
        // Rings that are in use are worth more than sockets that have long been idle.
        let interval = if self.pace.rings_used { 8 * QUIET_EPOLL_NS } else { QUIET_EPOLL_NS };
        rough_nanos().wrapping_sub(self.pace.asked) >= interval
    }
}
