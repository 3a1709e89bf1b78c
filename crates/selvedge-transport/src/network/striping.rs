//! Giving lanes their stripes, and polling those.

use std::time::Instant;

use selvedge_memory::Buffer;

use super::Network;
use super::dispatch::Dispatch;
use crate::stripe::Twins;
use crate::{Direction, Events, LaneId, Offer};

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
        let Dispatch { stripes, tcp, .. } = &mut self.transports;
        stripes.start(tcp, lane, Instant::now());
        is_started
    }

    /// [`crate::OneSided::offer`], on an adapter that has a twin.
    pub(super) fn offer_in_halves(
        &mut self,
        lane: LaneId,
        token: u32,
        buffer: &Buffer,
        way: Direction,
    ) -> Option<Offer> {
        if Twins::would_split(buffer) && !selvedge_process::reserve::is_short() {
            self.driver().add_stripes(lane);
            if !self.handshakes.opening().is_empty() {
                self.schedule.force_poll();
            }
        }
        let Dispatch { twins, adapters, .. } = &mut self.transports;
        twins.offer(adapters, (lane, token), buffer, way)
    }

    /// Polls the adapters while they have stripes.
    #[cold]
    pub(super) fn poll_twins(&mut self, events: &mut Events) {
        let Dispatch { twins, adapters, .. } = &mut self.transports;
        for (stripe, fault) in twins.poll(adapters, events) {
            self.driver().take_down(stripe, fault);
        }
        self.schedule.must_poll |= self.transports.twins.is_due();
    }

    /// Follows a poll of the TCP lanes.
    #[cold]
    pub(super) fn poll_stripes(&mut self, events: &mut Events) {
        let Dispatch { stripes, tcp, .. } = &mut self.transports;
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
