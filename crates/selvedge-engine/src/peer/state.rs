//! What the engine knows of one peer.

use std::collections::VecDeque;

use selvedge_protocol::credit::{ReceiveWindow, SendCredit};
use selvedge_protocol::{Fingerprint, Name};
use selvedge_transport::LaneLimits;

use super::OutboundFrame;
use super::direct::Direct;
use super::grants::Grant;
use super::journal::Journal;
use super::order::Order;
use super::retire::Retirement;
use super::stall::Refusals;
use super::statistics::Counts;
use crate::{Address, AddressVector};

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Phase {
    /// It waits for its first lane.
    #[default]
    Dialling,
    Open,
    /// It waits for a new lane.
    Broken,
    /// It has one, and we have yet to send `RESUME`.
    Greeting,
    /// We wait for its `RESUME`.
    Resuming,
    /// It is about to be forgotten.
    Doomed,
}

/// Writes with data each way, since the last that asked for an answer.
#[derive(Default)]
pub(super) struct UnaskedWrites {
    pub sent: u8,
    pub heard: u8,
}

struct Source(Fingerprint);

impl Default for Source {
    fn default() -> Self {
        Self(Fingerprint::MIN)
    }
}

/// A short message's cost grows with each cache line that it writes, so the first has all that a send changes.
#[derive(Default)]
#[repr(C, align(64))]
pub(crate) struct Peer {
    pub(super) send_credit: SendCredit,
    pub(super) counts: Counts,
    pub(super) phase: Phase,
    /// It is open and nothing waits to be sent, so a frame may go straight out.
    pub(super) is_clear: bool,
    /// What its lane gives next goes on from what has been read.
    pub(super) is_reading: bool,
    /// Present in the middle of one of its frames: how many bytes that lacks.
    pub(super) missing: Option<u32>,
    /// How many of its numbered frames we have begun to read.
    pub(super) heard: u32,
    /// Present for a peer on another host, once it has been open.
    pub(super) journal: Option<Box<Journal>>,
    source: Source,
    pub(super) receive_window: ReceiveWindow,
    pub(super) limits: LaneLimits,
    pub(super) order: Order,
    /// Frames that are ready to go. Only the first can be partly sent.
    pub(super) frames: VecDeque<OutboundFrame>,
    /// Its one-sided requests that we have not answered.
    pub(super) serving: u32,
    pub(super) direct: Direct,
    pub(super) grants: Vec<Grant>,
    pub(super) grant_misses: u8,
    pub(super) unasked_writes: UnaskedWrites,
    pub(super) in_backlog: bool,
    pub(super) is_credit_withheld: bool,
    pub(super) refusals: Option<Box<Refusals>>,
    /// How many of our writes it has refused that had asked for no answer.
    pub(super) refused_writes: u64,
    /// Present once its address has been removed, and the number of our last proposal to part.
    pub(super) retirement: Option<Retirement>,
    pub(super) proposal: u32,
    /// We have agreed to its closing the lane, and start nothing on it.
    pub(super) is_parting: bool,
    pub(super) is_dialled: bool,
    /// Whether it is put in the address vector when it is missed there.
    pub(super) enrols: bool,
    /// `None` while this number is not in use.
    pub(super) name: Option<Name>,
    pub(super) instance: u64,
    /// Present if the name that it gave may be another's too, as behind NAT.
    pub(super) claim: Option<Fingerprint>,
    pub(super) is_firewalled: bool,
    /// What completions call it, as of one version of the address vector.
    address: Option<(u32, Address)>,
}

impl Peer {
    pub(super) fn new(name: Name) -> Self {
        Self { source: Source(name.fingerprint()), name: Some(name), ..Self::default() }
    }

    pub fn name(&self) -> Option<&Name> {
        self.name.as_ref()
    }

    /// Its name as the matcher knows it.
    #[inline(always)]
    pub fn source(&self) -> Fingerprint {
        self.source.0
    }

    #[inline(always)]
    pub fn limits(&self) -> &LaneLimits {
        &self.limits
    }

    /// Whether it is on another host, so that what its lane has taken has yet to leave.
    #[inline(always)]
    pub fn is_remote(&self) -> bool {
        self.journal.is_some()
    }

    pub(super) fn has_lane(&self) -> bool {
        matches!(self.phase, Phase::Open | Phase::Greeting | Phase::Resuming)
    }

    pub(super) fn has_backlog(&self) -> bool {
        !(self.frames.is_empty() && self.order.queued.is_empty())
    }

    /// Whether nothing of ours is in flight, and we owe it nothing.
    pub(super) fn is_idle(&self) -> bool {
        self.phase == Phase::Open && !self.has_backlog() && self.order.len() + self.serving == 0
    }

    /// Works out [`Peer::is_clear`].
    #[inline]
    pub(super) fn review_clearance(&mut self) {
        self.is_clear = !self.has_backlog()
            && self.phase == Phase::Open
            && self.send_credit.is_open
            && self.order.barriers == 0
            && !self.is_parting;
    }

    /// Its address in `vector`.
    #[inline]
    pub fn known_as(&mut self, vector: &AddressVector) -> Option<Address> {
        let version = vector.version();
        if self.address.is_none_or(|(stamp, _)| stamp != version) {
            self.find_in(vector, version);
        }
        self.address.map(|(_, address)| address)
    }

    #[cold]
    fn find_in(&mut self, vector: &AddressVector, version: u32) {
        let enrol = || vector.enrol(self.name.as_ref().filter(|_| self.enrols)?).ok();
        self.address =
            vector.source_of(self.source()).or_else(enrol).map(|address| (version, address));
    }
}
