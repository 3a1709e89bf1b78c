//! What the host's IP networking looks like: its interfaces in order of preference, facts about
//! their adapters, and the addresses behind a node and a service.
//!
//! Nothing is cached, and every fact comes from the calling thread's network namespace.

mod adapter;
mod interface;
mod pci;
mod rails;
mod resolve;
pub mod sockaddr;
mod vendor;

pub use adapter::Adapter;
pub use interface::{Interface, Kind, interfaces, is_selected};
pub use pci::{Distance, PciAddress};
pub use rails::{InterfaceList, is_pinned, rails, shares_subnet};
pub use resolve::{resolve, source_for};
pub use vendor::vendor_network;
