//! The vendor's own libfabric, named by `SELVEDGE_VENDOR_LIBRARY`, for Slingshot, EFA and Omni-Path.

mod choice;
mod environment;
mod imports;
mod library;
mod objects;
mod transport;

pub use choice::Choice;
pub use imports::rebind;
pub use library::{Entries, Library};
pub use transport::Vendor;
#[cfg(feature = "fuzzing")]
pub use transport::wire::lane_addresses as fuzz_lane_addresses;
