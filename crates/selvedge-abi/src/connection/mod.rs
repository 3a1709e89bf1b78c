//! Connection management for `FI_EP_MSG`. It runs on the service thread, and ends by handing a
//! connected socket to the engine.

pub mod active;
pub mod passive;

use selvedge_ffi::FI_EINVAL;

use crate::boundary::{Result, require};
use crate::provider::offer::CM_DATA_SIZE;

/// Checks the program's data for a request or an answer.
pub fn check_data(data: &[u8]) -> Result {
    require(data.len() <= CM_DATA_SIZE, FI_EINVAL)
}
