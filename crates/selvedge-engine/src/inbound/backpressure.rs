//! Leaving an unexpected message in its lane, while the program is busy with earlier ones.
//!
//! To keep it costs a second copy, and frees its sender to get further ahead. A receiver that has fallen behind
//! would then never catch up. Only a poll that has results for its reader leaves anything, so nobody waits in vain.

use selvedge_protocol::frame::kind;
use selvedge_transport::Lanes;

use super::Inbound;
use crate::CompletionBatch;
use crate::peer::{PeerId, Peers};
use crate::receive::Envelope;

/// The most polls for which one message holds up the frames behind it.
const LONGEST_WAIT: u16 = 256;
/// A program that is catching up may poll this many times for each message that it collects.
const POLLS_A_MESSAGE: u8 = 3;

/// How long the first message in a lane has been left there.
#[derive(Default)]
pub(super) struct Wait {
    /// Which of its sender's frames it is, counting from 1.
    frame: u32,
    polls: u16,
    /// How many unexpected messages the program had collected at the last poll, and for how many more that will do.
    collected: u32,
    grace: u8,
}

impl Wait {
    /// Whether to leave it once more. The first time needs no reason, since its receive may well come next.
    fn goes_on(&mut self, frame: u32, collected: u32) -> bool {
        let is_new = std::mem::replace(&mut self.frame, frame) != frame;
        let has_collected = std::mem::replace(&mut self.collected, collected) != collected;
        self.polls = if is_new { 0 } else { self.polls.saturating_add(1) };
        self.grace = if has_collected { POLLS_A_MESSAGE } else { self.grace.saturating_sub(1) };
        is_new || self.grace > 0 && self.polls < LONGEST_WAIT
    }
}

impl Inbound {
    /// Whether a peer's `next` frame stays in its lane for this poll, if it is a message that could.
    #[inline(always)]
    pub fn leaves_message(
        &mut self,
        peers: &mut Peers<impl Lanes>,
        (id, next): (PeerId, u8),
        batch: &CompletionBatch<'_>,
    ) -> Option<bool> {
        let could = next == kind::MESSAGE && batch.has_results();
        could.then(|| self.leaves_unexpected(peers, id, batch))?
    }

    #[inline(never)]
    fn leaves_unexpected(
        &mut self,
        peers: &mut Peers<impl Lanes>,
        id: PeerId,
        batch: &CompletionBatch<'_>,
    ) -> Option<bool> {
        let (peer, network) = peers.split(id).filter(|(peer, _)| peer.is_between_frames())?;
        let header = network.preview(id)?;
        let (mut state, _) = self.contexts.lock(header.context)?;
        if state.expects(&Envelope::of(&header, peer.source(), header.len as usize)) {
            return None;
        }
        if state.take_vain_peek() {
            return Some(false);
        }
        let (frame, collected) = (peer.frames_read().wrapping_add(1), state.collected());
        drop(state);
        let wait = &mut self.arrivals(id).wait;
        let leaves = wait.goes_on(frame, collected);
        if leaves && wait.grace > 0 {
            batch.note_catching_up();
        }
        Some(leaves)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For how many polls a message is left, if the program collects one at each `period` of them.
    fn polls_left(period: u32) -> usize {
        let mut wait = Wait::default();
        (0..).take_while(|poll| wait.goes_on(1, poll / period)).count()
    }

    #[test]
    fn a_message_waits_only_while_the_program_catches_up_and_never_for_ever() {
        assert_eq!([1, u32::MAX].map(polls_left), [usize::from(LONGEST_WAIT), 1]);
    }
}
