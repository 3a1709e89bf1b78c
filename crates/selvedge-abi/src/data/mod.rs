//! The data path. A call checks its arguments, fills in one of the engine's requests and passes it
//! on, inline.
//!
//! Calls that differ only in which arguments they have share one entry point, with an `Optional`
//! parameter for each of those. One that has no context is of the `fi_inject` family.

pub mod atomic;
mod buffer;
pub mod collective;
pub mod deferred;
pub mod message;
mod post;
pub mod rma;
