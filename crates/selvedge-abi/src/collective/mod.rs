//! Collectives: fi_collective(3). `count` is what each member gives to or gets from each other one.

mod agreement;
mod calls;
mod group;
mod notice;
mod plan;
mod run;
mod task;
mod turns;

use std::ffi::c_void;
use std::ptr::null_mut;

pub use calls::OPS;
pub use group::join;
use plan::{Area, Plan};
pub use run::Collectives;
use selvedge_engine::{Buffer, Datatype, Operation};
use selvedge_ffi::*;
use task::Task;

use crate::boundary::object::Object;
use crate::boundary::{Code, INVALID, Result, only, posted, require, status};
use crate::data::{Context, atomic};
use crate::domain::Domain;
use crate::endpoint::Endpoint;

/// An element's size, and how two are combined if the collective combines them.
fn elements(
    collective: u32,
    datatype: u32,
    op: u32,
) -> Result<(usize, Option<(Operation, Datatype)>)> {
    match collective {
        FI_BARRIER => Ok((0, None)),
        FI_REDUCE | FI_ALLREDUCE | FI_REDUCE_SCATTER => {
            require(op <= FI_BXOR, FI_EOPNOTSUPP)?;
            atomic::supported(0, datatype, op)
                .map(|reduction| (reduction.1.size(), Some(reduction)))
        }
        _ if collective <= FI_GATHER => {
            Ok((Datatype::from_number(datatype).ok_or(Code(FI_EOPNOTSUPP))?.size(), None))
        }
        _ => Err(Code(FI_EOPNOTSUPP)),
    }
}

pub unsafe extern "C" fn query(
    domain: *mut fid_domain,
    collective: u32,
    attr: *mut fi_collective_attr,
    flags: u64,
) -> i32 {
    // SAFETY: the contract of fi_collective(3).
    status(|| unsafe {
        require(Object::<Domain>::own(domain).fabric.provider.has(FI_EP_RDM), FI_ENOSYS)?;
        let attr = attr.as_mut().ok_or(INVALID)?;
        only(flags | attr.mode, 0)?;
        let (size, _) = elements(collective, attr.datatype, attr.op)?;
        attr.datatype_attr =
            fi_atomic_attr { count: (isize::MAX as usize).checked_div(size).unwrap_or(0), size };
        attr.max_members = u32::MAX as usize;
        Ok(())
    })
}

/// The arguments that the calls share.
struct Call {
    collective: u32,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    group: fi_addr_t,
    root: Option<fi_addr_t>,
    datatype: u32,
    op: u32,
    flags: u64,
    context: Context,
}

const BARRIER: Call = Call {
    collective: FI_BARRIER,
    input: std::ptr::null(),
    output: null_mut(),
    count: 0,
    group: 0,
    root: None,
    datatype: FI_VOID,
    op: FI_NOOP,
    flags: 0,
    context: null_mut(),
};

impl Call {
    /// # Safety
    /// The buffers are as long as the collective needs at this member, and outlast it.
    unsafe fn start(self, head: *mut fid_ep) -> isize {
        posted(|| {
            // SAFETY: the caller passes an open endpoint.
            let endpoint = unsafe { Object::<Endpoint>::own(head) };
            let flags =
                endpoint.transmit_flags(self.flags)? | endpoint.transmit.flags() & FI_COMPLETION;
            require(flags & (FI_INJECT | FI_TRIGGER | FI_REMOTE_CQ_DATA) == 0, FI_EBADFLAGS)?;
            let (collectives, group) = group::find(endpoint, self.group)?;
            let (size, reduction) = elements(self.collective, self.datatype, self.op)?;
            let block = self.count.checked_mul(size).ok_or(Code(FI_EMSGSIZE))?;
            let root = self
                .root
                .map_or(Some(0), |root| group.members.iter().position(|member| *member == root))
                .ok_or(INVALID)?;
            let plan =
                Plan::new(self.collective, group.rank, group.members.len(), root).ok_or(INVALID)?;
            let buffer = |start: *const c_void, area| -> Result<Buffer> {
                let len = plan.extent(area).checked_mul(block).ok_or(Code(FI_EMSGSIZE))?;
                // SAFETY: the caller's promise.
                let buffer = unsafe { endpoint.buffer(start, len, null_mut()) }?;
                require(!buffer.has_device_memory(), FI_EOPNOTSUPP).map(|()| buffer)
            };
            let (input, output) =
                (buffer(self.input, Area::Input)?, buffer(self.output, Area::Output)?);
            let (bindings, context) = (endpoint.bindings(false)?, self.context as usize);
            require(bindings.queue.is_some() || bindings.messages.is_some(), FI_ENOCQ)?;
            collectives.start(Task {
                group,
                plan,
                input,
                output,
                block,
                reduction,
                bindings,
                context,
                flags,
            })
        })
    }
}
