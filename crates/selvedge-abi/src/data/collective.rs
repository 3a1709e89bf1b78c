//! Collectives: fi_collective(3). `count` is what each member gives to or gets from each other one.

use selvedge_engine::{Datatype, Operation};
use selvedge_ffi::*;

use super::atomic::supported;
use super::buffer::{Bare, Local};
use crate::boundary::*;
use crate::collective::{Area, Plan, Task};
use crate::domain::Domain;
use crate::endpoint::Endpoint;

pub static OPS: fi_ops_collective = table!(fi_ops_collective {
    barrier: barrier::<()>,
    broadcast,
    alltoall: exchange::<FI_ALLTOALL, (), ()>,
    allreduce: exchange::<FI_ALLREDUCE, (), u32>,
    allgather: exchange::<FI_ALLGATHER, (), ()>,
    reduce_scatter: exchange::<FI_REDUCE_SCATTER, (), u32>,
    reduce: exchange::<FI_REDUCE, fi_addr_t, u32>,
    scatter: exchange::<FI_SCATTER, fi_addr_t, ()>,
    gather: exchange::<FI_GATHER, fi_addr_t, ()>,
    msg,
    barrier2: barrier::<u64>,
});

/// Collectives run on host memory, so they need no descriptor.
type Descriptor<'a> = Raw<'a>;

/// The arguments that the calls share.
#[derive(Default)]
struct Call<'a> {
    collective: u32,
    /// Each is as long as the collective needs at this member, and outlasts it.
    buffers: [Option<Raw<'a>>; 2],
    count: usize,
    group: fi_addr_t,
    root: Option<fi_addr_t>,
    datatype: u32,
    op: u32,
    flags: u64,
    context: usize,
}

fn barrier<F: Optional>(Own(ep): Own<Endpoint>, group: u64, flags: F, context: Context) -> Result {
    let (flags, context) = (flags.value(), context.address());
    Call { collective: FI_BARRIER, group, flags, context, ..Call::default() }.start(ep)
}

fn broadcast(
    ep: Own<Endpoint>,
    buffer: Raw,
    count: usize,
    none: Descriptor,
    group: fi_addr_t,
    root: fi_addr_t,
    datatype: u32,
    flags: u64,
    context: Context,
) -> Result {
    let start = exchange::<FI_BROADCAST, _, _>;
    start(ep, Raw::NULL, count, none, buffer, none, group, root, datatype, (), flags, context)
}

fn exchange<const COLLECTIVE: u32, Root: Optional, Op: Optional>(
    Own(ep): Own<Endpoint>,
    input: Raw,
    count: usize,
    _: Descriptor,
    output: Raw,
    _: Descriptor,
    group: fi_addr_t,
    root: Root,
    datatype: u32,
    op: Op,
    flags: u64,
    context: Context,
) -> Result {
    let (collective, buffers) = (COLLECTIVE, [Some(input), Some(output)]);
    let (root, op, context) = (root.given(), op.value() as u32, context.address());
    Call { collective, buffers, count, group, root, datatype, op, flags, context }.start(ep)
}

/// A `fi_ioc`.
#[repr(C)]
pub struct Elements<'a>(Raw<'a>, usize);

impl Holds<Elements<'_>> for fi_ioc {}

parts! { unsafe impl<'a> fi_msg_collective {
    inputs(msg_iov, iov_count) -> &'a [Elements<'a>];
}}

/// An array of `fi_ioc`, their descriptors, and how many there are.
struct Results<'a>(&'a [Elements<'a>]);

argument!(['a, Descriptors] Results<'a> = |start: *const fi_ioc, _unused: Descriptors, count: usize| {
    // SAFETY: the type's rule.
    Self(unsafe { array(start.cast(), count)? })
});

fn msg(ep: Own<Endpoint>, message: Given<fi_msg_collective>, to: Results, flags: u64) -> Result {
    let (Own(ep), Results(results)) = (ep, to);
    let fi_msg_collective { coll_addr: group, root_addr, coll: collective, datatype, op, .. } =
        *message;
    require(message.iov_count <= 1 && results.len() <= 1, FI_EINVAL)?;
    let (input, result) = (message.inputs()?.first(), results.first());
    let count = input.or(result).map_or(0, |piece| piece.1);
    let output = if collective == FI_BROADCAST { input } else { result };
    let buffers = [input, output].map(|piece| piece.map(|piece| piece.0));
    let has_root = matches!(collective, FI_BROADCAST | FI_REDUCE | FI_SCATTER | FI_GATHER);
    let (root, context) = (has_root.then_some(root_addr), message.context as usize);
    Call { collective, buffers, count, group, root, datatype, op, flags, context }.start(ep)
}

impl Call<'_> {
    fn start(self, ep: &Object<Endpoint>) -> Result {
        let flags = ep.transmit_flags(self.flags)? | ep.transmit.flags() & FI_COMPLETION;
        require(flags & (FI_INJECT | FI_TRIGGER | FI_REMOTE_CQ_DATA) == 0, FI_EBADFLAGS)?;
        let (collectives, group) = ep.group(self.group)?;
        let (size, reduction) = elements(self.collective, self.datatype, self.op)?;
        let block = self.count.checked_mul(size).ok_or(Code(FI_EMSGSIZE))?;
        let rank_of = |root| group.members.iter().position(|member| *member == root);
        let root = self.root.map_or(Some(0), rank_of).ok_or(INVALID)?;
        let plan =
            Plan::new(self.collective, group.rank, group.members.len(), root).ok_or(INVALID)?;
        let buffer = |area: Area| {
            let start = self.buffers[area as usize].unwrap_or(Raw::NULL).as_ptr();
            let len = plan.extent(area).checked_mul(block).ok_or(Code(FI_EMSGSIZE))?;
            // SAFETY: that is the length which the collective needs here.
            let buffer = unsafe { Bare::take((start, (len, ())))? }.0.buffer(ep)?;
            require(!buffer.has_device_memory(), FI_EOPNOTSUPP).map(|()| buffer)
        };
        let (input, output) = (buffer(Area::Input)?, buffer(Area::Output)?);
        let (bindings, context) = (ep.bindings(false)?, self.context);
        require(bindings.queue.is_some() || bindings.messages.is_some(), FI_ENOCQ)?;
        let task = Task { group, plan, input, output, block, reduction, bindings, context, flags };
        collectives.start(task)
    }
}

/// How two elements are combined, if a collective combines them.
type Reduction = Option<(Operation, Datatype)>;

/// An element's size, and the reduction.
fn elements(collective: u32, datatype: u32, op: u32) -> Result<(usize, Reduction)> {
    match collective {
        FI_BARRIER => Ok((0, None)),
        FI_REDUCE | FI_ALLREDUCE | FI_REDUCE_SCATTER => {
            require(op <= FI_BXOR, FI_EOPNOTSUPP)?;
            supported(0, datatype, op).map(|reduction| (reduction.1.size(), Some(reduction)))
        }
        _ if collective <= FI_GATHER => {
            Ok((Datatype::from_number(datatype).ok_or(Code(FI_EOPNOTSUPP))?.size(), None))
        }
        _ => Err(Code(FI_EOPNOTSUPP)),
    }
}

pub fn query(
    Own(domain): Own<Domain>,
    collective: u32,
    attr: InOut<fi_collective_attr>,
    flags: u64,
) -> Result {
    require(domain.fabric.provider.has(FI_EP_RDM), FI_ENOSYS)?;
    let asked = **attr;
    only(flags | asked.mode, 0)?;
    let (size, _) = elements(collective, asked.datatype, asked.op)?;
    let datatype_attr =
        fi_atomic_attr { count: (isize::MAX as usize).checked_div(size).unwrap_or(0), size };
    attr.replace(fi_collective_attr { datatype_attr, max_members: u32::MAX as usize, ..asked })
}
