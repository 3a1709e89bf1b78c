//! Ending lanes and operations early. No result is reported while a lane may still touch its buffer.

use selvedge_transport::{Fault, Lanes};

use super::Worker;
use crate::operations::{Abandoned, Abandoning, Operations};
use crate::peer::PeerId;
use crate::{Address, CompletionBatch, Error};

/// Why a lane ends.
#[derive(Clone, Copy)]
pub(super) enum Ending {
    /// Its peer waits for another, if it can have one.
    Down(Fault),
    /// Everything that was under way with its peer fails.
    Cut(Error),
    /// Both ends have agreed to it.
    Release,
}

/// Why a lane has yet to end.
#[derive(Clone, Copy)]
pub(super) enum Delay {
    /// It is down, but has input that waits for a GPU.
    Draining(Fault),
    /// It has not let go.
    Halted(Ending),
}

impl<T: Lanes> Worker<T> {
    #[cold]
    pub(super) fn lane_down(&mut self, id: PeerId, fault: Fault) {
        let ending = match self.endings.remove(&id).unwrap_or(Delay::Draining(fault)) {
            Delay::Draining(fault) if !self.drain_staged(id) => {
                self.endings.insert(id, Delay::Draining(fault));
                return self.peers.put_off(id);
            }
            Delay::Draining(fault) => Ending::Down(fault),
            Delay::Halted(earlier) => earlier,
        };
        if self.peers.get(id).is_some() {
            self.operations.settle_peer(&mut self.peers, id, true);
        }
        self.end_lane(id, ending);
    }

    /// Goes on with a lane's input that was waiting for a GPU, and says whether none waits now.
    fn drain_staged(&mut self, id: PeerId) -> bool {
        let parts = (&mut self.peers, &mut self.operations);
        !self.inbound.scratch.unlist(id)
            || self.inbound.drain(parts, id, &mut CompletionBatch::none()).is_err()
            || !self.inbound.scratch.landing().contains(&id)
    }

    /// Halts a lane, and carries out `ending` once that has let go.
    #[cold]
    pub(super) fn end_lane(&mut self, id: PeerId, ending: Ending) {
        self.leave_fast_paths();
        self.peers.network().halt(id);
        self.endings.remove(&id);
        self.await_gpu(id);
        match ending {
            _ if !self.peers.has_let_go(id) => _ = self.endings.insert(id, Delay::Halted(ending)),
            Ending::Down(fault) if self.peers.get(id).is_some() && self.suspend(id, fault) => {}
            Ending::Down(fault) => {
                self.cut(id, Error::Peer(fault));
                if self.peers.is_connected() {
                    let watcher = self.peers.end_connection();
                    watcher.into_iter().for_each(|(_, mut watcher)| watcher(Err(fault)));
                }
            }
            Ending::Cut(error) => self.cut(id, error),
            Ending::Release => {
                self.peers.network().release(id);
                self.forget(id, Error::Peer(Fault::Closed));
            }
        }
    }

    /// Keeps a peer from letting go until every copy that a GPU is making for it has ended.
    pub(super) fn await_gpu(&mut self, id: PeerId) {
        self.inbound.await_uploads(&mut self.peers, id);
        self.peers.await_downloads(id, |_| true);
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
    pub(super) fn give_up(&mut self, id: PeerId, fault: Fault) {
        if let Some(name) = self.peers.get(id).and_then(|peer| peer.name()) {
            log::warn!("ending the lane to {name}: {fault}");
            self.peers.doom(id, fault);
            self.lane_down(id, fault);
        }
    }

    fn cut(&mut self, id: PeerId, error: Error) {
        self.peers.network().close(id);
        self.forget(id, error);
    }

    fn forget(&mut self, id: PeerId, error: Error) {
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
        if let Some((id, _)) = self.peers.end_connection() {
            self.end_lane(id, Ending::Cut(Error::Cancelled));
        }
    }

    /// See [`crate::Endpoint::abandon_peer`].
    pub fn abandon_peer(&mut self, address: Address) {
        let Some(id) = self.peers.find(address) else { return };
        self.inbound.abandon_peer(&mut self.peers, id);
        self.abandon(|operations| operations.abandon_peer(id));
    }

    /// Takes back the buffers of the operations that `mark` picks, and reports them.
    pub fn abandon(&mut self, mark: impl FnOnce(&mut Operations) -> Abandoned) {
        self.operations.file_accesses(&mut self.peers);
        mark(&mut self.operations).into_iter().for_each(|id| self.abandon_marked(id));
    }

    fn abandon_marked(&mut self, id: PeerId) {
        match self.operations.abandon_marked((&mut self.peers, &mut self.inbound.scratch), id) {
            Ok(Abandoning::Done) => {}
            Ok(Abandoning::NeedsReset) => {
                self.operations.withdraw_offers(&mut self.peers, id);
                self.lane_down(id, Fault::Reset);
                self.abandon_marked(id);
            }
            Err(error) => self.give_up(id, error.into_fault()),
        }
    }

    /// Does what was put off for the lanes that have let go by now, and says whether any has.
    #[cold]
    pub fn review_held(&mut self) -> bool {
        let let_go = self.peers.take_let_go();
        for &id in &let_go {
            self.peers.note_work();
            self.inbound.on_let_go(&mut self.peers, id);
            match self.endings.get(&id).copied() {
                Some(Delay::Draining(fault)) => self.lane_down(id, fault),
                Some(Delay::Halted(ending)) => self.end_lane(id, ending),
                None => {}
            }
            self.abandon_marked(id);
        }
        self.peers.network().flush();
        !let_go.is_empty()
    }
}
