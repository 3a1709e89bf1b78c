//! One lane's copies and offers, and how the copies are shared out among its stripes.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::time::{Duration, Instant};

use super::connection::{LONGEST_PIECE, Lent, MOST_PIECES, Piece, Serial, Stripe};
use crate::{Direction, LaneId, Outcome, Transport};

/// A smaller share is not worth a frame.
const SHORTEST_PIECE: usize = 8 << 10;
/// If several stripes wait for longer and none hears anything, a program was away.
const LONGEST_SILENCE: Duration = Duration::from_millis(5);
/// Taking a piece over must gain at least this many seconds.
const LEAST_GAIN: f64 = 2e-3;

pub(super) struct Copy {
    pub token: u32,
    pub serial: Serial,
    /// The peer's.
    pub offer: Serial,
    pub way: Direction,
    /// What no stripe has been asked for.
    pub unasked: VecDeque<Range<usize>>,
    /// How many bytes are not known to be in place.
    pub left: usize,
}

#[derive(Default)]
pub(super) struct Trunk {
    pub lent: Lent,
    /// By token.
    pub offers: BTreeMap<u32, Serial>,
    /// Oldest first.
    pub copies: VecDeque<Copy>,
    /// The copies that have ended, for the next poll to report.
    pub ended: Vec<(u32, Outcome)>,
    pub stripes: Vec<Stripe>,
    heard_at: Option<Instant>,
}

impl Trunk {
    pub fn is_idle(&self) -> bool {
        self.stripes.is_empty() && self.copies.is_empty() && self.ended.is_empty()
    }

    /// Nothing touches the buffer afterwards.
    pub fn release(&mut self, serial: Serial) {
        if let Some((buffer, _)) = self.lent.remove(&serial) {
            self.stripes.iter_mut().for_each(|stripe| stripe.release(serial, &buffer));
        }
    }

    /// Ends the copy at `index`. With no `outcome`, nobody is told.
    pub fn end_copy(&mut self, index: usize, outcome: Option<Outcome>) {
        if let Some(copy) = self.copies.remove(index) {
            self.release(copy.serial);
            self.ended.extend(outcome.map(|outcome| (copy.token, outcome)));
        }
    }

    fn copy_of(&self, piece: &Piece) -> Option<usize> {
        // Serials grow.
        self.copies.binary_search_by_key(&piece.copy?, |copy| copy.serial).ok()
    }

    /// Leaves a stripe's pieces to the others.
    pub fn remove_stripe(&mut self, lane: LaneId) {
        let Some(index) = self.stripes.iter().position(|it| it.lane == lane) else { return };
        for piece in self.stripes.remove(index).asked {
            if let Some(index) = self.copy_of(&piece) {
                self.copies[index].unasked.push_back(piece.offset..piece.offset + piece.len);
            }
        }
    }

    /// Acts on what a stripe has been sent.
    pub fn read(&mut self, lanes: &mut impl Transport, lane: LaneId, now: Instant) {
        let Some(at) = self.stripes.iter().position(|it| it.lane == lane) else { return };
        let silence = self.heard_at.replace(now).map_or(Duration::ZERO, |before| now - before);
        if self.stripes.iter().filter(|stripe| !stripe.asked.is_empty()).count() > 1 {
            let pause = silence.saturating_sub(LONGEST_SILENCE);
            self.stripes.iter_mut().for_each(|stripe| stripe.pace.excuse(pause, now));
        }
        self.stripes[at].used_at = now;
        while let Some((piece, is_carried)) = self.stripes[at].read(lanes, &self.lent, now) {
            let Some(index) = self.copy_of(&piece) else { continue };
            self.copies[index].left -= piece.len;
            if !is_carried || self.copies[index].left == 0 {
                self.end_copy(
                    index,
                    Some(if is_carried { Outcome::Done } else { Outcome::Declined }),
                );
            }
        }
    }

    /// Asks for what the stripes have room for and sends what they will take. Says whether they took anything.
    pub fn write(&mut self, lanes: &mut impl Transport, now: Instant) -> bool {
        if self.stripes.iter().all(|stripe| stripe.asked.is_empty()) {
            self.heard_at = Some(now);
        }
        if self.copies.iter_mut().all(|copy| share_out(copy, &mut self.stripes, now)) {
            (0..self.stripes.len()).for_each(|idle| _ = self.take_over(idle, now));
        }
        self.stripes.iter_mut().fold(false, |moved, stripe| stripe.write(lanes, &self.lent) | moved)
    }

    /// Has a stripe with nothing to do ask for a piece that another would take far longer over. So a rail
    /// that is slower than was thought, or has died, holds up no copy.
    fn take_over(&mut self, idle: usize, now: Instant) -> Option<()> {
        let rate = Some(&self.stripes[idle]).filter(|it| it.asked.is_empty())?.rate(now);
        let (slow, at, copy) = self.stripes.iter().enumerate().find_map(|(slow, stripe)| {
            let is_wanted = |piece: &Piece| !piece.is_taken_over && self.copy_of(piece).is_some();
            let at = stripe.asked.iter().rposition(is_wanted)?;
            let ahead: usize = stripe.asked.range(..=at).map(|piece| piece.len).sum();
            let piece = &stripe.asked[at];
            let gains =
                ahead as f64 / stripe.rate(now) > 3.0 * piece.len as f64 / rate + LEAST_GAIN;
            gains.then_some((slow, at, self.copy_of(piece)?))
        })?;
        let piece = Piece { is_taken_over: true, ..self.stripes[slow].asked[at] };
        self.stripes[slow].asked[at].copy = None;
        self.stripes[idle].ask(piece, self.copies[copy].offer, now);
        Some(())
    }
}

/// Asks for a copy's pieces so that all the stripes should finish it together. False means that some must
/// wait for room.
fn share_out(copy: &mut Copy, stripes: &mut [Stripe], now: Instant) -> bool {
    while let Some(range) = copy.unasked.front() {
        let unasked: usize = copy.unasked.iter().map(Range::len).sum();
        let backlog: usize = stripes.iter().map(|stripe| stripe.pace.backlog).sum();
        let end = (unasked + backlog) as f64 / stripes.iter().map(|it| it.rate(now)).sum::<f64>();
        let free_at =
            |stripe: &Stripe| (stripe.pace.backlog + SHORTEST_PIECE) as f64 / stripe.rate(now);
        let soonest = stripes.iter().map(free_at).fold(f64::MAX, f64::min);
        let bid = |stripe: &Stripe| {
            let share = ((end * stripe.rate(now)) as usize).saturating_sub(stripe.pace.backlog);
            let len = share.clamp(SHORTEST_PIECE, LONGEST_PIECE).min(stripe.pace.window / 4);
            let has_room =
                stripe.pace.backlog + len <= stripe.pace.window && stripe.asked.len() < MOST_PIECES;
            (has_room && (share >= SHORTEST_PIECE || free_at(stripe) <= soonest)).then_some(len)
        };
        let bids = stripes.iter_mut().filter_map(|stripe| Some((bid(stripe)?, stripe)));
        let Some((len, stripe)) = bids.min_by(|a, b| free_at(a.1).total_cmp(&free_at(b.1))) else {
            return false;
        };
        let (offset, len) = (range.start, len.min(range.len()));
        let piece =
            Piece { copy: Some(copy.serial), offset, len, way: copy.way, is_taken_over: false };
        stripe.ask(piece, copy.offer, now);
        copy.unasked[0].start += len;
        if copy.unasked[0].is_empty() {
            copy.unasked.pop_front();
        }
    }
    true
}
