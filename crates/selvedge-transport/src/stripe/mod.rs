//! Direct copies for a TCP lane with several rails.
//!
//! The lane, or *trunk*, gets a further connection on each rail while it has long transfers. These *stripes*
//! are lanes of the same transport that the engine never hears of. The end that copies cuts the buffer into
//! pieces, and asks each stripe for as many as its speed deserves. [`Twins`] does the like for adapters.

mod connection;
mod pace;
mod trunk;
mod twins;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use connection::{Serial, Stripe};
use selvedge_memory::Buffer;
use selvedge_protocol::handshake::Remote;
use trunk::{Copy, Trunk};
pub(crate) use twins::Twins;

use crate::{Direction, Event, Events, Fault, LaneId, LaneLimits, Offer, Outcome, Transport};

/// From this size up, a second rail gains more than the rendezvous costs.
const STRIPED_FROM: usize = 256 << 10;
/// A stripe that has had nothing to do for this long is closed.
const LINGER: Duration = Duration::from_secs(3);
/// How often that is looked for, and pieces that are overdue, if nothing else causes a poll.
const TICK: Duration = Duration::from_millis(250);

/// All of an endpoint's.
#[derive(Default)]
pub(crate) struct Stripes {
    trunks: BTreeMap<LaneId, Trunk>,
    /// Those that are not idle.
    active: BTreeSet<LaneId>,
    /// Each stripe's trunk.
    owners: BTreeMap<LaneId, LaneId>,
    last_serial: Serial,
    /// The next poll may have work that no descriptor announces.
    pub is_due: bool,
    /// When a poll is needed at the latest.
    pub timer: Option<Instant>,
}

/// What a poll leaves to whoever makes and ends lanes.
#[derive(Default)]
pub(crate) struct Requests {
    /// Stripes to take down.
    pub ended: Vec<(LaneId, Fault)>,
    /// Trunks with copies and no stripe. Each needs one on its way, or [`Stripes::decline`].
    pub bare: Vec<LaneId>,
}

impl Stripes {
    #[inline(always)]
    pub fn is_active(&self) -> bool {
        !self.active.is_empty()
    }

    /// A TCP lane has come up, which may be a trunk or a stripe.
    pub fn attach(&mut self, lane: LaneId, remote: &Remote, now: Instant) {
        if let Some(trunk) = remote.trunk {
            self.owners.insert(lane, trunk);
            self.trunks.entry(trunk).or_default().stripes.push(Stripe::new(lane, now));
            self.wake(trunk);
        } else if remote.stripes_on.is_some() {
            self.trunks.insert(lane, Trunk::default());
        }
    }

    /// Forgets a lane of either kind, with its offers and copies.
    pub fn close(&mut self, lane: LaneId) {
        if self.trunks.remove(&lane).is_some() && self.active.remove(&lane) && !self.is_active() {
            (self.is_due, self.timer) = (false, None);
        }
        if let Some(trunk) = self.owners.remove(&lane).and_then(|it| self.trunks.get_mut(&it)) {
            trunk.remove_stripe(lane);
            self.is_due = true;
        }
    }

    fn wake(&mut self, trunk: LaneId) {
        self.active.insert(trunk);
        self.is_due = true;
    }

    /// What becomes of a lane's `limits` if it is a trunk.
    pub fn limits(&self, lane: LaneId, limits: LaneLimits) -> LaneLimits {
        let direct_from = limits.direct_from.min(STRIPED_FROM);
        let eager_limit = limits.eager_limit.min(STRIPED_FROM - 1);
        let striped = LaneLimits { eager_limit, direct_from, copies_in_order: false, ..limits };
        if self.is_trunk(lane) { striped } else { limits }
    }

    pub fn is_trunk(&self, lane: LaneId) -> bool {
        self.trunks.contains_key(&lane)
    }

    /// A device's memory must be staged, which frames do.
    fn lend(
        &mut self,
        lane: LaneId,
        buffer: &Buffer,
        offered: Option<Direction>,
    ) -> Option<(Serial, &mut Trunk)> {
        let trunk = self.trunks.get_mut(&lane).filter(|_| !buffer.has_device_memory())?;
        self.last_serial += 1;
        // SAFETY: the engine keeps the memory until it has ended the offer, the copy or the lane, or has
        // been told of the copy's end. Each of those drops this.
        trunk.lent.insert(self.last_serial, (unsafe { buffer.duplicate() }, offered));
        Some((self.last_serial, trunk))
    }

    /// See [`crate::OneSided::offer`], as for the next four.
    pub fn offer(
        &mut self,
        lane: LaneId,
        token: u32,
        buffer: &Buffer,
        way: Direction,
    ) -> Option<Offer> {
        let (serial, trunk) = self.lend(lane, buffer, Some(way))?;
        trunk.offers.insert(token, serial);
        Offer::new(&serial.to_le_bytes())
    }

    pub fn withdraw(&mut self, lane: LaneId, token: u32) {
        if let Some(trunk) = self.trunks.get_mut(&lane) {
            trunk.offers.remove(&token).inspect(|&serial| trunk.release(serial));
        }
    }

    pub fn revoke(&mut self, lane: LaneId) {
        if let Some(trunk) = self.trunks.get_mut(&lane) {
            std::mem::take(&mut trunk.offers).into_values().for_each(|it| trunk.release(it));
        }
    }

    /// [`Stripes::start`] or the next poll starts it.
    pub fn copy(
        &mut self,
        lane: LaneId,
        token: u32,
        local: &Buffer,
        offer: &[u8],
        way: Direction,
    ) -> bool {
        let Ok(offer) = offer.try_into().map(Serial::from_le_bytes) else { return false };
        let Some((serial, trunk)) = self.lend(lane, local, None) else { return false };
        let unasked = std::iter::once(0..local.len()).collect();
        trunk.copies.push_back(Copy { token, serial, offer, way, unasked, left: local.len() });
        self.wake(lane);
        true
    }

    /// Asks for a trunk's new copies at once, since the program may not poll for a while.
    pub fn start(&mut self, lanes: &mut impl Transport, lane: LaneId, now: Instant) {
        self.trunks.get_mut(&lane).into_iter().for_each(|trunk| _ = trunk.write(lanes, now));
    }

    pub fn cancel(&mut self, lane: LaneId, token: u32) {
        let Some(trunk) = self.trunks.get_mut(&lane) else { return };
        trunk.ended.retain(|&(other, _)| other != token);
        trunk
            .copies
            .iter()
            .position(|it| it.token == token)
            .inspect(|&at| trunk.end_copy(at, None));
    }

    /// Leaves all of a trunk's copies to frames.
    pub fn decline(&mut self, lane: LaneId) {
        let Some(trunk) = self.trunks.get_mut(&lane) else { return };
        (0..trunk.copies.len()).for_each(|_| trunk.end_copy(0, Some(Outcome::Declined)));
        self.is_due = true;
    }

    /// Follows a poll of `lanes`. It takes the stripes' events from among `events`, and adds the ends of copies.
    pub fn poll(
        &mut self,
        lanes: &mut impl Transport,
        events: &mut Events,
        now: Instant,
    ) -> Requests {
        let (mut requests, mut ours) = (Requests::default(), Events::new());
        events.retain(|&event| {
            let (Event::Readable(lane) | Event::Up(lane) | Event::Down(lane, _)) = event else {
                return true;
            };
            let is_ours = self.owners.contains_key(&lane);
            ours.extend(is_ours.then_some(event));
            !is_ours
        });
        self.is_due = !ours.is_empty();
        while let Some(event) = ours.pop_front() {
            match event {
                Event::Readable(lane) => {
                    let trunk = self.owners.get(&lane).and_then(|it| self.trunks.get_mut(it));
                    trunk.into_iter().for_each(|trunk| trunk.read(lanes, lane, now));
                    lanes.finish(lane, &mut ours);
                }
                Event::Down(lane, fault) => requests.ended.push((lane, fault)),
                Event::Up(_) | Event::Copied(..) | Event::Accessed(..) => {}
            }
        }
        self.active.retain(|&lane| {
            let Some(trunk) = self.trunks.get_mut(&lane) else { return false };
            self.is_due |= trunk.write(lanes, now);
            events.extend(trunk.ended.drain(..).map(|(token, it)| Event::Copied(token, it)));
            for stripe in &trunk.stripes {
                let is_unused = stripe.is_idle() && now - stripe.used_at > LINGER;
                let fault = stripe.fault.or(is_unused.then_some(Fault::Closed));
                requests.ended.extend(fault.map(|fault| (stripe.lane, fault)));
            }
            let is_bare = trunk.stripes.is_empty() && !trunk.copies.is_empty();
            requests.bare.extend(is_bare.then_some(lane));
            !trunk.is_idle()
        });
        let timer = self.timer.filter(|&due| due > now).unwrap_or(now + TICK);
        self.timer = self.is_active().then_some(timer);
        self.is_due &= self.is_active();
        requests
    }
}
