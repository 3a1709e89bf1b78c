//! Giving TCP lanes their stripes, and polling those.

use std::time::Instant;

use selvedge_memory::Buffer;

use super::Network;
use crate::{Direction, Events, LaneId};

impl Network {
    /// [`crate::OneSided::copy`], on a trunk.
    pub(super) fn copy_in_stripes(
        &mut self,
        lane: LaneId,
        token: u32,
        local: &Buffer,
        offer: &[u8],
        way: Direction,
    ) -> bool {
        let is_started = !selvedge_process::reserve::is_short()
            && self.start_handshake(|driver| driver.add_stripes(lane))
            && self.transports.stripes.copy(lane, token, local, offer, way);
        let (stripes, tcp) = self.transports.stripes_and_tcp();
        stripes.start(tcp, lane, Instant::now());
        is_started
    }

    /// Follows a poll of the TCP lanes.
    #[cold]
    pub(super) fn poll_stripes(&mut self, events: &mut Events) {
        let (stripes, tcp) = self.transports.stripes_and_tcp();
        let requests = stripes.poll(tcp, events, Instant::now());
        for (stripe, fault) in requests.ended {
            self.driver().take_down(stripe, fault);
        }
        for trunk in requests.bare {
            if !self.driver().add_stripes(trunk) {
                self.transports.stripes.decline(trunk);
            }
        }
        self.schedule.must_poll |= self.transports.stripes.is_due;
        self.transports.stripes.timer.inspect(|&due| self.poller.wake_at(due));
    }
}
