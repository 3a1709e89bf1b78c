//! Bytes that the engine holds for a while, in memory that is used again and again.

use std::ops::{Deref, DerefMut};

use selvedge_memory::{Buffer, Source, Target};
use selvedge_process::reserve;

use crate::{Error, Result};

const INLINE: usize = 38;
/// What one pool keeps for reuse.
const MOST_KEPT: usize = 8 << 20;

/// How a call fails for lack of memory.
pub const NO_MEMORY: Error = Error::System(selvedge_ffi::FI_ENOMEM);

/// Whether there is memory for one more entry. A slab has no way to fail, so we try its next size first.
#[inline]
pub fn can_grow<T>(slab: &slab::Slab<T>) -> bool {
    slab.len() < slab.capacity() || slab.len() < 64 || {
        let mut trial = Vec::<(T, usize)>::new();
        std::hint::black_box(&mut trial).try_reserve_exact(2 * slab.capacity()).is_ok()
    }
}

/// Memory that is held while unexpected messages are being stored, and let go when there is no more for
/// them. The log and other small needs, which cannot fail gently, then have it.
#[derive(Default)]
pub(crate) struct MemoryReserve(Vec<u8>);

impl MemoryReserve {
    /// Whether it is held, now or already. It is never touched, so it takes up no pages.
    #[inline]
    pub fn hold(&mut self) -> bool {
        self.0.capacity() > 0 || self.0.try_reserve_exact(120 << 10).is_ok()
    }

    pub fn let_go(&mut self) {
        self.0 = Vec::new();
    }
}

/// Its content is whatever the memory last held, until it is written.
#[derive(Debug)]
pub(crate) enum Bytes {
    Inline(u8, [u8; INLINE]),
    Heap(usize, Box<[u8]>),
}

impl Default for Bytes {
    #[inline]
    fn default() -> Self {
        Self::Inline(0, [0; INLINE])
    }
}

impl Bytes {
    pub fn truncate(&mut self, most: usize) {
        match self {
            Self::Inline(len, _) => *len = most.min(usize::from(*len)) as u8,
            Self::Heap(len, _) => *len = most.min(*len),
        }
    }
}

impl Deref for Bytes {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Inline(len, memory) => &memory[..usize::from(*len)],
            Self::Heap(len, memory) => &memory[..*len],
        }
    }
}

impl DerefMut for Bytes {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Inline(len, memory) => &mut memory[..usize::from(*len)],
            Self::Heap(len, memory) => &mut memory[..*len],
        }
    }
}

/// Memory for reuse, in sizes that are at most an eighth larger than what was asked for.
#[derive(Default)]
pub(crate) struct BufferPool {
    classes: Vec<Vec<Box<[u8]>>>,
    kept: usize,
}

/// The class for more than [`INLINE`] bytes, and its size.
#[inline(always)]
fn class_of(len: usize) -> (usize, usize) {
    let shift = (len - 1).ilog2() as usize - 3;
    let steps = ((len - 1) >> shift) + 1;
    (8 * shift + steps - 25, steps << shift)
}

#[cold]
fn allocate(size: usize) -> Option<Box<[u8]>> {
    let mut memory = Vec::new();
    (memory.try_reserve_exact(size).is_ok() && !reserve::holds(memory.as_ptr())).then_some(())?;
    memory.resize(size, 0);
    Some(memory.into())
}

impl BufferPool {
    #[inline(always)]
    pub fn take(&mut self, len: usize) -> Result<Bytes> {
        match len {
            ..=INLINE => Ok(Bytes::Inline(len as u8, [0; INLINE])),
            _ => self.take_memory(len).map(|memory| Bytes::Heap(len, memory)),
        }
    }

    #[inline(always)]
    pub fn copy_of(&mut self, source: Source<'_>) -> Result<Bytes> {
        let mut bytes = self.take(source.len())?;
        Target::from(&mut bytes[..]).copy_from(source);
        Ok(bytes)
    }

    /// At least `len` bytes, which is more than fit inline.
    #[inline(always)]
    pub fn take_memory(&mut self, len: usize) -> Result<Box<[u8]>> {
        let (class, size) = class_of(len);
        if let Some(memory) = self.classes.get_mut(class).and_then(Vec::pop) {
            self.kept -= size;
            return Ok(memory);
        }
        allocate(size).ok_or(NO_MEMORY)
    }

    pub fn zeroes(&mut self, len: usize) -> Result<Bytes> {
        let mut bytes = self.take(len)?;
        bytes.fill(0);
        Ok(bytes)
    }

    /// `lead`, and then all of `body`.
    pub fn copy_behind(&mut self, lead: &[u8], body: &Buffer) -> Result<Bytes> {
        let mut bytes = self.take(lead.len() + body.len())?;
        let (front, back) = bytes.split_at_mut(lead.len());
        front.copy_from_slice(lead);
        crate::staging::read(body, 0, back.into())?;
        Ok(bytes)
    }

    /// `pieces`, one after another. They are short, like any other allocation that must not fail.
    pub fn join(&mut self, pieces: &[&[u8]]) -> Bytes {
        let Ok(mut bytes) = self.take(pieces.iter().map(|piece| piece.len()).sum()) else {
            let joined = pieces.concat();
            return Bytes::Heap(joined.len(), joined.into());
        };
        pieces.iter().fold(0, |at, piece| {
            bytes[at..][..piece.len()].copy_from_slice(piece);
            at + piece.len()
        });
        bytes
    }

    #[inline(always)]
    pub fn give(&mut self, bytes: Bytes) {
        if let Bytes::Heap(_, memory) = bytes {
            self.keep(memory);
        }
    }

    #[inline(always)]
    pub fn keep(&mut self, memory: Box<[u8]>) {
        let (class, size) = class_of(memory.len());
        match self.classes.get_mut(class).filter(|spares| spares.len() < spares.capacity()) {
            Some(spares) if size == memory.len() && self.kept + size <= MOST_KEPT => {
                self.kept += size;
                spares.push(memory);
            }
            _ => self.make_room_to_keep(memory),
        }
    }

    #[cold]
    fn make_room_to_keep(&mut self, memory: Box<[u8]>) {
        let (class, size) = class_of(memory.len());
        if self.kept + size > MOST_KEPT {
            // Sizes that the program no longer uses must not keep out the ones that it does.
            let fullest = self.classes.iter_mut().enumerate().filter(|(other, _)| *other != class);
            let bytes_in =
                |spares: &Vec<Box<[u8]>>| spares.first().map_or(0, |m| m.len() * spares.len());
            let Some((_, spares)) = fullest.max_by_key(|(_, spares)| bytes_in(spares)) else {
                return;
            };
            self.kept -= bytes_in(spares);
            *spares = Vec::new();
        }
        if self.kept + size <= MOST_KEPT && size == memory.len() {
            let missing = (class + 1).saturating_sub(self.classes.len());
            if self.classes.try_reserve(missing).is_ok() {
                self.classes.resize_with(self.classes.len() + missing, Vec::new);
                if self.classes[class].try_reserve(1).is_ok() {
                    self.kept += size;
                    self.classes[class].push(memory);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_is_close_to_the_length_and_in_its_own_class() {
        for len in INLINE + 1..70_000 {
            let (class, size) = class_of(len);
            assert!(len <= size && size <= len + len / 8 + 1);
            assert_eq!(class_of(size), (class, size));
            assert_eq!(class_of(size + 1).0, class + 1);
        }
    }
}
