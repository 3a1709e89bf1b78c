//! What a caller asks for. `context` is the caller's own word, given back in the completion.
//!
//! An operation that is accepted may take its buffer out of these. One that is refused leaves it.

use selvedge_memory::Buffer;
use selvedge_protocol::atomic::{Datatype, Operation};

use crate::Address;

/// The most bytes that an operation copies so that its buffer is free at once.
pub const INJECT_SIZE: usize = 4096;
/// The most bytes that one atomic updates.
pub const MAX_ATOMIC_BYTES: usize = 4096;

/// Whether an update is one that the fast paths carry out on `len` bytes.
#[inline(always)]
pub(crate) fn updates_word((operation, datatype): (Operation, Datatype), len: usize) -> bool {
    operation.applies_to(datatype) && !operation.compares() && datatype.size() == len && len <= 8
}

/// Bits for operations, completions and access rights. They have libfabric's values.
pub mod flags {
    pub use selvedge_ffi::{
        FI_ATOMIC as ATOMIC, FI_CLAIM as CLAIM, FI_COMPLETION as COMPLETION,
        FI_DELIVERY_COMPLETE as DELIVERY_COMPLETE, FI_DISCARD as DISCARD, FI_FENCE as FENCE,
        FI_INJECT as INJECT, FI_MATCH_COMPLETE as MATCH_COMPLETE, FI_MSG as MSG,
        FI_MULTI_RECV as MULTI_RECV, FI_PEEK as PEEK, FI_READ as READ, FI_RECV as RECV,
        FI_REMOTE_CQ_DATA as REMOTE_CQ_DATA, FI_REMOTE_READ as REMOTE_READ,
        FI_REMOTE_WRITE as REMOTE_WRITE, FI_RMA as RMA, FI_SEND as SEND, FI_TAGGED as TAGGED,
        FI_TRANSMIT_COMPLETE as TRANSMIT_COMPLETE, FI_WRITE as WRITE,
    };

    /// The operation has no context, and only a failure is reported.
    pub const SILENT: u64 = 1 << 63;
}

/// A message to send.
///
/// It heeds `TAGGED`, `REMOTE_CQ_DATA`, `COMPLETION`, `SILENT`, `INJECT`, `FENCE` and the three
/// completion levels. With no level, it completes once its buffer is free.
#[derive(Debug, Default)]
pub struct Send {
    pub buffer: Buffer,
    pub to: Address,
    pub tag: u64,
    pub data: u64,
    pub context: usize,
    pub flags: u64,
}

/// A buffer for a message.
///
/// It heeds `TAGGED`, `COMPLETION`, `MULTI_RECV`, `PEEK`, `CLAIM` and `DISCARD`.
#[derive(Debug, Default)]
pub struct Receive {
    pub buffer: Buffer,
    /// One sender, or [`crate::ANY`].
    pub from: Address,
    pub tag: u64,
    pub ignore: u64,
    pub context: usize,
    pub flags: u64,
}

/// A read or a write of a peer's registered memory. It completes once the peer has carried it out.
///
/// It heeds `COMPLETION`, `SILENT` and `FENCE`, and a write also `INJECT` and `REMOTE_CQ_DATA`.
#[derive(Debug, Default)]
pub struct Rma {
    pub buffer: Buffer,
    /// A number by which an adapter may know the region that holds the buffer. A wrong one does no harm.
    pub descriptor: usize,
    pub to: Address,
    pub data: u64,
    pub context: usize,
    pub flags: u64,
}

/// An update of a peer's registered memory, atomic for each element. Its flags are a write's.
#[derive(Debug)]
pub struct Atomic {
    pub operation: Operation,
    pub datatype: Datatype,
    /// Copied at once. Not used by [`Operation::Read`].
    pub operand: Buffer,
    /// Copied at once. Used only by operations that compare.
    pub compare: Buffer,
    /// Where the old values go, if they are wanted.
    pub result: Option<Buffer>,
    pub to: Address,
    pub data: u64,
    pub context: usize,
    pub flags: u64,
}
