//! Polling sockets, and telling epoll what each is waiting for.

use std::mem::MaybeUninit;
use std::time::Instant;

use rustix::event::Timespec;
use rustix::event::epoll::{self, EventFlags};
use selvedge_process::clock::rough_nanos;

use super::polling::QUIET_EPOLL_NS;
use super::timers::LANE_TIMER;
use super::{CARRIER, LISTENER, Network, Slot};
use crate::tcp::socket;
use crate::{Event, Events, Fault, LaneId, Lanes};

/// With more busy sockets than this, one `epoll_wait` beats a `recv` on each.
const HOT_SOCKETS: usize = 2;
const SOCKET_COOLS_NS: u64 = 2_000_000;

impl Network {
    #[inline(never)]
    pub(super) fn poll_remote(&mut self, events: &mut Events) {
        if self.schedule.carried > 0 {
            self.carriers.iter_mut().for_each(|carrier| carrier.poll(events));
        }
        // Input just found in a ring is handed over first, but never twice in a row.
        if self.schedule.sockets == 0 || !events.is_empty() && self.schedule.countdown % 2 == 1 {
            return;
        }
        self.tcp.epoch = self.tcp.epoch.wrapping_add(1);
        if self.schedule.wrote_to_itself {
            self.read_loopback(events);
        }
        let now = rough_nanos();
        let mut cooled = None;
        for (lane, active) in &mut self.hot_sockets {
            let Slot::Tcp(stream) = &mut self.slots[*lane as usize] else { continue };
            if events.contains(&Event::Readable(*lane)) {
                continue;
            }
            if stream.begin(&mut self.tcp) {
                events.push_back(Event::Readable(*lane));
                *active = now;
            } else if now.wrapping_sub(*active) > SOCKET_COOLS_NS {
                cooled = Some(*lane);
            }
        }
        if let Some(lane) = cooled {
            self.hot_sockets.retain(|&(hot, _)| hot != lane);
            self.register(lane);
        }
        let longest = if self.schedule.rings_used && self.hot_sockets.is_empty() { 8 } else { 1 }
            * QUIET_EPOLL_NS;
        let interval = (now.wrapping_sub(self.schedule.news) / 64).min(longest);
        let waited = now.wrapping_sub(self.schedule.asked);
        if waited >= interval && (events.is_empty() || waited >= 4 * QUIET_EPOLL_NS) {
            self.schedule.asked = now;
            self.ask_epoll(events);
        }
    }

    /// What an endpoint sent to itself is read before a peer's answer to something sent later.
    #[cold]
    pub(super) fn read_loopback(&mut self, events: &mut Events) {
        if !std::mem::take(&mut self.schedule.wrote_to_itself) {
            return;
        }
        for &lane in &self.own_sockets {
            let Slot::Tcp(stream) = &mut self.slots[lane as usize] else { continue };
            stream.flush(&mut self.tcp);
        }
        for &lane in &self.own_sockets {
            let Slot::Tcp(stream) = &mut self.slots[lane as usize] else { continue };
            if !events.contains(&Event::Readable(lane)) && stream.begin(&mut self.tcp) {
                events.push_back(Event::Readable(lane));
            }
        }
    }

    /// Tells epoll what a TCP lane is waiting for. A hot one is left out if it can be, which spares the
    /// kernel a wake-up call for each segment.
    pub(super) fn register(&mut self, lane: LaneId) {
        let Slot::Tcp(stream) = &mut self.slots[lane as usize] else { return };
        stream.listed.awaits_room = stream.blocked;
        let Slot::Tcp(stream) = &self.slots[lane as usize] else { return };
        let hot = self.hot_sockets.iter().any(|&(hot, _)| hot == lane);
        let waits = stream.blocked || stream.awaits_departure;
        let flags = if waits { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN };
        if hot && !waits && !self.may_sleep {
            let _ = epoll::delete(&self.epoll, &stream.socket);
        } else if let Err(error) = self.watch(lane, &stream.socket, flags) {
            log::warn!("cannot watch a socket ({error}); see fs.epoll.max_user_watches");
            self.take_down_later(lane, Fault::System(libc::ENOMEM));
        }
    }

    /// Has the lanes whose bytes are awaited wake a sleeper once they have sent them all.
    pub(super) fn watch_departures(&mut self) {
        while let Some(lane) = self.departing.pop() {
            let Slot::Tcp(stream) = &mut self.slots[lane as usize] else { continue };
            stream.listed.departing = false;
            if !std::mem::replace(&mut stream.awaits_departure, true) {
                socket::set_writable_when_sent(&stream.socket, true);
                self.register(lane);
            }
        }
    }

    /// After a write to a TCP lane: makes sure that what is left gets sent, and that silence is seen.
    pub(super) fn wrote(&mut self, lane: LaneId) {
        let Slot::Tcp(stream) = &mut self.slots[lane as usize] else { return };
        self.schedule.restless = true;
        self.schedule.wrote_to_itself |=
            !self.own_sockets.is_empty() && self.own_sockets.contains(&lane);
        if stream.has_output() && !stream.blocked && !stream.listed.unflushed {
            stream.listed.unflushed = true;
            self.unflushed.push(lane);
            if let Some(registration) = &self.registration {
                registration.request();
            }
        }
        let newly_blocked = stream.blocked && !stream.listed.awaits_room;
        let has_leftovers = newly_blocked && stream.has_output();
        if !std::mem::replace(&mut stream.listed.is_timed, true) {
            self.lane_timer.0.push(lane);
            if self.lane_timer.1.is_none() {
                let due = *self.lane_timer.1.insert(Instant::now() + LANE_TIMER);
                self.note_timer(due);
            }
        }
        if has_leftovers {
            self.remind();
        }
        if newly_blocked {
            self.schedule.news = rough_nanos();
            self.register(lane);
        }
    }

    pub(super) fn ask_epoll(&mut self, events: &mut Events) {
        const BATCH: usize = 128;
        self.schedule.rings_used = false;
        let mut ready = [MaybeUninit::uninit(); BATCH];
        let Ok((ready, _)) = epoll::wait(&self.epoll, &mut ready, Some(&Timespec::default()))
        else {
            return;
        };
        if ready.len() == BATCH {
            self.schedule.force_poll();
        }
        for &epoll::Event { flags, data, .. } in &*ready {
            match (data.u64() & !u64::from(u32::MAX), data.u64() as u32) {
                (LISTENER, index) => self.accept(index as usize, events),
                (CARRIER, index) => self.carriers[index as usize].woken(),
                (_, lane) => self.attend(lane, flags, events),
            }
        }
    }

    fn attend(&mut self, lane: LaneId, flags: EventFlags, events: &mut Events) {
        match &mut self.slots[lane as usize] {
            Slot::Tcp(_) => self.attend_stream(lane, flags, events),
            Slot::Shm(ring) => {
                ring.drain_socket();
                self.heat_ring(lane);
            }
            Slot::Carried { carrier, socket } => {
                // The event may be from a dial whose number this lane took earlier in the same batch.
                let Some(fault) = socket.as_ref().and_then(end_of) else { return };
                self.carriers[*carrier].hang_up(lane);
                self.sessions[lane as usize].iter_mut().for_each(|session| session.note(fault));
                socket.take().iter().for_each(|socket| self.unwatch(socket));
            }
            Slot::Handshake(_) => self.advance_handshake(lane, events),
            Slot::Down(_) | Slot::Empty => {}
        }
    }

    fn attend_stream(&mut self, lane: LaneId, flags: EventFlags, events: &mut Events) {
        let Slot::Tcp(stream) = &mut self.slots[lane as usize] else { return };
        let mut changed = flags != EventFlags::IN && std::mem::take(&mut stream.awaits_departure);
        if changed {
            socket::set_writable_when_sent(&stream.socket, false);
        }
        if flags != EventFlags::IN && stream.blocked {
            stream.blocked = false;
            stream.flush(&mut self.tcp);
            changed |= !stream.blocked;
            self.schedule.news = self.schedule.asked;
        }
        let hot = self.hot_sockets.iter().any(|&(hot, _)| hot == lane);
        // A second `begin` would lose what the first one read.
        let queued = events.contains(&Event::Readable(lane));
        if flags != EventFlags::OUT && !queued && stream.begin(&mut self.tcp) {
            events.push_back(Event::Readable(lane));
            if !hot && self.hot_sockets.len() < HOT_SOCKETS {
                self.hot_sockets.push((lane, self.schedule.asked));
                changed |= !self.may_sleep;
            } else if !hot {
                self.schedule.news = self.schedule.asked;
            }
        }
        if changed {
            self.register(lane);
        }
    }
}

/// Why a socket that carries nothing has ended, if it has.
fn end_of(socket: impl std::os::fd::AsFd) -> Option<Fault> {
    let flags = rustix::net::RecvFlags::PEEK | rustix::net::RecvFlags::DONTWAIT;
    match rustix::net::recv(socket, &mut [0; 1], flags) {
        Err(rustix::io::Errno::AGAIN) => None,
        Err(errno) => Some(socket::fault_of(errno)),
        Ok(_) => Some(Fault::Closed),
    }
}
