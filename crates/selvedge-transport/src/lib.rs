//! Lanes between endpoints. A lane carries ordered, reliable frames and may offer direct copies of
//! the peer's memory; it knows nothing of tags or completion queues.
//!
//! [`Network`] is the [`Lanes`] that real endpoints use. It listens, dials, and gives each peer
//! the best of shared memory, a [`Carrier`] and TCP.

mod carrier;
pub mod connection;
mod contract;
mod in_place;
mod network;
mod ports;
mod shm;
#[cfg(feature = "simulation")]
pub mod simulation;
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

pub use carrier::Carrier;
pub use contract::{
    Direction, Event, Events, Fault, LaneId, LaneLimits, Lanes, Mark, Offer, Outcome, PeerInfo,
    Readiness, Transport,
};
pub use in_place::{FrameSink, FrameSource};
pub use network::{Network, Settings};
pub use ports::bind_in_range;
pub use selvedge_protocol::frame::{Header, kind};
