//! Who drives a worker and when: the program, the service thread, a wake-up, and the last flush.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use selvedge_process::service::{Client, TICK};
use selvedge_protocol::frame::kind;
use selvedge_transport::{Glance, LinkId, Transport};

use super::Worker;
use super::request::Stage;
use crate::{AddressVector, Error, Outlet, Result, Sleeper};

/// How long a close waits for peers that take nothing of what was injected.
const LINGER: Duration = Duration::from_secs(10);
/// How often a peer that is not reading is asked to, meanwhile.
const KNOCK: Duration = Duration::from_millis(5);
/// How long a peer may take nothing before its service thread is asked to read for it.
const STALL: Duration = Duration::from_millis(100);
const SOON: Duration = Duration::from_micros(100);
const SELDOM: Duration = Duration::from_millis(32);

#[derive(Default)]
pub(super) struct Attention {
    /// The program has made progress since the service thread last came.
    polled: bool,
    /// Someone is counting on the transport's being armed, which progress undoes.
    armed: bool,
    may_sleep: bool,
    sleepers: Vec<Arc<Sleeper>>,
    /// Those that have the transport's descriptor. Adding it again costs the kernel a step for each link.
    watchers: Vec<Arc<Sleeper>>,
    /// The service thread sleeps on the transport, for automatic progress.
    watched: bool,
    /// The service thread will come back after this long without being asked.
    interval: Option<Duration>,
    /// A link that had no credit for a send.
    refused: Option<LinkId>,
    /// Since when links that are behind have taken nothing, and how many have been knocked on.
    pub stall: Option<(Instant, usize)>,
    closing: bool,
    reported: bool,
}

impl<T: Transport> Worker<T> {
    pub fn enable(&mut self, addresses: Arc<AddressVector>, client: Weak<dyn Client>) -> Result {
        if self.addresses.is_some() {
            return Err(Error::State);
        }
        let receiving = self.contexts.iter().flatten().map(|context| &context.member.sinks);
        let mut sinks = self.senders.iter().map(|(_, sinks)| sinks).chain(receiving);
        self.attention.may_sleep = self.options.may_block
            || self.options.auto_progress
            || sinks.any(|sinks| sinks.is_waitable());
        self.transport.enable(client, self.attention.may_sleep)?;
        self.addresses = Some(addresses);
        self.cushion.hold();
        if self.options.auto_progress {
            self.ensure_visits();
        }
        self.introduce_addresses()
    }

    pub fn is_enabled(&self) -> bool {
        self.addresses.is_some()
    }

    pub(super) fn is_closing(&self) -> bool {
        self.attention.closing
    }

    /// Progress on the program's own thread.
    #[inline(always)]
    pub fn progress(&mut self, outlet: &mut Outlet<'_>) -> bool {
        self.attention.polled = true;
        self.sent.report(outlet);
        let moved = match if self.is_behind() { Glance::Unsure } else { self.transport.glance() } {
            Glance::Next { link, kind, has_come } => {
                kind == kind::MESSAGE && self.skim_for_reader(link, outlet)
                    || outlet.lend(|outlet| self.follow(link, kind, has_come, outlet))
            }
            Glance::Quiet => return false,
            Glance::Unsure => outlet.lend(|outlet| self.advance(outlet)),
        };
        if self.attention.armed {
            self.keep_promises();
        }
        moved
    }

    /// Handles a frame for which the tightest short cut would not do.
    #[inline(never)]
    fn follow(&mut self, link: LinkId, next: u8, has_come: bool, outlet: &mut Outlet<'_>) -> bool {
        if !has_come {
            return next != kind::MESSAGE && self.skim(link, next, outlet);
        }
        self.skim(link, next, outlet) || self.act_on(link, outlet)
    }

    /// Progress for nobody in particular.
    pub(super) fn step(&mut self) -> bool {
        self.sent.flush();
        self.advance(&mut Outlet::none())
    }

    #[cold]
    fn keep_promises(&mut self) {
        if std::mem::take(&mut self.attention.watched) {
            self.transport.set_watched(false);
            self.ensure_visits();
        }
        self.rearm();
    }

    /// One thread has polled while another may be asleep.
    fn rearm(&mut self) {
        if self.is_behind() {
            self.unpark();
        }
        self.attention.sleepers.retain(|sleeper| sleeper.is_waiting());
        if !self.attention.sleepers.is_empty() && !self.transport.arm() {
            self.attention.sleepers.drain(..).for_each(|sleeper| sleeper.wake());
        }
        self.attention.armed = self.attention.watched || !self.attention.sleepers.is_empty();
    }

    /// Has the queues that parked this endpoint poll it again.
    #[cold]
    fn unpark(&self) {
        let sleepers = self.attention.sleepers.iter();
        sleepers.filter(|sleeper| sleeper.is_parking()).for_each(|sleeper| sleeper.wake());
    }

    /// See [`crate::Progress::arm`].
    pub fn arm(&mut self, sleeper: &Arc<Sleeper>) -> bool {
        if sleeper.is_parking() && (self.is_behind() || !self.attention.may_sleep) {
            return false;
        }
        let mut watched = self.attention.watchers.iter().any(|other| Arc::ptr_eq(other, sleeper));
        if !watched && self.transport.wait_descriptor().is_some_and(|fd| sleeper.watch(fd).is_ok())
        {
            self.attention.watchers.push(sleeper.clone());
            watched = true;
        }
        if !self.is_enabled() {
            return watched;
        }
        // Credit that a receive has freed is given back only by progress.
        if !self.starved.is_empty() {
            self.step();
        }
        if !self.attention.sleepers.iter().any(|other| Arc::ptr_eq(other, sleeper)) {
            self.attention.sleepers.push(sleeper.clone());
        }
        self.attention.armed = true;
        watched && self.attention.may_sleep && self.hungry.is_empty() && self.transport.arm()
    }

    pub fn forget(&mut self, sleeper: &Arc<Sleeper>) {
        self.attention.sleepers.retain(|other| !Arc::ptr_eq(other, sleeper));
        self.attention.watchers.retain(|other| !Arc::ptr_eq(other, sleeper));
        self.transport.wait_descriptor().inspect(|&descriptor| sleeper.unwatch(descriptor));
    }

    /// Something waits to be done, and the program may go off to compute.
    pub(super) fn ensure_visits(&mut self) {
        if self.attention.interval.is_none() {
            self.attention.interval = Some(TICK);
            self.transport.remind();
        }
    }

    /// Work may have been started outside a round of progress, while another thread sleeps.
    #[inline(always)]
    pub fn note_unattended_work(&mut self) {
        if self.attention.armed {
            self.unpark();
            self.keep_promises();
        }
    }

    /// The service thread's turn. Returns when it should come again.
    pub fn visit(&mut self) -> Option<Duration> {
        let (attended, before) =
            (std::mem::take(&mut self.attention.polled), self.attention.interval);
        self.attention.interval = Some(TICK);
        self.transport.stir();
        let moved = self.step();
        let waiting = self.rouse_stalled_peer() || self.is_behind() && self.options.auto_progress;
        let longer = before.map_or(TICK, |before| (2 * before).min(SELDOM));
        let mut again = match moved && !attended {
            true => Some(SOON),
            false => waiting.then_some(longer),
        };
        if self.options.auto_progress {
            let watch = !attended && !moved && self.transport.arm();
            if std::mem::replace(&mut self.attention.watched, watch) != watch {
                self.transport.set_watched(watch);
            }
            if !watch {
                again = Some(if attended { 4 * TICK } else { Duration::ZERO });
            }
        }
        self.attention.interval = again;
        self.rearm();
        again.into_iter().chain(self.transport.visited()).min()
    }

    /// Refuses an operation for now. A caller that only retries must get through in the end.
    #[cold]
    pub(super) fn refuse(&mut self, link: LinkId) -> Result {
        self.attention.refused = Some(link);
        self.ensure_visits();
        if !self.step() {
            std::thread::yield_now();
        }
        Err(Error::Again)
    }

    /// A program may send thousands of messages to a peer that is waiting, by other means, to hear that
    /// they have all gone. This knocks on one such peer, and says whether any link is behind.
    fn rouse_stalled_peer(&mut self) -> bool {
        self.attention.refused.take_if(|link| self.links[*link as usize].allowance.messages > 0);
        let mut behind = self.backlog.iter().chain(&self.attention.refused).peekable();
        if behind.peek().is_none() {
            self.attention.stall = None;
            return false;
        }
        let (since, knocks) = self.attention.stall.get_or_insert((Instant::now(), 0));
        if let Some(&link) = behind.nth(*knocks).filter(|_| since.elapsed() > STALL) {
            *knocks += 1;
            self.transport.knock(link);
        }
        true
    }

    /// The links that have yet to take something that the program or a peer counts on.
    fn owing_links(&self) -> Vec<LinkId> {
        let unsent = self.requests.iter().filter(|(_, r)| r.injected && r.stage != Stage::Sent);
        let answers = self.backlog.iter().copied().filter(|&link| {
            self.links[link as usize].parcels.iter().any(|parcel| parcel.is_answer())
        });
        let mut links: Vec<_> = unsent.map(|(_, request)| request.link).chain(answers).collect();
        links.sort_unstable();
        links.dedup();
        links
    }

    /// Sends what was injected, for as long as peers keep taking it.
    pub fn linger(&mut self) {
        // At exit, buffers that are still posted may be gone, so progress is made only if it must be.
        self.transport.flush();
        if !self.is_enabled() || self.owing_links().is_empty() && self.transport.is_drained() {
            return;
        }
        let (mut last_move, mut last_knock, mut knocks) = (Instant::now(), Instant::now(), 0);
        let mut debt = usize::MAX;
        loop {
            self.transport.stir();
            self.step();
            let owing = self.owing_links();
            if owing.is_empty() && self.transport.is_drained() {
                break;
            }
            // Only what leaves counts: a peer that sends without end must not keep us here.
            if self.requests.len() < debt {
                (debt, last_move) = (self.requests.len(), Instant::now());
            } else if last_move.elapsed() > LINGER {
                log::warn!("closing with data unsent: a peer took nothing for {LINGER:?}");
                break;
            }
            if last_move.elapsed().min(last_knock.elapsed()) > KNOCK {
                let up =
                    (0..self.links.len() as LinkId).filter(|&link| self.links[link as usize].up);
                let doors = if owing.is_empty() { up.collect() } else { owing };
                doors.get(knocks % doors.len().max(1)).inspect(|&&link| self.transport.knock(link));
                (last_knock, knocks) = (Instant::now(), knocks + 1);
            }
            selvedge_process::blocking::sleep(SOON.max(last_move.elapsed() / 16).min(KNOCK));
        }
        self.rearm();
    }

    /// Parts from a transmit context. Nothing touches its buffers afterwards, and for that a link on
    /// which it still has one in use is closed.
    pub fn remove_sender(&mut self, sender: u32) {
        self.senders.try_remove(sender as usize);
        let mut in_use = Vec::new();
        for (token, request) in self.requests.iter_mut().filter(|(_, r)| r.sender == sender) {
            request.sender = u32::MAX;
            if !request.buffer.is_empty() {
                in_use.push(token);
            }
        }
        if !in_use.is_empty() {
            self.linger();
        }
        for token in in_use {
            let is_in_use = |stage, kind| stage != Stage::Sent || kind & crate::flags::READ != 0;
            if let Some(request) = self.requests.get(token)
                && (request.offered || is_in_use(request.stage, request.kind))
            {
                self.link_down(request.link, selvedge_transport::Fault::Closed);
            }
        }
    }

    /// The last thing that a worker does. Operations in flight get no completion.
    pub fn close(&mut self) {
        self.sent.flush();
        self.attention.closing = true;
        self.connection = super::link::Connection::Ended;
        self.senders.clear();
        (0..self.contexts.len() as u16).for_each(|index| self.remove_receiver(index));
        self.linger();
        self.report();
    }

    /// Ends everything in flight after a panic, as far as what is left of the worker allows.
    pub fn fail(&mut self) {
        fn attempt(step: impl FnOnce()) {
            let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(step));
        }
        self.attention.closing = true;
        attempt(|| self.sent.flush());
        (0..self.links.len() as LinkId).for_each(|id| attempt(|| self.cut(id, Error::Panicked)));
        for index in 0..self.contexts.len() as u16 {
            attempt(|| self.context(index).iter().for_each(|c| c.receiver.shut_if_alone()));
            attempt(|| self.remove_receiver(index));
        }
        log::error!("{}", Error::Panicked);
    }

    /// Prints the statistics, once, if they are wanted.
    pub fn report(&mut self) {
        let first = !std::mem::replace(&mut self.attention.reported, true);
        if first
            && self.is_enabled()
            && selvedge_process::settings::switch("SELVEDGE_STATS") == Some(true)
        {
            let mut statistics = self.statistics.clone();
            self.links.iter().for_each(|link| statistics.add(link.traits.name, &link.counts));
            statistics.print();
        }
    }
}
