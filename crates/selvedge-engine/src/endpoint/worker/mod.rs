//! The parts of one endpoint, and what concerns several of them: events, and peers coming.
//!
//! Only this module and those below it read the clock, and none sleeps.

mod closing;
mod departures;
mod ending;
mod inspect;
mod progress;
mod recall;
mod shift;
mod waiting;

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

pub(super) use closing::Flush;
use ending::{Delay, Ending};
use selvedge_transport::{Event, Fault, Lanes};

use crate::inbound::Inbound;
use crate::operations::Operations;
use crate::peer::{PeerId, Peers};
use crate::receive::Holder;
use crate::region::Revoke;
use crate::{CompletionBatch, Domain, Error, Options};

pub(super) struct Worker<T> {
    pub peers: Peers<T>,
    pub operations: Operations,
    pub inbound: Inbound,
    waiters: waiting::Waiters,
    /// How many more reads may go without a poll. It is zero if the last poll found input.
    unpolled_turns_left: u8,
    /// How often something that the program takes to be sent has been lost, and why it last was.
    losses: (u32, Option<Error>),
    has_reported: bool,
    departures: Box<departures::Departures>,
    /// For lanes that have been halted, and have yet to let go.
    endings: BTreeMap<PeerId, Delay>,
}

impl<T: Lanes> Worker<T> {
    /// `owner` is what receivers and regions call back. `transports` names the lines of statistics.
    pub fn new<O: Holder + Revoke + 'static>(
        network: T,
        domain: Arc<Domain>,
        options: Options,
        owner: Weak<O>,
        transports: &[&'static str],
    ) -> Self {
        Self {
            peers: Peers::new(network, &options, transports),
            operations: Operations::new(options.ordered_writes),
            inbound: Inbound::new(domain, &options, owner),
            waiters: waiting::Waiters::new(&options),
            unpolled_turns_left: 0,
            losses: (0, None),
            has_reported: false,
            departures: Box::default(),
            endings: BTreeMap::new(),
        }
    }

    pub fn is_enabled(&self) -> bool {
        self.peers.has_addresses()
    }

    #[inline(always)]
    pub fn leave_fast_paths(&mut self) {
        self.operations.leave_fast_paths(&mut self.peers);
    }

    #[inline(always)]
    fn handle(&mut self, event: Event, batch: &mut CompletionBatch<'_>) {
        match event {
            Event::Readable(id) => self.read(id, batch),
            Event::Up(id) => self.lane_up(id),
            Event::Down(id, fault) => self.lane_down(id, fault),
            Event::Copied(token, outcome) => self.inbound.copied(&mut self.peers, token, outcome),
            Event::Accessed(id, count) => {
                self.operations.on_accessed(&mut self.peers, (id, count), batch)
            }
        }
    }

    #[inline(always)]
    fn read(&mut self, id: PeerId, batch: &mut CompletionBatch<'_>) {
        match self.inbound.drain((&mut self.peers, &mut self.operations), id, batch) {
            // The lane must not end while it has input that waits for a GPU.
            Ok(())
                if self.inbound.scratch.landing().contains(&id)
                    && !self.peers[id].limits().delivers_at_once => {}
            Ok(()) => self.peers.finish_input(id),
            Err(Fault::Reset) => self.lane_down(id, Fault::Reset),
            Err(Fault::Closed) => self.end_lane(id, Ending::Release),
            Err(fault) => self.give_up(id, fault),
        }
    }

    #[cold]
    fn lane_up(&mut self, id: PeerId) {
        let is_first = self.peers.lane_up(id);
        self.peers.review_one_sided(id);
        if is_first {
            self.departures.note_return(self.peers[id].source());
            self.inbound.add_peer(&mut self.peers, id);
            self.operations.pump(&mut self.peers, id);
        }
    }
}
