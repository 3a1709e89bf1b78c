//! Taking frames off a lane, which may give them in any number of pieces.

use selvedge_memory::Target;
use selvedge_protocol::frame::{Access, Header, MoreDone, Span, flag, kind};
use selvedge_transport::{Fault, Lanes, Offer};

use super::Inbound;
use super::atomic::Serving;
use super::serve::owed_to;
use crate::bytes::Bytes;
use crate::error::check;
use crate::operations::Operations;
use crate::peer::{PeerId, Peers};
use crate::{CompletionBatch, Error, MAX_ATOMIC_BYTES};

/// With the number of its lane.
const LONGEST_OFFER: usize = 4 + Offer::MAX;

/// So that a fast writer cannot keep the reader from everything else.
const IN_PLACE_READS_A_TURN: u32 = 64;

/// Where the reading of a frame has stopped.
pub(super) enum Cursor {
    /// A message that has been counted, and has no place yet.
    Message(Header),
    /// Collecting the part of a payload that says what to do with the rest.
    Prefix { header: Header, bytes: Bytes, have: usize },
    /// `left` more bytes are for this transfer. With none, here and below, a GPU has yet to take the last.
    Transfer { token: u32, left: usize },
    /// `left` more bytes are for this request, which they may end.
    Reply { token: u32, left: usize, last: bool },
    /// All of it has been read, and it waits for a GPU.
    Atomic(Box<Serving>),
}

impl Cursor {
    /// How many bytes of its frame's payload are unread.
    fn missing(&self) -> usize {
        match *self {
            Self::Message(header) => header.len as usize,
            Self::Prefix { header, have, .. } => header.len as usize - have,
            Self::Transfer { left, .. } | Self::Reply { left, .. } => left,
            Self::Atomic(_) => 0,
        }
    }
}

/// How much of a frame's payload is prefix.
fn prefix_len(header: &Header) -> Option<usize> {
    let len = header.len as usize;
    let spans = || Some(usize::from(Access::decode(header.tag)?.spans) * Span::LEN);
    let (least, most) = match header.kind {
        kind::DONE => return MoreDone::expected(header).map(|_| len),
        kind::RTS | kind::GRANT => (8, LONGEST_OFFER),
        kind::WRITE if !header.has(flag::RENDEZVOUS) => {
            return spans().filter(|&spans| spans <= len);
        }
        kind::WRITE | kind::READ => (spans()?, LONGEST_OFFER),
        kind::ATOMIC => (spans()?, 2 * MAX_ATOMIC_BYTES),
        _ => return None,
    };
    (least..=least + most).contains(&len).then_some(len)
}

impl Inbound {
    /// Handles everything that a peer's lane gives. An error is the end of the lane.
    #[inline(always)]
    pub fn drain(
        &mut self,
        (peers, operations): (&mut Peers<impl Lanes>, &mut Operations),
        id: PeerId,
        batch: &mut CompletionBatch<'_>,
    ) -> Result<(), Fault> {
        let Some(peer) = peers.get(id) else { return Ok(()) };
        if !(peer.is_between_frames() || self.resume(peers, operations, id)?) {
            return Ok(());
        }
        let (mut nobody, mut in_place_reads) = (CompletionBatch::none(), IN_PLACE_READS_A_TURN);
        let mut may_leave = true;
        while peers[id].is_between_frames() {
            if in_place_reads > 0
                && let Some(next) = peers.network().upcoming(id)
            {
                match may_leave.then(|| self.leaves_message(peers, (id, next), batch)).flatten() {
                    Some(true) => break,
                    Some(false) => may_leave = false,
                    None => {}
                }
                let to = if batch.is_full() { &mut nobody } else { &mut *batch };
                if next == kind::MESSAGE && self.read_for_reader(peers, id, to)
                    || self.read_in_place((peers, operations), id, next, to)
                {
                    if batch.is_full() && peers.network().keeps_input(id) {
                        break;
                    }
                    in_place_reads -= 1;
                    continue;
                }
            }
            let Some(header) = peers.network().header(id) else { break };
            self.on_frame(peers, operations, id, header)?;
        }
        self.update_window(peers, id);
        Ok(())
    }

    #[inline(never)]
    fn on_frame(
        &mut self,
        peers: &mut Peers<impl Lanes>,
        operations: &mut Operations,
        id: PeerId,
        mut header: Header,
    ) -> Result<(), Fault> {
        if peers.begin_frame(id, &mut header)? {
            return Ok(());
        }
        if peers[id].is_stock() && header.kind == kind::MESSAGE {
            self.meter_stock(peers, id, &mut header);
        }
        let (token, left) = (header.id, header.len as usize);
        let cursor = match header.kind {
            kind::MESSAGE => Cursor::Message(header),
            kind::PUT => return self.serve_put(peers, id, &header),
            kind::DONE if left == 0 => return operations.on_done(peers, id, &header),
            kind::CTS if left == 0 => return operations.on_cts(peers, id, &header),
            kind::GRANT if left == 0 => return self.on_granting(peers, id, &header),
            kind::WITHDRAW => {
                return check(left == 0).map(|()| self.on_withdrawal(peers, id, token));
            }
            kind::DATA => {
                self.expect_data(id, &header).map(|()| Cursor::Transfer { token, left })?
            }
            kind::REPLY => {
                operations.expect_reply(id, &header)?;
                Cursor::Reply { token, left, last: header.has(flag::LAST) }
            }
            _ => {
                let len = prefix_len(&header).ok_or(Fault::ProtocolViolation)?;
                let bytes = peers.pool().take(len).map_err(Error::into_fault)?;
                Cursor::Prefix { header, bytes, have: 0 }
            }
        };
        self.go_on(peers, operations, id, cursor)
    }

    /// A stock peer needs no credit to send. So a message that could not be held becomes a rendezvous, whose
    /// bytes stay in the lane until it has a receive.
    fn meter_stock(&mut self, peers: &mut Peers<impl Lanes>, id: PeerId, header: &mut Header) {
        let len = header.len as usize;
        if self.is_closing {
            // To say that it failed would end the lane, which may have our last injects to carry.
            header.flags &= !flag::ACKNOWLEDGE;
        } else if !self.contexts.lock(0).is_some_and(|(state, _)| state.can_hold(len)) {
            *header = peers.network().defer(id).unwrap_or(*header);
        }
    }

    /// Goes on with a stream that had stopped, and says whether it is then between frames.
    #[inline(never)]
    fn resume(
        &mut self,
        peers: &mut Peers<impl Lanes>,
        operations: &mut Operations,
        id: PeerId,
    ) -> Result<bool, Fault> {
        if !peers[id].is_reading() {
            let opener = peers.resume_reading(id)?;
            operations.settle_accesses(peers, id);
            let Some(opener) = opener else { return Ok(false) };
            if let Some(Cursor::Reply { last, left: 1.., .. }) = &mut self.arrivals(id).cursor {
                // If its region has closed since, the rest is zeroes and a failure follows.
                *last &= opener.has(flag::LAST);
            }
        }
        if let Some(cursor) = self.arrivals(id).cursor.take() {
            peers[id].set_missing(None);
            self.go_on(peers, operations, id, cursor)?;
        }
        Ok(peers[id].is_between_frames())
    }

    #[inline(always)]
    fn go_on(
        &mut self,
        peers: &mut Peers<impl Lanes>,
        operations: &mut Operations,
        id: PeerId,
        cursor: Cursor,
    ) -> Result<(), Fault> {
        match cursor {
            Cursor::Message(header) => {
                if self.place(peers, id, &header, header.len as usize, None).is_err() {
                    self.block_on_memory(peers, id, cursor);
                }
            }
            Cursor::Atomic(atomic) => self.finish_atomic(peers, id, *atomic),
            Cursor::Transfer { token, left } => self.fill_transfer(peers, token, left),
            Cursor::Reply { token, left, last } => {
                let left = operations.fill_reply((peers, &mut self.scratch), token, left, last);
                if let Some(left) = left {
                    self.stop(peers, id, Cursor::Reply { token, left, last });
                }
            }
            Cursor::Prefix { header, mut bytes, mut have } => {
                have += peers.network().read(id, Target::from(&mut bytes[have..]));
                if have < bytes.len() {
                    self.stop(peers, id, Cursor::Prefix { header, bytes, have });
                    return Ok(());
                }
                if header.kind == kind::GRANT {
                    peers.on_grant(id, &header, &bytes);
                } else if header.kind == kind::DONE {
                    operations.on_many_done(peers, id, &header, bytes[..].into())?;
                } else if header.kind != kind::RTS {
                    self.serve(peers, id, (&header, owed_to(&header)), &bytes)?;
                } else if self.on_rts(peers, id, &header, &bytes).is_err() {
                    self.block_on_memory(peers, id, Cursor::Prefix { header, bytes, have });
                    return Ok(());
                }
                peers.pool().give(bytes);
            }
        }
        Ok(())
    }

    /// Leaves a frame unfinished.
    pub(super) fn stop(&mut self, peers: &mut Peers<impl Lanes>, id: PeerId, cursor: Cursor) {
        peers[id].set_missing(Some(cursor.missing()));
        self.arrivals(id).cursor = Some(cursor);
    }

    /// Stops reading a peer until there is memory for its next frame. Its sender soon stops too.
    #[cold]
    fn block_on_memory(&mut self, peers: &mut Peers<impl Lanes>, id: PeerId, cursor: Cursor) {
        self.memory_reserve.let_go();
        log::warn!("out of memory for unexpected messages: their senders must wait");
        self.stop(peers, id, cursor);
        if !self.blocked_on_memory.contains(&id) {
            self.blocked_on_memory.push(id);
        }
    }

    /// How many peers wait for memory.
    pub fn blocked(&self) -> usize {
        self.blocked_on_memory.len()
    }

    /// The one that has waited longest, which is then to be drained.
    pub fn unblock(&mut self) -> Option<PeerId> {
        (self.blocked() > 0).then(|| self.blocked_on_memory.remove(0))
    }
}
