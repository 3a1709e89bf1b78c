//! Ending transfers early: their memory is taken away, their sender takes them back, or their lane is lost.

use selvedge_protocol::frame::Status;
use selvedge_transport::{Lanes, Outcome};

use super::transfer::{Destination, Key, Sequel, Stage, Transfer};
use super::{Inbound, NOBODY};
use crate::Error;
use crate::peer::{Owed, PeerId, Peers};

impl Inbound {
    /// Takes a transfer's memory away from it, as soon as no copy touches that. What is still to come is
    /// thrown away, the peer is sent `status`, and its receive fails with `error`.
    pub(super) fn divert(
        &mut self,
        peers: &mut Peers<impl Lanes>,
        token: u32,
        status: Status,
        error: Error,
    ) {
        let transfer = &mut self.transfers[token as usize];
        let owed = match &transfer.destination {
            Destination::Write(range) | Destination::Read(range) => range.owed,
            Destination::Hold(_) | Destination::Receive(_) => Owed::Receipt,
            Destination::Discard { .. } => return,
        };
        let (context, is_free) = (transfer.context, self.recall(peers, token));
        let transfer = &mut self.transfers[token as usize];
        if !is_free {
            transfer.sequel = Some(Sequel::Divert(status, error));
            return;
        }
        let discard = Destination::Discard { status, owed };
        let destination = std::mem::replace(&mut transfer.destination, discard);
        (transfer.has_late_copy, transfer.is_recalled, transfer.sequel) = (false, false, None);
        if !matches!(transfer.stage, Stage::Attached | Stage::CtsSent) {
            self.arrive(peers, token);
        }
        if let Destination::Receive(matched) = destination {
            self.finish_receive(context, matched, Err(error));
        }
    }

    /// Stops the copies that touch a transfer's memory, and says whether they have let go.
    pub(super) fn recall(&mut self, peers: &mut Peers<impl Lanes>, token: u32) -> bool {
        let transfer = &mut self.transfers[token as usize];
        let (id, has_frames) =
            (transfer.peer, matches!(transfer.stage, Stage::Attached | Stage::CtsSent));
        if !std::mem::replace(&mut transfer.is_recalled, true) && has_frames {
            peers.await_landings(id, self.scratch.recall(id));
        }
        peers.await_landings(id, transfer.early.take().and_then(|mut early| early.store.landing()));
        (!transfer.has_copy() || peers.cancel_copy(id, token)) && peers.have_landed(id)
    }

    /// Keeps a peer from letting go until a GPU has done with what it has sent.
    pub fn await_uploads(&mut self, peers: &mut Peers<impl Lanes>, id: PeerId) {
        peers.await_landings(id, self.scratch.recall(id));
        self.await_atomic(peers, id);
        for &token in &self.storing {
            let transfer = self.transfers.get_mut(token as usize).filter(|it| it.peer == id);
            peers.await_landings(id, transfer.and_then(|it| it.early.as_mut()?.store.landing()));
        }
    }

    /// Does what was put off until a peer's lane had let go.
    pub fn on_let_go(&mut self, peers: &mut Peers<impl Lanes>, id: PeerId) {
        for token in self.transfers.find(Key::Peer(id), usize::MAX) {
            match self.transfers.get_mut(token as usize).and_then(|it| it.sequel.take()) {
                Some(Sequel::Release) => self.copied(peers, token, Outcome::Declined),
                Some(Sequel::Divert(status, error)) => self.divert(peers, token, status, error),
                None => {}
            }
        }
    }

    /// Takes a held message out of its receiver's queue, unless a receive or a claim has it already.
    fn unlist_held(&self, token: u32) -> bool {
        let Transfer { context, place, .. } = self.transfers[token as usize];
        self.contexts
            .lock(context)
            .is_some_and(|(mut state, key)| state.drop_held(place, key, token))
    }

    pub(super) fn fail_transfer(&mut self, token: u32, error: Error) {
        let Transfer { context, destination, .. } = self.transfers.remove(token as usize);
        if let Destination::Receive(matched) = destination {
            self.finish_receive(context, matched, Err(error));
        }
    }

    /// Stops every use that frames make of a closing region. Those requests fail at their initiators.
    pub fn revoke(&mut self, peers: &mut Peers<impl Lanes>, key: u64) {
        let Some(lease) = self.regions.remove(key) else { return };
        self.scratch.landing().iter().for_each(|&id| self.await_atomic(peers, id));
        // Those that wait go first, since the end of an ordered write starts the next.
        let mut users = self.transfers.find(Key::Region(key), usize::MAX);
        users.sort_by_key(|&it| !matches!(self.transfers[it as usize].stage, Stage::Rendezvous(_)));
        for token in users {
            if self.transfers.contains(token as usize) {
                self.divert(peers, token, Status::Denied, Error::Cancelled);
            }
        }
        peers.release_region(&lease);
    }

    /// See [`crate::Endpoint::abandon_peer`].
    pub fn abandon_peer(&mut self, peers: &mut Peers<impl Lanes>, id: PeerId) {
        for token in self.transfers.find(Key::Peer(id), usize::MAX) {
            let transfer = self.transfers.get(token as usize);
            let is_abandoned = transfer.is_some_and(|it| match (&it.destination, &it.stage) {
                (Destination::Hold(_), Stage::Rendezvous(_)) => self.unlist_held(token),
                (destination, _) => matches!(destination, Destination::Receive(_)),
            });
            if is_abandoned {
                self.divert(peers, token, Status::Failed, Error::Cancelled);
            }
        }
    }

    /// The peer has taken back a rendezvous message or write, unless that is over already.
    #[cold]
    pub(super) fn on_withdrawal(
        &mut self,
        peers: &mut Peers<impl Lanes>,
        id: PeerId,
        request: u32,
    ) {
        let Some(&token) = self.transfers.find(Key::Answer(id, request), 1).first() else { return };
        let transfer = &self.transfers[token as usize];
        let awaits_frames = matches!(transfer.stage, Stage::CtsSent);
        if matches!(transfer.destination, Destination::Hold(_)) && !self.unlist_held(token) {
            // It has been claimed, and its receive is to fail.
            let transfer = &mut self.transfers[token as usize];
            (transfer.stage, transfer.answer) = (Stage::Lost(Error::Remote), None);
            return peers.answer(id, request, Status::Failed, Owed::Receipt);
        }
        self.divert(peers, token, Status::Failed, Error::Remote);
        if awaits_frames {
            self.arrive(peers, token);
        }
    }

    /// Goes on without the direct copies that a broken lane has cut short.
    pub fn restart_copies(&mut self, peers: &mut Peers<impl Lanes>, id: PeerId) {
        for token in self.transfers.find(Key::Peer(id), usize::MAX) {
            peers.forget_copy(token);
            self.copied(peers, token, Outcome::Declined);
        }
    }

    /// Ends what was arriving from a peer that has gone. A message that had come whole can still be received.
    pub fn remove_peer(&mut self, peers: &mut Peers<impl Lanes>, id: PeerId, error: Error) {
        self.arrivals.get_mut(id as usize).map(Option::take);
        self.scratch.remove(id);
        self.held_back.retain(|&(other, ..)| other != id);
        self.blocked_on_memory.retain(|&other| other != id);
        for token in self.transfers.find(Key::Peer(id), usize::MAX) {
            peers.forget_copy(token);
            let transfer = &mut self.transfers[token as usize];
            (transfer.peer, transfer.answer) = (NOBODY, None);
            match (&transfer.destination, &transfer.stage) {
                (_, Stage::Whole) if !transfer.is_recalled => {}
                // No receive may take a lost message. One that is claimed stays, and fails its receive.
                (Destination::Hold(_), _) => {
                    transfer.stage = Stage::Lost(error);
                    if self.unlist_held(token) {
                        self.transfers.remove(token as usize);
                    }
                }
                _ => self.fail_transfer(token, error),
            }
        }
        self.transfers.trim(1 << 16);
    }
}
