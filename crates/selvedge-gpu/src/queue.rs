//! Copies in flight. They are started one by one, land in order, and are asked about in batches.

use std::io::{self, Result};
use std::sync::{Arc, Mutex};
use std::task::Poll;
use std::time::{Duration, Instant};

use selvedge_process::blocking::Sleepless;
use selvedge_process::locked;

use crate::device::{Block, Device, Site, Stream, Waiter, Way};
use crate::release::Deferred;

/// A queue is stalled once it has not moved for this long, and for this many looks.
pub const PATIENCE: Duration = Duration::from_millis(10);
const LOOKS: u32 = 16;
/// It gets a nanosecond more for this many bytes that are in flight, which is far below any bus's speed.
const BYTES_A_NANOSECOND: u64 = 2;
/// A GPU that had room for a copy this lately is taken to have it still.
const LATELY: Duration = Duration::from_millis(1);
const LONGEST_TRIAL: usize = 1 << 20;

/// The copies that go one way at one site.
pub struct Queue {
    site: Site,
    way: Way,
    state: Mutex<State>,
    waiter: Waiter,
}

struct State {
    stream: Box<dyn Stream>,
    /// Counts of bytes, which serve as the copies' numbers.
    started: u64,
    marked: u64,
    landed: u64,
    /// Why what has not landed never will.
    failure: Option<String>,
    last_start: Option<Instant>,
    /// When it last moved or had nothing to do, and the looks since.
    last_move: (Instant, u32),
    /// The trial that is in flight, and whether it has been given up.
    trial: Option<(u64, bool)>,
    /// Where trials go.
    scratch: Option<Deferred<Box<dyn Block>>>,
}

impl State {
    fn mark(&mut self) {
        if std::mem::replace(&mut self.marked, self.started) != self.started {
            self.stream.mark(self.started);
        }
    }

    /// Notes the end of a wait for the copies up to `number`.
    fn note_wait(&mut self, number: u64, result: Result<()>) {
        match result {
            Ok(()) if self.failure.is_none() => self.landed = self.landed.max(number),
            Ok(()) => {}
            Err(error) => self.failure = Some(error.to_string()),
        }
    }

    fn outcome(&self, number: u64) -> Poll<Result<()>> {
        match &self.failure {
            _ if self.landed >= number => Poll::Ready(Ok(())),
            Some(failure) => Poll::Ready(Err(io::Error::other(failure.clone()))),
            None => Poll::Pending,
        }
    }

    fn poll(&mut self, number: u64) -> Poll<Result<()>> {
        while self.outcome(number).is_pending() {
            if self.marked < number {
                self.mark();
            }
            match self.stream.passed() {
                Ok(Some(landed)) => {
                    (self.landed, self.last_move) = (self.landed.max(landed), (Instant::now(), 0))
                }
                Ok(None) => {
                    self.last_move.1 = self.last_move.1.saturating_add(1);
                    break;
                }
                // The stream has failed, and only the driver's wait shows that it touches nothing more.
                Err(_) => {
                    let result = self.stream.wait();
                    self.note_wait(self.started, result);
                }
            }
        }
        self.outcome(number)
    }

    fn is_stalled(&self) -> bool {
        let ((since, looks), bytes) = (self.last_move, self.started - self.landed);
        let patience = PATIENCE + Duration::from_nanos(bytes / BYTES_A_NANOSECOND);
        bytes > 0 && looks >= LOOKS && since.elapsed() > patience
    }

    /// # Safety
    /// As for [`Stream::start`].
    unsafe fn start(&mut self, way: Way, to: usize, from: usize, len: usize) -> Result<u64> {
        if let Some(failure) = &self.failure {
            return Err(io::Error::other(failure.clone()));
        }
        // SAFETY: the caller's promise.
        unsafe { self.stream.start(way, to, from, len) }?;
        let now = *self.last_start.insert(Instant::now());
        if self.landed == self.started {
            self.last_move = (now, 0);
        }
        self.started += len as u64;
        Ok(self.started)
    }
}

/// Whether a copy within GPU memory may start.
pub enum Admission {
    Now,
    /// Ask again. If a trial has just been started, this is it.
    Later(Option<Flight>),
    /// The GPU has no room for it.
    Never,
}

impl Queue {
    /// Starts a copy of at least one byte.
    ///
    /// # Safety
    /// As for [`Stream::start`].
    pub unsafe fn start(self: &Arc<Self>, to: usize, from: usize, len: usize) -> Result<Flight> {
        // SAFETY: the caller's promise.
        let number = unsafe { locked(&self.state).start(self.way, to, from, len) }?;
        Ok(Flight { queue: self.clone(), number })
    }

    /// A copy within GPU memory may need the GPU's cores, and so wait for a kernel that fills them. Once
    /// started it cannot be taken back. So after a pause a trial goes first, to memory of our own. It reads
    /// from `source` if there is one, so as to go the same way.
    pub fn admit(
        self: &Arc<Self>,
        device: &dyn Device,
        source: Option<usize>,
        len: usize,
    ) -> Admission {
        let state = &mut *locked(&self.state);
        if let Some((number, was_given_up)) = state.trial {
            if state.poll(number).is_pending() {
                let is_given_up = was_given_up || state.is_stalled();
                state.trial = Some((number, is_given_up));
                return if is_given_up { Admission::Never } else { Admission::Later(None) };
            }
            state.trial = None;
            if !was_given_up {
                return Admission::Now;
            }
        }
        if state.is_stalled() && state.poll(state.started).is_pending() && state.is_stalled() {
            return Admission::Never;
        }
        if state.landed < state.started || state.last_start.is_some_and(|it| it.elapsed() < LATELY)
        {
            return Admission::Now;
        }
        if state.scratch.is_none() {
            let scratch = device.allocate_own(self.site, 2 * LONGEST_TRIAL, false);
            state.scratch = scratch.ok().map(|(block, _)| Deferred::new(block));
        }
        let trial = state.scratch.as_ref().map(|it| it.range().start).and_then(|to| {
            let from = source.unwrap_or(to + LONGEST_TRIAL);
            // SAFETY: neither address is the host's.
            unsafe { state.start(Way::OnDevice, to, from, len.min(LONGEST_TRIAL)) }.ok()
        });
        let Some(number) = trial else { return Admission::Now };
        state.trial = Some((number, false));
        Admission::Later(Some(Flight { queue: self.clone(), number }))
    }
}

/// A copy that has been started.
#[derive(Clone)]
pub struct Flight {
    queue: Arc<Queue>,
    number: u64,
}

impl Flight {
    /// Lets it be seen to land before those that are started later.
    pub fn mark(&self) {
        locked(&self.queue.state).mark();
    }

    pub fn poll(&self) -> Poll<Result<()>> {
        locked(&self.queue.state).poll(self.number)
    }

    /// [`Flight::poll`], by what is known without asking the driver.
    pub fn outcome(&self) -> Poll<Result<()>> {
        locked(&self.queue.state).outcome(self.number)
    }

    /// For copies to and from the host, which need none of the GPU's cores.
    pub fn wait(&self) -> Result<()> {
        loop {
            if let Poll::Ready(result) = self.outcome() {
                return result;
            }
            Sleepless::assert_none();
            let started = locked(&self.queue.state).started;
            let result = (self.queue.waiter)();
            locked(&self.queue.state).note_wait(started, result);
        }
    }

    pub fn is_stalled(&self) -> bool {
        locked(&self.queue.state).is_stalled()
    }
}

/// Polls flights in the order in which they were started, and spares the driver questions about those
/// behind one that has not landed.
#[derive(Default)]
pub struct Round(Option<Arc<Queue>>);

impl Round {
    pub fn poll(&mut self, flight: &Flight) -> Poll<Result<()>> {
        if self.0.as_ref().is_some_and(|queue| Arc::ptr_eq(queue, &flight.queue)) {
            return flight.outcome();
        }
        let outcome = flight.poll();
        if outcome.is_pending() {
            self.0 = Some(flight.queue.clone());
        }
        outcome
    }
}

/// Every queue of a process. Each way has its own, so that a copy which waits holds up no other kind.
#[derive(Default)]
pub struct Queues(Mutex<Vec<Arc<Queue>>>);

impl Queues {
    pub fn get(&self, device: &dyn Device, site: Site, way: Way) -> Result<Arc<Queue>> {
        let mut queues = locked(&self.0);
        if let Some(index) = queues.iter().position(|it| (it.site, it.way) == (site, way)) {
            let is_usable = |state: &State| state.failure.is_none() && state.stream.is_alive();
            if is_usable(&locked(&queues[index].state)) {
                return Ok(queues[index].clone());
            }
            queues.swap_remove(index);
        }
        let stream = device.stream(site)?;
        let waiter = stream.waiter();
        let state = Mutex::new(State {
            stream,
            started: 0,
            marked: 0,
            landed: 0,
            failure: None,
            last_start: None,
            last_move: (Instant::now(), 0),
            trial: None,
            scratch: None,
        });
        let queue = Arc::new(Queue { site, way, state, waiter });
        queues.push(queue.clone());
        Ok(queue)
    }
}
