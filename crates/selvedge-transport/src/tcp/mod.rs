//! Lanes over TCP. System calls are nearly the whole cost, so the aim is to make few of them.
//!
//! The first frame of a burst leaves at once, or after a pause the first few, and the rest are gathered
//! into one write. Input is read a buffer at a time, except that a long payload goes straight into place.

#[cfg(feature = "fuzzing")]
pub(crate) mod fuzzing;
mod lane;
pub(crate) mod socket;

pub(crate) use lane::Lane;

use crate::LaneLimits;

pub(crate) const LIMITS: LaneLimits = LaneLimits {
    name: "tcp",
    eager_limit: 1 << 20,
    direct_from: usize::MAX,
    delivers_at_once: false,
    copies_in_order: false,
};

const STAGE: usize = 64 << 10;
/// Spare stages beyond this many go back to the allocator.
const MOST_SPARES: usize = 16;

/// Bytes on their way to or from a socket. An idle lane holds no memory.
#[derive(Default)]
struct Stage {
    memory: Box<[u8]>,
    start: usize,
    end: usize,
}

impl Stage {
    #[inline(always)]
    fn is_empty(&self) -> bool {
        self.start == self.end
    }

    #[inline(always)]
    fn bytes(&self) -> &[u8] {
        &self.memory[self.start..self.end]
    }

    /// Moves the bytes to the front, so that all the room is behind them.
    fn compact(&mut self) {
        self.memory.copy_within(self.start..self.end, 0);
        (self.start, self.end) = (0, self.end - self.start);
    }
}

/// What all of an endpoint's TCP lanes have in common.
#[derive(Default)]
pub(crate) struct Tcp {
    spares: Vec<Box<[u8]>>,
    /// Counts rounds of progress, so that a lane can tell the first frame of a burst.
    pub epoch: u32,
}

impl Tcp {
    #[inline(always)]
    fn lend(&mut self, stage: &mut Stage) {
        if stage.memory.is_empty() {
            stage.memory = self.spares.pop().unwrap_or_else(|| vec![0; STAGE].into());
        }
    }

    /// Takes back a stage's memory, and whatever is in it.
    #[inline]
    fn take_back(&mut self, stage: &mut Stage) {
        let memory = std::mem::take(stage).memory;
        if !memory.is_empty() && self.spares.len() < MOST_SPARES {
            self.spares.push(memory);
        }
    }
}
