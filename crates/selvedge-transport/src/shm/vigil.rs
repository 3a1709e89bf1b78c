//! Telling whether the sender of a long message is still polling.
//!
//! Where the kernel's copy is slow, a sender that polls does better to pass its bytes through the pool. But one
//! that has gone off to compute would leave its receiver waiting, which must then copy them after all.

/// How long a sender may show no sign of life, unless it showed none for the whole of the last copy.
const PATIENCE_NS: u64 = 2_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Sender {
    Polling,
    Away,
    Unknown,
}

#[derive(Default)]
pub(super) struct Vigil {
    /// The counts of its polls and of its cells, and since when they have stood so.
    seen: Option<(u32, u32, u64)>,
    was_away: bool,
}

impl Vigil {
    pub fn look(&mut self, polls: u32, cells: u32, now: u64) -> Sender {
        let (first_polls, last_cells, since) = self.seen.get_or_insert((polls, cells, now));
        if *first_polls != polls {
            (self.seen, self.was_away) = (None, false);
            return Sender::Polling;
        }
        // It is still sending, and may poll next.
        if std::mem::replace(last_cells, cells) != cells {
            *since = now;
        }
        if !self.was_away && now.wrapping_sub(*since) < PATIENCE_NS {
            return Sender::Unknown;
        }
        self.was_away = true;
        Sender::Away
    }

    /// A copy has ended.
    pub fn review(&mut self, polls: u32) {
        self.was_away &= self.seen.is_some_and(|(first_polls, ..)| first_polls == polls);
    }

    /// No message is left. Polls before the next say nothing of what follows that.
    pub fn end(&mut self) {
        self.seen = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_poll_after_the_message_counts() {
        let mut vigil = Vigil::default();
        assert_eq!(vigil.look(7, 1, 0), Sender::Unknown);
        assert_eq!(vigil.look(7, 2, 1_900), Sender::Unknown);
        assert_eq!(vigil.look(7, 2, 2_100), Sender::Unknown);
        assert_eq!(vigil.look(7, 2, 4_000), Sender::Away);
        vigil.review(8);
        vigil.end();
        assert_eq!(vigil.look(9, 3, 5_000), Sender::Unknown);
        assert_eq!(vigil.look(10, 3, 9_000), Sender::Polling);
    }

    #[test]
    fn a_sender_that_stayed_away_is_not_waited_for() {
        let mut vigil = Vigil::default();
        assert_eq!([0, 3_000].map(|now| vigil.look(7, 1, now)), [Sender::Unknown, Sender::Away]);
        vigil.review(7);
        vigil.end();
        assert_eq!(vigil.look(9, 2, 5_000), Sender::Away);
    }
}
