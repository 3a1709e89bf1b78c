//! Hands each call to the transport that has the lane. No other part of the network tells them apart.
//!
//! Shared memory is asked first, and it and TCP are called directly, so that the engine's loops are
//! compiled for each. Every other transport is an *adapter*, and is called through its vtable.

use std::io;
use std::time::Instant;

use selvedge_process::clock::rough_nanos;
use selvedge_protocol::handshake::{Remote, SHM, STOCK, TCP};

use crate::shm::Shm;
use crate::stripe::{Stripes, Twins};
use crate::tcp::{Stock, Tcp};
use crate::{Arrivals, LaneId, Mark, RailTraffic, Readiness, Role, Socket, Transport};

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

// After the macro, which they use.
mod frames;
mod one_sided;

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
    pub fn predict_ready(&mut self) -> Option<Readiness> {
        self.shm.predict_ready()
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
