//! When an idle reader has the kernel acknowledge what it has read.
//!
//! Left alone, the kernel acknowledges every second long segment as it arrives, which holds that segment up. Between
//! the containers of one host it holds up the sender too, on whose CPU it runs.

use crate::Header;

/// Traffic is one-way after this many long frames with no answer. Otherwise the answer may be about to leave, and
/// would carry the acknowledgement for nothing.
const ONE_WAY: u8 = 9;
/// From this length a frame has so many segments that the kernel acknowledges within it in any case.
const LONGEST: usize = 96 << 10;

#[derive(Default)]
pub(super) struct Acker {
    unanswered: u8,
    is_due: bool,
}

impl Acker {
    #[inline(always)]
    pub fn note_long_frame(&mut self, len: usize) {
        self.unanswered = ONE_WAY.min(self.unanswered + 1);
        self.is_due = self.unanswered == ONE_WAY && len < LONGEST;
    }

    /// A bare header is the engine's own acknowledgement, and no answer from the program.
    #[inline(always)]
    pub fn note_write(&mut self, len: usize) {
        self.is_due = false;
        if len > Header::LEN {
            self.unanswered = 0;
        }
    }

    /// The socket is empty between frames. Says whether to acknowledge them now.
    #[inline(always)]
    pub fn take_due(&mut self) -> bool {
        std::mem::take(&mut self.is_due)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 20 frames of `len` bytes are acknowledged, if each is followed by a write of `answer` bytes.
    fn acknowledged(len: usize, answer: Option<usize>) -> usize {
        let mut acker = Acker::default();
        let read = |_: &_| {
            acker.note_long_frame(len);
            let is_due = acker.take_due();
            assert!(!acker.take_due());
            answer.inspect(|&answer| acker.note_write(answer));
            is_due
        };
        (0..20).filter(read).count()
    }

    #[test]
    fn only_middling_frames_that_the_program_does_not_answer_are_acknowledged() {
        assert_eq!(acknowledged(32 << 10, None), 12);
        assert_eq!(acknowledged(32 << 10, Some(Header::LEN)), 12);
        assert_eq!(acknowledged(32 << 10, Some(Header::LEN + 8)), 0);
        assert_eq!(acknowledged(LONGEST, None), 0);
    }
}
