//! Bytes that came before their receive, on their way from a holding buffer to GPU memory.

use std::task::Poll;

use selvedge_gpu::Store;
use selvedge_protocol::frame::{Header, Status};
use selvedge_transport::Lanes;

use super::transfer::{Destination, Stage, Transfer};
use super::{Inbound, NOBODY};
use crate::bytes::Bytes;
use crate::peer::Peers;
use crate::receive::{Matched, Whole};
use crate::staging;

/// Its transfer does not end until this has.
pub(super) struct Early {
    pub store: Store,
    bytes: Bytes,
}

impl Inbound {
    /// Takes on a message that its receiver had all of, unless that is no longer one of ours. Its receive
    /// then comes back.
    pub fn store_whole(
        &mut self,
        peers: &mut Peers<impl Lanes>,
        whole: &mut Whole<'_>,
        matched: Matched,
    ) -> Option<Matched> {
        let is_it = |&index: &u16| {
            self.contexts.get(index).is_some_and(|it| whole.is_of(&it.receiver, it.key))
        };
        let Some(context) = self.context_indexes().find(is_it) else { return Some(matched) };
        let (len, held) = (whole.bytes.len(), Destination::Hold(std::mem::take(&mut whole.bytes)));
        let header = Header { context, ..Header::default() };
        let transfer = Transfer::new(peers, NOBODY, &header, (len, None), held);
        let token = self.transfers.insert(Transfer {
            answer: None,
            got: len,
            stage: Stage::Whole,
            ..transfer
        });
        self.hand_over(peers, token, Some(matched))
    }

    /// Starts on the first `bytes` of a transfer that has just got its receive.
    pub(super) fn store_early(&mut self, peers: &mut Peers<impl Lanes>, token: u32, bytes: Bytes) {
        let transfer = &mut self.transfers[token as usize];
        transfer.early = Some(Box::new(Early { store: Store::default(), bytes }));
        let _ = transfer.poll_early();
        self.storing.push_back(token);
        self.advance_early(peers);
        peers.note_work();
    }

    /// Ends those that have landed, in order. It takes the place of reading the lane [`NOBODY`].
    pub fn advance_early(&mut self, peers: &mut Peers<impl Lanes>) {
        while let Some(&token) = self.storing.front() {
            let transfer = self.transfers.get_mut(token as usize);
            match transfer.and_then(|it| Some((it.poll_early()?, it))) {
                Some((Poll::Pending, _)) => {
                    self.scratch.list(NOBODY);
                    return peers.ensure_callbacks();
                }
                Some((Poll::Ready(true), transfer)) => {
                    transfer.early = None;
                    if let Stage::Whole = transfer.stage {
                        self.arrive(peers, token);
                    }
                }
                Some((Poll::Ready(false), _)) => {
                    self.divert(peers, token, Status::Failed, staging::FAILED)
                }
                None => {}
            }
            self.storing.pop_front();
        }
    }
}

impl Transfer {
    /// Whether its early bytes are in place, unless it has none.
    fn poll_early(&mut self) -> Option<Poll<bool>> {
        let Destination::Receive(matched) = &self.destination else { return None };
        let Early { store, bytes } = self.early.as_deref_mut()?;
        Some(store.poll(&matched.buffer, bytes[..].into()))
    }
}
