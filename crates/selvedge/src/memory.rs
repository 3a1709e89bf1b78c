//! Buffers that an operation can own.

use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use selvedge_engine::Buffer;

pub(crate) mod sealed {
    use super::Buffer;

    /// # Safety
    /// The bytes stay where they are, and stay valid, until the value is dropped or used again. Unless they
    /// are inline, that holds however it is moved. For a [`super::MemoryMut`] nothing else can reach them
    /// meanwhile.
    pub unsafe trait Lend {
        /// The bytes are part of the value, and move with it.
        const IS_INLINE: bool = false;

        /// # Safety
        /// `this` is valid. The value is kept, and left alone, for as long as the buffer is used; if it is
        /// inline it is not moved. Only the buffer of a [`super::MemoryMut`] is written.
        unsafe fn lend(this: *mut Self) -> Buffer;
    }
}

/// Bytes that can be sent: a `Vec<u8>`, a `String`, an `Arc<[u8]>`, a `&'static [u8]`, an array, a `Bytes`, a
/// `BytesMut`, a [`crate::GpuBuffer`], or a [`crate::Part`] of one of those.
///
/// An array is moved to the heap while it is in use. `Box<[u8]>` is missing because moving a box claims that
/// nothing else is using its bytes. It turns into a `Vec<u8>` for free.
pub trait Memory: sealed::Lend + Send + Unpin + 'static {}

/// Bytes that can also be filled. A `Vec<u8>` or a `BytesMut` offers its length, not its capacity.
pub trait MemoryMut: Memory {}

macro_rules! memory {
    ($($type:ty: $pointer:ident),*) => {$(
        // SAFETY: the bytes are on the heap or static, and moving the value does not touch them.
        unsafe impl sealed::Lend for $type {
            #[inline(always)]
            unsafe fn lend(this: *mut Self) -> Buffer {
                // SAFETY: the caller's promise.
                unsafe {
                    let this = &mut *this;
                    let len = this.len();
                    Buffer::new(this.$pointer(), len)
                }
            }
        }

        impl Memory for $type {}
    )*};
}

memory!(Vec<u8>: as_mut_ptr, String: as_ptr, Arc<[u8]>: as_ptr, &'static [u8]: as_ptr, Bytes: as_ptr, BytesMut: as_mut_ptr);

// SAFETY: it is said to be inline.
unsafe impl<const N: usize> sealed::Lend for [u8; N] {
    const IS_INLINE: bool = true;

    unsafe fn lend(this: *mut Self) -> Buffer {
        // SAFETY: the caller's promise.
        unsafe { Buffer::new(this.cast(), N) }
    }
}

// SAFETY: the bytes are static.
unsafe impl<const N: usize> sealed::Lend for &'static [u8; N] {
    unsafe fn lend(this: *mut Self) -> Buffer {
        // SAFETY: the caller's promise.
        unsafe { Buffer::new((*this).as_ptr(), N) }
    }
}

impl<const N: usize> Memory for [u8; N] {}
impl<const N: usize> Memory for &'static [u8; N] {}

impl MemoryMut for Vec<u8> {}
impl MemoryMut for BytesMut {}
impl<const N: usize> MemoryMut for [u8; N] {}
