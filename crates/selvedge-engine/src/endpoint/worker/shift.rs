//! One spell of the service thread's standing in: when the program is back from it, and whether it has helped.

use std::time::{Duration, Instant};

/// Calls in quick succession that show a program to be back.
const QUICK: u8 = 16;
/// So do this many that find work, however far apart, with no help in between. Their input has woken the service
/// thread for nothing.
const FRUITFUL: u8 = 4;

/// A `gap` is [what a program is away for](crate::endpoint::heartbeat::gap) at the least.
#[derive(Default)]
pub(super) struct Shift {
    /// When the call that is under way began, if it may be a long one, and when the last one ended.
    began: Option<Instant>,
    ended: Option<Instant>,
    quick: u8,
    fruitful: u8,
    /// When the service thread first did what a peer was waiting for, since the last call.
    served: Option<Instant>,
    has_helped: bool,
}

impl Shift {
    pub fn begin_call(&mut self, now: Instant) {
        self.began = Some(now);
    }

    /// Says whether the program is back.
    pub fn end_call(&mut self, has_moved: bool, now: Instant, gap: Duration) -> bool {
        let began = self.began.take().unwrap_or(now);
        self.review(began, gap);
        let is_quick = self.ended.replace(now).is_some_and(|ended| began - ended < gap);
        self.quick = if is_quick { self.quick.saturating_add(1) } else { 0 };
        self.fruitful = self.fruitful.saturating_add(has_moved.into());
        self.served = None;
        self.quick >= QUICK || self.fruitful >= FRUITFUL
    }

    pub fn note_served(&mut self, now: Instant) {
        self.served.get_or_insert(now);
    }

    /// Whether a peer has been spared a gap's wait since this was last asked.
    pub fn take_help(&mut self, now: Instant, gap: Duration) -> bool {
        self.review(now, gap);
        std::mem::take(&mut self.has_helped)
    }

    fn review(&mut self, away_until: Instant, gap: Duration) {
        if self.served.take_if(|served| away_until - *served >= gap).is_some() {
            (self.has_helped, self.fruitful) = (true, 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GAP: Duration = Duration::from_micros(200);

    /// The call, of 100 that are `apart`, that ends a shift. A peer is served `ahead` of each.
    fn last_call(apart: Duration, has_moved: bool, ahead: Option<Duration>) -> (Option<u32>, bool) {
        let (mut shift, start) = (Shift::default(), Instant::now());
        let last = (1..=100).find(|&call| {
            let now = start + call * apart;
            ahead.inspect(|&ahead| shift.note_served(now - ahead));
            shift.end_call(has_moved, now, GAP)
        });
        (last, shift.take_help(start, GAP))
    }

    #[test]
    fn a_program_that_polls_in_vain_is_back_only_if_it_does_so_steadily() {
        assert_eq!(last_call(GAP / 2, false, None), (Some(17), false));
        assert_eq!(last_call(GAP, false, None), (None, false));
    }

    #[test]
    fn one_that_finds_its_own_work_is_back_unless_peers_are_being_spared_a_wait() {
        assert_eq!(last_call(5 * GAP, true, None), (Some(4), false));
        assert_eq!(last_call(5 * GAP, true, Some(GAP / 2)), (Some(4), false));
        assert_eq!(last_call(5 * GAP, true, Some(GAP)), (None, true));
    }
}
