//! Requests that an adapter carries out with no frame, and what becomes of them when their lane breaks.

use selvedge_memory::{Run, Target};
use selvedge_protocol::atomic::{Datatype, Operation};
use selvedge_protocol::frame::{self, Granting, Header, Span, flag, kind};
use selvedge_transport::{Access, Fault, LaneLimits, Lanes, Posting, Update, Work};

use super::request::{Request, Stage};
use super::{Operations, Short};
use crate::bytes::BufferPool;
use crate::peer::{Brief, Demand, Fate, Owner, PeerId, Peers, Sort};
use crate::{CONTEXT_SHIFT, Completion, CompletionBatch, Error, INJECT_SIZE, flags};

/// So that it fits in one frame, if it must go again.
const LONGEST: usize = 1 << 30;

impl Request {
    /// The one that the general path would have made.
    fn of_brief(id: PeerId, brief: &Brief, is_watched: bool) -> Self {
        let &Brief { sender, context, asked, kind: completion, detail, span, word, result } = brief;
        let (len, fetches) = (span.len as usize, completion & flags::READ != 0);
        let operation = frame::Access::decode(detail).map(|detail| detail.operation);
        let (kind, flags, brought) = match (completion & flags::ATOMIC != 0, fetches) {
            (false, false) => (kind::WRITE, 0, len),
            (false, true) => (kind::READ, 0, 0),
            _ if operation == Some(Operation::Read as u8) => (kind::ATOMIC, flag::FETCH, 0),
            _ => (kind::ATOMIC, u8::from(fetches) * flag::FETCH, len),
        };
        let is_copied = !fetches && asked & flags::INJECT != 0;
        let demand = Demand { sort: Sort::OneSided, len, asked, is_copied, is_watched };
        let header = Header { kind, flags, tag: detail, ..Header::default() };
        Self {
            stage: Stage::Direct,
            // So few bytes take nothing from a pool.
            lead: BufferPool::default().join(&[&span.encode(), &word.to_ne_bytes()[..brought]]),
            buffer: result.into(),
            ..Self::new((id, sender), header, demand, (context, completion))
        }
    }

    /// What an adapter would have to do for it, if it is of one range of host memory and needs nothing more.
    #[inline(always)]
    fn as_access(&self) -> Option<Access<'_>> {
        let (len, detail) = (self.demand.len, frame::Access::decode(self.header.tag)?);
        let is_plain = self.demand.sort == Sort::OneSided
            && detail.spans == 1
            && !self.header.has(flag::DATA)
            && (1..=LONGEST).contains(&len);
        let Span { address, key, .. } = Span::decode(&self.lead).filter(|_| is_plain)?;
        let copied = &self.lead[Span::LEN..];
        let work = match self.header.kind {
            kind::WRITE if copied.is_empty() => Work::Write(self.buffer.as_source()?),
            kind::WRITE => Work::Write(copied.into()),
            kind::READ => Work::Read(self.buffer.first_target(len)?),
            _ => {
                let old =
                    if self.fetches() { self.buffer.first_target(len)? } else { Target::EMPTY };
                let operation = Operation::from_number(detail.operation.into())?;
                let datatype = Datatype::from_number(detail.datatype.into())?;
                Work::Update(update_for((operation, datatype), copied).filter(|_| len == 8)?, old)
            }
        };
        Some(Access { address, key, descriptor: self.descriptor, work })
    }
}

/// `arrays` has the operand, and then what it is compared with.
#[inline(always)]
fn update_for((operation, datatype): (Operation, Datatype), arrays: &[u8]) -> Option<Update> {
    let word = |at: usize| Some(u64::from_ne_bytes(*arrays.get(at..)?.first_chunk()?));
    match operation {
        _ if !datatype.is_adapter_word() => None,
        Operation::Sum => word(0).map(Update::Add),
        Operation::Read => Some(Update::Add(0)),
        Operation::SwapIfEqual => Some(Update::Swap { compare: word(8)?, new: word(0)? }),
        _ => None,
    }
}

impl Operations {
    /// Has the adapter carry out a request whose turn it is.
    #[inline(never)]
    pub(super) fn launch_direct(&mut self, peers: &mut Peers<impl Lanes>, token: u32) -> Posting {
        let request = &mut self.requests[token as usize];
        let Some(access) = request.as_access() else { return Posting::Declined };
        let (id, Demand { len, asked, .. }, key) = (request.peer, request.demand, access.key);
        let &LaneLimits { needs_grants, direct_from, .. } = peers[id].limits();
        let is_barrier = needs_grants && self.orders_writes && request.header.kind == kind::WRITE;
        // Short ones would go a round trip apart, where frames follow each other closely.
        if is_barrier && len < direct_from {
            return Posting::Declined;
        }
        let is_atomic = matches!(access.work, Work::Update(..));
        let posting = peers.post_access(id, (&access, len, asked), || Owner::Request(token));
        match posting {
            Posting::Posted(_) => {
                (request.stage, request.is_barrier) = (Stage::Direct, is_barrier);
                if is_barrier {
                    peers[id].raise_barrier();
                }
                // A vendor's provider may move nothing unless it is polled.
                if needs_grants {
                    self.announced = Some(token);
                }
            }
            Posting::Declined
                if needs_grants && !is_atomic && peers.network().wants_grant(id, key) =>
            {
                peers.signal(id, Granting::Ask.header(key));
            }
            _ => {}
        }
        posting
    }

    /// What [`Operations::start_short`] leaves, for a peer that is one-sided, if it brings no more than a word.
    #[inline(always)]
    pub fn start_brief(
        &mut self,
        peers: &mut Peers<impl Lanes>,
        sender: u32,
        short: &Short<'_>,
    ) -> bool {
        let &Short { update, operand, result, to, span, context, flags: asked } = short;
        let Some(id) = peers.known_route(to) else { return false };
        let len = span.len as usize;
        // A longer read needs its descriptor, and a frame for another context its number.
        let can = peers[id].is_one_sided()
            && peers[id].is_clear()
            && short.is_plain()
            && operand.len() <= 8
            && (1..=INJECT_SIZE).contains(&len)
            && to >> CONTEXT_SHIFT == 0
            && self.senders.get(sender as usize).is_some_and(|it| !it.is_full())
            && self.has_room();
        if !can {
            return false;
        }
        let word = operand.to_word();
        let old = result.as_ref().map_or(Target::EMPTY, Run::target);
        let work = match update.map(|update| update_for(update, &word.to_ne_bytes())) {
            Some(Some(update)) => Work::Update(update, old),
            Some(None) => return false,
            None if result.is_some() => Work::Read(old),
            None if self.orders_writes && peers[id].limits().needs_grants => return false,
            None => Work::Write(operand),
        };
        let access = Access { address: span.address, key: span.key, descriptor: 0, work };
        let posting = peers.post_access(
            id,
            (&access, len, 0),
            #[inline(always)]
            || {
                let (operation, datatype) =
                    update.map_or((0, 0), |(how, what)| (how as u8, what as u8));
                let detail = frame::Access { spans: 1, operation, datatype }.encode();
                let class = if update.is_some() { flags::ATOMIC } else { flags::RMA };
                let kind = class | if result.is_some() { flags::READ } else { flags::WRITE };
                let result = result.unwrap_or(Run::EMPTY);
                Owner::Itself(Brief { sender, context, asked, kind, detail, span, word, result })
            },
        );
        let Posting::Posted(_) = posting else { return false };
        peers[id].count(match work {
            Work::Write(_) => kind::WRITE,
            Work::Read(_) => kind::READ,
            Work::Update(..) => kind::ATOMIC,
        });
        self.briefs += 1;
        true
    }

    /// Completes the accesses that a lane says it is ready to report, and says whether there were any.
    #[inline(never)]
    pub fn reap_accesses(
        &mut self,
        peers: &mut Peers<impl Lanes>,
        id: PeerId,
        batch: &mut CompletionBatch<'_>,
    ) -> bool {
        let count = peers.network().accessed(id);
        count.map(|count| self.end_first(peers, (id, count), batch)).is_some()
    }

    /// The first `count` accesses on a peer's connection have completed.
    #[inline(never)]
    pub fn on_accessed(
        &mut self,
        peers: &mut Peers<impl Lanes>,
        accessed: (PeerId, u32),
        batch: &mut CompletionBatch<'_>,
    ) {
        self.end_first(peers, accessed, batch);
    }

    #[inline(always)]
    fn end_first(
        &mut self,
        peers: &mut Peers<impl Lanes>,
        (id, count): (PeerId, u32),
        batch: &mut CompletionBatch<'_>,
    ) {
        while let Some(owner) = peers[id].next_accessed(count) {
            match *owner {
                Owner::Itself(Brief { sender, context, asked, kind, .. }) => {
                    self.briefs -= 1;
                    let Some(bindings) = self.senders.get(sender as usize) else { continue };
                    match batch.is_full() {
                        true => bindings.succeed(Completion::new(context, kind), asked),
                        false => batch.succeed(bindings, Completion::new(context, kind), asked),
                    }
                }
                Owner::Request(token) => self.complete_access(peers, token),
            }
        }
    }

    #[inline(never)]
    fn complete_access(&mut self, peers: &mut Peers<impl Lanes>, token: u32) {
        self.complete(peers, token, Ok(()));
    }

    /// Makes a request of each access that has none. Call it before any search among requests.
    pub fn file_accesses(&mut self, peers: &mut Peers<impl Lanes>) {
        let mut ids = peers.ids();
        while let Some(id) = ids.next().filter(|_| self.briefs > 0) {
            self.file_accesses_to(peers, id);
        }
    }

    fn file_accesses_to(&mut self, peers: &mut Peers<impl Lanes>, id: PeerId) {
        let mut copies = 0;
        peers[id].file_accesses(|brief| {
            let is_watched = self.is_watched(brief.sender, brief.kind, brief.asked);
            let request = Request::of_brief(id, brief, is_watched);
            (self.briefs, copies) = (self.briefs - 1, copies + u32::from(request.demand.is_copied));
            self.requests.insert(request)
        });
        peers[id].note_copies(copies);
    }

    /// A peer's connection has been closed. This completes the accesses that had ended on it, and files the rest.
    pub fn end_accesses(&mut self, peers: &mut Peers<impl Lanes>, id: PeerId) {
        if let Some(count) = peers.end_accesses(id) {
            self.on_accessed(peers, (id, count), &mut CompletionBatch::none());
        }
        if peers.get(id).is_some() {
            self.file_accesses_to(peers, id);
        }
    }

    /// A peer has resumed. This ends the other accesses, or has them go again as frames.
    pub fn settle_accesses(&mut self, peers: &mut Peers<impl Lanes>, id: PeerId) {
        while let Some((token, fate)) = peers[id].next_fate() {
            let request = &mut self.requests[token as usize];
            let result = match fate {
                _ if request.is_abandoned => Err(Error::Cancelled),
                Fate::Done if !request.fetches() => Ok(()),
                // What an atomic fetched has been lost with its answer.
                Fate::Done | Fate::Unknown if request.header.kind != kind::READ => {
                    Err(Error::Peer(Fault::Reset))
                }
                _ => {
                    let lead = request.take_lead();
                    peers[id].fill_place(Some(request.first_frame(token, lead)));
                    continue;
                }
            };
            peers[id].fill_place(None);
            self.complete(peers, token, result);
        }
    }
}
