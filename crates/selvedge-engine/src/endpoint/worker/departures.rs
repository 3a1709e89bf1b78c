//! Peers that have gone: remembering the latest, and telling a receiver that has asked to hear.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use selvedge_protocol::Fingerprint;
use selvedge_transport::{Fault, Lanes};

use super::Worker;
use crate::peer::PeerId;
use crate::{Address, Error, Name, Receiver};

const REMEMBERED: usize = 32;

pub(super) struct Departure {
    pub name: Name,
    pub source: Fingerprint,
    pub error: Error,
    pub was_connected: bool,
    pub at: Instant,
}

#[derive(Default)]
pub(super) struct Departures {
    /// Oldest first, and one for each name.
    pub latest: VecDeque<Departure>,
    /// Peers that were given up or never reached, and lanes that broke and were to resume.
    pub losses: u64,
    pub resumes: u64,
    listener: Option<Arc<Receiver>>,
    /// Peers that could not be dialled during a flush.
    postponed: Vec<Address>,
}

impl Departures {
    pub fn note_return(&mut self, source: Fingerprint) {
        self.latest.retain(|departure| departure.source != source);
    }

    pub fn of(&self, source: Fingerprint) -> Option<&Departure> {
        self.latest.iter().find(|departure| departure.source == source)
    }
}

impl<T: Lanes> Worker<T> {
    /// Comes just before a peer is removed. Gives its source, and whether it had been connected.
    #[cold]
    pub(super) fn note_departure(
        &mut self,
        id: PeerId,
        error: Error,
    ) -> Option<(Fingerprint, bool)> {
        let at = self.peers.network().now();
        let peer = self.peers.get(id).filter(|_| error != Error::Cancelled)?;
        let (name, source) = (peer.name()?.clone(), peer.source());
        let (departures, was_connected) = (&mut *self.departures, peer.has_connected());
        departures.losses += u64::from(error != Error::Peer(Fault::Closed));
        // That a dead peer cannot be dialled says less than its death.
        if was_connected || !departures.of(source).is_some_and(|earlier| earlier.was_connected) {
            departures.note_return(source);
            if departures.latest.len() == REMEMBERED {
                departures.latest.pop_front();
            }
            departures.latest.push_back(Departure { name, source, error, was_connected, at });
        }
        Some((source, was_connected))
    }

    /// Comes once all that the peer had sent has been dealt with.
    pub(super) fn tell_departure(
        &self,
        (source, was_connected): (Fingerprint, bool),
        address: Address,
        error: Error,
    ) {
        let Some(listener) = &self.departures.listener else { return };
        let is_only_peer = self.peers.is_connected();
        // The name may have another lane, or a new owner.
        if is_only_peer || self.peers.find(address).is_none() {
            listener.fail_tethered(source, error);
            if was_connected || is_only_peer {
                listener.report_departure(address, error);
            }
        }
    }

    /// See [`crate::Endpoint::report_departures`].
    pub fn report_departures(&mut self, listener: Arc<Receiver>) {
        self.departures.listener = Some(listener);
    }

    /// See [`crate::Endpoint::track`].
    pub fn track(&mut self, address: Address) {
        let listener =
            self.departures.listener.clone().filter(|_| self.peers.find(address).is_none());
        let Some((source, listener)) = listener.and_then(|it| Some((it.tethered_to(address)?, it)))
        else {
            return;
        };
        let departure = self.departures.of(source).filter(|departure| departure.was_connected);
        match departure.map(|it| it.error).map_or_else(|| self.peers.route(address), Err) {
            Ok(_) => {}
            Err(Error::Again) => self.departures.postponed.push(address),
            Err(error) => listener.fail_tethered(source, error),
        }
    }

    pub(super) fn track_postponed(&mut self) {
        std::mem::take(&mut self.departures.postponed)
            .into_iter()
            .for_each(|address| self.track(address));
    }
}
