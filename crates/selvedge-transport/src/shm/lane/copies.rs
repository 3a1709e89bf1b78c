//! A lane's part in direct copies, and its closing.

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use selvedge_memory::{Buffer, Target};

use super::Lane;
use crate::shm::Common;
use crate::shm::direct::{Boards, Direct};
use crate::shm::placement::Placement;
use crate::{Direction, Events, LaneId, Offer};

/// Below this size, one of a burst of payloads gets a direct copy only between near cores, with a quick kernel.
const STREAM_BELOW: usize = 256 << 10;

impl Lane {
    fn split(&mut self) -> (&mut Direct, Boards<'_>) {
        let boards = Boards { ours: &self.writer.ring().board, theirs: &self.reader.ring().board };
        (&mut self.direct, boards)
    }

    #[inline(always)]
    pub fn has_copies(&self) -> bool {
        self.direct.is_busy()
    }

    pub fn is_driving_gpu(&self) -> bool {
        self.direct.is_driving_gpu
    }

    #[inline(never)]
    pub fn advance_copies(&mut self, common: &Common, lane: LaneId, events: &mut Events) {
        let cells = self.reader.count();
        let (direct, boards) = self.split();
        direct.drive(boards, cells, events);
        // A service thread shares its core with a program that computes, and could keep the peer waiting for a time slice.
        if !common.pool.doorbell().is_away() {
            direct.help(&common.direct, lane, boards);
        }
    }

    pub fn offer(
        &mut self,
        common: &mut Common,
        ids: (LaneId, u32),
        buffer: &Buffer,
        direction: Direction,
    ) -> Option<Offer> {
        let is_burst = self.predictor.note_offer(self.reader.count());
        if is_burst
            && buffer.len() < STREAM_BELOW
            && !buffer.has_device_memory()
            && !common.direct.is_forced()
        {
            let placement = Placement::of(self.pieces, self.writer.reader_prefers_memory());
            if placement.in_memory || placement.is_trial || !common.direct.pays_in_bursts() {
                return None;
            }
            self.pieces = self.pieces.wrapping_add(1);
        }
        self.direct.offer((&mut common.direct, &self.socket), ids, buffer, (direction, false))
    }

    pub fn offer_spare(
        &mut self,
        common: &mut Common,
        ids: (LaneId, u32),
        buffer: &Buffer,
    ) -> Option<Offer> {
        (common.direct.is_allowed() && !buffer.has_device_memory()).then_some(())?;
        self.direct.offer((&mut common.direct, &self.socket), ids, buffer, (Direction::Pull, true))
    }

    pub fn withdraw(&mut self, common: &mut Common, token: u32) {
        self.direct.withdraw(&mut common.direct, token);
    }

    pub fn copy(
        &mut self,
        common: &Common,
        token: u32,
        local: &Buffer,
        offer: &[u8],
        direction: Direction,
    ) -> bool {
        let boards = Boards { ours: &self.writer.ring().board, theirs: &self.reader.ring().board };
        self.direct.copy((&common.direct, boards, &self.socket), token, local, offer, direction)
    }

    pub fn grant(&mut self, buffer: &Buffer) -> Option<Offer> {
        self.direct.grant(buffer)
    }

    pub fn read_granted(&mut self, grant: &[u8], offset: u64, target: Target<'_>) -> bool {
        self.peer_pool.doorbell().is_away() && {
            self.writer.look();
            let is_next = self.writer.has_consumed(self.writer.count());
            let (direct, boards) = self.split();
            is_next && direct.read_granted(boards, grant, offset, target)
        }
    }

    pub fn revoke(&mut self) {
        let (direct, boards) = self.split();
        direct.revoke(boards);
    }

    pub fn cancel(&mut self, token: u32) {
        let (direct, boards) = self.split();
        direct.cancel(boards, token);
    }

    pub fn has_let_go(&mut self) -> bool {
        let boards = Boards { ours: &self.writer.ring().board, theirs: &self.reader.ring().board };
        self.direct.has_let_go(boards, || {
            let mut hang_up = [PollFd::new(&self.socket, PollFlags::RDHUP)];
            poll(&mut hang_up, Some(&Timespec::default())) != Ok(1)
        })
    }

    /// Blocks that a living peer may yet read are never reused, or it could take new bytes for old.
    pub fn close(&mut self, common: &mut Common, lane: LaneId) {
        let (direct, boards) = self.split();
        direct.close(&mut common.direct, lane, boards);
        if self.hung_up {
            self.leases.forfeit(&mut common.pool);
        } else {
            self.leases.reclaim(&mut common.pool, &mut self.writer);
        }
    }
}
