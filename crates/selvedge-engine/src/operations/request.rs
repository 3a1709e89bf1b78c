//! An operation that we have started and that is not complete yet.

use selvedge_memory::Buffer;
use selvedge_protocol::frame::{Header, flag, kind};
use selvedge_transport::Lanes;
use slab::Slab;

use crate::bytes::Bytes;
use crate::peer::{Buffers, Demand, PeerId, Peers};
use crate::table::{Keyed, Table};
use crate::{
    ANY, Address, CONTEXT_SHIFT, Completion, CompletionBindings, Error, Failure, Result, flags,
};

/// The sender of a request whose result goes nowhere.
pub(super) const NO_SENDER: u32 = u32::MAX;
/// Among the flags that a request came with: see [`crate::Sender::cancel`].
pub(super) const CANCELLED: u64 = 1 << 62;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    Queued,
    /// One of its frames is queued for the peer.
    Sending,
    /// The peer may ask for its bytes, or end it.
    Rendezvous,
    /// The peer will end it.
    Sent,
    /// It ends once it has left this host.
    Leaving,
    /// An adapter is carrying it out, or was when the lane broke.
    Direct,
}

/// What becomes of a request once its lane has let go of its buffer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Sequel {
    Abandon,
    Complete(Result),
}

pub(super) struct Request {
    pub peer: PeerId,
    pub sender: u32,
    pub stage: Stage,
    /// The transport has an open offer of `buffer`.
    pub is_offered: bool,
    /// Its bytes may need us in order to leave, even so.
    pub is_called_for: bool,
    /// Later requests wait for it.
    pub is_barrier: bool,
    /// Its buffer has been taken away, and its result has been reported.
    pub is_abandoned: bool,
    pub sequel: Option<Sequel>,
    /// Part of its reply could not be stored in GPU memory.
    pub is_spoiled: bool,
    pub demand: Demand,
    pub header: Header,
    /// What goes before `buffer` in the frame: spans, and whatever was copied.
    pub lead: Bytes,
    /// What is sent, or where the reply goes.
    pub buffer: Buffer,
    /// See [`crate::Rma::descriptor`].
    pub descriptor: usize,
    /// Bytes of the reply so far.
    pub received: usize,
    /// The flags of its completion.
    pub kind: u64,
    pub context: usize,
}

impl Request {
    #[inline(always)]
    pub fn new(
        (peer, sender): (PeerId, u32),
        header: Header,
        demand: Demand,
        (context, kind): (usize, u64),
    ) -> Self {
        Self {
            peer,
            sender,
            stage: Stage::Queued,
            is_offered: false,
            is_called_for: false,
            is_barrier: false,
            is_abandoned: false,
            sequel: None,
            is_spoiled: false,
            demand,
            header,
            lead: Bytes::default(),
            buffer: Buffer::default(),
            descriptor: 0,
            received: 0,
            kind,
            context,
        }
    }

    /// Whether its buffer is where the reply goes.
    #[inline(always)]
    pub fn fetches(&self) -> bool {
        self.kind & flags::READ != 0
    }

    #[inline]
    pub fn is_rendezvous(&self) -> bool {
        self.header.kind == kind::RTS
            || self.header.kind == kind::WRITE && self.header.has(flag::RENDEZVOUS)
    }

    /// Whether it ends with no answer from the peer.
    #[inline]
    pub fn is_unanswered(&self) -> bool {
        self.header.kind == kind::MESSAGE && !self.header.has(flag::ACKNOWLEDGE)
    }

    /// Says whether it had one.
    #[inline]
    pub fn withdraw_offer(&mut self, peers: &mut Peers<impl Lanes>, token: u32) -> bool {
        let was_offered = std::mem::take(&mut self.is_offered);
        if was_offered {
            peers.network().withdraw(self.peer, token);
        }
        was_offered
    }

    /// Tells its sender how it ended. The failure of an inject names its `peer`, having no context.
    #[inline]
    pub fn report(&self, senders: &Slab<CompletionBindings>, result: Result, peer: Address) {
        let Some(bindings) = senders.get(self.sender as usize) else { return };
        let (completion, asked) = (Completion::new(self.context, self.kind), self.demand.asked);
        match result {
            Ok(()) => bindings.succeed(completion, asked),
            Err(error) => {
                let error = if asked & CANCELLED != 0 { Error::Cancelled } else { error };
                let source = if asked & flags::SILENT != 0 { peer } else { ANY };
                bindings.fail(Failure::new(Completion { source, ..completion }, error));
            }
        }
    }
}

impl Buffers for Table<Request> {
    #[inline]
    fn buffer(&self, token: u32) -> Option<&Buffer> {
        Some(&self.get(token as usize)?.buffer)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Key {
    Peer(PeerId),
    Sender(u32),
    /// A sender, and the caller's word.
    Context(u32, usize),
}

impl Keyed for Request {
    type Key = Key;

    fn keys(&self) -> impl Iterator<Item = Key> {
        let Self { peer, sender, context, .. } = *self;
        [Key::Peer(peer), Key::Sender(sender), Key::Context(sender, context)].into_iter()
    }
}

#[inline(always)]
pub(super) fn header_for(kind: u8, to: Address, tag: u64, data: u64, asked: u64) -> Header {
    let tagged = asked & flags::TAGGED != 0 && kind == kind::MESSAGE;
    let has_data = asked & flags::REMOTE_CQ_DATA != 0;
    Header {
        kind,
        flags: (u8::from(tagged) * flag::TAGGED) | (u8::from(has_data) * flag::DATA),
        context: (to >> CONTEXT_SHIFT) as u16,
        len: 0,
        id: 0,
        tag: if tagged || kind != kind::MESSAGE { tag } else { 0 },
        data: if has_data { data } else { 0 },
    }
}

#[inline(always)]
pub(super) fn send_kind(asked: u64) -> u64 {
    flags::SEND | if asked & flags::TAGGED != 0 { flags::TAGGED } else { flags::MSG }
}
