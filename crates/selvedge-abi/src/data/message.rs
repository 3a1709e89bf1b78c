//! Messages, with and without tags: fi_msg(3) and fi_tagged(3).

use selvedge_engine::{Buffer, FREE_BYTES, INJECT_SIZE, Receive, Run, Send, Source};
use selvedge_ffi::*;

use super::buffer::{Bare, Local, Piece, Pieces, host_first};
use super::post::{Described, INJECTED, described, flag_for, try_described};
use crate::boundary::{Context, Either, Given, Ignored, Optional, OrElse, Own, Result};
use crate::endpoint::Endpoint;
use crate::operation::Operation;

/// A peek or a discard fills no buffer, and programs leave rubbish in its place.
const UNUSED_BUFFER: u64 = FI_PEEK | FI_DISCARD;

macro_rules! messages {
    ($table:ident, $message:ty, $tag:ty, $memory:ident) => {
        table!($table {
            recv: messages!($memory true, OrElse(try_receive::<$tag>, receive::<Piece, $tag>), receive::<Piece, $tag>),
            recvv: OrElse(try_receive_pieces::<$tag>, receive::<Pieces, $tag>),
            recvmsg: OrElse(try_described::<$message, FI_RECV>, described::<$message, FI_RECV>),
            send: messages!(@ $memory true, (), $tag, Context => send::<Piece, (), $tag>, send::<Piece, (), $tag>),
            sendv: OrElse(try_send_pieces::<$tag>, send::<Pieces, (), $tag>),
            sendmsg: OrElse(try_described::<$message, FI_SEND>, described::<$message, FI_SEND>),
            inject: messages!(@ $memory false, (), $tag, () => inject::<(), $tag>, inject_any::<(), $tag>),
            senddata: messages!(@ $memory true, u64, $tag, Context => send::<Piece, u64, $tag>, send::<Piece, u64, $tag>),
            injectdata: messages!(@ $memory false, u64, $tag, () => inject::<u64, $tag>, inject_any::<u64, $tag>),
        })
    };
    // The fast path for short messages or that for long ones, and then the general path.
    (@ $memory:ident $is_described:literal, $($optional:ty),* => $general:expr, $any:expr) => {
        messages!(
            $memory $is_described,
            Either(
                is_short::<$is_described>,
                OrElse(try_send::<false, $is_described, $($optional),*>, $general),
                OrElse(try_send::<true, $is_described, $($optional),*>, $general),
            ),
            $any
        )
    };
    (host $is_described:literal, $fast:expr, $any:expr) => { $fast };
    (any $is_described:literal, $fast:expr, $any:expr) => { host_first!($is_described, $fast, $any) };
}

/// Each for endpoints that take only host memory, and then for the others.
pub static UNTAGGED: [fi_ops_msg; 2] =
    [messages!(fi_ops_msg, fi_msg, (), host), messages!(fi_ops_msg, fi_msg, (), any)];
pub static TAGGED: [fi_ops_tagged; 2] = [
    messages!(fi_ops_tagged, fi_msg_tagged, u64, host),
    messages!(fi_ops_tagged, fi_msg_tagged, u64, any),
];

/// `FI_MSG` or `FI_TAGGED`.
#[inline(always)]
fn kind<Tag: Optional>() -> u64 {
    if Tag::IS_GIVEN { FI_TAGGED } else { FI_MSG }
}

/// The flags of a send that takes none. Those that the call's own name gives are constants.
#[inline(always)]
fn send_flags<Data: Optional, Tag: Optional>(ep: &Endpoint) -> u64 {
    ep.transmit.of_send() & !(FI_MSG | FI_TAGGED | FI_REMOTE_CQ_DATA) | named_flags::<Data, Tag>()
}

#[inline(always)]
fn named_flags<Data: Optional, Tag: Optional>() -> u64 {
    flag_for::<Tag>(FI_TAGGED) | flag_for::<Data>(FI_REMOTE_CQ_DATA)
}

#[inline(always)]
fn receive_flags<Tag: Optional>(ep: &Endpoint) -> u64 {
    match Tag::IS_GIVEN {
        true => ep.receive.flags() & !FI_MULTI_RECV | FI_TAGGED,
        false => ep.receive.flags() & !(FI_MSG | FI_TAGGED | FI_REMOTE_CQ_DATA),
    }
}

#[inline(always)]
fn is_short<const IS_DESCRIBED: bool>(
    _: Own<Endpoint>,
    piece: Piece<IS_DESCRIBED>,
    _: Ignored,
) -> bool {
    piece.len() <= FREE_BYTES
}

#[inline(always)]
fn try_send<
    const LONG: bool,
    const IS_DESCRIBED: bool,
    Data: Optional,
    Tag: Optional,
    C: Optional,
>(
    Own(ep): Own<Endpoint>,
    piece: Piece<IS_DESCRIBED>,
    data: Data,
    to: fi_addr_t,
    tag: Tag,
    context: C,
) -> bool {
    let flags = if C::IS_GIVEN { send_flags::<Data, Tag>(ep) } else { named_flags::<Data, Tag>() };
    let Some(sender) = ep.sender.get() else { return false };
    let Some(run) = piece.plain(flags).filter(|_| to >> 32 == 0) else { return false };
    let (envelope, context) = ((to, tag.value(), data.value()), context.value() as usize);
    sender.try_send::<LONG>(run.source(), envelope, context, flags | kind::<Tag>())
}

#[inline(always)]
fn try_send_pieces<Tag: Optional>(
    Own(ep): Own<Endpoint>,
    pieces: Pieces,
    to: fi_addr_t,
    tag: Tag,
    context: Context,
) -> bool {
    let call = (context.address(), send_flags::<(), Tag>(ep) | kind::<Tag>());
    try_join_and_send(ep, &pieces, (to, tag.value(), 0), call)
}

#[inline(never)]
fn try_join_and_send(
    ep: &Endpoint,
    pieces: &Pieces,
    label: (fi_addr_t, u64, u64),
    call: (usize, u64),
) -> bool {
    pieces.offer(
        ep,
        call.1,
        #[inline(always)]
        |bytes| try_send_bytes(ep, bytes, label, call),
    )
}

/// [`try_send`], for any length and flags.
#[inline(always)]
fn try_send_bytes(
    ep: &Endpoint,
    bytes: Source,
    label: (fi_addr_t, u64, u64),
    (context, flags): (usize, u64),
) -> bool {
    let fits = label.0 >> 32 == 0
        && flags & FI_DELIVERY_COMPLETE == 0
        && (flags & FI_INJECT == 0 || bytes.len() <= INJECT_SIZE);
    let Some(sender) = ep.sender.get().filter(|_| fits) else { return false };
    match bytes.len() {
        ..=FREE_BYTES => sender.try_send::<false>(bytes, label, context, flags),
        _ => sender.try_send::<true>(bytes, label, context, flags),
    }
}

#[inline(always)]
fn send<L: Local, Data: Optional, Tag: Optional>(
    Own(ep): Own<Endpoint>,
    local: L,
    data: Data,
    to: fi_addr_t,
    tag: Tag,
    context: Context,
) -> Result {
    let (buffer, to, flags) = (local.buffer(ep)?, ep.route.to(to), send_flags::<Data, Tag>(ep));
    let (tag, data, context) = (tag.value(), data.value(), context.address());
    // SAFETY: the flags and the context are the program's.
    unsafe { ep.post(Operation::Send(Send { buffer, to, tag, data, context, flags })) }
}

#[inline(always)]
fn inject<Data: Optional, Tag: Optional>(
    Own(ep): Own<Endpoint>,
    piece: Bare,
    data: Data,
    to: fi_addr_t,
    tag: Tag,
) -> Result {
    let (flags, empty) = (named_flags::<Data, Tag>(), (piece.len() == 0).then_some(Run::EMPTY));
    if let Some((sender, run)) = ep.sender.get().zip(piece.plain(flags).or(empty)) {
        return sender
            .inject(run.source(), ep.route.to(to), tag.value(), data.value(), flags)
            .map_err(|error| ep.refusal(error));
    }
    inject_any(Own(ep), piece, data, to, tag)
}

/// For any kind of memory.
#[inline(always)]
fn inject_any<Data: Optional, Tag: Optional>(
    Own(ep): Own<Endpoint>,
    piece: Bare,
    data: Data,
    to: fi_addr_t,
    tag: Tag,
) -> Result {
    let (to, tag, data) = (ep.route.to(to), tag.value(), data.value());
    let (buffer, flags) = (piece.buffer(ep)?, named_flags::<Data, Tag>() | INJECTED);
    ep.divert(Operation::Send(Send { buffer, to, tag, data, context: 0, flags }))
}

#[inline(always)]
fn try_receive<Tag: Optional>(
    Own(ep): Own<Endpoint>,
    piece: Piece,
    from: fi_addr_t,
    tag: Tag,
    ignore: Tag,
    context: Context,
) -> bool {
    let label = (from, tag.value(), ignore.value());
    try_post(ep, piece, label, context.address(), receive_flags::<Tag>(ep) | kind::<Tag>())
}

#[inline(always)]
fn try_receive_pieces<Tag: Optional>(
    own: Own<Endpoint>,
    pieces: Pieces,
    from: fi_addr_t,
    tag: Tag,
    ignore: Tag,
    context: Context,
) -> bool {
    pieces.only(own.0).is_some_and(|piece| try_receive(own, piece, from, tag, ignore, context))
}

#[inline(always)]
fn try_post(
    ep: &Endpoint,
    piece: Piece,
    (from, tag, ignore): (fi_addr_t, u64, u64),
    context: usize,
    flags: u64,
) -> bool {
    let Some(receiver) = ep.receiver.get() else { return false };
    let Some(run) = piece.plain(flags) else { return false };
    let from = match from {
        FI_ADDR_UNSPEC => None,
        _ if ep.route.directed & flags == 0 => None,
        ..=0xffff_ffff => Some(from),
        _ => return false,
    };
    receiver.try_post(run, (from, tag, ignore), context, flags)
}

#[inline(always)]
fn receive<L: Local, Tag: Optional>(
    Own(ep): Own<Endpoint>,
    local: L,
    from: fi_addr_t,
    tag: Tag,
    ignore: Tag,
    context: Context,
) -> Result {
    let buffer = if Tag::IS_GIVEN { local } else { local.null_as_empty() }.buffer(ep)?;
    let (from, flags) = (ep.route.from(from, kind::<Tag>()), receive_flags::<Tag>(ep));
    let (tag, ignore, context) = (tag.value(), ignore.value(), context.address());
    // SAFETY: the flags and the context are the program's.
    unsafe { ep.post(Operation::Receive(Receive { buffer, from, tag, ignore, context, flags })) }
}

parts! { unsafe impl<'a> fi_msg {
    pieces(msg_iov, desc, iov_count) -> Pieces<'a>;
}}

parts! { unsafe impl<'a> fi_msg_tagged {
    pieces(msg_iov, desc, iov_count) -> Pieces<'a>;
}}

#[inline(always)]
fn operation<Tag: Optional>(
    ep: &Endpoint,
    buffer: Buffer,
    message: &fi_msg_tagged,
    direction: u64,
    flags: u64,
) -> Result<Operation> {
    let fi_msg_tagged { addr, tag, ignore, data, .. } = *message;
    let (context, tagged) = (message.context as usize, flag_for::<Tag>(FI_TAGGED));
    Ok(if direction == FI_SEND {
        let (to, flags) = (ep.route.to(addr), ep.transmit_flags(flags)? | tagged);
        Operation::Send(Send { buffer, to, tag, data, context, flags })
    } else {
        let (from, flags) = (ep.route.from(addr, kind::<Tag>()), ep.receive_flags(flags)? | tagged);
        Operation::Receive(Receive { buffer, from, tag, ignore, context, flags })
    })
}

#[inline(always)]
fn try_start<Tag: Optional>(
    ep: &Endpoint,
    pieces: Pieces,
    message: &fi_msg_tagged,
    direction: u64,
    flags: u64,
) -> Option<()> {
    let fi_msg_tagged { addr, tag, ignore, data, .. } = *message;
    let context = message.context as usize;
    if direction == FI_RECV {
        let piece = (flags & UNUSED_BUFFER == 0).then(|| pieces.only(ep))??;
        let flags = ep.receive_flags(flags).ok()? | kind::<Tag>();
        return try_post(ep, piece, (addr, tag, ignore), context, flags).then_some(());
    }
    let (label, call) =
        ((addr, tag, data), (context, ep.transmit_flags(flags).ok()? | kind::<Tag>()));
    let is_sent = match pieces.only(ep) {
        Some(piece) => try_send_bytes(ep, piece.plain(call.1)?.source(), label, call),
        None => try_join_and_send(ep, &pieces, label, call),
    };
    is_sent.then_some(())
}

#[inline(always)]
fn as_tagged(&fi_msg { addr, context, data, .. }: &fi_msg) -> fi_msg_tagged {
    fi_msg_tagged { addr, context, data, ..Zeroed::ZERO }
}

impl Described for fi_msg {
    #[inline(always)]
    fn operation(
        message: &Given<Self>,
        ep: &Endpoint,
        direction: u64,
        flags: u64,
    ) -> Result<Operation> {
        operation::<()>(ep, message.pieces()?.buffer(ep)?, &as_tagged(message), direction, flags)
    }

    #[inline(always)]
    fn try_start(message: &Given<Self>, ep: &Endpoint, direction: u64, flags: u64) -> Option<()> {
        try_start::<()>(ep, message.pieces().ok()?, &as_tagged(message), direction, flags)
    }
}

impl Described for fi_msg_tagged {
    #[inline(always)]
    fn operation(
        message: &Given<Self>,
        ep: &Endpoint,
        direction: u64,
        flags: u64,
    ) -> Result<Operation> {
        let is_unused = direction == FI_RECV && flags & UNUSED_BUFFER != 0;
        let buffer = if is_unused { Buffer::default() } else { message.pieces()?.buffer(ep)? };
        operation::<u64>(ep, buffer, message, direction, flags)
    }

    #[inline(always)]
    fn try_start(message: &Given<Self>, ep: &Endpoint, direction: u64, flags: u64) -> Option<()> {
        try_start::<u64>(ep, message.pieces().ok()?, message, direction, flags)
    }
}
