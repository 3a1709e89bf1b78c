//! Everything that one endpoint has in flight, behind one lock.
//!
//! | Module | Job |
//! |---|---|
//! | [`link`] | One link's state |
//! | [`routes`] | Routes to links, and links coming up and going down |
//! | [`send`], [`access`] | Accepting messages, and one-sided operations |
//! | [`request`] | What is kept of one of those until it completes |
//! | [`outbound`], [`outbound_frame`] | Getting frames onto a link, in order, when it has room |
//! | [`journal`], [`keep`] | Keeping the frames of a link between hosts until the peer has them |
//! | [`resume`] | Carrying on such a link over a new connection |
//! | [`abandon`] | Taking an operation's buffer back at once |
//! | [`part`] | Closing the link to an address that has been removed |
//! | [`inbound`] | Taking frames off a link, which may give them in any number of pieces |
//! | [`inbound_transfer`] | Bytes on their way to their place: a receive, a region or a holding buffer |
//! | [`message`] | Matching messages as they come, and credits |
//! | [`serve`], [`ordered`] | Peers' reads, writes and atomics |
//! | [`fast_path`] | Bypassing all of the above, for frames that are whole and plain |
//! | [`attend`] | Sleeping, and the service thread's callbacks |
//! | [`closing`] | The last flush |

mod abandon;
mod access;
mod attend;
mod closing;
mod fast_path;
mod inbound;
mod inbound_transfer;
mod journal;
mod keep;
mod link;
mod message;
mod ordered;
mod outbound;
mod outbound_frame;
mod part;
mod request;
mod resume;
mod routes;
mod send;
mod serve;
mod statistics;
mod table;

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

pub use fast_path::Word;
use foldhash::HashMap;
pub use routes::Watcher;
use selvedge_protocol::Fingerprint;
use selvedge_protocol::credit::{Pressure, WINDOW_POOL};
use selvedge_transport::{Event, Events, Fault, LaneId, Lanes};
use slab::Slab;

use crate::address::AddressCache;
use crate::bytes::{BufferPool, MemoryReserve};
use crate::completion::CompletionBatch;
use crate::receive::{Holder, Member};
use crate::region::{Exposed, Revoke};
use crate::{AddressVector, CompletionBindings, Domain, Error, Receiver, Reservation, flags};
pub(crate) use send::Payload;

/// How an endpoint behaves, whatever its transport.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// What peers may do to the domain's regions by this endpoint: `REMOTE_READ` and `REMOTE_WRITE`.
    pub remote_access: u64,
    /// Whether later operations must wait for a write that the peer has to come and fetch. It is what
    /// the read-, write- and send-after-write orders cost.
    pub ordered_writes: bool,
    /// Whether completions say who sent a message.
    pub report_sources: bool,
    /// Whether a message from a peer that is not in the address vector completes as a failure.
    pub report_strangers: bool,
    /// Whether every peer that links to the endpoint is put in the address vector.
    pub enrol_peers: bool,
    /// Whether the service thread makes progress when the program does not.
    pub auto_progress: bool,
    /// Whether a waitable queue or counter may be added after the endpoint is enabled.
    pub may_block: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            remote_access: flags::REMOTE_READ | flags::REMOTE_WRITE,
            ordered_writes: true,
            report_sources: false,
            report_strangers: false,
            enrol_peers: false,
            auto_progress: false,
            may_block: false,
        }
    }
}

/// A receive context, as this endpoint sees it.
struct Context {
    receiver: Arc<Receiver>,
    /// Our key among the receiver's members, and a copy of the entry.
    key: u32,
    member: Member,
    /// The receiver is ours, and keeps messages until the program adds a real one.
    provisional: bool,
}

pub(crate) struct Worker<T> {
    pub transport: T,
    events: Events,
    links: Vec<link::Link>,
    routes: AddressCache<LaneId>,
    /// Added to the address vector's version to stamp routes.
    reroutings: u32,
    addresses: Option<Arc<AddressVector>>,
    /// The link that new operations for each name take.
    by_name: HashMap<Fingerprint, LaneId>,
    /// Why a dial that an inject was waiting for has failed, until that is tried again.
    unreachable: HashMap<Fingerprint, Error>,
    connection: routes::Connection,
    pub senders: Slab<CompletionBindings>,
    contexts: Vec<Option<Context>>,
    pub sent: fast_path::Sent,
    departures: fast_path::Departures,
    reader: Option<fast_path::Reader>,
    requests: table::Table<request::Request>,
    /// Room for a result of each, in every sender's queue.
    pub reservation: Reservation,
    transfers: table::Table<inbound_transfer::InboundTransfer>,
    /// Links with something to send that they have had no room for.
    backlog: Vec<LaneId>,
    /// Links that are owed credit which cannot be given yet.
    credit_withheld: Vec<LaneId>,
    /// Links whose next message there was no memory for.
    blocked_on_memory: Vec<LaneId>,
    /// Links with messages that have yet to leave this host, or with an acknowledgement to send.
    leaving: Vec<LaneId>,
    /// Answers that wait for a crowded queue to be read, each with its receive context.
    held_back: VecDeque<(LaneId, u16, outbound_frame::OutboundFrame)>,
    /// Links that wait for a new connection, or for the peer's `RESUME` on it.
    suspended: Vec<LaneId>,
    /// Links whose addresses have been removed, oldest first.
    retired: VecDeque<LaneId>,
    timer: keep::Timer,
    /// That of the contexts when they were last looked at.
    last_pressure: Pressure,
    window_pool: usize,
    regions: HashMap<u64, Arc<Exposed>>,
    domain: Arc<Domain>,
    buffer_pool: BufferPool,
    memory_reserve: MemoryReserve,
    spare_queues: outbound::SpareQueues,
    scratch: Box<[u8]>,
    attention: attend::Attention,
    statistics: statistics::Statistics,
    as_holder: Weak<dyn Holder>,
    as_user: Weak<dyn Revoke>,
    pub options: Options,
}

impl<T: Lanes> Worker<T> {
    /// `owner` is what receivers and regions call back. `transports` names the lines of statistics.
    pub fn new<O: Holder + Revoke + 'static>(
        transport: T,
        domain: Arc<Domain>,
        options: Options,
        owner: Weak<O>,
        transports: &[&'static str],
    ) -> Self {
        Self {
            transport,
            events: Events::with_capacity(16),
            links: Vec::new(),
            routes: AddressCache::default(),
            reroutings: 0,
            addresses: None,
            by_name: HashMap::default(),
            unreachable: HashMap::default(),
            connection: routes::Connection::default(),
            senders: Slab::new(),
            contexts: Vec::new(),
            sent: fast_path::Sent::default(),
            departures: fast_path::Departures::new(),
            reader: None,
            requests: table::Table::default(),
            reservation: Reservation::default(),
            transfers: table::Table::default(),
            backlog: Vec::with_capacity(16),
            credit_withheld: Vec::with_capacity(16),
            blocked_on_memory: Vec::with_capacity(16),
            leaving: Vec::with_capacity(16),
            held_back: VecDeque::new(),
            suspended: Vec::new(),
            retired: VecDeque::new(),
            timer: keep::Timer::default(),
            last_pressure: Pressure::default(),
            window_pool: WINDOW_POOL,
            regions: HashMap::default(),
            domain,
            buffer_pool: BufferPool::default(),
            memory_reserve: MemoryReserve::default(),
            spare_queues: outbound::SpareQueues::new(),
            scratch: vec![0; inbound::SCRATCH].into(),
            attention: attend::Attention::default(),
            statistics: statistics::Statistics::new(transports),
            as_holder: owner.clone(),
            as_user: owner,
            options,
        }
    }

    /// Does what can be done without waiting, and says whether anything moved.
    #[cold]
    fn advance(&mut self, batch: &mut CompletionBatch<'_>) -> bool {
        self.transport.poll(&mut self.events);
        self.act(batch)
    }

    /// Handles a link that [`Lanes::poll_ready`] found ready, with no full poll.
    #[inline(never)]
    fn act_on(&mut self, link: LaneId, batch: &mut CompletionBatch<'_>) -> bool {
        self.events.push_back(Event::Readable(link));
        self.act(batch)
    }

    #[inline(never)]
    fn act(&mut self, batch: &mut CompletionBatch<'_>) -> bool {
        let mut moved = !self.events.is_empty();
        while let Some(event) = self.events.pop_front() {
            match event {
                Event::Readable(link) => self.read_link(link, batch),
                _ => self.handle(event),
            }
        }
        if self.is_behind() {
            moved |= self.catch_up();
            while let Some(event) = self.events.pop_front() {
                self.handle(event);
            }
        }
        self.transport.flush();
        moved
    }

    #[inline(always)]
    fn read_link(&mut self, link: LaneId, batch: &mut CompletionBatch<'_>) {
        match self.drain(link, batch) {
            Ok(()) => self.transport.finish(link, &mut self.events),
            Err(Fault::Reset) => self.link_down(link, Fault::Reset),
            Err(Fault::Closed) => self.part(link),
            Err(fault) => self.give_up(link, fault),
        }
    }

    #[inline(always)]
    fn is_behind(&self) -> bool {
        self.has_backlog() | (self.departures.len() > 0)
    }

    #[inline(always)]
    fn has_backlog(&self) -> bool {
        self.backlog.len()
            | self.credit_withheld.len()
            | self.blocked_on_memory.len()
            | self.leaving.len()
            | self.held_back.len()
            != 0
    }

    #[inline(never)]
    fn handle(&mut self, event: Event) {
        match event {
            Event::Up(link) => self.link_up(link),
            Event::Down(link, fault) => self.link_down(link, fault),
            Event::Copied(token, outcome) => self.copied(token, outcome),
            Event::Readable(_) => {}
        }
    }

    #[inline(never)]
    fn catch_up(&mut self) -> bool {
        self.release_withheld_credit();
        self.retry_blocked_on_memory();
        self.release_answers();
        (!self.backlog.is_empty() && self.pump_backlog()) | self.settle_links(false)
    }

    #[cold]
    fn give_up(&mut self, link: LaneId, fault: Fault) {
        if let Some(name) = self.links.get(link as usize).and_then(|link| link.name.as_ref()) {
            log::warn!("ending the link to {name}: {fault}");
            self.links[link as usize].is_doomed = true;
            self.link_down(link, fault);
        }
    }
}
