//! One implementation of messages, RMA and atomics, over any transport.
//!
//! An [`Endpoint`] owns a *worker* of three parts, each of which uses only those before it, and only by
//! their methods: its peers, the operations that it has started, and what comes in from peers. A
//! [`Sender`] starts operations there. A [`Receiver`] holds posted receives and unexpected messages,
//! and may serve several endpoints. Results go to [`CompletionBindings`]: a [`CompletionQueue`] and
//! [`Counter`]s, and reading one of those drives the endpoints that report to it.
//!
//! Every object may be used from any thread. Locks are taken in this order: a queue's or counter's
//! drivers, a worker, a receiver, an address vector or a domain, a queue's entries.
//!
//! This crate is the inside of Selvedge and may change at any time. Programs use `selvedge`.

#![forbid(unsafe_code)]

mod address;
mod bytes;
mod completion;
mod endpoint;
mod error;
mod inbound;
mod inspect;
mod logging;
mod operation;
mod operations;
mod options;
mod payload;
mod peer;
mod receive;
mod region;
pub mod staging;
mod table;

pub use address::{ANY, Address, AddressVector, CONTEXT_SHIFT};
pub use bytes::{NO_MEMORY, can_grow};
pub use completion::{
    Attachment, Completion, CompletionBatch, CompletionBindings, CompletionQueue, Counter, Failure,
    Group, Manner, Place, Progress, Reservation, Sleeper, fruitful_spells,
};
pub use endpoint::{Closing, Config, Endpoint, FastPath, Gate, RailChoice, Sender, Transports};
pub use error::{Error, Result};
pub use operation::{Atomic, INJECT_SIZE, MAX_ATOMIC_BYTES, Receive, Rma, Send, flags};
pub use operations::Short;
pub use options::Options;
pub use peer::{Contact, Watcher};
pub use receive::{Receiver, Withdrawal};
pub use region::{Domain, Region};
pub use selvedge_inspect::Mpi;
pub use selvedge_memory::{Buffer, Run, Segment, Slice, Source, Target};
pub use selvedge_protocol::Name;
pub use selvedge_protocol::atomic::{Datatype, Operation};
pub use selvedge_protocol::credit::FREE_BYTES;
pub use selvedge_protocol::frame::Span;
pub use selvedge_transport::Fault;
