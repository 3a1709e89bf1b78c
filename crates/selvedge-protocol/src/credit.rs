//! Credits, which bound what a receiver can be made to hold.
//!
//! A sender spends one credit on each message, and one on each byte that it sends unasked. The
//! receiver gives them back as it reads, until it holds too much that nobody has asked for:
//!
//! 1. Past [`BYTE_BUDGET`] it *throttles* the sender, who then sends only by rendezvous. Matching
//!    goes on. Injects still bring their bytes, since their sender may leave at any moment.
//! 2. Past [`BYTE_CEILING`] it keeps the byte credits, which stops injects too.
//! 3. Past [`MESSAGE_CEILING`] it keeps the message credits, and sends are refused.
//!
//! A new lane has no credit until its first `CREDIT` frame, so senders that come and go add nothing.

use crate::frame::{Header, flag, kind};

/// Bytes of unexpected messages that an endpoint buffers before it throttles senders.
pub const BYTE_BUDGET: usize = 64 << 20;
/// The same, before it takes no more at all.
pub const BYTE_CEILING: usize = 80 << 20;
/// Unexpected messages that a receive context holds before senders are stopped.
pub const MESSAGE_CEILING: usize = 1 << 20;
/// The same, before a new lane gets no credit. Its messages may be the ones that receives wait for.
pub const NEWCOMER_CEILING: usize = MESSAGE_CEILING + (1 << 16);
/// Messages that a sender may have on their way to one peer.
pub const MESSAGE_WINDOW: u32 = 4096;
/// A message this short costs no more than its header, and so needs no byte credit.
pub const FREE_BYTES: usize = 32;
/// What an endpoint may add to its lanes' byte windows, all together.
pub const WINDOW_POOL: usize = 64 << 20;

const FIRST_WINDOW: u32 = 256 << 10;
const WIDEST_WINDOW: u32 = 16 << 20;

/// Which of the limits a receiver is past.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Pressure {
    throttles: bool,
    keeps_bytes: bool,
    keeps_messages: bool,
    refuses_newcomers: bool,
}

impl Pressure {
    /// That of holding this many unexpected messages, with this many bytes.
    #[inline]
    pub fn of(messages: usize, bytes: usize) -> Self {
        Self {
            throttles: bytes >= BYTE_BUDGET,
            keeps_bytes: bytes >= BYTE_CEILING,
            keeps_messages: messages >= MESSAGE_CEILING,
            refuses_newcomers: messages >= NEWCOMER_CEILING,
        }
    }

    /// The greater of the two in each respect.
    pub fn or(self, other: Self) -> Self {
        Self {
            throttles: self.throttles | other.throttles,
            keeps_bytes: self.keeps_bytes | other.keeps_bytes,
            keeps_messages: self.keeps_messages | other.keeps_messages,
            refuses_newcomers: self.refuses_newcomers | other.refuses_newcomers,
        }
    }

    /// Whether it is below both ceilings.
    pub fn is_bearable(self) -> bool {
        !(self.keeps_bytes || self.keeps_messages)
    }

    /// Whether all credit can be given.
    pub fn is_none(self) -> bool {
        self == Self::default()
    }
}

/// How a message may be sent now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SendMode {
    /// With its bytes.
    Eager,
    /// As an `RTS`: its bytes wait for a matching receive.
    Rendezvous,
    /// Not yet: the receiver will return credit as it reads what is on its way.
    Wait,
}

/// The sender's credit on one lane.
#[derive(Debug)]
pub struct SendCredit {
    /// Taken when a send is accepted.
    pub messages: u32,
    /// Whether the first `CREDIT` has come. No message leaves before.
    pub is_open: bool,
    bytes: u32,
    /// A longer message goes by rendezvous.
    longest: u32,
}

impl Default for SendCredit {
    fn default() -> Self {
        Self {
            messages: MESSAGE_WINDOW,
            is_open: false,
            bytes: 0,
            longest: longest_in(FIRST_WINDOW),
        }
    }
}

impl SendCredit {
    /// Plenty, for a peer that grants none. It is to be renewed before it is found short.
    pub fn unmetered() -> Self {
        Self { messages: 1 << 30, is_open: true, bytes: 1 << 30, longest: u32::MAX }
    }

    /// How to send `len` bytes on a lane that takes up to `eager_limit` unasked.
    #[inline(always)]
    pub fn mode(&self, len: usize, eager_limit: usize) -> SendMode {
        if len <= FREE_BYTES {
            SendMode::Eager
        } else if len > eager_limit || len > self.longest as usize {
            SendMode::Rendezvous
        } else if len <= self.bytes as usize {
            SendMode::Eager
        } else {
            SendMode::Wait
        }
    }

    /// Whether `len` bytes of an inject can go now.
    #[inline(always)]
    pub fn covers(&self, len: usize) -> bool {
        len <= FREE_BYTES || len <= self.bytes as usize
    }

    /// Pays for a message that brings its bytes.
    #[inline(always)]
    pub fn spend(&mut self, len: usize) {
        if len > FREE_BYTES {
            self.bytes -= len as u32;
        }
    }

    /// Takes in a `CREDIT` frame.
    pub fn refill(&mut self, credit: &Header) {
        let window = credit.id.clamp(FIRST_WINDOW, WIDEST_WINDOW);
        self.bytes = self.bytes.saturating_add(credit.tag as u32).min(window);
        self.messages = self.messages.saturating_add(credit.data as u32).min(MESSAGE_WINDOW);
        self.longest = if credit.has(flag::THROTTLED) { 0 } else { longest_in(window) };
        self.is_open = true;
    }
}

/// The receiver's side of one lane's credit.
#[derive(Debug)]
pub struct ReceiveWindow {
    /// Spent by the sender and not given back.
    messages: u32,
    bytes: u32,
    /// The part of `messages` that is being kept back.
    withheld: u32,
    window: u32,
    throttled: bool,
    /// The sender has used rendezvous for something that a wider window would have let it send eagerly.
    cramped: bool,
    /// Whether the first `CREDIT` has gone.
    is_open: bool,
}

impl Default for ReceiveWindow {
    fn default() -> Self {
        let window = FIRST_WINDOW;
        let (throttled, cramped, is_open) = (false, false, false);
        Self { messages: 0, bytes: window, withheld: 0, window, throttled, cramped, is_open }
    }
}

impl ReceiveWindow {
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

    /// Whether [`ReceiveWindow::admit`] would say yes.
    #[inline(always)]
    pub fn would_admit(&self, len: u32) -> bool {
        self.messages < MESSAGE_WINDOW
            && (len as usize <= FREE_BYTES || self.bytes.saturating_add(len) <= self.window)
    }

    /// Counts messages that have gone straight into receives, and so cost no memory, and says whether
    /// [`ReceiveWindow::grant`] is worth a call. `bytes` leaves out the messages that need no byte
    /// credit.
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

    /// Notes a rendezvous message that was within the lane's eager limit.
    pub fn note_cramped(&mut self) {
        self.cramped = true;
    }

    /// Whether a message of `len` bytes goes by rendezvous for no reason but the window's width.
    pub fn is_too_narrow_for(&self, len: usize) -> bool {
        len > longest_in(self.window) as usize
    }

    /// Keeps back the credit for the message just admitted.
    pub fn withhold(&mut self) {
        self.withheld += 1;
    }

    /// Whether [`ReceiveWindow::grant`] is worth a call.
    #[inline(always)]
    pub fn is_due(&self) -> bool {
        self.messages >= MESSAGE_WINDOW / 4 || self.bytes >= self.window / 4 || self.cramped
    }

    /// The `CREDIT` frame to send, if it would tell the sender anything. A window that is being used
    /// grows at the cost of `pool`.
    pub fn grant(&mut self, pressure: Pressure, pool: &mut usize) -> Option<Header> {
        let is_first = !self.is_open;
        if is_first && pressure.refuses_newcomers {
            return None;
        }
        self.is_open = true;
        if !pressure.keeps_messages {
            self.withheld = 0;
        }
        let pressed = (std::mem::take(&mut self.cramped) || self.bytes >= self.window / 4)
            && !(is_first || pressure.throttles);
        let (mut bytes, messages) = (0, self.messages - self.withheld);
        if !pressure.keeps_bytes {
            bytes = std::mem::take(&mut self.bytes);
            if pressed && self.window < WIDEST_WINDOW && *pool >= self.window as usize {
                *pool -= self.window as usize;
                bytes += self.window;
                self.window *= 2;
            }
        }
        let changed =
            std::mem::replace(&mut self.throttled, pressure.throttles) != pressure.throttles;
        let worth_it = messages >= MESSAGE_WINDOW / 4 || messages > 0 && self.withheld > 0;
        if !(is_first || changed || bytes > 0 || worth_it) {
            return None;
        }
        self.messages = self.withheld;
        Some(Header {
            kind: kind::CREDIT,
            flags: if pressure.throttles { flag::THROTTLED } else { 0 },
            id: self.window,
            tag: bytes.into(),
            data: messages.into(),
            ..Header::default()
        })
    }

    /// What this lane has taken from the pool.
    pub fn borrowed(&self) -> usize {
        (self.window - FIRST_WINDOW) as usize
    }
}

/// The longest message that may go unasked within a `window`.
fn longest_in(window: u32) -> u32 {
    window / 2
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sender_whose_messages_were_all_read_never_waits() {
        let (mut sender, mut receiver) = (SendCredit::default(), ReceiveWindow::default());
        let mut pool = 1 << 20;
        sender.refill(&receiver.grant(Pressure::default(), &mut pool).unwrap());
        for round in 0..50_000_usize {
            let len = (round * 7919) % (1 << (round % 21));
            let pressure = Pressure::of(0, round % 3000 * (32 << 10));
            sender.messages -= 1;
            match sender.mode(len, 1 << 20) {
                SendMode::Wait => panic!("stuck in round {round}"),
                SendMode::Eager => {
                    sender.spend(len);
                    assert!(receiver.admit(len as u32));
                }
                SendMode::Rendezvous => assert!(receiver.admit(0)),
            }
            if receiver.is_due()
                && let Some(credit) = receiver.grant(pressure, &mut pool)
            {
                sender.refill(&credit);
            }
        }
        assert_eq!(pool + receiver.borrowed(), 1 << 20);
    }

    #[test]
    fn spending_more_than_was_given_is_caught() {
        let open = || {
            let mut receive_window = ReceiveWindow::default();
            receive_window.grant(Pressure::default(), &mut 0).unwrap();
            receive_window
        };
        assert!(open().admit(FIRST_WINDOW) && !open().admit(FIRST_WINDOW + 1));
        let mut receive_window = open();
        assert_eq!((0..=MESSAGE_WINDOW).filter(|_| !receive_window.admit(0)).count(), 1);
    }

    #[test]
    fn a_newcomer_gets_nothing_that_the_receiver_has_no_room_for() {
        let (mut sender, mut receiver) = (SendCredit::default(), ReceiveWindow::default());
        assert_eq!(receiver.grant(Pressure::of(NEWCOMER_CEILING, 0), &mut 0), None);
        sender.refill(&receiver.grant(Pressure::of(0, BYTE_CEILING), &mut 0).unwrap());
        assert!(sender.is_open && !sender.covers(FREE_BYTES + 1));
        sender.refill(&receiver.grant(Pressure::of(0, BYTE_BUDGET), &mut 0).unwrap());
        assert!(sender.covers(4096) && sender.mode(4096, 1 << 20) == SendMode::Rendezvous);
    }
}
