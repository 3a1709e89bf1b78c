//! Taking an operation's buffer back, with no help from its peer's program and at no cost to other traffic.
//!
//! Frames that have been promised go from a copy, an `RTS` is withdrawn, and a reply is thrown
//! away. The request stays, with no buffer and no sender, until the peer has ended it.

use std::collections::BTreeSet;

use selvedge_memory::Buffer;
use selvedge_protocol::frame::{Header, kind};
use selvedge_transport::Lanes;

use super::Operations;
use super::request::{Key, NO_SENDER, Request, Sequel, Stage};
use crate::payload::Scratch;
use crate::peer::{PeerId, Peers};
use crate::{ANY, Error, Result};

/// The peers of requests that have been marked. Each needs [`Operations::abandon_marked`].
pub(crate) type Abandoned = BTreeSet<PeerId>;

/// How far that has got.
pub(crate) enum Abandoning {
    /// Or else it has been put off until the lane has let go.
    Done,
    /// It is to be called again after the end of the connection, since only that takes back an offer.
    NeedsReset,
}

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
            if is_wanted(request) && (!request.is_abandoned || request.sequel.is_some()) {
                request.sequel.get_or_insert(Sequel::Abandon);
                abandoned.insert(request.peer);
            }
        }
        abandoned
    }

    /// Frees the buffers of a peer's marked requests and reports them, along with those that have ended meanwhile.
    pub fn abandon_marked(
        &mut self,
        (peers, scratch): (&mut Peers<impl Lanes>, &mut Scratch),
        id: PeerId,
    ) -> Result<Abandoning> {
        let mut tokens = self.requests.find(Key::Peer(id), usize::MAX);
        tokens.retain(|&token| self.requests[token as usize].sequel.is_some());
        if tokens.is_empty() {
            return Ok(Abandoning::Done);
        }
        let any =
            |test: fn(&Request) -> bool| tokens.iter().any(|&it| test(&self.requests[it as usize]));
        if any(|request| request.is_offered) && !peers.network().revoke(id) {
            return Ok(Abandoning::NeedsReset);
        }
        if any(|request| request.stage == Stage::Direct) {
            peers.network().recall_accesses(id);
        }
        for &token in &tokens {
            self.requests[token as usize].withdraw_offer(peers, token);
        }
        if !peers.has_let_go(id) {
            return Ok(Abandoning::Done);
        }
        tokens.retain(|&token| {
            let request = &mut self.requests[token as usize];
            let Some(Sequel::Complete(result)) = request.sequel else {
                if !std::mem::replace(&mut request.is_abandoned, true) && request.fetches() {
                    peers.await_landings(id, scratch.recall(id));
                }
                return true;
            };
            request.sequel = None;
            self.complete(peers, token, result);
            false
        });
        let is_abandoned = |token| self.requests[token as usize].is_abandoned;
        peers[id].retain_queued(|token| !is_abandoned(token));
        let (cut_short, are_free) = peers.release_buffers(id, &self.requests, is_abandoned)?;
        cut_short.into_iter().for_each(|token| self.requests[token as usize].stage = Stage::Sent);
        if are_free {
            self.report_abandoned(peers, id, &tokens);
        }
        Ok(Abandoning::Done)
    }

    fn report_abandoned(&mut self, peers: &mut Peers<impl Lanes>, id: PeerId, tokens: &[u32]) {
        for &token in tokens {
            let Some(request) = self.requests.get_mut(token as usize) else { continue };
            request.sequel = None;
            if request.stage == Stage::Queued {
                self.complete(peers, token, Err(Error::Cancelled));
                continue;
            }
            request.report(&self.senders, Err(Error::Cancelled), ANY);
            (request.sender, request.buffer) = (NO_SENDER, Buffer::default());
            if request.is_rendezvous() {
                peers.signal(id, Header { kind: kind::WITHDRAW, id: token, ..Header::default() });
            }
        }
        self.pump(peers, id);
    }
}
