//! `fi_strerror`.

use std::ffi::{CStr, c_char};

use selvedge_ffi::*;

use crate::boundary::{Raw, Result, Room};

/// The text for a code of either sign. It is never freed.
pub fn describe(code: i32) -> &'static CStr {
    match code.saturating_abs() {
        // SAFETY: the C library returns a static string for a code that it knows. Linux skips two.
        code @ (..=40 | 42..=57 | 59..=libc::EHWPOISON) => unsafe {
            CStr::from_ptr(libc::strerror(code))
        },
        FI_ETOOSMALL => c"Provided buffer is too small",
        FI_EOPBADSTATE => c"Operation not permitted in current state",
        FI_EAVAIL => c"Error available",
        FI_EBADFLAGS => c"Flags not supported",
        FI_ENOEQ => c"Missing or unavailable event queue",
        FI_EDOMAIN => c"Invalid resource domain",
        FI_ENOCQ => c"Missing or unavailable completion queue",
        FI_ECRC => c"CRC error",
        FI_ETRUNC => c"Truncation error",
        FI_ENOKEY => c"Required key not available",
        FI_ENOAV => c"Missing or unavailable address vector",
        FI_EOVERRUN => c"Queue has been overrun",
        FI_ENORX => c"Receiver not ready, no receive buffers available",
        FI_ENOMR => c"Memory registration limit exceeded",
        FI_EFIREWALLADDR => c"Host unreachable due to firewall",
        _ => c"Unspecified error",
    }
}

/// A queue's `strerror`: the same text, which is copied to the program's buffer if it gave one.
pub fn strerror<Queue>(_: Raw<Queue>, code: i32, _: Raw, buffer: Room) -> Result<*const c_char> {
    Ok(match buffer.capacity() {
        Ok(1..) => buffer.put_text(&describe(code).to_string_lossy()),
        _ => describe(code).as_ptr(),
    })
}
