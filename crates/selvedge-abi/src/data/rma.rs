//! Reads and writes of a peer's memory: fi_rma(3).

use selvedge_engine::{Rma, Run, Short, Source, Span};
use selvedge_ffi::*;

use super::buffer::{Bare, Local, Piece, Pieces, host_first};
use super::post::{Described, described, flag_for, try_described};
use crate::boundary::{Context, Given, Optional, OrElse, Own, Result, slot};
use crate::endpoint::Endpoint;
use crate::operation::{Operation, Spans};

/// `FIRST` and `SECOND` say which fast path is tried first, and which second: see `Sender::try_short`.
macro_rules! access {
    ($direction:ident, $is_described:literal, $local:ty, $context:ty) => {
        OrElse(
            try_access::<$direction, $is_described, $context, FIRST, 1>,
            OrElse(
                try_access::<$direction, $is_described, $context, SECOND, 2>,
                access::<$direction, $local, (), $context>,
            ),
        )
    };
}

/// Each for endpoints that take only host memory, and then for the others.
pub static OPS: [fi_ops_rma; 2] = operations::<false, true>();
/// For endpoints whose peers are likely to be one-sided.
pub static DIRECT_OPS: [fi_ops_rma; 2] = operations::<true, false>();

const fn operations<const FIRST: bool, const SECOND: bool>() -> [fi_ops_rma; 2] {
    let host = table!(fi_ops_rma {
        read: access!(FI_READ, true, Piece, Context),
        readv: OrElse(try_read_pieces, access::<FI_READ, Pieces, (), Context>),
        readmsg: OrElse(try_described::<fi_msg_rma, FI_READ>, described::<fi_msg_rma, FI_READ>),
        write: access!(FI_WRITE, true, Piece, Context),
        writev: OrElse(try_write_pieces, access::<FI_WRITE, Pieces, (), Context>),
        writemsg: OrElse(try_described::<fi_msg_rma, FI_WRITE>, described::<fi_msg_rma, FI_WRITE>),
        inject: access!(FI_WRITE, false, Bare, ()),
        writedata: OrElse(
            try_write_with_data::<true, Context>,
            access::<FI_WRITE, Piece, u64, Context>
        ),
        injectdata: OrElse(try_write_with_data::<false, ()>, access::<FI_WRITE, Bare, u64, ()>),
    });
    let any = fi_ops_rma {
        read: slot(host_first!(
            true,
            access!(FI_READ, true, Piece, Context),
            access::<FI_READ, Piece, (), Context>
        )),
        write: slot(host_first!(
            true,
            access!(FI_WRITE, true, Piece, Context),
            access::<FI_WRITE, Piece, (), Context>
        )),
        inject: slot(host_first!(
            false,
            access!(FI_WRITE, false, Bare, ()),
            access::<FI_WRITE, Bare, (), ()>
        )),
        writedata: slot(access::<FI_WRITE, Piece, u64, Context>),
        injectdata: slot(access::<FI_WRITE, Bare, u64, ()>),
        ..host
    };
    [host, any]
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
    let Some(run) = piece.plain(flags).filter(|_| to >> 32 == 0) else { return false };
    let call = (context.value() as usize, flags);
    sender.try_short::<DIRECT>(&short(DIRECTION, &run, (to, address, key), call))
}

/// An access as the fast paths take it.
#[inline(always)]
fn short(
    direction: u64,
    run: &Run,
    (to, address, key): (fi_addr_t, u64, u64),
    (context, flags): (usize, u64),
) -> Short<'_> {
    let (operand, result) = match direction {
        FI_WRITE => (run.source(), None),
        _ => (Source::EMPTY, Some(*run)),
    };
    let span = Span { address, len: run.source().len() as u64, key };
    Short { update: None, operand, result, to, span, context, flags }
}

#[inline(always)]
fn try_read_pieces(
    own: Own<Endpoint>,
    pieces: Pieces,
    to: fi_addr_t,
    address: u64,
    key: u64,
    context: Context,
) -> bool {
    pieces.only(own.0).is_some_and(|piece| {
        try_access::<FI_READ, true, _, false, 0>(own, piece, to, address, key, context)
    })
}

#[inline(always)]
fn try_write_pieces(
    Own(ep): Own<Endpoint>,
    pieces: Pieces,
    to: fi_addr_t,
    address: u64,
    key: u64,
    context: Context,
) -> bool {
    try_join_and_write(
        ep,
        &pieces,
        (to, address, key),
        None,
        (context.address(), ep.transmit.flags()),
    )
}

/// The peer's range is as long as the pieces, or has a `len` that must agree with them.
#[inline(never)]
fn try_join_and_write(
    ep: &Endpoint,
    pieces: &Pieces,
    (to, address, key): (fi_addr_t, u64, u64),
    len: Option<usize>,
    (context, flags): (usize, u64),
) -> bool {
    let Some(sender) = ep.sender.get().filter(|_| to >> 32 == 0) else { return false };
    pieces.offer(
        ep,
        flags,
        #[inline(always)]
        |operand| {
            let span = Span { address, len: len.unwrap_or(operand.len()) as u64, key };
            sender.try_short::<false>(&Short {
                update: None,
                operand,
                result: None,
                to,
                span,
                context,
                flags,
            })
        },
    )
}

#[inline(always)]
fn try_write_with_data<const IS_DESCRIBED: bool, C: Optional>(
    Own(ep): Own<Endpoint>,
    piece: Piece<IS_DESCRIBED>,
    data: u64,
    to: fi_addr_t,
    address: u64,
    key: u64,
    context: C,
) -> bool {
    let call = (context.value() as usize, ep.implied_flags::<C>() | FI_REMOTE_CQ_DATA);
    let Some(sender) = ep.sender.get() else { return false };
    let Some(run) = piece.plain(call.1).filter(|_| to >> 32 == 0) else { return false };
    sender.try_joined(&short(FI_WRITE, &run, (to, address, key), call), Source::EMPTY, data)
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

    #[inline(always)]
    fn try_start(message: &Given<Self>, ep: &Endpoint, direction: u64, flags: u64) -> Option<()> {
        let (sender, pieces) = (ep.sender.get()?, message.pieces().ok()?);
        let &[fi_rma_iov { addr, len, key }] = message.ranges().ok()? else { return None };
        let call = (message.context as usize, ep.transmit_flags(flags).ok()?);
        let Some(piece) = pieces.only(ep) else {
            let target = (message.addr, addr, key);
            return (direction == FI_WRITE
                && try_join_and_write(ep, &pieces, target, Some(len), call))
            .then_some(());
        };
        let run = piece.plain(call.1).filter(|_| message.addr >> 32 == 0)?;
        let short = short(direction, &run, (message.addr, addr, key), call);
        let is_started = len == piece.len()
            && match direction == FI_WRITE && flags & FI_REMOTE_CQ_DATA != 0 {
                true => sender.try_joined(&short, Source::EMPTY, message.data),
                false => sender.try_short::<false>(&short),
            };
        is_started.then_some(())
    }
}
