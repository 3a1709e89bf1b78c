//! Transmit contexts.

use std::sync::Arc;

use selvedge_memory::{Buffer, Source};
use selvedge_protocol::credit::FREE_BYTES;
use selvedge_transport::{Lanes, Network};

use super::core::Core;
use super::worker::Worker;
use crate::operations::{Call, Payload};
use crate::{
    Address, Atomic, Attachment, CompletionBindings, Endpoint, Error, INJECT_SIZE, Result, Rma,
    Send, Short, Span, flags, staging,
};

/// Starts operations on an endpoint, and has them reported to its own queue and counters.
///
/// An operation that is accepted gets exactly one result. [`Error::Again`] means that the peer is too
/// far behind or the queue is full, and that nothing was done. An inject also gets it until its lane is
/// up and has room, since nothing would tell its program to stay.
pub struct Sender<T: Lanes + std::marker::Send + 'static = Network> {
    core: Arc<Core<T>>,
    key: u32,
    /// A copy of the worker's, which saves the fast path a search. `None` if the worker may keep the
    /// fast path's completions until its next turn.
    bindings: Option<CompletionBindings>,
    attachments: Vec<Attachment>,
}

impl<T: Lanes + std::marker::Send + 'static> Sender<T> {
    /// Drop it after its endpoint, if that is closing too: see [`Sender::drop`].
    pub fn new(endpoint: &Endpoint<T>, bindings: CompletionBindings) -> Result<Self> {
        let attachments = bindings.attach(&endpoint.driver())?;
        let (key, bindings) =
            endpoint.core.with(|worker| worker.operations.add_sender(bindings))??;
        Ok(Self { core: endpoint.core.clone(), key, bindings, attachments })
    }

    /// Sends and completes a message if that can be done at once, and otherwise returns false. It is for
    /// messages of a few words, or with `LONG` for the others. The arguments are those of a [`Send`].
    #[inline(always)]
    pub fn try_send<const LONG: bool>(
        &self,
        bytes: Source<'_>,
        label: (Address, u64, u64),
        context: usize,
        flags: u64,
    ) -> bool {
        (bytes.len() > FREE_BYTES) == LONG
            && self.core.try_fast(
                #[inline(always)]
                |Worker { operations, peers, .. }| {
                    let sender = (self.key, self.bindings.as_ref());
                    operations.send_whole::<LONG>(peers, sender, (bytes, label), (context, flags))
                },
            )
    }

    /// Starts a request for one span if that can be done at once, and otherwise returns false. It is
    /// for peers that take frames, or with `DIRECT` for those that an adapter reaches by itself.
    #[inline(always)]
    pub fn try_short<const DIRECT: bool>(&self, short: &Short<'_>) -> bool {
        self.core.try_fast(
            #[inline(always)]
            |Worker { operations, peers, .. }| match DIRECT {
                false => operations.start_short(peers, self.key, short),
                true => operations.start_brief(peers, self.key, short),
            },
        )
    }

    /// [`Sender::try_short`], for a peer that takes frames: a write that brings `data`, or any atomic, with what it
    /// is to `compare`.
    #[inline(always)]
    pub fn try_joined(&self, short: &Short<'_>, compare: Source<'_>, data: u64) -> bool {
        self.core.try_fast(
            #[inline(always)]
            |Worker { operations, peers, .. }| {
                operations.start_joined(peers, self.key, short, (compare, data))
            },
        )
    }

    /// Sends a copy of `bytes`, with no completion. It heeds `TAGGED` and `REMOTE_CQ_DATA`.
    #[inline(never)]
    pub fn inject(
        &self,
        bytes: Source<'_>,
        to: Address,
        tag: u64,
        data: u64,
        flags: u64,
    ) -> Result {
        if bytes.len() > INJECT_SIZE {
            return Err(Error::TooLong);
        }
        let asked = flags & (flags::TAGGED | flags::REMOTE_CQ_DATA) | flags::SILENT;
        self.start_send(Payload::Passing(bytes), (to, tag, data), (0, asked))
    }

    #[inline(always)]
    fn start_send(
        &self,
        payload: Payload<'_>,
        label: (Address, u64, u64),
        wishes: (usize, u64),
    ) -> Result {
        self.core.start(
            #[inline(always)]
            |Worker { operations, peers, .. }| {
                operations.send(peers, (self.key, payload), label, wishes)
            },
        )
    }

    /// Sends a message.
    #[inline(never)]
    pub fn send(&self, send: &mut Send) -> Result {
        let &mut Send { ref mut buffer, to, tag, data, context, flags } = send;
        let len = buffer.len();
        if flags & flags::INJECT != 0 {
            if len > INJECT_SIZE {
                return Err(Error::TooLong);
            } else if buffer.has_device_memory() {
                return staging::with_copy(buffer, |copy| {
                    let bytes = Payload::Passing(copy.source_at(0));
                    self.start_send(bytes, (to, tag, data), (context, flags))
                });
            }
        }
        self.start_send(Payload::Lent(buffer), (to, tag, data), (context, flags))?;
        self.see_off(len);
        Ok(())
    }

    /// Follows an operation of `len` bytes, which has been accepted whatever becomes of this.
    #[inline(always)]
    fn see_off(&self, len: usize) {
        if len > INJECT_SIZE {
            let _ = self.core.with(|worker| worker.see_off(len));
        }
    }

    /// Lets the operation with this context finish if it can. If it fails, or has failed and that is
    /// still unread, the failure is [`Error::Cancelled`]: Mercury waits for nothing else.
    pub fn cancel(&self, context: usize) -> Result {
        self.core.with(|it| it.operations.cancel(&mut it.peers, self.key, context))
    }

    /// Ends the operation with this context, with [`Error::Cancelled`] unless it ends as it is taken back.
    /// That needs no help from its peer's program. It may or may not have taken effect.
    pub fn abandon(&self, context: usize) -> Result {
        self.core.take_back(|worker| worker.abandon(|it| it.abandon_context(self.key, context)))
    }

    /// Writes a peer's memory: up to four `spans`, as long in all as the buffer.
    pub fn write(&self, rma: &mut Rma, spans: &[Span]) -> Result {
        let len = rma.buffer.len();
        let start = |rma: &mut Rma, copy: Option<&Buffer>| {
            self.core.start(|it| it.operations.write(&mut it.peers, self.key, (rma, copy), spans))
        };
        if rma.flags & flags::INJECT != 0 && rma.buffer.has_device_memory() {
            let mut rest = Rma { buffer: Buffer::default(), ..*rma };
            return staging::with_copy(&rma.buffer, |copy| start(&mut rest, Some(copy)));
        }
        start(rma, None)?;
        self.see_off(len);
        Ok(())
    }

    /// Reads a peer's memory.
    pub fn read(&self, rma: &mut Rma, spans: &[Span]) -> Result {
        let len = rma.buffer.len();
        self.core.start(|it| it.operations.read(&mut it.peers, self.key, rma, spans))?;
        self.see_off(len);
        Ok(())
    }

    /// Updates a peer's memory.
    pub fn atomic(&self, atomic: &mut Atomic, spans: &[Span]) -> Result {
        let Atomic { operation, datatype, to, data, context, flags, .. } = *atomic;
        let call = Call { sender: self.key, to, spans, data, context, asked: flags, descriptor: 0 };
        let Atomic { operand, compare, result, .. } = atomic;
        let mut start = |arrays: [&Buffer; 2]| {
            let update = (operation, datatype);
            self.core.start(|it| it.operations.atomic(&mut it.peers, call, update, arrays, result))
        };
        if !(operand.has_device_memory() | compare.has_device_memory()) {
            return start([operand, compare]);
        }
        staging::with_copy(operand, |operand| {
            staging::with_copy(compare, |it| start([operand, it]))
        })
    }
}

impl<T: Lanes + std::marker::Send + 'static> Drop for Sender<T> {
    /// Nothing touches its buffers afterwards, and what it injected still goes.
    fn drop(&mut self) {
        self.attachments.clear();
        let _ = self.core.take_back(|worker| worker.abandon(|it| it.remove_sender(self.key)));
    }
}
