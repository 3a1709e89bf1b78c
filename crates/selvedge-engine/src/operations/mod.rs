//! The operations that this endpoint has started, from their acceptance until their result.
//!
//! | Module | Job |
//! |---|---|
//! | [`send`], [`access`] | Accepting messages, and one-sided operations |
//! | [`request`] | What is kept of one of those |
//! | [`launch`] | Making its frames when its turn comes |
//! | [`direct`] | Having an adapter carry it out instead |
//! | [`answers`] | The peer's frames that ask for its bytes, or end it |
//! | [`abandon`] | Taking its buffer back |
//! | [`fast_path`] | Bypassing all of the above, for frames that are whole and plain |

mod abandon;
mod access;
mod answers;
mod direct;
mod fast_path;
mod inspect;
mod launch;
mod request;
mod send;

pub(crate) use abandon::{Abandoned, Abandoning};
pub(crate) use access::Call;
pub use fast_path::Short;
use request::{CANCELLED, Key, NO_SENDER, Request, Sequel, Stage};
use selvedge_transport::Lanes;
pub(crate) use send::Payload;
use slab::Slab;

use crate::bytes::{NO_MEMORY, can_grow};
use crate::peer::{Demand, PeerId, Peers};
use crate::table::Table;
use crate::{
    ANY, Address, Completion, CompletionBindings, Error, Failure, Reservation, Result, flags,
};

#[derive(Default)]
pub(crate) struct Operations {
    senders: Slab<CompletionBindings>,
    requests: Table<Request>,
    /// Room for a result of each, in every sender's queue.
    reservation: Reservation,
    sent: fast_path::Sent,
    departures: fast_path::Departures,
    /// Accesses in flight that have no request yet.
    briefs: usize,
    /// See [`Operations::take_announced`].
    announced: Option<u32>,
    /// See [`crate::Options::ordered_writes`].
    orders_writes: bool,
}

impl Operations {
    pub fn new(orders_writes: bool) -> Self {
        Self { orders_writes, ..Self::default() }
    }

    /// Adds a transmit context. This gives its key, and its bindings unless the fast paths may keep its
    /// completions until the next turn.
    pub fn add_sender(
        &mut self,
        bindings: CompletionBindings,
    ) -> Result<(u32, Option<CompletionBindings>)> {
        self.reservation.include(&bindings)?;
        let copy = (!self.sent.admit(&bindings)).then(|| bindings.clone());
        Ok((self.senders.insert(bindings) as u32, copy))
    }

    /// Whether a thread may block on anything that they report to.
    pub fn is_waitable(&self) -> bool {
        self.senders.iter().any(|(_, bindings)| bindings.is_waitable())
    }

    /// How many requests there are.
    pub fn len(&self) -> usize {
        self.requests.len()
    }

    /// Whether the success of an operation of this `kind` would go to a queue or a counter.
    #[inline(always)]
    fn is_watched(&self, sender: u32, kind: u64, asked: u64) -> bool {
        asked & flags::COMPLETION != 0
            || self.senders.get(sender as usize).is_some_and(|it| it.counter(kind).is_some())
    }

    /// Gets the memory for one more request of `sender`'s, and for its result.
    #[inline]
    fn make_room(&mut self, sender: u32) -> Result {
        self.senders.get(sender as usize).map_or(Ok(()), CompletionBindings::admit)?;
        self.sent.reopen();
        if self.requests.len() + self.briefs >= self.requests.capacity() {
            let wanted = 16.max(2 * self.requests.capacity());
            can_grow(&self.requests).then_some(()).ok_or(NO_MEMORY)?;
            self.reservation.cover(wanted)?;
            let more = wanted - self.requests.len();
            self.requests.reserve_exact(more);
        }
        Ok(())
    }

    /// Finds an operation its peer, if that can take it.
    #[inline]
    fn admit(
        &mut self,
        peers: &mut Peers<impl Lanes>,
        to: Address,
        demand: &Demand,
    ) -> Result<PeerId> {
        if demand.is_inject() {
            peers.take_dial_failure(to)?;
        }
        let id = peers.route(to)?;
        let mut is_admitted = peers[id].has_room_for(demand);
        if is_admitted && demand.is_inject() {
            if !peers[id].is_clear() {
                self.pump(peers, id);
            }
            is_admitted = peers[id].can_inject(demand);
        }
        if !is_admitted {
            peers.note_refusal(id);
        }
        is_admitted.then_some(id).ok_or(Error::Again)
    }

    /// See [`crate::Sender::cancel`].
    pub fn cancel(&mut self, peers: &mut Peers<impl Lanes>, sender: u32, context: usize) {
        self.file_accesses(peers);
        if let Some(&token) = self.requests.find(Key::Context(sender, context), 1).first() {
            self.requests[token as usize].demand.asked |= CANCELLED;
        } else if let Some(queue) =
            self.senders.get(sender as usize).and_then(|it| it.queue.as_ref())
        {
            queue.blame_cancellation(context);
        }
    }

    /// Ends a request that is in no queue.
    #[inline]
    fn complete(&mut self, peers: &mut Peers<impl Lanes>, token: u32, result: Result) {
        let Some(request) = self.requests.get_mut(token as usize) else { return };
        let was_lent = request.withdraw_offer(peers, token) || request.sequel.is_some();
        if was_lent && !peers.has_let_go(request.peer) {
            request.sequel = Some(Sequel::Complete(result));
            return;
        }
        let (peer, Demand { sort, is_copied, .. }) = (&mut peers[request.peer], request.demand);
        match request.stage {
            Stage::Queued => peer.note_dropped(sort, is_copied),
            _ => peer.note_ended(sort, is_copied),
        }
        if request.is_barrier {
            peer.lower_barrier();
        }
        request.report(&self.senders, result, ANY);
        peers.pool().give(std::mem::take(&mut request.lead));
        self.requests.remove(token as usize);
    }

    /// Ends the offers that were made on a lane which has broken.
    pub fn withdraw_offers(&mut self, peers: &mut Peers<impl Lanes>, id: PeerId) {
        for token in self.requests.find(Key::Peer(id), usize::MAX) {
            self.requests[token as usize].withdraw_offer(peers, token);
        }
    }

    /// Fails the requests to a peer that has gone from `address`, and says whether an inject was among them.
    pub fn fail_all(&mut self, id: PeerId, error: Error, address: Address) -> bool {
        let mut lost = 0;
        for token in self.requests.find(Key::Peer(id), usize::MAX) {
            let request = self.requests.remove(token as usize);
            if let Some(Sequel::Complete(result)) = request.sequel {
                request.report(&self.senders, result, ANY);
                continue;
            }
            request.report(&self.senders, Err(error), address);
            lost += usize::from(request.demand.is_inject() && request.stage != Stage::Sent);
        }
        if lost > 0 {
            log::warn!("{lost} injected operations were never sent: {error}");
        }
        self.requests.trim(1024);
        lost > 0
    }

    /// Tells each queue once that messages to `peer` which had completed may not have arrived.
    pub fn report_loss(&self, peer: Address, error: Error) {
        let completion = Completion { source: peer, ..Completion::new(0, flags::SEND) };
        let mut told = Vec::new();
        for (_, bindings) in &self.senders {
            match &bindings.queue {
                None => bindings.fail(Failure::new(completion, error)),
                Some(queue) if told.contains(&std::sync::Arc::as_ptr(queue)) => {}
                Some(queue) => {
                    told.push(std::sync::Arc::as_ptr(queue));
                    queue.push_failure(Failure::new(completion, error));
                }
            }
        }
    }

    /// The peer of each request that has yet to send a payload whose buffer the program has back.
    pub fn unsent_copies(&self) -> impl Iterator<Item = PeerId> {
        let is_unsent = |it: &Request| {
            let is_ours = !matches!(it.stage, Stage::Sent | Stage::Leaving);
            it.demand.is_copied && is_ours && !it.is_abandoned
        };
        self.requests.iter().filter(move |(_, it)| is_unsent(it)).map(|(_, it)| it.peer)
    }

    /// The endpoint is closing, and what is in flight gets no result. The exception is a send that has been
    /// taken whole: it may have arrived already.
    pub fn disown(&mut self) {
        let unfinished = self.requests.iter_mut().filter(|(_, it)| it.stage != Stage::Leaving);
        unfinished.for_each(|(_, request)| request.sender = NO_SENDER);
    }
}
