//! The habits of every C entry point: error codes, stopped panics, checked pointers, C strings.

#[macro_use]
pub mod object;
#[macro_use]
pub mod variadic;

pub mod heap;
pub mod unsupported;

use std::ffi::{CStr, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use selvedge_ffi::*;

/// One of libfabric's error codes, positive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Code(pub i32);

pub type Result<T = ()> = std::result::Result<T, Code>;

pub const INVALID: Code = Code(FI_EINVAL);

impl From<std::io::Error> for Code {
    fn from(error: std::io::Error) -> Self {
        Self(error.raw_os_error().unwrap_or(FI_EOTHER))
    }
}

impl From<selvedge_process::Refused> for Code {
    #[inline]
    fn from(_: selvedge_process::Refused) -> Self {
        Self(FI_EOPBADSTATE)
    }
}

/// Fails with `code` unless `holds`.
#[inline(always)]
pub fn require(holds: bool, code: i32) -> Result {
    if holds { Ok(()) } else { Err(Code(code)) }
}

/// Refuses flags beyond those `known`.
#[inline(always)]
pub fn only(flags: u64, known: u64) -> Result {
    require(flags & !known == 0, FI_EBADFLAGS)
}

/// Runs `body`, and answers `fallback` if it panics.
#[inline(always)]
pub fn shielded<T>(fallback: T, body: impl FnOnce() -> T) -> T {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or(fallback)
}

/// The result of a call that returns a count or a negated code.
#[inline(always)]
pub fn counted(body: impl FnOnce() -> Result<usize>) -> isize {
    shielded(-(FI_EOTHER as isize), || match body() {
        Ok(count) => count as isize,
        Err(Code(code)) => -(code as isize),
    })
}

/// The result of a data operation: zero or a negated code.
#[inline(always)]
pub fn posted(body: impl FnOnce() -> Result) -> isize {
    counted(|| body().map(|()| 0))
}

/// The result of a control operation: zero or a negated code. None is a cancellation point.
#[inline(always)]
pub fn status(body: impl FnOnce() -> Result) -> i32 {
    let _uncancellable = selvedge_process::blocking::Uncancellable::new();
    posted(body) as i32
}

/// What `pointer` points to.
///
/// # Safety
/// It is null or valid for `'a`.
#[inline(always)]
pub unsafe fn given<'a, T>(pointer: *const T) -> Result<&'a T> {
    // SAFETY: the caller's promise.
    unsafe { pointer.as_ref() }.ok_or(INVALID)
}

/// The array at `pointer`, which may be null if it is empty.
///
/// # Safety
/// It is null or valid for `count` elements and for `'a`.
#[inline(always)]
pub unsafe fn array<'a, T>(pointer: *const T, count: usize) -> Result<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    require(!pointer.is_null() && count <= isize::MAX as usize / size_of::<T>(), FI_EINVAL)?;
    // SAFETY: the caller's promise.
    Ok(unsafe { std::slice::from_raw_parts(pointer, count) })
}

/// Writes a result for the caller.
///
/// # Safety
/// `place` is null or valid for the write.
#[inline(always)]
pub unsafe fn put<T>(place: *mut T, value: T) -> Result {
    require(!place.is_null(), FI_EINVAL)?;
    // SAFETY: the caller's promise.
    unsafe { place.write_unaligned(value) };
    Ok(())
}

/// A structure of which an older caller has only the first `len` bytes. The rest reads as zero.
///
/// # Safety
/// `pointer` is null, which reads as all zero, or valid for `len` bytes.
pub unsafe fn prefix<T: Zeroed>(pointer: *const T, len: usize) -> T {
    let mut value = T::ZERO;
    if !pointer.is_null() {
        // SAFETY: the caller's promise, and no more than `value` holds.
        unsafe { (&raw mut value).cast::<u8>().copy_from(pointer.cast(), len.min(size_of::<T>())) };
    }
    value
}

/// A copy of a C string.
///
/// # Safety
/// `pointer` is null or a terminated string.
pub unsafe fn text(pointer: *const c_char) -> Option<String> {
    // SAFETY: the caller's promise.
    (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned())
}

/// Copies as much of `text` as fits, with a terminator.
///
/// # Safety
/// `buffer` is null or valid for `room` bytes.
pub unsafe fn put_text(text: &str, buffer: *mut c_char, room: usize) {
    if !buffer.is_null() && room > 0 {
        let len = text.len().min(room - 1);
        // SAFETY: the caller's promise, and `len` is less than `room`.
        unsafe {
            buffer.copy_from(text.as_ptr().cast(), len);
            buffer.add(len).write(0);
        }
    }
}

/// Writes as much of a structure as an older caller has.
///
/// # Safety
/// `place` is valid for `len` bytes.
pub unsafe fn put_prefix<T: Copy>(place: *mut T, value: T, len: usize) {
    // SAFETY: the caller's promise, and no more than `value` holds.
    unsafe { place.cast::<u8>().copy_from((&raw const value).cast(), len.min(size_of::<T>())) };
}

/// Copies as much of `bytes` as `*room` allows, sets it to their length, and says if all fitted.
///
/// # Safety
/// `room` is null or valid, and `buffer` is null or valid for that many bytes.
pub unsafe fn put_bytes(
    bytes: &[u8],
    buffer: *mut std::ffi::c_void,
    room: *mut usize,
) -> Result<bool> {
    // SAFETY: the caller's promise.
    unsafe {
        let len = bytes.len().min(if buffer.is_null() { 0 } else { *given(room)? });
        buffer.cast::<u8>().copy_from(bytes.as_ptr(), len);
        put(room, bytes.len())?;
        Ok(len == bytes.len())
    }
}

impl From<rustix::io::Errno> for Code {
    fn from(error: rustix::io::Errno) -> Self {
        Self(error.raw_os_error())
    }
}

impl From<selvedge_engine::Error> for Code {
    #[inline]
    fn from(error: selvedge_engine::Error) -> Self {
        Self(error.code())
    }
}
