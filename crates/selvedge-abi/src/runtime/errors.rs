//! `fi_strerror`.

use std::ffi::{CStr, c_char};

use selvedge_ffi::*;

/// The text for a code of either sign. It is never freed.
pub fn describe(code: i32) -> *const c_char {
    let text: &CStr = match code.saturating_abs() {
        // SAFETY: the C library returns a static string for a code that it knows.
        code @ ..=libc::EHWPOISON => return unsafe { libc::strerror(code) },
        FI_EOTHER => c"Unspecified error",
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
    };
    text.as_ptr()
}

/// The same text, also copied to the program's buffer if it gave one.
///
/// # Safety
/// `buffer` is null or valid for `room` bytes.
pub unsafe fn describe_into(code: i32, buffer: *mut c_char, room: usize) -> *const c_char {
    if buffer.is_null() || room == 0 {
        return describe(code);
    }
    // SAFETY: the caller's promise, and `describe` gives a terminated string.
    unsafe {
        crate::boundary::put_text(&CStr::from_ptr(describe(code)).to_string_lossy(), buffer, room)
    };
    buffer
}
