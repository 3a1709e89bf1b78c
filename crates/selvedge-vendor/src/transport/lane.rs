//! One lane: an ordered stream made of packets that may complete in any order.

use std::collections::{HashMap, VecDeque};
use std::time::Instant;

use selvedge_ffi::fi_addr_t;
use selvedge_transport::{Fault, LaneId, kind};

use super::access::Accesses;
use super::packets::PREFIX;
use super::patience::{self, Wait};

/// A packet that has arrived, and the part of it that is still to be read.
#[derive(Clone, Copy)]
pub struct Arrived {
    pub slot: u32,
    pub start: usize,
    pub end: usize,
}

#[derive(Default)]
pub struct Lane {
    /// What the peer's packets start with: the lane's number below, and random bits above, so that
    /// a late packet cannot reach another lane of the same number.
    pub cookie: u64,
    /// The peer's address and cookie, once its lane address has come.
    pub peer: Option<(fi_addr_t, u64)>,
    /// Its handshake has ended.
    pub is_attached: bool,
    pub probe: Wait,
    pub refusal: Wait,
    gap: Wait,
    pub sent: u32,
    /// Sends whose completions are awaited, oldest first: each one's slot until it has come, and the
    /// count of packets that it ends.
    pub in_flight: VecDeque<(Option<u32>, u32)>,
    /// The count of packets that have left.
    pub confirmed: u32,
    /// Whether the last packet was injected, so that nothing will say when it has left.
    pub is_unconfirmed: bool,
    expected: u32,
    early: HashMap<u32, Arrived>,
    pub inbox: VecDeque<Arrived>,
    /// When the peer's socket closed, or a packet last came after that.
    pub hung_up: Option<Instant>,
    /// When a send first failed. The peer may be gone, though its socket has yet to say so.
    pub send_failed: Option<Instant>,
    pub fault: Option<Fault>,
    pub is_reported: bool,
    pub is_closed: bool,
    pub accesses: Accesses,
}

pub fn number(cookie: u64) -> LaneId {
    cookie as LaneId
}

impl Lane {
    pub fn new(lane: LaneId, salt: [u8; 4]) -> Self {
        Self {
            cookie: u64::from(u32::from_ne_bytes(salt)) << 32 | u64::from(lane),
            ..Self::default()
        }
    }

    #[inline]
    pub fn prefix(&self, peer_cookie: u64) -> [u8; PREFIX] {
        let mut prefix = [0; PREFIX];
        prefix[..8].copy_from_slice(&peer_cookie.to_le_bytes());
        prefix[8..].copy_from_slice(&self.sent.to_le_bytes());
        prefix
    }

    /// It has begun to send a frame of this kind.
    #[inline]
    pub fn note_frame(&mut self, sent: u8) {
        let plain = sent & !(kind::ASKING | kind::ACKING);
        self.accesses.follows_message |= matches!(plain, kind::MESSAGE | kind::RTS);
    }

    /// Takes in packet number `sequence`. A second one of that number gives the first back.
    #[inline]
    pub fn accept(&mut self, sequence: u32, packet: Arrived) -> Option<Arrived> {
        self.hung_up = self.hung_up.map(|_| Instant::now());
        if sequence != self.expected {
            return self.early.insert(sequence, packet);
        }
        self.gap.end();
        let mut next = Some(packet);
        while let Some(packet) = next {
            self.inbox.push_back(packet);
            self.expected = self.expected.wrapping_add(1);
            next = if self.early.is_empty() { None } else { self.early.remove(&self.expected) };
        }
        None
    }

    /// The send from `slot` has ended. Completions may come in any order.
    pub fn note_sent(&mut self, slot: u32) {
        self.in_flight.iter_mut().find_map(|(awaited, _)| awaited.take_if(|it| *it == slot));
        while let Some(&(None, count)) = self.in_flight.front() {
            self.in_flight.pop_front();
            if self.fault.is_none() {
                self.confirmed = count;
            }
        }
    }

    /// Whether a packet is missing, and has been for so long that it must be lost.
    #[inline]
    pub fn has_lost_a_packet(&mut self) -> bool {
        !self.early.is_empty() && self.gap.is_over(patience::GAP)
    }

    #[inline]
    pub fn awaits_last_packets(&self) -> bool {
        let since = self.hung_up.max(self.send_failed);
        since.is_some_and(|since| since.elapsed() <= patience::LAST_PACKETS)
    }

    /// Whether it has nothing to report, now or when a wait is over.
    #[inline]
    pub fn is_quiet(&self) -> bool {
        self.inbox.is_empty()
            && self.fault.is_none()
            && self.hung_up.is_none()
            && self.early.is_empty()
    }

    /// The slots that it still holds.
    pub fn into_slots(self) -> impl Iterator<Item = u32> {
        let packets = self.inbox.into_iter().chain(self.early.into_values());
        packets.map(|packet| packet.slot).chain(self.accesses.into_slots())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packets_are_read_in_the_order_sent() {
        let mut lane = Lane { expected: u32::MAX, ..Lane::default() };
        for sequence in [1, 0, 3, u32::MAX] {
            assert!(lane.accept(sequence, Arrived { slot: sequence, start: 0, end: 0 }).is_none());
        }
        assert_eq!(
            lane.inbox.iter().map(|packet| packet.slot).collect::<Vec<_>>(),
            [u32::MAX, 0, 1]
        );
        assert_eq!(lane.into_slots().count(), 4);
    }
}
