//! libfabric's C interface: C structures in, calls to the engine, C results out.
//!
//! `selvedge-libfabric` exports the functions in [`entry`], and `selvedge-plugin` the one in [`plugin`].
//! The modules are listed from the bottom
//! up, and each imports only those before it. `boundary` has the rules for C's pointers.

#![allow(clippy::too_many_arguments, reason = "an entry point has those of its C function")]

#[macro_use]
mod boundary;

// Plain data, and the host.
#[macro_use]
mod page;
mod socket;

mod info;

mod mpi;
mod print;
mod provider;

mod request;
mod runtime;

// The fabric, and what is opened on it.
mod fabric;

mod wait;

mod events;

// The domain, and what is opened on it.
mod hmem;
mod schedule;

mod domain;

mod address;
mod queue;

mod region;

// What an endpoint runs beside the engine.
mod operation;

mod collective;
mod connection;
mod datagram;

mod endpoint;

// The calls on an endpoint.
mod cm;
mod data;

// The function tables that lead from an object to its children.
mod tables;

pub mod entry;
pub mod plugin;
