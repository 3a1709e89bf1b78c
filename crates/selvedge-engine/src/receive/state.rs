//! What a receiver's lock guards.

use std::cell::Cell;
use std::sync::{Arc, Weak};

use foldhash::HashMap;
use selvedge_memory::{Run, Source, Target};
use selvedge_process::cold_path;
use selvedge_protocol::credit::{MESSAGE_CEILING, Pressure};
use selvedge_protocol::frame::flag;
use selvedge_protocol::matching::{Label, Pattern, Posted, Slot, Unexpected};
use selvedge_protocol::{Fingerprint, Name};
use slab::Slab;

use super::cancel::ByContext;
use super::recent::Recent;
use super::reversible::Reversible;
use super::share::{Share, carve};
use super::unexpected::cost_of;
use super::{
    Body, Delivery, Entry, Envelope, HandOver, Holder, Matched, Message, Reach, Sort, Waiting,
};
use crate::address::AddressCache;
use crate::bytes::{BufferPool, Bytes, NO_MEMORY, can_grow};
use crate::{
    ANY, Address, AddressVector, Completion, CompletionBindings, CompletionQueue, Error, Failure,
    Receive, Reservation, Result, flags,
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
    plain_member: Option<(u32, Arc<CompletionQueue>)>,
    own_bindings: CompletionBindings,
    buffer_pool: BufferPool,
    pub(super) unexpected_bytes: usize,
    pub(super) min_multi_receive: usize,
    /// No more messages will come.
    pub(super) is_shut: bool,
    /// A receive may have to be refused, so none takes a fast path.
    pub(super) is_wary: bool,
    /// Room in the queues for each posted receive, and for each match that has not finished.
    pub(super) reservation: Reservation,
    unfinished: usize,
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

    /// Gives a message its buffer, and says whether the receive has room for more.
    #[inline]
    pub(super) fn carve(&mut self, waiting: &mut Waiting, envelope: Envelope) -> (Matched, bool) {
        let (matched, has_room) = carve(&mut self.shares, waiting, envelope, &self.reservation);
        self.note_match(&matched);
        (matched, has_room)
    }

    #[inline]
    fn note_match(&mut self, matched: &Matched) {
        self.unfinished += 1;
        if let Some(reversible) = &mut self.reversible {
            reversible.note_match(matched);
        }
    }

    /// Gives an unexpected message to a receive, and says whether that has room for more.
    pub(super) fn give(
        &mut self,
        waiting: &mut Waiting,
        (label, message): (Label, Message),
    ) -> (bool, Option<HandOver>) {
        let envelope = message.envelope(label);
        if self.reversible.is_some() && envelope.len > waiting.buffer.len() {
            self.set_aside(waiting.context, label, message);
            return (false, None);
        }
        let (matched, has_room) = self.carve(waiting, envelope);
        (has_room, self.consume(message, Some(matched)))
    }

    /// The oldest receive that accepts a message, unless the message is to be set aside.
    #[inline]
    fn receive_for(&mut self, envelope: &Envelope) -> Option<Slot> {
        let posted = &mut self.queues[usize::from(envelope.is_tagged())].posted;
        let slot = posted.find(envelope.label)?;
        let room = |entry: &Entry| match entry.sort {
            Sort::Other => self.others[entry.context].buffer.len(),
            _ => entry.run.target().len(),
        };
        (self.reversible.is_none() || room(posted.get(slot)?) >= envelope.len).then_some(slot)
    }

    /// Gives a whole message from `source` to the oldest receive that accepts it, if that takes only a copy.
    #[inline(always)]
    pub fn deliver<const ONLY_REPORTED: bool>(
        &mut self,
        reach: Reach,
        envelope: &Envelope,
        payload: Source<'_>,
        source: Option<Address>,
    ) -> Delivery {
        let is_accepted = Cell::new(false);
        let taken = self.queues(envelope.is_tagged()).posted.take(
            envelope.label,
            reach > Reach::Oldest,
            #[inline(always)]
            |entry| {
                is_accepted.set(true);
                entry.takes::<ONLY_REPORTED>(envelope.len).then_some(*entry)
            },
        );
        match taken {
            Some(entry) => Delivery::Done(entry.fill(envelope, payload, source), entry.asked()),
            None if !is_accepted.get() => Delivery::Unexpected,
            None if reach == Reach::Others => {
                let completion = self.deliver_to_other(envelope, payload, source);
                completion.map_or(Delivery::Declined, |it| Delivery::Done(it, flags::COMPLETION))
            }
            None => Delivery::Declined,
        }
    }

    /// Whether any receive is not plain.
    #[inline(always)]
    pub fn has_others(&self) -> bool {
        !self.others.is_empty()
    }

    /// [`State::deliver`], for a receive that is reported as a plain one is, but is in pieces or takes many messages.
    #[inline(never)]
    fn deliver_to_other(
        &mut self,
        envelope: &Envelope,
        payload: Source<'_>,
        source: Option<Address>,
    ) -> Option<Completion> {
        (self.reversible.is_none() && self.make_room_to_match()).then_some(())?;
        let posted = &mut self.queues[usize::from(envelope.is_tagged())].posted;
        let slot = posted.find(envelope.label)?;
        let &Entry { context: key, sort: Sort::Other, .. } = posted.get(slot)? else { return None };
        let Waiting { buffer, context, flags: asked, share, bindings } =
            self.others.get_mut(key)?;
        let is_usual = bindings.is_none() && *asked & flags::COMPLETION != 0;
        (is_usual && envelope.len <= buffer.len() && !buffer.has_device_memory()).then_some(())?;
        let completion =
            Completion { buf: buffer.address(), ..envelope.completion(*context, source) };
        if let Some(share) = *share {
            self.shares.get(share as usize)?.append(buffer, payload, &self.reservation)?;
        } else {
            buffer.write(0, payload);
            posted.remove(slot);
            self.others.remove(key);
        }
        Some(completion)
    }

    /// Matches a message with the oldest receive that accepts it, which is taken out if that uses it up. It
    /// fails if there would be no memory for the result.
    pub fn take_posted(&mut self, envelope: Envelope) -> Result<Option<Matched>> {
        self.make_room_to_match().then(|| self.match_posted(envelope)).ok_or(NO_MEMORY)
    }

    fn match_posted(&mut self, envelope: Envelope) -> Option<Matched> {
        let (tagged, slot) = (envelope.is_tagged(), self.receive_for(&envelope)?);
        let matched = match *self.queues(tagged).posted.get(slot)? {
            Entry { context: key, sort: Sort::Other, .. } => {
                let (matched, has_room) =
                    carve(&mut self.shares, &mut self.others[key], envelope, &self.reservation);
                if !has_room {
                    self.withdraw(tagged, slot);
                }
                matched
            }
            _ => {
                let Waiting { buffer, context, flags, .. } = self.withdraw(tagged, slot)?;
                Matched { buffer, envelope, context, flags, share: None, bindings: None }
            }
        };
        self.note_match(&matched);
        Some(matched)
    }

    /// Adds a receive behind the others.
    pub(super) fn add_posted(
        &mut self,
        tagged: bool,
        pattern: Pattern,
        mut waiting: Waiting,
    ) -> Result {
        self.make_room_to_post(tagged)?;
        let (mut plain, context, flags) = (None, waiting.context, waiting.flags);
        if waiting.share.is_none() && waiting.bindings.is_none() {
            Run::offer(&mut waiting.buffer, |run| {
                plain.replace(Entry::plain(run, context, flags)).is_none()
            });
        }
        let other =
            || Entry { run: Run::EMPTY, context: self.others.insert(waiting), sort: Sort::Other };
        let entry = plain.unwrap_or_else(other);
        self.queues(tagged).posted.push(pattern, entry).then_some(()).ok_or(NO_MEMORY)
    }

    /// Gets the memory for one more receive.
    #[inline]
    fn make_room_to_post(&mut self, tagged: bool) -> Result {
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
    fn make_room_to_match(&mut self) -> bool {
        let posted: usize = self.queues.iter().map(|queues| queues.posted.capacity()).sum();
        self.reservation.cover(posted + (self.unfinished | 15) + 1).is_ok()
    }

    /// Call after reporting to `bindings`.
    #[inline(always)]
    pub fn note_results(&mut self, bindings: &CompletionBindings) {
        self.is_wary |= bindings.is_full();
    }

    #[inline]
    pub(super) fn withdraw(&mut self, tagged: bool, slot: Slot) -> Option<Waiting> {
        let entry @ Entry { run, context, sort } = self.queues(tagged).posted.remove(slot)?;
        Some(match sort {
            Sort::Other => self.others.remove(context),
            _ => Waiting {
                buffer: run.into(),
                context,
                flags: entry.asked(),
                share: None,
                bindings: None,
            },
        })
    }

    /// Gets the memory for one more unexpected message, with room for `len` of its bytes.
    #[inline(always)]
    pub fn make_room_to_hold(&mut self, envelope: &Envelope, len: usize) -> Result<Bytes> {
        self.file_recent(envelope.is_tagged())?;
        self.queues(envelope.is_tagged()).unexpected.make_room().then_some(()).ok_or(NO_MEMORY)?;
        self.buffer_pool.take(len)
    }

    /// Takes back such room.
    pub fn recycle(&mut self, bytes: Bytes) {
        self.buffer_pool.give(bytes);
    }

    /// Keeps a copy of a whole message that has just come by `member`, if that is quick.
    #[inline(always)]
    pub fn hold_recent(&mut self, envelope: &Envelope, member: u32, payload: Source<'_>) -> bool {
        let Queues { unexpected, recent, .. } = &mut self.queues[usize::from(envelope.is_tagged())];
        self.reversible.is_none()
            && unexpected.len() < MESSAGE_CEILING / 4
            && recent.push(envelope, member, payload)
    }

    /// The same in any case, unless there is no memory. See [`State::hold`].
    #[inline(never)]
    pub fn hold_copy(
        &mut self,
        envelope: Envelope,
        member: u32,
        payload: Source<'_>,
        withhold: &mut dyn FnMut(),
    ) -> bool {
        let is_plain = self.reversible.is_none() && self.held_count() == 0;
        if is_plain
            && self.queues(envelope.is_tagged()).recent.grow(payload.len())
            && self.hold_recent(&envelope, member, payload)
        {
            return true;
        }
        let Ok(mut bytes) = self.make_room_to_hold(&envelope, payload.len()) else { return false };
        Target::from(&mut bytes[..]).copy_from(payload);
        self.hold(&envelope, member, Body::Whole(bytes), withhold);
        true
    }

    /// Gives the recent messages to the matcher. It comes before any search there, and any addition.
    #[inline]
    pub fn file_recent(&mut self, tagged: bool) -> Result {
        let Queues { unexpected, recent, .. } = &mut self.queues[usize::from(tagged)];
        while let Some((envelope, member, payload)) = recent.oldest() {
            unexpected.make_room().then_some(()).ok_or(NO_MEMORY)?;
            let body = Body::Whole(self.buffer_pool.copy_of(payload)?);
            unexpected.push(envelope.label, Message::new(&envelope, member, body));
            self.unexpected_bytes += cost_of(envelope.len);
            recent.pop(envelope.len);
        }
        Ok(())
    }

    /// Completes a plain receive with the oldest recent message, if it accepts that and has room.
    fn collect_recent(&mut self, tagged: bool, pattern: &Pattern, receive: Entry) -> bool {
        let recent = &mut self.queues[usize::from(tagged)].recent;
        let Some((envelope, member, payload)) = recent.oldest() else { return false };
        let fits = pattern.accepts(envelope.label) && receive.takes::<false>(envelope.len);
        let Some(member) = self.members.get(member as usize).filter(|_| fits) else { return false };
        let completion = receive.fill(&envelope, payload, member.source_of(envelope.label.source));
        recent.pop(envelope.len);
        member.bindings.succeed(completion, receive.asked());
        self.is_wary |= member.bindings.is_full();
        true
    }

    /// The same, for one that is reported and a message that came by the plain member.
    #[inline(always)]
    pub(super) fn collect_recent_plainly(
        &mut self,
        tagged: bool,
        pattern: &Pattern,
        receive: Entry,
    ) -> bool {
        let recent = &mut self.queues[usize::from(tagged)].recent;
        let Some((envelope, member, payload)) = recent.oldest() else { return false };
        let is_plain = self.plain_member.as_ref().is_some_and(|(key, _)| *key == member);
        if !(is_plain && pattern.accepts(envelope.label) && receive.takes::<true>(envelope.len)) {
            cold_path();
            return false;
        }
        let completion = receive.fill(&envelope, payload, None);
        recent.pop(envelope.len);
        if let Some((_, queue)) = &self.plain_member {
            queue.push(completion);
            if queue.is_full() {
                cold_path();
                self.is_wary = true;
            }
        }
        true
    }

    /// Keeps a message that has just come by `member`. Past the ceiling, it has its credit withheld too.
    #[inline(always)]
    pub fn hold(
        &mut self,
        envelope: &Envelope,
        member: u32,
        body: Body,
        withhold: impl FnOnce(),
    ) -> Place {
        let (label, message) = (envelope.label, Message::new(envelope, member, body));
        let place = match self.take_too_short(label, &message) {
            None => self.add_unexpected(label, message),
            Some(context) => {
                self.unexpected_bytes += message.cost();
                self.set_aside(context, label, message);
                NOWHERE
            }
        };
        if self.held_count() >= MESSAGE_CEILING {
            withhold();
        }
        place
    }

    /// Takes in a message that `member` had kept with another receiver. For a held one, this gives its token
    /// and the receive that it has matched, or else its place.
    pub fn adopt(
        &mut self,
        member: u32,
        (label, message): (Label, Message),
    ) -> Option<(u32, Result<Matched, Place>)> {
        let token = if let Body::Held { token, .. } = message.body { Some(token) } else { None };
        let Some(matched) = self.match_posted(message.envelope(label)) else {
            let place = self.add_unexpected(label, Message { member, ..message });
            return Some((token?, Err(place)));
        };
        let Body::Whole(bytes) = message.body else { return Some((token?, Ok(matched))) };
        self.fill(member, Some(matched), bytes);
        None
    }

    #[inline(always)]
    fn add_unexpected(&mut self, label: Label, message: Message) -> Place {
        self.unexpected_bytes += message.cost();
        let tagged = message.flags & flag::TAGGED != 0;
        (tagged, self.queues(tagged).unexpected.push(label, message))
    }

    /// Posts a plain receive, or gives it a whole message that has already come. It returns false if it
    /// takes more than that.
    #[inline(always)]
    pub(super) fn post_plain(&mut self, tagged: bool, pattern: Pattern, receive: Entry) -> bool {
        match self.queues(tagged).unexpected.find(&pattern) {
            Some(slot) => self.collect(tagged, slot, receive),
            None if self.queues(tagged).recent.is_empty() => {
                self.queues(tagged).posted.push(pattern, receive)
            }
            None => self.collect_recent(tagged, &pattern, receive),
        }
    }

    /// Completes a plain receive with the unexpected message in `slot`, if that is whole and fits.
    #[inline(always)]
    fn collect(&mut self, tagged: bool, slot: Slot, receive: Entry) -> bool {
        let unexpected = &mut self.queues[usize::from(tagged)].unexpected;
        let Some(&(label, Message { data, member, flags, body: Body::Whole(ref bytes) })) =
            unexpected.get(slot)
        else {
            return false;
        };
        let (payload, len) = (Source::from(&bytes[..]), bytes.len());
        let Some(member) =
            self.members.get(member as usize).filter(|_| receive.takes::<false>(len))
        else {
            return false;
        };
        let source = member.source_of(label.source);
        let completion = receive.fill(&Envelope { label, len, data, flags }, payload, source);
        self.unexpected_bytes -= cost_of(len);
        if let Some((_, Message { body: Body::Whole(bytes), .. })) = unexpected.remove(slot) {
            self.buffer_pool.give(bytes);
        }
        member.bindings.succeed(completion, receive.asked());
        self.is_wary |= member.bindings.is_full();
        true
    }

    #[inline]
    pub(super) fn take_unexpected(
        &mut self,
        tagged: bool,
        pattern: &Pattern,
    ) -> Option<(Label, Message)> {
        let unexpected = &mut self.queues(tagged).unexpected;
        unexpected.find(pattern).and_then(|slot| unexpected.remove(slot))
    }

    /// Takes out, oldest first, the unexpected messages that `wanted` picks. Claimed ones stay.
    pub fn extract(&mut self, wanted: impl Fn(&Message) -> bool) -> Vec<(Label, Message)> {
        let mut extracted = Vec::new();
        for Queues { unexpected, .. } in &mut self.queues {
            let picked = unexpected.iter().filter(|(_, message)| wanted(message));
            let slots: Vec<_> = picked.map(|(slot, _)| slot).collect();
            extracted.extend(slots.into_iter().filter_map(|slot| unexpected.remove(slot)));
        }
        self.unexpected_bytes -= extracted.iter().map(|(_, message)| message.cost()).sum::<usize>();
        extracted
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

    #[inline(always)]
    fn held_count(&self) -> usize {
        self.queues.iter().map(|queues| queues.unexpected.len()).sum::<usize>() + self.claimed.len()
    }

    pub fn pressure(&self) -> Pressure {
        Pressure::of(self.held_count(), self.unexpected_bytes)
    }

    /// Whether one more message of `len` bytes would stay within the ceilings.
    pub fn can_hold(&self, len: usize) -> bool {
        Pressure::of(self.held_count(), self.unexpected_bytes + len).is_bearable()
    }

    /// Takes out the held message `token` of `member`'s, if it still waits at `place`.
    pub fn drop_held(&mut self, (tagged, slot): Place, member: u32, token: u32) -> bool {
        let unexpected = &mut self.queues[usize::from(tagged)].unexpected;
        let is_it = |(_, message): &&(Label, Message)| {
            message.member == member
                && matches!(message.body, Body::Held { token: t, .. } if t == token)
        };
        let Some(cost) = unexpected.get(slot).filter(is_it).map(|(_, message)| message.cost())
        else {
            return false;
        };
        unexpected.remove(slot);
        self.unexpected_bytes -= cost;
        true
    }

    /// Gives an unexpected message to a receive, or drops it. A held one, or one for a GPU, is left to the
    /// caller, to hand over once this lock is released.
    #[inline]
    pub(super) fn consume(
        &mut self,
        message: Message,
        matched: Option<Matched>,
    ) -> Option<HandOver> {
        self.unexpected_bytes -= message.cost();
        let Message { member, body, .. } = message;
        match body {
            Body::Whole(bytes)
                if !matched.as_ref().is_some_and(|it| it.buffer.has_device_memory()) =>
            {
                self.fill(member, matched, bytes);
                None
            }
            body => {
                let holder = self.member(member).and_then(|member| member.holder.upgrade());
                Some(HandOver { holder, member, body, matched })
            }
        }
    }

    /// Completes a receive with a whole message.
    #[inline]
    fn fill(&mut self, member: u32, matched: Option<Matched>, bytes: Bytes) {
        if let Some(matched) = matched {
            let written = crate::staging::write(&matched.buffer, 0, bytes[..].into());
            self.finish(Some(member), matched, written.map(|_| None));
        }
        self.buffer_pool.give(bytes);
    }

    /// Reports a receive. A success may name a sender, to be reported if it is a stranger.
    pub fn finish(&mut self, member: Option<u32>, matched: Matched, result: Result<Option<Name>>) {
        let (Matched { envelope, context, .. }, mut asked) = (&matched, matched.flags);
        self.unfinished -= 1;
        if let Some(reversible) = &mut self.reversible {
            reversible.note_finish(*context);
        }
        let via = member.and_then(|member| self.member(member));
        let source = via.and_then(|member| member.source_of(envelope.label.source));
        let mut completion = envelope.completion(*context, source);
        (completion.len, completion.buf) = (matched.wanted(), matched.buffer.unmarked_address());
        let mut cancellation = None;
        if let Some(key) = matched.share.map(|share| share as usize) {
            let share = &mut self.shares[key];
            share.unfinished -= 1;
            if share.full && share.unfinished == 0 {
                cancellation = self.shares.remove(key).cancellation;
                if cancellation.is_none() {
                    completion.flags |= flags::MULTI_RECV;
                    asked |= flags::COMPLETION;
                }
            }
        }
        let bindings = matched.bindings.as_deref().unwrap_or_else(|| self.bindings(member));
        match (result, envelope.len - completion.len) {
            (Err(error), _) => {
                bindings.fail(Failure::new(Completion { len: 0, ..completion }, error));
            }
            (Ok(_), overflow @ 1..) => {
                bindings.fail(Failure { overflow, ..Failure::new(completion, Error::Truncated) });
            }
            (Ok(source_name @ Some(_)), _) if source.is_none() => {
                let error = Error::System(selvedge_ffi::FI_EADDRNOTAVAIL);
                bindings.fail(Failure { source_name, ..Failure::new(completion, error) });
            }
            (Ok(_), _) => bindings.succeed(completion, asked),
        }
        if let Some((failure, bindings)) = cancellation {
            bindings.as_deref().unwrap_or_else(|| self.bindings(None)).fail(failure);
        }
        self.is_wary |= self.bindings(member).is_full();
    }
}
