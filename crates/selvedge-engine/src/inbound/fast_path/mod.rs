//! Fast paths for frames that have come in one piece, and need nothing unusual.
//!
//! Each either does the whole job or changes nothing, and then the general path does it.

mod access;
mod messages;

use selvedge_protocol::frame::kind;
use selvedge_transport::{Lanes, Readiness};

use super::Inbound;
use crate::CompletionBatch;
use crate::operations::Operations;
use crate::peer::{PeerId, Peers};

impl Inbound {
    /// Handles a run of frames of the kind that comes `next` from a peer, and says whether it could.
    #[inline(always)]
    pub fn read_in_place(
        &mut self,
        (peers, operations): (&mut Peers<impl Lanes>, &mut Operations),
        id: PeerId,
        next: u8,
        batch: &mut CompletionBatch<'_>,
    ) -> bool {
        match next {
            kind::MESSAGE => self.read_messages_in_place(peers, id, batch),
            kind::REPLY | kind::DONE => operations.read_answers_in_place(peers, id, batch),
            kind::PUT => self.write_in_place(peers, id),
            kind::WRITE => self.write_and_report_in_place(peers, id, batch),
            kind::READ => self.reply_in_place(peers, id),
            kind::ATOMIC => self.update_in_place(peers, id),
            Readiness::ACCESSED => operations.reap_accesses(peers, id, batch),
            _ => false,
        }
    }
}
