//! Taking an operation's buffer back at once, whatever its peer is doing, at no cost to other traffic.
//!
//! Frames that have been promised go from a copy, an `RTS` is withdrawn, and a reply is thrown
//! away. The request stays, with no buffer and no sender, until the peer has ended it.

use selvedge_memory::Buffer;
use selvedge_protocol::frame::{Header, Status, kind};
use selvedge_transport::{Fault, LaneId, Lanes};

use super::Worker;
use super::inbound_transfer::{self, Destination, TransferKey};
use super::outbound_frame::OnSent;
use super::request::{NO_SENDER, Request, RequestKey, Stage};
use crate::{Address, Error, Result};

impl<T: Lanes> Worker<T> {
    /// See [`crate::Sender::abandon`].
    pub fn abandon_context(&mut self, sender: u32, context: usize) {
        let found = self.requests.find(RequestKey::Context(sender, context), usize::MAX);
        self.abandon(found, |request| !request.is_inject());
    }

    /// See [`crate::Endpoint::abandon_peer`].
    pub fn abandon_peer(&mut self, peer: Address) {
        let Some(id) = self.link_to(peer) else { return };
        for token in self.transfers.find(TransferKey::Link(id), usize::MAX) {
            let is_long = |it: &inbound_transfer::InboundTransfer| {
                matches!(it.stage, inbound_transfer::Stage::Rendezvous(_))
            };
            match self.transfers.get(token as usize).map(|it| (&it.destination, is_long(it))) {
                Some((Destination::Receive(_), _)) => self.divert(token, Status::Failed),
                Some((Destination::Hold(_), true)) if self.unlist_held(token) => {
                    self.divert(token, Status::Failed)
                }
                _ => {}
            }
        }
        let found = self.requests.find(RequestKey::Link(id), usize::MAX);
        self.abandon(found, |request| !request.is_inject());
    }

    /// Parts from a transmit context. Nothing touches its buffers afterwards.
    pub fn remove_sender(&mut self, sender: u32) {
        self.senders.try_remove(sender as usize);
        let found = self.requests.find(RequestKey::Sender(sender), usize::MAX);
        found.iter().for_each(|&token| self.requests[token as usize].sender = NO_SENDER);
        self.abandon(found, |request| !request.buffer.is_empty());
    }

    fn abandon(&mut self, mut tokens: Vec<u32>, is_wanted: impl Fn(&Request) -> bool) {
        tokens.retain(|&token| {
            let request = &mut self.requests[token as usize];
            is_wanted(request) && !std::mem::replace(&mut request.is_abandoned, true)
        });
        let mut by_link: Vec<_> =
            tokens.iter().map(|&token| (self.requests[token as usize].link, token)).collect();
        by_link.sort_unstable();
        for batch in by_link.chunk_by(|one, other| one.0 == other.0) {
            let (id, tokens) = (batch[0].0, batch.iter().map(|&(_, token)| token));
            match self.free_buffers(id, tokens.clone()) {
                Ok(()) => self.report_abandoned(id, tokens),
                Err(fault) => self.give_up(id, fault),
            }
        }
    }

    /// Makes sure that nothing on a link touches the buffers of its abandoned requests.
    fn free_buffers(
        &mut self,
        id: LaneId,
        tokens: impl Iterator<Item = u32> + Clone,
    ) -> Result<(), Fault> {
        let (link, requests) = (&mut self.links[id as usize], &mut self.requests);
        link.queued.retain(|&token| !requests[token as usize].is_abandoned);
        let mut copied = Ok(());
        link.frames.retain_mut(|frame| {
            let Some(token) = frame.on_sent.request() else { return true };
            let request = &mut requests[token as usize];
            if !request.is_abandoned {
                return true;
            }
            if let OnSent::Streamed(_) = frame.on_sent {
                (request.stage, frame.on_sent) = (Stage::Sent, OnSent::Nothing);
                if frame.taken.is_none() {
                    return false;
                }
            }
            copied = copied.and_then(|()| frame.detach(&mut self.buffer_pool));
            true
        });
        copied.map_err(Self::shortage)?;
        while let Some(journal) = &mut link.journal
            && let Some(token) = journal
                .copy_loan(&mut self.buffer_pool, |token| requests[token as usize].is_abandoned)
                .map_err(Self::shortage)?
        {
            requests[token as usize].loans -= 1;
        }
        let is_offered = tokens.clone().any(|token| requests[token as usize].offered);
        if is_offered && !self.transport.revoke(id) && !self.suspend(id, Fault::Reset) {
            return Err(Fault::Reset);
        }
        Ok(())
    }

    fn report_abandoned(&mut self, id: LaneId, tokens: impl Iterator<Item = u32>) {
        for token in tokens {
            let Some(request) = self.requests.get_mut(token as usize) else { continue };
            if request.stage == Stage::Queued {
                self.links[id as usize].send_credit.messages += u32::from(request.is_message());
                self.complete(token, Err(Error::Cancelled));
                continue;
            }
            if std::mem::take(&mut request.offered) {
                self.transport.withdraw(id, token);
            }
            request.report(&self.senders, Err(Error::Cancelled), crate::ANY);
            (request.sender, request.buffer) = (NO_SENDER, Buffer::default());
            if request.is_rendezvous() {
                self.signal(
                    id,
                    Header { kind: kind::WITHDRAW, id: token, ..Header::default() },
                    OnSent::Nothing,
                );
            }
        }
        self.pump(id);
    }

    /// The peer has taken back a rendezvous message or write, unless that is over already.
    #[cold]
    pub(super) fn on_withdrawal(&mut self, link: LaneId, id: u32) {
        for token in self.transfers.find(TransferKey::Answer(link, id), 1) {
            let transfer = &self.transfers[token as usize];
            if matches!(transfer.destination, Destination::Hold(_)) && !self.unlist_held(token) {
                // It has been claimed, and its receive is to fail.
                let transfer = &mut self.transfers[token as usize];
                (transfer.stage, transfer.answer) =
                    (inbound_transfer::Stage::Lost(Error::Remote), None);
                return self.answer(link, id, Status::Failed, OnSent::Nothing);
            }
            let transfer = &self.transfers[token as usize];
            let awaits_frames = matches!(transfer.stage, inbound_transfer::Stage::CtsSent);
            self.divert_with(token, Status::Failed, Error::Remote);
            if awaits_frames {
                self.arrive(token);
            }
        }
    }
}
