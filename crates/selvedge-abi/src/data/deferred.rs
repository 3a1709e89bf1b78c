//! The domain's deferred work queue: fi_trigger(3).

use std::sync::Arc;

use selvedge_engine::Counter as Count;
use selvedge_ffi::*;

use super::atomic;
use super::buffer::Pieces;
use super::post::Described;
use crate::boundary::*;
use crate::domain::Domain;
use crate::endpoint::Endpoint;
use crate::operation::Operation;
use crate::queue::counter::Counter;
use crate::schedule::{By, Work};

parts! { unsafe impl<'a> fi_deferred_work {
    trigger(triggering_cntr) -> Fid<'a>;
    completion(completion_cntr) -> Fid<'a>;
}}

/// What some work is to do. A transfer comes with the flags that the program gave it.
#[allow(clippy::large_enum_variant, reason = "it lives only for the call")]
enum Asked<'a> {
    Count(&'a Object<Counter>, u64),
    Transfer(&'a Object<Endpoint>, Operation, u64),
}

fn read<'a>(work: &Given<'a, fi_deferred_work>) -> Result<Asked<'a>> {
    macro_rules! transfer {
        ($kind:ty, [$($compare:ident)?] [$($fetch:ident)?]) => {
            transfer!($kind, |ep, op, message| {
                let buffers = (($(pieces!(op.$compare))?), ($(pieces!(op.$fetch))?));
                atomic::operation(ep, &message, buffers, op.flags)
            })
        };
        ($kind:ty, |$ep:ident, $op:ident, $message:ident| $operation:expr) => {{
            let $op: Given<_> = convert(work.op.cast::<$kind>())?;
            let ($ep, $message): (&Object<Endpoint>, _) = (convert($op.ep)?, convert(&raw const $op.msg)?);
            Asked::Transfer($ep, $operation?, $op.flags)
        }};
        ($kind:ty, $direction:expr) => {
            transfer!($kind, |ep, op, message| Described::operation(&message, ep, $direction, op.flags))
        };
    }
    macro_rules! pieces {
        ($list:expr) => {
            Pieces::take(($list.msg_iov, ($list.desc, ($list.iov_count, ()))))?.0
        };
    }
    // SAFETY: the work is well formed, and its type says what it points to.
    Ok(unsafe {
        match work.op_type {
            FI_OP_CNTR_SET | FI_OP_CNTR_ADD => {
                let change: Given<_> = convert(work.op.cast::<fi_op_cntr>())?;
                Asked::Count(convert(change.cntr)?, change.value)
            }
            FI_OP_SEND => transfer!(fi_op_msg, FI_SEND),
            FI_OP_RECV => transfer!(fi_op_msg, FI_RECV),
            FI_OP_TSEND => transfer!(fi_op_tagged, FI_SEND),
            FI_OP_TRECV => transfer!(fi_op_tagged, FI_RECV),
            FI_OP_READ => transfer!(fi_op_rma, FI_READ),
            FI_OP_WRITE => transfer!(fi_op_rma, FI_WRITE),
            FI_OP_ATOMIC => transfer!(fi_op_atomic, [] []),
            FI_OP_FETCH_ATOMIC => transfer!(fi_op_fetch_atomic, [][fetch]),
            FI_OP_COMPARE_ATOMIC => transfer!(fi_op_compare_atomic, [compare][fetch]),
            _ => return Err(Code(FI_ENOSYS)),
        }
    })
}

/// The counter, unless there is none.
fn counter(head: Fid) -> Result<Option<Arc<Count>>> {
    (head != Fid::NULL).then(|| Ok(head.get::<Counter>()?.engine.clone())).transpose()
}

pub fn queue(domain: &Object<Domain>, given: &Given<fi_deferred_work>) -> Result {
    let (handle, completion) = (&raw const **given as usize, counter(given.completion()?)?);
    let work = match read(given)? {
        Asked::Count(counter, value) => {
            require(completion.is_none(), FI_EINVAL)?;
            let counter = counter.engine.clone();
            let change = if given.op_type == FI_OP_CNTR_SET { Count::set } else { Count::add };
            let run = move || {
                change(&counter, value);
                Ok(())
            };
            Work { handle, is_deferred: true, transfer: None, run: Box::new(run) }
        }
        Asked::Transfer(endpoint, mut operation, flags) => {
            let endpoint = endpoint.base();
            require(std::ptr::eq(&*endpoint.domain, domain), FI_EINVAL)?;
            require(flags & (FI_INJECT | FI_TRIGGER) == 0, FI_EBADFLAGS)?;
            // It reports to the endpoint's queue only if it asks to, however that is bound.
            *operation.marks().0 &= !FI_COMPLETION | flags;
            let sender = endpoint.deferred_sender(&operation, completion)?;
            endpoint.work(handle, operation, Some(sender))?
        }
    };
    domain.schedule.add(&given.trigger()?.get::<Counter>()?.engine, given.threshold, work)
}

pub fn cancel(domain: &Domain, handle: usize) -> Result {
    let cancelled = domain.schedule.withdraw(By::Handle(handle), |work| work.is_deferred)?;
    require(!cancelled.is_empty(), FI_ENOENT)
}

/// Cancels all work, or that which waits for the counter that `work` names.
pub fn flush(domain: &Domain, work: Option<Given<fi_deferred_work>>) -> Result {
    let named = counter(work.map_or(Ok(Fid::NULL), |work| work.trigger())?)?;
    let key = named.as_ref().map_or(By::Deferred, By::counter);
    domain.schedule.withdraw(key, |work| work.is_deferred).map(drop)
}
