//! The fast path for answers that have come in one piece.

use selvedge_protocol::frame::{flag, kind};
use selvedge_transport::Lanes;

use crate::operations::Operations;
use crate::operations::request::Stage;
use crate::peer::{PeerId, Peers};
use crate::{Completion, CompletionBatch};

impl Operations {
    /// Completes requests that have had their whole answer, and says whether there were any.
    #[inline(never)]
    pub fn read_answers_in_place(
        &mut self,
        peers: &mut Peers<impl Lanes>,
        id: PeerId,
        batch: &mut CompletionBatch<'_>,
    ) -> bool {
        let Some((peer, network)) = peers.split(id) else { return false };
        if !peer.is_between_frames() || peer.has_barriers() || peer.has_loans() {
            return false;
        }
        let count = network.read_in_place(
            id,
            #[inline(always)]
            |header, payload| {
                let Some(request) = self.requests.get(header.id as usize) else { return false };
                let is_ours = request.peer == id
                    && request.stage == Stage::Sent
                    && !(request.is_offered | request.is_abandoned);
                if !is_ours || header.tag != 0 || batch.is_full() {
                    return false;
                }
                if request.fetches() {
                    let is_whole = header.kind == kind::REPLY
                        && header.has(flag::LAST)
                        && (request.received, request.buffer.len()) == (0, payload.len());
                    let target = request.buffer.first_target(payload.len()).filter(|_| is_whole);
                    let Some(target) = target else { return false };
                    target.copy_from(payload);
                } else if header.kind != kind::DONE || header.flags != 0 || !payload.is_empty() {
                    return false;
                }
                if let Some(bindings) = self.senders.get(request.sender as usize) {
                    let completion = Completion::new(request.context, request.kind);
                    batch.succeed(bindings, completion, request.demand.asked);
                }
                peer.note_ended(request.demand.sort, request.demand.is_copied);
                self.requests.try_remove(header.id as usize);
                true
            },
        );
        peer.note_frames(count);
        count > 0
    }
}
