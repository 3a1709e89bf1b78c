//! Staging buffers, which lanes borrow while they have bytes on the way.

pub(super) const STAGE: usize = 64 << 10;
/// Spare stages beyond this many go back to the allocator.
const MOST_SPARES: usize = 16;

/// Bytes on their way to or from a socket. An idle lane holds no memory.
#[derive(Default)]
pub(super) struct Stage {
    pub memory: Box<[u8]>,
    pub start: usize,
    pub end: usize,
}

impl Stage {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.start == self.end
    }

    #[inline(always)]
    pub fn bytes(&self) -> &[u8] {
        &self.memory[self.start..self.end]
    }

    /// Moves the bytes to the front, so that all the room is behind them.
    pub fn compact(&mut self) {
        self.memory.copy_within(self.start..self.end, 0);
        (self.start, self.end) = (0, self.end - self.start);
    }
}

/// What all of an endpoint's TCP lanes have in common.
#[derive(Default)]
pub(super) struct Common {
    spares: Vec<Box<[u8]>>,
    /// Counts rounds of progress, so that a lane can tell the first frame of a burst.
    pub epoch: u32,
    /// See [`crate::Settings::shares_fate`].
    pub shares_fate: bool,
}

impl Common {
    pub fn new(shares_fate: bool) -> Self {
        Self { shares_fate, ..Self::default() }
    }

    #[inline(always)]
    pub fn lend(&mut self, stage: &mut Stage) {
        if stage.memory.is_empty() {
            stage.memory = self.spares.pop().unwrap_or_else(|| vec![0; STAGE].into());
        }
    }

    /// Takes back a stage's memory, and whatever is in it.
    #[inline]
    pub fn take_back(&mut self, stage: &mut Stage) {
        let memory = std::mem::take(stage).memory;
        if !memory.is_empty() && self.spares.len() < MOST_SPARES {
            self.spares.push(memory);
        }
    }
}
