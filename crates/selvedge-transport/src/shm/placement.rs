//! Whether a writer leaves long payloads in its cache or sends them on to memory.
//!
//! Between cores that share a cache, the cache is much faster. Between chiplets or sockets, reading
//! another core's modified lines can take twice as long as reading memory. Nothing says reliably which
//! case a lane is in, least of all in a virtual machine, so now and then the writer tries each way, both
//! sides time their copy, and the reader compares the sums.

/// Shorter pieces are always left in the cache.
pub(super) const SHORTEST: usize = 1024;
/// One piece in this many is tried each way, after the first few. Until there have been so many it is more, since
/// the first found nothing in any cache.
const PERIOD: u32 = 1024;
const EARLY_PERIOD: u32 = 64;
const FIRST_FEW: u32 = 12;

/// How one piece was written.
#[derive(Clone, Copy, Default)]
pub(super) struct Placement {
    pub in_memory: bool,
    pub is_trial: bool,
}

impl Placement {
    /// The placement of the writer's piece number `count`, given what the reader prefers.
    #[inline]
    pub fn of(count: u32, in_memory: bool) -> Self {
        let phase = if count < PERIOD { count % EARLY_PERIOD } else { count % PERIOD };
        match selvedge_memory::CAN_STREAM && (count < FIRST_FEW || phase < 2) {
            true => Self { in_memory: count % 2 == 1, is_trial: true },
            false => Self { in_memory, is_trial: false },
        }
    }
}

/// An offset in each page of a piece of `len` bytes. They are touched before it is timed, since faults would fall on
/// every second or fourth piece of a new block, and so always on the same way.
pub(super) fn pages(len: usize) -> impl Iterator<Item = usize> {
    (0..len).step_by(4096).chain(len.checked_sub(1))
}

/// A piece whose copies are timed.
#[derive(Clone, Copy)]
pub(super) struct Trial {
    pub in_memory: bool,
    /// How long the writer took.
    pub nanoseconds: u32,
}

impl Trial {
    const IN_MEMORY: u32 = 1 << 31;
    const TRIAL: u32 = 1 << 30;

    /// The two words that follow a piece's offset. The first is its length, with flags in the top bits.
    pub fn encode(trial: Option<Self>, len: u32) -> [u32; 2] {
        trial.map_or([len, 0], |Self { in_memory, nanoseconds }| {
            [len | Self::TRIAL | (u32::from(in_memory) * Self::IN_MEMORY), nanoseconds]
        })
    }

    #[inline(always)]
    pub fn decode([word, nanoseconds]: [u32; 2]) -> (Option<Self>, u32) {
        let trial = Self { in_memory: word & Self::IN_MEMORY != 0, nanoseconds };
        ((word & Self::TRIAL != 0).then_some(trial), word & !(Self::IN_MEMORY | Self::TRIAL))
    }
}

/// The last three timings each way, in nanoseconds for 4 KiB.
#[derive(Default)]
pub(super) struct Timings([[u16; 3]; 2]);

impl Timings {
    /// Notes a trial that took the reader `nanoseconds`, and says whether memory is now clearly the faster way.
    pub fn note(&mut self, trial: Trial, len: usize, nanoseconds: u64) -> bool {
        let nanoseconds = nanoseconds.saturating_add(trial.nanoseconds.into());
        let recent = &mut self.0[usize::from(trial.in_memory)];
        recent.rotate_right(1);
        recent[0] =
            (nanoseconds.saturating_mul(4096) / len.max(1) as u64).min(u16::MAX.into()) as u16;
        let [cache, memory] = self.0.map(|mut recent| {
            recent.sort_unstable();
            u32::from(recent[1])
        });
        memory > 0 && 5 * memory < 4 * cache
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_faster_way_is_preferred_and_one_interruption_changes_nothing() {
        let mut timings = Timings::default();
        let mut trial =
            |in_memory, time| timings.note(Trial { in_memory, nanoseconds: 100 }, 4096, time);
        assert!([900, 900, 900].map(|time| trial(false, time)) == [false; 3]);
        assert_eq!([400, 400, 1 << 40].map(|time| trial(true, time)), [false, true, true]);
        assert_eq!([200, 200].map(|time| trial(false, time)), [true, false]);
    }

    #[test]
    fn a_new_lane_soon_tries_again() {
        let trials = |pieces: std::ops::Range<u32>| {
            pieces.filter(|&count| Placement::of(count, true).is_trial).count()
        };
        let expected = if selvedge_memory::CAN_STREAM { [12, 6, 2] } else { [0; 3] };
        assert_eq!([0..64, 64..256, PERIOD..2 * PERIOD].map(trials), expected);
    }

    #[test]
    fn memory_is_not_preferred_when_it_costs_the_writer_what_it_saves_the_reader() {
        let mut timings = Timings::default();
        for _ in 0..3 {
            assert!(!timings.note(Trial { in_memory: false, nanoseconds: 200 }, 4096, 400));
            assert!(!timings.note(Trial { in_memory: true, nanoseconds: 500 }, 4096, 200));
        }
    }
}
