//! The usual buffer, in two words.

use crate::{Buffer, Source, Target};

/// A [`Buffer`] that is one piece of host memory.
#[derive(Clone, Copy, Debug)]
pub struct Run {
    address: usize,
    len: usize,
}

impl Run {
    /// No bytes.
    pub const EMPTY: Self = Self { address: 0, len: 0 };

    /// # Safety
    /// As for [`Buffer::new`], and the memory is the host's.
    #[inline(always)]
    pub unsafe fn new(start: *const u8, len: usize) -> Self {
        Self { address: start.expose_provenance(), len }
    }

    /// Shows `take` the run that `buffer` is, if it is one. If `take` says that it has kept the run,
    /// `buffer` is emptied.
    #[inline(always)]
    pub fn offer(buffer: &mut Buffer, take: impl FnOnce(Self) -> bool) -> bool {
        let run = Self { address: buffer.address(), len: buffer.len() };
        let is_taken = buffer.as_source().is_some() && take(run);
        if is_taken {
            *buffer = Buffer::default();
        }
        is_taken
    }

    /// Takes the first `len` bytes off `buffer`, if that is a run and has so many.
    #[inline]
    pub fn split_from(buffer: &mut Buffer, len: usize) -> Option<Self> {
        let whole = Self { address: buffer.address(), len: buffer.as_source()?.len() };
        (len <= whole.len).then(|| {
            *buffer = whole.skip(len).into();
            Self { len, ..whole }
        })
    }

    /// The first byte's address.
    #[inline(always)]
    pub fn address(&self) -> usize {
        self.address
    }

    /// What is left after `count` bytes.
    #[inline(always)]
    pub fn skip(self, count: usize) -> Self {
        let count = count.min(self.len);
        Self { address: self.address + count, len: self.len - count }
    }

    /// For reading.
    #[inline(always)]
    pub fn source(&self) -> Source<'_> {
        // SAFETY: the promise made when it was built.
        unsafe { Source::from_raw(std::ptr::with_exposed_provenance(self.address), self.len) }
    }

    /// For writing.
    #[inline(always)]
    pub fn target(&self) -> Target<'_> {
        // SAFETY: the promise made when it was built.
        unsafe { Target::from_raw(std::ptr::with_exposed_provenance_mut(self.address), self.len) }
    }
}

impl From<Run> for Buffer {
    #[inline(always)]
    fn from(run: Run) -> Self {
        // SAFETY: the promise made when the run was built.
        unsafe { Self::new(std::ptr::with_exposed_provenance(run.address), run.len) }
    }
}
