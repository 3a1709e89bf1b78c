//! Reads and writes of a peer's memory: fi_rma(3).

use selvedge_engine::{Rma, Short, Source, Span};
use selvedge_ffi::*;

use super::buffer::{Bare, Local, Piece, Pieces};
use super::post::{Described, described, flag_for};
use crate::boundary::{Context, Given, Optional, OrElse, Own, Result};
use crate::endpoint::Endpoint;
use crate::operation::{Operation, Spans};

pub static OPS: fi_ops_rma = operations::<false, true>();
/// For endpoints whose peers are likely to be one-sided.
pub static DIRECT_OPS: fi_ops_rma = operations::<true, false>();

/// The parameters say which fast path is tried first, and which second: see `Sender::try_short`.
const fn operations<const FIRST: bool, const SECOND: bool>() -> fi_ops_rma {
    table!(fi_ops_rma {
        read: OrElse(
            try_access::<FI_READ, true, Context, FIRST, 1>,
            OrElse(
                try_access::<FI_READ, true, Context, SECOND, 2>,
                access::<FI_READ, Piece, (), Context>
            )
        ),
        readv: access::<FI_READ, Pieces, (), Context>,
        readmsg: described::<fi_msg_rma, FI_READ>,
        write: OrElse(
            try_access::<FI_WRITE, true, Context, FIRST, 1>,
            OrElse(
                try_access::<FI_WRITE, true, Context, SECOND, 2>,
                access::<FI_WRITE, Piece, (), Context>
            )
        ),
        writev: access::<FI_WRITE, Pieces, (), Context>,
        writemsg: described::<fi_msg_rma, FI_WRITE>,
        inject: OrElse(
            try_access::<FI_WRITE, false, (), FIRST, 1>,
            OrElse(try_access::<FI_WRITE, false, (), SECOND, 2>, access::<FI_WRITE, Bare, (), ()>)
        ),
        writedata: access::<FI_WRITE, Piece, u64, Context>,
        injectdata: access::<FI_WRITE, Bare, u64, ()>,
    })
}

#[inline(always)]
fn operation(direction: u64, mut rma: Rma, spans: Spans) -> Operation {
    if direction == FI_WRITE {
        return Operation::Write(rma, spans);
    }
    rma.flags &= !(FI_INJECT | FI_REMOTE_CQ_DATA);
    Operation::Read(rma, spans)
}

/// `TURN` only gives each entry point a copy of its own, which can then be inlined there.
#[inline(always)]
fn try_access<
    const DIRECTION: u64,
    const IS_DESCRIBED: bool,
    C: Optional,
    const DIRECT: bool,
    const TURN: u8,
>(
    Own(ep): Own<Endpoint>,
    piece: Piece<IS_DESCRIBED>,
    to: fi_addr_t,
    address: u64,
    key: u64,
    context: C,
) -> bool {
    let flags = ep.implied_flags::<C>();
    let Some(sender) = ep.sender.get() else { return false };
    let Some(run) = piece.plain(ep, flags).filter(|_| to >> 32 == 0) else { return false };
    let (operand, result) = match DIRECTION {
        FI_WRITE => (run.source(), None),
        _ => (Source::EMPTY, Some(run)),
    };
    let (span, context) =
        (Span { address, len: piece.len() as u64, key }, context.value() as usize);
    sender.try_short::<DIRECT>(&Short { update: None, operand, result, to, span, context, flags })
}

#[inline(always)]
fn access<const DIRECTION: u64, L: Local, Data: Optional, C: Optional>(
    Own(ep): Own<Endpoint>,
    local: L,
    data: Data,
    to: fi_addr_t,
    address: u64,
    key: u64,
    context: C,
) -> Result {
    let (descriptor, buffer) = (local.descriptor(ep), local.buffer(ep)?);
    let flags = ep.implied_flags::<C>() | flag_for::<Data>(FI_REMOTE_CQ_DATA);
    let (spans, context) = (Spans::one(address, buffer.len(), key), context.value() as usize);
    let rma = Rma { buffer, descriptor, to: ep.route.to(to), data: data.value(), context, flags };
    // SAFETY: the flags and the context are the program's.
    unsafe { ep.post(operation(DIRECTION, rma, spans)) }
}

parts! { unsafe impl<'a> fi_msg_rma {
    pieces(msg_iov, desc, iov_count) -> Pieces<'a>;
    ranges(rma_iov, rma_iov_count) -> &'a [fi_rma_iov];
}}

impl Described for fi_msg_rma {
    #[inline(always)]
    fn operation(
        message: &Given<Self>,
        ep: &Endpoint,
        direction: u64,
        flags: u64,
    ) -> Result<Operation> {
        let descriptor = message.pieces()?.descriptor(ep);
        let (buffer, spans) = (message.pieces()?.buffer(ep)?, Spans::new(message.ranges()?, 1)?);
        let (to, context) = (ep.route.to(message.addr), message.context as usize);
        let (data, flags) = (message.data, ep.transmit_flags(flags)?);
        Ok(operation(direction, Rma { buffer, descriptor, to, data, context, flags }, spans))
    }
}
