//! How peers get the attention of an endpoint that is not polling their rings, or is asleep.

use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};

use crate::LaneId;
use crate::sync::{AtomicU32, AtomicU64, fence};

/// A two-level bitmap of lanes with something to read. All zeroes is its quiet state.
#[repr(C)]
pub(crate) struct Doorbell {
    summary: AtomicU64,
    sleeping: AtomicU32,
    /// The owner's program is not polling, and its service thread stands in.
    away: AtomicU32,
    words: super::ring::Apart<[AtomicU64; 64]>,
}

impl Doorbell {
    /// Lanes whose numbers differ by this much share a bit.
    const BITS: usize = 64 * 64;

    /// True for the one caller that must also wake the owner.
    pub(super) fn ring(&self, lane: LaneId) -> bool {
        let bit = lane as usize % Self::BITS;
        self.words.0[bit / 64].fetch_or(1 << (bit % 64), SeqCst);
        self.summary.fetch_or(1 << (bit / 64), SeqCst);
        self.sleeping.load(SeqCst) != 0 && self.sleeping.swap(0, SeqCst) != 0
    }

    #[inline(always)]
    pub fn has_rung(&self) -> bool {
        self.summary.load(Relaxed) != 0
    }

    /// Clears the bell, and returns the lanes below `count` that may have rung it.
    pub fn answer(&self, count: usize, lanes: &mut Vec<LaneId>) {
        for word in bits(self.summary.swap(0, Acquire)) {
            for bit in bits(self.words.0[word].swap(0, Acquire)) {
                lanes.extend((word * 64 + bit..count).step_by(Self::BITS).map(|id| id as LaneId));
            }
        }
    }

    /// The owner parks its rings before this, and looks at each once more after it.
    pub fn fall_asleep(&self) {
        self.sleeping.store(1, Relaxed);
        fence(SeqCst);
    }

    pub fn set_away(&self, is_away: bool) {
        self.away.store(is_away.into(), Relaxed);
    }

    pub fn is_away(&self) -> bool {
        self.away.load(Relaxed) != 0
    }

    pub fn wake_up(&self) {
        self.sleeping.store(0, Relaxed);
    }
}

fn bits(mut word: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let bit = (word != 0).then(|| word.trailing_zeros() as usize)?;
        word &= word - 1;
        Some(bit)
    })
}
