//! Rendezvous writes that must take effect in order. Their copies overlap where the transport
//! keeps them in order.

use std::collections::VecDeque;

use selvedge_transport::{LaneId, Lanes};

use super::Worker;
use super::inbound_transfer::{Destination, Stage};
use crate::bytes::Bytes;

/// One link's, oldest first.
#[derive(Default)]
pub(super) struct OrderedWrites {
    tokens: VecDeque<u32>,
    /// How many are under way. All but the first are direct copies, and then so is the first.
    started: usize,
    is_starting: bool,
}

impl<T: Lanes> Worker<T> {
    pub(super) fn queue_write(&mut self, link: LaneId, token: u32) {
        self.transfers[token as usize].is_ordered = true;
        self.links[link as usize].writes.tokens.push_back(token);
        self.start_writes(link);
    }

    fn start_writes(&mut self, id: LaneId) {
        // A write can end as it starts.
        if std::mem::replace(&mut self.links[id as usize].writes.is_starting, true) {
            return;
        }
        loop {
            let link = &mut self.links[id as usize];
            let writes = &mut link.writes;
            let Some(&token) = writes.tokens.get(writes.started) else { break };
            if writes.started == 0 {
                writes.started = 1;
                self.fetch(token);
                continue;
            }
            let is_copying =
                matches!(self.transfers[writes.tokens[0] as usize].stage, Stage::Copying);
            let is_on_host = match &self.transfers[token as usize].destination {
                Destination::Write(range) => {
                    range.only_buffer().is_some_and(|it| !it.has_device_memory())
                }
                _ => false,
            };
            if !(is_copying && is_on_host && link.limits.copies_in_order && self.start_copy(token))
            {
                break;
            }
            self.links[id as usize].writes.started += 1;
        }
        self.links[id as usize].writes.is_starting = false;
    }

    /// A write's copy has been declined. Those behind it are stopped, to go again after it, and so is it
    /// unless it is the oldest. Says whether it is.
    pub(super) fn restart_writes_from(&mut self, link: LaneId, token: u32) -> bool {
        let writes = &mut self.links[link as usize].writes;
        let at = writes.tokens.iter().position(|&other| other == token).unwrap_or(0);
        let stopped = at.max(1)..std::mem::replace(&mut writes.started, at.max(1)).max(at.max(1));
        for index in stopped.rev() {
            let later = self.links[link as usize].writes.tokens[index];
            self.cancel_copy(link, later);
            self.transfers[later as usize].stage = Stage::Rendezvous(Bytes::default());
        }
        at == 0
    }

    /// A write has ended, one way or another.
    pub(super) fn unqueue_write(&mut self, link: LaneId, token: u32) {
        let writes = &mut self.links[link as usize].writes;
        if let Some(at) = writes.tokens.iter().position(|&other| other == token) {
            writes.tokens.remove(at);
            writes.started -= usize::from(at < writes.started);
            self.start_writes(link);
        }
    }
}
