//! When a lane's frames leave at once, and when they wait to share a system call or a segment.

/// After a pause this many frames leave at once, since the program may be about to `_exit`.
const PROMPT_FRAMES: u16 = 8;
const PAUSE_NS: u64 = 1_000_000;
/// Gathering has not paid if no more than this many frames then waited this long.
const FEW: u32 = 64;
const LATE_NS: u64 = 100_000;
/// After that, between this many frames leave at once. The most makes up for a wait of a millisecond
/// many times over.
const PENALTIES: (u16, u16) = (64, 1 << 14);
/// Frames that follow each other this closely are one batch.
const CLOSE_NS: u64 = 3_000;
/// How many batches in a row must be equally long before the next is expected to be, and the most that count.
const REPEATS: (u16, u16) = (8, 24);
/// Batches this far apart each pay for setting the timer, and for its ringing. That takes this many frames to make up.
const SLOW: (u64, u8) = (300_000, 5);
/// A longer gap within a batch undoes so many of them. Setting the timer for its first frame now and then makes one.
const DOUBT: u16 = 8;
/// So many right predictions make up for one that kept a frame waiting.
const AMENDS: u16 = 1024;

fn raised(penalty: u16) -> u16 {
    penalty.saturating_mul(4).clamp(PENALTIES.0, PENALTIES.1)
}

/// A frame's place in a batch of awaited ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Place {
    Unknown,
    /// More are expected, for so many in all.
    Within(u8),
    Last,
}

/// Predicts the length of a short batch from those before it. Many programs send a peer the same few messages at
/// each step, and then the first can wait for the last.
#[derive(Default)]
struct Batches {
    /// The round of progress and the time of the latest frame, and how many its batch has had.
    epoch: u32,
    at: u64,
    count: u8,
    /// The length of the batches before, and how many have had it.
    usual: u8,
    repeats: u16,
    /// How many more batches go unpredicted, how many did the last time, and how many have been right since.
    unpredicted: u16,
    penalty: u16,
    right: u16,
}

impl Batches {
    fn is_sure(&self) -> bool {
        self.repeats >= REPEATS.0 && self.unpredicted == 0
    }

    fn place(&self) -> Place {
        match self.usual {
            usual @ 2.. if self.is_sure() && self.count < usual => Place::Within(usual),
            usual @ 2.. if self.is_sure() && self.count == usual => Place::Last,
            _ => Place::Unknown,
        }
    }

    /// Its frames are being sent. If more were expected, the prediction has failed.
    fn cut_short(&mut self, now: u64) {
        if matches!(self.place(), Place::Within(_)) {
            self.repeats = 0;
            if now.wrapping_sub(self.at) > LATE_NS {
                self.penalty = raised(self.penalty);
                (self.unpredicted, self.right) = (self.penalty, 0);
            }
        }
    }

    fn begin(&mut self, now: u64) {
        self.cut_short(now);
        self.right += u16::from(self.place() == Place::Last);
        if self.right == AMENDS {
            (self.penalty, self.right) = (self.penalty / 4, 0);
        }
        self.unpredicted = self.unpredicted.saturating_sub(1);
        let count = std::mem::take(&mut self.count);
        let would_pay = count >= SLOW.1 || now.wrapping_sub(self.at) < SLOW.0;
        let is_repeat = would_pay && count == self.usual && u16::from(count) <= PROMPT_FRAMES;
        (self.usual, self.repeats) =
            (count, if is_repeat { REPEATS.1.min(self.repeats + 1) } else { 0 });
    }
}

/// Tells the last frame of a burst of any kind, if the two before were equally long. To wait would gain it nothing.
#[derive(Default)]
struct Bursts {
    epoch: u32,
    count: u16,
    /// The length of the last that had several frames, and whether the one before had the same.
    last: u16,
    is_repeated: bool,
}

impl Bursts {
    /// Counts a frame.
    #[inline(always)]
    fn is_last(&mut self, epoch: u32) -> bool {
        if std::mem::replace(&mut self.epoch, epoch) != epoch
            && let count @ 2.. = std::mem::take(&mut self.count)
        {
            self.is_repeated = std::mem::replace(&mut self.last, count) == count;
        }
        self.count = self.count.wrapping_add(1);
        self.count == self.last && self.is_repeated
    }
}

/// What a lane remembers of its program's sends. An *epoch* is a round of progress.
#[derive(Default)]
pub(super) struct Gatherer {
    /// The last in which a frame left at once.
    epoch: Option<u32>,
    /// One of them, and how many long frames it has had.
    long_frames: (u32, u8),
    /// How many more frames leave at once, and when the socket was last written.
    prompt: u16,
    written_at: u64,
    /// Frames gathered in this burst, and how many left at once when gathering last failed to pay.
    gathered: u32,
    penalty: u16,
    batches: Batches,
    bursts: Bursts,
}

impl Gatherer {
    #[inline]
    pub fn note_write(&mut self, now: u64) {
        self.written_at = now;
    }

    /// A frame has come, and no other is waiting.
    #[inline]
    pub fn note_first(&mut self, now: u64) {
        if now.wrapping_sub(self.written_at) > PAUSE_NS {
            self.prompt = self.prompt.max(PROMPT_FRAMES);
        }
    }

    /// Counts a frame whose leaving is awaited. Only such a one may wait for the next, since nothing counts on
    /// it until then.
    #[inline]
    pub fn place(&mut self, epoch: u32, now: impl FnOnce() -> u64) -> Place {
        let batches = &mut self.batches;
        if batches.epoch == epoch && u16::from(batches.count) > PROMPT_FRAMES {
            return Place::Unknown;
        }
        let now = now();
        let gap = now.wrapping_sub(batches.at).min(now.wrapping_sub(self.written_at));
        let is_expected = matches!(batches.place(), Place::Within(_)) && gap <= LATE_NS;
        if batches.epoch != epoch || gap > CLOSE_NS && !is_expected {
            batches.begin(now);
        } else if gap > CLOSE_NS {
            batches.repeats -= DOUBT;
        }
        (batches.epoch, batches.at, batches.count) = (epoch, now, batches.count + 1);
        batches.place()
    }

    /// Counts a long frame, and says whether enough have come before it in this epoch.
    pub fn is_deep_in_burst(&mut self, epoch: u32) -> bool {
        let (last, count) = self.long_frames;
        self.long_frames = (epoch, if last == epoch { count.saturating_add(1) } else { 1 });
        u16::from(self.long_frames.1) > PROMPT_FRAMES
    }

    /// Whether a frame that has been staged is to wait for others.
    #[inline(always)]
    pub fn gathers(&mut self, epoch: u32, place: Place) -> bool {
        let is_last = self.bursts.is_last(epoch);
        match place {
            Place::Within(_) => true,
            Place::Last => {
                self.epoch = Some(epoch);
                false
            }
            Place::Unknown if self.epoch == Some(epoch) && self.prompt == 0 => {
                self.gathered = if is_last { 0 } else { self.gathered.saturating_add(1) };
                !is_last
            }
            Place::Unknown => {
                (self.epoch, self.prompt) = (Some(epoch), self.prompt.saturating_sub(1));
                false
            }
        }
    }

    /// The same for the end of one that is written from its own buffer.
    pub fn corks(&mut self, is_deep: bool) -> bool {
        let corks = is_deep && self.prompt == 0;
        self.prompt = self.prompt.saturating_sub(1);
        self.gathered = self.gathered.saturating_add(corks.into());
        corks
    }

    /// Learns from how long the frames that are about to be flushed have waited.
    pub fn end_burst(&mut self, now: u64) {
        self.batches.cut_short(now);
        match std::mem::take(&mut self.gathered) {
            0 => {}
            ..=FEW if now.wrapping_sub(self.written_at) > LATE_NS => {
                self.penalty = raised(self.penalty);
                self.prompt = self.penalty;
            }
            _ => self.penalty /= 4,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Default)]
    struct Program {
        gatherer: Gatherer,
        epoch: u32,
        now: u64,
    }

    impl Program {
        /// Sends `count` frames `gap` apart, and polls `pause` after the last.
        fn step(&mut self, count: usize, gap: u64, pause: u64) -> Vec<Place> {
            let send = |_| {
                self.now += gap;
                self.gatherer.place(self.epoch, || self.now)
            };
            let places = (0..count).map(send).collect();
            (self.now, self.epoch) = (self.now + pause, self.epoch + 1);
            self.gatherer.end_burst(self.now);
            places
        }

        /// How many steps of two frames it takes until one waits for the other.
        fn learn(&mut self) -> Option<usize> {
            (0..10_000).position(|_| self.step(2, 100, 5_000) == [Place::Within(2), Place::Last])
        }
    }

    #[test]
    fn the_first_frames_of_a_repeated_batch_wait_for_its_last() {
        let mut program = Program::default();
        assert_eq!(program.learn(), Some(9));
        assert_eq!(program.step(3, 100, 5_000), [Place::Within(2), Place::Last, Place::Unknown]);
        assert_eq!(program.step(2, 100, 5_000), [Place::Unknown; 2]);
    }

    #[test]
    fn the_last_frame_of_a_repeated_burst_does_not_wait() {
        let (mut gatherer, mut epoch) = (Gatherer::default(), 0);
        let waits = [3, 3, 1, 3, 4, 3].map(|count| {
            epoch += 1;
            let wait = |_| if gatherer.gathers(epoch, Place::Unknown) { 'w' } else { '-' };
            (0..count).map(wait).collect::<String>()
        });
        assert_eq!(waits, ["-ww", "-ww", "-", "-w-", "-w-w", "-ww"]);
    }

    #[test]
    fn no_frame_waits_if_it_is_alone_far_from_the_next_or_in_a_stream() {
        for (count, gap) in [(1, 100), (2, 2 * CLOSE_NS), (9, 100), (300, 100)] {
            let mut program = Program::default();
            let mut places = (0..50).flat_map(|_| program.step(count, gap, 5_000));
            assert!(places.all(|place| place == Place::Unknown), "{count} frames");
        }
    }

    #[test]
    fn a_batch_between_long_spells_of_computing_waits_only_if_it_is_long() {
        for (count, first) in [(2, Place::Unknown), (SLOW.1, Place::Within(SLOW.1))] {
            let mut program = Program::default();
            let steps: Vec<_> = (0..50).map(|_| program.step(count.into(), 100, SLOW.0)).collect();
            assert_eq!(steps[49][0], first);
        }
    }

    #[test]
    fn one_gap_in_a_batch_is_overlooked_but_not_a_habit_of_them() {
        let mut program = Program::default();
        (0..REPEATS.1).for_each(|_| _ = program.learn());
        let mut step = || program.step(2, 5 * CLOSE_NS, 5_000);
        assert_eq!(step(), [Place::Within(2), Place::Last]);
        assert!((0..20).map(|_| step()).skip(2).all(|places| places == [Place::Unknown; 2]));
    }

    #[test]
    fn a_frame_that_waited_long_in_vain_makes_the_next_prediction_wait() {
        let mut program = Program::default();
        let late = 2 * LATE_NS;
        program.learn();
        for (right, pause, steps) in
            [(0, 5_000, 9), (0, late, 63), (0, late, 255), (2048, late, 63)]
        {
            (0..right).for_each(|_| assert_eq!(program.learn(), Some(0)));
            assert_eq!(program.step(1, 100, pause), [Place::Within(2)]);
            assert_eq!(program.learn(), Some(steps));
        }
    }
}
