//! Ending a run of a peer's requests with few frames.
//!
//! A frame for each would fill the way back as fast as the requests fill theirs.

use selvedge_protocol::frame::{Header, MoreDone, Status};
use selvedge_transport::Lanes;

use super::state::Phase;
use super::{Owed, PeerId, Peers};

const IN_A_FRAME: usize = 1 + MoreDone::MOST;

/// Requests that have been carried out, and are each owed an [`Owed::Receipt`].
#[derive(Default)]
pub(crate) struct Receipts {
    requests: [u32; 2 * IN_A_FRAME],
    len: usize,
}

impl Receipts {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub fn is_full(&self) -> bool {
        self.len >= self.requests.len()
    }

    /// It must not be full.
    #[inline(always)]
    pub fn add_if(&mut self, is_wanted: bool, request: u32) {
        self.requests[self.len] = request;
        self.len += usize::from(is_wanted);
    }
}

impl<T: Lanes> Peers<T> {
    #[inline(always)]
    pub fn send_receipts(&mut self, id: PeerId, receipts: &Receipts) {
        match receipts.len {
            0 => {}
            1 => {
                self.answer(id, receipts.requests[0], Status::Done, Owed::Receipt);
                self.network.note_lone_answer(id);
            }
            len => self.send_many_receipts(id, &receipts.requests[..len]),
        }
    }

    #[inline(never)]
    fn send_many_receipts(&mut self, id: PeerId, requests: &[u32]) {
        for run in requests.chunks(IN_A_FRAME) {
            let (peer, more) = (&mut self.table[id as usize], MoreDone::of(&run[1..]));
            let header =
                Header { len: more.bytes().len() as u32, ..Header::done(run[0], Status::Done) };
            let is_sent = peer.frames.is_empty()
                && peer.phase == Phase::Open
                && !peer.is_stock()
                && peer.start_short((&mut self.network, id), &header, |room| {
                    room.copy_from(more.bytes().into());
                });
            if !is_sent {
                run.iter().for_each(|&it| self.answer(id, it, Status::Done, Owed::Receipt));
            }
        }
    }
}
