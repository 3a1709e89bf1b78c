//! Direct copies for a lane on one of two equal adapters.
//!
//! The end that offers a long buffer dials a stripe on the other adapter, and offers half on each. Both
//! halves are the adapters' own copies. A stripe serves only its dialler's offers, so that end knows when
//! it can be closed.

use std::collections::BTreeMap;
use std::time::Instant;

use selvedge_memory::Buffer;
use selvedge_protocol::handshake::{Remote, Role};
use serde::{Deserialize, Serialize};

use super::{LINGER, STRIPED_FROM};
use crate::{Direction, Event, Events, Fault, LaneId, Offer, Outcome, RailTraffic, Transport};

/// An endpoint's, each with its name.
type Adapters = [(&'static str, Box<dyn Transport + Send>)];

/// A lane, and the index of its adapter.
type Place = (LaneId, usize);

/// An offer is one of these or none, and then the offer of the trunk's adapter.
#[derive(Serialize, Deserialize)]
struct SecondHalf<'a> {
    connection: u32,
    start: u64,
    offer: &'a [u8],
}

struct Stripe {
    place: Place,
    trunk: LaneId,
    connection: u32,
    /// Present if we dialled it: the tokens of its offers, and when it last had one.
    offers: Option<(Vec<u32>, Instant)>,
}

/// A copy in two halves.
struct Split {
    trunk: LaneId,
    /// The halves that have not ended.
    running: Vec<Place>,
    outcome: Outcome,
}

#[derive(Default)]
pub(crate) struct Twins {
    /// Each with the index of its adapter.
    trunks: BTreeMap<LaneId, usize>,
    stripes: Vec<Stripe>,
    /// By token.
    splits: BTreeMap<u32, Split>,
    /// By adapter: the bytes that have been offered or copied, from here and to here.
    pub traffic: BTreeMap<usize, RailTraffic>,
    /// When a stripe may next have been unused for long enough.
    pub timer: Option<Instant>,
}

impl Twins {
    #[inline(always)]
    pub fn is_active(&self) -> bool {
        !(self.stripes.is_empty() && self.splits.is_empty())
    }

    pub fn is_trunk(&self, lane: LaneId) -> bool {
        self.trunks.contains_key(&lane)
    }

    /// Whether this much is worth a stripe.
    pub fn would_split(buffer: &Buffer) -> bool {
        buffer.len() >= STRIPED_FROM && buffer.is_contiguous() && !buffer.has_device_memory()
    }

    /// An adapter's lane has come up, which may be a trunk or a stripe.
    pub fn attach(&mut self, place: Place, remote: &Remote, now: Instant) {
        if let Some(trunk) = remote.trunk {
            let offers = (remote.role == Role::Dialler).then(|| (Vec::new(), now));
            self.timer = self.timer.or(offers.as_ref().map(|_| now + LINGER));
            self.stripes.push(Stripe { place, trunk, connection: remote.connection, offers });
        } else if remote.stripes_on.is_some() {
            self.trunks.insert(place.0, place.1);
        }
    }

    /// Forgets a lane of either kind, which its adapter has closed.
    pub fn close(&mut self, lane: LaneId) {
        self.trunks.remove(&lane);
        self.stripes.retain(|stripe| stripe.place.0 != lane);
        self.timer.take_if(|_| self.stripes.is_empty());
        self.splits.retain(|_, split| {
            if split.running.extract_if(.., |place| place.0 == lane).count() > 0 {
                split.outcome = Outcome::Declined;
            }
            split.trunk != lane
        });
    }

    /// Whether a copy has ended that no adapter will announce.
    pub fn is_due(&self) -> bool {
        self.splits.values().any(|split| split.running.is_empty())
    }

    fn count(&mut self, adapter: usize, len: usize, is_outward: bool) {
        let traffic = self.traffic.entry(adapter).or_default();
        *if is_outward { &mut traffic.sent } else { &mut traffic.received } += len as u64;
    }

    /// See [`crate::OneSided::offer`], as for the next three.
    pub fn offer(
        &mut self,
        adapters: &mut Adapters,
        (lane, token): (LaneId, u32),
        buffer: &Buffer,
        way: Direction,
    ) -> Option<Offer> {
        let (adapter, middle) = (*self.trunks.get(&lane)?, buffer.len() / 2);
        let is_ours =
            |it: &&mut Stripe| it.trunk == lane && it.offers.is_some() && Self::would_split(buffer);
        let second = self.stripes.iter_mut().find(is_ours).and_then(|stripe| {
            let half = buffer.slice(middle, buffer.len() - middle);
            let offer = adapters[stripe.place.1].1.offer(stripe.place.0, token, &half, way)?;
            stripe.offers.as_mut()?.0.push(token);
            Some((stripe.place.1, stripe.connection, offer))
        });
        let len = if second.is_some() { middle } else { buffer.len() };
        let offer =
            adapters[adapter].1.offer(lane, token, &buffer.slice(0, len), way).and_then(|first| {
                let half = second.as_ref().map(|(_, connection, offer)| SecondHalf {
                    connection: *connection,
                    start: middle as u64,
                    offer: offer.bytes(),
                });
                let mut room = [0; Offer::MAX];
                Offer::new(postcard::to_slice(&(half, first.bytes()), &mut room).ok()?)
            });
        if offer.is_none() {
            self.withdraw(adapters, lane, token);
            return None;
        }
        self.count(adapter, len, way == Direction::Pull);
        second.inspect(|it| self.count(it.0, buffer.len() - len, way == Direction::Pull));
        offer
    }

    pub fn withdraw(&mut self, adapters: &mut Adapters, lane: LaneId, token: u32) {
        self.trunks.get(&lane).inspect(|&&adapter| adapters[adapter].1.withdraw(lane, token));
        for Stripe { place, offers, .. } in self.stripes.iter_mut().filter(|it| it.trunk == lane) {
            if let Some((tokens, used_at)) = offers
                && let Some(at) = tokens.iter().position(|&other| other == token)
            {
                (_, *used_at) = (tokens.swap_remove(at), Instant::now());
                adapters[place.1].1.withdraw(place.0, token);
            }
        }
    }

    pub fn copy(
        &mut self,
        adapters: &mut Adapters,
        (lane, token): (LaneId, u32),
        local: &Buffer,
        offer: &[u8],
        way: Direction,
    ) -> Option<()> {
        let (second, first): (Option<SecondHalf<'_>>, &[u8]) = postcard::from_bytes(offer).ok()?;
        let mut halves = vec![((lane, *self.trunks.get(&lane)?), 0..local.len(), first)];
        if let Some(half) = second.filter(|half| (1..local.len() as u64).contains(&half.start)) {
            let is_it = |it: &&Stripe| (it.trunk, it.connection) == (lane, half.connection);
            halves[0].1.end = half.start as usize;
            halves.push((
                self.stripes.iter().find(is_it)?.place,
                half.start as usize..local.len(),
                half.offer,
            ));
        }
        let mut split = Split { trunk: lane, running: Vec::new(), outcome: Outcome::Done };
        let is_whole = halves.len() == 1;
        for (place, part, offer) in halves {
            if adapters[place.1].1.copy(
                place.0,
                token,
                &local.slice(part.start, part.len()),
                offer,
                way,
            ) {
                self.count(place.1, part.len(), way == Direction::Push);
                split.running.push(place);
            } else {
                // What has been started is left to end.
                split.running.first()?;
                split.outcome = Outcome::Declined;
            }
        }
        self.splits.extend((!is_whole).then_some((token, split)));
        Some(())
    }

    /// It leaves the trunk's half to the caller.
    pub fn cancel(&mut self, adapters: &mut Adapters, lane: LaneId, token: u32) {
        let running = self.splits.remove(&token).into_iter().flat_map(|split| split.running);
        for (stripe, adapter) in running.filter(|place| place.0 != lane) {
            adapters[adapter].1.cancel(stripe, token);
        }
    }

    /// The same for [`crate::OneSided::has_let_go`].
    pub fn have_let_go(&self, adapters: &mut Adapters, lane: LaneId) -> bool {
        let mut places = self.stripes.iter().filter(|it| it.trunk == lane).map(|it| it.place);
        places.all(|(stripe, adapter)| adapters[adapter].1.has_let_go(stripe))
    }

    /// Polls the adapters in place of the caller. It keeps back the stripes' events, makes one of the ends of
    /// each copy's halves, and returns the stripes to take down.
    pub fn poll(&mut self, adapters: &mut Adapters, events: &mut Events) -> Vec<(LaneId, Fault)> {
        let (mut ended, mut found) = (Vec::new(), Events::new());
        for (index, (_, adapter)) in adapters.iter_mut().enumerate() {
            adapter.poll(&mut found);
            for event in found.drain(..) {
                let is_stripe = |lane| self.stripes.iter().any(|stripe| stripe.place.0 == lane);
                match event {
                    Event::Down(lane, fault) if is_stripe(lane) => ended.push((lane, fault)),
                    Event::Readable(lane) if is_stripe(lane) => {
                        ended.push((lane, Fault::ProtocolViolation))
                    }
                    Event::Copied(token, outcome) if self.splits.contains_key(&token) => {
                        self.splits.entry(token).and_modify(|split| {
                            split.running.retain(|place| place.1 != index);
                            split.outcome =
                                if outcome == Outcome::Done { split.outcome } else { outcome };
                        });
                    }
                    other => events.push_back(other),
                }
            }
        }
        self.splits.retain(|&token, split| {
            events.extend(split.running.is_empty().then_some(Event::Copied(token, split.outcome)));
            !split.running.is_empty()
        });
        let now = Instant::now();
        if self.timer.take_if(|due| *due <= now).is_some() {
            for Stripe { place, offers, .. } in &self.stripes {
                match offers {
                    Some((tokens, used_at)) if tokens.is_empty() && now - *used_at >= LINGER => {
                        ended.push((place.0, Fault::Closed))
                    }
                    Some(_) => self.timer = Some(now + LINGER),
                    None => {}
                }
            }
        }
        ended
    }
}
