//! One end of a link. Its lane and the keeper's thread both act on it, whichever comes first.

use std::collections::VecDeque;
use std::fmt::Display;
use std::io;
use std::ops::Range;
use std::sync::{Arc, Condvar, Mutex};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use selvedge_process::blocking::Sleepless;
use selvedge_process::{Descriptor, locked};

use super::exports::Exports;
use super::imports::{Imports, Opened};
use super::offers::Offering;
use super::wire::{Message, Wire, kind};
use crate::device::Key;
use crate::queue::{Flight, Round};
use crate::runtime::Runtime;
use crate::statistics::explain;

/// How long a region's closing waits for its peers. One whose kernel is running cannot close anything.
const RECALL_PATIENCE: Duration = Duration::from_secs(1);
/// How often the keeper looks at copies that the peer waits for, and at whatever else it must watch.
const SOON: Duration = Duration::from_micros(20);
pub const TICK: Duration = Duration::from_millis(10);
/// Questions or answers beyond this many end the link.
pub const MOST_QUESTIONS: usize = 1 << 16;

pub struct Link {
    pub(super) wire: Arc<Wire>,
    state: Mutex<State>,
    /// The peer has closed something, or has gone.
    closed: Condvar,
}

/// A copy, and what must stay open until it has landed.
pub(super) struct Hold {
    pub flight: Flight,
    pub _opened: Option<Opened>,
    /// The peer may not reuse its buffer until then. A trial only reads, and nobody sees what.
    pub is_awaited: bool,
}

#[derive(Default)]
pub(super) struct State {
    pub exports: Exports,
    pub imports: Imports,
    pub offering: Offering,
    pub holds: VecDeque<Hold>,
    /// Answers to our questions, for whoever asked.
    pub answers: VecDeque<Message>,
    /// How many messages have come.
    pub received: u64,
    /// The peer's `SETTLE` that has yet to be answered.
    settling: Option<u64>,
    /// The peer has gone, or our lane has.
    pub is_ended: bool,
    is_retired: bool,
    /// The peer has outlasted our patience, and has yet to catch up.
    is_overdue: bool,
    /// Lines for the log, which is not called under the lock.
    reasons: Vec<(&'static str, String)>,
}

impl State {
    pub fn explain(&mut self, outcome: &'static str, cause: impl Display) {
        if log::max_level() >= log::Level::Info {
            self.reasons.push((outcome, cause.to_string()));
        }
    }

    /// Whether the peer is to be waited for, until it has closed the recalled exports that are wanted.
    fn is_behind(&self, is_wanted: impl Fn(&Range<usize>) -> bool) -> bool {
        !self.is_overdue && self.exports.is_closing(is_wanted)
    }

    fn lose_patience(&mut self) {
        self.is_overdue = true;
        self.explain(
            "a peer has not closed GPU memory in time",
            "it is stopped, or is running a kernel. The GPU gets that memory back once it has",
        );
    }

    /// Lets go of what copies that have ended were holding.
    pub fn reap(&mut self, round: &mut Round) {
        self.holds.retain(|hold| round.poll(&hold.flight).is_pending());
    }
}

impl Link {
    pub(super) fn open(runtime: &Runtime, socket: Descriptor) -> io::Result<Arc<Self>> {
        let (state, closed) = Default::default();
        let link = Arc::new(Self { wire: Arc::new(Wire::new(socket)), state, closed });
        runtime.keeper.add(link.clone()).map(|()| link)
    }

    pub(super) fn with<R>(&self, work: impl FnOnce(&mut State) -> R) -> R {
        let mut state = locked(&self.state);
        let (result, reasons) = (work(&mut state), std::mem::take(&mut state.reasons));
        drop(state);
        reasons.into_iter().for_each(|(outcome, cause)| explain(outcome, cause));
        result
    }

    /// Acts on the messages that have come, and says whether the keeper must learn of them.
    pub(super) fn read(&self, runtime: &Runtime, state: &mut State) -> bool {
        let mut has_news = false;
        while !state.is_ended {
            match self.wire.receive() {
                Ok(None) => break,
                Ok(Some((message, file))) => {
                    has_news |= message.kind < kind::DONE;
                    state.received += 1;
                    if !self.handle(runtime, state, message, file) {
                        self.end(state);
                    }
                }
                Err(_) => self.end(state),
            }
        }
        has_news
    }

    /// False for a message that breaks the rules.
    fn handle(
        &self,
        runtime: &Runtime,
        state: &mut State,
        message: Message,
        file: Option<Descriptor>,
    ) -> bool {
        match message.kind {
            kind::WANT => state.give_key(runtime, &self.wire, &message),
            kind::HANDLE | kind::FILE | kind::PAGES => {
                let key = match message.kind {
                    kind::HANDLE => Some(Key::Handle(message.handle)),
                    kind::FILE => file.map(Key::File),
                    _ => file.map(Key::Pages),
                };
                state.imports.add(&self.wire, &message, key.filter(|_| !state.is_retired));
            }
            kind::RECALL => state.imports.remove(message.address),
            kind::CLOSED => {
                state.exports.note_closed(message.number);
                state.is_overdue &= state.exports.is_closing(|_| true);
                self.closed.notify_all();
            }
            kind::RELAY => return state.offering.queue(message),
            kind::SETTLE => state.settling = Some(message.number),
            kind::DONE..=kind::STALLED => state.answers.push_back(message),
            _ => return false,
        }
        state.answers.len() < MOST_QUESTIONS
    }

    fn end(&self, state: &mut State) {
        self.wire.hang_up();
        (state.is_ended, state.exports, state.imports) =
            (true, Exports::default(), Imports::default());
        self.closed.notify_all();
    }

    /// Its lane has gone. It lasts until each side has closed the other's memory.
    pub(super) fn retire(&self, runtime: &Runtime) {
        self.with(|state| {
            (state.is_retired, state.imports) = (true, Imports::default());
            state.exports.recall(&self.wire, |_| true);
        });
        runtime.keeper.wake();
    }

    /// The keeper's turn. Returns how soon it needs another.
    pub fn tend(&self, runtime: &Runtime) -> Option<Duration> {
        self.with(|state| {
            self.read(runtime, state);
            let is_relaying = state.relay(runtime, &self.wire);
            state.reap(&mut Round::default());
            if let Some(number) =
                state.settling.take_if(|_| !state.holds.iter().any(|it| it.is_awaited))
            {
                self.wire.send(Message::new(kind::DONE, number));
            }
            let expiry = state.exports.expire(runtime, &self.wire);
            let is_watching = !self.wire.flush() || !state.holds.is_empty();
            let soon = (is_relaying || state.settling.is_some()).then_some(SOON);
            [soon, is_watching.then_some(TICK), expiry].into_iter().flatten().min()
        })
    }

    /// What the keeper is to sleep on.
    pub fn awaited(&self) -> Option<PollFd<'_>> {
        (!locked(&self.state).is_ended).then(|| PollFd::new(&self.wire.socket, PollFlags::IN))
    }

    pub fn is_over(&self) -> bool {
        let state = locked(&self.state);
        state.is_retired && state.holds.is_empty() && !state.exports.is_closing(|_| true)
    }

    /// Waits until the peer has closed the recalled exports that are wanted, or the `deadline` has come.
    fn await_closing(&self, deadline: Instant, is_wanted: impl Fn(&Range<usize>) -> bool) {
        let is_behind = |state: &mut State| state.is_behind(&is_wanted);
        if self.with(is_behind) {
            Sleepless::assert_none();
            let patience = deadline.saturating_duration_since(Instant::now());
            drop(self.closed.wait_timeout_while(locked(&self.state), patience, is_behind));
            self.with(|state| is_behind(state).then(|| state.lose_patience()));
        }
    }

    /// Whether it has closed every one, or has had long enough `since` they were recalled.
    pub(super) fn has_closed_all(&self, since: Instant) -> bool {
        self.with(|state| {
            if state.is_behind(|_| true) && since.elapsed() > RECALL_PATIENCE {
                state.lose_patience();
            }
            !state.is_behind(|_| true)
        })
    }
}

/// Has every peer close the memory that is wanted, and waits a while for them.
pub fn recall(runtime: &Runtime, is_wanted: impl Fn(&Range<usize>) -> bool) {
    let (links, deadline) = (runtime.keeper.links(), Instant::now() + RECALL_PATIENCE);
    for link in &links {
        link.with(|state| state.exports.recall(&link.wire, |export| is_wanted(&export.range)));
        if !link.wire.flush() {
            runtime.keeper.wake();
        }
    }
    links.iter().for_each(|link| link.await_closing(deadline, &is_wanted));
}
