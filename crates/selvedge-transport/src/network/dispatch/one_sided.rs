//! Direct copies, accesses and grants.

use selvedge_memory::{Buffer, Target};
use selvedge_process::cold_path;
use selvedge_protocol::frame::Span;

use super::{Dispatch, Kind, Slot};
use crate::network::Network;
use crate::tcp::Stock;
use crate::{Access, Aftermath, Direction, LaneId, Offer, OneSided, Posting, Rights};

impl OneSided for Network {
    fn offer(
        &mut self,
        lane: LaneId,
        token: u32,
        buffer: &Buffer,
        way: Direction,
    ) -> Option<Offer> {
        self.schedule.must_poll = true;
        if self.transports.stripes.is_trunk(lane) {
            return self.transports.stripes.offer(lane, token, buffer, way);
        }
        if self.transports.twins.is_trunk(lane) {
            return self.offer_in_halves(lane, token, buffer, way);
        }
        dispatch!(self.transports, lane, |it| it.offer(lane, token, buffer, way), None)
    }

    fn offer_spare(&mut self, lane: LaneId, token: u32, buffer: &Buffer) -> Option<Offer> {
        self.schedule.must_poll = true;
        dispatch!(self.transports, lane, |it| it.offer_spare(lane, token, buffer), None)
    }

    fn withdraw(&mut self, lane: LaneId, token: u32) {
        let Dispatch { stripes, twins, adapters, .. } = &mut self.transports;
        if twins.is_trunk(lane) {
            return twins.withdraw(adapters, lane, token);
        }
        stripes.withdraw(lane, token);
        dispatch!(self.transports, lane, |it| it.withdraw(lane, token), ())
    }

    fn revoke(&mut self, lane: LaneId) -> bool {
        self.transports.stripes.revoke(lane);
        dispatch!(self.transports, lane, |it| it.revoke(lane), true)
    }

    fn copy(
        &mut self,
        lane: LaneId,
        token: u32,
        local: &Buffer,
        offer: &[u8],
        way: Direction,
    ) -> bool {
        self.schedule.must_poll = true;
        if self.transports.stripes.is_trunk(lane) {
            return self.copy_in_stripes(lane, token, local, offer, way);
        }
        let Dispatch { twins, adapters, .. } = &mut self.transports;
        if twins.is_trunk(lane) {
            return twins.copy(adapters, (lane, token), local, offer, way).is_some();
        }
        dispatch!(self.transports, lane, |it| it.copy(lane, token, local, offer, way), false)
    }

    fn cancel(&mut self, lane: LaneId, token: u32) {
        let Dispatch { stripes, twins, adapters, .. } = &mut self.transports;
        stripes.cancel(lane, token);
        twins.cancel(adapters, lane, token);
        dispatch!(self.transports, lane, |it| it.cancel(lane, token), ())
    }

    fn has_let_go(&mut self, lane: LaneId) -> bool {
        let Dispatch { shm, twins, adapters, .. } = &mut self.transports;
        shm.has_let_go(lane)
            && adapters.iter_mut().all(|(_, adapter)| adapter.has_let_go(lane))
            && twins.have_let_go(adapters, lane)
    }

    fn is_one_sided(&mut self, lane: LaneId, key: Option<u64>) -> bool {
        dispatch!(remote self.transports, lane, |it| it.is_one_sided(lane, key), false)
    }

    #[inline(always)]
    fn access(&mut self, lane: LaneId, access: &Access<'_>) -> Posting {
        dispatch!(remote self.transports, lane, |it| it.access(lane, access), Posting::Busy)
    }

    #[inline(always)]
    fn accessed(&mut self, lane: LaneId) -> Option<u32> {
        dispatch!(remote self.transports, lane, |it| it.accessed(lane), None)
    }

    fn recall_accesses(&mut self, lane: LaneId) {
        dispatch!(remote self.transports, lane, |it| it.recall_accesses(lane), ())
    }

    fn aftermath(&mut self, lane: LaneId) -> Option<Aftermath> {
        self.transports.adapters.iter_mut().find_map(|(_, adapter)| adapter.aftermath(lane))
    }

    fn wants_grant(&mut self, lane: LaneId, key: u64) -> bool {
        self.transports.adapter(lane).is_some_and(|it| it.wants_grant(lane, key))
    }

    fn expose(&mut self, lane: LaneId, key: u64, buffer: &Buffer, rights: Rights) -> Option<Offer> {
        self.transports.adapter(lane)?.expose(lane, key, buffer, rights)
    }

    fn take_grant(&mut self, lane: LaneId, region: Span, grant: &[u8]) {
        self.transports.adapter(lane).into_iter().for_each(|it| it.take_grant(lane, region, grant));
    }

    fn drop_grant(&mut self, lane: LaneId, key: u64) -> bool {
        self.transports.adapter(lane).is_none_or(|it| it.drop_grant(lane, key))
    }

    fn conceal(&mut self, key: u64) {
        self.transports.adapters.iter_mut().for_each(|(_, adapter)| adapter.conceal(key));
    }

    fn grant(&mut self, lane: LaneId, buffer: &Buffer) -> Option<Offer> {
        dispatch!(self.transports, lane, |it| it.grant(lane, buffer), None)
    }

    fn read_granted(
        &mut self,
        lane: LaneId,
        grant: &[u8],
        offset: u64,
        target: Target<'_>,
    ) -> bool {
        dispatch!(self.transports, lane, |it| it.read_granted(lane, grant, offset, target), false)
    }
}
