//! libfabric's C interface: C structures in, calls to the engine, C results out.
//!
//! `selvedge-libfabric` exports the functions in [`entry`]. Rust callers use [`survey`], which is
//! `fi_getinfo` with the reason for each provider that declined.
//!
//! # Safety
//! Every `unsafe` function here that C calls has the contract of its manual page: a pointer is null
//! or valid for what the page says, and an object is used only until it is closed. A null pointer,
//! an object of the wrong kind and an unknown flag are answered with an error code.

#[macro_use]
mod boundary;

mod address;
mod collective;
mod connection;
mod data;
mod datagram;
mod domain;
mod endpoint;
pub mod entry;
mod fabric;
mod hmem;
mod info;
mod mpi;
mod print;
mod provider;
mod queue;
mod region;
mod runtime;
mod socket;
mod work;

pub use info::{Info, Nic};
pub use provider::{Declined, Query, Survey, survey};
