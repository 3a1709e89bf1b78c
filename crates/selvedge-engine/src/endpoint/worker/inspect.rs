//! What is shown of a worker from outside. It changes nothing, and makes no progress.

use selvedge_inspect::{Departure, Totals};
use selvedge_transport::{Fault, Lanes};

use super::Worker;
use crate::Error;
use crate::inspect::View;

impl<T: Lanes> Worker<T> {
    pub fn totals(&mut self) -> Totals {
        let (resumes, lost_peers) = (self.departures.resumes, self.departures.losses);
        Totals { resumes, lost_peers, ..self.peers.totals() }
    }

    pub fn inspect(&mut self, view: &mut View) {
        view.totals = self.totals();
        let now = self.peers.network().now();
        let Self { peers, operations, inbound, waiters, departures, .. } = &*self;
        let name_of = |source| {
            let name = peers.name_of(source).or_else(|| Some(departures.of(source)?.name.clone()));
            name.map_or_else(|| "a forgotten peer".into(), |name| name.to_string())
        };
        peers.inspect(&mut view.endpoint);
        operations.inspect(peers, &mut view.endpoint);
        inbound.inspect(&name_of, view);
        view.endpoint.is_awaited = waiters.are_waiting(view.quiet.is_some());
        view.endpoint.departures.extend(departures.latest.iter().map(|it| Departure {
            name: it.name.to_string(),
            reason: it.error.to_string(),
            was_connected: it.was_connected,
            has_closed: it.was_connected && it.error == Error::Peer(Fault::Closed),
            age_ms: now.saturating_duration_since(it.at).as_millis() as u64,
        }));
    }
}
