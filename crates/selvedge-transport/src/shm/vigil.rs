//! Telling whether the sender of a long message is still polling.
//!
//! Where the kernel's copy is slow, a sender that polls does better to pass its bytes through the pool. But one
//! that has gone off to compute would leave its receiver waiting, which must then copy them after all.

/// How long a sender may show no sign of life, and the same if it had gone the last time.
const PATIENCE_NS: (u64, u64) = (2_000, 500);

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
        let patience = if self.was_away { PATIENCE_NS.1 } else { PATIENCE_NS.0 };
        if now.wrapping_sub(*since) < patience {
            return Sender::Unknown;
        }
        self.was_away = true;
        Sender::Away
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
        vigil.end();
        assert_eq!(vigil.look(9, 3, 5_000), Sender::Unknown);
        assert_eq!(vigil.look(10, 3, 9_000), Sender::Polling);
    }
}
