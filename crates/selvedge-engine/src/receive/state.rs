//! What a receiver's lock guards.

use std::sync::{Arc, Weak};

use foldhash::HashMap;
use selvedge_protocol::Fingerprint;
use selvedge_protocol::matching::{Label, Pattern, Posted, Slot, Unexpected};
use slab::Slab;

use super::cancel::ByContext;
use super::recent::Recent;
use super::reversible::Reversible;
use super::share::Share;
use super::{Body, Entry, Holder, Message, Waiting};
use crate::address::AddressCache;
use crate::bytes::{BufferPool, NO_MEMORY, can_grow};
use crate::{
    ANY, Address, AddressVector, CompletionBindings, CompletionQueue, Error, Receive, Reservation,
    Result, flags,
};

/// Where an unexpected message was put: whether it is tagged, and its slot.
pub(crate) type Place = (bool, Slot);
pub(crate) const NOWHERE: Place = (false, Slot::MAX);

/// One endpoint's use of a receiver.
#[derive(Clone)]
pub(crate) struct Member {
    pub bindings: CompletionBindings,
    pub holder: Weak<dyn Holder>,
    /// Present if completions report their source.
    pub sources: Option<Arc<AddressVector>>,
}

impl Member {
    #[inline(always)]
    pub fn source_of(&self, source: Fingerprint) -> Option<Address> {
        self.sources.as_ref()?.source_of(source)
    }
}

#[derive(Default)]
pub(super) struct Queues {
    pub posted: Posted<Entry>,
    pub unexpected: Unexpected<Message>,
    pub recent: Recent,
    pub(super) by_context: ByContext,
}

#[derive(Default)]
pub(crate) struct State {
    /// Untagged, then tagged.
    pub(super) queues: [Queues; 2],
    /// What directed receives name their source by.
    pub(super) addresses: Option<Arc<AddressVector>>,
    fingerprints: AddressCache<Fingerprint>,
    pub(super) claimed: HashMap<usize, (Label, Message)>,
    pub(super) others: Slab<Waiting>,
    pub(super) shares: Slab<Share>,
    pub(super) members: Slab<Member>,
    /// The key of a member that reports to this queue alone, and reports no sources.
    pub(super) plain_member: Option<(u32, Arc<CompletionQueue>)>,
    own_bindings: CompletionBindings,
    pub(super) buffer_pool: BufferPool,
    pub(super) unexpected_bytes: usize,
    /// See [`State::collected`].
    pub(super) collected: u32,
    pub(super) has_peeked_in_vain: bool,
    pub(super) min_multi_receive: usize,
    /// No more messages will come.
    pub(super) is_shut: bool,
    /// A receive may have to be refused, so none takes a fast path.
    pub(super) is_wary: bool,
    /// Room in the queues for each posted receive, and for each match that has not finished.
    pub(super) reservation: Reservation,
    pub(super) unfinished: usize,
    pub(super) reversible: Option<Box<Reversible>>,
}

impl State {
    pub fn new(own_bindings: CompletionBindings) -> Self {
        let mut reservation = Reservation::default();
        // It takes no room yet, and so cannot fail.
        let _ = reservation.include(&own_bindings);
        Self { own_bindings, reservation, min_multi_receive: 16 << 10, ..Self::default() }
    }

    #[inline(always)]
    pub(super) fn queues(&mut self, tagged: bool) -> &mut Queues {
        &mut self.queues[usize::from(tagged)]
    }

    /// Adds an endpoint's use, and gives its key. The first to have `addresses` says what sources are.
    pub fn join(&mut self, member: Member, addresses: Option<&Arc<AddressVector>>) -> Result<u32> {
        self.reservation.include(&member.bindings)?;
        self.addresses = self.addresses.take().or_else(|| addresses.cloned());
        let key = self.members.insert(member) as u32;
        self.find_plain_member();
        Ok(key)
    }

    /// The member `key` has been enabled.
    pub fn introduce(&mut self, key: u32, member: &Member, addresses: &Arc<AddressVector>) {
        self.members[key as usize] = member.clone();
        self.addresses.get_or_insert_with(|| addresses.clone());
        self.find_plain_member();
    }

    /// Call when the members have changed.
    fn find_plain_member(&mut self) {
        self.plain_member = self.members.iter().next().and_then(|(key, member)| {
            let is_plain = member.sources.is_none() && member.bindings.messages.is_none();
            Some((key as u32, member.bindings.queue.clone().filter(|_| is_plain)?))
        });
    }

    pub fn member(&self, member: u32) -> Option<&Member> {
        self.members.get(member as usize)
    }

    /// Where to report something that came by `member`.
    pub fn bindings(&self, member: Option<u32>) -> &CompletionBindings {
        let fallback = || self.members.iter().next().filter(|_| self.own_bindings.queue.is_none());
        let member = member.and_then(|member| self.member(member));
        member.or_else(|| Some(fallback()?.1)).map_or(&self.own_bindings, |member| &member.bindings)
    }

    #[inline(always)]
    pub fn pattern(&mut self, receive: &Receive) -> Result<Pattern> {
        // A claim's source is not looked at, and some callers leave rubbish there.
        let claim = receive.flags & (flags::PEEK | flags::CLAIM) == flags::CLAIM;
        let mut source = None;
        if receive.from != ANY && !claim {
            let known = self.known_source(receive.from);
            source = Some(known.map_or_else(|| self.look_up(receive.from), Ok)?);
        }
        let tagged = receive.flags & flags::TAGGED != 0;
        let (tag, ignore) = if tagged { (receive.tag, receive.ignore) } else { (0, 0) };
        Ok(Pattern { source, tag, ignore })
    }

    #[inline(always)]
    pub fn known_source(&self, from: Address) -> Option<Fingerprint> {
        self.fingerprints.get(from, self.addresses.as_ref()?.version())
    }

    #[cold]
    pub(super) fn look_up(&mut self, from: Address) -> Result<Fingerprint> {
        let vector = self.addresses.as_ref().ok_or(Error::UnknownAddress)?;
        let version = vector.version();
        let fingerprint = vector.lookup(from).ok_or(Error::UnknownAddress)?.fingerprint();
        self.fingerprints.set(from, version, fingerprint);
        Ok(fingerprint)
    }

    /// Gets the memory for one more receive.
    #[inline]
    pub(super) fn make_room_to_post(&mut self, tagged: bool) -> Result {
        let has_room = self.queues(tagged).posted.make_room()
            && can_grow(&self.others)
            && self.make_room_to_match();
        self.is_wary = self.is_shut || !has_room;
        has_room.then_some(()).ok_or(NO_MEMORY)
    }

    /// The same, unless a queue must be read first.
    pub fn admit(&mut self, tagged: bool) -> Result {
        self.reservation.admit()?;
        self.file_recent(tagged)?;
        self.make_room_to_post(tagged)
    }

    /// Gets the memory for the result of one more match.
    #[inline]
    pub(super) fn make_room_to_match(&mut self) -> bool {
        let posted: usize = self.queues.iter().map(|queues| queues.posted.capacity()).sum();
        self.reservation.cover(posted + (self.unfinished | 15) + 1).is_ok()
    }

    /// Whether a peek has found nothing since this was last asked. Its program wants to see what has come.
    pub fn take_vain_peek(&mut self) -> bool {
        std::mem::take(&mut self.has_peeked_in_vain)
    }

    /// Call after reporting to `bindings`.
    #[inline(always)]
    pub fn note_results(&mut self, bindings: &CompletionBindings) {
        self.is_wary |= bindings.is_full();
    }

    /// Forgets a member, and the messages that it held. Whole ones can still be received.
    pub fn part_with(&mut self, member: u32) {
        self.extract(|message| {
            message.member == member && matches!(message.body, Body::Held { .. })
        });
        for (_, message) in self.claimed.values_mut().filter(|(_, m)| m.member == member) {
            message.member = u32::MAX;
        }
        self.members.try_remove(member as usize);
        self.find_plain_member();
    }
}
