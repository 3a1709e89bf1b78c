//! Accepting reads, writes and atomics on a peer's memory.

use selvedge_memory::{Buffer, Run, Target};
use selvedge_protocol::atomic::{Datatype, Operation};
use selvedge_protocol::frame::{Access, Header, Span, flag, kind};
use selvedge_transport::Lanes;

use super::request::{Request, header_for};
use super::{Operations, Short};
use crate::peer::{Demand, Peers, Sort};
use crate::{Address, Error, INJECT_SIZE, MAX_ATOMIC_BYTES, Result, Rma, flags};

/// What reads, writes and atomics have in common.
#[derive(Clone, Copy)]
pub(crate) struct Call<'a> {
    pub sender: u32,
    pub to: Address,
    pub spans: &'a [Span],
    pub data: u64,
    pub context: usize,
    pub asked: u64,
    pub descriptor: usize,
}

impl Call<'_> {
    fn header(&self, kind: u8, access: Access) -> Header {
        let access = Access { spans: self.spans.len() as u8, ..access };
        header_for(kind, self.to, access.encode(), self.data, self.asked)
    }
}

impl Operations {
    /// Accepts a request for `len` bytes, whose completion is of this `kind`. Its frame starts with the
    /// spans and a copy of `copied`, which is host memory, and `kept` is taken.
    #[inline]
    fn start_access(
        &mut self,
        peers: &mut Peers<impl Lanes>,
        Call { sender, to, spans, context, asked, descriptor, .. }: Call<'_>,
        (header, kind, len): (Header, u64, usize),
        (copied, kept): (&[&Buffer], &mut Buffer),
    ) -> Result {
        let total = spans.iter().try_fold(0_u64, |total, span| total.checked_add(span.len));
        if spans.len() > Access::MAX_SPANS || total != Some(len as u64) {
            return Err(Error::Lengths);
        }
        self.make_room(sender)?;
        let is_copied = asked & flags::INJECT != 0 && kind & flags::WRITE != 0;
        let is_watched = self.is_watched(sender, kind, asked);
        let demand = Demand { sort: Sort::OneSided, len, asked, is_copied, is_watched };
        let id = self.admit(peers, to, &demand)?;
        let copied_len: usize = copied.iter().map(|buffer| buffer.len()).sum();
        let mut lead = peers.pool().take(spans.len() * Span::LEN + copied_len)?;
        let mut room = Target::from(&mut lead[..]);
        for span in spans {
            room = room.skip(room.copy_from(span.encode()[..].into()));
        }
        for buffer in copied {
            room = room.skip(buffer.read(0, room));
        }
        let request = Request::new((id, sender), header, demand, (context, kind));
        self.submit(peers, Request { lead, buffer: std::mem::take(kept), descriptor, ..request });
        Ok(())
    }

    /// Tries the fast path, for a request that may be of one span.
    #[inline(never)]
    fn try_short(
        &mut self,
        peers: &mut Peers<impl Lanes>,
        Call { sender, to, spans, data, context, asked: flags, .. }: Call<'_>,
        update: Option<(Operation, Datatype)>,
        ([operand, compare], result): ([&Buffer; 2], Option<&mut Buffer>),
    ) -> bool {
        let (&[span], Some(operand), Some(compare)) =
            (spans, operand.as_source(), compare.as_source())
        else {
            return false;
        };
        let short = Short { update, operand, result: None, to, span, context, flags };
        let mut start = |result| {
            let short = Short { result, ..short };
            (0..2).any(|attempt| {
                (attempt == 0 || awaits_room(peers, to, operand.len()))
                    && (self.start_short(peers, sender, &short)
                        || self.start_brief(peers, sender, &short)
                        || self.start_joined(peers, sender, &short, (compare, data)))
            })
        };
        match result {
            None => start(None),
            Some(buffer) => Run::offer(buffer, |run| start(Some(run))),
        }
    }

    pub fn read(
        &mut self,
        peers: &mut Peers<impl Lanes>,
        sender: u32,
        rma: &mut Rma,
        spans: &[Span],
    ) -> Result {
        let &mut Rma { ref mut buffer, to, context, flags, descriptor, .. } = rma;
        let call = Call {
            sender,
            to,
            spans,
            data: 0,
            context,
            asked: flags & !flags::REMOTE_CQ_DATA,
            descriptor,
        };
        if self.try_short(peers, call, None, ([&Buffer::default(); 2], Some(buffer))) {
            return Ok(());
        }
        let (header, len) = (call.header(kind::READ, Access::default()), buffer.len());
        self.start_access(peers, call, (header, flags::RMA | flags::READ, len), (&[], buffer))
    }

    /// An inject from GPU memory comes with a host `copy`.
    pub fn write(
        &mut self,
        peers: &mut Peers<impl Lanes>,
        sender: u32,
        (rma, copy): (&mut Rma, Option<&Buffer>),
        spans: &[Span],
    ) -> Result {
        let &mut Rma { ref mut buffer, to, data, context, flags: asked, descriptor } = rma;
        let call = Call { sender, to, spans, data, context, asked, descriptor };
        let source = copy.unwrap_or(buffer);
        if self.try_short(peers, call, None, ([source, &Buffer::default()], None)) {
            return Ok(());
        }
        let header = call.header(kind::WRITE, Access::default());
        let what = (header, flags::RMA | flags::WRITE, source.len());
        match asked & flags::INJECT {
            0 => self.start_access(peers, call, what, (&[], buffer)),
            _ if source.len() > INJECT_SIZE => Err(Error::TooLong),
            _ => self.start_access(peers, call, what, (&[source], &mut Buffer::default())),
        }
    }

    /// `arrays` are the operands and what they are compared with, in host memory.
    pub fn atomic(
        &mut self,
        peers: &mut Peers<impl Lanes>,
        call @ Call { spans, .. }: Call<'_>,
        (operation, datatype): (Operation, Datatype),
        arrays @ [operand, _]: [&Buffer; 2],
        result: &mut Option<Buffer>,
    ) -> Result {
        if self.try_short(peers, call, Some((operation, datatype)), (arrays, result.as_mut())) {
            return Ok(());
        }
        let needs_result = operation == Operation::Read || operation.compares();
        if !operation.applies_to(datatype) || needs_result && result.is_none() {
            return Err(Error::Unsupported);
        }
        let arrays = &arrays[..operation.arrays()];
        let len = result.as_ref().unwrap_or(operand).len();
        if len > MAX_ATOMIC_BYTES {
            return Err(Error::TooLong);
        }
        let is_whole = |span: &Span| span.len as usize & (datatype.size() - 1) == 0;
        if arrays.iter().any(|array| array.len() != len) || !spans.iter().all(is_whole) {
            return Err(Error::Lengths);
        }
        let access = Access { spans: 0, operation: operation as u8, datatype: datatype as u8 };
        let mut header = call.header(kind::ATOMIC, access);
        header.flags |= u8::from(result.is_some()) * flag::FETCH;
        let kind = flags::ATOMIC | if result.is_some() { flags::READ } else { flags::WRITE };
        let mut nothing = Buffer::default();
        let kept = result.as_mut().unwrap_or(&mut nothing);
        self.start_access(peers, call, (header, kind, len), (arrays, kept))
    }
}

/// Whether a local peer has room for a short request, if need be after a wait. Were that queued, so would be all behind it.
fn awaits_room(peers: &mut Peers<impl Lanes>, to: Address, len: usize) -> bool {
    let id = peers.known_route(to).filter(|&id| peers[id].takes_access_at_once());
    id.is_some_and(|id| len <= INJECT_SIZE && peers.await_room_for(id, len))
}
