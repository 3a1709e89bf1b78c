//! Borrowed runs of bytes that may change under us, and the copy between them.

use std::marker::PhantomData;
use std::ptr;

/// Bytes that can be read for `'a`.
#[derive(Clone, Copy, Debug)]
pub struct Source<'a> {
    start: *const u8,
    len: usize,
    borrow: PhantomData<&'a [u8]>,
}

/// Bytes that can be written for `'a`.
#[derive(Clone, Copy, Debug)]
pub struct Target<'a> {
    start: *mut u8,
    len: usize,
    borrow: PhantomData<&'a mut [u8]>,
}

macro_rules! view {
    ($view:ident, $pointer:ty) => {
        impl $view<'_> {
            /// No bytes.
            pub const EMPTY: Self = Self { start: ptr::null_mut(), len: 0, borrow: PhantomData };

            /// # Safety
            /// The `len` bytes at `start` allow this view's kind of access for its lifetime.
            #[inline(always)]
            pub const unsafe fn from_raw(start: $pointer, len: usize) -> Self {
                Self { start, len, borrow: PhantomData }
            }

            /// The first byte's address.
            #[inline(always)]
            pub fn as_ptr(self) -> $pointer {
                self.start
            }

            /// How many bytes there are.
            #[inline(always)]
            pub fn len(self) -> usize {
                self.len
            }

            /// Whether there are none.
            #[inline(always)]
            pub fn is_empty(self) -> bool {
                self.len == 0
            }

            /// At most the first `count` bytes.
            #[inline(always)]
            pub fn take(self, count: usize) -> Self {
                Self { len: self.len.min(count), ..self }
            }

            /// What is left after `count` bytes.
            #[inline(always)]
            pub fn skip(self, count: usize) -> Self {
                let count = count.min(self.len);
                Self { start: self.start.wrapping_add(count), len: self.len - count, ..self }
            }
        }
    };
}

view!(Source, *const u8);
view!(Target, *mut u8);

impl<'a> From<&'a [u8]> for Source<'a> {
    #[inline(always)]
    fn from(bytes: &'a [u8]) -> Self {
        Self { start: bytes.as_ptr(), len: bytes.len(), borrow: PhantomData }
    }
}

impl<'a> From<&'a mut [u8]> for Target<'a> {
    #[inline(always)]
    fn from(bytes: &'a mut [u8]) -> Self {
        Self { start: bytes.as_mut_ptr(), len: bytes.len(), borrow: PhantomData }
    }
}

impl Source<'_> {
    /// A copy of the first `N` bytes, if there are as many.
    #[inline(always)]
    pub fn first<const N: usize>(self) -> Option<[u8; N]> {
        // SAFETY: the source has that many.
        let bytes = (self.len >= N).then(|| unsafe { self.start.cast::<[u8; N]>().read() });
        // The compiler may not read them again: they could have changed.
        std::sync::atomic::compiler_fence(std::sync::atomic::Ordering::SeqCst);
        bytes
    }

    /// The word whose first bytes are these, up to 8 of them, and whose others are zero.
    #[inline(always)]
    pub fn to_word(self) -> u64 {
        if let Some(whole) = self.first() {
            return u64::from_ne_bytes(whole);
        }
        let mut bytes = [0; 8];
        Target::from(&mut bytes[..]).copy_from(self);
        u64::from_ne_bytes(bytes)
    }
}

impl<'a> Target<'a> {
    /// The same bytes, for reading.
    #[inline(always)]
    pub fn as_source(self) -> Source<'a> {
        Source { start: self.start, len: self.len, borrow: PhantomData }
    }

    /// Copies as many bytes as both sides have, and returns how many.
    #[inline(always)]
    pub fn copy_from(self, source: Source<'_>) -> usize {
        let count = self.len.min(source.len);
        let (from, to) = (source.start, self.start);
        // SAFETY: both views are valid for `count` bytes, and every branch allows them to overlap.
        // A call to `memmove` would cost a short message as much as the rest of its send.
        unsafe {
            match count {
                8..=16 => copy_ends::<u64>(from, to, count),
                17..=32 => copy_ends::<u128>(from, to, count),
                33.. => {
                    selvedge_process::cold_path();
                    match count {
                        ..=BY_VECTORS => ptr::copy(from, to, count),
                        _ => copy_long(from, to, count),
                    }
                }
                4..=7 => copy_ends::<u32>(from, to, count),
                2..=3 => copy_ends::<u16>(from, to, count),
                1 => to.write(from.read()),
                0 => {}
            }
        }
        count
    }

    /// [`Target::copy_from`], with no call for up to 160 bytes, which it writes from the end. The two must not overlap.
    #[inline(always)]
    pub fn copy_short(self, source: Source<'_>) -> usize {
        let count @ 33..=160 = self.len.min(source.len) else { return self.copy_from(source) };
        let copy_block = |at: usize| {
            // SAFETY: both views are valid for `count` bytes, and no block goes beyond them.
            unsafe {
                let block = source.start.add(at).cast::<[u128; 2]>().read_unaligned();
                self.start.add(at).cast::<[u128; 2]>().write_unaligned(block);
            }
        };
        copy_block(count - 32);
        if count > 64 {
            copy_block(96.min(count - 32));
            copy_block(64.min(count - 32));
            copy_block(32);
        }
        copy_block(0);
        count
    }

    /// [`Target::copy_from`], for memory that another process or a device may be using meanwhile. The
    /// two must not overlap.
    pub fn copy_volatile_from(self, source: Source<'_>) -> usize {
        #[repr(C, packed)]
        struct Unaligned(u64);

        let count = self.len.min(source.len);
        let (from, to) = (source.start.cast::<Unaligned>(), self.start.cast::<Unaligned>());
        // SAFETY: both views are valid for `count` bytes.
        unsafe {
            (0..count / 8).for_each(|at| to.add(at).write_volatile(from.add(at).read_volatile()));
            for at in count & !7..count {
                self.start.add(at).write_volatile(source.start.add(at).read_volatile());
            }
        }
        count
    }

    /// Writes `words` at the start, if they fit.
    #[inline(always)]
    pub fn put_words<const N: usize>(self, words: [u64; N]) {
        if self.len >= 8 * N {
            // SAFETY: the target has room for all of them.
            unsafe { self.start.cast::<[u64; N]>().write_unaligned(words) };
        }
    }

    /// Copies from each of `sources` in turn until this is full, and returns how many bytes.
    #[inline(always)]
    pub fn gather(self, sources: &[Source<'_>]) -> usize {
        match sources {
            [only] => self.copy_from(*only),
            _ => sources.iter().fold(0, |done, &source| done + self.skip(done).copy_from(source)),
        }
    }
}

/// glibc copies up to this many bytes with vector registers, and may use a string instruction for more.
const BY_VECTORS: usize = 2048;

/// On Zen 3 the string instruction is 30 times slower when its target is under 32 bytes ahead of its source
/// within a page. That is how a buffer from `malloc` lies to one that starts a page.
///
/// # Safety
/// Both pointers are valid for `count` bytes.
#[inline(never)]
unsafe fn copy_long(from: *const u8, to: *mut u8, count: usize) {
    let lead = to.addr().wrapping_sub(from.addr());
    // SAFETY: the caller's promise. A target that starts within its source is copied at one go.
    unsafe {
        if !(1..32).contains(&(lead % 4096)) || lead < count {
            return ptr::copy(from, to, count);
        }
        for at in (0..count).step_by(BY_VECTORS) {
            ptr::copy(from.add(at), to.add(at), BY_VECTORS.min(count - at));
        }
    }
}

/// Copies a first and a last `T`, which between them cover `count` bytes.
///
/// # Safety
/// Both pointers are valid for `count` bytes, which is between one and two `T`s.
#[inline(always)]
unsafe fn copy_ends<T>(from: *const u8, to: *mut u8, count: usize) {
    let last = count - size_of::<T>();
    // SAFETY: the caller's promise.
    unsafe {
        let ends = (from.cast::<T>().read_unaligned(), from.add(last).cast::<T>().read_unaligned());
        to.cast::<T>().write_unaligned(ends.0);
        to.add(last).cast::<T>().write_unaligned(ends.1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_run_is_copied_exactly_at_any_distance() {
        let before: Vec<u8> = (0..30_000_u32).map(|at| (at % 251) as u8).collect();
        for to in [0, 16, 4096, 8192, 8208, 12_304, 16_385, 16_415, 16_416] {
            let (mut memory, mut expected) = (before.clone(), before.clone());
            expected.copy_within(8192..8192 + 7001, to);
            let whole = Target::from(&mut memory[..]);
            assert_eq!(whole.skip(to).copy_from(whole.as_source().skip(8192).take(7001)), 7001);
            assert!(memory == expected, "to {to}");
        }
    }

    #[test]
    fn every_short_length_is_copied_exactly() {
        let from: Vec<u8> = (1..=170).collect();
        for len in 0..170 {
            let (mut to, mut volatile, source) = ([0; 170], [0; 170], Source::from(&from[..len]));
            assert_eq!(Target::from(&mut to[..]).copy_from(source), len);
            assert_eq!(to[..len], from[..len]);
            assert!(to[len..].iter().all(|&byte| byte == 0));
            assert_eq!(Target::from(&mut volatile[..]).copy_volatile_from(source), len);
            assert_eq!(volatile, to);
            let mut short = [0; 170];
            assert_eq!((Target::from(&mut short[..]).copy_short(source), short), (len, to));
        }
    }
}
