//! The parameter types for pointers to data. Each states its rule, which holds for its lifetime.

use std::ffi::{CStr, c_char, c_void};
use std::marker::PhantomData;
use std::ops::Deref;
use std::ptr::{NonNull, null_mut};

use selvedge_engine::Target;
use selvedge_ffi::*;

use super::argument::{Optional, Pointer};
use super::code::{INVALID, Result, require};

/// A pointer that came from C, and whose meaning depends on more than its type: on a flag, a format
/// or an API version. Only an `unsafe` block can follow it, and that says what it relies on.
#[repr(transparent)]
pub struct Raw<'a, T = c_void>(pub(super) *mut T, pub(super) PhantomData<&'a ()>);

/// The program's own word, which comes back with a result.
pub type Context<'a> = Raw<'a>;

argument!(['a, P: Pointer] Raw<'a, P::To> = |pointer: P| Raw(pointer.cast(), PhantomData));

impl<T> Raw<'_, T> {
    pub const NULL: Self = Self(null_mut(), PhantomData);

    #[inline(always)]
    pub fn as_ptr(&self) -> *mut T {
        self.0
    }

    #[inline(always)]
    pub fn is_null(&self) -> bool {
        self.0.is_null()
    }

    #[inline(always)]
    pub fn address(&self) -> usize {
        self.0 as usize
    }
}

impl<T> Copy for Raw<'_, T> {}

impl<T> Clone for Raw<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

/// For a call that lacks the argument.
impl<T> From<()> for Raw<'_, T> {
    #[inline(always)]
    fn from((): ()) -> Self {
        Self::NULL
    }
}

impl Optional for Context<'_> {
    #[inline(always)]
    fn value(self) -> u64 {
        self.address() as u64
    }
}

/// A whole structure that is well formed: the pointers in it keep their rules too, and `parts!`
/// follows them. Null is refused.
pub struct Given<'a, T>(NonNull<T>, PhantomData<&'a T>);

argument!(['a, T, P: Pointer<To = T>] Option<Given<'a, T>> = |pointer: P| {
    NonNull::new(pointer.cast()).map(|start| Given(start, PhantomData))
});

argument!(['a, T, P: Pointer<To = T>] Given<'a, T> = |pointer: P| {
    Given(NonNull::new(pointer.cast()).ok_or(INVALID)?, PhantomData)
});

impl<T> Deref for Given<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the type's rule.
        unsafe { self.0.as_ref() }
    }
}

/// Null, or a place for a result.
pub struct Out<'a, T>(pub(super) Raw<'a, T>);

argument!(['a, T, P: Pointer<To = T>] Out<'a, T> = |place: P| Out(Raw(place.cast(), PhantomData)));

impl<T> Out<'_, T> {
    /// Refuses null, ahead of work that could not be undone.
    pub fn check(&self) -> Result {
        require(!self.0.is_null(), FI_EINVAL)
    }

    pub fn put(&self, value: T) -> Result {
        // SAFETY: the type's rule.
        self.check().map(|()| unsafe { self.0.0.write_unaligned(value) })
    }
}

/// A [`Given`] structure that the call may replace. Null is refused.
pub struct InOut<'a, T>(Given<'a, T>);

argument!(['a, T] InOut<'a, T> = |place: *mut T| {
    InOut(Given(NonNull::new(place).ok_or(INVALID)?, PhantomData))
});

impl<'a, T> Deref for InOut<'a, T> {
    type Target = Given<'a, T>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<T> InOut<'_, T> {
    pub fn replace(self, value: T) -> Result {
        Out(Raw(self.0.0.as_ptr(), PhantomData)).put(value)
    }
}

/// The array at `start`, which may be null if it is empty.
///
/// # Safety
/// It is null or valid for `count` elements and for `'a`.
#[inline(always)]
pub unsafe fn array<'a, T>(start: *const T, count: usize) -> Result<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    require(!start.is_null() && count <= isize::MAX as usize / size_of::<T>(), FI_EINVAL)?;
    // SAFETY: the caller's promise.
    Ok(unsafe { std::slice::from_raw_parts(start, count) })
}

/// What an array of `T` is declared as in C.
pub trait Holds<T> {}

impl Holds<u8> for c_void {}
impl<T> Holds<T> for T {}

// An array and its length.
argument!(['a, T, P: Pointer<To: Holds<T>>, N: TryInto<usize>] &'a [T] = |start: P, count: N| {
    // SAFETY: the type's rule.
    unsafe { array(start.cast(), count.try_into().map_err(|_| INVALID)?)? }
});

/// A copy of a C string.
///
/// # Safety
/// `start` is null or a terminated string.
pub unsafe fn text(start: *const c_char) -> Option<String> {
    // SAFETY: the caller's promise.
    (!start.is_null()).then(|| unsafe { CStr::from_ptr(start) }.to_string_lossy().into_owned())
}

// Null, or a terminated string.
argument!([] Option<String> = |start: *const c_char| {
    // SAFETY: the type's rule.
    unsafe { text(start) }
});

/// Null, or an array for results, and how many `T` it has room for.
pub struct Room<'a, T = u8> {
    start: Raw<'a, T>,
    len: usize,
}

argument!(['a, T, To, N: TryInto<usize>] Room<'a, T> = |start: *mut To, len: N| Room {
    start: Raw(start.cast(), PhantomData),
    len: len.try_into().map_err(|_| INVALID)?,
});

impl<'a, T> From<&'a mut [T]> for Room<'a, T> {
    fn from(array: &'a mut [T]) -> Self {
        Self { start: Raw(array.as_mut_ptr(), PhantomData), len: array.len() }
    }
}

impl<T: Copy> Room<'_, T> {
    #[inline(always)]
    pub fn as_ptr(&self) -> *mut T {
        self.start.0
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// How many there is room for. Null is refused, unless that is none.
    #[inline(always)]
    pub fn capacity(&self) -> Result<usize> {
        if self.start.is_null() {
            selvedge_process::cold_path();
            require(self.len == 0, FI_EINVAL)?;
        }
        Ok(self.len)
    }

    /// Copies in as many of `items` as fit from `index` on, and counts them.
    pub fn put(&self, index: usize, items: &[T]) -> usize {
        let count = items.len().min(self.capacity().unwrap_or(0).saturating_sub(index));
        let (from, to) = (items.as_ptr().cast::<u8>(), self.as_ptr().wrapping_add(index));
        // SAFETY: the type's rule, and `count` is 0 unless the places are within it.
        unsafe { from.copy_to(to.cast(), count * size_of::<T>()) };
        count
    }
}

impl<T: Zeroed> Room<'_, T> {
    /// For the engine to fill. More than 16 million places are never needed.
    #[inline(always)]
    pub fn target(&self) -> Result<Target<'_>> {
        let len = self.capacity()?.min(1 << 24) * size_of::<T>();
        // SAFETY: the type's rule.
        Ok(unsafe { Target::from_raw(self.as_ptr().cast(), len) })
    }
}

impl Room<'_> {
    /// Copies as much of `text` as fits, with a terminator.
    pub fn put_text(&self, text: &str) -> *mut c_char {
        let len = text.len().min(self.len.saturating_sub(1));
        self.put(self.put(0, &text.as_bytes()[..len]), &[0]);
        self.as_ptr().cast()
    }

    /// The `err_data` and `err_data_size` of an error entry. The data goes here if the program has
    /// offered a buffer, or else into `lent`, which lasts until the next error is read.
    pub fn put_or_lend(&self, data: &[u8], lent: &mut Vec<u8>) -> (*mut c_void, usize) {
        // A program that reuses its entry offers what we lent it last time.
        if self.len > 0 && !self.start.is_null() && self.as_ptr() != lent.as_mut_ptr() {
            return (self.as_ptr().cast(), self.put(0, data));
        }
        if data.is_empty() {
            return (null_mut(), 0);
        }
        data.clone_into(lent);
        (lent.as_mut_ptr().cast(), data.len())
    }
}

/// Null or a buffer, and a pointer to its size, which the call sets to the size that it needs.
pub struct Reply<'a>(Room<'a>, Out<'a, usize>);

argument!(['a, To] Reply<'a> = |start: *mut To, size: *mut usize| {
    // SAFETY: the type's rule.
    let len = if start.is_null() { 0 } else { *unsafe { size.as_ref() }.ok_or(INVALID)? };
    Reply(Room { start: Raw(start.cast(), PhantomData), len }, Out(Raw(size, PhantomData)))
});

impl Reply<'_> {
    /// Copies as much as fits, and says whether all did.
    pub fn put_some(&self, bytes: &[u8]) -> Result<bool> {
        self.1.put(bytes.len()).map(|()| self.0.put(0, bytes) == bytes.len())
    }

    pub fn put(&self, bytes: &[u8]) -> Result {
        require(self.put_some(bytes)?, FI_ETOOSMALL)
    }

    pub fn put_text(&self, text: &str) -> Result<*mut c_char> {
        self.1.put(text.len() + 1).map(|()| self.0.put_text(text))
    }
}

/// A structure of which an older caller has only the first `len` bytes. The rest reads as zero.
///
/// # Safety
/// `start` is null, which reads as all zero, or valid for `len` bytes.
pub unsafe fn prefix<T: Zeroed>(start: *const T, len: usize) -> T {
    let mut value = T::ZERO;
    if !start.is_null() {
        // SAFETY: the caller's promise, and no more than `value` holds.
        unsafe { (&raw mut value).cast::<u8>().copy_from(start.cast(), len.min(size_of::<T>())) };
    }
    value
}

/// Prepares to fill an error entry of which the program has the first `len` bytes. Gives a function
/// that fills it, and the buffer that `offered` finds in it.
///
/// # Safety
/// `entry` is null or valid for `len` bytes, and the buffer keeps the rule of a [`Room`].
pub unsafe fn error_entry<'a, T: Zeroed + 'a>(
    entry: Raw<'a, T>,
    len: usize,
    offered: fn(T) -> (*mut c_void, usize),
) -> Result<(impl Fn(T) + 'a, Room<'a>)> {
    require(!entry.is_null() && len <= size_of::<T>(), FI_EINVAL)?;
    // SAFETY: the caller's promise, and no more is copied than a `T` holds.
    unsafe {
        let (start, room) = offered(prefix(entry.0, len));
        let fill = move |value: T| entry.0.cast::<u8>().copy_from((&raw const value).cast(), len);
        Ok((fill, Room { start: Raw(start.cast(), PhantomData), len: room }))
    }
}
