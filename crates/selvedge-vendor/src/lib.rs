//! The vendor's own libfabric, named by `SELVEDGE_VENDOR_LIBRARY`, for Slingshot, EFA and Omni-Path.

mod imports;
mod library;

pub use library::{Entries, Library};
