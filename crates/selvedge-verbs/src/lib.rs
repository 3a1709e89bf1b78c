//! RDMA for InfiniBand and RoCE, on the system's libibverbs, which is loaded at run time.
//!
//! [`ports`] lists what the host has, and [`Verbs`] carries one endpoint's lanes over one of
//! them. Queue pairs are connected with addresses that the TCP handshake exchanges, so librdmacm,
//! whose one context a forked child would share with its parent, is not used.

mod device;
mod failure;
mod ffi;
mod objects;
mod port;
mod transport;

pub use port::{Gid, Network, Port, has_devices, ports, twin_ports};
#[cfg(feature = "fuzzing")]
pub use transport::fuzzing::lane_addresses as fuzz_lane_addresses;
pub use transport::{Atomics, Preferences, Regions, Registration, Verbs};
