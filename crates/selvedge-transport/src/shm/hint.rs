//! Guesses at which cache lines a payload will take. They are only ever prefetched.

use selvedge_memory::{Source, prefetch, prefetch_for_write};

use super::ring::LINE;

/// The processor fetches a longer piece ahead by itself.
pub(super) const LONGEST_HINTED: usize = 512;

/// Some lines in a row.
#[derive(Clone, Copy, Default)]
pub(super) struct Hint {
    start: usize,
    count: usize,
}

impl Hint {
    /// The `more` further cells of a run, from its `second`.
    #[inline(always)]
    pub fn of_run(second: Option<*const u8>, more: u32) -> Self {
        second.map_or_else(Self::default, |it| Self { start: it.addr(), count: more as usize })
    }

    /// The lines of a piece's first page.
    #[inline(always)]
    pub fn start_of(piece: Source<'_>) -> Self {
        Self { start: piece.as_ptr().addr(), count: piece.len().min(4096).div_ceil(LINE as usize) }
    }

    /// Those of the pool's next piece, if it is as long as this one. There are none for a long piece.
    #[inline(always)]
    pub fn after(piece: Source<'_>) -> Self {
        Self::start_of(piece.take(if piece.len() <= LONGEST_HINTED { piece.len() } else { 0 }))
            .later(1)
    }

    /// The same, so many `pieces` further on.
    #[inline(always)]
    pub fn later(self, pieces: u32) -> Self {
        Self { start: self.start + (LINE * pieces) as usize * self.count, ..self }
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    #[inline(always)]
    pub fn clear(&mut self) {
        self.count = 0;
    }

    #[inline(always)]
    pub fn fetch(self) {
        self.lines().for_each(prefetch);
    }

    /// Starts to take them out of the other core's cache.
    #[inline(always)]
    pub fn claim(self) {
        self.lines().for_each(prefetch_for_write);
    }

    #[inline(always)]
    fn lines(self) -> impl Iterator<Item = *const u8> {
        (0..self.count)
            .map(move |line| std::ptr::without_provenance(self.start + line * LINE as usize))
    }
}
