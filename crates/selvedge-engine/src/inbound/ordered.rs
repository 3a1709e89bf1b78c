//! Rendezvous writes that must take effect in order. Their copies overlap where the transport
//! keeps them in order.

use std::collections::VecDeque;

use selvedge_transport::Lanes;

use super::Inbound;
use super::transfer::{Destination, Sequel, Stage};
use crate::bytes::Bytes;
use crate::peer::{PeerId, Peers};

/// One peer's, oldest first.
#[derive(Default)]
pub(super) struct OrderedWrites {
    tokens: VecDeque<u32>,
    /// How many are under way. All but the first are direct copies, and then so is the first.
    started: usize,
    is_starting: bool,
}

impl Inbound {
    fn writes(&mut self, id: PeerId) -> &mut OrderedWrites {
        &mut self.arrivals(id).writes
    }

    pub(super) fn queue_write(&mut self, peers: &mut Peers<impl Lanes>, id: PeerId, token: u32) {
        self.transfers[token as usize].is_ordered = true;
        self.writes(id).tokens.push_back(token);
        self.start_writes(peers, id);
    }

    fn start_writes(&mut self, peers: &mut Peers<impl Lanes>, id: PeerId) {
        // A write can end as it starts.
        if std::mem::replace(&mut self.writes(id).is_starting, true) {
            return;
        }
        while let OrderedWrites { tokens, started, .. } = self.writes(id)
            && let Some(&token) = tokens.get(*started)
        {
            if *started == 0 {
                *started = 1;
                self.fetch(peers, token);
                continue;
            }
            let oldest = tokens[0];
            let Destination::Write(range) = &self.transfers[token as usize].destination else {
                break;
            };
            let memory = range.only_piece().and_then(|piece| self.regions.memory(piece));
            let overlaps = memory.is_some_and(|it| !it.has_device_memory())
                && self.is_copying(oldest)
                && [oldest, token].iter().all(|&it| !self.transfers[it as usize].is_from_device)
                && peers[id].limits().copies_in_order;
            if !(overlaps && self.start_copy(peers, token)) {
                break;
            }
            self.writes(id).started += 1;
        }
        self.writes(id).is_starting = false;
    }

    /// A write's copy has been declined. Those behind it are stopped, to go again after it, and so is it
    /// unless it is the oldest. Says whether it is.
    pub(super) fn restart_writes_from(
        &mut self,
        peers: &mut Peers<impl Lanes>,
        id: PeerId,
        token: u32,
    ) -> bool {
        let writes = &mut self.arrivals[id as usize].get_or_insert_default().writes;
        let at = writes.tokens.iter().position(|&other| other == token).unwrap_or(0);
        let stopped = at.max(1)..std::mem::replace(&mut writes.started, at.max(1)).max(at.max(1));
        for &later in writes.tokens.range(stopped).rev() {
            let transfer = &mut self.transfers[later as usize];
            transfer.stage = Stage::Rendezvous(Bytes::default());
            if !peers.cancel_copy(id, later) {
                transfer.has_late_copy = true;
                transfer.sequel.get_or_insert(Sequel::Release);
            }
        }
        at == 0
    }

    /// A write has ended, one way or another.
    pub(super) fn unqueue_write(&mut self, peers: &mut Peers<impl Lanes>, id: PeerId, token: u32) {
        let writes = self.writes(id);
        if let Some(at) = writes.tokens.iter().position(|&other| other == token) {
            writes.tokens.remove(at);
            writes.started -= usize::from(at < writes.started);
            self.start_writes(peers, id);
        }
    }
}
