//! The parts of one endpoint, and what concerns several of them: events, and peers coming and going.
//!
//! Only this module and those below it read the clock, and none sleeps.

mod closing;
mod departures;
mod inspect;
mod progress;
mod recall;
mod waiting;

use std::sync::{Arc, Weak};

pub(super) use closing::Flush;
use selvedge_transport::{Event, Fault, Lanes};

use crate::inbound::Inbound;
use crate::operations::{Abandoned, Operations};
use crate::peer::{PeerId, Peers};
use crate::receive::Holder;
use crate::region::Revoke;
use crate::{Address, CompletionBatch, Domain, Error, Options};

pub(super) struct Worker<T> {
    pub peers: Peers<T>,
    pub operations: Operations,
    pub inbound: Inbound,
    waiters: waiting::Waiters,
    /// How often something that the program takes to be sent has been lost, and why it last was.
    losses: (u32, Option<Error>),
    has_reported: bool,
    departures: Box<departures::Departures>,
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
            losses: (0, None),
            has_reported: false,
            departures: Box::default(),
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
            Err(Fault::Closed) => {
                self.peers.network().release(id);
                self.forget(id, Error::Peer(Fault::Closed));
            }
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

    #[cold]
    fn lane_down(&mut self, id: PeerId, fault: Fault) {
        if self.peers.get(id).is_some() {
            let mut nobody = CompletionBatch::none();
            while self.inbound.scratch.unlist(id)
                && self
                    .inbound
                    .drain((&mut self.peers, &mut self.operations), id, &mut nobody)
                    .is_ok()
            {}
            self.operations.settle_peer(&mut self.peers, id, true);
            if self.suspend(id, fault) {
                return;
            }
        }
        self.cut(id, Error::Peer(fault));
        if self.peers.is_connected() {
            self.peers
                .end_connection()
                .into_iter()
                .for_each(|(_, mut watcher)| watcher(Err(fault)));
        }
    }

    /// Has a peer wait for a new lane, or returns false if it can have none.
    fn suspend(&mut self, id: PeerId, fault: Fault) -> bool {
        let Self { peers, operations, inbound, .. } = self;
        if !peers[id].can_resume() {
            return false;
        }
        operations.withdraw_offers(peers, id);
        let Some(on_sent) = peers.suspend(id, fault) else { return false };
        self.departures.resumes += 1;
        operations.note_sent(peers, on_sent);
        operations.end_accesses(peers, id);
        inbound.restart_copies(peers, id);
        true
    }

    #[cold]
    fn give_up(&mut self, id: PeerId, fault: Fault) {
        if let Some(name) = self.peers.get(id).and_then(|peer| peer.name()) {
            log::warn!("ending the lane to {name}: {fault}");
            self.peers.doom(id, fault);
            self.lane_down(id, fault);
        }
    }

    /// Closes a peer's lane, and fails everything that was under way with it.
    fn cut(&mut self, id: PeerId, error: Error) {
        self.leave_fast_paths();
        self.peers.network().close(id);
        self.forget(id, error);
    }

    fn forget(&mut self, id: PeerId, error: Error) {
        self.inbound.scratch.settle(id);
        self.operations.end_accesses(&mut self.peers, id);
        let departure = self.note_departure(id, error);
        let Some(gone) = self.peers.remove(id, error) else { return };
        // A peer that has closed or died would raise this at the end of every job.
        let is_unconfirmed = gone.has_unconfirmed_messages && error != Error::Peer(Fault::Closed);
        if is_unconfirmed {
            log::warn!("messages that had been sent may not have arrived: {error}");
            if !self.inbound.is_closing() {
                self.operations.report_loss(gone.address, error);
            }
        }
        if self.operations.fail_all(id, error, gone.address) || is_unconfirmed {
            self.losses = (self.losses.0.wrapping_add(1), Some(error));
        }
        self.inbound.remove_peer(&mut self.peers, id, error);
        departure.inspect(|&departure| self.tell_departure(departure, gone.address, error));
    }

    /// Ends a connected endpoint's lane, if it has one, and refuses operations. Its watcher is not told.
    pub fn disconnect(&mut self) {
        self.peers.end_connection().into_iter().for_each(|(id, _)| self.cut(id, Error::Cancelled));
    }

    /// See [`crate::Endpoint::abandon_peer`].
    pub fn abandon_peer(&mut self, address: Address) {
        let Some(id) = self.peers.find(address) else { return };
        self.inbound.abandon_peer(&mut self.peers, id);
        self.abandon(|operations| operations.abandon_peer(id));
    }

    /// Takes back the buffers of the operations that `mark` picks, and reports them.
    pub fn abandon(&mut self, mark: impl FnOnce(&mut Operations) -> Abandoned) {
        self.inbound.scratch.settle_all();
        self.operations.file_accesses(&mut self.peers);
        for (id, tokens) in mark(&mut self.operations) {
            match self.operations.free_buffers(&mut self.peers, id, &tokens) {
                Ok(is_free) if is_free || self.suspend(id, Fault::Reset) => {
                    self.operations.report_abandoned(&mut self.peers, id, &tokens)
                }
                Ok(_) => self.give_up(id, Fault::Reset),
                Err(error) => self.give_up(id, error.into_fault()),
            }
        }
    }
}
