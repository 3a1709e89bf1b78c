//! Keeps a lane from sending more than its peer has receives posted for. A send that finds none is
//! refused, and its whole queue pair then stands still for a timer.
//!
//! Two flags travel as a send's immediate data. One send in [`STEP`] asks, and the peer answers once it
//! has taken that send from its queue.

/// The sends that may be unanswered. With one batch of completions that are still being read, and the
/// answers, that is fewer than an endpoint's first receives.
pub const WINDOW: u32 = 156;
const STEP: u32 = 120;
const ASKS: u32 = 1;
const ANSWERS: u32 = 2;

pub struct Window {
    left: u32,
    /// The peer has asked, and has not been answered.
    pub owes: bool,
}

impl Window {
    pub const NEW: Self = Self { left: WINDOW, owes: false };

    #[inline(always)]
    pub fn is_open(&self) -> bool {
        self.left != 0
    }

    /// Whether it is open, and the next send has no flags.
    #[inline(always)]
    pub fn is_far_from_asking(&self) -> bool {
        self.left > WINDOW - STEP + 1
    }

    /// Counts a send while the window is open, and returns its flags.
    #[inline(always)]
    pub fn spend(&mut self) -> u32 {
        self.left -= 1;
        if self.left == WINDOW - STEP { ASKS } else { 0 }
    }

    /// The same for a send that carries any answer that is owed, for which it need not be open.
    pub fn spend_and_answer(&mut self) -> u32 {
        let asks = if self.is_open() { self.spend() } else { 0 };
        asks | if std::mem::take(&mut self.owes) { ANSWERS } else { 0 }
    }

    /// Takes in the peer's flags.
    pub fn hear(&mut self, flags: u32) {
        self.owes |= flags & ASKS != 0;
        if flags & ANSWERS != 0 {
            self.left = (self.left + STEP).min(WINDOW);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_ends_that_both_flood_keep_moving_and_stay_within_the_window() {
        let (mut a, mut b) = (Window::NEW, Window::NEW);
        let flood = |window: &mut Window| {
            let may_send = |window: &Window| window.is_open() || window.owes;
            Vec::from_iter(std::iter::from_fn(|| {
                may_send(window).then(|| window.spend_and_answer())
            }))
        };
        let mut total = 0;
        for _ in 0..100 {
            let (from_a, from_b) = (flood(&mut a), flood(&mut b));
            assert!(from_a.len().max(from_b.len()) <= WINDOW as usize);
            total += from_a.len().min(from_b.len());
            from_a.into_iter().for_each(|flags| b.hear(flags));
            from_b.into_iter().for_each(|flags| a.hear(flags));
        }
        assert!(total >= 49 * STEP as usize);
    }
}
