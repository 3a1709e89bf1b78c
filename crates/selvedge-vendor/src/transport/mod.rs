//! A vendor's RDM provider as a transport. Only its messages and its RMA are used: frames travel
//! in packets through registered slots, and large payloads and accesses by reads and writes.

mod access;
mod device_endpoint;
mod lane;
mod packets;
mod patience;
mod regions;
mod traffic;
mod transfer;
pub mod wire;

use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use access::ACCESS;
use lane::Lane;
use rustix::event::epoll::EventFlags;
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};
use selvedge_memory::{Buffer, Source, Target};
use selvedge_process::Descriptor;
use selvedge_protocol::frame::{Header, Span, kind};
use selvedge_transport::{
    Access, Aftermath, Direction, Event, Events, Fault, LaneId, LaneLimits, LaneTable, Mark, Offer,
    OneSided, Posting, Readiness, Rights, Role, Socket, Transport,
};
use traffic::Traffic;
use transfer::Transfer;
use wire::LaneAddress;

use crate::choice::{Choice, Wishes};

/// How long a cancelled transfer may take to end before the vendor's endpoint is closed to end it.
const PATIENCE: Duration = Duration::from_secs(10);
/// How often a sleeper looks for what the provider will not wake it for.
const NAP: Duration = Duration::from_millis(1);
/// The service thread's naps start at the first, and double up to the second for as long as nothing comes.
const IDLE_NAPS: (Duration, Duration) = (Duration::from_micros(100), Duration::from_micros(12_800));

/// One endpoint's lanes. The vendor's endpoint opens with the first of them.
pub struct Vendor {
    choice: &'static Choice,
    wishes: Wishes,
    traffic: Option<Traffic>,
    /// Lanes that went down with the vendor's endpoint, and have not been reported.
    lost: Vec<LaneId>,
    /// Lanes whose handshake is under way. Until it ends, nothing else drives the provider for their probes.
    opening: Vec<LaneId>,
    timer: Descriptor,
    may_sleep: bool,
    idle_nap: Duration,
    grants: bool,
    aftermaths: LaneTable<Aftermath>,
}

impl Vendor {
    /// It uses the provider's domain of this name if there is one, and with `gpu` asks for `FI_HMEM`. If it
    /// `grants` regions, their pages must stay in place.
    pub fn new(choice: &'static Choice, domain: &str, gpu: bool, grants: bool) -> io::Result<Self> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let timer = Descriptor::open(|| time::timerfd_create(TimerfdClockId::Monotonic, flags))?;
        let wishes = Wishes { domain: CString::new(domain).ok(), gpu, ..Wishes::default() };
        Ok(Self {
            choice,
            wishes,
            traffic: None,
            lost: Vec::new(),
            opening: Vec::new(),
            timer,
            may_sleep: false,
            idle_nap: Duration::ZERO,
            grants,
            aftermaths: LaneTable::default(),
        })
    }

    /// Gives a lane its peer's lane address.
    fn join(&mut self, lane: LaneId, theirs: &[u8]) -> io::Result<&mut Traffic> {
        let provider = &self.choice.provider;
        let Some(LaneAddress { cookie, grants, name }) = LaneAddress::decode(theirs, provider)
        else {
            log::warn!(
                "a peer does not use the vendor's provider {provider:?}, so traffic to it will not"
            );
            return Err(io::ErrorKind::InvalidData.into());
        };
        let traffic = self.traffic.as_mut().ok_or(io::ErrorKind::NotConnected)?;
        let address = traffic.endpoint.address_of(name)?;
        let state = traffic.lane(lane).ok_or(io::ErrorKind::NotConnected)?;
        (state.peer, state.accesses.are_possible) = (Some((address, cookie)), grants);
        Ok(traffic)
    }

    fn lane(&mut self, lane: LaneId) -> Option<&mut Lane> {
        self.traffic.as_mut()?.lane(lane)
    }

    /// Frees a lane that has no transfer left.
    fn forget(&mut self, lane: LaneId) {
        if let Some(state) = self.lane(lane).filter(|state| state.is_attached) {
            let aftermath =
                Aftermath { completed: state.accesses.completed, ..Aftermath::default() };
            self.aftermaths.insert(lane, aftermath);
        }
        self.traffic.iter_mut().for_each(|traffic| traffic.forget(lane));
    }
}

impl OneSided for Vendor {
    fn offer(
        &mut self,
        lane: LaneId,
        token: u32,
        buffer: &Buffer,
        way: Direction,
    ) -> Option<Offer> {
        let traffic = self.traffic.as_mut()?;
        let (pinned, offer) = transfer::expose(&traffic.endpoint, buffer, way)?;
        traffic.offers.insert(token, (lane, pinned));
        Some(offer)
    }

    fn withdraw(&mut self, _: LaneId, token: u32) {
        let offer = self.traffic.as_mut().and_then(|traffic| traffic.offers.remove(&token));
        offer.map(|(_, pinned)| pinned.finish());
    }

    fn copy(
        &mut self,
        lane: LaneId,
        token: u32,
        local: &Buffer,
        offer: &[u8],
        way: Direction,
    ) -> bool {
        let Some(traffic) = &mut self.traffic else { return false };
        let Some((peer, _)) = traffic.lane(lane).and_then(|state| state.peer) else { return false };
        let Some(transfer) =
            Transfer::new(&traffic.endpoint, (lane, peer), token, local, offer, way)
        else {
            return false;
        };
        traffic.transfers.insert(token, transfer);
        traffic.post_transfers();
        true
    }

    fn cancel(&mut self, lane: LaneId, token: u32) {
        self.traffic.iter_mut().for_each(|it| it.recall(lane, |other| other == token));
    }

    fn has_let_go(&mut self, lane: LaneId) -> bool {
        let Some(traffic) = &mut self.traffic else { return true };
        if traffic.recalled_at(lane).is_some() {
            traffic.progress();
        }
        match traffic.recalled_at(lane) {
            Some(since) if since.elapsed() <= PATIENCE => return false,
            Some(_) => {
                log::warn!(
                    "the vendor's provider did not end a transfer, so all its lanes are closed"
                );
                let open = traffic.lanes.iter_mut().filter(|state| !state.is_closed);
                self.lost.extend(open.map(|state| lane::number(state.cookie)));
                self.traffic = None;
            }
            None if traffic.lane(lane).is_some_and(|state| state.is_closed) => self.forget(lane),
            None => {}
        }
        true
    }

    fn is_one_sided(&mut self, lane: LaneId, key: Option<u64>) -> bool {
        self.lane(lane).is_some_and(|Lane { accesses, .. }| {
            accesses.are_possible && key.is_none_or(|key| accesses.is_granted(key))
        })
    }

    fn access(&mut self, lane: LaneId, access: &Access<'_>) -> Posting {
        self.traffic.as_mut().map_or(Posting::Busy, |traffic| traffic.access(lane, access))
    }

    fn recall_accesses(&mut self, lane: LaneId) {
        self.traffic.iter_mut().for_each(|it| it.recall(lane, |token| token & ACCESS != 0));
    }

    fn aftermath(&mut self, lane: LaneId) -> Option<Aftermath> {
        self.aftermaths.remove(lane).map(|aftermath| *aftermath)
    }

    fn wants_grant(&mut self, lane: LaneId, key: u64) -> bool {
        self.lane(lane).is_some_and(|state| state.accesses.wants_grant(key))
    }

    fn expose(&mut self, lane: LaneId, key: u64, buffer: &Buffer, rights: Rights) -> Option<Offer> {
        self.traffic.as_mut().filter(|_| self.grants)?.expose(lane, key, buffer, rights)
    }

    fn take_grant(&mut self, lane: LaneId, region: Span, grant: &[u8]) {
        if let Some(Lane { accesses, peer: Some((_, cookie)), .. }) = self.lane(lane) {
            accesses.take_grant(*cookie, region, grant);
        }
    }

    fn drop_grant(&mut self, lane: LaneId, key: u64) -> bool {
        self.lane(lane).is_none_or(|state| state.accesses.drop_grant(key))
    }

    fn conceal(&mut self, key: u64) {
        self.traffic.iter_mut().for_each(|traffic| _ = traffic.exposed.remove(&key));
    }
}

impl Transport for Vendor {
    fn prepare(&mut self, may_sleep: bool) {
        // A provider that serves accesses as it is polled shows no other sign of them.
        (self.may_sleep, self.wishes.waits) = (may_sleep, may_sleep || self.grants);
    }

    fn open(
        &mut self,
        lane: LaneId,
        socket: &Socket,
        theirs: Option<&[u8]>,
    ) -> io::Result<Vec<u8>> {
        let provider = &self.choice.provider;
        self.wishes.source = socket.local;
        let traffic = match &mut self.traffic {
            Some(traffic) => traffic,
            closed => closed.insert(Traffic::open(self.choice, &self.wishes).inspect_err(|error| {
                log::warn!(
                    "cannot open the vendor's provider {provider:?}, so traffic will not use it: {error}"
                );
            })?),
        };
        let state = Lane::new(lane, selvedge_process::random()?);
        let ours =
            LaneAddress { cookie: state.cookie, grants: self.grants, name: &traffic.endpoint.name }
                .encode(provider);
        traffic.lanes.insert(lane, state);
        self.opening.push(lane);
        theirs.map(|theirs| self.join(lane, theirs)).transpose().map(|_| ours)
    }

    fn confirm(&mut self, lane: LaneId, _: &Socket, theirs: &[u8]) -> io::Result<bool> {
        self.join(lane, theirs)?.probe(lane)
    }

    fn attach(&mut self, lane: LaneId, _: &Socket, _: Role, _: bool) {
        self.opening.retain(|other| *other != lane);
        let Some(traffic) = &mut self.traffic else { return };
        traffic.lane(lane).into_iter().for_each(|state| state.is_attached = true);
        traffic.mark_pending(lane);
    }

    fn limits(&self, _: LaneId) -> LaneLimits {
        LaneLimits {
            name: "vendor",
            eager_limit: 32 * 1024,
            eager_if_room: 0,
            direct_from: 32 * 1024,
            delivers_at_once: false,
            copies_in_order: false,
            needs_grants: true,
            is_stock: false,
        }
    }

    fn start(&mut self, lane: LaneId, header: &Header, payload: &[Source<'_>]) -> Option<usize> {
        let traffic = self.traffic.as_mut()?;
        // A message that takes no fast path is likely to have a completion, which waits for the
        // vendor's.
        let first =
            traffic.send(lane, &header.encode(), payload, 0, header.kind == kind::MESSAGE)?;
        traffic.lane(lane)?.note_frame(header.kind);
        Some(send_rest(traffic, lane, payload, first))
    }

    fn resume(&mut self, lane: LaneId, payload: &[Source<'_>]) -> usize {
        self.traffic.as_mut().map_or(0, |traffic| send_rest(traffic, lane, payload, 0))
    }

    fn taken(&mut self, lane: LaneId) -> Mark {
        self.lane(lane).map_or(0, |state| state.sent)
    }

    fn departed(&mut self, lane: LaneId) -> Mark {
        let Some(traffic) = &mut self.traffic else { return 0 };
        traffic.confirm(lane);
        traffic.lane(lane).map_or(0, |state| state.confirmed)
    }

    fn poll(&mut self, events: &mut Events) {
        if let Some(lane) = self.lost.pop() {
            events.push_back(Event::Down(lane, Fault::TimedOut));
        }
        if let Some(traffic) = &mut self.traffic {
            traffic.poll(events);
        }
    }

    fn header(&mut self, lane: LaneId) -> Option<Header> {
        Some(Header::decode(&self.traffic.as_mut()?.read_header(lane)?))
    }

    fn read(&mut self, lane: LaneId, target: Target<'_>) -> usize {
        self.traffic.as_mut().map_or(0, |traffic| traffic.read(lane, target))
    }

    fn close(&mut self, lane: LaneId) {
        self.lost.retain(|other| *other != lane);
        self.opening.retain(|other| *other != lane);
        let Some(traffic) = &mut self.traffic else { return };
        traffic.close(lane);
        if traffic.recalled_at(lane).is_none() {
            self.forget(lane);
        }
    }

    fn is_drained(&mut self) -> bool {
        let Some(traffic) = &mut self.traffic else { return true };
        let mut is_drained = true;
        for lane in 0..traffic.lanes.bound() {
            let Some(state) = traffic.lane(lane).filter(|state| {
                state.is_attached && state.fault.is_none() && state.hung_up.is_none()
            }) else {
                continue;
            };
            is_drained &= state.in_flight.is_empty() && !state.is_unconfirmed;
            traffic.confirm(lane);
        }
        is_drained
    }

    fn arm(&mut self) -> bool {
        let Some(traffic) = &mut self.traffic else { return self.lost.is_empty() };
        let will_wake = traffic.endpoint.wait_descriptor.is_some();
        let is_waiting = traffic.was_busy || !traffic.pending.is_empty();
        if !will_wake || is_waiting {
            let has_moved = std::mem::take(&mut traffic.has_moved);
            self.idle_nap =
                (u32::from(!has_moved) * 2 * self.idle_nap).clamp(IDLE_NAPS.0, IDLE_NAPS.1);
            let is_idle = !is_waiting && traffic.transfers.is_empty() && traffic.offers.is_empty();
            let nap =
                if self.may_sleep || !is_idle { NAP.min(self.idle_nap) } else { self.idle_nap };
            let it_value = Timespec { tv_sec: 0, tv_nsec: nap.subsec_nanos().into() };
            let once = Itimerspec { it_interval: Timespec::default(), it_value };
            let _ = time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once);
        }
        let has_input =
            |lane: &LaneId| traffic.lanes.get(*lane).is_some_and(|it| !it.inbox.is_empty());
        traffic.news.is_empty()
            && !traffic.pending.iter().any(has_input)
            && (!will_wake || traffic.endpoint.try_wait())
    }

    fn wait_descriptors(&self) -> Vec<(BorrowedFd<'_>, EventFlags)> {
        let own = self.traffic.as_ref().and_then(|traffic| traffic.endpoint.wait_descriptor);
        // SAFETY: the vendor's queue keeps it open while the device endpoint lasts.
        own.map(|fd| unsafe { BorrowedFd::borrow_raw(fd) })
            .into_iter()
            .chain([self.timer.as_fd()])
            .map(|descriptor| (descriptor, EventFlags::IN))
            .collect()
    }

    fn woken(&mut self) {
        let _ = rustix::io::read(&self.timer, &mut [0; 8]);
    }

    fn hang_up(&mut self, lane: LaneId) {
        if let Some(traffic) = &mut self.traffic {
            traffic.lane(lane).into_iter().for_each(|state| state.hung_up = Some(Instant::now()));
            traffic.mark_pending(lane);
        }
    }

    fn sweep(&mut self, _: bool, _: &mut Events) {
        self.traffic.iter_mut().filter(|_| !self.opening.is_empty()).for_each(Traffic::progress);
        self.traffic.iter().for_each(|traffic| traffic.endpoint.regions.cache.sweep());
    }

    fn next_timer(&self) -> Option<Instant> {
        (!self.opening.is_empty()).then(|| Instant::now() + NAP)
    }

    fn poll_ready(&mut self) -> Readiness {
        match &mut self.traffic {
            _ if !self.lost.is_empty() => Readiness::Unsure,
            Some(traffic) => traffic.poll_ready(),
            None => Readiness::Quiet,
        }
    }

    fn arrived(&mut self, lane: LaneId, passed: usize) -> Source<'_> {
        self.traffic.as_mut().map_or(Source::EMPTY, |traffic| traffic.arrived(lane, passed))
    }

    fn start_frame(&mut self, lane: LaneId, frame: Source<'_>, _: bool) -> Option<Mark> {
        self.traffic.as_mut()?.send(lane, &[], &[frame], 0, false)?;
        let state = self.lane(lane)?;
        frame.first().inspect(|&[kind]| state.note_frame(kind));
        Some(state.sent)
    }
}

/// Sends `payload` from `done` on, for as long as the provider takes it, and says how far that got.
#[inline]
fn send_rest(
    traffic: &mut Traffic,
    lane: LaneId,
    payload: &[Source<'_>],
    mut done: usize,
) -> usize {
    let len: usize = payload.iter().map(|piece| piece.len()).sum();
    while done < len {
        let Some(count) = traffic.send(lane, &[], payload, done, false) else { break };
        done += count;
    }
    done
}
