//! The ways and transports that one lane has to its peer, and which of them it is on.

use std::time::{Duration, Instant};

use super::Handshakes;
use super::search::Search;
use super::steps::Handshake;
use crate::rails::{Rails, Way};
use crate::{LaneId, Name};

/// The wait before a way is tried again doubles between these.
const PAUSES: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(8));

/// When to try something again.
#[derive(Clone, Copy)]
pub(super) struct Backoff {
    pub due: Instant,
    pause: Duration,
}

impl Backoff {
    /// One that is due.
    pub fn new(now: Instant) -> Self {
        Self { due: now, pause: PAUSES.0 }
    }

    /// Says whether it is due, and if so puts off the next time.
    pub fn take(&mut self, now: Instant) -> bool {
        let is_due = self.due <= now;
        if is_due {
            (self.due, self.pause) = (now + self.pause, (2 * self.pause).min(PAUSES.1));
        }
        is_due
    }

    /// What was tried has worked.
    pub fn shorten(&mut self) {
        self.pause = PAUSES.0;
    }
}

pub(super) struct Path {
    pub way: Way,
    /// Present if it is worth a stripe.
    pub stripe: Option<Backoff>,
}

pub(super) struct Paths {
    /// The first is *home*: the way of the lane's first connection, to which it returns.
    pub all: Vec<Path>,
    pub current: usize,
}

impl Paths {
    /// For a lane to `name` whose first handshake this is.
    pub fn new(rails: &Rails, first: &Handshake, name: &Name, now: Instant) -> Self {
        let hello = first.hello.as_ref().filter(|_| first.seen_as().is_none());
        let paired = hello.and_then(|it| Some(rails.pair(&it.rails, it.name.address()?.port())));
        let path =
            |(way, stripes): (Way, bool)| Path { way, stripe: stripes.then(|| Backoff::new(now)) };
        let mut paths = Self { all: paired.into_iter().flatten().map(path).collect(), current: 0 };
        let unpaired = || {
            let mut ways = rails.ways_to(&Name::Ip(name.address()?));
            ways.pop()
        };
        let home = match paths.find(rails, first) {
            Some(index) => Some(paths.all.remove(index)),
            None => first.dialled_way().or_else(unpaired).map(|way| path((way, false))),
        };
        if let Some(home) = home {
            paths.all.retain(|path| path.way != home.way);
            paths.all.insert(0, home);
        }
        paths.all.shrink_to_fit();
        paths
    }

    /// The one that a handshake has come by.
    pub fn find(&self, rails: &Rails, handshake: &Handshake) -> Option<usize> {
        let (ours, theirs) = handshake.channel.addresses?;
        let is_it = |path: &Path| match handshake.dialled_way() {
            Some(way) => way == path.way,
            None => path.way.to.ip() == theirs.ip() && path.way.rail == rails.find(ours.ip()),
        };
        self.all.iter().position(is_it)
    }

    pub fn way(&self) -> Option<Way> {
        self.all.get(self.current).map(|path| path.way)
    }

    pub fn has_spare(&self) -> bool {
        self.all.len() > 1
    }

    pub fn can_stripe(&self) -> bool {
        self.all.iter().filter(|path| path.stripe.is_some()).count() > 1
    }

    /// Home first, but the current way last if it `has_failed`.
    pub fn search(&self, has_failed: bool) -> Search {
        let mut order: Vec<_> = (0..self.all.len()).collect();
        order.sort_by_key(|&index| has_failed && index == self.current);
        Search::new(order.iter().map(|&at| (self.all[at].way, at == 0 || at == self.current)))
    }
}

/// The transport that a lane is on, or is to resume on.
pub(super) struct Placement {
    pub transport: &'static str,
    /// It has fallen silent, which it would take seconds to find out again.
    pub is_silent: bool,
    /// The rank of the best that the lane has been on.
    pub best: usize,
    /// How many probes there have been. Each tries the next of the better transports.
    pub probes: usize,
    /// For a stripe on its twin.
    pub twin: Backoff,
}

impl Handshakes {
    /// Warns that a lane has left a transport for a worse one, once until that works again.
    pub(super) fn note_transport(&mut self, before: &'static str, now: &'static str, peer: &Name) {
        self.failed_transports.retain(|&it| it != now);
        if self.identity.rank(now) > self.identity.rank(before)
            && !self.failed_transports.contains(&before)
        {
            self.failed_transports.push(before);
            log::warn!(
                "the {before} lane to {peer} has failed; {now} carries its traffic until it is back"
            );
        }
    }

    /// The way that a lane between hosts is on.
    pub fn way(&self, lane: LaneId) -> Option<Way> {
        self.session(lane)?.paths.way()
    }

    /// Warns that a way has failed, once for each of our rails until that works again.
    pub(super) fn note_outage(&mut self, way: Way) {
        if !self.failed_rails.contains(&way.rail) {
            self.failed_rails.push(way.rail);
            let way = self.identity.rails.describe(&way);
            log::warn!(
                "the way to {way} has failed; other rails carry its traffic until it is back"
            );
        }
    }

    pub(super) fn note_working(&mut self, way: Way) {
        if let Some(index) = self.failed_rails.iter().position(|&rail| rail == way.rail) {
            self.failed_rails.swap_remove(index);
            log::info!("the way to {} is back", self.identity.rails.describe(&way));
        }
    }
}
