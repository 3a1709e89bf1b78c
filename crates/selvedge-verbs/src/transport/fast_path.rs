//! The fast path for input: a frame is read where it landed, without joining its lane's inbox.

use selvedge_memory::{Run, Source};
use selvedge_transport::{Arrivals, Fault, LaneId, Readiness, kind};

use super::batch::BATCH;
use super::buffers::NO_SLOT;
use super::device_endpoint::DeviceEndpoint;
use super::outbox::SENT;
use crate::ffi;

impl DeviceEndpoint {
    /// See [`selvedge_transport::Transport::poll_arrivals`].
    #[inline(always)]
    pub fn poll_arrivals(&mut self) -> &mut Arrivals {
        (self.batch.arrivals.departed, self.batch.arrivals.is_sole_message) = (None, false);
        if self.copied.len() | self.failing.len() | self.holding.len() | self.readable.len() != 0 {
            return self.report(|_| Readiness::Unsure);
        }
        if self.batch.has_unread() || self.batch.peek().is_some() {
            return self.report(Self::poll_ready_in_batch);
        }
        if self.batch.slot != NO_SLOT {
            self.recycle_opened();
        }
        match self.batch.refill(&self.buffers.queues) {
            Some(1..BATCH) => {}
            Some(0) => return self.report(Self::found_nothing),
            Some(_) => return self.report(Self::pass_sends),
            None => return self.report(Self::found_it_broken),
        }
        if self.take_plain_batch() { &mut self.batch.arrivals } else { self.take_other_batch() }
    }

    /// Goes through the rest of a batch, if it is of recent lanes: a receive at most, and then a plain send.
    #[inline(always)]
    fn take_plain_batch(&mut self) -> bool {
        let Self { batch, lanes, buffers, .. } = self;
        let is_receive = |first: &&ffi::Completion| first.wr_id & SENT == 0;
        let mut is_message = false;
        if let Some(first) = batch.peek().filter(is_receive) {
            let lane = lanes.recent(first.qp_num);
            let Some(kind) = lane.and_then(|(id, lane)| batch.open((id, lane), buffers)) else {
                return false;
            };
            is_message = kind == kind::MESSAGE;
        } else {
            batch.arrivals.readiness = Readiness::Quiet;
        }
        if let Some(&ffi::Completion { wr_id, status, qp_num, .. }) = batch.peek() {
            let is_sent = wr_id & SENT != 0 && status == ffi::WC_SUCCESS;
            let Some((id, lane)) = is_sent.then(|| lanes.recent(qp_num)).flatten() else {
                return false;
            };
            let next = batch.next + 1;
            if !lane.outbox.retire_plain(buffers, wr_id as u32) {
                let is_access = batch.slot == NO_SLOT && lane.outbox.is_short_access(wr_id as u32);
                if is_access {
                    batch.arrivals.readiness = Readiness::ready(id, Readiness::ACCESSED);
                }
                return is_access;
            }
            (batch.arrivals.departed, batch.next) = (Some((id, lane.outbox.confirmed())), next);
            if batch.peek().is_some() {
                return false;
            }
        }
        batch.arrivals.is_sole_message = is_message;
        true
    }

    /// Ends a poll with what `look` finds.
    #[inline(never)]
    fn report(&mut self, look: impl FnOnce(&mut Self) -> Readiness) -> &mut Arrivals {
        self.batch.arrivals.readiness = look(self);
        &mut self.batch.arrivals
    }

    /// The rest of a batch is left for later if a receive has been opened.
    #[inline(never)]
    fn take_other_batch(&mut self) -> &mut Arrivals {
        while self.batch.slot == NO_SLOT {
            if !self.hear_window() {
                return self.report(Self::pass_sends);
            }
            if self.take_plain_batch() {
                break;
            }
        }
        &mut self.batch.arrivals
    }

    /// Recycles the receive that has been opened, or leaves what is unread of it in its lane's inbox.
    pub fn put_away(&mut self) {
        if self.batch.has_unread() {
            let slot = std::mem::replace(&mut self.batch.slot, NO_SLOT);
            let unread = std::mem::replace(&mut self.batch.arrivals.input, Run::EMPTY);
            let start = (unread.address() as u64 - self.buffers.piece(slot, 0).addr) as u32;
            self.file(
                Some(self.batch.arrivals.lane),
                slot,
                start..start + unread.source().len() as u32,
            );
        } else if self.batch.slot != NO_SLOT {
            self.recycle_opened();
        }
    }

    #[inline(always)]
    fn recycle_opened(&mut self) {
        let slot = std::mem::replace(&mut self.batch.slot, NO_SLOT);
        if !self.buffers.recycle_quickly(slot) {
            self.recycle_slowly(slot);
        }
    }

    #[cold]
    #[inline(never)]
    fn recycle_slowly(&mut self, slot: u32) {
        self.buffers.recycle(slot);
        self.refill(self.batch.arrivals.lane);
    }

    fn found_nothing(&mut self) -> Readiness {
        self.idle();
        Readiness::Quiet
    }

    #[cold]
    fn found_it_broken(&mut self) -> Readiness {
        self.fail_all();
        self.found_nothing()
    }

    /// Goes on with a batch.
    fn poll_ready_in_batch(&mut self) -> Readiness {
        if let Some([kind]) = self.batch.arrivals.input.source().first() {
            return Readiness::ready(self.batch.arrivals.lane, kind);
        }
        self.put_away();
        self.pass_sends()
    }

    /// The same, with no receive open.
    #[inline(never)]
    fn pass_sends(&mut self) -> Readiness {
        if let Some(&ffi::Completion {
            wr_id: request @ SENT..,
            status: ffi::WC_SUCCESS,
            qp_num,
            ..
        }) = self.batch.peek()
            && let Some((id, lane)) = self.lanes.with_number(qp_num)
            && lane.outbox.is_short_access(request as u32)
        {
            return Readiness::ready(id, Readiness::ACCESSED);
        }
        self.retire_rest()
    }

    /// Acts on the completions that come next, if they are of this lane's short accesses. Says how many accesses
    /// have then completed.
    #[inline(always)]
    pub fn retire_accesses(&mut self, id: LaneId) -> Option<u32> {
        let (outbox, mut count) = (&mut self.lanes.get(id)?.outbox, None);
        while let Some(&ffi::Completion {
            wr_id: request @ SENT..,
            status: ffi::WC_SUCCESS,
            qp_num,
            ..
        }) = self.batch.peek()
            && qp_num == outbox.pair.number()
            && outbox.is_short_access(request as u32)
        {
            self.batch.next += 1;
            count = Some(outbox.retire_short_access(&mut self.buffers, request as u32));
        }
        count
    }

    #[inline(never)]
    fn retire_rest(&mut self) -> Readiness {
        match self.retire_sends() {
            Readiness::Quiet if !self.copied.is_empty() => Readiness::Unsure,
            found => found,
        }
    }

    /// Acts on the sends' completions that come next, and opens whatever follows them.
    #[inline(always)]
    fn retire_sends(&mut self) -> Readiness {
        while let Some(&ffi::Completion { wr_id, status, qp_num, .. }) = self.batch.peek() {
            if wr_id & SENT != 0 && status == ffi::WC_SUCCESS {
                self.batch.next += 1;
                self.sent(qp_num, wr_id);
            } else if let Some(ready) = self.open_next() {
                return ready;
            } else if !self.hear_window() {
                return Readiness::Unsure;
            }
        }
        Readiness::Quiet
    }

    /// If the next completion brings flags of a lane's window, acts on them and returns true. What is left
    /// of it, if anything, is plain input.
    #[inline(never)]
    pub fn hear_window(&mut self) -> bool {
        let Some(&ffi::Completion { wr_id, status, qp_num, byte_len, wc_flags, imm_data, .. }) =
            self.batch.peek()
        else {
            return false;
        };
        if status != ffi::WC_SUCCESS || wr_id & SENT != 0 || wc_flags & ffi::WC_WITH_IMM == 0 {
            return false;
        }
        let plain = ffi::Completion { wr_id, qp_num, byte_len, ..Default::default() };
        self.batch.replace(plain);
        let Some((id, lane)) = self.lanes.with_number(qp_num).filter(|(_, it)| !it.drops_input)
        else {
            return true;
        };
        lane.outbox.window.hear(u32::from_be(imm_data));
        if lane.outbox.window.owes {
            // An answer vouches for the receives that have been read.
            self.buffers.post_spent(None);
        }
        self.batch.next += usize::from(byte_len == 0);
        if byte_len == 0 && !self.buffers.pass_over(wr_id as u32, &lane.outbox.pair) {
            self.fail(id, Fault::System(libc::EIO));
        }
        self.send(id, |lane, buffers| lane.outbox.advance(buffers));
        true
    }

    #[inline(always)]
    fn open_next(&mut self) -> Option<Readiness> {
        let (id, lane) = self.lanes.with_number(self.batch.peek()?.qp_num)?;
        self.batch.open((id, lane), &self.buffers).map(|kind| Readiness::ready(id, kind))
    }

    /// See [`selvedge_transport::Transport::arrived`].
    #[inline(always)]
    pub fn arrived(&mut self, id: LaneId, passed: usize) -> Source<'_> {
        let unread = self.batch.arrivals.input.source().len();
        if unread == 0 || self.batch.arrivals.lane != id {
            return self.arrived_in_inbox(id, passed);
        }
        if passed < unread {
            self.batch.arrivals.input = self.batch.arrivals.input.skip(passed);
            return self.batch.arrivals.input.source();
        }
        self.open_after(id)
    }

    #[inline(never)]
    fn open_after(&mut self, id: LaneId) -> Source<'_> {
        self.batch.arrivals.input = Run::EMPTY;
        self.recycle_opened();
        match self.retire_sends() {
            Readiness::Next { lane, .. } if lane == id => self.batch.arrivals.input.source(),
            _ => Source::EMPTY,
        }
    }

    #[inline(never)]
    fn arrived_in_inbox(&mut self, id: LaneId, passed: usize) -> Source<'_> {
        if let Some(lane) = self.lanes.get(id).filter(|_| passed > 0) {
            lane.inbox.pass(&mut self.buffers, passed);
            self.refill(id);
        }
        self.lanes.get(id).map_or(Source::EMPTY, |lane| lane.inbox.unread(&self.buffers))
    }
}
