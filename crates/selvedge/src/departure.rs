//! Hearing that a peer has died or left.

use std::time::{Duration, Instant};

use crate::error::During;
use crate::{Endpoint, Error, Peer, Result};

/// A peer that was connected has died, closed its endpoint, forgotten this one, or fallen silent.
///
/// What it had sent whole can still be received. It keeps its number until it is
/// [forgotten](Endpoint::forget), which a server does next.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Departure {
    /// Which peer.
    pub peer: Peer,
    /// What happened.
    pub reason: Error,
}

/// Each departure is given once, to one caller, in no particular order. Those of a peer that came back and
/// went again before anyone asked count as one.
impl Endpoint {
    fn take_departure(&self) -> Result<Option<Departure>> {
        self.progress();
        let taken = self.0.tracker.departures.take().during("wait for a departure")?;
        Ok(taken.map(|(peer, cause)| Departure {
            peer: Peer(peer),
            reason: Error::new("stay connected", cause),
        }))
    }

    /// The next peer to go. Dropping the future loses none.
    pub async fn departure(&self) -> Result<Departure> {
        let tracker = &self.0.tracker;
        loop {
            let rings = tracker.departures.bell.rings();
            if let Some(departure) = self.take_departure()? {
                return Ok(departure);
            }
            tracker.ensure_reactor().during("start a thread")?;
            tracker.departures.bell.after(rings).await.during("wait for a departure")?;
        }
    }

    /// Blocks for at most `timeout` until a peer has gone. With a timeout of zero it only looks.
    pub fn wait_for_departure(&self, timeout: Duration) -> Result<Option<Departure>> {
        let (tracker, start) = (&self.0.tracker, Instant::now());
        loop {
            let (departure, left) =
                (self.take_departure()?, timeout.saturating_sub(start.elapsed()));
            if departure.is_some() || left.is_zero() {
                return Ok(departure);
            }
            tracker
                .pause_unless(Some(left), || tracker.departures.are_waiting())
                .during("wait for a departure")?;
        }
    }
}
