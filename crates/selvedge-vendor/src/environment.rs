//! The environment as the vendor's library sees it.

use std::ffi::{CStr, c_char};
use std::ptr::null_mut;

use selvedge_process::settings;

/// Defaults for `ofi_rxm` over verbs. Where each of its connections has its own receive queue, it frees
/// a connection that ends and then posts that one's unread buffers to it again, which crashes. A peer
/// can end one at any moment, so only a shared queue is safe. The second keeps that queue at 4 MiB.
const OVER_VERBS: [(&CStr, &CStr); 2] =
    [(c"FI_OFI_RXM_USE_SRX", c"1"), (c"FI_OFI_RXM_MSG_RX_SIZE", c"256")];

fn default_for(name: &CStr) -> Option<&'static CStr> {
    let (_, value) = OVER_VERBS.into_iter().find(|(known, _)| *known == name)?;
    settings::text("SELVEDGE_VENDOR_PROVIDER")?.to_lowercase().contains("verbs").then_some(value)
}

/// Takes the place of the C library's function.
pub unsafe extern "C" fn getenv(name: *const c_char) -> *mut c_char {
    // SAFETY: the contract of getenv(3).
    match unsafe { (CStr::from_ptr(name), libc::getenv(name)) } {
        // It is ours to apply: `FI_PROVIDER=selvedge` must not hide the provider beneath it.
        (name, _) if name == c"FI_PROVIDER" => null_mut(),
        (name, value) if value.is_null() => {
            default_for(name).map_or(value, |default| default.as_ptr().cast_mut())
        }
        (_, value) => value,
    }
}
