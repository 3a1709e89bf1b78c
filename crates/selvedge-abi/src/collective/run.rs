//! Carries plans out as tagged messages, on a receive context that programs cannot name.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::time::Duration;

use selvedge_engine::{
    Buffer, CONTEXT_SHIFT, Completion, CompletionQueue, Counter, Datatype, Error, Failure,
    Operation, Receive, Receiver, Send, Sender, Sinks,
};
use selvedge_ffi::*;
use selvedge_process::Lock;
use selvedge_process::service::{Client, Ticket};

use super::plan::{Area, Plan, Span, Step};
use crate::boundary::{Code, Result};
use crate::provider::offer::MAX_CONTEXTS;
use crate::queue::events::{Events, Subject};

const CONTEXT: u16 = MAX_CONTEXTS as u16;
/// A tag is a group's identity above, and the number of its collective in these bits.
const SEQUENCE_BITS: u32 = 20;

/// One member's view of a group.
pub struct Group {
    pub members: Vec<fi_addr_t>,
    pub rank: usize,
    /// The same at every member, and different for each of their groups.
    pub identity: u64,
}

pub enum Report {
    Completion { sinks: Sinks, context: usize, flags: u64 },
    Join(Arc<Events>, Subject),
    Nothing,
}

/// A collective as the program asked for it.
pub struct Task {
    pub group: Arc<Group>,
    pub plan: Plan,
    pub input: Buffer,
    pub output: Buffer,
    /// A block's length in bytes.
    pub block: usize,
    pub reduction: Option<(Operation, Datatype)>,
    pub report: Report,
}

struct Running {
    task: Task,
    scratch: Buffer,
    /// What `scratch` points to.
    _memory: Vec<u8>,
    tag: u64,
    /// The next round and step.
    next: (usize, usize),
    outstanding: usize,
    error: Option<Error>,
}

#[derive(Default)]
struct State {
    running: BTreeMap<usize, Running>,
    last_number: usize,
    /// How many collectives each identity has started.
    started: HashMap<u64, u64>,
    /// Results taken from the queue so far.
    consumed: u64,
    ticket: Option<Ticket>,
    is_stopped: bool,
}

/// One endpoint's collectives. They advance whenever one of their messages completes.
pub struct Collectives {
    itself: Weak<Self>,
    sender: Sender,
    receiver: Arc<Receiver>,
    queue: Arc<CompletionQueue>,
    counter: Arc<Counter>,
    is_armed: AtomicBool,
    state: Lock<State>,
    /// The groups that are open, by their address.
    pub groups: Lock<HashMap<fi_addr_t, Arc<Group>>>,
    /// How many times each membership has been joined.
    pub joins: Lock<HashMap<u64, u64>>,
}

impl Collectives {
    pub fn new(endpoint: &selvedge_engine::Endpoint) -> Result<Arc<Self>> {
        let (queue, counter) = (CompletionQueue::new(false), Counter::new(false));
        let sinks = Sinks {
            queue: Some(queue.clone()),
            messages: Some(counter.clone()),
            ..Sinks::default()
        };
        let (sender, receiver) =
            (Sender::new(endpoint, sinks.clone())?, Receiver::new(sinks.clone()));
        let this = Arc::new_cyclic(|itself| Self {
            itself: itself.clone(),
            sender,
            receiver,
            queue,
            counter,
            is_armed: false.into(),
            state: Lock::default(),
            groups: Lock::default(),
            joins: Lock::default(),
        });
        this.state.lock()?.ticket = Some(Ticket::new(Arc::downgrade(&this) as _)?);
        endpoint.add_receiver(CONTEXT, &this.receiver, sinks)?;
        Ok(this)
    }

    /// The endpoint is closing. Scratch memory stays until the engine has let go of it.
    pub fn stop(&self) {
        let _ = self.state.lock().map(|mut state| state.is_stopped = true);
    }

    /// Keeps a group that is closing from being reported.
    pub fn forget(&self, group: usize) {
        let Ok(mut state) = self.state.lock() else { return };
        for report in state.running.values_mut().map(|running| &mut running.task.report) {
            if matches!(report, Report::Join(_, subject) if subject.fid == group) {
                *report = Report::Nothing;
            }
        }
    }

    /// Ends the collective with this context, once the messages that it has under way have ended.
    pub fn cancel(&self, context: usize) {
        let Ok(mut state) = self.state.lock() else { return };
        let is_named = |running: &&mut Running| matches!(running.task.report, Report::Completion { context: own, .. } if own == context);
        let Some(running) = state.running.values_mut().find(is_named) else { return };
        running.error.get_or_insert(Error::Cancelled);
        drop(state);
        self.advance();
    }

    pub fn start(&self, task: Task) -> Result {
        let len =
            task.plan.extent(Area::Scratch).checked_mul(task.block).ok_or(Code(FI_EMSGSIZE))?;
        let mut memory = Vec::new();
        memory.try_reserve_exact(len).map_err(|_| Code(FI_ENOMEM))?;
        memory.resize(len, 0);
        // SAFETY: the memory is kept beside the buffer until no message uses it.
        let scratch = unsafe { Buffer::new(memory.as_mut_ptr(), len) };
        let mut state = self.state.lock()?;
        let started = state.started.entry(task.group.identity).or_default();
        let tag = task.group.identity << SEQUENCE_BITS | *started & ((1 << SEQUENCE_BITS) - 1);
        *started += 1;
        state.last_number += 1;
        let number = state.last_number;
        state.running.insert(
            number,
            Running {
                task,
                scratch,
                _memory: memory,
                tag,
                next: (0, 0),
                outstanding: 0,
                error: None,
            },
        );
        drop(state);
        self.advance();
        Ok(())
    }

    /// Does all that can be done, and asks to be called again at the next completion.
    fn advance(&self) {
        // Refused to a call from inside this one, which then asks again for both.
        let Ok(mut guard) = self.state.lock() else { return };
        let state = &mut *guard;
        if state.is_stopped {
            return;
        }
        while let Some((number, error)) = self.next_result() {
            state.consumed += 1;
            if let Some(running) = state.running.get_mut(&number) {
                running.outstanding -= 1;
                running.error = running.error.or(error);
            }
        }
        let mut needs_visit = false;
        state.running.retain(|&number, running| {
            // A program that waits for a join reads only its event queue, which drives nothing.
            needs_visit |=
                !self.step(number, running) || matches!(running.task.report, Report::Join(..));
            !running.finish()
        });
        state.ticket.iter().filter(|_| needs_visit).for_each(Ticket::request);
        let (is_idle, threshold) = (state.running.is_empty(), state.consumed + 1);
        drop(guard);
        if !is_idle && !self.is_armed.swap(true, SeqCst) {
            let this = self.itself.clone();
            let resume = move || {
                if let Some(this) = this.upgrade() {
                    this.is_armed.store(false, SeqCst);
                    this.advance();
                }
            };
            let _ = self.counter.when(threshold, Box::new(resume));
        }
    }

    fn next_result(&self) -> Option<(usize, Option<Error>)> {
        let mut number = 0;
        match (!self.queue.is_empty())
            .then(|| self.queue.read(1, |_, completion| number = completion.context))?
        {
            Ok(_) => Some((number, None)),
            Err(_) => self
                .queue
                .read_failure()
                .ok()
                .map(|failure| (failure.completion.context, Some(failure.error))),
        }
    }

    /// Goes on until it must wait for a message. False if the engine had no room.
    fn step(&self, number: usize, running: &mut Running) -> bool {
        while running.error.is_none() {
            let (round, index) = running.next;
            let Some(steps) = running.task.plan.rounds.get(round) else { return true };
            match steps.get(index).copied().map(|step| self.take(number, running, step)) {
                None if running.outstanding > 0 => return true,
                None => running.next = (round + 1, 0),
                Some(Ok(())) => running.next = (round, index + 1),
                Some(Err(Error::Again)) => return false,
                Some(Err(error)) => running.error = Some(error),
            }
        }
        while self.receiver.cancel(number).is_ok() {}
        true
    }

    fn take(&self, context: usize, running: &mut Running, step: Step) -> selvedge_engine::Result {
        let (members, tag, flags) =
            (&running.task.group.members, running.tag, FI_TAGGED | FI_COMPLETION);
        match step {
            Step::Send(rank, span) => {
                let to = u64::from(CONTEXT) << CONTEXT_SHIFT | members[rank];
                self.sender.send(&Send {
                    buffer: running.buffer(span),
                    to,
                    tag,
                    data: 0,
                    context,
                    flags,
                })?;
            }
            Step::Receive(rank, span) => {
                self.receiver.post(&Receive {
                    buffer: running.buffer(span),
                    from: members[rank],
                    tag,
                    ignore: 0,
                    context,
                    flags,
                })?;
            }
            Step::Copy { from, to } => combine(running.buffer(from), running.buffer(to), None),
            Step::Reduce { from, to } => {
                combine(running.buffer(from), running.buffer(to), running.task.reduction)
            }
        }
        running.outstanding += usize::from(matches!(step, Step::Send(..) | Step::Receive(..)));
        Ok(())
    }
}

impl Running {
    fn buffer(&self, span: Span) -> Buffer {
        let area = match span.area {
            Area::Input => &self.task.input,
            Area::Output => &self.task.output,
            Area::Scratch => &self.scratch,
        };
        area.slice(span.first * self.task.block, span.blocks * self.task.block)
    }

    /// Reports the collective if it is over, and says whether it is.
    fn finish(&self) -> bool {
        if self.outstanding > 0 || self.error.is_none() && self.next.0 < self.task.plan.rounds.len()
        {
            return false;
        }
        match (&self.task.report, self.error) {
            (Report::Completion { sinks, context, flags }, None) => {
                sinks.succeed(Completion::new(*context, FI_COLLECTIVE | FI_SEND), *flags)
            }
            (Report::Completion { sinks, context, .. }, Some(error)) => {
                sinks.fail(Failure::new(Completion::new(*context, FI_COLLECTIVE | FI_SEND), error));
            }
            (Report::Join(events, subject), None) => {
                events.completed(FI_JOIN_COMPLETE, *subject, 0)
            }
            (Report::Join(events, subject), Some(error)) => {
                events.failed(*subject, error.code(), &[])
            }
            (Report::Nothing, _) => {}
        }
        true
    }
}

/// Copies `from` to `to`, or reduces it into `to`, a piece at a time.
fn combine(from: Buffer, to: Buffer, reduction: Option<(Operation, Datatype)>) {
    let (mut operand, mut total) = ([0; 4096], [0; 4096]);
    for offset in (0..from.len()).step_by(operand.len()) {
        let len = from.read(offset, operand.as_mut_slice().into());
        let result = reduction.map_or(&operand[..len], |(operation, datatype)| {
            to.read(offset, total.as_mut_slice().into());
            operation.apply(datatype, &mut total[..len], &operand[..len], &[]);
            &total[..len]
        });
        to.write(offset, result.into());
    }
}

impl Client for Collectives {
    fn visit(&self, _: bool) -> Option<Duration> {
        self.queue.progress();
        self.advance();
        None
    }

    fn exiting(&self) {}
}
