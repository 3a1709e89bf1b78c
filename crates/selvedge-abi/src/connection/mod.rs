//! Connection management for `FI_EP_MSG`. It runs on the service thread, and ends by handing a
//! connected socket to the engine.

pub mod active;
mod listener;
pub mod passive;
mod request;

use std::ffi::c_void;

pub use request::{RequestHandle, refuse_all_of};
use selvedge_ffi::FI_EINVAL;

use crate::boundary::{Result, array, require};
use crate::provider::offer::CM_DATA_SIZE;

/// The program's data for a request or an answer.
///
/// # Safety
/// `data` is null or valid for `len` bytes.
pub unsafe fn connection_data<'a>(data: *const c_void, len: usize) -> Result<&'a [u8]> {
    require(len <= CM_DATA_SIZE, FI_EINVAL)?;
    // SAFETY: the caller's promise.
    unsafe { array(data.cast(), len) }
}
