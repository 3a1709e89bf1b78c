//! Frames, polling and sleeping.

use std::time::Instant;

use rustix::event::epoll::EventFlags;
use selvedge_memory::{Source, Target};
use selvedge_process::cold_path;

use super::{Dispatch, Kind, Slot};
use crate::in_place::Stream;
use crate::network::Network;
use crate::poller::Token;
use crate::tcp::Stock;
use crate::{Events, FrameSink, Header, LaneId, LaneLimits, Mark, Readiness, Transport};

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
                for (descriptor, flags) in adapter.wait_descriptors() {
                    let _ = self.poller.watch(Token::Transport(index), descriptor, flags);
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
                    return Readiness::Quiet;
                }
            }
            return Readiness::Elsewhere;
        }
        Readiness::Quiet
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

    #[inline]
    fn preview(&mut self, lane: LaneId) -> Option<Header> {
        dispatch!(self.transports, lane, |it| it.preview(lane), None)
    }

    fn await_room(&mut self, lane: LaneId) -> bool {
        self.transports.shm.await_room(lane)
    }

    #[inline(always)]
    fn note_lone_answer(&mut self, lane: LaneId) {
        self.transports.shm.note_lone_answer(lane);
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
    fn start_behind(
        &mut self,
        lane: LaneId,
        header: &Header,
        lead: [u64; 3],
        body: Source<'_>,
    ) -> bool {
        self.transports.shm.start_behind(lane, header, lead, body)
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
