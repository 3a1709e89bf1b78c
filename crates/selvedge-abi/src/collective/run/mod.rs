//! One endpoint's collectives and joins, on a receive context that programs cannot name. Each event
//! costs what the collective that it concerns does, however many others are waiting.

mod joins;
mod notices;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use selvedge_engine::{
    Completion, CompletionBindings, CompletionQueue, Counter, Error, Receiver, Reservation, Sender,
};
use selvedge_ffi::*;
use selvedge_process::Lock;
use selvedge_process::service::{Client, Registration};
use selvedge_process::stack::with_room;

use super::agreement::Agreement;
use super::notice::{self, Notice};
use super::task::{Running, STEP_BITS, Task};
use super::turns::Turns;
use super::{CONTEXT, Group};
use crate::boundary::{Result, require};
use crate::events::{Events, Subject};

/// The contexts of messages that belong to no collective. That of a notice which is sent also holds
/// the number of its join, if it has one.
const NOTICE_SENT: usize = 1 << 63;
const NOTICE_HEARD: usize = usize::MAX;
const DISCARDED: usize = usize::MAX - 1;
const NUMBERS: usize = 1 << (63 - STEP_BITS);

/// With this many held up by peers that take nothing, no more collectives start.
const MOST_HELD_UP: usize = 1 << 20;
/// After this long with no event, a cancellation may be waiting unread. A transport looks at its quiet
/// sockets once in this many polls.
const STALE: (Duration, usize) = (Duration::from_millis(1), 17);

struct Join {
    /// Its identity is still the fingerprint of its members.
    group: Group,
    address: fi_addr_t,
    agreement: Agreement,
    events: Arc<Events>,
    subject: Subject,
}

/// What waits for the engine to have room for a peer.
#[derive(Clone, Copy)]
enum HeldUp {
    Notice(Notice, usize),
    Collective(usize),
}

#[derive(Default)]
struct State {
    last_number: usize,
    running: BTreeMap<usize, Running>,
    /// The program's context of each, and its number.
    contexts: BTreeSet<(usize, usize)>,
    /// Room for their results.
    reservation: Reservation,
    /// Those that may be able to go on.
    runnable: VecDeque<usize>,
    /// By the group's identity.
    turns: HashMap<u64, Turns>,
    joins: HashMap<usize, Join>,
    /// The joins of each membership. They are agreed one at a time, in order.
    lines: HashMap<u64, VecDeque<usize>>,
    /// By address: each open group, or the error code for using one that is not joined.
    groups: HashMap<fi_addr_t, std::result::Result<Arc<Group>, i32>>,
    held_up: HashMap<fi_addr_t, VecDeque<HeldUp>>,
    held_up_count: usize,
    notices_under_way: usize,
    inbox: Box<[u8; notice::LONGEST]>,
    is_listening: bool,
    last_event: Option<Instant>,
    registration: Option<Registration>,
    is_stopped: bool,
}

impl State {
    fn new_number(&mut self) -> usize {
        loop {
            self.last_number = self.last_number % (NUMBERS - 1) + 1;
            let number = self.last_number;
            if !self.running.contains_key(&number) && !self.joins.contains_key(&number) {
                return number;
            }
        }
    }

    fn hold_up(&mut self, peer: fi_addr_t, what: HeldUp) {
        self.held_up.entry(peer).or_default().push_back(what);
        self.held_up_count += 1;
    }
}

/// They advance whenever one of their messages completes.
pub struct Collectives {
    itself: Weak<Self>,
    sender: Sender,
    receiver: Arc<Receiver>,
    queue: Arc<CompletionQueue>,
    counter: Arc<Counter>,
    is_armed: AtomicBool,
    state: Lock<State>,
}

impl Collectives {
    pub fn new(endpoint: &selvedge_engine::Endpoint) -> Result<Arc<Self>> {
        let (queue, counter) = (CompletionQueue::new(false), Counter::new(false));
        let bindings = CompletionBindings { queue: Some(queue.clone()), ..Default::default() };
        let bindings = CompletionBindings { messages: Some(counter.clone()), ..bindings };
        let sender = Sender::new(endpoint, bindings.clone())?;
        let this = Arc::new_cyclic(|itself| Self {
            itself: itself.clone(),
            sender,
            receiver: Receiver::new(bindings.clone()),
            queue,
            counter,
            is_armed: false.into(),
            state: Lock::default(),
        });
        this.state.lock()?.registration = Some(Registration::new(Arc::downgrade(&this) as _)?);
        endpoint.add_receiver(CONTEXT, &this.receiver, bindings)?;
        Ok(this)
    }

    /// The endpoint is closing. Scratch memory stays until the engine has let go of it.
    pub fn stop(&self) {
        let _ = self.state.lock().map(|mut state| state.is_stopped = true);
    }

    pub fn start(&self, task: Task) -> Result {
        with_room(|| self.admit(task))
    }

    fn admit(&self, task: Task) -> Result {
        let mut running = Running::new(task)?;
        if self.state.lock()?.last_event.is_none_or(|last| last.elapsed() > STALE.0) {
            (0..STALE.1).for_each(|_| self.queue.progress());
        }
        self.change(|state| {
            self.take_results(state);
            require(state.held_up_count < MOST_HELD_UP, FI_EAGAIN)?;
            running.task.bindings.admit()?;
            state.reservation.include(&running.task.bindings)?;
            state.reservation.cover((state.running.len() + 1).next_power_of_two())?;
            let (number, identity) = (state.new_number(), running.task.group.identity);
            let turns = state.turns.entry(identity).or_default();
            let (turn, code) = turns.take();
            turns.running.insert(turn, number);
            (running.number, running.turn, running.error) = (number, turn, code.map(Error::System));
            state.contexts.insert((running.task.context, number));
            state.running.insert(number, running);
            state.runnable.push_back(number);
            Ok(())
        })?
    }

    /// Ends the collective with this context, here and at the other members.
    pub fn cancel(&self, context: usize) {
        let _ = self.change(|state| {
            let mut named = state.contexts.range((context, 0)..=(context, usize::MAX));
            if let Some(&(_, number)) = named.find(|(_, n)| state.running[n].error.is_none()) {
                self.fail_everywhere(state, number, Error::Cancelled);
            }
        });
    }

    /// Makes a change, does all that can be done, and asks to be called again at the next completion.
    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> Result<T> {
        // Refused to a call from inside this one, which then asks again for both.
        let mut guard = self.state.lock()?;
        let state = &mut *guard;
        require(!state.is_stopped, FI_EOPBADSTATE)?;
        let result = change(state);
        self.retry_held_up(state);
        let counted = loop {
            let (successes, failures) = self.counter.peek();
            self.take_results(state);
            if state.runnable.is_empty() {
                break successes + failures;
            }
            while let Some(number) = state.runnable.pop_front() {
                with_room(|| self.advance(state, number));
            }
        };
        // A program that waits for a join reads only its event queue, which drives nothing.
        let is_unattended = state.joins.len() + state.held_up_count + state.notices_under_way > 0;
        if is_unattended || !state.is_listening {
            state.registration.iter().for_each(Registration::request);
        }
        drop(guard);
        self.resume_after(counted);
        Ok(result)
    }

    fn resume_after(&self, counted: u64) {
        if !self.is_armed.swap(true, SeqCst) {
            let this = self.itself.clone();
            let resume = move || {
                if let Some(this) = this.upgrade() {
                    this.is_armed.store(false, SeqCst);
                    let _ = this.change(|state| state.last_event = Some(Instant::now()));
                }
            };
            let _ = self.counter.when(counted + 1, Box::new(resume));
        }
    }

    fn take_results(&self, state: &mut State) {
        loop {
            self.listen(state);
            let Some((message, error)) = self.next_result() else { return };
            match message.context {
                DISCARDED if error.is_none() => self.discard(message.tag),
                DISCARDED => {}
                NOTICE_HEARD => {
                    state.is_listening = false;
                    let bytes = state.inbox.get(..message.len).filter(|_| error.is_none());
                    if let Some(notice) = bytes.and_then(Notice::decode) {
                        self.on_notice(state, notice);
                    }
                }
                context @ NOTICE_SENT.. => {
                    state.notices_under_way -= 1;
                    error.inspect(|&error| self.fail_join(state, context - NOTICE_SENT, error));
                }
                context => {
                    let number = context >> STEP_BITS;
                    let Some(running) = state.running.get_mut(&number) else { continue };
                    if let Some(error) = running.ended(&message, error) {
                        self.fail_everywhere(state, number, error);
                    }
                    state.runnable.push_back(number);
                }
            }
        }
    }

    fn next_result(&self) -> Option<(Completion, Option<Error>)> {
        let mut success = None;
        match self.queue.take(1, |_, completion| success = Some((*completion, None))) {
            Err(Error::Available) => {
                self.queue.read_failure().ok().map(|failed| (failed.completion, Some(failed.error)))
            }
            _ => success,
        }
    }

    fn advance(&self, state: &mut State, number: usize) {
        let Some(running) = state.running.get_mut(&number) else { return };
        if !running.is_held_up {
            match running.step(&self.sender, &self.receiver) {
                Ok(None) => {}
                Ok(Some(peer)) => {
                    running.is_held_up = true;
                    return state.hold_up(peer, HeldUp::Collective(number));
                }
                Err(error) => return self.fail_everywhere(state, number, error),
            }
        }
        if running.is_over() {
            running.report();
            let (identity, turn) = (running.task.group.identity, running.turn);
            state.contexts.remove(&(running.task.context, number));
            state.running.remove(&number);
            state.turns.entry(identity).and_modify(|turns| _ = turns.running.remove(&turn));
            self.tidy(state, identity);
        }
    }

    /// Tries each peer's line, as far as the engine now has room.
    fn retry_held_up(&self, state: &mut State) {
        for peer in state.held_up.keys().copied().collect::<Vec<_>>() {
            let mut line = state.held_up.remove(&peer).unwrap_or_default();
            while !state.held_up.contains_key(&peer)
                && let Some(first) = line.pop_front()
            {
                state.held_up_count -= 1;
                match first {
                    HeldUp::Notice(notice, join) => self.send(state, peer, notice, join),
                    HeldUp::Collective(number) => {
                        state.running.entry(number).and_modify(|one| one.is_held_up = false);
                        self.advance(state, number);
                    }
                }
            }
            for refused in state.held_up.remove(&peer).into_iter().flatten().rev() {
                line.push_front(refused);
            }
            state.held_up.extend((!line.is_empty()).then_some((peer, line)));
        }
    }
}

impl Client for Collectives {
    fn on_ready(&self, _: bool) -> Option<Duration> {
        self.queue.progress();
        let _ = self.change(|_| ());
        None
    }
}
