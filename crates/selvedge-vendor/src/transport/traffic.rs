//! Everything that exists once the vendor's endpoint is open: its lanes, packets and transfers.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io;
use std::time::Instant;

use selvedge_ffi::{FI_EAGAIN, FI_ECANCELED};
use selvedge_memory::{Source, Target};
use selvedge_transport::{Event, Events, Fault, LaneId, LaneTable, Outcome, Readiness};

use super::access::ACCESS;
use super::device_endpoint::{DeviceEndpoint, Ended};
use super::lane::{self, Arrived, Lane};
use super::packets::{Context, PACKET, PREFIX, Packets, Purpose};
use super::patience;
use super::regions::Pinned;
use super::transfer::Transfer;
use crate::choice::{Choice, Wishes};

const POSTED_RECEIVES: usize = 64;
/// The most sends of one lane that are under way, so that a slow peer cannot take every slot.
const SEND_WINDOW: usize = 64;

pub struct Traffic {
    /// First, because closing it ends every operation, and only then may their memory go.
    pub endpoint: DeviceEndpoint,
    pub lanes: LaneTable<Lane>,
    /// Lanes with input, a fault or a hang-up, which each poll looks at.
    pub pending: Vec<LaneId>,
    pub offers: HashMap<u32, (LaneId, Pinned)>,
    pub transfers: HashMap<u32, Box<Transfer>>,
    /// Our regions that peers have been granted, by their keys.
    pub exposed: HashMap<u64, Pinned>,
    pub last_access: u32,
    /// The ends of copies and accesses, which are still to be reported.
    pub news: Vec<(LaneId, Event)>,
    /// Whether the provider has turned something away since the last poll.
    pub was_busy: bool,
    /// Whether it has ended anything since this was last taken.
    pub has_moved: bool,
    /// `poll_ready` has just driven the provider, and left what it found to a poll.
    has_news: bool,
    posted: usize,
    ended: Vec<Ended>,
    pub packets: Packets,
}

// SAFETY: `ended` is empty between calls, and the rest owns what it points to.
unsafe impl Send for Traffic {}

impl Traffic {
    pub fn open(choice: &Choice, wishes: &Wishes) -> io::Result<Self> {
        let endpoint = DeviceEndpoint::open(choice, wishes)?;
        if endpoint.max_size < PACKET {
            return Err(io::Error::other(format!(
                "its messages hold only {} bytes",
                endpoint.max_size
            )));
        }
        let mut traffic = Self {
            endpoint,
            lanes: LaneTable::default(),
            pending: Vec::new(),
            offers: HashMap::new(),
            transfers: HashMap::new(),
            exposed: HashMap::new(),
            last_access: 0,
            news: Vec::new(),
            was_busy: false,
            has_moved: false,
            has_news: false,
            posted: 0,
            ended: Vec::new(),
            packets: Packets::new(),
        };
        traffic.replenish();
        if traffic.posted == 0 {
            return Err(io::Error::other("it takes no receive"));
        }
        Ok(traffic)
    }

    #[inline]
    pub fn lane(&mut self, lane: LaneId) -> Option<&mut Lane> {
        self.lanes.get_mut(lane)
    }

    /// Stops a lane's transfers that are wanted, by their tokens. A piece that is posted is left to end.
    pub fn recall(&mut self, lane: LaneId, is_wanted: impl Fn(u32) -> bool) {
        self.transfers.retain(|&token, transfer| {
            let stays = transfer.lane != lane || !is_wanted(token);
            if !stays {
                transfer.recalled_at.get_or_insert_with(Instant::now);
            }
            stays || transfer.is_posted
        });
        self.news.retain(|&(owner, event)| {
            !matches!(event, Event::Copied(token, _) if owner == lane && is_wanted(token))
        });
    }

    /// When the oldest of those was recalled, if any has yet to end.
    pub fn recalled_at(&self, lane: LaneId) -> Option<Instant> {
        self.transfers.values().filter(|it| it.lane == lane).filter_map(|it| it.recalled_at).min()
    }

    /// Ends a lane's traffic. It is kept until its transfers have ended, since accesses complete through it.
    pub fn close(&mut self, lane: LaneId) {
        self.recall(lane, |_| true);
        self.pending.retain(|other| *other != lane);
        self.offers.retain(|_, (owner, _)| *owner != lane);
        if let Some(state) = self.lane(lane) {
            (state.is_closed, state.is_reported, state.fault) = (true, true, Some(Fault::Closed));
        }
    }

    pub fn forget(&mut self, lane: LaneId) {
        self.pending.retain(|other| *other != lane);
        self.news.retain(|(owner, _)| *owner != lane);
        let slots = self.lanes.remove(lane).into_iter().flat_map(|state| state.into_slots());
        slots.for_each(|slot| self.packets.give_back(slot));
    }

    #[inline]
    pub fn mark_pending(&mut self, lane: LaneId) {
        if !self.pending.contains(&lane) {
            self.pending.push(lane);
        }
    }

    pub fn fail(&mut self, lane: LaneId, fault: Fault) {
        if let Some(state) = self.lane(lane) {
            state.fault.get_or_insert(fault);
            self.mark_pending(lane);
        }
    }

    /// Sends `head` and as much of `payload`, after `skip` bytes, as one packet holds, and says how
    /// much that was. With `confirm`, its completion is awaited however short it is.
    #[inline]
    pub fn send(
        &mut self,
        lane: LaneId,
        head: &[u8],
        payload: &[Source<'_>],
        mut skip: usize,
        confirm: bool,
    ) -> Option<usize> {
        let state = self.lanes.get_mut(lane)?;
        let (address, cookie) =
            state.peer.filter(|_| state.fault.is_none() && state.in_flight.len() < SEND_WINDOW)?;
        let slot = self.packets.take(&self.endpoint)?;
        let target = self.packets.target(slot);
        let start = target.gather(&[state.prefix(cookie)[..].into(), head.into()]);
        let mut len = start;
        for piece in payload {
            len += target.skip(len).copy_from(piece.skip(skip));
            skip = skip.saturating_sub(piece.len());
        }
        let place = self.packets.locate(slot);
        let injects = !confirm && len <= self.endpoint.inject_size;
        let code = if injects {
            // SAFETY: the provider copies the packet before it returns.
            unsafe { self.endpoint.inject(place.0, len, address) }
        } else {
            let context = self.packets.context(slot, Purpose::Send(slot, state.cookie));
            // SAFETY: the slot is registered, and is not given back until its send has ended.
            unsafe { self.endpoint.send(place, len, address, context) }
        };
        if injects || code != 0 {
            self.packets.give_back(slot);
        }
        match -code as i32 {
            0 => {
                state.refusal.end();
                (state.sent, state.is_unconfirmed) = (state.sent.wrapping_add(1), injects);
                state.in_flight.extend((!injects).then_some((Some(slot), state.sent)));
                return Some(len - start);
            }
            FI_EAGAIN if !state.refusal.is_over(patience::REFUSAL) => self.was_busy = true,
            FI_EAGAIN => self.fail(lane, Fault::System(libc::ETIMEDOUT)),
            code => self.send_failed(lane, code),
        }
        None
    }

    /// Fills as much of `target` as has arrived.
    #[inline]
    pub fn read(&mut self, lane: LaneId, target: Target<'_>) -> usize {
        let Some(state) = self.lanes.get_mut(lane) else { return 0 };
        let mut done = 0;
        while let Some(packet) = state.inbox.front_mut() {
            let count = target.skip(done).copy_from(self.packets.unread(packet));
            (done, packet.start) = (done + count, packet.start + count);
            if packet.start < packet.end {
                break;
            }
            self.packets.give_back(packet.slot);
            state.inbox.pop_front();
        }
        if state.is_quiet() {
            self.pending.retain(|other| *other != lane);
        }
        done
    }

    /// A whole header, which never spans two packets.
    #[inline]
    pub fn read_header<const LEN: usize>(&mut self, lane: LaneId) -> Option<[u8; LEN]> {
        let mut bytes = [0; LEN];
        match self.read(lane, bytes.as_mut_slice().into()) {
            0 => None,
            count if count == LEN => Some(bytes),
            _ => {
                self.fail(lane, Fault::ProtocolViolation);
                None
            }
        }
    }

    fn replenish(&mut self) {
        while self.posted < POSTED_RECEIVES.min(self.endpoint.receive_depth) {
            let Some(slot) = self.packets.take(&self.endpoint) else { return };
            let context = self.packets.context(slot, Purpose::Receive(slot));
            // SAFETY: the slot is registered, and is not given back until its receive has ended.
            if unsafe { self.endpoint.receive(self.packets.locate(slot), PACKET, context) } != 0 {
                self.was_busy = true;
                return self.packets.give_back(slot);
            }
            self.posted += 1;
        }
    }

    /// Drives the provider and handles what has ended.
    #[inline]
    pub fn progress(&mut self) {
        self.was_busy = false;
        // Here and not as each is used, to keep it off the way from a message to its reply.
        self.replenish();
        let mut ended = std::mem::take(&mut self.ended);
        self.endpoint.poll(&mut ended);
        self.has_moved |= !ended.is_empty();
        for (context, result) in ended.drain(..) {
            if context.is_null() {
                // An injection has failed, on a lane unknown. A packet behind it shows its peer the gap.
                (0..self.lanes.bound()).for_each(|lane| self.confirm(lane));
                continue;
            }
            // SAFETY: it is a context of ours, which lasts until its operation has ended.
            match unsafe { (*context.cast::<Context>()).purpose } {
                Purpose::Receive(slot) => {
                    self.received(slot, result.unwrap_or(0));
                    // The packet may have been any lane's. One that is cancelled failed at its sender too.
                    if let Some(code) = result.err().filter(|code| *code != FI_ECANCELED) {
                        (0..self.lanes.bound())
                            .for_each(|lane| self.fail(lane, Fault::System(code)));
                    }
                }
                Purpose::Send(slot, cookie) => self.sent(slot, cookie, result.err()),
                Purpose::Transfer(token) => self.transferred(token, result.is_ok()),
            }
        }
        self.ended = ended;
        if !self.transfers.is_empty() {
            self.post_transfers();
        }
    }

    fn received(&mut self, slot: u32, len: usize) {
        self.posted -= 1;
        let (mut cookie, mut sequence) = ([0; 8], [0; 4]);
        Target::from(&mut cookie[..]).copy_from(self.packets.source(slot));
        Target::from(&mut sequence[..]).copy_from(self.packets.source(slot).skip(8));
        let cookie = u64::from_le_bytes(cookie);
        let number = lane::number(cookie);
        let Some(state) = self
            .lane(number)
            .filter(|state| state.cookie == cookie && (PREFIX..=PACKET).contains(&len))
        else {
            return self.packets.give_back(slot);
        };
        if let Some(twin) =
            state.accept(u32::from_le_bytes(sequence), Arrived { slot, start: PREFIX, end: len })
        {
            self.packets.give_back(twin.slot);
            self.fail(number, Fault::ProtocolViolation);
        }
        self.mark_pending(number);
    }

    fn sent(&mut self, slot: u32, cookie: u64, error: Option<i32>) {
        self.packets.give_back(slot);
        let number = lane::number(cookie);
        let Some(state) = self.lane(number).filter(|state| state.cookie == cookie) else { return };
        match error {
            Some(code) => self.send_failed(number, code),
            None => state.note_sent(slot),
        }
    }

    fn send_failed(&mut self, lane: LaneId, code: i32) {
        let Some(state) = self.lane(lane) else { return };
        state.send_failed.get_or_insert_with(Instant::now);
        self.fail(lane, Fault::System(code));
    }

    /// Puts an empty packet behind injected ones, whose completion speaks for them.
    pub fn confirm(&mut self, lane: LaneId) {
        if self.lane(lane).is_some_and(|state| state.is_unconfirmed) {
            self.send(lane, &[], &[], 0, true);
        }
    }

    /// Sends a new lane's first packet, and says whether it has got through. Two hosts can each have an
    /// adapter and yet be on separate fabrics.
    pub fn probe(&mut self, lane: LaneId) -> io::Result<bool> {
        if self.lane(lane).is_some_and(|state| state.sent == 0) {
            self.send(lane, &[], &[], 0, true);
        }
        self.progress();
        let state = self.lane(lane).ok_or(io::ErrorKind::NotConnected)?;
        if state.confirmed > 0 || state.fault.is_none() && !state.probe.is_over(patience::PROBE) {
            return Ok(state.confirmed > 0);
        }
        let reason = "the vendor's provider does not reach the peer";
        Err(io::Error::new(io::ErrorKind::HostUnreachable, reason))
    }

    fn transferred(&mut self, token: u32, succeeded: bool) {
        let Entry::Occupied(mut entry) = self.transfers.entry(token) else { return };
        let is_whole = succeeded && entry.get_mut().advance();
        if succeeded && !is_whole && entry.get().recalled_at.is_none() {
            return;
        }
        let transfer = entry.remove();
        let is_done = is_whole && transfer.pinned.finish();
        if token & ACCESS != 0 {
            self.accessed(transfer.lane, token, is_done);
        } else if transfer.recalled_at.is_none() {
            let outcome = if is_done { Outcome::Done } else { Outcome::Declined };
            self.news.push((transfer.lane, Event::Copied(token, outcome)));
        }
    }

    pub fn post_transfers(&mut self) {
        self.transfers.retain(|token, transfer| {
            let goes_on = transfer.is_posted || transfer.post(&self.endpoint);
            self.was_busy |= !transfer.is_posted;
            let refusal = (transfer.lane, Event::Copied(*token, Outcome::Declined));
            self.news.extend((!goes_on).then_some(refusal));
            goes_on
        });
    }

    /// See [`selvedge_transport::Transport::poll_ready`].
    #[inline]
    pub fn poll_ready(&mut self) -> Readiness {
        if self.pending.is_empty() && self.news.is_empty() {
            self.progress();
            self.has_news = !(self.pending.is_empty() && self.news.is_empty());
        }
        match self.pending[..] {
            _ if !self.news.is_empty() => Readiness::Unsure,
            [] => Readiness::Quiet,
            [lane] => self
                .arrived(lane, 0)
                .first()
                .map_or(Readiness::Unsure, |[kind]| Readiness::ready(lane, kind)),
            _ => Readiness::Unsure,
        }
    }

    /// See [`selvedge_transport::Transport::arrived`].
    #[inline]
    pub fn arrived(&mut self, lane: LaneId, passed: usize) -> Source<'_> {
        let Some(state) = self.lanes.get_mut(lane) else { return Source::EMPTY };
        if let Some(packet) = state.inbox.front_mut().filter(|_| passed > 0) {
            (packet.start, self.has_news) = (packet.start + passed, false);
            if packet.start >= packet.end {
                self.packets.give_back(packet.slot);
                state.inbox.pop_front();
            }
            if state.is_quiet() {
                self.pending.retain(|other| *other != lane);
            }
        }
        state.inbox.front().map_or(Source::EMPTY, |packet| self.packets.unread(packet))
    }

    /// Says what the engine should act on. Input is reported at every poll until it has been read.
    #[inline]
    pub fn poll(&mut self, events: &mut Events) {
        if !std::mem::take(&mut self.has_news) {
            self.progress();
        }
        if !self.news.is_empty() {
            events.extend(self.news.drain(..).map(|(_, event)| event));
        }
        self.pending.retain(|&lane| {
            let Some(state) = self.lanes.get_mut(lane) else { return false };
            let is_early = state.awaits_last_packets();
            if state.hung_up.is_some() && !is_early {
                // That explains a failed send better than the provider does.
                state.fault.take_if(|_| state.send_failed.is_some());
                state.fault.get_or_insert(Fault::Closed);
            }
            if state.has_lost_a_packet() {
                state.fault.get_or_insert(Fault::System(libc::EIO));
            }
            match state.fault {
                _ if state.is_reported || !state.is_attached => return false,
                _ if !state.inbox.is_empty() => events.push_back(Event::Readable(lane)),
                Some(fault) if !is_early => {
                    state.is_reported = true;
                    events.push_back(Event::Down(lane, fault));
                }
                _ => return !state.is_quiet(),
            }
            true
        });
    }
}
