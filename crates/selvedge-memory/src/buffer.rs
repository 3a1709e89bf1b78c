//! The memory that an operation reads or fills, kept until the operation ends.

use std::marker::PhantomData;
use std::ops::Deref;

use crate::{Source, Target};

/// The most pieces that one buffer can have.
pub const MAX_SEGMENTS: usize = 4;

/// One piece of a [`Buffer`], laid out like `struct iovec`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Segment {
    /// The first byte's address.
    pub address: usize,
    /// The length in bytes.
    pub len: usize,
}

impl Segment {
    /// Set in the address of GPU memory. No host address has it, so the CPU faults on such an address
    /// and the kernel refuses it. Only `selvedge-gpu` can reach the bytes.
    pub const DEVICE: usize = 1 << 63;

    /// The bits of a device address that are the program's own. `selvedge-gpu` uses the rest.
    pub const DEVICE_ADDRESS_BITS: u32 = 48;

    /// Whether the piece is in GPU memory.
    #[inline(always)]
    pub fn is_device(&self) -> bool {
        self.address & Self::DEVICE != 0
    }
}

/// Up to [`MAX_SEGMENTS`] pieces of someone else's memory, treated as one run of bytes.
///
/// It is the right to touch that memory, and safe code can only borrow it or move it:
///
/// ```compile_fail
/// fn keep(buffer: &selvedge_memory::Buffer) -> selvedge_memory::Buffer {
///     *buffer.slice(0, 1)
/// }
/// ```
#[derive(Debug, Default)]
pub struct Buffer {
    /// Empty pieces come last.
    segments: [Segment; MAX_SEGMENTS],
    len: usize,
}

/// Part of a [`Buffer`], or other memory that is borrowed, to be used as one.
pub struct Slice<'a>(Buffer, PhantomData<&'a Buffer>);

impl Deref for Slice<'_> {
    type Target = Buffer;

    #[inline(always)]
    fn deref(&self) -> &Buffer {
        &self.0
    }
}

impl<'a> From<Target<'a>> for Slice<'a> {
    fn from(target: Target<'a>) -> Self {
        // SAFETY: the buffer is only ever lent, and for no longer than the target lives.
        Self(unsafe { Buffer::new(target.as_ptr(), target.len()) }, PhantomData)
    }
}

impl Buffer {
    /// # Safety
    /// The memory stays valid, for writing too if the buffer is to be filled, until the operation
    /// that is given it has completed or its endpoint or region has closed.
    #[inline(always)]
    pub unsafe fn new(start: *const u8, len: usize) -> Self {
        let mut segments = [Segment::default(); MAX_SEGMENTS];
        segments[0] = Segment { address: start.expose_provenance(), len };
        Self { segments, len }
    }

    /// `None` if there are too many pieces, or their lengths overflow.
    ///
    /// # Safety
    /// As for [`Buffer::new`], for each piece.
    #[inline(always)]
    pub unsafe fn from_segments(segments: impl IntoIterator<Item = Segment>) -> Option<Self> {
        let mut pieces = segments.into_iter().filter(|piece| piece.len > 0);
        // With no index that varies, the pieces stay in registers. A copy through the stack would stall.
        let segments: [_; MAX_SEGMENTS] = std::array::from_fn(
            #[inline(always)]
            |_| pieces.next().unwrap_or_default(),
        );
        let len = segments.iter().try_fold(0, |len, piece| piece.len.checked_add(len))?;
        pieces.next().is_none().then_some(Self { segments, len })
    }

    /// A second buffer for the same memory.
    ///
    /// # Safety
    /// As for [`Buffer::new`].
    #[inline(always)]
    pub unsafe fn duplicate(&self) -> Self {
        Self { ..*self }
    }

    /// The total length in bytes.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no bytes.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The pieces that hold bytes.
    #[inline]
    pub fn segments(&self) -> &[Segment] {
        &self.segments[..self.segments.iter().take_while(|piece| piece.len > 0).count()]
    }

    /// The first piece's address.
    #[inline(always)]
    pub fn address(&self) -> usize {
        self.segments[0].address
    }

    /// The first piece's address as the program knows it, in whichever kind of memory.
    #[inline]
    pub fn unmarked_address(&self) -> usize {
        let marks =
            if self.segments[0].is_device() { !0 << Segment::DEVICE_ADDRESS_BITS } else { 0 };
        self.address() & !marks
    }

    /// Whether all the bytes lie in one piece.
    #[inline(always)]
    pub fn is_contiguous(&self) -> bool {
        self.segments[0].len == self.len
    }

    /// Whether any piece is in GPU memory, so that none of the views below may be used.
    #[inline(always)]
    pub fn has_device_memory(&self) -> bool {
        self.segments.iter().fold(0, |all, piece| all | piece.address) & Segment::DEVICE != 0
    }

    /// For reading: all the bytes, if they lie in one piece of host memory.
    #[inline(always)]
    pub fn as_source(&self) -> Option<Source<'_>> {
        let start = std::ptr::with_exposed_provenance(self.address());
        // SAFETY: the promise made when the buffer was built.
        (self.is_contiguous() & !self.segments[0].is_device())
            .then(|| unsafe { Source::from_raw(start, self.len) })
    }

    /// For writing: the first `len` bytes, if they lie in one piece of host memory.
    #[inline(always)]
    pub fn first_target(&self, len: usize) -> Option<Target<'_>> {
        let start = std::ptr::with_exposed_provenance_mut(self.address());
        // SAFETY: the promise made when the buffer was built.
        ((len <= self.segments[0].len) & !self.segments[0].is_device())
            .then(|| unsafe { Target::from_raw(start, len) })
    }

    /// At most `len` bytes, from `offset` on.
    #[inline]
    pub fn slice(&self, offset: usize, len: usize) -> Slice<'_> {
        Slice(self.part(offset, len), PhantomData)
    }

    /// Takes off the first `len` bytes, or all if there are fewer.
    pub fn split_to(&mut self, len: usize) -> Self {
        let first = self.part(0, len);
        *self = self.part(len, usize::MAX);
        first
    }

    #[inline]
    fn part(&self, offset: usize, len: usize) -> Self {
        if !self.is_contiguous() {
            return self.slice_pieces(offset, len);
        }
        let mut slice = Self { len: len.min(self.len.saturating_sub(offset)), ..Self::default() };
        slice.segments[0] =
            Segment { address: self.address().wrapping_add(offset), len: slice.len };
        slice
    }

    fn slice_pieces(&self, mut offset: usize, len: usize) -> Self {
        let mut slice = Self::default();
        let mut count = 0;
        for piece in self.segments() {
            let skipped = offset.min(piece.len);
            offset -= skipped;
            let taken = (piece.len - skipped).min(len - slice.len);
            slice.segments[count] = Segment { address: piece.address + skipped, len: taken };
            slice.len += taken;
            count += usize::from(taken > 0);
            if slice.len == len {
                break;
            }
        }
        slice
    }

    /// The bytes from `offset` to the end of the piece that holds it.
    #[inline(always)]
    fn run_at(&self, mut offset: usize) -> Segment {
        for piece in &self.segments {
            if offset < piece.len {
                return Segment { address: piece.address + offset, len: piece.len - offset };
            }
            offset -= piece.len;
        }
        Segment::default()
    }

    /// For reading: the bytes from `offset` to the end of the piece that holds it.
    #[inline(always)]
    pub fn source_at(&self, offset: usize) -> Source<'_> {
        let run = self.run_at(offset);
        // SAFETY: the promise made when the buffer was built.
        unsafe { Source::from_raw(std::ptr::with_exposed_provenance(run.address), run.len) }
    }

    /// For writing: the bytes from `offset` to the end of the piece that holds it.
    #[inline(always)]
    pub fn target_at(&self, offset: usize) -> Target<'_> {
        let run = self.run_at(offset);
        // SAFETY: the promise made when the buffer was built.
        unsafe { Target::from_raw(std::ptr::with_exposed_provenance_mut(run.address), run.len) }
    }

    /// For reading: at most `len` bytes from `offset` on, as pieces, of which the last may be empty.
    #[inline]
    pub fn sources(&self, offset: usize, len: usize) -> [Source<'_>; MAX_SEGMENTS] {
        let mut done = 0;
        std::array::from_fn(|_| {
            let source = self.source_at(offset + done).take(len - done);
            done += source.len();
            source
        })
    }

    /// Copies the bytes from `offset` on into `target`, and returns how many there were room for.
    #[inline]
    pub fn read(&self, offset: usize, target: Target<'_>) -> usize {
        let mut done = 0;
        while done < target.len() && offset + done < self.len {
            done += target.skip(done).copy_from(self.source_at(offset + done));
        }
        done
    }

    /// Copies `source` in at `offset`, and returns how many bytes there were room for.
    #[inline]
    pub fn write(&self, offset: usize, source: Source<'_>) -> usize {
        let mut done = 0;
        while done < source.len() && offset + done < self.len {
            done += self.target_at(offset + done).copy_from(source.skip(done));
        }
        done
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_slice_of_a_scattered_buffer_reads_like_a_flat_one() {
        let memory: Vec<u8> = (0..40).collect();
        let pieces = [(30, 5), (9, 0), (0, 7), (20, 1), (10, 4)];
        let flat: Vec<u8> =
            pieces.iter().flat_map(|&(at, len)| memory[at..][..len].to_vec()).collect();
        let base = memory.as_ptr().expose_provenance();
        // SAFETY: `memory` outlives the buffer, which is only read.
        let buffer = unsafe {
            Buffer::from_segments(pieces.map(|(at, len)| Segment { address: base + at, len }))
        }
        .unwrap();
        for offset in 0..=flat.len() {
            for len in 0..=flat.len() + 1 {
                let expected = &flat[offset..flat.len().min(offset + len)];
                let mut copy = [0; 32];
                let count = buffer.slice(offset, len).read(0, copy.as_mut_slice().into());
                assert_eq!(&copy[..count], expected);
                let count = Target::from(&mut copy[..]).gather(&buffer.sources(offset, len));
                assert_eq!(&copy[..count], expected);
            }
        }
    }
}
