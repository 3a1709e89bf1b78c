//! What is shown of the peers from outside.

use selvedge_inspect::{self as shown, Rail, Totals, Traffic};
use selvedge_protocol::{Fingerprint, Name};
use selvedge_transport::Lanes;

use super::state::Phase;
use super::statistics::Counts;
use super::{Peer, Peers};
use crate::inspect::SCANNED;

impl From<&Counts> for Traffic {
    fn from(counts: &Counts) -> Self {
        let &Counts { sent, received, bytes, .. } = counts;
        Self { sent, received, bytes, accesses: counts.operations() - sent }
    }
}

impl Peer {
    /// Whether it has had a lane.
    pub fn has_connected(&self) -> bool {
        self.phase != Phase::Dialling
    }

    fn shown(&self) -> shown::Peer {
        let phase = match self.phase {
            Phase::Dialling => shown::Phase::Connecting,
            Phase::Open => shown::Phase::Open,
            _ => shown::Phase::Reconnecting,
        };
        // With a free lane and no fence, only credit can be what keeps a message here.
        let waits_for_credit = (self.order.inject_waits || !self.order.queued.is_empty())
            && self.frames.is_empty()
            && !self.send_credit.covers(crate::INJECT_SIZE);
        shown::Peer {
            name: self.name.as_ref().map(Name::to_string).unwrap_or_default(),
            transport: self.limits.name.into(),
            phase,
            traffic: (&self.counts).into(),
            queued: self.order.queued.len() as u64,
            in_flight: self.order.len().into(),
            lacks_credit: self.phase == Phase::Open
                && !self.is_stock()
                && (self.send_credit.messages == 0 || waits_for_credit),
            is_held_back: self.is_credit_withheld,
            resumes: self.journal.as_ref().map_or(0, |journal| journal.lane),
        }
    }
}

impl<T: Lanes> Peers<T> {
    fn in_use(&self) -> impl Iterator<Item = &Peer> {
        self.table.iter().filter(|peer| peer.name.is_some())
    }

    pub fn inspect(&self, view: &mut shown::Endpoint) {
        view.queues.peers = self.in_use().count() as u64;
        // Of very many, those that are in trouble are shown first.
        let is_well = |peer: &&Peer| peer.is_clear && !peer.is_credit_withheld;
        let troubled = self.in_use().filter(|peer| !is_well(peer));
        let peers = troubled.chain(self.in_use().filter(is_well));
        view.peers = peers.take(SCANNED).map(Peer::shown).collect();
        for peer in self.in_use() {
            let position = u64::from(peer.heard) << 32 | u64::from(peer.missing.unwrap_or(0));
            let operations = peer.counts.operations().wrapping_add(position);
            view.activity = view.activity.wrapping_add(operations);
        }
    }

    /// The name of a message's sender, or of the one that a receive asks for.
    pub fn name_of(&self, source: Fingerprint) -> Option<Name> {
        let connected = self.routes.by_name.get(&source).and_then(|&id| self[id].name.clone());
        connected.or_else(|| self.routes.addresses()?.name_of(source))
    }

    pub fn totals(&mut self) -> Totals {
        let mut totals = Totals::default();
        let present = self.in_use().map(|peer| (peer.limits.name, peer.counts));
        for (name, counts) in self.statistics.totals().iter().copied().chain(present) {
            if !name.is_empty() {
                totals.add_traffic(name, (&counts).into());
            }
        }
        for rail in self.network.rail_traffic() {
            totals.rails.push(Rail {
                name: rail.name,
                bytes_out: rail.sent,
                bytes_in: rail.received,
            });
        }
        totals
    }
}
