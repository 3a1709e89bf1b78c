//! Where results arrive: completion queues, counters and event queues, and ways to wait for them.

pub mod completions;
pub mod counter;
pub mod events;
pub mod poll;
pub mod wait;

use std::ffi::c_void;

/// The `err_data` and `err_data_size` of an error entry. The data goes into the buffer that the
/// program offered, or else into `lent`, which lasts until the next error is read.
///
/// # Safety
/// The offered buffer is null or valid for its size.
unsafe fn error_data(
    data: &[u8],
    offered: (*mut c_void, usize),
    lent: &mut Vec<u8>,
) -> (*mut c_void, usize) {
    let (buffer, room) = offered;
    // A program that reuses its entry offers what we lent it last time.
    if !buffer.is_null() && room > 0 && buffer != lent.as_mut_ptr().cast() {
        let len = data.len().min(room);
        // SAFETY: the caller's promise.
        unsafe { buffer.cast::<u8>().copy_from(data.as_ptr(), len) };
        return (buffer, len);
    }
    data.clone_into(lent);
    (if data.is_empty() { std::ptr::null_mut() } else { lent.as_mut_ptr().cast() }, data.len())
}
