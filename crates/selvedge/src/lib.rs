//! Tagged messages, remote memory access and atomics between processes: over shared memory on a host,
//! and over RDMA, a vendor's network or TCP between hosts.
//!
//! ```
//! use selvedge::{Endpoint, Filter};
//!
//! # fn main() -> selvedge::Result<()> {
//! let here = Endpoint::builder().listen(([127, 0, 0, 1], 0)).open()?;
//! let there = Endpoint::builder().listen(([127, 0, 0, 1], 0)).open()?;
//!
//! here.inject(here.peer(there.address())?, 7, b"hello")?;
//! let message = there.receive(Filter::tag(7), vec![0; 64]).wait()?;
//! assert_eq!(message.bytes(), b"hello");
//! # Ok(())
//! # }
//! ```
//!
//! # Ownership
//!
//! An operation takes its buffer by value and gives it back when it completes, so nothing can touch or
//! free memory that the network is using. Dropping a [`Pending`] operation hands the buffer to the
//! endpoint, which frees it when that is safe; forgetting one leaks the buffer. Memory that peers may
//! write is an [`Exposed`], which copies in and out and never lends a slice.
//!
//! # Progress
//!
//! Every [`Pending`] can be polled, waited for, or awaited on any executor, and each of those moves all
//! of its endpoint's traffic. An endpoint that only serves its memory needs
//! [`Builder::background_progress`] or calls to [`Endpoint::progress`].
//!
//! # Executors
//!
//! One thread for the whole process wakes the tasks that wait. The calls that can wait for a peer have forms
//! that never block: [`Builder::connect_async`], [`Listener::accept_async`], [`Endpoint::inject_async`],
//! [`Endpoint::close`] and [`Endpoint::abort`]. Any future may be dropped at any moment.
//!
//! # Forking
//!
//! A forked child opens endpoints of its own. Those that it inherits give [`ErrorKind::Inherited`], and
//! dropping them does the parent no harm.

#![deny(missing_docs)]

mod alarm;
mod atomic;
mod bell;
mod builder;
mod closing;
mod connection;
mod departure;
mod endpoint;
mod error;
mod exposed;
mod gpu;
mod memory;
mod message;
mod part;
mod pending;
mod socket;
mod tracker;

pub use atomic::{Element, Update};
pub use builder::{Builder, Transport};
pub use connection::{Connection, Listener};
pub use departure::Departure;
pub use endpoint::{Endpoint, Peer};
pub use error::{Error, ErrorKind, Result};
pub use exposed::{Access, Exposed, RemoteMemory};
pub use gpu::GpuBuffer;
pub use memory::{Memory, MemoryMut};
pub use message::{Envelope, Filter, MAX_INJECT, Message};
pub use part::Part;
pub use pending::Pending;
