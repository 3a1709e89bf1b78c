//! What is shown from outside of the traffic that comes in.

use selvedge_protocol::Fingerprint;

use super::Inbound;
use super::transfer::Stage;
use crate::inspect::{SCANNED, View};

impl Inbound {
    pub fn inspect(&self, name_of: &dyn Fn(Fingerprint) -> String, view: &mut View) {
        let stages = self.transfers.iter().take(SCANNED).map(|(_, transfer)| &transfer.stage);
        let is_resting =
            |stage: &Stage| matches!(stage, Stage::Rendezvous(_) | Stage::Whole | Stage::Lost(_));
        view.endpoint.transfers = stages.filter(|stage| !is_resting(stage)).count() as u64;
        view.endpoint.is_closing = self.is_closing;
        for index in self.context_indexes() {
            if let Some((state, _)) = self.contexts.lock(index) {
                state.inspect(name_of, &mut view.endpoint);
            }
        }
        view.quiet = self.contexts.queue(0).and_then(|queue| queue.quiet_for());
    }
}
