//! A data operation as a value.

use selvedge_engine::{Atomic, Error, Receive, Rma, Send, Sender, Span};
use selvedge_ffi::*;

use crate::boundary::{INVALID, Result, require};
use crate::provider::offer::IOV_LIMIT;

/// Ranges of a peer's memory.
#[derive(Clone, Copy)]
pub struct Spans {
    spans: [Span; IOV_LIMIT],
    count: usize,
}

impl Spans {
    #[inline(always)]
    pub fn one(address: u64, len: usize, key: u64) -> Self {
        Self { spans: [Span { address, len: len as u64, key }; IOV_LIMIT], count: 1 }
    }

    /// The lengths of `ranges` are in elements of `size` bytes.
    pub fn new(ranges: &[fi_rma_iov], size: usize) -> Result<Self> {
        require(ranges.len() <= IOV_LIMIT, FI_EINVAL)?;
        let mut spans = Self { count: ranges.len(), ..Self::one(0, 0, 0) };
        for (span, range) in spans.spans.iter_mut().zip(ranges) {
            let len = range.len.checked_mul(size).ok_or(INVALID)? as u64;
            *span = Span { address: range.addr, len, key: range.key };
        }
        Ok(spans)
    }

    #[inline(always)]
    fn as_slice(&self) -> &[Span] {
        &self.spans[..self.count]
    }
}

/// Any data operation, as a value that can wait. Its spans lie beside it.
#[allow(clippy::large_enum_variant, reason = "boxing would allocate on the data path")]
pub enum Operation {
    Send(Send),
    Receive(Receive),
    Write(Rma, Spans),
    Read(Rma, Spans),
    Atomic(Atomic, Spans),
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
    pub fn transmit(&mut self, sender: &Sender) -> selvedge_engine::Result {
        match self {
            Self::Send(send) => sender.send(send),
            Self::Write(rma, spans) => sender.write(rma, spans.as_slice()),
            Self::Read(rma, spans) => sender.read(rma, spans.as_slice()),
            Self::Atomic(atomic, spans) => sender.atomic(atomic, spans.as_slice()),
            Self::Receive(_) => Err(Error::State),
        }
    }
}
