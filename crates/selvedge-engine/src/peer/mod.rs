//! The other endpoints, each reached by one stream of frames that outlives the lanes under it.
//!
//! | Module | Job |
//! |---|---|
//! | [`state`], [`order`] | One peer, and the order in which our requests to it may leave |
//! | [`routes`] | From addresses to peers, and peers coming and going |
//! | [`claims`] | Callers whose names may be others' too |
//! | [`frame`], [`output`] | Getting frames onto a lane when it has room |
//! | [`receipts`] | Ending many of a peer's requests in one frame |
//! | [`input`] | The frames that concern only the stream, and credit |
//! | [`journal`], [`keep`] | Keeping the frames for another host until the peer has them |
//! | [`bet`] | Whether a long message waits for that, or is copied |
//! | [`resume`] | Carrying on over a new lane |
//! | [`retire`] | Parting from a peer whose address has been removed |
//! | [`direct`] | Accesses that an adapter carries out, and their place among the frames |
//! | [`held`] | Lanes that have yet to let go of memory |
//! | [`grants`] | Reading a peer's memory without its help |
//! | [`stock`] | Peers that run stock libfabric |
//! | [`timer`], [`stall`] | What goes by the clock, which comes in as an argument |
//! | [`owed`] | What a flush must wait for |
//! | [`inspect`] | What is shown of them from outside |

mod bet;
mod claims;
mod direct;
mod frame;
mod grants;
mod held;
mod input;
mod inspect;
mod journal;
mod keep;
mod order;
mod output;
mod owed;
mod receipts;
mod resume;
mod retire;
mod routes;
mod stall;
mod state;
mod statistics;
mod stock;
mod timer;

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};

pub(crate) use direct::{Brief, Fate, Owner};
pub(crate) use frame::{Body, Buffers, OnSent, OutboundFrame};
pub(crate) use journal::has_reached;
pub(crate) use keep::End;
pub(crate) use order::{Demand, LEVELS, MOST_UNANSWERED, Sort};
pub(crate) use output::Owed;
pub(crate) use receipts::Receipts;
pub use routes::{Contact, Watcher};
use selvedge_protocol::credit::{Pressure, WINDOW_POOL};
use selvedge_transport::{Arrivals, Event, Events, Fault, LaneId, Lanes};
pub(crate) use state::Peer;
use state::Phase;

use crate::Options;
use crate::bytes::BufferPool;

/// A peer has its first lane's number, which each later lane takes over.
pub(crate) type PeerId = LaneId;

pub(crate) struct Peers<T> {
    network: T,
    table: Vec<Peer>,
    routes: routes::Routes,
    events: Events,
    /// Peers with something to send that their lanes have had no room for.
    backlog: Vec<PeerId>,
    /// Peers that are owed credit which cannot be given yet.
    credit_withheld: Vec<PeerId>,
    /// Peers with messages that have yet to leave this host, or with an acknowledgement to send.
    unsettled: Vec<PeerId>,
    /// Peers that wait for a new lane, or for `RESUME` on it.
    suspended: Vec<PeerId>,
    /// Peers whose addresses have been removed, oldest first.
    retired: VecDeque<PeerId>,
    held: Vec<held::Held>,
    timer: timer::Timer,
    stall: stall::Stall,
    /// Work has been started or done that those who sleep know nothing of.
    has_work: bool,
    /// See [`Peers::take_poll_due`].
    is_poll_due: bool,
    /// That of the receivers when they were last looked at.
    last_pressure: Pressure,
    window_pool: usize,
    pool: BufferPool,
    spare_queues: output::SpareQueues,
    statistics: statistics::Statistics,
}

impl<T: Lanes> Peers<T> {
    /// `transports` names the lines of statistics.
    pub fn new(network: T, options: &Options, transports: &[&'static str]) -> Self {
        Self {
            network,
            table: Vec::new(),
            routes: routes::Routes::new(options),
            events: Events::with_capacity(16),
            backlog: Vec::with_capacity(16),
            credit_withheld: Vec::with_capacity(16),
            unsettled: Vec::with_capacity(16),
            suspended: Vec::new(),
            retired: VecDeque::new(),
            held: Vec::new(),
            timer: timer::Timer::default(),
            stall: stall::Stall::default(),
            has_work: false,
            is_poll_due: false,
            last_pressure: Pressure::default(),
            window_pool: WINDOW_POOL,
            pool: BufferPool::default(),
            spare_queues: output::SpareQueues::new(),
            statistics: statistics::Statistics::new(transports),
        }
    }

    #[inline(always)]
    pub fn network(&mut self) -> &mut T {
        &mut self.network
    }

    /// Where the leads of frames come from, and go back to.
    #[inline(always)]
    pub fn pool(&mut self) -> &mut BufferPool {
        &mut self.pool
    }

    /// A peer and the network at once, for a fast path.
    #[inline(always)]
    pub fn split(&mut self, id: PeerId) -> Option<(&mut Peer, &mut T)> {
        Some((self.table.get_mut(id as usize)?, &mut self.network))
    }

    /// [`Lanes::poll_adapter`], with the peers by their numbers.
    #[inline(always)]
    pub fn poll_adapter(&mut self) -> Option<(&mut Arrivals, &mut [Peer])> {
        Some((self.network.poll_adapter()?, &mut self.table))
    }

    pub fn get(&self, id: PeerId) -> Option<&Peer> {
        self.table.get(id as usize).filter(|peer| peer.name.is_some())
    }

    /// Every number that may be in use.
    pub fn ids(&self) -> impl Iterator<Item = PeerId> + use<T> {
        0..self.table.len() as PeerId
    }

    /// Zero if no peer waits for anything but input.
    #[inline(always)]
    pub fn arrears(&self) -> usize {
        self.arrears_of_output() | self.unsettled.len()
    }

    /// The same, but for what waits only to leave or to be acknowledged.
    #[inline(always)]
    fn arrears_of_output(&self) -> usize {
        self.backlog.len() | self.credit_withheld.len()
    }

    #[inline(always)]
    pub fn poll(&mut self) {
        self.network.poll(&mut self.events);
    }

    #[inline(always)]
    pub fn next_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    /// All that a lane gave has been read.
    #[inline(always)]
    pub fn finish_input(&mut self, id: PeerId) {
        if self.get(id).is_some_and(Peer::is_remote) {
            self.review_asking(id);
        }
        self.network.finish(id, &mut self.events);
    }

    /// Stops a direct copy, whose end may be among the events already, and asks [`Peers::has_let_go`].
    #[must_use]
    pub fn cancel_copy(&mut self, id: PeerId, token: u32) -> bool {
        self.network.cancel(id, token);
        self.forget_copy(token);
        self.has_let_go(id)
    }

    /// Drops the news of a direct copy that has been given up.
    pub fn forget_copy(&mut self, token: u32) {
        self.events.retain(|event| !matches!(*event, Event::Copied(other, _) if other == token));
    }

    /// Drops the news of a lane that has gone.
    fn forget_lane(&mut self, id: PeerId) {
        self.events.retain(|event| match *event {
            Event::Readable(lane)
            | Event::Up(lane)
            | Event::Down(lane, _)
            | Event::Accessed(lane, _) => lane != id,
            Event::Copied(..) => true,
        });
    }

    /// Stops a peer's stream for good, where it cannot be carried on. [`Event::Down`] follows.
    #[cold]
    pub fn doom(&mut self, id: PeerId, fault: Fault) {
        let peer = &mut self[id];
        if std::mem::replace(&mut peer.phase, Phase::Doomed) != Phase::Doomed {
            (peer.is_clear, peer.is_reading, self.has_work) = (false, false, true);
            self.events.push_back(Event::Down(id, fault));
            self.network.force_poll();
            self.ensure_callbacks();
        }
    }

    #[inline(always)]
    pub fn note_work(&mut self) {
        self.has_work = true;
    }

    /// Whether there has been work that sleepers know nothing of, since this was last asked.
    #[inline(always)]
    pub fn take_work(&mut self) -> bool {
        std::mem::take(&mut self.has_work)
    }

    pub fn print_statistics(&mut self) {
        let mut statistics = self.statistics.clone();
        self.table.iter().for_each(|peer| statistics.add(peer.limits.name, &peer.counts));
        statistics.print(&self.network.rail_traffic());
    }
}

impl<T> Index<PeerId> for Peers<T> {
    type Output = Peer;

    #[inline(always)]
    fn index(&self, id: PeerId) -> &Peer {
        &self.table[id as usize]
    }
}

impl<T> IndexMut<PeerId> for Peers<T> {
    #[inline(always)]
    fn index_mut(&mut self, id: PeerId) -> &mut Peer {
        &mut self.table[id as usize]
    }
}
