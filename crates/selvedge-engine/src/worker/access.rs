//! Accepting reads, writes and atomics on a peer's memory.

use selvedge_memory::{Buffer, Run};
use selvedge_protocol::atomic::{Datatype, Operation};
use selvedge_protocol::frame::{Access, Header, Span, flag, kind};
use selvedge_transport::Lanes;

use super::request::{Request, header_for};
use super::send::Demand;
use super::{Word, Worker};
use crate::bytes::Bytes;
use crate::{Atomic, Error, INJECT_SIZE, MAX_ATOMIC_BYTES, Result, Rma, flags};

impl<T: Lanes> Worker<T> {
    /// Checks a one-sided request's spans, and finds it a link with room. `kind` is that of its completion.
    #[inline]
    fn prepare(
        &mut self,
        sender: u32,
        rma: &Rma<'_>,
        len: usize,
        kind: u64,
        header: Header,
    ) -> Result<Request> {
        let &Rma { to, spans, context, flags: asked, .. } = rma;
        let total = spans.iter().try_fold(0_u64, |total, span| total.checked_add(span.len));
        if spans.len() > Access::MAX_SPANS || total != Some(len as u64) {
            return Err(Error::Lengths);
        }
        self.make_room_for_request(sender)?;
        let is_copied = asked & flags::INJECT != 0 && kind & flags::WRITE != 0;
        let is_watched = self.is_watched(sender, kind, asked);
        let link = self.admit(to, Demand { message: None, asked, is_copied, is_watched })?;
        let expected = if kind & flags::READ != 0 { len } else { 0 };
        Ok(Request {
            is_copied,
            is_watched,
            expected,
            kind,
            asked,
            context,
            ..Self::request(link, sender, header)
        })
    }

    /// Accepts a prepared request, whose frame starts with `lead`.
    #[inline]
    fn start_access(&mut self, request: Request, lead: Bytes, buffer: Buffer) {
        let link = &mut self.links[request.link as usize];
        link.copies += u32::from(request.is_copied);
        *link.counts.of(request.header.kind) += 1;
        self.submit(Request { lead, buffer, ..request });
    }

    /// Tries the fast path, for a request that may be of one word.
    #[inline(always)]
    fn try_word(
        &mut self,
        sender: u32,
        rma: &Rma<'_>,
        update: Option<(Operation, Datatype)>,
        result: Option<&Buffer>,
    ) -> bool {
        let &Rma { ref buffer, to, spans, context, flags, .. } = rma;
        let (&[span @ Span { len: ..=8, .. }], Some(operand)) = (spans, buffer.as_source()) else {
            return false;
        };
        let Some(result) = result.map_or(Some(None), |result| Run::of(result).map(Some)) else {
            return false;
        };
        self.start_word(sender, &Word { update, operand, result, to, span, context, flags })
    }

    pub fn read(&mut self, sender: u32, rma: &Rma<'_>) -> Result {
        if self.try_word(
            sender,
            &Rma { buffer: Buffer::default(), ..*rma },
            None,
            Some(&rma.buffer),
        ) {
            return Ok(());
        }
        let access = Access { spans: rma.spans.len() as u8, ..Access::default() };
        let header = header_for(kind::READ, rma.to, access.encode(), 0, 0);
        let request =
            self.prepare(sender, rma, rma.buffer.len(), flags::RMA | flags::READ, header)?;
        let lead = self.copy_of(rma.spans, &[])?;
        self.start_access(request, lead, rma.buffer);
        Ok(())
    }

    pub fn write(&mut self, sender: u32, rma: &Rma<'_>) -> Result {
        if self.try_word(sender, rma, None, None) {
            return Ok(());
        }
        let injected = rma.flags & flags::INJECT != 0;
        if injected && rma.buffer.len() > INJECT_SIZE {
            return Err(Error::TooLong);
        }
        let access = Access { spans: rma.spans.len() as u8, ..Access::default() };
        let header = header_for(kind::WRITE, rma.to, access.encode(), rma.data, rma.flags);
        let request =
            self.prepare(sender, rma, rma.buffer.len(), flags::RMA | flags::WRITE, header)?;
        let lead = self.copy_of(rma.spans, &[&rma.buffer][..usize::from(injected)])?;
        self.start_access(request, lead, if injected { Buffer::default() } else { rma.buffer });
        Ok(())
    }

    pub fn atomic(&mut self, sender: u32, atomic: &Atomic<'_>) -> Result {
        let &Atomic { operation, datatype, spans, ref result, to, data, context, flags, .. } =
            atomic;
        let as_write = Rma { buffer: atomic.operand, to, spans, data, context, flags };
        if self.try_word(sender, &as_write, Some((operation, datatype)), result.as_ref()) {
            return Ok(());
        }
        let needs_result = operation == Operation::Read || operation.compares();
        if !operation.applies_to(datatype) || needs_result && result.is_none() {
            return Err(Error::Unsupported);
        }
        let arrays = &[&atomic.operand, &atomic.compare][..operation.arrays()];
        let len = result.as_ref().unwrap_or(&atomic.operand).len();
        if len > MAX_ATOMIC_BYTES {
            return Err(Error::TooLong);
        }
        let is_whole = |span: &Span| span.len as usize & (datatype.size() - 1) == 0;
        if arrays.iter().any(|array| array.len() != len) || !spans.iter().all(is_whole) {
            return Err(Error::Lengths);
        }
        let access = Access {
            spans: spans.len() as u8,
            operation: operation as u8,
            datatype: datatype as u8,
        };
        let mut header =
            header_for(kind::ATOMIC, atomic.to, access.encode(), atomic.data, atomic.flags);
        header.flags |= u8::from(result.is_some()) * flag::FETCH;
        let kind = flags::ATOMIC | if result.is_some() { flags::READ } else { flags::WRITE };
        let request = self.prepare(sender, &as_write, len, kind, header)?;
        let lead = self.copy_of(spans, arrays)?;
        self.start_access(request, lead, result.unwrap_or_default());
        Ok(())
    }
}
