//! Hands each call to the transport that has the lane. No other part of the network tells them apart.
//!
//! Shared memory is asked first, and it and TCP are called directly, so that the engine's loops are
//! compiled for each. Every other transport is an *adapter*, and is called through its vtable.

use std::io;
use std::time::Instant;

use rustix::event::epoll::EventFlags;
use selvedge_memory::{Buffer, Source, Target};
use selvedge_process::clock::rough_nanos;
use selvedge_process::cold_path;
use selvedge_protocol::frame::Span;
use selvedge_protocol::handshake::{Remote, SHM, STOCK, TCP};

use super::Network;
use crate::in_place::Stream;
use crate::poller::Token;
use crate::shm::Shm;
use crate::stripe::{Stripes, Twins};
use crate::tcp::{Stock, Tcp};
use crate::{
    Access, Aftermath, Arrivals, Direction, Events, FrameSink, Header, LaneId, LaneLimits, Mark,
    Offer, OneSided, Posting, RailTraffic, Readiness, Rights, Role, Socket, Transport,
};

/// The ways in which an endpoint may reach its peers.
#[derive(Default)]
pub struct Transports {
    /// Shared memory, for peers on this host.
    pub shm: bool,
    /// What to prefer to TCP, best first, each with its name in the handshake.
    pub adapters: Vec<(&'static str, Box<dyn Transport + Send>)>,
    /// Two of those that are equal ports of one kind, each with its port's name. They count as the first.
    pub twins: Option<[(&'static str, String); 2]>,
    /// Whether frames may go by TCP. Adapters meet over TCP even if not.
    pub tcp: bool,
}

impl Transports {
    /// Best first.
    pub fn names(&self) -> Vec<&'static str> {
        let second = self.twins.as_ref().map(|[_, (name, _)]| *name);
        let names = self.shm.then_some(SHM).into_iter().chain(self.remote_names());
        names.filter(|&name| Some(name) != second).collect()
    }

    pub(super) fn has_local(&self) -> bool {
        self.shm
    }

    pub(super) fn remote_names(&self) -> Vec<&'static str> {
        self.adapters.iter().map(|(name, _)| *name).chain(self.tcp.then_some(TCP)).collect()
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Shm,
    Tcp,
    /// By its index.
    Adapter(u8),
    /// TCP, whose frames go through [`Stock`].
    Stock,
}

#[derive(Clone, Copy)]
enum Slot {
    Up(Kind),
    /// The transport has a half of the lane, and gets no frames yet.
    Opening(Kind),
    /// With the mark of what had left.
    Down(Mark),
}

pub(super) struct Dispatch {
    shm: Shm,
    pub tcp: Tcp,
    pub stripes: Stripes,
    pub twins: Twins,
    twin_ports: Option<[(&'static str, String); 2]>,
    pub adapters: Vec<(&'static str, Box<dyn Transport + Send>)>,
    spare_arrivals: Arrivals,
    /// By lane.
    slots: Vec<Slot>,
    /// How many lanes the adapters have, and those of them but the first.
    adapter_lanes: u32,
    later_lanes: u32,
    /// Their wait descriptors may be missing from the epoll set.
    has_new_lanes: bool,
    may_sleep: bool,
    /// The service thread sleeps on the lanes in the program's place.
    is_away: bool,
}

/// Evaluates `$call` with `$it` as the transport of a lane that is up, or else gives `$none`.
macro_rules! dispatch {
    ($all:expr, $lane:expr, |$it:ident| $call:expr, $none:expr) => {
        if $all.shm.has($lane) {
            let $it = &mut $all.shm;
            $call
        } else {
            cold_path();
            dispatch!(remote $all, $lane, |$it| $call, $none)
        }
    };
    (remote $all:expr, $lane:expr, |$it:ident| $call:expr, $none:expr) => {
        match $all.slots.get($lane as usize) {
            Some(&Slot::Up(Kind::Adapter(index))) => {
                let $it = &mut *$all.adapters[index as usize].1;
                $call
            }
            Some(Slot::Up(Kind::Tcp)) => {
                let $it = &mut $all.tcp;
                $call
            }
            Some(Slot::Up(Kind::Stock)) => {
                cold_path();
                let $it = &mut Stock(&mut $all.tcp);
                $call
            }
            _ => $none,
        }
    };
}

impl Dispatch {
    pub fn new(wanted: Transports, tcp: Tcp) -> io::Result<Self> {
        Ok(Self {
            shm: if wanted.shm { Shm::new()? } else { Shm::default() },
            tcp,
            stripes: Stripes::default(),
            twins: Twins::default(),
            twin_ports: wanted.twins,
            adapters: wanted.adapters,
            spare_arrivals: Arrivals::NONE,
            slots: Vec::new(),
            adapter_lanes: 0,
            later_lanes: 0,
            has_new_lanes: false,
            may_sleep: false,
            is_away: false,
        })
    }

    fn slot(&self, lane: LaneId) -> Slot {
        self.slots.get(lane as usize).copied().unwrap_or(Slot::Down(0))
    }

    /// The adapter of a lane that is up. The fast paths ask this first, which spares them a table of jumps.
    #[inline(always)]
    fn adapter(&mut self, lane: LaneId) -> Option<&mut (dyn Transport + Send + 'static)> {
        let &Slot::Up(Kind::Adapter(index)) = self.slots.get(lane as usize)? else { return None };
        Some(&mut *self.adapters.get_mut(index as usize)?.1)
    }

    fn transport(&mut self, kind: Kind) -> &mut dyn Transport {
        match kind {
            Kind::Shm => &mut self.shm,
            Kind::Tcp | Kind::Stock => &mut self.tcp,
            Kind::Adapter(index) => &mut *self.adapters[index as usize].1,
        }
    }

    fn all(&mut self) -> impl Iterator<Item = &mut dyn Transport> {
        let adapters = self.adapters.iter_mut().map(|(_, it)| &mut **it as &mut dyn Transport);
        [&mut self.shm as &mut dyn Transport, &mut self.tcp].into_iter().chain(adapters)
    }

    /// Gives a lane that is being made to the transport of this name, and drops any other's half of it.
    pub fn assign(&mut self, lane: LaneId, name: &str) -> &mut dyn Transport {
        let kind = match self.adapters.iter().position(|(other, _)| *other == name) {
            Some(index) => Kind::Adapter(index as u8),
            None if name == SHM => Kind::Shm,
            None if name == STOCK => Kind::Stock,
            None => Kind::Tcp,
        };
        if !matches!(self.slot(lane), Slot::Opening(before) if before == kind) {
            self.close(lane);
            self.slots.resize(self.slots.len().max(lane as usize + 1), Slot::Down(0));
            self.slots[lane as usize] = Slot::Opening(kind);
        }
        self.transport(kind)
    }

    /// The transport to which a lane that is being made has been given.
    pub fn opening(&mut self, lane: LaneId) -> Option<&mut dyn Transport> {
        let Slot::Opening(kind) = self.slot(lane) else { return None };
        Some(self.transport(kind))
    }

    /// Whether that transport will carry frames on the handshake's socket.
    pub fn uses_socket(&self, lane: LaneId) -> bool {
        matches!(self.slot(lane), Slot::Opening(Kind::Tcp | Kind::Stock))
    }

    pub fn attach(&mut self, lane: LaneId, socket: &Socket, role: Role, is_own: bool) {
        let Slot::Opening(kind) = self.slot(lane) else { return };
        self.transport(kind).attach(lane, socket, role, is_own);
        self.slots[lane as usize] = Slot::Up(kind);
        if kind == Kind::Stock {
            Stock(&mut self.tcp).adopt(lane);
        }
        if let Kind::Adapter(index) = kind {
            self.later_lanes += u32::from(index > 0);
            (self.adapter_lanes, self.has_new_lanes) = (self.adapter_lanes + 1, true);
        }
    }

    pub fn close(&mut self, lane: LaneId) {
        let slot @ (Slot::Up(kind) | Slot::Opening(kind)) = self.slot(lane) else { return };
        self.transport(kind).close(lane);
        self.stripes.close(lane);
        self.twins.close(lane);
        self.later_lanes -= u32::from(matches!(slot, Slot::Up(Kind::Adapter(1..))));
        self.adapter_lanes -= u32::from(matches!(slot, Slot::Up(Kind::Adapter(_))));
        self.slots[lane as usize] = Slot::Down(0);
    }

    /// Closes a lane that is up, and keeps the mark of what had left.
    pub fn take_down(&mut self, lane: LaneId) {
        let Slot::Up(kind) = self.slot(lane) else { return };
        let departed = self.transport(kind).departed(lane);
        self.close(lane);
        self.slots[lane as usize] = Slot::Down(departed);
    }

    pub fn take_down_all(&mut self) {
        (0..self.slots.len() as LaneId).for_each(|lane| self.take_down(lane));
    }

    /// Notes a lane that has just been attached, if it is a trunk or a stripe.
    pub fn attach_branches(&mut self, lane: LaneId, remote: &Remote) {
        match self.slot(lane) {
            Slot::Up(Kind::Adapter(index)) => {
                self.twins.attach((lane, index as usize), remote, Instant::now())
            }
            _ => self.stripes.attach(lane, remote, Instant::now()),
        }
    }

    pub fn twins_traffic(&self) -> Vec<RailTraffic> {
        let traffic = |(transport, port): &(&str, String)| {
            let index = self.adapters.iter().position(|(name, _)| name == transport);
            let counted = index.and_then(|index| self.twins.traffic.get(&index)).cloned();
            RailTraffic { name: port.clone(), ..counted.unwrap_or_default() }
        };
        self.twin_ports.iter().flatten().map(traffic).collect()
    }

    pub fn woken(&mut self, index: u32) {
        self.adapters[index as usize].1.woken();
    }

    pub fn set_away(&mut self, is_away: bool) {
        self.is_away = is_away;
        self.shm.set_away(is_away);
    }

    #[inline(always)]
    pub fn poll_adapter(&mut self) -> Option<&mut Arrivals> {
        Some(self.adapters.first_mut()?.1.poll_arrivals(&mut self.spare_arrivals))
    }

    /// Epoll is about to be asked.
    pub fn note_epoll(&mut self) {
        (self.tcp.asked, self.shm.in_use) = (rough_nanos(), false);
    }

    #[inline(always)]
    fn has_remote_lanes(&self) -> bool {
        self.tcp.count | self.adapter_lanes != 0
    }
}

impl Network {
    /// Makes sure that what a transport has kept of a write is sent, whether or not the program polls.
    fn after_write(&mut self, lane: LaneId) {
        match self.transports.slot(lane) {
            Slot::Up(Kind::Tcp | Kind::Stock) => self.schedule.must_poll = true,
            Slot::Up(kind @ Kind::Adapter(_))
                if !self.poller.is_reminded()
                    && self.transports.transport(kind).next_timer().is_some() =>
            {
                self.poller.remind();
            }
            _ => {}
        }
    }

    #[inline(never)]
    fn start_remote(
        &mut self,
        lane: LaneId,
        header: Header,
        payload: &[Source<'_>],
    ) -> Option<usize> {
        let taken =
            dispatch!(remote self.transports, lane, |it| it.start(lane, &header, payload), None);
        self.after_write(lane);
        taken
    }

    #[inline(never)]
    fn start_whole_remote(&mut self, lane: LaneId, header: Header, payload: Source<'_>) -> bool {
        self.schedule.must_poll = true;
        dispatch!(remote self.transports, lane, |it| it.start_whole(lane, &header, payload), false)
    }

    #[inline(never)]
    fn start_frame_otherwise(
        &mut self,
        lane: LaneId,
        frame: Source<'_>,
        is_awaited: bool,
    ) -> Option<Mark> {
        let slot = self.transports.slot(lane);
        self.schedule.must_poll |= !matches!(slot, Slot::Up(Kind::Adapter(_)));
        match slot {
            Slot::Up(Kind::Tcp) => self.transports.tcp.start_frame(lane, frame, is_awaited),
            Slot::Up(Kind::Adapter(0)) => None,
            _ => {
                dispatch!(remote self.transports, lane, |it| it.start_frame(lane, frame, is_awaited), None)
            }
        }
    }

    #[inline(never)]
    fn departed_otherwise(&mut self, lane: LaneId) -> Mark {
        let kept = |slot| if let Slot::Down(departed) = slot { departed } else { 0 };
        dispatch!(remote self.transports, lane, |it| it.departed(lane), kept(self.transports.slot(lane)))
    }

    #[inline(never)]
    fn read_remote(&mut self, lane: LaneId, target: Target<'_>) -> usize {
        dispatch!(remote self.transports, lane, |it| it.read(lane, target), 0)
    }

    #[inline(never)]
    fn finish_slowly(&mut self, lane: LaneId, events: &mut Events) {
        let first = events.len();
        dispatch!(self.transports, lane, |it| it.finish(lane, events), ());
        self.take_down_failed(first, events);
    }

    #[inline(never)]
    fn flush_remote(&mut self) {
        self.transports.tcp.flush();
        if self.transports.adapter_lanes > 0 {
            self.transports.adapters.iter_mut().for_each(|(_, adapter)| adapter.flush());
        }
    }

    #[inline(never)]
    fn poll_remote(&mut self, events: &mut Events) {
        if self.transports.adapter_lanes > 0 {
            match self.transports.twins.is_active() {
                true => self.poll_twins(events),
                false => self.transports.adapters.iter_mut().for_each(|(_, it)| it.poll(events)),
            }
        }
        let Dispatch { shm, tcp, .. } = &mut self.transports;
        if tcp.count == 0 {
            return;
        }
        // Input just found in a ring is handed over first, but never twice in a row.
        if events.is_empty() || self.schedule.countdown.is_multiple_of(2) {
            tcp.poll(events);
            if tcp.is_epoll_due(shm.in_use, !events.is_empty()) {
                self.ask_epoll(events);
            }
        }
        if self.transports.stripes.is_active() {
            self.poll_stripes(events);
        }
        self.schedule.must_poll |= self.transports.tcp.is_busy();
    }
}

impl OneSided for Network {
    fn offer(
        &mut self,
        lane: LaneId,
        token: u32,
        buffer: &Buffer,
        way: Direction,
    ) -> Option<Offer> {
        self.schedule.must_poll = true;
        if self.transports.stripes.is_trunk(lane) {
            return self.transports.stripes.offer(lane, token, buffer, way);
        }
        if self.transports.twins.is_trunk(lane) {
            return self.offer_in_halves(lane, token, buffer, way);
        }
        dispatch!(self.transports, lane, |it| it.offer(lane, token, buffer, way), None)
    }

    fn offer_spare(&mut self, lane: LaneId, token: u32, buffer: &Buffer) -> Option<Offer> {
        self.schedule.must_poll = true;
        dispatch!(self.transports, lane, |it| it.offer_spare(lane, token, buffer), None)
    }

    fn withdraw(&mut self, lane: LaneId, token: u32) {
        let Dispatch { stripes, twins, adapters, .. } = &mut self.transports;
        if twins.is_trunk(lane) {
            return twins.withdraw(adapters, lane, token);
        }
        stripes.withdraw(lane, token);
        dispatch!(self.transports, lane, |it| it.withdraw(lane, token), ())
    }

    fn revoke(&mut self, lane: LaneId) -> bool {
        self.transports.stripes.revoke(lane);
        dispatch!(self.transports, lane, |it| it.revoke(lane), true)
    }

    fn copy(
        &mut self,
        lane: LaneId,
        token: u32,
        local: &Buffer,
        offer: &[u8],
        way: Direction,
    ) -> bool {
        self.schedule.must_poll = true;
        if self.transports.stripes.is_trunk(lane) {
            return self.copy_in_stripes(lane, token, local, offer, way);
        }
        let Dispatch { twins, adapters, .. } = &mut self.transports;
        if twins.is_trunk(lane) {
            return twins.copy(adapters, (lane, token), local, offer, way).is_some();
        }
        dispatch!(self.transports, lane, |it| it.copy(lane, token, local, offer, way), false)
    }

    fn cancel(&mut self, lane: LaneId, token: u32) {
        let Dispatch { stripes, twins, adapters, .. } = &mut self.transports;
        stripes.cancel(lane, token);
        twins.cancel(adapters, lane, token);
        dispatch!(self.transports, lane, |it| it.cancel(lane, token), ())
    }

    fn has_let_go(&mut self, lane: LaneId) -> bool {
        let Dispatch { shm, twins, adapters, .. } = &mut self.transports;
        shm.has_let_go(lane)
            && adapters.iter_mut().all(|(_, adapter)| adapter.has_let_go(lane))
            && twins.have_let_go(adapters, lane)
    }

    fn is_one_sided(&mut self, lane: LaneId, key: Option<u64>) -> bool {
        dispatch!(remote self.transports, lane, |it| it.is_one_sided(lane, key), false)
    }

    #[inline(always)]
    fn access(&mut self, lane: LaneId, access: &Access<'_>) -> Posting {
        dispatch!(remote self.transports, lane, |it| it.access(lane, access), Posting::Busy)
    }

    #[inline(always)]
    fn accessed(&mut self, lane: LaneId) -> Option<u32> {
        dispatch!(remote self.transports, lane, |it| it.accessed(lane), None)
    }

    fn recall_accesses(&mut self, lane: LaneId) {
        dispatch!(remote self.transports, lane, |it| it.recall_accesses(lane), ())
    }

    fn aftermath(&mut self, lane: LaneId) -> Option<Aftermath> {
        self.transports.adapters.iter_mut().find_map(|(_, adapter)| adapter.aftermath(lane))
    }

    fn wants_grant(&mut self, lane: LaneId, key: u64) -> bool {
        self.transports.adapter(lane).is_some_and(|it| it.wants_grant(lane, key))
    }

    fn expose(&mut self, lane: LaneId, key: u64, buffer: &Buffer, rights: Rights) -> Option<Offer> {
        self.transports.adapter(lane)?.expose(lane, key, buffer, rights)
    }

    fn take_grant(&mut self, lane: LaneId, region: Span, grant: &[u8]) {
        self.transports.adapter(lane).into_iter().for_each(|it| it.take_grant(lane, region, grant));
    }

    fn drop_grant(&mut self, lane: LaneId, key: u64) -> bool {
        self.transports.adapter(lane).is_none_or(|it| it.drop_grant(lane, key))
    }

    fn conceal(&mut self, key: u64) {
        self.transports.adapters.iter_mut().for_each(|(_, adapter)| adapter.conceal(key));
    }

    fn grant(&mut self, lane: LaneId, buffer: &Buffer) -> Option<Offer> {
        dispatch!(self.transports, lane, |it| it.grant(lane, buffer), None)
    }

    fn read_granted(
        &mut self,
        lane: LaneId,
        grant: &[u8],
        offset: u64,
        target: Target<'_>,
    ) -> bool {
        dispatch!(self.transports, lane, |it| it.read_granted(lane, grant, offset, target), false)
    }
}

/// Its lanes are made by [`crate::Lanes::dial`] and by callers, and not by the trait's steps.
impl Transport for Network {
    fn prepare(&mut self, may_sleep: bool) {
        self.transports.may_sleep = may_sleep;
        self.transports.all().for_each(|transport| transport.prepare(may_sleep));
    }

    fn limits(&self, lane: LaneId) -> LaneLimits {
        let Dispatch { shm, tcp, adapters, .. } = &self.transports;
        match self.transports.slot(lane) {
            Slot::Up(Kind::Shm) => shm.limits(lane),
            Slot::Up(Kind::Adapter(index)) => {
                let limits = adapters[index as usize].1.limits(lane);
                let copies_in_order =
                    limits.copies_in_order && !self.transports.twins.is_trunk(lane);
                LaneLimits { copies_in_order, ..limits }
            }
            Slot::Up(Kind::Stock) => Stock::narrow(tcp.limits(lane)),
            _ => self.transports.stripes.limits(lane, tcp.limits(lane)),
        }
    }

    #[inline(always)]
    fn start(&mut self, lane: LaneId, header: &Header, payload: &[Source<'_>]) -> Option<usize> {
        match self.transports.shm.has(lane) {
            true => self.transports.shm.start(lane, header, payload),
            false => self.start_remote(lane, *header, payload),
        }
    }

    fn has_room(&mut self, lane: LaneId, len: usize) -> bool {
        dispatch!(self.transports, lane, |it| it.has_room(lane, len), false)
    }

    #[inline]
    fn note_awaited(&mut self, lane: LaneId) {
        if let Slot::Up(Kind::Tcp) = self.transports.slot(lane) {
            self.transports.tcp.note_awaited(lane);
        }
    }

    fn resume(&mut self, lane: LaneId, payload: &[Source<'_>]) -> usize {
        let taken = dispatch!(self.transports, lane, |it| it.resume(lane, payload), 0);
        self.after_write(lane);
        taken
    }

    #[inline(always)]
    fn flush(&mut self) {
        if self.transports.has_remote_lanes() {
            self.flush_remote();
        }
    }

    #[inline(always)]
    fn taken(&mut self, lane: LaneId) -> Mark {
        dispatch!(remote self.transports, lane, |it| it.taken(lane), 0)
    }

    #[inline(always)]
    fn departed(&mut self, lane: LaneId) -> Mark {
        match self.transports.adapter(lane) {
            Some(adapter) => adapter.departed(lane),
            None => self.departed_otherwise(lane),
        }
    }

    #[inline(always)]
    fn poll(&mut self, events: &mut Events) {
        self.schedule.must_poll = false;
        match self.schedule.countdown.checked_sub(1) {
            Some(countdown) => self.schedule.countdown = countdown,
            None => self.run_sweep(events),
        }
        self.transports.shm.poll(events);
        self.schedule.must_poll |= self.transports.shm.is_busy;
        if self.transports.has_remote_lanes() {
            self.poll_remote(events);
        }
    }

    #[inline(always)]
    fn header(&mut self, lane: LaneId) -> Option<Header> {
        dispatch!(self.transports, lane, |it| it.header(lane), None)
    }

    fn defer(&mut self, lane: LaneId) -> Option<Header> {
        dispatch!(remote self.transports, lane, |it| it.defer(lane), None)
    }

    #[inline(always)]
    fn read(&mut self, lane: LaneId, target: Target<'_>) -> usize {
        match self.transports.shm.has(lane) {
            true => self.transports.shm.read(lane, target),
            false => self.read_remote(lane, target),
        }
    }

    #[inline(always)]
    fn finish(&mut self, lane: LaneId, events: &mut Events) {
        match self.transports.shm.is_healthy(lane) {
            true => self.transports.shm.finish(lane, events),
            false => self.finish_slowly(lane, events),
        }
    }

    fn close(&mut self, lane: LaneId) {
        self.close_lane(lane);
    }

    fn is_drained(&mut self) -> bool {
        self.transports.all().all(|transport| transport.is_drained())
    }

    fn arm(&mut self) -> bool {
        self.flush();
        self.schedule.arm();
        if self.transports.twins.is_due() {
            return false;
        }
        let is_awaited = self.transports.may_sleep || self.transports.is_away;
        let Dispatch { shm, tcp, stripes, adapters, adapter_lanes, has_new_lanes, .. } =
            &mut self.transports;
        if is_awaited && std::mem::take(has_new_lanes) {
            for (index, (_, adapter)) in (0..).zip(&*adapters) {
                for descriptor in adapter.wait_descriptors() {
                    let _ = self.poller.watch(Token::Transport(index), descriptor, EventFlags::IN);
                }
            }
        }
        let is_quiet = tcp.arm() & shm.arm() & !self.schedule.is_forced() & !stripes.is_due;
        shm.next_timer().inspect(|&due| self.poller.wake_at(due));
        is_quiet && (*adapter_lanes == 0 || !is_awaited || adapters.iter_mut().all(|it| it.1.arm()))
    }

    fn on_socket(&mut self, lane: LaneId, flags: EventFlags, events: &mut Events) -> bool {
        dispatch!(self.transports, lane, |it| it.on_socket(lane, flags, events), true)
    }

    fn hang_up(&mut self, lane: LaneId) {
        dispatch!(self.transports, lane, |it| it.hang_up(lane), ())
    }

    fn sweep(&mut self, is_forced: bool, events: &mut Events) {
        self.transports.shm.sweep(is_forced, events);
        if self.transports.has_remote_lanes() | is_forced {
            self.transports.all().skip(1).for_each(|transport| transport.sweep(is_forced, events));
        }
    }

    fn next_timer(&self) -> Option<Instant> {
        let adapters = self.transports.adapters.iter().filter_map(|(_, it)| it.next_timer());
        adapters
            .chain(self.transports.tcp.next_timer())
            .chain(self.transports.shm.next_timer())
            .chain(self.transports.stripes.timer)
            .chain(self.transports.twins.timer)
            .min()
    }

    #[inline(always)]
    fn poll_ready(&mut self) -> Readiness {
        if self.schedule.must_poll {
            return Readiness::Unsure;
        }
        let Dispatch { shm, tcp, adapter_lanes, later_lanes, .. } = &mut self.transports;
        match shm.poll_ready() {
            Readiness::Quiet => {}
            found => return found,
        }
        let Some(countdown) = self.schedule.countdown.checked_sub(1) else {
            return Readiness::Unsure;
        };
        self.schedule.countdown = countdown;
        if tcp.count | *adapter_lanes != 0 {
            cold_path();
            // An endpoint seldom has lanes on a second adapter.
            if tcp.count | *later_lanes != 0 {
                let is_due = || countdown % 16 == 0 && tcp.is_epoll_due(shm.in_use, false);
                if *later_lanes > 0 || is_due() {
                    return Readiness::Unsure;
                }
                if *adapter_lanes == 0 {
                    return shm.predict_ready();
                }
            }
            return match shm.predict_ready() {
                Readiness::Quiet => Readiness::Elsewhere,
                expected => expected,
            };
        }
        shm.predict_ready()
    }

    #[inline(always)]
    fn upcoming(&mut self, lane: LaneId) -> Option<u8> {
        dispatch!(self.transports, lane, |it| it.upcoming(lane), None)
    }

    #[inline(always)]
    fn read_in_place_with<S: FrameSink>(&mut self, lane: LaneId, sink: S) -> S::Outcome {
        if self.transports.shm.has(lane) {
            return self.transports.shm.read_in_place_with(lane, sink);
        }
        cold_path();
        if let Some(adapter) = self.transports.adapter(lane) {
            return sink.run(Stream((adapter, lane)));
        }
        match self.transports.slot(lane) {
            Slot::Up(Kind::Tcp) => self.transports.tcp.read_in_place_with(lane, sink),
            _ => S::Outcome::default(),
        }
    }

    #[inline]
    fn keeps_input(&self, lane: LaneId) -> bool {
        self.transports.shm.keeps_input(lane)
    }

    fn can_leave_input(&self, lane: LaneId) -> bool {
        self.keeps_input(lane) || self.transports.tcp.can_leave_input(lane)
    }

    fn await_room(&mut self, lane: LaneId) -> bool {
        self.transports.shm.await_room(lane)
    }

    #[inline(always)]
    fn start_short(
        &mut self,
        lane: LaneId,
        header: &Header,
        fill: impl FnOnce(Target<'_>),
    ) -> bool {
        self.transports.shm.start_short(lane, header, fill)
    }

    #[inline(always)]
    fn start_whole(&mut self, lane: LaneId, header: &Header, payload: Source<'_>) -> bool {
        match self.transports.shm.has(lane) {
            true => self.transports.shm.start_whole(lane, header, payload),
            false => self.start_whole_remote(lane, *header, payload),
        }
    }

    #[inline(always)]
    fn start_frame(&mut self, lane: LaneId, frame: Source<'_>, is_awaited: bool) -> Option<Mark> {
        // An adapter sends all of it at once, or nothing. The first declines a lane that is not its own.
        let first = self.transports.adapters.first_mut();
        first
            .and_then(|(_, adapter)| adapter.start_frame(lane, frame, is_awaited))
            .or_else(|| self.start_frame_otherwise(lane, frame, is_awaited))
    }
}
