//! The fast path for answers that have come in one piece.

use selvedge_memory::Source;
use selvedge_protocol::frame::{Header, flag, kind};
use selvedge_transport::Lanes;

use crate::operations::Operations;
use crate::operations::answers::more_done;
use crate::operations::request::{Request, Stage};
use crate::peer::{Peer, PeerId, Peers};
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
                let Some(request) = self.plainly_awaited(id, header.id) else { return false };
                if header.tag != 0 || batch.is_full() {
                    return false;
                }
                if request.fetches() {
                    let is_whole = header.kind == kind::REPLY
                        && header.has(flag::LAST)
                        && (request.received, request.buffer.len()) == (0, payload.len());
                    let target = request.buffer.first_target(payload.len()).filter(|_| is_whole);
                    let Some(target) = target else { return false };
                    target.copy_from(payload);
                } else if header.kind != kind::DONE || header.flags != 0 {
                    return false;
                } else if !payload.is_empty() {
                    return self.succeed_all((peer, id), *header, payload, batch);
                }
                self.succeed(peer, header.id, batch);
                true
            },
        );
        peer.note_frames(count);
        count > 0
    }

    /// The request that a peer's frame names, if its answer is all that it takes to end it.
    #[inline(always)]
    fn plainly_awaited(&self, id: PeerId, token: u32) -> Option<&Request> {
        self.requests.get(token as usize).filter(|request| {
            request.peer == id
                && request.stage == Stage::Sent
                && !(request.is_offered | request.is_abandoned)
        })
    }

    /// Ends such a request. `batch` must not be full.
    #[inline(always)]
    fn succeed(&mut self, peer: &mut Peer, token: u32, batch: &mut CompletionBatch<'_>) {
        let Some(request) = self.requests.get(token as usize) else { return };
        if let Some(bindings) = self.senders.get(request.sender as usize) {
            let completion = Completion::new(request.context, request.kind);
            batch.succeed(bindings, completion, request.demand.asked);
        }
        peer.note_ended(request.demand.sort, request.demand.is_copied);
        self.requests.try_remove(token as usize);
    }

    /// Ends every request that a `DONE` with a `payload` names, or none.
    #[inline(never)]
    fn succeed_all(
        &mut self,
        (peer, id): (&mut Peer, PeerId),
        header: Header,
        payload: Source<'_>,
        batch: &mut CompletionBatch<'_>,
    ) -> bool {
        let Some(more) = more_done(&header, payload) else { return false };
        let is_plain = |token| self.plainly_awaited(id, token).is_some_and(|it| !it.fetches());
        let are_plain = more.after(header.id).all(is_plain);
        if are_plain {
            let mut nobody = CompletionBatch::none();
            more.after(header.id).for_each(|token| {
                self.succeed(peer, token, if batch.is_full() { &mut nobody } else { batch })
            });
        }
        are_plain
    }
}
