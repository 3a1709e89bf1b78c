//! How peers get the attention of an endpoint that is not polling their rings, or is asleep.

use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};

use crate::LinkId;

/// A two-level bitmap of links with something to read. All zeroes is its quiet state.
#[repr(C)]
pub(crate) struct Doorbell {
    summary: AtomicU64,
    sleeping: AtomicU32,
    words: super::ring::Apart<[AtomicU64; 64]>,
}

impl Doorbell {
    /// Links whose numbers differ by this much share a bit.
    const BITS: usize = 64 * 64;

    pub(super) fn ring(&self, link: LinkId) {
        let bit = link as usize % Self::BITS;
        self.words.0[bit / 64].fetch_or(1 << (bit % 64), SeqCst);
        self.summary.fetch_or(1 << (bit / 64), SeqCst);
    }

    /// After ringing: true for the one caller that must wake the owner.
    pub(super) fn claim_waking(&self) -> bool {
        self.sleeping.load(SeqCst) != 0 && self.sleeping.swap(0, SeqCst) != 0
    }

    #[inline(always)]
    pub fn has_rung(&self) -> bool {
        self.summary.load(Relaxed) != 0
    }

    /// Clears the bell, and returns the links below `count` that may have rung it.
    pub fn answer(&self, count: usize, links: &mut Vec<LinkId>) {
        for word in bits(self.summary.swap(0, Acquire)) {
            for bit in bits(self.words.0[word].swap(0, Acquire)) {
                links.extend((word * 64 + bit..count).step_by(Self::BITS).map(|id| id as LinkId));
            }
        }
    }

    /// The owner sets this, runs a fence, and looks for work once more before it sleeps.
    pub fn set_sleeping(&self, sleeping: bool) {
        self.sleeping.store(sleeping.into(), Relaxed);
    }
}

fn bits(mut word: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let bit = (word != 0).then(|| word.trailing_zeros() as usize)?;
        word &= word - 1;
        Some(bit)
    })
}
