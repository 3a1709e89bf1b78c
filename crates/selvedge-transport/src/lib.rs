//! Lanes between endpoints. A lane carries ordered, reliable frames and may offer direct copies of
//! the peer's memory; it knows nothing of tags or completion queues.
//!
//! A [`Transport`] owns all of an endpoint's lanes of one kind. [`Network`] is the [`Lanes`] that real
//! endpoints use: it listens, dials, and hands each call to the transport that has the lane.

mod connect;
mod contract;
mod in_place;
mod lane_table;
mod network;
mod poller;
mod shm;
#[cfg(feature = "simulation")]
pub mod simulation;
mod stripe;
mod tcp;

/// Fuzz targets for the decoders that are private to this crate.
#[cfg(feature = "fuzzing")]
pub mod fuzzing {
    pub use crate::shm::fuzzing::ring;
    pub use crate::tcp::fuzzing::stream;
}

/// What the ring and the doorbell are built from. Their loom model supplies others.
mod sync {
    pub use std::sync::atomic::{AtomicU32, AtomicU64, fence};
}

pub use connect::{RailChoice, RailTraffic, connection, socket};
pub use contract::*;
pub use in_place::{FrameSink, FrameSource};
pub use lane_table::LaneTable;
pub use network::{Network, Settings, Transports};
pub use selvedge_protocol::frame::{Header, kind};
pub use selvedge_protocol::{Fault, LaneId};
