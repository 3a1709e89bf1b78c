//! Making a request's frames when its turn comes, and following them until they have left.

use std::ops::ControlFlow;

use selvedge_gpu::share;
use selvedge_protocol::credit::SendMode;
use selvedge_protocol::frame::{Header, Span, flag, kind};
use selvedge_transport::{Direction, Lanes, Posting};

use super::Operations;
use super::request::{Request, Stage};
use crate::bytes::Bytes;
use crate::peer::{Body, OnSent, OutboundFrame, Peer, PeerId, Peers, Sort};
use crate::staging;

/// A longer write goes by rendezvous, since it would hold up the lane for too long as one frame.
const LONGEST_WRITE: usize = 64 << 20;

impl Operations {
    #[inline]
    pub(super) fn submit(&mut self, peers: &mut Peers<impl Lanes>, request: Request) {
        let id = request.peer;
        peers[id].accept(&request.demand, request.header.kind);
        let token = self.requests.insert(request);
        if peers[id].is_clear() {
            match self.try_direct(peers, id, token) {
                Posting::Posted(_) => return,
                Posting::Busy => {}
                Posting::Declined => {
                    if let Some(frame) = self.launch(peers, token) {
                        return self.post(peers, id, frame);
                    }
                }
            }
        }
        // A sender that never polls still makes way for itself, without a look at every send.
        if peers.queue(id, token).is_multiple_of(16) {
            self.pump(peers, id);
        }
    }

    /// [`Operations::submit`], for a message that could go at once, and of which the lane has `taken` some.
    pub(super) fn take_over(
        &mut self,
        peers: &mut Peers<impl Lanes>,
        request: Request,
        taken: usize,
    ) {
        let id = request.peer;
        peers[id].accept(&request.demand, kind::MESSAGE);
        peers[id].launch(&request.demand, false, request.demand.len);
        let token = self.requests.insert(request);
        let request = &mut self.requests[token as usize];
        let lead = std::mem::take(&mut request.lead);
        peers.take_over(id, request.first_frame(token, lead), taken);
    }

    #[inline]
    pub(super) fn post(&mut self, peers: &mut Peers<impl Lanes>, id: PeerId, frame: OutboundFrame) {
        let on_sent = peers.post(id, frame, &self.requests);
        self.note_sent(peers, on_sent);
    }

    /// Gives each peer that is behind a turn, and says whether any lane took anything.
    pub fn pump_backlog(&mut self, peers: &mut Peers<impl Lanes>) -> bool {
        let mut moved = false;
        for index in 0..peers.backlog().len() {
            moved |= self.pump(peers, peers.backlog()[index]);
        }
        peers.trim_backlog();
        moved
    }

    /// Sends what a peer's lane will take, and says whether it took anything.
    pub fn pump(&mut self, peers: &mut Peers<impl Lanes>, id: PeerId) -> bool {
        let mut moved = false;
        while peers.prepare_to_write(id) {
            if let Some(token) = peers[id].next_queued() {
                match self.try_direct(peers, id, token) {
                    Posting::Posted(_) => {
                        peers[id].pass_queued();
                        moved = true;
                        continue;
                    }
                    Posting::Busy => {}
                    Posting::Declined => {
                        self.launch(peers, token).into_iter().for_each(|it| peers[id].dequeue(it))
                    }
                }
            }
            match peers.write_next(id, &self.requests) {
                ControlFlow::Continue(on_sent) => self.note_sent(peers, on_sent),
                ControlFlow::Break(has_moved) => {
                    moved |= has_moved;
                    break;
                }
            }
            moved = true;
        }
        peers.end_turn(id, moved);
        moved
    }

    /// A frame has been taken whole.
    #[inline]
    pub fn note_sent(&mut self, peers: &mut Peers<impl Lanes>, on_sent: OnSent) {
        let (OnSent::Launched(token) | OnSent::Streamed(token)) = on_sent else { return };
        let request = &mut self.requests[token as usize];
        if !request.is_unanswered() {
            let awaits_call = on_sent == OnSent::Launched(token) && request.is_rendezvous();
            request.stage = if awaits_call { Stage::Rendezvous } else { Stage::Sent };
            if awaits_call && request.is_called_for {
                self.announced = Some(token);
            }
        } else if request.demand.is_watched && peers[request.peer].is_remote() {
            request.stage = Stage::Leaving;
            peers.await_departure(request.peer, token, None);
        } else {
            self.complete(peers, token, Ok(()));
        }
    }

    /// The last request whose bytes we must send when its peer calls for them, if it is new. Unless the peer
    /// may copy them by itself, it comes with how many requests that peer has.
    pub fn take_announced(&mut self, peers: &Peers<impl Lanes>) -> Option<(u32, Option<u32>)> {
        let token = self.announced.take()?;
        let request = self.requests.get(token as usize)?;
        Some((token, (!request.is_offered).then(|| peers[request.peer].requests())))
    }

    pub fn awaits_call(&self, token: u32) -> bool {
        self.requests.get(token as usize).is_some_and(|it| it.stage == Stage::Rendezvous)
    }

    /// Sends the acknowledgements that are due and completes the messages that have left, and says whether
    /// any had. Nothing is put off if it `is_urgent`.
    pub fn settle(&mut self, peers: &mut Peers<impl Lanes>, is_urgent: bool) -> bool {
        if peers.unsettled().is_empty() {
            return false;
        }
        peers.network().flush();
        let mut moved = false;
        for index in 0..peers.unsettled().len() {
            moved |= self.settle_peer(peers, peers.unsettled()[index], is_urgent);
        }
        peers.trim_unsettled();
        moved
    }

    pub fn settle_peer(
        &mut self,
        peers: &mut Peers<impl Lanes>,
        id: PeerId,
        is_urgent: bool,
    ) -> bool {
        let (mut settling, mut moved) = (peers.begin_settling(id, is_urgent), false);
        while let Some(token) = peers.next_departed(id, &mut settling, &self.requests) {
            self.complete(peers, token, Ok(()));
            moved = true;
        }
        moved
    }

    #[inline(always)]
    fn try_direct(&mut self, peers: &mut Peers<impl Lanes>, id: PeerId, token: u32) -> Posting {
        if peers[id].is_one_sided() {
            self.launch_direct(peers, token)
        } else if peers[id].is_stock() {
            self.screen_for_stock(peers, token)
        } else {
            Posting::Declined
        }
    }

    /// Fails a request that a stock peer cannot take. It then needs no frame, like one that was posted.
    #[inline(never)]
    fn screen_for_stock(&mut self, peers: &mut Peers<impl Lanes>, token: u32) -> Posting {
        let Request { peer, ref header, demand, .. } = self.requests[token as usize];
        let Err(error) = peers[peer].check_for_stock(header, demand.len) else {
            return Posting::Declined;
        };
        self.complete(peers, token, Err(error));
        Posting::Posted(0)
    }

    /// Makes a request's first frame, unless it has to wait.
    #[inline]
    fn launch(&mut self, peers: &mut Peers<impl Lanes>, token: u32) -> Option<OutboundFrame> {
        let request = &mut self.requests[token as usize];
        let (id, kind, len) = (request.peer, request.header.kind, request.demand.len);
        let has_room = kind == kind::MESSAGE
            && peers[id].is_eager_if_room(len)
            && !request.buffer.has_device_memory()
            && peers.network().has_room(id, len);
        let peer = &mut peers[id];
        let is_long = (request.buffer.len() >= peer.limits().direct_from.min(LONGEST_WRITE)
            || request.is_long_on_device())
            && !peer.is_stock();
        // Between GPUs on one host, a direct copy pays sooner than it does for host memory.
        let is_offered = request.buffer.len() >= staging::DIRECT_IN_BURSTS_FROM
            && request.goes_between_gpus(peer);
        let is_announced = is_offered || is_long && request.is_too_long_to_stage();
        let passes_barriers = is_long && kind == kind::WRITE && !peer.has_accesses();
        let eager_limit = match (is_announced, has_room) {
            (true, _) => 0,
            (_, true) => len,
            _ => peer.limits().eager_limit,
        };
        let lead = match peer.launch(&request.demand, passes_barriers, eager_limit) {
            SendMode::Wait => return None,
            SendMode::Eager if !(is_long && matches!(kind, kind::READ | kind::WRITE)) => {
                request.take_lead()
            }
            _ => request.make_offer(peers, token, (is_offered, self.orders_writes)),
        };
        Some(request.first_frame(token, lead))
    }
}

impl Request {
    #[inline]
    fn is_long_on_device(&self) -> bool {
        self.buffer.len() >= staging::DIRECT_FROM && self.buffer.has_device_memory()
    }

    fn is_too_long_to_stage(&self) -> bool {
        self.buffer.len() > staging::LONGEST_EAGER && self.buffer.has_device_memory()
    }

    /// Whether it is in GPU memory that is worth offering to a peer on this host.
    fn goes_between_gpus(&self, peer: &Peer) -> bool {
        let is_worth_it_sooner = || match peer.is_in_burst() {
            true => share::is_allowed(&self.buffer),
            false => {
                self.buffer.len() >= staging::DIRECT_REUSED_FROM && share::is_reused(&self.buffer)
            }
        };
        let is_awaited = self.demand.sort == Sort::Message && self.demand.is_watched;
        self.buffer.has_device_memory()
            && !peer.is_remote()
            && (self.is_long_on_device() || is_awaited && is_worth_it_sooner())
    }

    /// What goes before its buffer in a frame that makes no offer. A plain write of one span needs nothing, so
    /// its bytes are as well aligned as a message's.
    #[inline]
    pub(super) fn take_lead(&mut self) -> Bytes {
        let (lead, header) = (std::mem::take(&mut self.lead), &mut self.header);
        let is_plain = header.kind == kind::WRITE
            && header.flags == 0
            && lead.len() == Span::LEN
            && !self.buffer.is_empty();
        let Some(Span { address, key, .. }) = is_plain.then(|| Span::decode(&lead)).flatten()
        else {
            return lead;
        };
        *header = Header {
            kind: kind::PUT,
            flags: flag::ACKNOWLEDGE,
            tag: address,
            data: key,
            ..*header
        };
        Bytes::default()
    }

    #[inline]
    pub(super) fn first_frame(&mut self, token: u32, lead: Bytes) -> OutboundFrame {
        (self.stage, self.header.id) = (Stage::Sending, token);
        // A message that nobody waits for is gone once its frame has been taken.
        let is_lasting = self.demand.is_watched || !self.is_unanswered();
        let len = if self.fetches() || self.is_rendezvous() { 0 } else { self.buffer.len() };
        let body = Body::of_request(token, &self.buffer, len, is_lasting);
        OutboundFrame::new(self.header, lead, body, OnSent::Launched(token))
    }

    /// Offers its buffer to the peer if that pays, goes over to rendezvous if it must, and gives the lead
    /// of its first frame.
    fn make_offer(
        &mut self,
        peers: &mut Peers<impl Lanes>,
        token: u32,
        (is_between_gpus, is_ordered): (bool, bool),
    ) -> Bytes {
        let (id, len, is_on_device) = (self.peer, self.buffer.len(), self.is_long_on_device());
        let direction = if self.fetches() { Direction::Push } else { Direction::Pull };
        let pays = len >= peers[id].limits().direct_from || is_on_device || is_between_gpus;
        let mut offer =
            pays.then(|| peers.network().offer(id, token, &self.buffer, direction)).flatten();
        // A vendor's provider may move nothing unless it is polled.
        self.is_called_for = offer.is_none() || peers[id].limits().needs_grants;
        if offer.is_none()
            && self.demand.sort == Sort::Message
            && len > peers[id].limits().eager_limit
        {
            offer = peers.network().offer_spare(id, token, &self.buffer);
        }
        self.is_offered = offer.is_some();
        peers.note_work();
        if is_between_gpus {
            self.header.flags |= flag::ON_DEVICE;
            if len < staging::DIRECT_FROM {
                peers.await_answers(id);
            }
        }
        let prefix = peers[id].offer_prefix().filter(|_| self.is_offered);
        let (prefix, offer) =
            (prefix.as_slice().as_flattened(), offer.as_ref().map(|it| it.bytes()));
        let offer = offer.unwrap_or_default();
        if self.demand.sort == Sort::Message {
            self.header.kind = kind::RTS;
            return peers.pool().join(&[&(self.demand.len as u64).to_le_bytes(), prefix, offer]);
        }
        let longest = if is_on_device { staging::FRAME } else { LONGEST_WRITE };
        if !self.fetches() && (self.is_offered || peers[id].has_barriers() || len >= longest) {
            self.header.flags |= flag::RENDEZVOUS | (u8::from(is_ordered) * flag::ORDERED);
            self.is_barrier = is_ordered;
            if is_ordered {
                peers[id].raise_barrier();
            }
        }
        let spans = std::mem::take(&mut self.lead);
        let lead = peers.pool().join(&[&spans, prefix, offer]);
        peers.pool().give(spans);
        lead
    }
}
