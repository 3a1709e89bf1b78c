//! The domain's deferred work queue.

use selvedge_ffi::*;

use super::{Action, By, Job};
use crate::boundary::object::Object;
use crate::boundary::{Code, Result, given, require};
use crate::data::atomic::{Form, to_update};
use crate::data::{Operation, message, rma, tagged};
use crate::domain::Domain;
use crate::endpoint::Endpoint;
use crate::queue::counter::Counter;

/// # Safety
/// `work` is null or well formed.
pub unsafe fn queue(domain: &Object<Domain>, work: *const fi_deferred_work) -> Result {
    // SAFETY: the caller's promise.
    unsafe {
        let (handle, work) = (work as usize, given(work)?);
        let counter = |head| Object::<Counter>::checked(head).map(|counter| counter.engine.clone());
        let action = if let FI_OP_CNTR_SET | FI_OP_CNTR_ADD = work.op_type {
            require(work.completion_cntr.is_null(), FI_EINVAL)?;
            let change = given(work.op.cast::<fi_op_cntr>())?;
            let action = if work.op_type == FI_OP_CNTR_SET { Action::Set } else { Action::Add };
            action(counter(change.cntr)?, change.value)
        } else {
            let (endpoint, mut operation, asked) = transfer(work)?;
            let endpoint = endpoint.base();
            require(std::ptr::eq(&*endpoint.domain, domain), FI_EINVAL)?;
            require(asked & (FI_INJECT | FI_TRIGGER) == 0, FI_EBADFLAGS)?;
            // It reports to the endpoint's queue only if it asks to, however that is bound.
            *operation.marks().0 &= !FI_COMPLETION | asked;
            let completion = (!work.completion_cntr.is_null())
                .then(|| counter(work.completion_cntr))
                .transpose()?;
            let deferred_sender = endpoint.deferred_sender(&operation, completion)?;
            Action::Transfer {
                endpoint: endpoint.fid() as usize,
                operation,
                bindings: deferred_sender.bindings.clone(),
                deferred_sender: Some(deferred_sender),
            }
        };
        domain.schedule.add(&counter(work.triggering_cntr)?, work.threshold, handle, action)
    }
}

/// The endpoint, the operation, and the flags that the program gave it.
unsafe fn transfer<'a>(work: &fi_deferred_work) -> Result<(&'a Object<Endpoint>, Operation, u64)> {
    macro_rules! read {
        ($kind:ty, |$ep:ident, $op:ident| $operation:expr) => {{
            let $op = given(work.op.cast::<$kind>())?;
            let $ep = Object::<Endpoint>::checked($op.ep)?;
            Ok(($ep, $operation?, $op.flags))
        }};
    }
    let results = |fetch: fi_msg_fetch| (fetch.msg_iov.cast_const(), fetch.desc, fetch.iov_count);
    // SAFETY: the caller passes well-formed work, whose type says what it points to.
    unsafe {
        match work.op_type {
            FI_OP_SEND => read!(fi_op_msg, |ep, op| message::to_send(ep, &op.msg, op.flags)),
            FI_OP_RECV => read!(fi_op_msg, |ep, op| message::to_receive(ep, &op.msg, op.flags)),
            FI_OP_TSEND => read!(fi_op_tagged, |ep, op| tagged::to_send(ep, &op.msg, op.flags)),
            FI_OP_TRECV => read!(fi_op_tagged, |ep, op| tagged::to_receive(ep, &op.msg, op.flags)),
            FI_OP_READ => read!(fi_op_rma, |ep, op| rma::to_access(ep, FI_READ, &op.msg, op.flags)),
            FI_OP_WRITE => {
                read!(fi_op_rma, |ep, op| rma::to_access(ep, FI_WRITE, &op.msg, op.flags))
            }
            FI_OP_ATOMIC => {
                read!(fi_op_atomic, |ep, op| to_update(ep, &op.msg, Form::Plain, op.flags))
            }
            FI_OP_FETCH_ATOMIC => read!(fi_op_fetch_atomic, |ep, op| {
                to_update(ep, &op.msg, Form::Fetch { result: results(op.fetch) }, op.flags)
            }),
            FI_OP_COMPARE_ATOMIC => read!(fi_op_compare_atomic, |ep, op| {
                let compare = (op.compare.msg_iov, op.compare.desc, op.compare.iov_count);
                to_update(
                    ep,
                    &op.msg,
                    Form::Compare { compare, result: results(op.fetch) },
                    op.flags,
                )
            }),
            _ => Err(Code(FI_ENOSYS)),
        }
    }
}

pub fn cancel(domain: &Domain, work: *const fi_deferred_work) -> Result {
    require(
        !domain.schedule.withdraw(By::Handle(work as usize), Job::is_deferred)?.is_empty(),
        FI_ENOENT,
    )
}

/// Cancels all work, or that which waits for the counter that `work` names.
pub unsafe fn flush(domain: &Domain, work: *const fi_deferred_work) -> Result {
    // SAFETY: the caller passes null or well-formed work.
    let counter = unsafe {
        let named = work.as_ref().map(|work| work.triggering_cntr).filter(|head| !head.is_null());
        named
            .map(|head| Object::<Counter>::checked(head))
            .transpose()?
            .map(|counter| By::counter(&counter.engine))
    };
    domain.schedule.withdraw(counter.unwrap_or(By::Deferred), Job::is_deferred).map(drop)
}
