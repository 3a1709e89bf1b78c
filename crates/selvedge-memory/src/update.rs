//! Changing one word so that no other thread or process can slip in between.

use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};

use crate::{Source, Target};

impl Target<'_> {
    /// If this is an aligned word of up to 8 bytes, lets `change` rewrite it and returns true.
    /// `change` may be called again with a newer value. A word that it leaves alone is not written.
    #[inline(always)]
    pub fn update(self, mut change: impl FnMut(&mut [u8])) -> bool {
        macro_rules! update {
            ($atomic:ty, $word:ty) => {{
                // SAFETY: the target is valid and aligned for this word.
                let word = unsafe { <$atomic>::from_ptr(self.as_ptr().cast()) };
                let _ = word.fetch_update(AcqRel, Acquire, |old| {
                    let mut bytes = old.to_ne_bytes();
                    change(&mut bytes);
                    Some(<$word>::from_ne_bytes(bytes)).filter(|&new| new != old)
                });
            }};
        }
        match self.len() {
            len if self.as_ptr().addr() & len.wrapping_sub(1) != 0 => return false,
            1 => update!(AtomicU8, u8),
            2 => update!(AtomicU16, u16),
            4 => update!(AtomicU32, u32),
            8 => update!(AtomicU64, u64),
            _ => return false,
        }
        true
    }

    /// [`Target::update`] for each whole word of 8 bytes, if it starts with one. It puts their old values in `old`, and
    /// returns how many bytes that was.
    ///
    /// `change` is given a copy of many words at once, and their offset. Only one that has changed since is given again.
    pub fn update_words(self, old: &mut [u8], change: impl Fn(usize, &mut [u8])) -> usize {
        const WORD: usize = size_of::<u64>();
        const AT_ONCE: usize = 32;
        let (start, old) = (self.as_ptr().cast::<AtomicU64>(), old.as_chunks_mut::<WORD>().0);
        if !start.is_aligned() || self.len() < WORD {
            return 0;
        }
        // SAFETY: the target is valid and aligned for so many words.
        let words = unsafe { std::slice::from_raw_parts(start, old.len().min(self.len() / WORD)) };
        let mut new = [[0; WORD]; AT_ONCE];
        for (index, (words, old)) in words.chunks(AT_ONCE).zip(old.chunks_mut(AT_ONCE)).enumerate()
        {
            let (first, new) = (index * AT_ONCE * WORD, &mut new[..words.len()]);
            for ((word, old), new) in words.iter().zip(&mut *old).zip(&mut *new) {
                *old = word.load(Acquire).to_ne_bytes();
                *new = *old;
            }
            change(first, new.as_flattened_mut());
            for (index, ((word, old), new)) in words.iter().zip(old).zip(new).enumerate() {
                while let (from, to) = (u64::from_ne_bytes(*old), u64::from_ne_bytes(*new))
                    && from != to
                    && let Err(held) = word.compare_exchange(from, to, AcqRel, Acquire)
                {
                    (*old, *new) = (held.to_ne_bytes(), held.to_ne_bytes());
                    change(first + index * WORD, new);
                }
            }
        }
        size_of_val(words)
    }

    /// [`Target::update`], with each value as [`Source::to_word`] gives it. Returns the old one.
    #[inline(always)]
    pub fn update_word(self, change: impl Fn(u64) -> u64) -> Option<u64> {
        let mut old = 0;
        let is_done = self.update(
            #[inline(always)]
            |bytes| {
                old = Source::from(&*bytes).to_word();
                bytes.copy_from_slice(&change(old).to_ne_bytes()[..bytes.len()]);
            },
        );
        is_done.then_some(old)
    }
}
