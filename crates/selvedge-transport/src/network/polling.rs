//! Finding work cheaply: busy links are polled directly, and everything else at a slower pace.

use std::mem::MaybeUninit;
use std::time::{Duration, Instant};

use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use selvedge_process::clock::rough_nanos;
use selvedge_process::seldom;

use super::{CARRIER, LISTENER, Network, Slot};
use crate::tcp::socket;
use crate::{Event, Events, Fault, Glance, LinkId, Links, Peer, Transport};

/// Polls between sweeps, which park idle rings and look at one parked ring.
const SWEEP: u32 = 512;
/// Glances in a row that may find a ring ready before the other links get a poll.
const STREAK: u32 = 32;
/// With more polled rings than this, going to sleep leaves the idle ones to the doorbell.
const HOT_RINGS_ASLEEP: usize = 8;
/// With more busy sockets than this, one `epoll_wait` beats a `recv` on each.
const HOT_SOCKETS: usize = 2;
const SOCKET_COOLS_NS: u64 = 2_000_000;
/// Epoll is asked at every poll just after it had news, and this seldom once it has long had none.
const QUIET_EPOLL_NS: u64 = 16_000;
const PATROL: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Pace {
    /// Polls until the next sweep.
    countdown: u32,
    streak: u32,
    /// A glance has found a ring ready since epoll was last asked.
    rings_used: bool,
    /// Something is under way that a glance would not see: a copy, a hang-up, or a busy socket.
    pub restless: bool,
    /// How many TCP links and carried links there are.
    pub sockets: u32,
    pub carried: u32,
    wrote_to_itself: bool,
    stirred: bool,
    /// [`Links::arm`] was called, and there has been no poll since.
    armed: bool,
    /// Carriers' descriptors may be missing from the epoll set.
    pub carriers_changed: bool,
    /// When epoll was last asked, and when it last had news.
    asked: u64,
    news: u64,
    swept: usize,
}

impl Pace {
    pub fn stir(&mut self) {
        (self.stirred, self.restless, self.countdown) = (true, true, 0);
    }

    #[inline(always)]
    pub fn has_remote_links(&self) -> bool {
        self.sockets | self.carried != 0
    }
}

impl Network {
    #[inline(always)]
    pub(super) fn glance_at_links(&mut self) -> Glance {
        if self.pace.restless {
            return Glance::Unsure;
        }
        if let Some(shm) = &mut self.shm {
            shm.epoch = shm.epoch.wrapping_add(1);
            for &link in &self.hot_rings {
                if let Some(Slot::Shm(ring)) = self.slots.get(link as usize)
                    && let Some(kind) = ring.upcoming()
                {
                    (self.pace.streak, self.pace.rings_used) = (self.pace.streak + 1, true);
                    return match self.pace.streak {
                        ..STREAK => Glance::ready(link, kind),
                        _ => Glance::Unsure,
                    };
                }
            }
            if shm.doorbell().has_rung() {
                return Glance::Unsure;
            }
        }
        let Some(countdown) = self.pace.countdown.checked_sub(1) else { return Glance::Unsure };
        (self.pace.countdown, self.pace.streak) = (countdown, 0);
        if self.pace.has_remote_links() {
            seldom();
            if countdown % 16 == 0 {
                seldom();
                if self.pace.sockets > 0 && self.is_epoll_due() {
                    return Glance::Unsure;
                }
            }
            if self.pace.carried > 0 {
                // An endpoint seldom has two kinds of network hardware.
                let [carrier] = &mut self.carriers[..] else { return Glance::Unsure };
                match carrier.glance() {
                    Glance::Quiet => {}
                    Glance::Next { link, kind, .. } => return Glance::ready(link, kind),
                    _ => return Glance::Unsure,
                }
            }
        }
        self.glance_ahead()
    }

    /// Waiting for one ring would keep the others waiting, so it is done only for a sole busy one.
    #[inline(always)]
    fn glance_ahead(&mut self) -> Glance {
        if let [link] = self.hot_rings[..]
            && let Some(Slot::Shm(ring)) = self.slots.get_mut(link as usize)
            && let Some(kind) = ring.expect_answer()
        {
            return Glance::Next { link, kind, has_come: false };
        }
        Glance::Quiet
    }

    #[inline(never)]
    fn is_epoll_due(&self) -> bool {
        // Rings that are in use are worth more than sockets that have long been idle.
        let interval = if self.pace.rings_used { 8 * QUIET_EPOLL_NS } else { QUIET_EPOLL_NS };
        rough_nanos().wrapping_sub(self.pace.asked) >= interval
    }

    #[inline(always)]
    pub(super) fn poll_everything(&mut self, events: &mut Events) {
        (self.pace.streak, self.pace.restless) = (0, false);
        match self.pace.countdown.checked_sub(1) {
            Some(countdown) => self.pace.countdown = countdown,
            None => self.sweep(events),
        }
        if self.shm.as_ref().is_some_and(|shm| shm.doorbell().has_rung()) {
            self.answer_doorbell();
        }
        if let Some(shm) = &mut self.shm {
            shm.epoch = shm.epoch.wrapping_add(1);
            for &link in &self.hot_rings {
                let Some(Slot::Shm(ring)) = self.slots.get_mut(link as usize) else { continue };
                if ring.has_copies() {
                    ring.advance_copies(shm, link, events);
                }
                self.pace.restless |= ring.has_copies() | ring.hung_up;
                if ring.is_readable() | ring.hung_up {
                    events.push_back(Event::Readable(link));
                }
            }
        }
        if self.pace.has_remote_links() {
            self.poll_remote(events);
            let pace = &mut self.pace;
            let has_news = pace.asked.wrapping_sub(pace.news) < 64 * QUIET_EPOLL_NS;
            pace.restless |= has_news || !self.hot_sockets.is_empty();
        }
    }

    #[cold]
    fn answer_doorbell(&mut self) {
        if let Some(shm) = &self.shm {
            shm.doorbell().answer(self.slots.len(), &mut self.scratch);
        }
        while let Some(link) = self.scratch.pop() {
            self.heat_ring(link);
        }
    }

    pub(super) fn heat_ring(&mut self, link: LinkId) {
        if let Slot::Shm(ring) = &mut self.slots[link as usize] {
            ring.set_parked(false);
            self.pace.restless = true;
            if !std::mem::replace(&mut ring.hot, true) {
                // As with TCP, what it sent to itself comes first.
                let is_own = |peer: &Peer| peer.instance == self.instance;
                let is_first = self.peers[link as usize].as_ref().is_some_and(is_own);
                self.hot_rings.insert(if is_first { 0 } else { self.hot_rings.len() }, link);
            }
        }
    }

    #[inline(never)]
    fn sweep(&mut self, events: &mut Events) {
        events.extend(self.early.drain(..));
        let woken = std::mem::take(&mut self.pace.armed);
        if let Some(shm) = self.shm.as_ref().filter(|_| woken) {
            shm.doorbell().wake_up();
        }
        // Sockets that are only waiting for a peer to come or go are watched by the service thread.
        let stirred = std::mem::take(&mut self.pace.stirred) || woken || !self.meetings.is_empty();
        if stirred {
            self.pace.asked = rough_nanos();
            self.ask_epoll(events);
            self.run_timers(events);
        }
        self.pace.countdown = if self.meetings.is_empty() { SWEEP } else { 0 };
        self.pace.restless |= !self.meetings.is_empty();
        let Some(shm) = &mut self.shm else { return };
        // The last ring stays hot: polling it costs no more than polling the doorbell.
        let mut others = self.hot_rings.len().saturating_sub(1);
        self.hot_rings.retain(|&link| match &mut self.slots[link as usize] {
            Slot::Shm(ring) if others > 0 && !stirred && !ring.hung_up => {
                ring.hot = !ring.cools();
                others -= usize::from(!ring.hot);
                ring.hot
            }
            _ => true,
        });
        self.pace.swept = (self.pace.swept + 1) % self.slots.len().max(1);
        if let Some(Slot::Shm(ring)) = self.slots.get_mut(self.pace.swept) {
            ring.tidy(shm);
            if !ring.hot && ring.is_readable() {
                self.heat_ring(self.pace.swept as LinkId);
            }
        }
    }

    #[inline(never)]
    fn poll_remote(&mut self, events: &mut Events) {
        if self.pace.carried > 0 {
            self.carriers.iter_mut().for_each(|carrier| carrier.poll(events));
        }
        // Input just found in a ring is handed over first, but never twice in a row.
        if self.pace.sockets == 0 || !events.is_empty() && self.pace.countdown % 2 == 1 {
            return;
        }
        self.tcp.epoch = self.tcp.epoch.wrapping_add(1);
        if std::mem::take(&mut self.pace.wrote_to_itself) {
            self.hear_itself(events);
        }
        let now = rough_nanos();
        let mut cooled = None;
        for (link, active) in &mut self.hot_sockets {
            let Slot::Tcp(stream) = &mut self.slots[*link as usize] else { continue };
            if events.contains(&Event::Readable(*link)) {
                continue;
            }
            if stream.begin(&mut self.tcp) {
                events.push_back(Event::Readable(*link));
                *active = now;
            } else if now.wrapping_sub(*active) > SOCKET_COOLS_NS {
                cooled = Some(*link);
            }
        }
        if let Some(link) = cooled {
            self.hot_sockets.retain(|&(hot, _)| hot != link);
            self.register(link);
        }
        let longest = if self.pace.rings_used && self.hot_sockets.is_empty() { 8 } else { 1 }
            * QUIET_EPOLL_NS;
        let interval = (now.wrapping_sub(self.pace.news) / 64).min(longest);
        let waited = now.wrapping_sub(self.pace.asked);
        if waited >= interval && (events.is_empty() || waited >= 4 * QUIET_EPOLL_NS) {
            self.pace.asked = now;
            self.ask_epoll(events);
        }
    }

    /// What an endpoint sent to itself is read before a peer's answer to something sent later.
    #[cold]
    fn hear_itself(&mut self, events: &mut Events) {
        for &link in &self.own_sockets {
            let Slot::Tcp(stream) = &mut self.slots[link as usize] else { continue };
            stream.flush(&mut self.tcp);
        }
        for &link in &self.own_sockets {
            let Slot::Tcp(stream) = &mut self.slots[link as usize] else { continue };
            if !events.contains(&Event::Readable(link)) && stream.begin(&mut self.tcp) {
                events.push_back(Event::Readable(link));
            }
        }
    }

    /// Tells epoll what a TCP link is waiting for. A hot one is left out if it can be, which spares the
    /// kernel a wake-up call for each segment.
    pub(super) fn register(&mut self, link: LinkId) {
        let Slot::Tcp(stream) = &mut self.slots[link as usize] else { return };
        stream.listed.awaits_room = stream.blocked;
        let Slot::Tcp(stream) = &self.slots[link as usize] else { return };
        let hot = self.hot_sockets.iter().any(|&(hot, _)| hot == link);
        let flags = if stream.blocked { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN };
        if hot && !stream.blocked && !self.may_sleep {
            let _ = epoll::delete(&self.epoll, &stream.socket);
        } else if let Err(error) = self.watch(link, &stream.socket, flags) {
            log::warn!("cannot watch a socket ({error}); see fs.epoll.max_user_watches");
            let mut events = Events::new();
            self.take_down(link, Fault::System(libc::ENOMEM), &mut events);
            self.early.extend(events);
            self.pace.stir();
        }
    }

    /// After a write to a TCP link: makes sure that what is left gets sent, and that silence is seen.
    pub(super) fn wrote(&mut self, link: LinkId) {
        let Slot::Tcp(stream) = &mut self.slots[link as usize] else { return };
        self.pace.restless = true;
        self.pace.wrote_to_itself |=
            !self.own_sockets.is_empty() && self.own_sockets.contains(&link);
        if stream.has_output() && !stream.blocked && !stream.listed.unflushed {
            stream.listed.unflushed = true;
            self.unflushed.push(link);
            if let Some(ticket) = &self.ticket {
                ticket.request();
            }
        }
        let newly_blocked = stream.blocked && !stream.listed.awaits_room;
        let has_leftovers = newly_blocked && stream.has_output();
        if !std::mem::replace(&mut stream.listed.patrolled, true) {
            self.patrolled.0.push(link);
            if self.patrolled.1.is_none() {
                let due = *self.patrolled.1.insert(Instant::now() + PATROL);
                self.note_timer(due);
            }
        }
        if has_leftovers {
            self.remind();
        }
        if newly_blocked {
            self.pace.news = rough_nanos();
            self.register(link);
        }
    }

    fn ask_epoll(&mut self, events: &mut Events) {
        const BATCH: usize = 128;
        self.pace.rings_used = false;
        let mut ready = [MaybeUninit::uninit(); BATCH];
        let Ok((ready, _)) = epoll::wait(&self.epoll, &mut ready, Some(&Timespec::default()))
        else {
            return;
        };
        if ready.len() == BATCH {
            self.pace.stir();
        }
        for &epoll::Event { flags, data, .. } in &*ready {
            match (data.u64() & !u64::from(u32::MAX), data.u64() as u32) {
                (LISTENER, index) => self.accept(index as usize, events),
                (CARRIER, index) => self.carriers[index as usize].woken(),
                (_, link) => self.attend(link, flags, events),
            }
        }
    }

    fn attend(&mut self, link: LinkId, flags: EventFlags, events: &mut Events) {
        match &mut self.slots[link as usize] {
            Slot::Tcp(_) => self.attend_stream(link, flags, events),
            Slot::Shm(ring) => {
                ring.hear_socket();
                self.heat_ring(link);
            }
            // The event may be from a dial whose number this link took earlier in the same batch.
            Slot::Carried { socket: Some(socket), .. } if is_quiet(&*socket) => {}
            Slot::Carried { carrier, socket } => {
                self.carriers[*carrier].hang_up(link);
                socket.take().iter().for_each(|socket| self.unwatch(socket));
            }
            Slot::Meeting(_) => self.advance_meeting(link, events),
            Slot::Empty => {}
        }
    }

    fn attend_stream(&mut self, link: LinkId, flags: EventFlags, events: &mut Events) {
        let Slot::Tcp(stream) = &mut self.slots[link as usize] else { return };
        let mut changed = false;
        if flags != EventFlags::IN && stream.blocked {
            stream.blocked = false;
            stream.flush(&mut self.tcp);
            changed = !stream.blocked;
            self.pace.news = self.pace.asked;
        }
        let hot = self.hot_sockets.iter().any(|&(hot, _)| hot == link);
        // A second `begin` would lose what the first one read.
        let queued = events.contains(&Event::Readable(link));
        if flags != EventFlags::OUT && !queued && stream.begin(&mut self.tcp) {
            events.push_back(Event::Readable(link));
            if !hot && self.hot_sockets.len() < HOT_SOCKETS {
                self.hot_sockets.push((link, self.pace.asked));
                changed |= !self.may_sleep;
            } else if !hot {
                self.pace.news = self.pace.asked;
            }
        }
        if changed {
            self.register(link);
        }
    }

    pub(super) fn next_timer(&self) -> Option<Instant> {
        let stream = |&link: &LinkId| match &self.slots[link as usize] {
            Slot::Tcp(stream) => Some(stream),
            _ => None,
        };
        let stuck = self.patrolled.0.iter().filter_map(stream).any(|stream| stream.has_output());
        let stuck = stuck || self.carriers.iter().any(|carrier| carrier.holds_output());
        let retry = stuck.then(|| Instant::now() + Duration::from_millis(5));
        let timers = [self.patrolled.1, self.listeners.paused_until, retry, self.next_deadline()];
        timers.into_iter().flatten().min()
    }

    fn run_timers(&mut self, events: &mut Events) {
        let now = Instant::now();
        self.expire_meetings(now, events);
        self.resume_listening(now, events);
        if self.patrolled.1.is_some_and(|due| due <= now) {
            self.scratch.append(&mut self.patrolled.0);
            while let Some(link) = self.scratch.pop() {
                let Slot::Tcp(stream) = &mut self.slots[link as usize] else { continue };
                if stream.is_drained() {
                    stream.listed.patrolled = false;
                } else if socket::is_silent(&stream.socket, self.settings.peer_timeout) {
                    self.take_down(link, Fault::TimedOut, events);
                } else {
                    self.patrolled.0.push(link);
                }
            }
            self.patrolled.1 = (!self.patrolled.0.is_empty()).then(|| now + PATROL);
        }
    }

    pub(super) fn prepare_to_sleep(&mut self) -> bool {
        self.flush();
        (self.pace.armed, self.pace.restless, self.pace.countdown) = (true, true, 0);
        if std::mem::take(&mut self.pace.carriers_changed) {
            for (index, carrier) in self.carriers.iter().enumerate() {
                let token = EventData::new_u64(CARRIER | index as u64);
                for descriptor in carrier.wait_descriptors() {
                    let _ = epoll::add(&self.epoll, descriptor, token, EventFlags::IN);
                }
            }
        }
        let has_input = |&(link, _): &(LinkId, u64)| matches!(&self.slots[link as usize], Slot::Tcp(stream) if stream.has_input());
        let mut quiet =
            self.early.is_empty() && !self.pace.stirred && !self.hot_sockets.iter().any(has_input);
        if let Some(shm) = &self.shm {
            for slot in &mut self.slots {
                if let Slot::Shm(ring) = slot {
                    ring.ask_to_be_woken();
                }
            }
            shm.doorbell().fall_asleep();
            for slot in &mut self.slots {
                if let Slot::Shm(ring) = slot {
                    quiet &= ring.can_sleep();
                }
            }
            quiet &= !shm.doorbell().has_rung();
            // A program that sleeps between messages never polls long enough for a sweep to do this.
            if self.hot_rings.len() > HOT_RINGS_ASLEEP {
                self.hot_rings.retain(|&link| match &mut self.slots[link as usize] {
                    Slot::Shm(ring) => {
                        ring.hot = ring.is_readable() || ring.has_copies() || ring.hung_up;
                        ring.hot
                    }
                    _ => true,
                });
            }
        }
        quiet && (self.pace.carried == 0 || self.carriers.iter_mut().all(|carrier| carrier.arm()))
    }
}

/// Whether a socket is open, and has nothing to read.
fn is_quiet(socket: impl std::os::fd::AsFd) -> bool {
    let flags = rustix::net::RecvFlags::PEEK | rustix::net::RecvFlags::DONTWAIT;
    matches!(rustix::net::recv(socket, &mut [0; 1], flags), Err(rustix::io::Errno::AGAIN))
}
