//! Fast paths for frames that come and go in one piece, and need nothing unusual.
//!
//! Each either does the whole job or changes nothing, and then the general path does it. They keep
//! values in registers: copying a structure through the stack can stall behind the store to a ring,
//! which is itself waiting for the peer's cache.

mod departures;
mod messages;
mod sent;
mod words;

pub(super) use departures::Departures;
pub(super) use messages::Reader;
use selvedge_protocol::frame::kind;
use selvedge_transport::{LaneId, Lanes};
pub(super) use sent::Sent;
pub use words::Word;

use super::Worker;
use crate::CompletionBatch;

impl<T: Lanes> Worker<T> {
    /// Handles a run of frames of the kind that comes `next` on a link, and says whether it could.
    #[inline(always)]
    pub(super) fn read_in_place(
        &mut self,
        link: LaneId,
        next: u8,
        batch: &mut CompletionBatch<'_>,
    ) -> bool {
        match next {
            kind::MESSAGE => self.read_messages_in_place(link, batch, true),
            kind::REPLY | kind::DONE => self.read_answers_in_place(link, batch),
            kind::READ | kind::WRITE | kind::ATOMIC => self.read_request_in_place(link),
            _ => false,
        }
    }
}
