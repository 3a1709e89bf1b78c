//! Buffers in GPU memory.
//!
//! A [`Gpu`] handle turns a device address into a *marked* one, which a `Buffer` can hold and the CPU
//! cannot use. The engine moves marked bytes with a [`Download`] or an [`Upload`], and with no endpoint
//! locked by [`load`] and [`store`]. An atomic is an [`Update`]. Shared memory may [`share`] them with another process,
//! and an [`Adapter`] may reach them through a [`Registration`].
//!
//! Everything that the driver hands out is owned by one value and released by its `Drop`. Whoever is
//! using a pin holds a reference to its registration, so there is no release to call twice.

mod adapter;
mod address;
mod backlog;
mod cache;
mod claims;
mod copier;
mod cuda;
mod device;
mod gpu;
mod keeper;
mod owned;
mod pinned;
mod queue;
mod registration;
mod release;
mod runtime;
pub mod share;
mod slab;
mod staging;
mod statistics;
mod transfer;
mod update;

/// What the cache is built from. Its loom model supplies others.
mod sync {
    pub use std::sync::{Arc, Mutex};
}

pub use adapter::{Adapter, Reach, Reached};
pub use address::Policy;
pub use copier::{Copier, Override};
pub use cuda::{availability, location};
pub use device::Host;
pub use gpu::{Claim, Gpu};
pub use owned::Owned;
pub use registration::Registration;
pub use staging::{Download, Landing, Store, Upload};
pub use transfer::{load, store};
pub use update::Update;
