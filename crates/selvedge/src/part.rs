//! A range of a buffer as memory of its own.

use std::ops::{Bound, Range, RangeBounds};

use selvedge_engine::{self as engine, Buffer};

use crate::error::During;
use crate::memory::sealed::Lend;
use crate::{Memory, MemoryMut, Result};

/// A buffer of which an operation uses only one range.
///
/// ```
/// # fn main() -> selvedge::Result<()> {
/// let part = selvedge::Part::new(b"header and body".to_vec(), 11..)?;
/// assert_eq!(part.as_ref(), b"body");
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct Part<B> {
    whole: B,
    range: Range<usize>,
}

impl<B: Memory> Part<B> {
    /// It fails with [`crate::ErrorKind::InvalidInput`] unless `range` lies within `whole`.
    pub fn new(mut whole: B, range: impl RangeBounds<usize>) -> Result<Self> {
        // SAFETY: only the length is used.
        let len = unsafe { B::lend(&raw mut whole) }.len();
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => len,
        };
        let part = (start <= end && end <= len).then_some(Self { whole, range: start..end });
        part.ok_or(engine::Error::Lengths).during("take a part that is not within its buffer")
    }

    /// Gives the whole buffer back.
    pub fn into_inner(self) -> B {
        self.whole
    }
}

impl<B: AsRef<[u8]>> AsRef<[u8]> for Part<B> {
    fn as_ref(&self) -> &[u8] {
        &self.whole.as_ref()[self.range.clone()]
    }
}

// SAFETY: the bytes are some of the whole's, which nothing can reach while it is in here.
unsafe impl<B: Memory> Lend for Part<B> {
    const IS_INLINE: bool = B::IS_INLINE;

    #[inline]
    unsafe fn lend(this: *mut Self) -> Buffer {
        // SAFETY: the caller's promise.
        let (mut whole, range) =
            unsafe { (B::lend(&raw mut (*this).whole), (*this).range.clone()) };
        whole.split_to(range.start);
        whole.split_to(range.len())
    }
}

impl<B: Memory> Memory for Part<B> {}
#[diagnostic::do_not_recommend]
impl<B: MemoryMut> MemoryMut for Part<B> {}
