//! Changing one word so that no other thread or process can slip in between.

use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};

use crate::{Source, Target};

const WORD: usize = size_of::<u64>();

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

    /// Its whole words of 8 bytes, if it starts with one.
    fn words(&self) -> &[AtomicU64] {
        let start = self.as_ptr().cast::<AtomicU64>();
        if !start.is_aligned() || self.len() < WORD {
            return &[];
        }
        // SAFETY: the target is valid and aligned for so many words.
        unsafe { std::slice::from_raw_parts(start, self.len() / WORD) }
    }

    /// Whether it is whole, aligned words of 8 bytes.
    pub fn is_words(self) -> bool {
        size_of_val(self.words()) == self.len()
    }

    /// Adds integers to its words, each at one stroke.
    pub fn add_words(self, addends: Source<'_>) {
        for (index, word) in self.words().iter().enumerate() {
            let Some(addend) = addends.skip(index * WORD).first() else { return };
            word.fetch_add(u64::from_ne_bytes(addend), AcqRel);
        }
    }

    /// [`Target::update`] for each whole word of 8 bytes, if it starts with one. It puts their old values in `old`, and
    /// returns how many bytes that was.
    ///
    /// `change` is given a copy of many words at once, and their offset. Only one that has changed since is given again.
    pub fn update_words(self, old: &mut [u8], change: impl Fn(usize, &mut [u8])) -> usize {
        const AT_ONCE: usize = 32;
        let (words, old) = (self.words(), old.as_chunks_mut::<WORD>().0);
        let words = &words[..old.len().min(words.len())];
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
