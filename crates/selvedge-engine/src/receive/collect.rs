//! Giving a new receive a message that has already come.

use selvedge_memory::Source;
use selvedge_process::cold_path;
use selvedge_protocol::matching::{Label, Pattern, Slot};
use slab::Slab;

use super::recent::Found;
use super::state::Queues;
use super::{Body, Entry, Envelope, HandOver, Matched, Member, Message, State, Waiting};
use crate::bytes::Bytes;

impl State {
    /// A wrapping count of the unexpected messages that the program has taken.
    pub fn collected(&self) -> u32 {
        self.collected
    }

    #[inline(always)]
    fn note_collected(&mut self) {
        self.collected = self.collected.wrapping_add(1);
    }

    #[inline(always)]
    fn note_taken(&mut self, message: &Message) {
        self.unexpected_bytes -= message.cost();
        self.note_collected();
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

    /// Completes a plain receive with a recent message, or posts it if it accepts none, unless that takes more.
    #[inline(never)]
    fn post_among_recent(&mut self, tagged: bool, pattern: Pattern, receive: Entry) -> bool {
        let Queues { posted, recent, .. } = &mut self.queues[usize::from(tagged)];
        let at = match recent.find(&pattern) {
            Found::At(at) => at,
            Found::Nothing => return posted.push(pattern, receive),
            Found::Unsure => return false,
        };
        let Some((envelope, member, payload)) = recent.record_at(at) else { return false };
        let Some(is_full) = fill(&self.members, (&envelope, member, payload), receive) else {
            return false;
        };
        recent.remove(at);
        self.is_wary |= is_full;
        self.note_collected();
        true
    }

    /// The same for the oldest message, if that came by the plain member and the receive is reported.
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
        self.note_collected();
        if let Some((_, queue)) = &self.plain_member {
            queue.push(completion);
            if queue.is_full() {
                cold_path();
                self.is_wary = true;
            }
        }
        true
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
            None => self.post_among_recent(tagged, pattern, receive),
        }
    }

    /// Completes a plain receive with the unexpected message in `slot`, if that is whole and fits.
    #[inline(always)]
    fn collect(&mut self, tagged: bool, slot: Slot, receive: Entry) -> bool {
        let unexpected = &mut self.queues[usize::from(tagged)].unexpected;
        let Some((label, message)) = unexpected.get(slot) else { return false };
        let Some(is_full) = fill_whole(&self.members, (*label, message), receive) else {
            return false;
        };
        self.is_wary |= is_full;
        if let Some((_, message)) = unexpected.remove(slot) {
            self.release(message);
        }
        true
    }

    /// The same for one that has been taken out. [`State::release`] follows.
    #[inline]
    pub(super) fn fill_plainly(&mut self, message: (Label, &Message), receive: Entry) -> bool {
        fill_whole(&self.members, message, receive).map(|is_full| self.is_wary |= is_full).is_some()
    }

    /// Lets go of a whole message that the program has taken.
    #[inline(always)]
    pub(super) fn release(&mut self, message: Message) {
        self.note_taken(&message);
        if let Body::Whole(bytes) = message.body {
            self.buffer_pool.give(bytes);
        }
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

    /// Gives an unexpected message to a receive, or drops it. A held one, or one for a GPU, is left to the
    /// caller, to hand over once this lock is released.
    #[inline]
    pub(super) fn consume(
        &mut self,
        message: Message,
        matched: Option<Matched>,
    ) -> Option<HandOver> {
        self.note_taken(&message);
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
    pub(super) fn fill(&mut self, member: u32, matched: Option<Matched>, bytes: Bytes) {
        if let Some(matched) = matched {
            let written = crate::staging::write(&matched.buffer, 0, bytes[..].into());
            self.finish(Some(member), matched, written.map(|_| None));
        }
        self.buffer_pool.give(bytes);
    }
}

/// Completes a plain receive with a message that came by a member, if it fits, and says whether its queue is then full.
#[inline(always)]
fn fill(
    members: &Slab<Member>,
    (envelope, member, payload): (&Envelope, u32, Source<'_>),
    receive: Entry,
) -> Option<bool> {
    let member = members.get(member as usize).filter(|_| receive.takes::<false>(payload.len()))?;
    let completion = receive.fill(envelope, payload, member.source_of(envelope.label.source));
    member.bindings.succeed(completion, receive.asked());
    Some(member.bindings.is_full())
}

/// The same for one of the matcher's, if it is whole.
#[inline(always)]
fn fill_whole(
    members: &Slab<Member>,
    (label, message): (Label, &Message),
    receive: Entry,
) -> Option<bool> {
    let Body::Whole(bytes) = &message.body else { return None };
    fill(members, (&message.envelope(label), message.member, bytes[..].into()), receive)
}
