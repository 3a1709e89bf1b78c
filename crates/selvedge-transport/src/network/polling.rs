//! Finding work cheaply: busy lanes are polled directly, and everything else at a slower pace.

use rustix::event::epoll::{self, EventData, EventFlags};
use selvedge_process::clock::rough_nanos;

use super::{CARRIER, Network, Slot};
use crate::{Event, Events, LaneId, PeerInfo, Transport};

/// Polls between sweeps, which park idle rings and look at one parked ring.
const SWEEP: u32 = 512;
/// With more polled rings than this, going to sleep leaves the idle ones to the doorbell.
const HOT_RINGS_ASLEEP: usize = 8;
/// Epoll is asked at every poll just after it had news, and this seldom once it has long had none.
pub(super) const QUIET_EPOLL_NS: u64 = 16_000;

#[derive(Default)]
pub(super) struct PollSchedule {
    /// Polls until the next sweep.
    pub countdown: u32,
    pub streak: u32,
    /// `poll_ready` has found a ring ready since epoll was last asked.
    pub rings_used: bool,
    /// Something is under way that `poll_ready` would not see: a copy, a hang-up, or a busy socket.
    pub restless: bool,
    /// How many TCP lanes and carried lanes there are.
    pub sockets: u32,
    pub carried: u32,
    pub wrote_to_itself: bool,
    pub is_forced: bool,
    /// [`Transport::arm`] was called, and there has been no poll since.
    pub armed: bool,
    /// Carriers' descriptors may be missing from the epoll set.
    pub carriers_changed: bool,
    /// When epoll was last asked, and when it last had news.
    pub asked: u64,
    pub news: u64,
    swept: usize,
}

impl PollSchedule {
    pub fn force_poll(&mut self) {
        (self.is_forced, self.restless, self.countdown) = (true, true, 0);
    }

    #[inline(always)]
    pub fn has_remote_lanes(&self) -> bool {
        self.sockets | self.carried != 0
    }
}

impl Network {
    #[inline(always)]
    pub(super) fn poll_everything(&mut self, events: &mut Events) {
        (self.schedule.streak, self.schedule.restless) = (0, false);
        match self.schedule.countdown.checked_sub(1) {
            Some(countdown) => self.schedule.countdown = countdown,
            None => self.sweep(events),
        }
        if self.shm.as_ref().is_some_and(|shm| shm.doorbell().has_rung()) {
            self.answer_doorbell();
        }
        if let Some(shm) = &mut self.shm {
            shm.epoch = shm.epoch.wrapping_add(1);
            for &lane in &self.hot_rings {
                let Some(Slot::Shm(ring)) = self.slots.get_mut(lane as usize) else { continue };
                if ring.has_copies() {
                    ring.advance_copies(shm, lane, events);
                }
                self.schedule.restless |= ring.has_copies() | ring.hung_up;
                if ring.is_readable() | ring.hung_up {
                    events.push_back(Event::Readable(lane));
                }
            }
        }
        if self.schedule.has_remote_lanes() {
            self.poll_remote(events);
            let schedule = &mut self.schedule;
            let has_news = schedule.asked.wrapping_sub(schedule.news) < 64 * QUIET_EPOLL_NS;
            schedule.restless |= has_news || !self.hot_sockets.is_empty();
        }
    }

    #[cold]
    fn answer_doorbell(&mut self) {
        if let Some(shm) = &self.shm {
            shm.doorbell().answer(self.slots.len(), &mut self.scratch);
        }
        while let Some(lane) = self.scratch.pop() {
            self.heat_ring(lane);
        }
    }

    pub(super) fn heat_ring(&mut self, lane: LaneId) {
        if let Slot::Shm(ring) = &mut self.slots[lane as usize] {
            ring.set_parked(false);
            self.schedule.restless = true;
            if !std::mem::replace(&mut ring.hot, true) {
                // As with TCP, what it sent to itself comes first.
                let is_own = |peer: &PeerInfo| peer.instance == self.instance;
                let is_first = self.peers[lane as usize].as_ref().is_some_and(is_own);
                self.hot_rings.insert(if is_first { 0 } else { self.hot_rings.len() }, lane);
            }
        }
    }

    #[inline(never)]
    fn sweep(&mut self, events: &mut Events) {
        events.extend(self.early.drain(..));
        let woken = std::mem::take(&mut self.schedule.armed);
        if let Some(shm) = self.shm.as_ref().filter(|_| woken) {
            shm.doorbell().wake_up();
        }
        // Sockets that are only waiting for a peer to come or go are watched by the service thread.
        let is_forced =
            std::mem::take(&mut self.schedule.is_forced) || woken || !self.handshakes.is_empty();
        if is_forced {
            self.read_loopback(events);
            self.schedule.asked = rough_nanos();
            self.ask_epoll(events);
            self.run_timers(events);
        }
        self.schedule.countdown = if self.handshakes.is_empty() { SWEEP } else { 0 };
        self.schedule.restless |= !self.handshakes.is_empty();
        let Some(shm) = &mut self.shm else { return };
        // The last ring stays hot: polling it costs no more than polling the doorbell.
        let mut others = self.hot_rings.len().saturating_sub(1);
        self.hot_rings.retain(|&lane| match &mut self.slots[lane as usize] {
            Slot::Shm(ring) if others > 0 && !is_forced && !ring.hung_up => {
                ring.hot = !ring.cools();
                others -= usize::from(!ring.hot);
                ring.hot
            }
            _ => true,
        });
        self.schedule.swept = (self.schedule.swept + 1) % self.slots.len().max(1);
        if let Some(Slot::Shm(ring)) = self.slots.get_mut(self.schedule.swept) {
            ring.tidy(shm);
            if !ring.hot && ring.is_readable() {
                self.heat_ring(self.schedule.swept as LaneId);
            }
        }
    }

    pub(super) fn prepare_to_sleep(&mut self) -> bool {
        self.flush();
        self.watch_departures();
        (self.schedule.armed, self.schedule.restless, self.schedule.countdown) = (true, true, 0);
        if std::mem::take(&mut self.schedule.carriers_changed) {
            for (index, carrier) in self.carriers.iter().enumerate() {
                let token = EventData::new_u64(CARRIER | index as u64);
                for descriptor in carrier.wait_descriptors() {
                    let _ = epoll::add(&self.epoll, descriptor, token, EventFlags::IN);
                }
            }
        }
        let has_input = |&(lane, _): &(LaneId, u64)| match &self.slots[lane as usize] {
            Slot::Tcp(stream) => stream.has_input(),
            _ => false,
        };
        let mut quiet = self.early.is_empty()
            && !self.schedule.is_forced
            && !self.hot_sockets.iter().any(has_input);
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
                self.hot_rings.retain(|&lane| match &mut self.slots[lane as usize] {
                    Slot::Shm(ring) => {
                        ring.hot = ring.is_readable() || ring.has_copies() || ring.hung_up;
                        ring.hot
                    }
                    _ => true,
                });
            }
        }
        quiet
            && (self.schedule.carried == 0 || self.carriers.iter_mut().all(|carrier| carrier.arm()))
    }
}
