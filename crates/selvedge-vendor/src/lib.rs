//! The vendor's own libfabric, named by `SELVEDGE_VENDOR_LIBRARY`, for Slingshot, EFA and Omni-Path.

mod carrier;
mod choice;
mod imports;
mod library;
mod objects;

pub use carrier::VendorCarrier;
#[cfg(feature = "fuzzing")]
pub use carrier::wire::lane_addresses as fuzz_lane_addresses;
pub use choice::Choice;
pub use imports::rebind;
pub use library::{Entries, Library};
