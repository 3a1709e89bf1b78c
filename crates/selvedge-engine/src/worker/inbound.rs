//! Taking frames off a link, which may give them in any number of pieces.

use selvedge_memory::{Buffer, Target};
use selvedge_protocol::frame::{Access, Header, Span, flag, kind};
use selvedge_transport::{Fault, LaneId, Lanes, Offer};

use super::Worker;
use crate::bytes::Bytes;
use crate::staging::{self, Taken};
use crate::{CompletionBatch, Error, MAX_ATOMIC_BYTES, Result, flags};

/// Room for the longest prefix, and for bytes that are being thrown away.
pub(super) const SCRATCH: usize = 16 << 10;

/// With the number of its connection.
const LONGEST_OFFER: usize = 4 + Offer::MAX;

/// So that a fast writer cannot keep the reader from everything else.
const IN_PLACE_READS_A_TURN: u32 = 64;

/// Where a link is in its stream of frames.
pub(super) enum Cursor {
    Between,
    /// At the start of a new connection, before the frame that was cut goes on.
    Resuming,
    /// A message that has been counted, and has no place yet.
    Message(Header),
    /// Collecting the part of a payload that says what to do with the rest.
    Prefix {
        header: Header,
        bytes: Bytes,
        have: usize,
    },
    /// `left` more bytes are for this transfer.
    InboundTransfer {
        token: u32,
        left: usize,
    },
    /// `left` more bytes are for this request, which they may end.
    Reply {
        token: u32,
        left: usize,
        last: bool,
    },
}

impl Cursor {
    /// How many bytes of its frame's payload are unread.
    pub fn missing(&self) -> usize {
        match *self {
            Self::Between | Self::Resuming => 0,
            Self::Message(header) => header.len as usize,
            Self::Prefix { header, have, .. } => header.len as usize - have,
            Self::InboundTransfer { left, .. } | Self::Reply { left, .. } => left,
        }
    }
}

/// How much of a frame's payload is prefix.
fn prefix_len(header: &Header) -> Option<usize> {
    let len = header.len as usize;
    let spans = || Some(usize::from(Access::decode(header.tag)?.spans) * Span::LEN);
    let (least, most) = match header.kind {
        kind::RTS => (8, LONGEST_OFFER),
        kind::WRITE if !header.has(flag::RENDEZVOUS) => {
            return spans().filter(|&spans| spans <= len);
        }
        kind::WRITE | kind::READ => (spans()?, LONGEST_OFFER),
        kind::ATOMIC => (spans()?, 2 * MAX_ATOMIC_BYTES),
        _ => return None,
    };
    (least..=least + most).contains(&len).then_some(len)
}

/// Reads up to `most` bytes into `buffer` at `offset`.
#[inline]
pub(super) fn read_into(
    (transport, scratch): (&mut impl Lanes, &mut Box<[u8]>),
    link: LaneId,
    (buffer, offset): (&Buffer, usize),
    most: usize,
) -> Taken {
    if buffer.has_device_memory() {
        return staging::receive((transport, scratch), link, (buffer, offset), most);
    }
    let mut done = 0;
    loop {
        let target = buffer.target_at(offset + done).take(most - done);
        if target.is_empty() {
            return Taken { count: done, placed: true };
        }
        let count = transport.read(link, target);
        done += count;
        if count < target.len() || done == most {
            return Taken { count: done, placed: true };
        }
    }
}

#[cold]
fn skip_payload(
    (transport, scratch): (&mut impl Lanes, &mut Box<[u8]>),
    link: LaneId,
    most: usize,
) -> Taken {
    let mut count = 0;
    loop {
        let target = Target::from(&mut scratch[..]).take(most - count);
        let read = transport.read(link, target);
        count += read;
        if read < target.len() || count == most {
            return Taken { count, placed: true };
        }
    }
}

impl<T: Lanes> Worker<T> {
    /// Handles everything that a link gives. An error is the end of the link.
    #[inline(always)]
    pub(super) fn drain(
        &mut self,
        id: LaneId,
        batch: &mut CompletionBatch<'_>,
    ) -> Result<(), Fault> {
        let Some(link) = self.links.get(id as usize).filter(|link| link.up) else { return Ok(()) };
        let mut between = matches!(link.cursor, Cursor::Between) || self.resume(id)?;
        let (mut nobody, mut in_place_reads) = (CompletionBatch::none(), IN_PLACE_READS_A_TURN);
        let (room, may_put_off) =
            (batch.room.len(), !std::mem::take(&mut self.links[id as usize].put_off));
        while between {
            if in_place_reads > 0
                && let Some(next) = self.transport.upcoming(id)
            {
                // The reader may post a receive for it once it has seen what it has been given.
                if may_put_off
                    && next == kind::MESSAGE
                    && !batch.is_full()
                    && (batch.room.len() < room || self.has_results_for(batch))
                    && self.transport.can_leave_input(id)
                {
                    if self.read_messages_in_place(id, batch, false) {
                        continue;
                    }
                    self.links[id as usize].put_off = true;
                    break;
                }
                let was_full = batch.is_full();
                let to = if was_full { &mut nobody } else { &mut *batch };
                if next == kind::MESSAGE && self.read_in_place_for_reader(id, to)
                    || self.read_in_place(id, next, to)
                {
                    if batch.is_full() && self.transport.keeps_input(id) {
                        break;
                    }
                    in_place_reads -= 1;
                    continue;
                }
            }
            let Some(header) = self.transport.header(id) else { break };
            between = if header.kind == kind::MESSAGE {
                self.on_message(id, &header)?
            } else {
                self.on_frame(id, header)?
            };
        }
        self.update_window(id);
        Ok(())
    }

    #[inline]
    fn has_results_for(&self, batch: &CompletionBatch<'_>) -> bool {
        let Some(Some(context)) = self.contexts.first() else { return false };
        context.member.bindings.queue.as_deref().is_some_and(|queue| batch.is_behind_on(queue))
    }

    #[inline(always)]
    pub(super) fn update_window(&mut self, link: LaneId) {
        if self.links[link as usize].receive_window.is_due() {
            self.grant_credit(link);
        }
    }

    /// Stops reading a link until there is memory for its next frame. Its sender soon stops too.
    #[cold]
    pub(super) fn block_on_memory(&mut self, link: LaneId, cursor: Cursor) -> Result<bool, Fault> {
        self.memory_reserve.let_go();
        log::warn!("out of memory for unexpected messages: their senders must wait");
        self.links[link as usize].cursor = cursor;
        if !self.blocked_on_memory.contains(&link) {
            self.blocked_on_memory.push(link);
        }
        Ok(false)
    }

    pub(super) fn retry_blocked_on_memory(&mut self) {
        for _ in 0..self.blocked_on_memory.len() {
            let Some(link) =
                (!self.blocked_on_memory.is_empty()).then(|| self.blocked_on_memory.remove(0))
            else {
                break;
            };
            self.read_link(link, &mut CompletionBatch::none());
        }
        // Nothing will say when there is memory again, and those who wait for it must not spin.
        if !self.blocked_on_memory.is_empty() {
            selvedge_process::blocking::sleep(std::time::Duration::from_micros(100));
        }
    }

    /// Starts on any frame but a message, and says whether it is all done with.
    #[inline(never)]
    fn on_frame(&mut self, link: LaneId, mut header: Header) -> Result<bool, Fault> {
        if header.kind & kind::ASKING != 0 {
            header.kind &= !kind::ASKING;
            self.on_ask(link)?;
        }
        let (left, heard) = (header.len as usize, &mut self.links[link as usize].heard);
        *heard = heard
            .wrapping_add(u32::from(!matches!(header.kind, kind::MESSAGE | kind::ASK | kind::ACK)));
        match header.kind {
            kind::MESSAGE => return self.on_message(link, &header),
            kind::DONE
            | kind::CTS
            | kind::CREDIT
            | kind::WITHDRAW
            | kind::PART
            | kind::ASK
            | kind::ACK
                if left > 0 =>
            {
                return Err(Fault::ProtocolViolation);
            }
            kind::ASK => self.on_ask(link)?,
            kind::ACK => self.acknowledge(link, header.id)?,
            kind::WITHDRAW => self.on_withdrawal(link, header.id),
            kind::PART => self.on_part(link, &header)?,
            kind::DONE => self.on_done(link, &header)?,
            kind::CTS => self.on_cts(link, &header)?,
            kind::CREDIT => {
                let state = &mut self.links[link as usize];
                state.send_credit.refill(&header);
                state.review_clearance();
                self.attention.stall = None;
            }
            kind::DATA => {
                self.expect_data(link, &header)?;
                return Ok(self.fill_transfer(link, header.id, left));
            }
            kind::REPLY => {
                let request = self.awaited(link, header.id)?;
                let (room, last) = (request.expected - request.received, header.has(flag::LAST));
                let fits = if last { left == room } else { left <= room };
                if request.kind & flags::READ == 0 || header.tag != request.received as u64 || !fits
                {
                    return Err(Fault::ProtocolViolation);
                }
                return Ok(self.fill_reply(link, header.id, left, last));
            }
            _ => {
                let len = prefix_len(&header).ok_or(Fault::ProtocolViolation)?;
                let bytes = self.buffer_pool.take(len).map_err(Self::shortage)?;
                return self.fill_prefix(link, header, bytes, 0);
            }
        }
        Ok(true)
    }

    pub(super) fn shortage(error: Error) -> Fault {
        Fault::System(error.code())
    }

    /// Goes on with a frame, and says whether it is all done with.
    #[inline(never)]
    pub(super) fn resume(&mut self, link: LaneId) -> Result<bool, Fault> {
        match std::mem::replace(&mut self.links[link as usize].cursor, Cursor::Between) {
            Cursor::Between => Ok(true),
            Cursor::Resuming => self.on_resume(link),
            Cursor::Message(header) => self.place_message(link, header),
            Cursor::Prefix { header, bytes, have } => self.fill_prefix(link, header, bytes, have),
            Cursor::InboundTransfer { token, left } => Ok(self.fill_transfer(link, token, left)),
            Cursor::Reply { token, left, last } => Ok(self.fill_reply(link, token, left, last)),
        }
    }

    #[inline]
    fn fill_prefix(
        &mut self,
        link: LaneId,
        header: Header,
        mut bytes: Bytes,
        mut have: usize,
    ) -> Result<bool, Fault> {
        have += self.transport.read(link, Target::from(&mut bytes[have..]));
        if have < bytes.len() {
            self.links[link as usize].cursor = Cursor::Prefix { header, bytes, have };
            return Ok(false);
        }
        if header.kind == kind::RTS && !self.has_memory_for(link, &header) {
            return self.block_on_memory(link, Cursor::Prefix { header, bytes, have });
        }
        let done = match header.kind {
            kind::RTS => self.on_rts(link, &header, &bytes).map(|()| true),
            _ => self.serve(link, &header, &bytes),
        };
        self.buffer_pool.give(bytes);
        done
    }

    #[inline]
    fn fill_reply(&mut self, link: LaneId, token: u32, mut left: usize, last: bool) -> bool {
        let request = &mut self.requests[token as usize];
        let from = (&mut self.transport, &mut self.scratch);
        let Taken { count, placed } = match request.is_abandoned {
            false => read_into(from, link, (&request.buffer, request.received), left),
            true => skip_payload(from, link, left),
        };
        request.spoiled |= !placed;
        request.received += count;
        left -= count;
        if left > 0 {
            self.links[link as usize].cursor = Cursor::Reply { token, left, last };
        } else if last {
            let result = if request.spoiled { Err(staging::FAILED) } else { Ok(()) };
            self.complete(token, result);
        }
        left == 0
    }
}
