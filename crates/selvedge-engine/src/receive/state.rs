//! What a receiver's lock guards.

use std::sync::{Arc, Weak};

use foldhash::HashMap;
use selvedge_memory::Run;
use selvedge_protocol::credit::{Account, BYTE_BUDGET, MESSAGE_CEILING};
use selvedge_protocol::frame::flag;
use selvedge_protocol::matching::{Label, Pattern, Posted, Slot, Unexpected};
use selvedge_protocol::{Fingerprint, Name};
use slab::Slab;

use super::matched::kind_of;
use super::{Body, Entry, Envelope, Holder, Matched, Message, Sort, Waiting};
use crate::address::Memo;
use crate::bytes::{Bytes, NO_MEMORY, Spares, can_grow};
use crate::{
    ANY, Address, AddressVector, Completion, Error, Failure, Receive, Result, Sinks, flags,
};

/// One endpoint's use of a receiver.
#[derive(Clone)]
pub(crate) struct Member {
    pub sinks: Sinks,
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

/// A multi-receive buffer. Whichever of its messages ends last says that it is free.
struct Share {
    min_room: usize,
    unfinished: usize,
    full: bool,
    cancellation: Option<(Failure, Option<Arc<Sinks>>)>,
}

#[derive(Default)]
pub(crate) struct Queues {
    pub posted: Posted<Entry>,
    pub unexpected: Unexpected<Message>,
}

#[derive(Default)]
pub(crate) struct State {
    /// Untagged, then tagged.
    queues: [Queues; 2],
    /// What directed receives name their source by.
    pub addresses: Option<Arc<AddressVector>>,
    fingerprints: Memo<Fingerprint>,
    pub claimed: HashMap<usize, (Label, Message)>,
    others: Slab<Waiting>,
    shares: Slab<Share>,
    pub members: Slab<Member>,
    own_sinks: Sinks,
    pub spares: Spares,
    unexpected_bytes: usize,
    pub min_multi_receive: usize,
    /// No more messages will come.
    pub is_shut: bool,
}

impl State {
    pub fn new(own_sinks: Sinks) -> Self {
        Self { own_sinks, min_multi_receive: 16 << 10, ..Self::default() }
    }

    #[inline(always)]
    pub fn queues(&mut self, tagged: bool) -> &mut Queues {
        &mut self.queues[usize::from(tagged)]
    }

    pub fn member(&self, member: u32) -> Option<&Member> {
        self.members.get(member as usize)
    }

    /// Where to report something that came by `member`.
    pub fn sinks(&self, member: Option<u32>) -> &Sinks {
        let fallback = || self.members.iter().next().filter(|_| self.own_sinks.queue.is_none());
        let member = member.and_then(|member| self.member(member));
        member.or_else(|| Some(fallback()?.1)).map_or(&self.own_sinks, |member| &member.sinks)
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
    fn look_up(&mut self, from: Address) -> Result<Fingerprint> {
        let vector = self.addresses.as_ref().ok_or(Error::UnknownAddress)?;
        let version = vector.version();
        let fingerprint = vector.lookup(from).ok_or(Error::UnknownAddress)?.fingerprint();
        self.fingerprints.set(from, version, fingerprint);
        Ok(fingerprint)
    }

    pub fn open_share(&mut self) -> u32 {
        let min_room = self.min_multi_receive.max(1);
        self.shares.insert(Share { min_room, unfinished: 0, full: false, cancellation: None })
            as u32
    }

    /// Gives a message its buffer, and says whether the receive has room for more.
    #[inline]
    pub fn carve(&mut self, waiting: &mut Waiting, envelope: Envelope) -> (Matched, bool) {
        carve(&mut self.shares, waiting, envelope)
    }

    /// Matches a message with the oldest receive that accepts it, which is taken out if that uses it up.
    pub fn take_posted(&mut self, envelope: Envelope) -> Option<Matched> {
        let tagged = envelope.is_tagged();
        let slot = self.queues(tagged).posted.find(envelope.label)?;
        if let Entry { context: key, sort: Sort::Other, .. } =
            *self.queues(tagged).posted.get(slot)?
        {
            let (matched, has_room) = carve(&mut self.shares, &mut self.others[key], envelope);
            if !has_room {
                self.withdraw(tagged, slot);
            }
            return Some(matched);
        }
        let Waiting { buffer, context, flags, .. } = self.withdraw(tagged, slot)?;
        Some(Matched { buffer, envelope, context, flags, share: None, sinks: None })
    }

    /// Adds a receive behind the others.
    pub fn add_posted(&mut self, tagged: bool, pattern: Pattern, waiting: Waiting) -> Result {
        self.make_room_to_post(tagged)?;
        let entry = match (Run::of(&waiting.buffer), &waiting) {
            (Some(run), &Waiting { context, flags, share: None, sinks: None, .. }) => {
                Entry::plain(run, context, flags)
            }
            _ => Entry { run: Run::EMPTY, context: self.others.insert(waiting), sort: Sort::Other },
        };
        self.queues(tagged).posted.push(pattern, entry).then_some(()).ok_or(NO_MEMORY)
    }

    /// Gets the memory for one more receive.
    #[inline]
    pub fn make_room_to_post(&mut self, tagged: bool) -> Result {
        let has_room = self.queues(tagged).posted.make_room() && can_grow(&self.others);
        has_room.then_some(()).ok_or(NO_MEMORY)
    }

    #[inline]
    fn withdraw(&mut self, tagged: bool, slot: Slot) -> Option<Waiting> {
        let entry @ Entry { run, context, sort } = self.queues(tagged).posted.remove(slot)?;
        Some(match sort {
            Sort::Other => self.others.remove(context),
            _ => Waiting {
                buffer: run.into(),
                context,
                flags: entry.asked(),
                share: None,
                sinks: None,
            },
        })
    }

    /// Gets the memory for one more unexpected message, apart from its bytes.
    #[inline(always)]
    pub fn make_room_to_hold(&mut self, envelope: &Envelope) -> bool {
        self.queues(envelope.is_tagged()).unexpected.make_room()
    }

    /// Keeps a message that has just come, and past the ceiling keeps its credit too.
    #[inline(always)]
    pub fn hold(&mut self, label: Label, message: Message, account: &mut Account) {
        self.add_unexpected(label, message);
        if self.is_over_ceiling() {
            account.withhold();
        }
    }

    #[inline(always)]
    pub fn add_unexpected(&mut self, label: Label, message: Message) {
        self.unexpected_bytes += message.cost();
        self.queues(message.flags & flag::TAGGED != 0).unexpected.push(label, message);
    }

    /// Completes a plain receive with the unexpected message in `slot`, if that is whole and fits.
    #[inline(always)]
    pub fn collect(&mut self, tagged: bool, slot: Slot, receive: Entry) -> bool {
        let unexpected = &self.queues[usize::from(tagged)].unexpected;
        let Some((label, message @ Message { body: Body::Whole(bytes), .. })) =
            unexpected.get(slot)
        else {
            return false;
        };
        let has_room = receive.takes(bytes.len());
        let Some(member) = self.member(message.member).filter(|_| has_room) else { return false };
        receive.run.target().copy_from(bytes[..].into());
        let completion =
            message.envelope(*label).completion(receive.context, member.source_of(label.source));
        member
            .sinks
            .succeed(Completion { buf: receive.run.address(), ..completion }, receive.asked());
        self.unexpected_bytes -= message.cost();
        if let Some((_, Message { body: Body::Whole(bytes), .. })) =
            self.queues(tagged).unexpected.remove(slot)
        {
            self.spares.give(bytes);
        }
        true
    }

    #[inline]
    pub fn take_unexpected(&mut self, tagged: bool, pattern: &Pattern) -> Option<(Label, Message)> {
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
    }

    pub fn is_over_budget(&self) -> bool {
        self.unexpected_bytes >= BYTE_BUDGET
    }

    pub fn is_over_ceiling(&self) -> bool {
        let queued: usize = self.queues.iter().map(|queues| queues.unexpected.len()).sum();
        queued + self.claimed.len() >= MESSAGE_CEILING
    }

    /// Gives an unexpected message to a receive, or drops it. A held one is left to the caller, to hand
    /// over once this lock is released.
    #[expect(clippy::type_complexity, reason = "the arguments of one call")]
    #[inline]
    pub fn consume(
        &mut self,
        message: Message,
        matched: Option<Matched>,
    ) -> Option<(Option<Arc<dyn Holder>>, u32, Option<Matched>)> {
        self.unexpected_bytes -= message.cost();
        match message.body {
            Body::Whole(bytes) => {
                self.fill(message.member, matched, bytes);
                None
            }
            Body::Held { token, .. } => {
                let holder = self.member(message.member).and_then(|member| member.holder.upgrade());
                Some((holder, token, matched))
            }
        }
    }

    /// Completes a receive with a whole message.
    #[inline]
    pub fn fill(&mut self, member: u32, matched: Option<Matched>, bytes: Bytes) {
        if let Some(matched) = matched {
            let written = crate::staging::write(&matched.buffer, 0, bytes[..].into());
            self.finish(Some(member), matched, written.map(|_| None));
        }
        self.spares.give(bytes);
    }

    /// Reports a receive. A success may name a sender, to be reported if it is a stranger.
    pub fn finish(&mut self, member: Option<u32>, matched: Matched, result: Result<Option<Name>>) {
        let (Matched { envelope, context, .. }, mut asked) = (&matched, matched.flags);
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
        let sinks = matched.sinks.as_deref().unwrap_or_else(|| self.sinks(member));
        match (result, envelope.len - completion.len) {
            (Err(error), _) => {
                sinks.fail(Failure::new(Completion { len: 0, ..completion }, error), asked);
            }
            (Ok(_), overflow @ 1..) => {
                sinks.fail(
                    Failure { overflow, ..Failure::new(completion, Error::Truncated) },
                    asked,
                );
            }
            (Ok(source_name @ Some(_)), _) if source.is_none() => {
                let error = Error::System(selvedge_ffi::FI_EADDRNOTAVAIL);
                sinks.fail(Failure { source_name, ..Failure::new(completion, error) }, asked);
            }
            (Ok(_), _) => sinks.succeed(completion, asked),
        }
        if let Some((failure, sinks)) = cancellation {
            sinks.as_deref().unwrap_or_else(|| self.sinks(None)).fail(failure, 0);
        }
    }

    /// Cancels the oldest receive that has `context`, or with none the oldest of all.
    pub fn cancel(&mut self, context: Option<usize>) -> bool {
        let found = [true, false].into_iter().find_map(|tagged| {
            let context_of = |entry: &Entry| match entry.sort {
                Sort::Other => self.others[entry.context].context,
                _ => entry.context,
            };
            let mut posted = self.queues[usize::from(tagged)].posted.iter();
            let (slot, _) =
                posted.find(|(_, entry)| context.is_none_or(|c| c == context_of(entry)))?;
            drop(posted);
            Some((kind_of(tagged), self.withdraw(tagged, slot)?))
        });
        let Some((kind, waiting)) = found else { return false };
        let completion = Completion::new(waiting.context, kind | waiting.flags & flags::MULTI_RECV);
        let failure = Failure::new(completion, Error::Cancelled);
        if let Some(key) = waiting.share.map(|share| share as usize) {
            if self.shares[key].unfinished > 0 {
                self.shares[key].full = true;
                self.shares[key].cancellation = Some((failure, waiting.sinks));
                return true;
            }
            self.shares.remove(key);
        }
        waiting.sinks.as_deref().unwrap_or_else(|| self.sinks(None)).fail(failure, 0);
        true
    }
}

#[inline]
fn carve(shares: &mut Slab<Share>, waiting: &mut Waiting, envelope: Envelope) -> (Matched, bool) {
    let &mut Waiting { mut buffer, context, flags, share, .. } = waiting;
    let mut has_room = false;
    if let Some(share) = share.map(|key| &mut shares[key as usize]) {
        waiting.buffer = buffer.slice(envelope.len, usize::MAX);
        buffer = buffer.slice(0, envelope.len.max(1));
        has_room = waiting.buffer.len() >= share.min_room;
        share.unfinished += 1;
        share.full = !has_room;
    }
    (Matched { buffer, envelope, context, flags, share, sinks: waiting.sinks.clone() }, has_room)
}
