//! What peers have started: their messages, reads, writes and atomics.
//!
//! | Module | Job |
//! |---|---|
//! | [`frames`] | Taking frames off a lane, which may give them in any number of pieces |
//! | [`contexts`] | The receive contexts that messages go to |
//! | [`message`] | Matching messages as they come |
//! | [`backpressure`] | Leaving unexpected ones in their lane for a while |
//! | [`regions`] | The one check of what a request may touch |
//! | [`serve`], [`atomic`], [`ordered`] | Carrying out reads, writes and atomics |
//! | [`grants`] | Letting peers carry those out by themselves |
//! | [`transfer`] | Bytes on their way to their place: a receive, a region or a holding buffer |
//! | [`early`] | The first of those bytes, if they came before a receive in GPU memory |
//! | [`cancel`] | Ending those early |
//! | [`fast_path`] | Bypassing all of the above, for frames that are whole and plain |

mod atomic;
mod backpressure;
mod cancel;
mod contexts;
mod early;
mod fast_path;
mod frames;
mod grants;
mod inspect;
mod message;
mod ordered;
mod regions;
mod serve;
mod transfer;

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use selvedge_transport::Lanes;

use crate::bytes::MemoryReserve;
use crate::payload::Scratch;
use crate::peer::{OutboundFrame, PeerId, Peers};
use crate::receive::Holder;
use crate::region::Revoke;
use crate::table::Table;
use crate::{Domain, Options};

/// The peer of a transfer that needs nothing more from it.
pub(crate) const NOBODY: PeerId = PeerId::MAX;

pub(crate) struct Inbound {
    contexts: contexts::Contexts,
    regions: regions::Regions,
    transfers: Table<transfer::Transfer>,
    /// Those that have early bytes to store, oldest first.
    storing: VecDeque<u32>,
    /// By peer, from when it first needs them.
    arrivals: Vec<Option<Box<Arrivals>>>,
    /// Peers whose next message there was no memory for.
    blocked_on_memory: Vec<PeerId>,
    /// Answers that wait for a crowded queue to be read, each with its receive context.
    held_back: VecDeque<(PeerId, u16, OutboundFrame)>,
    memory_reserve: MemoryReserve,
    pub scratch: Scratch,
    is_closing: bool,
    /// The service thread is standing in for the program.
    is_away: bool,
    /// A message that holds up its sender has come since this was last cleared.
    has_held_up: bool,
}

/// What is under way from one peer.
#[derive(Default)]
struct Arrivals {
    /// Present in the middle of a frame.
    cursor: Option<frames::Cursor>,
    writes: ordered::OrderedWrites,
    wait: backpressure::Wait,
}

impl Inbound {
    /// `owner` is what receivers and regions call back.
    pub fn new<O: Holder + Revoke + 'static>(
        domain: Arc<Domain>,
        options: &Options,
        owner: Weak<O>,
    ) -> Self {
        Self {
            contexts: contexts::Contexts::new(owner.clone(), options),
            regions: regions::Regions::new(domain, owner, options.remote_access),
            transfers: Table::default(),
            storing: VecDeque::new(),
            arrivals: Vec::new(),
            blocked_on_memory: Vec::with_capacity(16),
            held_back: VecDeque::new(),
            memory_reserve: MemoryReserve::default(),
            scratch: Scratch::default(),
            is_closing: false,
            is_away: false,
            has_held_up: false,
        }
    }

    /// A peer's first lane has come up.
    pub fn add_peer(&mut self, peers: &mut Peers<impl Lanes>, id: PeerId) {
        self.arrivals.resize_with(self.arrivals.len().max(id as usize + 1), Option::default);
        self.grant_credit(peers, id);
    }

    fn arrivals(&mut self, id: PeerId) -> &mut Arrivals {
        self.arrivals[id as usize].get_or_insert_default()
    }

    /// While the endpoint is closing, no answer is held back and no context is made.
    pub fn set_closing(&mut self, peers: &mut Peers<impl Lanes>, is_closing: bool) {
        self.is_closing = is_closing;
        self.release_answers(peers);
    }

    pub fn set_away(&mut self, is_away: bool) {
        self.is_away = is_away;
    }

    /// Whether anything that a peer waits on has come since this was last asked.
    pub fn take_awaited(&mut self) -> bool {
        self.regions.was_asked.take() | std::mem::take(&mut self.has_held_up)
    }

    pub fn is_closing(&self) -> bool {
        self.is_closing
    }

    /// Zero if nothing waits for anything but input.
    #[inline(always)]
    pub fn arrears(&self) -> usize {
        self.blocked_on_memory.len() | self.held_back.len() | self.scratch.landing().len()
    }

    /// Whether something waits for the program to post a receive or to read a queue.
    pub fn waits_for_program(&self, peers: &Peers<impl Lanes>) -> bool {
        peers.withholds_credit() || !self.held_back.is_empty()
    }

    /// Sends what that has made room for.
    pub fn release(&mut self, peers: &mut Peers<impl Lanes>) {
        if peers.withholds_credit() {
            peers.release_credit(self.contexts.pressure());
        }
        self.release_answers(peers);
    }

    #[inline(never)]
    pub fn grant_credit(&mut self, peers: &mut Peers<impl Lanes>, id: PeerId) {
        peers.grant_credit(id, self.contexts.pressure());
    }

    #[inline(always)]
    fn update_window(&mut self, peers: &mut Peers<impl Lanes>, id: PeerId) {
        if peers[id].is_credit_due() {
            self.grant_credit(peers, id);
        }
    }
}
