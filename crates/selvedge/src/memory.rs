//! Buffers that an operation can own.

use std::sync::Arc;

use selvedge_engine::Buffer;

pub(crate) mod sealed {
    use super::Buffer;

    /// # Safety
    /// The bytes stay where they are, and stay valid, until the value is dropped or used again, however
    /// it is moved. For a [`super::MemoryMut`] nothing else can reach them meanwhile.
    pub unsafe trait Lend {
        /// # Safety
        /// The value is kept, and left alone, for as long as the buffer is used. Only the buffer of a
        /// [`super::MemoryMut`] is written.
        unsafe fn lend(&mut self) -> Buffer;
    }
}

/// Bytes that can be sent: a `Vec<u8>`, a `String`, an `Arc<[u8]>`, a `&'static [u8]` or a
/// [`crate::GpuBuffer`].
///
/// `Box<[u8]>` is missing because moving a box claims that nothing else is using its bytes. It turns
/// into a `Vec<u8>` for free.
pub trait Memory: sealed::Lend + Send + Unpin + 'static {}

/// Bytes that can also be filled. A `Vec<u8>` offers its length, not its capacity.
pub trait MemoryMut: Memory {}

macro_rules! memory {
    ($($type:ty: $pointer:ident),*) => {$(
        // SAFETY: the bytes are on the heap or static, and moving the value does not touch them.
        unsafe impl sealed::Lend for $type {
            #[inline(always)]
            unsafe fn lend(&mut self) -> Buffer {
                // SAFETY: the caller's promise.
                unsafe { Buffer::new(self.$pointer(), self.len()) }
            }
        }

        impl Memory for $type {}
    )*};
}

memory!(Vec<u8>: as_mut_ptr, String: as_ptr, Arc<[u8]>: as_ptr, &'static [u8]: as_ptr);

impl MemoryMut for Vec<u8> {}
