//! What is shown of a receive context from outside.

use selvedge_inspect::{Endpoint, Message, Receive};
use selvedge_protocol::Fingerprint;
use selvedge_protocol::matching::{Label, Pattern};

use super::State;
use super::state::Queues;
use super::unexpected::cost_of;
use crate::inspect::{SCANNED, tally};

impl State {
    pub fn inspect(&self, name_of: &dyn Fn(Fingerprint) -> String, view: &mut Endpoint) {
        for (tagged, Queues { posted, unexpected, recent, .. }) in
            [false, true].into_iter().zip(&self.queues)
        {
            for (Pattern { source, tag, ignore }, count) in tally(posted.patterns()) {
                let (from, tag) = (source.map(name_of), tagged.then_some(tag));
                view.receives.push(Receive { from, tag, ignore, count });
            }
            let labels = unexpected.labels().chain(recent.iter().map(|envelope| envelope.label));
            for (Label { source, tag }, count) in tally(labels) {
                let (from, tag) = (name_of(source), tagged.then_some(tag));
                view.messages.push(Message { from, tag, count });
            }
            // A long queue's gaps are counted too, since finding them would take as long.
            let waiting =
                if posted.span() > SCANNED { posted.span() } else { posted.iter().count() };
            view.queues.posted += waiting as u64;
            view.queues.unexpected += (unexpected.len() + recent.iter().count()) as u64;
            let recent_bytes: usize = recent.iter().map(|envelope| cost_of(envelope.len)).sum();
            view.queues.unexpected_bytes += recent_bytes as u64;
            let changes = (posted.changes() as u64) << 32;
            view.activity = view.activity.wrapping_add(changes + view.queues.unexpected);
        }
        view.queues.unexpected_bytes += self.unexpected_bytes as u64;
    }
}
