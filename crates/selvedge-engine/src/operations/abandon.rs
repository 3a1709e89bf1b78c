//! Taking an operation's buffer back at once, whatever its peer is doing, at no cost to other traffic.
//!
//! Frames that have been promised go from a copy, an `RTS` is withdrawn, and a reply is thrown
//! away. The request stays, with no buffer and no sender, until the peer has ended it.

use std::collections::BTreeMap;

use selvedge_memory::Buffer;
use selvedge_protocol::frame::{Header, kind};
use selvedge_transport::Lanes;

use super::Operations;
use super::request::{Key, NO_SENDER, Request, Stage};
use crate::peer::{PeerId, Peers};
use crate::{ANY, Error, Result};

/// Requests that have been marked, by peer. Each peer's need [`Operations::free_buffers`] and then
/// [`Operations::report_abandoned`].
pub(crate) type Abandoned = BTreeMap<PeerId, Vec<u32>>;

impl Operations {
    /// See [`crate::Sender::abandon`].
    pub fn abandon_context(&mut self, sender: u32, context: usize) -> Abandoned {
        self.mark(Key::Context(sender, context), |request| !request.demand.is_inject())
    }

    /// See [`crate::Endpoint::abandon_peer`].
    pub fn abandon_peer(&mut self, id: PeerId) -> Abandoned {
        self.mark(Key::Peer(id), |request| !request.demand.is_inject())
    }

    /// Parts from a transmit context.
    pub fn remove_sender(&mut self, sender: u32) -> Abandoned {
        self.senders.try_remove(sender as usize);
        self.mark(Key::Sender(sender), |request| {
            request.sender = NO_SENDER;
            !request.buffer.is_empty()
        })
    }

    fn mark(&mut self, key: Key, is_wanted: impl Fn(&mut Request) -> bool) -> Abandoned {
        let mut abandoned = Abandoned::new();
        for token in self.requests.find(key, usize::MAX) {
            let request = &mut self.requests[token as usize];
            if is_wanted(request) && !std::mem::replace(&mut request.is_abandoned, true) {
                abandoned.entry(request.peer).or_default().push(token);
            }
        }
        abandoned
    }

    /// Makes sure that nothing touches the buffers of a peer's marked requests. False means that only the
    /// end of its lane can do that.
    pub fn free_buffers(
        &mut self,
        peers: &mut Peers<impl Lanes>,
        id: PeerId,
        tokens: &[u32],
    ) -> Result<bool> {
        let is_abandoned = |token| self.requests[token as usize].is_abandoned;
        peers[id].retain_queued(|token| !is_abandoned(token));
        for token in peers.release_buffers(id, &self.requests, is_abandoned)? {
            self.requests[token as usize].stage = Stage::Sent;
        }
        let is_offered = tokens.iter().any(|&token| self.requests[token as usize].is_offered);
        let is_direct = tokens.iter().any(|&it| self.requests[it as usize].stage == Stage::Direct);
        let network = peers.network();
        Ok((!is_offered || network.revoke(id)) && (!is_direct || network.await_accesses(id)))
    }

    pub fn report_abandoned(&mut self, peers: &mut Peers<impl Lanes>, id: PeerId, tokens: &[u32]) {
        for &token in tokens {
            let Some(request) = self.requests.get_mut(token as usize) else { continue };
            if request.stage == Stage::Queued {
                self.complete(peers, token, Err(Error::Cancelled));
                continue;
            }
            request.withdraw_offer(peers, token);
            request.report(&self.senders, Err(Error::Cancelled), ANY);
            (request.sender, request.buffer) = (NO_SENDER, Buffer::default());
            if request.is_rendezvous() {
                peers.signal(id, Header { kind: kind::WITHDRAW, id: token, ..Header::default() });
            }
        }
        self.pump(peers, id);
    }
}
