//! Whether a long message waits for its acknowledgement, or is copied so that it can complete without one.

/// From this size, copying one of a few messages costs their sender more than reading an acknowledgement does.
const SHORTEST: usize = 192 << 10;
/// That is waited for about as long as the copy would take: one poll for so many bytes, up to a limit.
const COPIED_IN_A_POLL: usize = 16 << 10;
const MOST_POLLS: usize = 32;
/// Traffic is one-way once this many such messages have been sent and the peer has sent no long one.
const ONE_WAY: u8 = 8;
/// A peer that works on each message before it polls again is too late. After so many losses in a row, so many
/// messages make no bet.
const LOSSES: (u8, u8) = (2, 64);

/// A bet that an acknowledgement will come sooner than a copy could be made.
#[derive(Default)]
pub(super) struct Bet {
    /// Counts up to [`ONE_WAY`].
    unreturned: u8,
    /// How many more polls may wait for it.
    patience: u8,
    losses: u8,
    skipped: u8,
}

impl Bet {
    /// Counts a message that is lent, and says whether to ask for an acknowledgement and wait for that.
    pub fn place(&mut self, len: usize, is_in_stream: bool) -> bool {
        if std::mem::take(&mut self.patience) > 0 {
            self.losses = 0;
        }
        if len < SHORTEST {
            return false;
        }
        self.unreturned = ONE_WAY.min(self.unreturned + 1);
        if self.unreturned < ONE_WAY || is_in_stream {
            return false;
        }
        if self.losses >= LOSSES.0 && self.skipped < LOSSES.1 {
            self.skipped += 1;
            return false;
        }
        (self.patience, self.skipped) = ((len / COPIED_IN_A_POLL).min(MOST_POLLS) as u8, 0);
        true
    }

    /// Counts a poll, and says whether to go on waiting.
    pub fn is_open(&mut self) -> bool {
        let Some(left) = self.patience.checked_sub(1) else { return false };
        (self.patience, self.losses) = (left, self.losses.saturating_add((left == 0).into()));
        true
    }

    /// The peer's own messages bring acknowledgements.
    pub fn note_two_way(&mut self) {
        self.unreturned = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 200 messages ask, if an acknowledgement takes so many polls.
    fn bets(polls: usize) -> usize {
        let mut bet = Bet::default();
        let send = |_: &_| {
            let asks = bet.place(256 << 10, false);
            (0..polls).for_each(|_| _ = bet.is_open());
            asks
        };
        (0..200).filter(send).count()
    }

    #[test]
    fn a_peer_that_acknowledges_late_is_seldom_waited_for() {
        assert_eq!([3, 100].map(bets), [193, 4]);
    }
}
