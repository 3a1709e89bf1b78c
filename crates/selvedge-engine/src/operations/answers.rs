//! The peer's frames that ask for a request's bytes, bring what it fetches, or end it.

use std::task::Poll;

use selvedge_memory::{Source, Target};
use selvedge_protocol::frame::{Header, MoreDone, Status, flag, kind};
use selvedge_transport::{Fault, Lanes};

use super::Operations;
use super::request::{Request, Stage};
use crate::error::check;
use crate::payload::Scratch;
use crate::peer::{Body, OnSent, OutboundFrame, PeerId, Peers};
use crate::{Completion, Error, Failure, flags, staging};

#[inline(always)]
pub(super) fn more_done(header: &Header, payload: Source<'_>) -> Option<MoreDone> {
    let mut more = MoreDone::expected(header)?;
    Target::from(more.bytes_mut()).copy_from(payload);
    Some(more)
}

impl Operations {
    /// The request that a peer's frame names, if it is that peer's to answer.
    #[inline]
    fn awaited(&mut self, id: PeerId, token: u32) -> Result<&mut Request, Fault> {
        let is_awaited = |request: &&mut Request| {
            request.peer == id && matches!(request.stage, Stage::Rendezvous | Stage::Sent)
        };
        self.requests.get_mut(token as usize).filter(is_awaited).ok_or(Fault::ProtocolViolation)
    }

    pub fn on_done(
        &mut self,
        peers: &mut Peers<impl Lanes>,
        id: PeerId,
        header: &Header,
    ) -> Result<(), Fault> {
        if header.has(flag::UNASKED) {
            check(peers[id].note_put_refused())?;
            let error = Error::check(Status::decode(header.tag)).err().unwrap_or(Error::Remote);
            let failure = Failure::new(Completion::new(0, flags::RMA | flags::WRITE), error);
            self.senders.get(header.id as usize).inspect(|bindings| bindings.fail(failure));
            return Ok(());
        }
        self.awaited(id, header.id)?;
        peers.note_answered(id, header.id)?;
        self.complete(peers, header.id, Error::check(Status::decode(header.tag)));
        Ok(())
    }

    /// The same for one that has a `payload`.
    pub fn on_many_done(
        &mut self,
        peers: &mut Peers<impl Lanes>,
        id: PeerId,
        header: &Header,
        payload: Source<'_>,
    ) -> Result<(), Fault> {
        let more = more_done(header, payload).ok_or(Fault::ProtocolViolation)?;
        let mut requests = more.after(header.id);
        requests.try_for_each(|it| self.on_done(peers, id, &Header::done(it, Status::Done)))
    }

    /// The peer wants the bytes of a rendezvous message or write as frames.
    pub fn on_cts(
        &mut self,
        peers: &mut Peers<impl Lanes>,
        id: PeerId,
        header: &Header,
    ) -> Result<(), Fault> {
        let (request, wanted) = (self.awaited(id, header.id)?, header.tag as usize);
        // `WITHDRAW` has crossed it.
        if request.is_abandoned {
            return Ok(());
        }
        check(request.stage == Stage::Rendezvous && wanted <= request.demand.len)?;
        request.stage = Stage::Sending;
        let mut lead = std::mem::take(&mut request.lead);
        lead.truncate(wanted);
        let body = Body::of_request(header.id, &request.buffer, wanted, true);
        let data = Header { kind: kind::DATA, id: header.data as u32, ..Header::default() };
        self.post(peers, id, OutboundFrame::chunked(data, lead, body, OnSent::Streamed(header.id)));
        Ok(())
    }

    /// Checks that a `REPLY` frame is the next that a request waits for.
    pub fn expect_reply(&mut self, id: PeerId, header: &Header) -> Result<(), Fault> {
        let (request, len) = (self.awaited(id, header.id)?, header.len as usize);
        let room = request.demand.len - request.received;
        let fits = if header.has(flag::LAST) { len == room } else { len <= room };
        check(request.fetches() && header.tag == request.received as u64 && fits)
    }

    /// Reads what has come of the `left` bytes of such a frame, which may be the `last`, and returns how
    /// many are left then. With `None`, they are all in place.
    #[inline]
    pub fn fill_reply(
        &mut self,
        (peers, scratch): (&mut Peers<impl Lanes>, &mut Scratch),
        token: u32,
        left: usize,
        last: bool,
    ) -> Option<usize> {
        let request = &mut self.requests[token as usize];
        let lane = (peers.network(), request.peer);
        let count = match request.is_abandoned {
            false => scratch.read_into(lane, &request.buffer.slice(request.received, left)),
            true => scratch.skip(lane, left),
        };
        request.received += count;
        let landed = if count == left { scratch.land(request.peer) } else { Poll::Pending };
        let Poll::Ready(has_landed) = landed else { return Some(left - count) };
        request.is_spoiled |= !has_landed;
        if last {
            let result = match request {
                Request { is_abandoned: true, .. } => Err(Error::Cancelled),
                Request { is_spoiled: true, .. } => Err(staging::FAILED),
                _ => Ok(()),
            };
            self.complete(peers, token, result);
        }
        None
    }
}
