//! Getting frames onto a lane, in order, when it has room, and taking their memory back from them.
//!
//! Answers to the peer never wait for a request of ours, so two endpoints cannot block each other.

use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::task::Poll;

use selvedge_memory::Target;
use selvedge_protocol::frame::{Header, Status, flag, kind};
use selvedge_transport::Lanes;

use super::state::Phase;
use super::{Body, Buffers, OnSent, OutboundFrame, Peer, PeerId, Peers};
use crate::Result;
use crate::bytes::Bytes;
use crate::region::Lease;

/// Memory for the queues of peers that are behind. The others hold none.
pub(super) struct SpareQueues(Vec<(VecDeque<OutboundFrame>, VecDeque<u32>)>);

impl SpareQueues {
    const MOST: usize = 64;

    pub fn new() -> Self {
        let mut spares = Vec::with_capacity(Self::MOST);
        spares.push((VecDeque::with_capacity(8), VecDeque::with_capacity(64)));
        Self(spares)
    }

    fn lend(&mut self, peer: &mut Peer) {
        if !peer.has_backlog() {
            (peer.frames, peer.order.queued) = self.0.pop().unwrap_or_default();
        }
    }

    fn take_back(&mut self, peer: &mut Peer) {
        let (mut frames, queued) =
            (std::mem::take(&mut peer.frames), std::mem::take(&mut peer.order.queued));
        if self.0.len() < Self::MOST {
            frames.shrink_to(1024);
            self.0.push((frames, queued));
        }
    }
}

/// What a peer's request is owed when it ends.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Owed {
    /// `DONE`, for a message.
    Receipt,
    /// An answer, until which it counts as being served.
    #[default]
    Answer,
    /// `DONE` if it has failed, and otherwise nothing.
    Refusal,
}

impl Peer {
    /// [`Lanes::start_short`], for a peer that is open and has no queued frames.
    #[inline(always)]
    pub fn start_short(
        &mut self,
        (network, id): (&mut impl Lanes, PeerId),
        header: &Header,
        fill: impl FnOnce(Target<'_>),
    ) -> bool {
        match &mut self.journal {
            None => network.start_short(id, header, fill),
            Some(journal) => {
                selvedge_process::cold_path();
                journal.start_short::<false>((network, id), header, fill).is_some()
            }
        }
    }
}

impl<T: Lanes> Peers<T> {
    /// Sends a frame that has no payload.
    #[inline]
    pub fn signal(&mut self, id: PeerId, header: Header) {
        self.signal_and(id, header, OnSent::Nothing);
    }

    /// Ends the peer's `request`.
    #[inline]
    pub fn answer(&mut self, id: PeerId, request: u32, status: Status, owed: Owed) {
        let done = Header::done(request, status);
        match owed {
            Owed::Receipt => self.signal(id, done),
            Owed::Answer => self.signal_and(id, done, OnSent::Answered),
            Owed::Refusal if status == Status::Done => {}
            Owed::Refusal => self.signal(id, Header { flags: flag::UNASKED, ..done }),
        }
    }

    #[inline]
    fn signal_and(&mut self, id: PeerId, header: Header, on_sent: OnSent) {
        let peer = &mut self.table[id as usize];
        let may_start = (peer.frames.is_empty() || peer.is_stock()) && peer.phase == Phase::Open;
        if may_start && peer.start_short((&mut self.network, id), &header, |_| ()) {
            peer.serving -= u32::from(on_sent == OnSent::Answered);
        } else {
            let frame = OutboundFrame::new(header, Bytes::default(), Body::default(), on_sent);
            self.post(id, frame, &());
        }
    }

    /// Whether a lane that has declined a frame of `len` bytes may have done so for lack of room, and now has more.
    #[cold]
    pub fn await_room_for(&mut self, id: PeerId, len: usize) -> bool {
        !self[id].is_remote() && (self.network.has_room(id, len) || self.network.await_room(id))
    }

    /// Sends a frame or queues it. If all of it has gone, this returns what its request must be told.
    #[inline]
    pub fn post(
        &mut self,
        id: PeerId,
        mut frame: OutboundFrame,
        requests: &impl Buffers,
    ) -> OnSent {
        if self[id].frames.is_empty() && self[id].phase == Phase::Open {
            while self.offer(id, &mut frame, requests) {
                if !frame.next_chunk() {
                    return self.sent(id, frame);
                }
            }
        }
        self.note_backlog(id);
        self[id].frames.push_back(frame);
        OnSent::Nothing
    }

    /// Queues the first frame of a request, of which the lane has `taken` some already.
    pub fn take_over(&mut self, id: PeerId, frame: OutboundFrame, taken: usize) {
        self.note_backlog(id);
        self[id].frames.push_back(OutboundFrame { taken: Some(taken), ..frame });
    }

    /// Has a request wait for its turn, and returns how many do.
    pub fn queue(&mut self, id: PeerId, token: u32) -> usize {
        self.note_backlog(id);
        self[id].order.queued.push_back(token);
        self[id].order.queued.len()
    }

    /// Gives a lane what it will take of the current frame of a run, and says whether that was the rest.
    #[inline]
    fn offer(&mut self, id: PeerId, frame: &mut OutboundFrame, requests: &impl Buffers) -> bool {
        if frame.body.is_on_device {
            self.stage_ahead(id, frame, requests);
        }
        let offered = match &self[id].journal {
            Some(journal) if journal.keeps && frame.taken.is_none() => {
                self.offer_and_keep(id, frame, requests)
            }
            _ => frame.offer_to(&mut self.network, id, requests),
        };
        // The protocol cannot take back bytes that were promised, so the peer must go.
        offered.inspect_err(|error| self.doom(id, error.into_fault())).unwrap_or(false)
    }

    /// Has the GPU bring a frame's bytes, and those that will follow while it is being written.
    #[cold]
    fn stage_ahead(&mut self, id: PeerId, frame: &mut OutboundFrame, requests: &impl Buffers) {
        frame.stage(requests, false);
        match self[id].frames.front_mut() {
            Some(next) => next.stage(requests, false),
            None => frame.stage(requests, true),
        }
    }

    /// Call before anything is put in a peer's queues.
    pub(super) fn note_backlog(&mut self, id: PeerId) {
        let peer = &mut self.table[id as usize];
        (peer.is_clear, self.has_work) = (false, true);
        // A peer gets a turn when its lane comes up, and needs no callbacks until then.
        if peer.has_lane() && !std::mem::replace(&mut peer.in_backlog, true) {
            self.spare_queues.lend(peer);
            self.backlog.push(id);
            self.ensure_callbacks();
        }
    }

    /// The peers that are waiting for a turn at writing.
    pub fn backlog(&self) -> &[PeerId] {
        &self.backlog
    }

    /// Whether a frame that could go waits for its bytes to come from a GPU.
    pub fn is_staging(&self) -> bool {
        let is_staging = |frame: &OutboundFrame| frame.staged.is_coming();
        self.backlog.iter().any(|&id| {
            self[id].phase == Phase::Open && self[id].frames.front().is_some_and(is_staging)
        })
    }

    /// Call once each has had its turn.
    pub fn trim_backlog(&mut self) {
        self.backlog.retain(|&id| {
            let peer = &mut self.table[id as usize];
            peer.in_backlog = peer.has_backlog();
            if !peer.in_backlog {
                self.spare_queues.take_back(peer);
            }
            peer.in_backlog
        });
    }

    /// Whether numbered frames can be written. It sends the others that are due.
    pub fn prepare_to_write(&mut self, id: PeerId) -> bool {
        let peer = &self[id];
        if peer.phase == Phase::Open && peer.journal.as_ref().is_some_and(|it| it.is_ack_due()) {
            self.send_acknowledgements(id);
        }
        self[id].phase == Phase::Open
    }

    /// Writes the first queued frame, and goes on with what its request must be told. Or it breaks, with
    /// whether the lane took anything.
    pub fn write_next(&mut self, id: PeerId, requests: &impl Buffers) -> ControlFlow<bool, OnSent> {
        let Some(mut frame) = self[id].frames.pop_front() else { return ControlFlow::Break(false) };
        let before = frame.taken;
        if self.offer(id, &mut frame, requests) {
            return ControlFlow::Continue(self.pass_frame(id, frame));
        }
        let has_moved = frame.taken != before;
        self[id].frames.push_front(frame);
        ControlFlow::Break(has_moved)
    }

    /// Ends a peer's turn at writing.
    pub fn end_turn(&mut self, id: PeerId, has_moved: bool) {
        self[id].order.has_moved |= has_moved;
        self.stall.end_if(has_moved);
        match self[id].has_backlog() {
            true => self.note_backlog(id),
            false => self[id].review_clearance(),
        }
    }

    /// Goes on from a frame that was first in a peer's queue, and has been taken.
    #[inline]
    pub(super) fn pass_frame(&mut self, id: PeerId, mut frame: OutboundFrame) -> OnSent {
        match (frame.next_chunk(), frame.on_sent) {
            (false, _) => return self.sent(id, frame),
            // The parts of one read must stay in order.
            (true, OnSent::Read { last: false }) => self[id].frames.push_front(frame),
            // Stock takes a reply as one frame.
            (true, _) if self[id].is_stock() => self[id].frames.push_front(frame),
            (true, _) => self[id].frames.push_back(frame),
        }
        OnSent::Nothing
    }

    #[inline]
    fn sent(&mut self, id: PeerId, frame: OutboundFrame) -> OnSent {
        self.pool.give(frame.lead);
        let peer = &mut self[id];
        match frame.on_sent {
            OnSent::Nothing | OnSent::Streamed(_) | OnSent::Read { last: false } => {}
            OnSent::Launched(_) => peer.order.is_launching = false,
            OnSent::Answered | OnSent::Read { last: true } => {
                peer.serving -= 1;
                frame.counter.inspect(|counter| counter.count());
            }
            OnSent::Resent(token) => peer.journal.iter_mut().for_each(|it| it.repay(token)),
            OnSent::Relaunched(token) => self.await_departure(id, token, None),
        }
        frame.on_sent
    }

    /// Makes sure that no frame needs the buffer of a request that `is_abandoned`. Those that have been
    /// promised go from a copy. It returns the requests whose bytes the peer had asked for and will not get,
    /// and whether it has finished. If not, it is to be called again once the peer has let go.
    pub fn release_buffers(
        &mut self,
        id: PeerId,
        requests: &impl Buffers,
        is_abandoned: impl Fn(u32) -> bool,
    ) -> Result<(Vec<u32>, bool)> {
        let is_theirs = |frame: &OutboundFrame| frame.on_sent.request().is_some_and(&is_abandoned);
        self.await_downloads(id, is_theirs);
        let (peer, mut cut_short, mut copied) =
            (&mut self.table[id as usize], Vec::new(), Ok(true));
        peer.frames.retain_mut(|frame| {
            if !is_theirs(frame) {
                return true;
            }
            if let OnSent::Streamed(token) = frame.on_sent {
                frame.on_sent = OnSent::Nothing;
                cut_short.push(token);
                if frame.taken.is_none() {
                    return false;
                }
            }
            copied =
                copied.and_then(|all| frame.detach(requests, &mut self.pool).map(|it| it && all));
            true
        });
        let mut is_copied = copied?;
        if let Some(journal) = &mut peer.journal {
            let mut copy = || journal.copy_loan(requests, &mut self.pool, &is_abandoned);
            is_copied &= loop {
                match copy()? {
                    Poll::Ready(Some(_)) => {}
                    outcome => break outcome.is_ready(),
                }
            };
        }
        if !is_copied {
            self.await_downloads(id, is_theirs);
            self.put_off(id);
        }
        Ok((cut_short, is_copied && self.have_landed(id)))
    }

    /// Keeps a peer from letting go until the GPU has read what it is reading for the frames that `is_wanted`.
    pub fn await_downloads(&mut self, id: PeerId, is_wanted: impl Fn(&OutboundFrame) -> bool) {
        let Some(peer) = self.table.get_mut(id as usize) else { return };
        let frames = peer.frames.iter_mut().filter(|frame| is_wanted(frame));
        let kept = peer.journal.iter_mut().flat_map(|journal| journal.landings());
        let landings: Vec<_> =
            frames.flat_map(|frame| frame.staged.landings()).chain(kept).collect();
        self.await_landings(id, landings);
    }

    /// Fails the reads that are being answered from a region which is closing.
    pub fn release_region(&mut self, region: &Arc<Lease>) {
        let waiting = self.backlog.iter().chain(&self.suspended).copied();
        for id in waiting.filter(|&id| self[id].serving > 0).collect::<Vec<_>>() {
            while let Some(frame) = self[id].frames.iter().find(|frame| frame.body.is_in(region)) {
                if let Err(error) = self.break_off_read(id, frame.header.id) {
                    self.doom(id, error.into_fault());
                    break;
                }
            }
        }
    }

    /// Fails the peer's `read`, unless its last frame has been begun or it has failed already.
    pub(super) fn break_off_read(&mut self, id: PeerId, read: u32) -> Result {
        self.await_downloads(id, |frame| frame.header.id == read);
        let (frames, mut is_unanswered) = (&mut self.table[id as usize].frames, false);
        let mut is_part = |frame: &OutboundFrame| {
            let OnSent::Read { last } = frame.on_sent else { return false };
            is_unanswered |= last && frame.header.id == read;
            frame.header.id == read
        };
        // A frame that has been begun must be finished, so it gets a copy of its bytes.
        if let Some(begun) = frames.front_mut()
            && (begun.taken.is_some() || begun.header.kind == kind::REST)
            && is_part(begun)
        {
            if begun.body.is_on_device
                && begun.body.len > 0
                && begun.staged.bytes_so_far().is_none()
            {
                // It is the rest of a cut frame, so the peer is waiting for this many bytes.
                begun.header.flags &= !flag::LAST;
                begun.lead = self.pool.zeroes(begun.header.len as usize)?;
            } else {
                begun.detach(&(), &mut self.pool)?;
            }
            (begun.body, begun.staged, begun.counter) = Default::default();
            if begun.header.has(flag::LAST) {
                begun.on_sent = OnSent::Answered;
                return Ok(());
            }
            begun.on_sent = OnSent::Nothing;
        }
        frames.retain(|frame| !is_part(frame));
        if is_unanswered {
            self.answer(id, read, Status::Denied, Owed::Answer);
        }
        Ok(())
    }
}
