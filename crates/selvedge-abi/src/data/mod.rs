//! The data path. A call checks its arguments, fills in one of the engine's requests and passes it
//! on, inline. Whatever is unusual leaves by `divert`.

#[macro_use]
mod fast_path;

pub mod atomic;
pub mod message;
pub mod rma;
pub mod tagged;

use std::ffi::c_void;

use selvedge_engine::flags::SILENT;
use selvedge_engine::{Atomic, Buffer, Error, Receive, Rma, Segment, Send, Sender, Source, Span};
use selvedge_ffi::*;

use crate::boundary::object::Object;
use crate::boundary::{Code, INVALID, Result, array, only, require};
use crate::endpoint::Endpoint;
use crate::provider::offer::IOV_LIMIT;

pub type Context = *mut c_void;
pub type Descriptor = *mut c_void;

const LEVELS: u64 =
    FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE;
const TRANSMIT_FLAGS: u64 =
    FI_COMPLETION | FI_REMOTE_CQ_DATA | FI_INJECT | FI_FENCE | FI_TRIGGER | FI_MULTICAST | LEVELS;
const RECEIVE_FLAGS: u64 =
    FI_COMPLETION | FI_MULTI_RECV | FI_PEEK | FI_CLAIM | FI_DISCARD | FI_TRIGGER;
/// Programs pass the flags of one direction to the other, and the kind of operation too.
const KNOWN_FLAGS: u64 = TRANSMIT_FLAGS
    | RECEIVE_FLAGS
    | FI_MORE
    | FI_MSG
    | FI_TAGGED
    | FI_RMA
    | FI_ATOMIC
    | FI_SEND
    | FI_RECV
    | FI_READ
    | FI_WRITE;
/// The flags of the `fi_inject` family.
const INJECTED: u64 = FI_INJECT | SILENT;

/// Ranges of a peer's memory.
#[derive(Clone, Copy)]
pub struct Spans {
    spans: [Span; IOV_LIMIT],
    count: usize,
}

impl Spans {
    #[inline(always)]
    fn one(address: u64, len: usize, key: u64) -> Self {
        Self { spans: [Span { address, len: len as u64, key }; IOV_LIMIT], count: 1 }
    }

    /// # Safety
    /// `ranges` is null or valid for `count`. Their lengths are in elements of `size` bytes.
    unsafe fn read(ranges: *const fi_rma_iov, count: usize, size: usize) -> Result<Self> {
        require(count <= IOV_LIMIT, FI_EINVAL)?;
        let mut spans = Self { count, ..Self::one(0, 0, 0) };
        // SAFETY: the caller's promise.
        for (span, range) in spans.spans.iter_mut().zip(unsafe { array(ranges, count)? }) {
            *span = Span {
                address: range.addr,
                len: range.len.checked_mul(size).ok_or(INVALID)? as u64,
                key: range.key,
            };
        }
        Ok(spans)
    }

    #[inline(always)]
    fn as_slice(&self) -> &[Span] {
        &self.spans[..self.count]
    }
}

/// Any data operation, as a value that can wait. Its spans lie beside it.
#[derive(Clone, Copy)]
#[allow(clippy::large_enum_variant, reason = "boxing would allocate on the data path")]
pub enum Operation {
    Send(Send),
    Receive(Receive),
    Write(Rma<'static>, Spans),
    Read(Rma<'static>, Spans),
    Atomic(Atomic<'static>, Spans),
}

impl Operation {
    /// Its flags and its context.
    #[inline(always)]
    pub fn marks(&mut self) -> (&mut u64, usize) {
        match self {
            Self::Send(Send { flags, context, .. })
            | Self::Receive(Receive { flags, context, .. })
            | Self::Write(Rma { flags, context, .. }, _)
            | Self::Read(Rma { flags, context, .. }, _)
            | Self::Atomic(Atomic { flags, context, .. }, _) => (flags, *context),
        }
    }

    /// The flags that its completion will have.
    pub fn kind(&self) -> u64 {
        let message = |flags: u64| if flags & FI_TAGGED != 0 { FI_TAGGED } else { FI_MSG };
        match self {
            Self::Send(send) => FI_SEND | message(send.flags),
            Self::Receive(receive) => FI_RECV | message(receive.flags),
            Self::Write(..) => FI_RMA | FI_WRITE,
            Self::Read(..) => FI_RMA | FI_READ,
            Self::Atomic(atomic, _) => {
                FI_ATOMIC | if atomic.result.is_some() { FI_READ } else { FI_WRITE }
            }
        }
    }

    #[inline(always)]
    pub fn transmit(&self, sender: &Sender) -> selvedge_engine::Result {
        match self {
            Self::Send(send) => sender.send(send),
            Self::Write(rma, spans) => sender.write(&Rma { spans: spans.as_slice(), ..*rma }),
            Self::Read(rma, spans) => sender.read(&Rma { spans: spans.as_slice(), ..*rma }),
            Self::Atomic(atomic, spans) => {
                sender.atomic(&Atomic { spans: spans.as_slice(), ..*atomic })
            }
            Self::Receive(_) => Err(Error::State),
        }
    }
}

/// The endpoint through whose table a call came.
///
/// # Safety
/// `head` is open.
#[inline(always)]
unsafe fn endpoint<'a>(head: *mut fid_ep) -> &'a Object<Endpoint> {
    // SAFETY: the caller's promise, and only endpoints have these tables.
    unsafe { Object::own(head) }
}

impl Endpoint {
    /// # Safety
    /// The memory stays valid until the operation ends, and the descriptor is null or its own.
    #[inline(always)]
    pub unsafe fn buffer(
        &self,
        start: *const c_void,
        len: usize,
        descriptor: Descriptor,
    ) -> Result<Buffer> {
        require(!start.is_null() || len == 0, FI_EINVAL)?;
        // SAFETY: the caller's promise.
        unsafe {
            let Some(gpu) = &self.gpu else { return Ok(Buffer::new(start.cast(), len)) };
            let address = gpu.address_of(start.expose_provenance(), len, descriptor)?;
            Ok(Buffer::new(std::ptr::with_exposed_provenance(address), len))
        }
    }

    /// The pieces' lengths are in elements of `size` bytes.
    ///
    /// # Safety
    /// As for [`Endpoint::buffer`], for each piece.
    #[inline(always)]
    pub unsafe fn gather(
        &self,
        pieces: *const iovec,
        descriptors: *mut Descriptor,
        count: usize,
        size: usize,
    ) -> Result<Buffer> {
        require(count <= IOV_LIMIT, FI_EINVAL)?;
        // SAFETY: the caller's promise, and a `Segment` is laid out like an `iovec`.
        unsafe {
            let pieces = array(pieces.cast::<Segment>(), count)?;
            if let [only] = pieces {
                let descriptor = descriptors.as_ref().map_or(std::ptr::null_mut(), |first| *first);
                return self.buffer(only.address as _, only.len.saturating_mul(size), descriptor);
            }
            require(pieces.iter().all(|piece| piece.address != 0 || piece.len == 0), FI_EINVAL)?;
            let mut in_bytes = [Segment::default(); IOV_LIMIT];
            for (index, (piece, &Segment { address, len })) in
                in_bytes.iter_mut().zip(pieces).enumerate()
            {
                *piece = Segment { address, len: len.saturating_mul(size) };
                if let Some(gpu) = &self.gpu {
                    let descriptor = if descriptors.is_null() {
                        std::ptr::null_mut()
                    } else {
                        *descriptors.add(index)
                    };
                    piece.address = gpu.address_of(address, piece.len, descriptor)?;
                }
            }
            Buffer::from_segments(in_bytes).ok_or(INVALID)
        }
    }

    /// What a `fi_*msg` call's flags come to.
    #[inline(always)]
    pub fn transmit_flags(&self, flags: u64) -> Result<u64> {
        only(flags, KNOWN_FLAGS).map(|()| flags & TRANSMIT_FLAGS | self.transmit.forced())
    }

    #[inline(always)]
    fn receive_flags(&self, flags: u64) -> Result<u64> {
        only(flags, KNOWN_FLAGS).map(|()| flags & RECEIVE_FLAGS | self.receive.forced())
    }
}

impl Object<Endpoint> {
    #[inline(always)]
    fn post(&self, mut operation: Operation) -> Result {
        let is_plain = *operation.marks().0 & FI_TRIGGER == 0;
        let result = match (&operation, self.sender.get(), self.receiver.get()) {
            (Operation::Receive(receive), _, Some(receiver)) if is_plain => receiver.post(receive),
            (Operation::Receive(_), ..) => return self.divert(operation),
            (_, Some(sender), _) if is_plain => operation.transmit(sender),
            _ => return self.divert(operation),
        };
        result.map_err(|error| self.refusal(error))
    }

    /// # Safety
    /// `start` is null or valid for `len` bytes.
    #[inline(always)]
    unsafe fn inject(
        &self,
        start: *const c_void,
        len: usize,
        to: fi_addr_t,
        tag: u64,
        data: u64,
        flags: u64,
    ) -> Result {
        require(!start.is_null() || len == 0, FI_EINVAL)?;
        let to = self.route.to(to);
        // SAFETY: the caller's promise, and the bytes are copied before the call returns.
        unsafe {
            match self.sender.get().filter(|_| self.gpu.is_none()) {
                Some(sender) => sender
                    .inject(Source::from_raw(start.cast(), len), to, tag, data, flags)
                    .map_err(|error| self.refusal(error)),
                None => self.divert(Operation::Send(Send {
                    buffer: self.buffer(start, len, std::ptr::null_mut())?,
                    to,
                    tag,
                    data,
                    context: 0,
                    flags: flags | INJECTED,
                })),
            }
        }
    }

    /// The code for an operation that the engine did not take.
    #[cold]
    pub fn refusal(&self, error: Error) -> Code {
        // Another process may have put the address into a named vector since we last looked.
        let is_news =
            error == Error::UnknownAddress && self.vector().is_ok_and(|vector| vector.catch_up());
        if is_news { Code(FI_EAGAIN) } else { error.into() }
    }
}
