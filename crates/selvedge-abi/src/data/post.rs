//! Passes an operation to the engine, or holds it back if it has a trigger.

use std::sync::Arc;

use selvedge_engine::Completion;
use selvedge_engine::flags::SILENT;
use selvedge_ffi::*;

use crate::boundary::*;
use crate::endpoint::{DeferredSender, Endpoint};
use crate::operation::Operation;
use crate::queue::counter::Counter;
use crate::schedule::{Transfer, Work};

const LEVELS: u64 =
    FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE;
const TRANSMIT_FLAGS: u64 =
    FI_COMPLETION | FI_REMOTE_CQ_DATA | FI_INJECT | FI_FENCE | FI_TRIGGER | FI_MULTICAST | LEVELS;
const RECEIVE_FLAGS: u64 =
    FI_COMPLETION | FI_MULTI_RECV | FI_PEEK | FI_CLAIM | FI_DISCARD | FI_TRIGGER;
const KINDS: u64 = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_SEND | FI_RECV | FI_READ | FI_WRITE;
/// Programs pass the flags of one direction to the other, and the kind of operation too.
const KNOWN_FLAGS: u64 = TRANSMIT_FLAGS | RECEIVE_FLAGS | KINDS | FI_MORE;
/// The flags of the `fi_inject` family.
pub const INJECTED: u64 = FI_INJECT | SILENT;

/// `flag` if the call has this parameter.
#[inline(always)]
pub fn flag_for<P: Optional>(flag: u64) -> u64 {
    if P::IS_GIVEN { flag } else { 0 }
}

impl Endpoint {
    /// What a `fi_*msg` call's flags come to.
    #[inline(always)]
    pub(super) fn transmit_flags(&self, flags: u64) -> Result<u64> {
        only(flags, KNOWN_FLAGS).map(|()| flags & TRANSMIT_FLAGS | self.transmit.forced())
    }

    #[inline(always)]
    pub(super) fn receive_flags(&self, flags: u64) -> Result<u64> {
        only(flags, KNOWN_FLAGS).map(|()| flags & RECEIVE_FLAGS | self.receive.forced())
    }

    /// The flags of an RMA or atomic call that takes none.
    #[inline(always)]
    pub(super) fn implied_flags<Context: Optional>(&self) -> u64 {
        if Context::IS_GIVEN { self.transmit.flags() } else { INJECTED }
    }
}

/// A structure that describes an operation.
pub trait Described: Sized {
    /// `direction` is one of `FI_SEND`, `FI_RECV`, `FI_READ` and `FI_WRITE`.
    fn operation(
        message: &Given<Self>,
        ep: &Endpoint,
        direction: u64,
        flags: u64,
    ) -> Result<Operation>;

    /// Starts it by a fast path, or else does nothing.
    fn try_start(message: &Given<Self>, ep: &Endpoint, direction: u64, flags: u64) -> Option<()>;
}

/// The fast path of a `fi_*msg` call.
#[inline(always)]
pub fn try_described<M: Described, const DIRECTION: u64>(
    Own(ep): Own<Endpoint>,
    message: Given<M>,
    flags: u64,
) -> bool {
    M::try_start(&message, ep, DIRECTION, flags).is_some()
}

/// Its general path.
#[inline(always)]
pub fn described<M: Described, const DIRECTION: u64>(
    Own(ep): Own<Endpoint>,
    message: Given<M>,
    flags: u64,
) -> Result {
    let operation = M::operation(&message, ep, DIRECTION, flags)?;
    // SAFETY: the flags and the context are the program's.
    unsafe { ep.post(operation) }
}

/// The start of a `fi_triggered_context`, as it is with `FI_TRIGGER_THRESHOLD`.
#[repr(C)]
struct Trigger<'a> {
    event_type: u32,
    counter: Fid<'a>,
    threshold: usize,
}

impl Object<Endpoint> {
    /// # Safety
    /// If the operation has `FI_TRIGGER`, its context is null or a `fi_triggered_context`.
    #[inline(always)]
    pub(super) unsafe fn post(&self, mut operation: Operation) -> Result {
        let (&mut flags, context) = operation.marks();
        if flags & FI_TRIGGER != 0 {
            // SAFETY: the caller's promise.
            let trigger = unsafe { (context as *const Trigger).as_ref() };
            return self.base().hold_back(operation, trigger);
        }
        let result = match (&mut operation, self.sender.get(), self.receiver.get()) {
            (Operation::Receive(receive), _, Some(receiver)) => receiver.post(receive),
            (Operation::Receive(_), ..) | (_, None, _) => return self.divert(operation),
            (_, Some(sender), _) => operation.transmit(sender),
        };
        result.map_err(|error| self.refusal(error))
    }

    /// Takes what the data path cannot pass straight on.
    #[cold]
    #[inline(never)]
    pub(super) fn divert(&self, mut operation: Operation) -> Result {
        self.base().start(&mut operation, None)
    }

    #[cold]
    #[inline(never)]
    fn hold_back(&self, mut operation: Operation, trigger: Option<&Trigger>) -> Result {
        let (flags, context) = operation.marks();
        *flags &= !FI_TRIGGER;
        // The buffer is not read until the operation starts, so it cannot be free at once.
        require(*flags & FI_INJECT == 0, FI_EBADFLAGS)?;
        let trigger = trigger.ok_or(INVALID)?;
        require(trigger.event_type == FI_TRIGGER_THRESHOLD, FI_ENOSYS)?;
        let counter = &trigger.counter.get::<Counter>()?.engine;
        let work = self.work(context, operation, None)?;
        self.domain.schedule.add(counter, trigger.threshold as u64, work)
    }

    /// `operation`, for the domain's schedule. With a `sender` of its own, it is deferred work.
    pub(super) fn work(
        &self,
        handle: usize,
        mut operation: Operation,
        sender: Option<Arc<DeferredSender>>,
    ) -> Result<Work> {
        let bindings = match &sender {
            Some(sender) => sender.bindings.clone(),
            None => Arc::new(self.bindings_for(&operation)?),
        };
        let completion = Completion::new(operation.marks().1, operation.kind());
        let (endpoint, is_deferred) = (self.address(), sender.is_some());
        // SAFETY: jobs run under the lock that a closing endpoint takes to withdraw its own.
        let run =
            move || unsafe { &*(endpoint as *const Self) }.start(&mut operation, sender.as_deref());
        let transfer = Some(Transfer { endpoint, bindings, completion });
        Ok(Work { handle, is_deferred, transfer, run: Box::new(run) })
    }
}
