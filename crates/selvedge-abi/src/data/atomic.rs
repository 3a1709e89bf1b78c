//! Atomics: fi_atomic(3).

use selvedge_engine::{Atomic, Buffer, Datatype, Operation as Update, Run, Short, Span};
use selvedge_ffi::*;

use super::buffer::{Bare, Beside, Local, Piece, Pieces, Twin};
use crate::boundary::{
    Code, Context, Either, Given, Holds, Ignored, Optional, OrElse, Out, Own, Result, only,
    require, slot,
};
use crate::domain::Domain;
use crate::endpoint::Endpoint;
use crate::operation::{Operation, Spans};
use crate::provider::offer::ATOMIC_SIZE;

/// The fast path for any number of elements, and then the general path.
macro_rules! any {
    ($($parameter:ty),*) => {
        OrElse(try_any::<$($parameter),*>, update::<$($parameter),*>)
    };
}

macro_rules! fetch {
    () => {
        OrElse(
            try_update::<true, Twin, Context, false>,
            OrElse(try_update::<true, Twin, Context, true>, any!(Piece, (), Twin, Context)),
        )
    };
}

/// For endpoints that take only host memory, and then for the others.
pub static OPS: [fi_ops_atomic; 2] = [
    HOST_OPS,
    fi_ops_atomic {
        readwrite: slot(Either(are_on_host, fetch!(), update::<Piece, (), Twin, Context>)),
        write: slot(update::<Piece, (), (), Context>),
        inject: slot(update::<Bare, (), (), ()>),
        ..HOST_OPS
    },
];

const HOST_OPS: fi_ops_atomic = table!(fi_ops_atomic {
    write: OrElse(try_update::<true, (), Context, false>, any!(Piece, (), (), Context)),
    writev: any!(Pieces, (), (), Context),
    writemsg: OrElse(try_described::<(), ()>, described::<(), ()>),
    inject: OrElse(try_update::<false, (), (), false>, any!(Bare, (), (), ())),
    readwrite: fetch!(),
    readwritev: any!(Pieces, (), Pieces, Context),
    readwritemsg: OrElse(try_described::<(), Pieces>, described::<(), Pieces>),
    compwrite: any!(Piece, Twin, Twin, Context),
    compwritev: any!(Pieces, Pieces, Pieces, Context),
    compwritemsg: OrElse(try_described::<Pieces, Pieces>, described::<Pieces, Pieces>),
    writevalid: valid::<0>,
    readwritevalid: valid::<FI_FETCH_ATOMIC>,
    compwritevalid: valid::<FI_COMPARE_ATOMIC>,
});

/// The operation and datatype, if calls of this `form` have them: 0, fetching or comparing.
#[inline(always)]
pub fn supported(form: u64, datatype: u32, op: u32) -> Result<(Update, Datatype)> {
    let known = Update::from_number(op).zip(Datatype::from_number(datatype));
    let fits = |update: Update| {
        update.compares() == (form == FI_COMPARE_ATOMIC) && (form != 0 || op != FI_ATOMIC_READ)
    };
    known
        .filter(|&(update, datatype)| fits(update) && update.applies_to(datatype))
        .ok_or(Code(FI_EOPNOTSUPP))
}

#[inline(always)]
fn form_of<L>(compare: &Option<L>, result: &Option<L>) -> u64 {
    match (compare, result) {
        (Some(_), _) => FI_COMPARE_ATOMIC,
        (_, Some(_)) => FI_FETCH_ATOMIC,
        _ => 0,
    }
}

/// An atomic's buffers and arithmetic, for the caller to address. `datatype` is the buffers' own.
#[inline(always)]
fn prepare<L: Local>(
    ep: &Endpoint,
    (operands, compare, result): (L, impl Beside<L>, impl Beside<L>),
    datatype: u32,
    op: u32,
) -> Result<Atomic> {
    let (compare, result) = (compare.beside(&operands), result.beside(&operands));
    let (operation, datatype) = supported(form_of(&compare, &result), datatype, op)?;
    // SAFETY: the buffers of an atomic count elements of its datatype.
    let buffer = |local: L| unsafe { local.in_elements(datatype.size()) }.buffer(ep);
    Ok(Atomic {
        operation,
        datatype,
        operand: if op == FI_ATOMIC_READ { Buffer::default() } else { buffer(operands)? },
        compare: compare.map_or(Ok(Buffer::default()), buffer)?,
        result: result.map(buffer).transpose()?,
        to: 0,
        data: 0,
        context: 0,
        flags: 0,
    })
}

fn update<L: Local, Compare: Beside<L>, Fetch: Beside<L>, C: Optional>(
    Own(ep): Own<Endpoint>,
    operands: L,
    compare: Compare,
    result: Fetch,
    to: fi_addr_t,
    address: u64,
    key: u64,
    datatype: u32,
    op: u32,
    context: C,
) -> Result {
    let atomic = prepare(ep, (operands, compare, result), datatype, op)?;
    let measure =
        atomic.result.as_ref().filter(|_| op == FI_ATOMIC_READ).unwrap_or(&atomic.operand);
    let (spans, context) = (Spans::one(address, measure.len(), key), context.value() as usize);
    let atomic = Atomic { to: ep.route.to(to), context, flags: ep.implied_flags::<C>(), ..atomic };
    // SAFETY: the flags and the context are the program's.
    unsafe { ep.post(Operation::Atomic(atomic, spans)) }
}

#[inline(always)]
fn try_any<L: Local, Compare: Beside<L>, Fetch: Beside<L>, C: Optional>(
    Own(ep): Own<Endpoint>,
    operands: L,
    compare: Compare,
    result: Fetch,
    to: fi_addr_t,
    address: u64,
    key: u64,
    datatype: u32,
    op: u32,
    context: C,
) -> bool {
    let call = (context.value() as usize, ep.implied_flags::<C>());
    try_runs(ep, (operands, compare, result), (datatype, op), (to, address, None, key), call)
        .is_some()
}

#[inline(always)]
fn try_described<'a, Compare: Beside<Pieces<'a>>, Fetch: Beside<Pieces<'a>>>(
    Own(ep): Own<Endpoint>,
    message: Given<'a, fi_msg_atomic>,
    compare: Compare,
    result: Fetch,
    flags: u64,
) -> bool {
    let fi_msg_atomic { addr: to, datatype, op, context, .. } = *message;
    let (Ok(operands), Ok(&[fi_rma_iov { addr, len, key }]), Ok(flags)) =
        (message.operands(), message.ranges(), ep.transmit_flags(flags))
    else {
        return false;
    };
    let (target, call) = ((to, addr, Some(len), key), (context as usize, flags));
    flags & FI_REMOTE_CQ_DATA == 0
        && try_runs(ep, (operands, compare, result), (datatype, op), target, call).is_some()
}

/// Starts an atomic whose buffers are each one piece of host memory. The peer's range has `count` elements, or else
/// as many as they have.
#[inline(always)]
fn try_runs<L: Local>(
    ep: &Endpoint,
    (operands, compare, result): (L, impl Beside<L>, impl Beside<L>),
    (datatype, op): (u32, u32),
    (to, address, count, key): (fi_addr_t, u64, Option<usize>, u64),
    (context, flags): (usize, u64),
) -> Option<()> {
    let (compare, result) = (compare.beside(&operands), result.beside(&operands));
    let update @ (_, datatype) = supported(form_of(&compare, &result), datatype, op).ok()?;
    // SAFETY: the buffers of an atomic count elements of its datatype.
    let run = |local: L| unsafe { local.in_elements(datatype.size()) }.run(ep, flags);
    let operand = if op == FI_ATOMIC_READ { Run::EMPTY } else { run(operands)? };
    let compare = compare.map_or(Some(Run::EMPTY), run)?;
    let result = result.map_or(Some(None), |result| run(result).map(Some))?;
    let len = count.map_or(result.unwrap_or(operand).source().len(), |count| {
        count.saturating_mul(datatype.size())
    });
    let span = Span { address, len: len as u64, key };
    let short =
        Short { update: Some(update), operand: operand.source(), result, to, span, context, flags };
    ep.sender.get().filter(|_| to >> 32 == 0)?.try_joined(&short, compare.source(), 0).then_some(())
}

/// An element is short, so its first byte speaks for it.
#[inline(always)]
fn are_on_host<'a>(
    Own(ep): Own<Endpoint>,
    operand: Piece<'a>,
    result: Twin<'a>,
    _: Ignored,
) -> bool {
    operand.is_on_host(ep) && result.beside(&operand).is_some_and(|it| it.is_on_host(ep))
}

/// The fast path for one element.
#[inline(always)]
fn try_update<
    'a,
    const IS_DESCRIBED: bool,
    Fetch: Beside<Piece<'a, IS_DESCRIBED>>,
    C: Optional,
    const DIRECT: bool,
>(
    Own(ep): Own<Endpoint>,
    operand: Piece<'a, IS_DESCRIBED>,
    result: Fetch,
    to: fi_addr_t,
    address: u64,
    key: u64,
    datatype: u32,
    op: u32,
    context: C,
) -> bool {
    let (flags, update) =
        (ep.implied_flags::<C>(), Update::from_number(op).zip(Datatype::from_number(datatype)));
    let is_plain = operand.len() == 1 && to >> 32 == 0;
    let (Some(sender), Some((_, datatype)), true) = (ep.sender.get(), update, is_plain) else {
        return false;
    };
    // SAFETY: the buffers of an atomic count elements of its datatype.
    let run =
        |piece: Piece<IS_DESCRIBED>| unsafe { piece.in_elements(datatype.size()) }.plain(flags);
    let result = match result.beside(&operand).map(run) {
        Some(None) => return false,
        result => result.flatten(),
    };
    let Some(operand) = run(operand) else { return false };
    let operand = if op == FI_ATOMIC_READ { Run::EMPTY } else { operand };
    let (span, context) =
        (Span { address, len: datatype.size() as u64, key }, context.value() as usize);
    sender.try_short::<DIRECT>(&Short {
        update,
        operand: operand.source(),
        result,
        to,
        span,
        context,
        flags,
    })
}

impl Holds<fi_rma_iov> for fi_rma_ioc {}

parts! { unsafe impl<'a> fi_msg_atomic {
    operands(msg_iov, desc, iov_count) -> Pieces<'a>;
    ranges(rma_iov, rma_iov_count) -> &'a [fi_rma_iov];
}}

pub(super) fn operation<'a>(
    ep: &Endpoint,
    message: &Given<'a, fi_msg_atomic>,
    (compare, result): (impl Beside<Pieces<'a>>, impl Beside<Pieces<'a>>),
    flags: u64,
) -> Result<Operation> {
    let fi_msg_atomic { addr, datatype, op, data, context, .. } = **message;
    let (to, flags) = (ep.route.to(addr), ep.transmit_flags(flags)?);
    let atomic = prepare(ep, (message.operands()?, compare, result), datatype, op)?;
    let spans = Spans::new(message.ranges()?, atomic.datatype.size())?;
    Ok(Operation::Atomic(Atomic { to, data, context: context as usize, flags, ..atomic }, spans))
}

fn described<'a, Compare: Beside<Pieces<'a>>, Fetch: Beside<Pieces<'a>>>(
    Own(ep): Own<Endpoint>,
    message: Given<'a, fi_msg_atomic>,
    compare: Compare,
    result: Fetch,
    flags: u64,
) -> Result {
    let operation = operation(ep, &message, (compare, result), flags)?;
    // SAFETY: the flags and the context are the program's.
    unsafe { ep.post(operation) }
}

fn limits(domain: &Domain, form: u64, datatype: u32, op: u32) -> Result<fi_atomic_attr> {
    require(!domain.fabric.provider.has(FI_EP_DGRAM), FI_ENOSYS)?;
    let size = supported(form, datatype, op)?.1.size();
    Ok(fi_atomic_attr { count: ATOMIC_SIZE / size, size })
}

fn valid<const FORM: u64>(
    Own(ep): Own<Endpoint>,
    datatype: u32,
    op: u32,
    count: Out<usize>,
) -> Result {
    count.put(limits(&ep.domain, FORM, datatype, op)?.count)
}

pub fn query(
    Own(domain): Own<Domain>,
    datatype: u32,
    op: u32,
    attr: Out<fi_atomic_attr>,
    flags: u64,
) -> Result {
    require(flags & FI_TAGGED == 0, FI_EOPNOTSUPP)?;
    only(flags, if flags & FI_FETCH_ATOMIC != 0 { FI_FETCH_ATOMIC } else { FI_COMPARE_ATOMIC })?;
    // Programs that only want the verdict pass no structure.
    attr.put(limits(domain, flags, datatype, op)?).or(Ok(()))
}
