//! Memory that C may `free`: programs replace the strings and addresses of an `fi_info` themselves.

use std::ffi::{c_char, c_void};
use std::ptr::null_mut;

fn allocate(len: usize) -> *mut u8 {
    // SAFETY: any size may be asked for.
    let block = unsafe { libc::calloc(1, len.max(1)) };
    if block.is_null() {
        std::alloc::handle_alloc_error(std::alloc::Layout::new::<u8>());
    }
    block.cast()
}

/// Zeros after each structure, where a vendor's library that is newer than 2.6 finds its own fields.
const ROOM_TO_GROW: usize = 64;

pub fn boxed<T: Copy>(value: T) -> *mut T {
    let block = allocate(size_of::<T>() + ROOM_TO_GROW).cast::<T>();
    // SAFETY: the block is fresh, large enough, and aligned for any C type.
    unsafe { block.write(value) };
    block
}

/// A copy with a zero byte after it, or null if there are no bytes.
pub fn bytes(bytes: &[u8]) -> *mut u8 {
    if bytes.is_empty() {
        return null_mut();
    }
    let block = allocate(bytes.len() + 1);
    // SAFETY: the block is fresh and large enough.
    unsafe { block.copy_from(bytes.as_ptr(), bytes.len()) };
    block
}

pub fn string(text: Option<&str>) -> *mut c_char {
    match text {
        Some("") => allocate(1).cast(),
        text => bytes(text.unwrap_or_default().as_bytes()).cast(),
    }
}

/// # Safety
/// `block` is null, or is from `malloc` and is not used again.
pub unsafe fn free<T>(block: *const T) {
    // SAFETY: the caller's promise.
    unsafe { libc::free(block as *mut c_void) }
}
