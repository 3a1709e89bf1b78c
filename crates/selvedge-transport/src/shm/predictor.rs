//! What a lane learns of how its two ends take turns, and how that shapes its use of the cache.
//!
//! Answering a frame costs two transfers of a line: the writer must take it from the polling reader, and
//! the reader must fetch it back. The first can overlap with the work on the frame, if the line is
//! claimed at the right moment. Claimed too soon, it is lost again to the reader's next look. It is claimed
//! with a hint, since a store in its place is up to 30% slower.

use selvedge_process::clock::rough_nanos;

/// The longest that one poll waits for an answer, and the turns to let pass after waiting in vain. It allows for
/// a peer that makes a system call first, as some builds of MPICH yield after every poll.
const PATIENCE_NS: u64 = 2_500;
const TURNS_OFF: u8 = 32;
/// An answer that takes longer than this comes from a core that shares no cache with ours.
const FAR_NS: u64 = 350;
/// More frames than this in one turn are a burst.
const FEW: u32 = 2;
/// This many cells into a burst, a reader that keeps catching up gives the writer a lead.
const LEAD_FROM: i32 = 8;
/// That lasts as long as so many cells have been taking, which between far cores is longer, within these bounds.
const LEAD_CELLS: u64 = 20;
const LEAD_NS: (u64, u64) = (400, 1_600);
/// If that brings fewer than so many cells, the writer is not streaming, and is given none this many times.
const LEAD_IN_VAIN: (u32, u16) = (8, 64);
/// That doubles up to this many times, for as long as no lead pays.
const DOUBLINGS: u8 = 4;
/// Nor is it, if so many reads in a row come too far apart for a lead.
const TRICKLE: u8 = 4;

#[derive(Default)]
pub(super) struct PingPongPredictor {
    /// The writer's count and the reader's, when the peer's turn last began. A run that opens a turn moves one on, so
    /// that it counts as one cell.
    written: u32,
    read: u32,
    /// The kind of the frame that it began with.
    opening: u8,
    /// Many frames have come in this turn, or did in the last.
    pub in_burst: bool,
    /// How many cells the last turn had.
    last_turn: i32,
    /// We last left frames of a burst unread.
    pub is_behind: bool,
    pub is_far: bool,
    /// When we last began to read close behind the writer of a burst, and at what count.
    followed_at: (u64, u32),
    slow_reads: u8,
    /// The reader's count at the last lead, until that has been judged, and the leads to leave out.
    led_at: Option<u32>,
    leads_off: u16,
    doublings: u8,
    may_wait: bool,
    is_waiting: bool,
    turns_off: u8,
    /// The reader's count at our last offer, the offers that we have made at that count, and at the one
    /// before.
    offered_at: u32,
    offers: (u32, u32),
}

impl PingPongPredictor {
    /// How many cells we have written since the peer's turn.
    #[inline(always)]
    pub fn written_since(&self, written: u32) -> u32 {
        written.wrapping_sub(self.written)
    }

    /// How many cells we have written beyond a few, once we have written that many.
    #[inline(always)]
    pub fn written_beyond_few(&self, written: u32) -> Option<u32> {
        self.written_since(written).checked_sub(FEW)
    }

    pub fn is_writing_burst(&self, written: u32) -> bool {
        self.written_since(written) > FEW
    }

    /// How many cells the peer's turn has had. That is below zero while a run that opens it is unread.
    #[inline(always)]
    fn read_since(&self, read: u32) -> i32 {
        read.wrapping_sub(self.read) as i32
    }

    /// Whether its last one had a single frame.
    #[inline(always)]
    pub fn was_lone(&self) -> bool {
        self.last_turn == 1
    }

    /// The peer's turn has another frame, though we have answered the first. A reader that took each for a turn of
    /// its own would never look for a second.
    #[inline(always)]
    pub fn note_longer_turn(&mut self) {
        self.read = self.read.wrapping_sub(1);
    }

    /// Our turn has opened with a run of `more` further cells.
    #[inline(always)]
    pub fn note_run_written(&mut self, more: u32) {
        self.written = self.written.wrapping_add(more);
    }

    /// The same for the peer's.
    #[inline(always)]
    pub fn note_run_read(&mut self, more: u32) {
        self.read = self.read.wrapping_add(more);
    }

    /// Notes that frames have come, of which the first is of this `kind`.
    #[inline(always)]
    pub fn note_input(&mut self, written: u32, read: u32, kind: u8) {
        let is_burst = self.read_since(read) > FEW as i32;
        if self.written == written {
            self.in_burst |= is_burst;
        } else {
            self.last_turn = self.read_since(read);
            (self.written, self.read, self.opening, self.in_burst) =
                (written, read, kind, is_burst);
            // A lead at the end of a burst brings little, and says nothing of the next.
            (self.may_wait, self.led_at) = (true, None);
        }
    }

    /// Call before reading in a burst. Close behind its writer, a reader takes lines that are
    /// still to be written, and each must then travel twice more.
    #[inline(always)]
    pub fn keep_distance(&mut self, read: u32) {
        match self.leads_off.checked_sub(1) {
            Some(left) => self.leads_off = left,
            None => self.give_lead(read),
        }
    }

    #[cold]
    #[inline(never)]
    fn give_lead(&mut self, read: u32) {
        let last = self.led_at.take_if(|before| *before != read);
        let has_paid = last.map(|before| read.wrapping_sub(before) >= LEAD_IN_VAIN.0);
        if has_paid == Some(true) {
            self.doublings = 0;
        }
        if has_paid == Some(false) || self.slow_reads == TRICKLE {
            (self.leads_off, self.slow_reads) = (LEAD_IN_VAIN.1 << self.doublings, 0);
            self.doublings = DOUBLINGS.min(self.doublings + u8::from(has_paid.is_some()));
        } else if !self.is_behind && self.has_far_to_go(read) {
            let start = rough_nanos();
            let (then, before) = std::mem::replace(&mut self.followed_at, (start, read));
            let (took, cells) = (start.wrapping_sub(then), read.wrapping_sub(before).max(1));
            if took < LEAD_NS.1 {
                (self.led_at, self.slow_reads) = (Some(read), 0);
                let lead = (LEAD_CELLS * took / u64::from(cells)).clamp(LEAD_NS.0, LEAD_NS.1);
                while rough_nanos().wrapping_sub(start) < lead {}
                self.is_behind = true;
            } else {
                self.slow_reads += 1;
            }
        }
    }

    /// Whether the peer's burst is well under way, and not about to end where its last one did.
    fn has_far_to_go(&self, read: u32) -> bool {
        let so_far = self.read_since(read);
        so_far > LEAD_FROM && so_far.abs_diff(self.last_turn) > LEAD_IN_VAIN.0
    }

    /// Notes a buffer that could be offered, and says whether it seems to be one of a burst.
    pub fn note_offer(&mut self, read: u32) -> bool {
        if std::mem::replace(&mut self.offered_at, read) != read {
            self.offers = (0, self.offers.0);
        }
        self.offers.0 = self.offers.0.saturating_add(1);
        self.offers.0.max(self.offers.1) > FEW
    }

    /// The kind of frame to expect, once in each of our turns, if the peer has been answering promptly.
    #[inline(always)]
    pub fn expect_answer(&mut self, written: u32) -> Option<u8> {
        if !self.may_wait || self.written == written {
            return None;
        }
        self.may_wait = false;
        self.is_waiting = self.turns_off == 0;
        self.turns_off = self.turns_off.saturating_sub(1);
        self.is_waiting.then_some(self.opening)
    }

    /// Looks until something is found, if an answer is expected. Everything that leads up to reading a
    /// frame is then done by the time that it comes.
    #[inline(always)]
    pub fn wait<T>(&mut self, look: impl Fn() -> Option<T>) -> Option<T> {
        if !std::mem::take(&mut self.is_waiting) {
            return None;
        }
        let start = rough_nanos();
        loop {
            // Reading the clock also spaces the looks.
            let waited = rough_nanos().wrapping_sub(start);
            if let Some(found) = look() {
                self.is_far = waited > FAR_NS;
                return Some(found);
            }
            if waited > PATIENCE_NS {
                self.turns_off = TURNS_OFF;
                return None;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_that_does_not_answer_is_seldom_waited_for() {
        let (mut predictor, mut waits) = (PingPongPredictor::default(), 0);
        for turn in 1..=10 * (u32::from(TURNS_OFF) + 1) {
            predictor.note_input(turn, turn, 7);
            assert_eq!(predictor.expect_answer(turn), None, "nothing has been sent");
            for _poll in 0..3 {
                waits += u32::from(predictor.expect_answer(turn + 1) == Some(7));
                assert_eq!(predictor.wait(|| None::<()>), None);
            }
        }
        assert_eq!(waits, 10);
    }
}
