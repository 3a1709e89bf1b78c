//! Closing a region, a step at a time, for as long as peers' adapters may reach it.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use selvedge_protocol::frame::Granting;
use selvedge_transport::Lanes;

use super::closing::PAUSES;
use super::{Flush, Worker};

pub(in crate::endpoint) struct Recall {
    key: u64,
    began: Instant,
    /// How long after that the peers are next reminded.
    reminder: Duration,
}

impl<T: Lanes> Worker<T> {
    /// Ends all use of a region, or else begins to.
    pub fn begin_recall(&mut self, key: u64) -> Option<Recall> {
        self.inbound.revoke(&mut self.peers, key);
        let grantees = self.inbound.end_grants(&mut self.peers, key);
        if grantees.is_empty() {
            self.inbound.conceal(&mut self.peers, key);
            return None;
        }
        grantees.into_iter().for_each(|id| self.peers.signal(id, Granting::Recall.header(key)));
        Some(Recall { key, began: self.peers.network().now(), reminder: PAUSES.1 })
    }

    /// Goes on with how long to pause, or ends a recall.
    pub fn continue_recall(&mut self, recall: &mut Recall) -> ControlFlow<(), Duration> {
        self.peers.network().force_poll();
        self.step();
        let grantees = self.inbound.end_grants(&mut self.peers, recall.key);
        let waited = self.peers.network().now() - recall.began;
        if grantees.is_empty() || waited > Flush::PATIENCE {
            if !grantees.is_empty() {
                log::warn!("a region is closed though a peer has not let go of it in {waited:.0?}");
            }
            self.inbound.conceal(&mut self.peers, recall.key);
            return ControlFlow::Break(());
        }
        if waited >= recall.reminder {
            recall.reminder = 2 * waited;
            for id in grantees {
                self.peers.signal(id, Granting::Recall.header(recall.key));
                self.peers.network().wake_peer(id);
            }
        }
        ControlFlow::Continue((waited / 16).clamp(PAUSES.0, PAUSES.1))
    }
}
