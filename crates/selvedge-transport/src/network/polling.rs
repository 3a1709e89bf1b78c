//! What is looked at only now and then: the epoll set, the listeners and the timers.

use std::mem::MaybeUninit;
use std::time::Instant;

use rustix::event::Timespec;
use rustix::event::epoll::{self, EventFlags};
use selvedge_process::stack::with_room;

use super::Network;
use super::host::Connector;
use crate::poller::Token;
use crate::{Event, Events, LaneId, Transport};

/// Polls between sweeps.
const SWEEP: u32 = 1024;
/// One in so many looks at everything, so that a program which polls need not wait for a starved service thread.
const FORCED_SWEEPS: u32 = 128;

#[derive(Default)]
pub(super) struct PollSchedule {
    /// Polls until the next sweep.
    pub countdown: u32,
    /// The same while handshakes are under way. It grows for as long as none of them moves.
    patience: u32,
    sweeps: u32,
    /// Something is under way that `poll_ready` would not see.
    pub must_poll: bool,
    /// The next sweep is to look at everything.
    is_forced: bool,
    /// [`Transport::arm`] has been called since the last sweep, which has the same effect.
    is_armed: bool,
}

impl PollSchedule {
    pub fn force_poll(&mut self) {
        (self.is_forced, self.must_poll, self.countdown, self.patience) = (true, true, 0, 0);
    }

    pub fn is_forced(&self) -> bool {
        self.is_forced
    }

    pub fn arm(&mut self) {
        (self.is_armed, self.must_poll, self.countdown) = (true, true, 0);
    }
}

impl Network {
    #[inline(never)]
    pub(super) fn run_sweep(&mut self, events: &mut Events) {
        events.extend(self.news.drain(..));
        // Sockets that are only waiting for a peer to come or go are watched by the service thread.
        self.schedule.sweeps = self.schedule.sweeps.wrapping_add(1);
        let is_forced = std::mem::take(&mut self.schedule.is_forced)
            | self.schedule.sweeps.is_multiple_of(FORCED_SWEEPS)
            | std::mem::take(&mut self.schedule.is_armed)
            | !self.handshakes.opening().is_empty();
        // First, since what follows may call for another forced poll.
        self.schedule.countdown = SWEEP;
        self.schedule.patience = (self.schedule.patience + 1).min(SWEEP);
        let first = events.len();
        self.sweep(is_forced, events);
        self.take_down_failed(first, events);
        if is_forced {
            self.ask_epoll(events);
            with_room(|| self.driver().run_timers());
            for index in 0..self.listeners.sockets.len() {
                if self.listeners.sockets[index].retry.is_some_and(|due| due <= Instant::now()) {
                    self.accept(index as u32);
                }
            }
            self.report_news(events);
        }
    }

    /// Ends the connections that a transport has just reported down, from event number `first` on.
    #[inline]
    pub(super) fn take_down_failed(&mut self, first: usize, events: &mut Events) {
        if events.len() > first && events.range(first..).any(|it| matches!(it, Event::Down(..))) {
            for event in events.split_off(first) {
                match event {
                    Event::Down(lane, fault) => self.driver().take_down(lane, fault),
                    other => events.push_back(other),
                }
            }
            events.extend(self.news.drain(..));
        }
    }

    /// After handshakes have moved.
    fn report_news(&mut self, events: &mut Events) {
        if !self.news.is_empty() {
            events.extend(self.news.drain(..));
            self.schedule.force_poll();
        }
        if !self.handshakes.opening().is_empty() {
            self.schedule.countdown = self.schedule.countdown.min(self.schedule.patience);
        }
    }

    pub(super) fn ask_epoll(&mut self, events: &mut Events) {
        const BATCH: usize = 128;
        self.transports.note_epoll();
        let mut ready = [MaybeUninit::uninit(); BATCH];
        let Ok((ready, _)) =
            epoll::wait(&self.poller.epoll, &mut ready, Some(&Timespec::default()))
        else {
            return;
        };
        if ready.len() == BATCH {
            self.schedule.force_poll();
        }
        for &epoll::Event { flags, data, .. } in &*ready {
            match data.into() {
                Token::Listener(index) => self.accept(index),
                Token::Transport(index) => self.transports.woken(index),
                Token::Lane(lane) => self.on_socket_ready(lane, flags, events),
            }
            self.schedule.must_poll = true;
            self.report_news(events);
        }
    }

    fn on_socket_ready(&mut self, lane: LaneId, flags: EventFlags, events: &mut Events) {
        if self.handshakes.remote(lane).is_none() {
            self.schedule.patience = 0;
            return with_room(|| self.driver().advance(lane));
        }
        // The event may be from a dial whose number this lane took earlier in the same batch.
        if !self.on_socket(lane, flags, events)
            && let Some(fault) = self.channels.end_of(lane)
        {
            self.hang_up(lane);
            self.handshakes.note_fault(lane, fault);
            self.channels.close(lane, false);
        }
    }

    fn accept(&mut self, index: u32) {
        self.schedule.patience = 0;
        let Self { transports, channels, news, poller, handshakes, listeners, .. } = self;
        let listener = &mut listeners.sockets[index as usize];
        let was_paused = listener.retry.is_some();
        let mut driver = Connector::drive(handshakes, transports, channels, news, poller);
        with_room(|| listener.accept(&mut driver));
        if listener.retry.is_some() != was_paused {
            let flags = if was_paused { EventFlags::IN } else { EventFlags::empty() };
            let _ = poller.watch(Token::Listener(index), &listener.socket, flags);
        }
        listener.retry.inspect(|&due| poller.wake_at(due));
    }
}
