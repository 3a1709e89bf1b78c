//! What a peer's read, write or atomic asks for, and the one check of what it may touch.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::sync::{Arc, Weak};

use foldhash::HashMap;
use selvedge_memory::Slice;
use selvedge_protocol::atomic::{Datatype, Operation};
use selvedge_protocol::frame::{Access, Header, Span, Status, flag, kind};

use crate::peer::PeerId;
use crate::region::{Lease, Revoke};
use crate::{Domain, flags};

/// What a one-sided frame asks for.
#[derive(Clone, Copy)]
pub(super) struct Ask {
    pub spans: u8,
    /// For an atomic.
    pub update: Option<(Operation, Datatype)>,
    /// `REMOTE_READ` if bytes go back, and `REMOTE_WRITE` if any may change.
    pub rights: u64,
}

impl Ask {
    #[inline(always)]
    pub fn fetches(&self) -> bool {
        self.rights & flags::REMOTE_READ != 0
    }

    #[inline(always)]
    pub fn writes(&self) -> bool {
        self.rights & flags::REMOTE_WRITE != 0
    }

    /// The flags of its completion.
    #[inline(always)]
    pub fn kind(&self) -> u64 {
        let class = if self.update.is_some() { flags::ATOMIC } else { flags::RMA };
        class | if self.fetches() { flags::REMOTE_READ } else { flags::REMOTE_WRITE }
    }
}

/// Bytes of a region that a request has been allowed to touch.
#[derive(Clone, Copy, Default)]
pub(super) struct Piece {
    pub key: u64,
    pub offset: usize,
    pub len: usize,
}

/// The regions that this endpoint's peers have used.
pub(super) struct Regions {
    leases: HashMap<u64, Arc<Lease>>,
    /// By key, the peers that may reach a region by themselves.
    grantees: BTreeSet<(u64, PeerId)>,
    /// What peers may do by this endpoint.
    pub allowed: u64,
    pub domain: Arc<Domain>,
    user: Weak<dyn Revoke>,
    /// A request has come since this was last cleared.
    pub was_asked: Cell<bool>,
}

impl Regions {
    pub fn new(domain: Arc<Domain>, user: Weak<dyn Revoke>, allowed: u64) -> Self {
        let (leases, grantees, was_asked) = Default::default();
        Self { leases, grantees, allowed, domain, user, was_asked }
    }

    /// What a frame asks for, if that is a one-sided request of a sort that this endpoint serves.
    #[inline(always)]
    pub fn decode(&self, header: &Header) -> Result<Ask, Status> {
        self.was_asked.set(true);
        let access = Access::decode(header.tag).ok_or(Status::Unsupported)?;
        let (update, rights) = match header.kind {
            kind::READ => (None, flags::REMOTE_READ),
            kind::WRITE => (None, flags::REMOTE_WRITE),
            kind::ATOMIC => {
                let operation = Operation::from_number(access.operation.into());
                let update = operation.zip(Datatype::from_number(access.datatype.into()));
                let update = update.filter(|(how, what)| how.applies_to(*what));
                let writes = update.ok_or(Status::Unsupported)?.0 != Operation::Read;
                let reads = u64::from(header.has(flag::FETCH)) * flags::REMOTE_READ;
                (update, reads | (u64::from(writes) * flags::REMOTE_WRITE))
            }
            _ => return Err(Status::Unsupported),
        };
        let is_allowed = rights != 0 && self.allowed & rights == rights;
        is_allowed.then_some(Ask { spans: access.spans, update, rights }).ok_or(Status::Denied)
    }

    /// The region that `span` is in and where it starts there, if key, range and rights are all in order.
    /// It knows only the keys that have been [looked up](Regions::look_up).
    #[inline(always)]
    pub fn authorize(&self, ask: &Ask, span: &Span) -> Option<(&Lease, usize)> {
        let lease = self.leases.get(&span.key)?;
        Some((lease, lease.offset_of(span, ask.rights)?))
    }

    pub fn look_up(&mut self, key: u64) {
        if !self.leases.contains_key(&key) {
            self.leases.extend(self.domain.lend(key, &self.user).map(|it| (key, Arc::new(it))));
        }
    }

    pub fn lease(&self, key: u64) -> Option<&Arc<Lease>> {
        self.leases.get(&key)
    }

    /// A piece's bytes, for as long as its region is open.
    #[inline]
    pub fn memory(&self, piece: Piece) -> Option<Slice<'_>> {
        Some(self.lease(piece.key)?.buffer().slice(piece.offset, piece.len))
    }

    pub fn note_grant(&mut self, key: u64, id: PeerId) {
        self.grantees.insert((key, id));
    }

    pub fn forget_grant(&mut self, key: u64, id: PeerId) {
        self.grantees.remove(&(key, id));
    }

    pub fn grantees(&self, key: u64) -> Vec<PeerId> {
        self.grantees.range((key, 0)..=(key, PeerId::MAX)).map(|&(_, id)| id).collect()
    }

    pub fn remove(&mut self, key: u64) -> Option<Arc<Lease>> {
        self.leases.remove(&key)
    }
}
