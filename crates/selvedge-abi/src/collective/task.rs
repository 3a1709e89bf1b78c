//! One collective at one member: its plan, carried out as tagged messages.

use std::sync::Arc;

use selvedge_engine::{
    Buffer, Completion, CompletionBindings, Datatype, Error, Failure, Operation, Receive, Receiver,
    Result, Send, Sender, Slice,
};
use selvedge_ffi::*;

use super::plan::{Area, Plan, Span, Step};
use super::{Group, address_of};
use crate::boundary::{self, Code};

/// A message's context is its collective's number above, and its place in the round in these bits.
pub const STEP_BITS: u32 = 32;

/// A collective as the program asked for it.
pub struct Task {
    pub group: Arc<Group>,
    pub plan: Plan,
    pub input: Buffer,
    pub output: Buffer,
    /// A block's length in bytes.
    pub block: usize,
    pub reduction: Option<(Operation, Datatype)>,
    pub bindings: CompletionBindings,
    pub context: usize,
    pub flags: u64,
}

pub struct Running {
    pub task: Task,
    scratch: Buffer,
    /// What `scratch` points to.
    _memory: Vec<u8>,
    pub number: usize,
    pub turn: u64,
    /// The next round and step.
    next: (usize, usize),
    outstanding: usize,
    pub error: Option<Error>,
    /// It is in line for a peer that the engine had no room for.
    pub is_held_up: bool,
}

impl Running {
    pub fn new(task: Task) -> boundary::Result<Self> {
        let len =
            task.plan.extent(Area::Scratch).checked_mul(task.block).ok_or(Code(FI_EMSGSIZE))?;
        let mut memory = Vec::new();
        memory.try_reserve_exact(len).map_err(|_| Code(FI_ENOMEM))?;
        memory.resize(len, 0);
        Ok(Self {
            task,
            // SAFETY: the memory is kept beside the buffer until no message uses it.
            scratch: unsafe { Buffer::new(memory.as_mut_ptr(), len) },
            _memory: memory,
            number: 0,
            turn: 0,
            next: (0, 0),
            outstanding: 0,
            error: None,
            is_held_up: false,
        })
    }

    fn round(&self) -> Option<&[Step]> {
        self.task.plan.rounds.get(self.next.0).map(Vec::as_slice)
    }

    /// Goes on until it must wait for a message. If the engine has no room, it gives the peer's address.
    pub fn step(&mut self, sender: &Sender, receiver: &Receiver) -> Result<Option<fi_addr_t>> {
        while let Some(steps) = self.round().filter(|_| self.error.is_none()) {
            let Some(&step) = steps.get(self.next.1) else {
                if self.outstanding > 0 {
                    break;
                }
                self.next = (self.next.0 + 1, 0);
                continue;
            };
            match (self.take(step, sender, receiver), step) {
                (Err(Error::Again), Step::Send(rank, _) | Step::Receive(rank, _)) => {
                    return Ok(Some(self.task.group.members[rank]));
                }
                (taken, _) => taken?,
            }
            self.next.1 += 1;
        }
        Ok(None)
    }

    fn take(&mut self, step: Step, sender: &Sender, receiver: &Receiver) -> Result {
        let Group { members, identity, .. } = &*self.task.group;
        let (tag, flags) = (Group::tag(*identity, self.turn), FI_TAGGED | FI_COMPLETION);
        let context = self.number << STEP_BITS | self.next.1;
        // SAFETY: the collective, and so its memory, lasts until each of its messages has ended.
        let lend = |span| unsafe { self.buffer(span).duplicate() };
        match step {
            Step::Send(rank, span) => {
                let (buffer, to) = (lend(span), address_of(members[rank]));
                sender.send(&mut Send { buffer, to, tag, data: 0, context, flags })?;
            }
            Step::Receive(rank, span) => {
                let (buffer, from) = (lend(span), members[rank]);
                receiver.post(&mut Receive { buffer, from, tag, ignore: 0, context, flags })?;
            }
            Step::Copy { from, to } => combine(&self.buffer(from), &self.buffer(to), None),
            Step::Reduce { from, to } => {
                combine(&self.buffer(from), &self.buffer(to), self.task.reduction)
            }
        }
        self.outstanding += usize::from(matches!(step, Step::Send(..) | Step::Receive(..)));
        Ok(())
    }

    /// Notes that a message has ended, and gives its error. A short one means that the members
    /// passed different counts.
    pub fn ended(&mut self, message: &Completion, error: Option<Error>) -> Option<Error> {
        self.outstanding -= 1;
        let step = self.round()?.get(message.context % (1 << STEP_BITS));
        let is_short =
            matches!(step, Some(&Step::Receive(_, span)) if message.len < self.buffer(span).len());
        error.or(is_short.then_some(Error::Truncated))
    }

    /// Has the messages that are under way end, whatever the other members do.
    pub fn withdraw(&self, sender: &Sender, receiver: &Receiver) {
        for (index, step) in self.round().into_iter().flatten().take(self.next.1).enumerate() {
            let context = self.number << STEP_BITS | index;
            match step {
                Step::Send(..) => _ = sender.abandon(context),
                Step::Receive(..) => _ = receiver.cancel(context),
                Step::Copy { .. } | Step::Reduce { .. } => {}
            }
        }
    }

    fn buffer(&self, span: Span) -> Slice<'_> {
        let area = match span.area {
            Area::Input => &self.task.input,
            Area::Output => &self.task.output,
            Area::Scratch => &self.scratch,
        };
        area.slice(span.first * self.task.block, span.blocks * self.task.block)
    }

    pub fn is_over(&self) -> bool {
        self.outstanding == 0 && (self.error.is_some() || self.round().is_none())
    }

    pub fn report(&self) {
        let Task { bindings, context, flags, .. } = &self.task;
        let completion = Completion::new(*context, FI_COLLECTIVE | FI_SEND);
        match self.error {
            None => bindings.succeed(completion, *flags),
            Some(error) => bindings.fail(Failure::new(completion, error)),
        }
    }
}

/// Copies `from` to `to`, or reduces it into `to`, a piece at a time.
fn combine(from: &Buffer, to: &Buffer, reduction: Option<(Operation, Datatype)>) {
    let (mut operand, mut total) = ([0; 1024], [0; 1024]);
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
