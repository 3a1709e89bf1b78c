//! Credits, which bound what a receiver can be made to hold.
//!
//! A sender spends one credit on each message, and one on each byte that it sends unasked. The
//! receiver gives them back as it reads, until it holds too much that nobody has asked for:
//!
//! 1. Past [`BYTE_BUDGET`] it keeps the byte credits and *throttles* the sender, who then only
//!    announces its messages. Matching goes on.
//! 2. Past [`MESSAGE_CEILING`] it keeps the message credits too, and sends are refused.

use crate::frame::{Header, flag, kind};

/// Bytes of unexpected messages that an endpoint buffers before it throttles senders.
pub const BYTE_BUDGET: usize = 64 << 20;
/// Unexpected messages that a receive context holds before senders are stopped.
pub const MESSAGE_CEILING: usize = 1 << 20;
/// Messages that a sender may have on their way to one peer.
pub const MESSAGE_WINDOW: u32 = 4096;
/// A message this short costs no more than its header, and so needs no byte credit.
pub const FREE_BYTES: usize = 32;
/// What an endpoint may add to its links' byte windows, all together.
pub const WINDOW_POOL: usize = 64 << 20;

const FIRST_WINDOW: u32 = 256 << 10;
const WIDEST_WINDOW: u32 = 16 << 20;

/// How a message may be sent now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Manner {
    /// With its bytes.
    Eager,
    /// As an announcement.
    Announce,
    /// Not yet: the receiver will return credit as it reads what is on its way.
    Wait,
}

/// The sender's credit on one link.
#[derive(Debug)]
pub struct Allowance {
    /// Taken when a send is accepted.
    pub messages: u32,
    bytes: u32,
    window: u32,
    throttled: bool,
}

impl Default for Allowance {
    fn default() -> Self {
        Self {
            messages: MESSAGE_WINDOW,
            bytes: FIRST_WINDOW,
            window: FIRST_WINDOW,
            throttled: false,
        }
    }
}

impl Allowance {
    /// How to send `len` bytes on a link that takes up to `eager_limit` unasked.
    #[inline(always)]
    pub fn manner(&self, len: usize, eager_limit: usize) -> Manner {
        if len <= FREE_BYTES {
            Manner::Eager
        } else if len > eager_limit || self.throttled || len > self.window as usize / 2 {
            Manner::Announce
        } else if len <= self.bytes as usize {
            Manner::Eager
        } else {
            Manner::Wait
        }
    }

    /// Pays for a message that [`Allowance::manner`] called eager.
    #[inline(always)]
    pub fn spend(&mut self, len: usize) {
        if len > FREE_BYTES {
            self.bytes -= len as u32;
        }
    }

    /// Takes in a `CREDIT` frame.
    pub fn refill(&mut self, credit: &Header) {
        self.window = credit.id.clamp(FIRST_WINDOW, WIDEST_WINDOW);
        self.bytes = self.bytes.saturating_add(credit.tag as u32).min(self.window);
        self.messages = self.messages.saturating_add(credit.data as u32).min(MESSAGE_WINDOW);
        self.throttled = credit.has(flag::THROTTLED);
    }
}

/// The receiver's account of one link.
#[derive(Debug)]
pub struct Account {
    /// Spent by the sender and not given back.
    messages: u32,
    bytes: u32,
    /// The part of `messages` that is being kept back.
    withheld: u32,
    window: u32,
    throttled: bool,
    /// The sender has announced something that a wider window would have let it send.
    cramped: bool,
}

impl Default for Account {
    fn default() -> Self {
        let window = FIRST_WINDOW;
        Self { messages: 0, bytes: 0, withheld: 0, window, throttled: false, cramped: false }
    }
}

impl Account {
    /// Counts a message that brings `len` bytes. False if the sender had no credit for it.
    #[inline(always)]
    #[must_use]
    pub fn admit(&mut self, len: u32) -> bool {
        self.messages += 1;
        if len as usize > FREE_BYTES {
            self.bytes = self.bytes.saturating_add(len);
        }
        self.messages <= MESSAGE_WINDOW && self.bytes <= self.window
    }

    /// Whether [`Account::admit`] would say yes.
    #[inline(always)]
    pub fn would_admit(&self, len: u32) -> bool {
        self.messages < MESSAGE_WINDOW
            && (len as usize <= FREE_BYTES || self.bytes.saturating_add(len) <= self.window)
    }

    /// Counts messages that have gone straight into receives, and so cost no memory, and says whether
    /// [`Account::grant`] is worth a call. `bytes` leaves out the messages that need no byte credit.
    #[inline(always)]
    #[must_use]
    pub fn admit_matched(&mut self, count: u32, bytes: usize) -> bool {
        self.messages += count;
        if self.messages < MESSAGE_WINDOW / 4 && bytes == 0 {
            return false;
        }
        self.messages = self.messages.min(MESSAGE_WINDOW);
        self.bytes = (self.window as usize).min(self.bytes as usize + bytes) as u32;
        self.is_due()
    }

    /// Notes an announcement that was within the link's eager limit.
    pub fn note_cramped(&mut self) {
        self.cramped = true;
    }

    /// Keeps back the credit for the message just admitted.
    pub fn withhold(&mut self) {
        self.withheld += 1;
    }

    /// Lets the credits that were kept back go with the next grant.
    pub fn relent(&mut self) {
        self.withheld = 0;
    }

    /// Whether [`Account::grant`] is worth a call.
    #[inline(always)]
    pub fn is_due(&self) -> bool {
        self.messages >= MESSAGE_WINDOW / 4 || self.bytes >= self.window / 4 || self.cramped
    }

    /// The `CREDIT` frame to send, if it would tell the sender anything. A window that is being used
    /// grows at the cost of `pool`.
    pub fn grant(&mut self, over_budget: bool, pool: &mut usize) -> Option<Header> {
        let pressed = std::mem::take(&mut self.cramped) || self.bytes >= self.window / 4;
        let (mut bytes, messages) = (0, self.messages - self.withheld);
        if !over_budget {
            bytes = std::mem::take(&mut self.bytes);
            if pressed && self.window < WIDEST_WINDOW && *pool >= self.window as usize {
                *pool -= self.window as usize;
                bytes += self.window;
                self.window *= 2;
            }
        }
        let changed = std::mem::replace(&mut self.throttled, over_budget) != over_budget;
        let worth_it = messages >= MESSAGE_WINDOW / 4 || messages > 0 && self.withheld > 0;
        if !(changed || bytes > 0 || worth_it) {
            return None;
        }
        self.messages = self.withheld;
        Some(Header {
            kind: kind::CREDIT,
            flags: if over_budget { flag::THROTTLED } else { 0 },
            id: self.window,
            tag: bytes.into(),
            data: messages.into(),
            ..Header::default()
        })
    }

    /// What this link has taken from the pool.
    pub fn borrowed(&self) -> usize {
        (self.window - FIRST_WINDOW) as usize
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sender_whose_messages_were_all_read_never_waits() {
        let (mut sender, mut receiver) = (Allowance::default(), Account::default());
        let mut pool = 1 << 20;
        for round in 0..50_000_usize {
            let (len, over_budget) = ((round * 7919) % (1 << (round % 21)), round % 3000 > 2500);
            sender.messages -= 1;
            match sender.manner(len, 1 << 20) {
                Manner::Wait => panic!("stuck in round {round}"),
                Manner::Eager => {
                    sender.spend(len);
                    assert!(receiver.admit(len as u32));
                }
                Manner::Announce => assert!(receiver.admit(0)),
            }
            if receiver.is_due()
                && let Some(credit) = receiver.grant(over_budget, &mut pool)
            {
                sender.refill(&credit);
            }
        }
        assert_eq!(pool + receiver.borrowed(), 1 << 20);
    }

    #[test]
    fn spending_more_than_was_given_is_caught() {
        assert!(!Account::default().admit(FIRST_WINDOW + 1));
        let mut account = Account::default();
        assert_eq!((0..=MESSAGE_WINDOW).filter(|_| !account.admit(0)).count(), 1);
    }
}
