//! Atomics: fi_atomic(3). Every form is turned into the message form.

use std::ffi::c_void;
use std::ptr::null_mut;

use selvedge_engine::{Atomic, Buffer, Datatype, Operation as Update};
use selvedge_ffi::*;

use super::{Context, Descriptor, INJECTED, Operation, Spans, endpoint};
use crate::boundary::object::Object;
use crate::boundary::{Code, Result, array, given, only, posted, put, require, shielded, status};
use crate::domain::Domain;
use crate::endpoint::Endpoint;
use crate::provider::offer::{ATOMIC_SIZE, IOV_LIMIT};

pub static OPS: fi_ops_atomic = fi_ops_atomic {
    size: size_of::<fi_ops_atomic>(),
    write,
    writev,
    writemsg,
    inject,
    readwrite,
    readwritev,
    readwritemsg,
    compwrite,
    compwritev,
    compwritemsg,
    writevalid: valid::<0>,
    readwritevalid: valid::<FI_FETCH_ATOMIC>,
    compwritevalid: valid::<FI_COMPARE_ATOMIC>,
};

type Ioc = *const fi_ioc;
type Descriptors = *mut Descriptor;

/// Local pieces, their descriptors, and how many there are.
pub type Pieces = (Ioc, Descriptors, usize);

/// The buffers that a call has besides its operands.
#[derive(Clone, Copy)]
pub enum Form {
    Plain,
    Fetch { result: Pieces },
    Compare { compare: Pieces, result: Pieces },
}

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

/// # Safety
/// The message and the pieces are well formed, and the result's memory outlasts the operation.
pub unsafe fn to_update(
    ep: &Endpoint,
    message: &fi_msg_atomic,
    form: Form,
    flags: u64,
) -> Result<Operation> {
    // SAFETY: the caller's promise.
    unsafe { describe(ep, message, form, ep.transmit_flags(flags)?) }
}

/// As [`to_update`], with the flags settled.
unsafe fn describe(
    ep: &Endpoint,
    message: &fi_msg_atomic,
    form: Form,
    flags: u64,
) -> Result<Operation> {
    let (class, compare, result) = match form {
        Form::Plain => (0, None, None),
        Form::Fetch { result } => (FI_FETCH_ATOMIC, None, Some(result)),
        Form::Compare { compare, result } => (FI_COMPARE_ATOMIC, Some(compare), Some(result)),
    };
    let (operation, datatype) = supported(class, message.datatype, message.op)?;
    // SAFETY: the caller's promise. A `fi_ioc` is laid out like an `iovec`, and a `fi_rma_ioc` likewise.
    unsafe {
        let gather = |(pieces, descriptors, count): Pieces| {
            ep.gather(pieces.cast(), descriptors, count, datatype.size())
        };
        let operand = (message.op != FI_ATOMIC_READ).then_some((
            message.msg_iov,
            message.desc,
            message.iov_count,
        ));
        let atomic = Atomic {
            operation,
            datatype,
            operand: operand.map_or(Ok(Buffer::default()), gather)?,
            compare: compare.map_or(Ok(Buffer::default()), gather)?,
            result: result.map(gather).transpose()?,
            to: ep.route.to(message.addr),
            spans: &[],
            data: message.data,
            context: message.context as usize,
            flags,
        };
        Ok(Operation::Atomic(
            atomic,
            Spans::read(message.rma_iov.cast(), message.rma_iov_count, datatype.size())?,
        ))
    }
}

/// A peer, an address there, its key, the datatype and the operation.
type Target = (fi_addr_t, u64, u64, u32, u32);

/// Starts an atomic on one remote range. Without `flags`, it has the endpoint's.
unsafe fn start(
    head: *mut fid_ep,
    operand: Pieces,
    form: Form,
    target: Target,
    context: Context,
    flags: Option<u64>,
) -> isize {
    let ((msg_iov, desc, iov_count), (addr, address, key, datatype, op)) = (operand, target);
    // SAFETY: the contract of fi_atomic(3).
    posted(|| unsafe {
        let ep = endpoint(head);
        let (pieces, _, count) = match form {
            Form::Fetch { result } if op == FI_ATOMIC_READ => result,
            _ => operand,
        };
        require(count <= IOV_LIMIT, FI_EINVAL)?;
        let count = array(pieces, count)?
            .iter()
            .fold(0_usize, |sum, piece| sum.saturating_add(piece.count));
        let range = fi_rma_ioc { addr: address, count, key };
        let message = fi_msg_atomic {
            msg_iov,
            desc,
            iov_count,
            addr,
            rma_iov: &range,
            rma_iov_count: 1,
            datatype,
            op,
            context,
            data: 0,
        };
        ep.post(describe(ep, &message, form, flags.unwrap_or(ep.transmit.flags()))?)
    })
}

unsafe fn start_described(
    head: *mut fid_ep,
    message: *const fi_msg_atomic,
    form: Form,
    flags: u64,
) -> isize {
    // SAFETY: the contract of fi_atomic(3).
    posted(|| unsafe {
        endpoint(head).post(to_update(endpoint(head), given(message)?, form, flags)?)
    })
}

/// One piece with its descriptor, which can be lent as an array of one.
struct Piece(fi_ioc, Descriptor);

impl Piece {
    fn new(start: *const c_void, count: usize, descriptor: Descriptor) -> Self {
        Self(fi_ioc { addr: start.cast_mut(), count }, descriptor)
    }

    fn lend(&self) -> Pieces {
        (&self.0, (&raw const self.1).cast_mut(), 1)
    }
}

unsafe extern "C" fn write(
    head: *mut fid_ep,
    operand: *const c_void,
    count: usize,
    descriptor: Descriptor,
    to: fi_addr_t,
    address: u64,
    key: u64,
    datatype: u32,
    op: u32,
    context: Context,
) -> isize {
    let operand = Piece::new(operand, count, descriptor);
    // SAFETY: the contract of fi_atomic(3).
    unsafe {
        start(head, operand.lend(), Form::Plain, (to, address, key, datatype, op), context, None)
    }
}

unsafe extern "C" fn writev(
    head: *mut fid_ep,
    pieces: Ioc,
    descriptors: Descriptors,
    count: usize,
    to: fi_addr_t,
    address: u64,
    key: u64,
    datatype: u32,
    op: u32,
    context: Context,
) -> isize {
    // SAFETY: the contract of fi_atomic(3).
    unsafe {
        start(
            head,
            (pieces, descriptors, count),
            Form::Plain,
            (to, address, key, datatype, op),
            context,
            None,
        )
    }
}

unsafe extern "C" fn writemsg(
    head: *mut fid_ep,
    message: *const fi_msg_atomic,
    flags: u64,
) -> isize {
    // SAFETY: the contract of fi_atomic(3).
    unsafe { start_described(head, message, Form::Plain, flags) }
}

unsafe extern "C" fn readwrite(
    head: *mut fid_ep,
    operand: *const c_void,
    count: usize,
    descriptor: Descriptor,
    result: *mut c_void,
    result_descriptor: Descriptor,
    to: fi_addr_t,
    address: u64,
    key: u64,
    datatype: u32,
    op: u32,
    context: Context,
) -> isize {
    let target = (to, address, key, datatype, op);
    // SAFETY: the contract of fi_atomic(3).
    let quick = || unsafe { endpoint(head).try_fetch((operand, result), target, context) };
    if count == 1 && shielded(false, quick) {
        return 0;
    }
    let operand = Piece::new(operand, count, descriptor);
    let result = Piece::new(result, count, result_descriptor);
    let form = Form::Fetch { result: result.lend() };
    // SAFETY: the contract of fi_atomic(3).
    unsafe { start(head, operand.lend(), form, (to, address, key, datatype, op), context, None) }
}

unsafe extern "C" fn readwritev(
    head: *mut fid_ep,
    pieces: Ioc,
    descriptors: Descriptors,
    count: usize,
    results: Ioc,
    result_descriptors: Descriptors,
    result_count: usize,
    to: fi_addr_t,
    address: u64,
    key: u64,
    datatype: u32,
    op: u32,
    context: Context,
) -> isize {
    let form = Form::Fetch { result: (results, result_descriptors, result_count) };
    // SAFETY: the contract of fi_atomic(3).
    unsafe {
        start(
            head,
            (pieces, descriptors, count),
            form,
            (to, address, key, datatype, op),
            context,
            None,
        )
    }
}

unsafe extern "C" fn readwritemsg(
    head: *mut fid_ep,
    message: *const fi_msg_atomic,
    results: Ioc,
    result_descriptors: Descriptors,
    result_count: usize,
    flags: u64,
) -> isize {
    let form = Form::Fetch { result: (results, result_descriptors, result_count) };
    // SAFETY: the contract of fi_atomic(3).
    unsafe { start_described(head, message, form, flags) }
}

unsafe extern "C" fn compwrite(
    head: *mut fid_ep,
    operand: *const c_void,
    count: usize,
    descriptor: Descriptor,
    compare: *const c_void,
    compare_descriptor: Descriptor,
    result: *mut c_void,
    result_descriptor: Descriptor,
    to: fi_addr_t,
    address: u64,
    key: u64,
    datatype: u32,
    op: u32,
    context: Context,
) -> isize {
    let operand = Piece::new(operand, count, descriptor);
    let compare = Piece::new(compare, count, compare_descriptor);
    let result = Piece::new(result, count, result_descriptor);
    let form = Form::Compare { compare: compare.lend(), result: result.lend() };
    // SAFETY: the contract of fi_atomic(3).
    unsafe { start(head, operand.lend(), form, (to, address, key, datatype, op), context, None) }
}

unsafe extern "C" fn compwritev(
    head: *mut fid_ep,
    pieces: Ioc,
    descriptors: Descriptors,
    count: usize,
    compares: Ioc,
    compare_descriptors: Descriptors,
    compare_count: usize,
    results: Ioc,
    result_descriptors: Descriptors,
    result_count: usize,
    to: fi_addr_t,
    address: u64,
    key: u64,
    datatype: u32,
    op: u32,
    context: Context,
) -> isize {
    let form = Form::Compare {
        compare: (compares, compare_descriptors, compare_count),
        result: (results, result_descriptors, result_count),
    };
    // SAFETY: the contract of fi_atomic(3).
    unsafe {
        start(
            head,
            (pieces, descriptors, count),
            form,
            (to, address, key, datatype, op),
            context,
            None,
        )
    }
}

unsafe extern "C" fn compwritemsg(
    head: *mut fid_ep,
    message: *const fi_msg_atomic,
    compares: Ioc,
    compare_descriptors: Descriptors,
    compare_count: usize,
    results: Ioc,
    result_descriptors: Descriptors,
    result_count: usize,
    flags: u64,
) -> isize {
    let form = Form::Compare {
        compare: (compares, compare_descriptors, compare_count),
        result: (results, result_descriptors, result_count),
    };
    // SAFETY: the contract of fi_atomic(3).
    unsafe { start_described(head, message, form, flags) }
}

unsafe extern "C" fn inject(
    head: *mut fid_ep,
    operand: *const c_void,
    count: usize,
    to: fi_addr_t,
    address: u64,
    key: u64,
    datatype: u32,
    op: u32,
) -> isize {
    let (operand, target) =
        (Piece::new(operand, count, null_mut()), (to, address, key, datatype, op));
    // SAFETY: the contract of fi_atomic(3).
    unsafe { start(head, operand.lend(), Form::Plain, target, null_mut(), Some(INJECTED)) }
}

fn limits(domain: &Domain, form: u64, datatype: u32, op: u32) -> Result<fi_atomic_attr> {
    require(!domain.fabric.provider.has(FI_EP_DGRAM), FI_ENOSYS)?;
    let size = supported(form, datatype, op)?.1.size();
    Ok(fi_atomic_attr { count: ATOMIC_SIZE / size, size })
}

unsafe extern "C" fn valid<const FORM: u64>(
    head: *mut fid_ep,
    datatype: u32,
    op: u32,
    count: *mut usize,
) -> i32 {
    // SAFETY: the contract of fi_atomic(3).
    status(|| unsafe { put(count, limits(&endpoint(head).domain, FORM, datatype, op)?.count) })
}

pub unsafe extern "C" fn query(
    domain: *mut fid_domain,
    datatype: u32,
    op: u32,
    attr: *mut fi_atomic_attr,
    flags: u64,
) -> i32 {
    // SAFETY: the contract of fi_atomic(3).
    status(|| unsafe {
        require(flags & FI_TAGGED == 0, FI_EOPNOTSUPP)?;
        only(
            flags,
            if flags & FI_FETCH_ATOMIC != 0 { FI_FETCH_ATOMIC } else { FI_COMPARE_ATOMIC },
        )?;
        let limits = limits(Object::<Domain>::own(domain), flags, datatype, op)?;
        // Programs that only want the verdict pass no structure.
        put(attr, limits).or(Ok(()))
    })
}
