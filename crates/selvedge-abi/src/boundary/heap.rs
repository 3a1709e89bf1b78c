//! Memory that C may `free`: programs replace the strings and addresses of an `fi_info` themselves.

use std::cell::RefCell;
use std::ffi::c_char;
use std::ptr::null_mut;

use selvedge_ffi::FI_ENOMEM;

use super::code::{Code, Result};

/// Zeros after each structure, where a vendor's library or a plug-in's host that is newer than us finds
/// its own fields.
const ROOM_TO_GROW: usize = 64;

/// The blocks of one structure. One that there was no memory for is null.
pub struct Heap(RefCell<Vec<*mut u8>>);

/// Builds a structure of many blocks: all of them, or none.
pub fn build<T>(structure: impl FnOnce(&Heap) -> T) -> Result<T> {
    let heap = Heap(RefCell::new(Vec::with_capacity(32)));
    let built = structure(&heap);
    let blocks = heap.0.into_inner();
    if blocks.contains(&null_mut()) {
        // SAFETY: they are from `calloc`, and what points to them is not given out.
        blocks.into_iter().for_each(|block| unsafe { libc::free(block.cast()) });
        return Err(Code(FI_ENOMEM));
    }
    Ok(built)
}

impl Heap {
    /// A copy of `items`, with `zeros` bytes after it.
    fn copy<T: Copy>(&self, items: &[T], zeros: usize) -> *mut T {
        // SAFETY: the block is fresh, large enough, and aligned for any C type.
        let block = unsafe {
            let block = libc::calloc(1, size_of_val(items) + zeros).cast::<T>();
            let count = if block.is_null() { 0 } else { items.len() };
            block.copy_from_nonoverlapping(items.as_ptr(), count);
            block
        };
        self.0.borrow_mut().push(block.cast());
        block
    }

    pub fn boxed<T: Copy>(&self, value: T) -> *mut T {
        self.copy(&[value], ROOM_TO_GROW)
    }

    /// A copy with an entry of zeros after it.
    pub fn terminated<T: Copy>(&self, items: &[T]) -> *mut T {
        self.copy(items, size_of::<T>())
    }

    /// Null if there are no bytes.
    pub fn bytes(&self, bytes: &[u8]) -> *mut u8 {
        if bytes.is_empty() { null_mut() } else { self.terminated(bytes) }
    }

    pub fn string(&self, text: Option<&str>) -> *mut c_char {
        text.map_or(null_mut(), |text| self.terminated(text.as_bytes()).cast())
    }
}

/// Frees each of some blocks, whatever their types. It needs an `unsafe` block, as `free` does.
macro_rules! free {
    ($($block:expr),+) => {{ $(libc::free($block as *mut std::ffi::c_void);)+ }};
}
