//! What libfabric offers beside communication: logging, parameters and the text of error codes.

pub mod errors;
pub mod host;
pub mod logging;
pub mod parameters;
pub mod reasons;
