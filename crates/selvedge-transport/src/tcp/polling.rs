//! Finding input and room cheaply: busy sockets are read directly, and epoll is asked about the rest.

use std::time::{Duration, Instant};

use rustix::event::epoll::{self, EventFlags};
use selvedge_process::clock::rough_nanos;

use super::{Tcp, socket};
use crate::poller::Token;
use crate::{Event, Events, Fault, LaneId};

/// With more busy sockets than this, one `epoll_wait` beats a `recv` on each. With fewer it does not, even
/// for long frames, though each `recv` slows the sender's kernel a little.
const MOST_HOT: usize = 2;
/// See [`Tcp::crowding`]. It is crowded from this count until that is back at 0.
const CROWDED: u8 = 32;
/// A socket that has had no input for this long is left to epoll.
const HOT_NS: u64 = 2_000_000;
/// Epoll is asked at every poll just after it had news, and this seldom once it has long had none.
const QUIET_EPOLL_NS: u64 = 16_000;
/// After this long with no sleep, hot lanes leave the epoll set.
const AWAKE_NS: u64 = 4_000_000;
/// How often lanes with unacknowledged output are looked at.
const LANE_TIMER: Duration = Duration::from_millis(500);

impl Tcp {
    /// Whether only full polls will do for now.
    #[inline(always)]
    pub fn is_busy(&self) -> bool {
        self.asked.wrapping_sub(self.news) < 64 * QUIET_EPOLL_NS || !self.hot.is_empty()
    }

    /// Whether to ask epoll now. Other lanes that are `in_use` are worth more than sockets that have long
    /// been idle, and input that has been found is handed over first.
    #[inline(never)]
    pub fn is_epoll_due(&self, in_use: bool, has_input: bool) -> bool {
        let now = rough_nanos();
        let longest = if in_use && self.hot.is_empty() { 8 } else { 1 } * QUIET_EPOLL_NS;
        let interval = (now.wrapping_sub(self.news) / 64).min(longest);
        let waited = now.wrapping_sub(self.asked);
        // With every lane hot, it could only tell of a caller or of room.
        let put_off = || if self.count as usize > self.hot.len() { 4 } else { 16 } * QUIET_EPOLL_NS;
        waited >= interval && (!has_input || waited >= put_off())
    }

    #[inline]
    pub(super) fn read_hot_lanes(&mut self, events: &mut Events) {
        self.common.epoch = self.common.epoch.wrapping_add(1);
        if self.wrote_to_itself {
            self.read_own_lanes(events);
        }
        if self.hot.is_empty() {
            return;
        }
        let (now, mut idle) = (rough_nanos(), None);
        for (id, active) in &mut self.hot {
            let Some(lane) = self.lanes.get_mut(*id) else { continue };
            if events.contains(&Event::Readable(*id)) {
                continue;
            }
            if (!self.is_crowded || lane.has_input()) && lane.begin(&mut self.common) {
                events.push_back(Event::Readable(*id));
                (*active, self.crowding) = (now, self.crowding.saturating_sub(1));
            } else if now.wrapping_sub(*active) > HOT_NS {
                idle = Some(*id);
            }
        }
        idle.inspect(|&id| self.cool(id));
        if self.armed.take_if(|armed| now.wrapping_sub(*armed) > AWAKE_NS).is_some() {
            self.register_hot_lanes();
        }
    }

    /// Has them wake a sleeper too.
    pub(super) fn watch_hot_lanes(&mut self) {
        if self.armed.replace(rough_nanos()).is_none() {
            self.register_hot_lanes();
        }
    }

    /// Whether the epoll set can do without them.
    fn may_hot_lanes_leave(&self) -> bool {
        self.armed.is_none() && !self.is_crowded
    }

    #[cold]
    fn register_hot_lanes(&mut self) {
        (0..self.hot.len()).for_each(|index| self.register(self.hot[index].0));
    }

    /// Leaves a hot lane to epoll.
    fn cool(&mut self, id: LaneId) {
        self.lanes.get_mut(id).into_iter().for_each(|lane| lane.listed.hot = false);
        self.hot.retain(|&(other, _)| other != id);
        self.register(id);
    }

    /// Stops reading a lane, which then wakes nobody by its input.
    pub(super) fn pause(&mut self, id: LaneId) {
        self.lanes.get_mut(id).into_iter().for_each(|lane| lane.is_paused = true);
        self.cool(id);
    }

    /// Ends any pause, and has the next poll read a lane though epoll may have nothing to say of it.
    pub(super) fn heat(&mut self, id: LaneId) {
        let Some(lane) = self.lanes.get_mut(id) else { return };
        lane.is_paused = false;
        if !std::mem::replace(&mut lane.listed.hot, true) {
            self.hot.push((id, rough_nanos()));
        }
        self.register(id);
        self.poller.remind();
    }

    /// What an endpoint sent to itself is read before a peer's answer to something sent later.
    #[cold]
    pub(super) fn read_own_lanes(&mut self, events: &mut Events) {
        if !std::mem::take(&mut self.wrote_to_itself) {
            return;
        }
        for &id in &self.own {
            self.lanes.get_mut(id).into_iter().for_each(|lane| lane.flush(&mut self.common));
        }
        for &id in &self.own {
            if !events.contains(&Event::Readable(id))
                && self.lanes.get_mut(id).is_some_and(|lane| lane.begin(&mut self.common))
            {
                events.push_back(Event::Readable(id));
            }
        }
    }

    /// Tells epoll what a lane is waiting for. A hot one is left out if it can be, which spares the
    /// kernel a wake-up call for each segment.
    fn register(&mut self, id: LaneId) {
        let may_leave = self.may_hot_lanes_leave();
        let Some(lane) = self.lanes.get_mut(id) else { return };
        lane.listed.awaits_room = lane.blocked;
        let waits = lane.blocked || lane.awaits_departure;
        let mut flags = if waits { EventFlags::OUT } else { EventFlags::empty() };
        flags.set(EventFlags::IN, !lane.is_paused);
        if lane.listed.hot && !waits && may_leave {
            let _ = epoll::delete(&self.poller.epoll, &lane.socket);
        } else if let Err(error) = self.poller.watch(Token::Lane(id), &lane.socket, flags) {
            log::warn!("cannot watch a socket ({error}); see fs.epoll.max_user_watches");
            lane.fault = Some(Fault::System(libc::ENOMEM));
            self.timed.extend((!std::mem::replace(&mut lane.listed.timed, true)).then_some(id));
            self.poller.wake_at(*self.due.insert(Instant::now()));
        }
    }

    /// Has the lanes whose bytes are awaited wake a sleeper once they have sent them all.
    pub(super) fn watch_departures(&mut self) {
        while let Some(id) = self.departing.pop() {
            let Some(lane) = self.lanes.get_mut(id) else { continue };
            lane.listed.departing = false;
            if !std::mem::replace(&mut lane.awaits_departure, true) {
                socket::set_writable_when_sent(&lane.socket, true);
                self.register(id);
            }
        }
    }

    /// Makes sure that what is left gets sent, and that silence is seen.
    pub(super) fn after_write(&mut self, id: LaneId) {
        let Some(lane) = self.lanes.get_mut(id) else { return };
        self.wrote_to_itself |= lane.is_own;
        if !lane.blocked && (lane.has_output() && !lane.listed.unflushed || lane.is_corked) {
            self.unflushed
                .extend((!std::mem::replace(&mut lane.listed.unflushed, true)).then_some(id));
            // Otherwise older bytes are waiting, and the callback must not be put off.
            if self.unflushed.len() == 1 {
                self.poller.await_flush();
            }
        }
        if !std::mem::replace(&mut lane.listed.timed, true) {
            self.timed.push(id);
            if self.due.is_none() {
                self.poller.wake_at(*self.due.insert(Instant::now() + LANE_TIMER));
            }
        }
        if lane.blocked && !lane.listed.awaits_room {
            if lane.has_output() {
                self.poller.remind();
            }
            self.news = rough_nanos();
            self.register(id);
        }
    }

    pub(super) fn on_epoll(&mut self, id: LaneId, flags: EventFlags, events: &mut Events) {
        let Some(lane) = self.lanes.get_mut(id) else { return };
        let mut changed = flags != EventFlags::IN && std::mem::take(&mut lane.awaits_departure);
        if changed {
            socket::set_writable_when_sent(&lane.socket, false);
        }
        if flags != EventFlags::IN && lane.blocked {
            lane.blocked = false;
            lane.flush(&mut self.common);
            changed |= !lane.blocked;
            self.news = self.asked;
        }
        // A second `begin` would lose what the first one read.
        let queued = events.contains(&Event::Readable(id));
        if flags != EventFlags::OUT && !queued && lane.begin(&mut self.common) {
            events.push_back(Event::Readable(id));
            if !lane.listed.hot && self.hot.len() < MOST_HOT {
                lane.listed.hot = true;
                self.hot.push((id, self.asked));
                changed |= self.may_hot_lanes_leave();
            } else if !lane.listed.hot || self.is_crowded {
                self.note_news(id);
            }
        }
        if changed {
            self.register(id);
        }
    }

    /// Epoll has found input that reading the hot lanes would not have.
    fn note_news(&mut self, id: LaneId) {
        self.news = self.asked;
        match self.hot.iter_mut().find(|(other, _)| *other == id) {
            Some((_, active)) => {
                (*active, self.crowding) = (self.asked, self.crowding.saturating_sub(1))
            }
            None => self.crowding = CROWDED.min(self.crowding + 3),
        }
        if self.crowding == if self.is_crowded { 0 } else { CROWDED } {
            self.is_crowded = !self.is_crowded;
            self.register_hot_lanes();
        }
    }

    /// Reports the lanes whose peers' hosts have fallen silent, and those that cannot be watched.
    pub(super) fn run_timer(&mut self, events: &mut Events) {
        if self.due.is_none_or(|due| due > Instant::now()) {
            return;
        }
        self.timed.retain(|&id| {
            let Some(lane) = self.lanes.get_mut(id) else { return false };
            lane.listed.timed = !lane.is_drained();
            let (timeout, silence) = match lane.has_spare {
                true => (socket::RAIL_TIMEOUT, Fault::Silent),
                false => (self.peer_timeout, Fault::TimedOut),
            };
            if let Some(fault @ Fault::System(_)) = lane.fault {
                events.push_back(Event::Down(id, fault));
            } else if lane.listed.timed && socket::is_silent(&lane.socket, timeout) {
                events.push_back(Event::Down(id, silence));
            }
            lane.listed.timed
        });
        self.due = (!self.timed.is_empty()).then(|| Instant::now() + LANE_TIMER);
    }
}
