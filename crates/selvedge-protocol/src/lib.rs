//! What two endpoints say to each other, and the rules that each applies to it.
//!
//! Nothing here does I/O or reads a clock, and every decoder takes bytes that nobody has vouched for.

#![forbid(unsafe_code)]

pub mod atomic;
pub mod credit;
mod fault;
pub mod frame;
pub mod greeting;
pub mod handshake;
pub mod matching;
mod name;
pub mod rails;
pub mod stock;

pub use fault::Fault;
pub use name::{Fingerprint, Name};

/// A small number for one lane, which may be given to another once that has been closed.
pub type LaneId = u32;
