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

    /// If this is an aligned word of 8 bytes, stores `new` there if it holds `old`, and returns what it held. It is not
    /// written if the two are the same.
    #[inline(always)]
    pub fn swap_if_equal(self, old: u64, new: u64) -> Option<u64> {
        let start = self.as_ptr().cast::<u64>();
        (self.len() == size_of::<u64>() && start.is_aligned()).then_some(())?;
        // SAFETY: the target is valid and aligned for this word.
        let word = unsafe { AtomicU64::from_ptr(start) };
        Some(match old == new {
            true => word.load(Acquire),
            false => word.compare_exchange(old, new, AcqRel, Acquire).unwrap_or_else(|held| held),
        })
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
