//! Keeping unexpected messages, within the ceilings.

use selvedge_memory::{Source, Target};
use selvedge_protocol::credit::{MESSAGE_CEILING, Pressure};
use selvedge_protocol::frame::{Header, flag};
use selvedge_protocol::matching::Label;

use super::state::Queues;
use super::unexpected::cost_of;
use super::{Body, Envelope, Matched, Message, NOWHERE, Place, State};
use crate::Result;
use crate::bytes::{Bytes, NO_MEMORY};

/// Takes in a run of unexpected messages from one sender, all tagged or all not.
pub(crate) struct Backlog<'a> {
    queues: &'a mut Queues,
    member: u32,
    is_tagged: bool,
    /// What no receive accepts.
    unexpected: Label,
}

impl Backlog<'_> {
    /// [`State::hold_recent`], for a plain message, unless a receive accepts it.
    #[inline(always)]
    pub fn hold(&mut self, header: &Header, payload: Source<'_>) -> bool {
        let envelope = Envelope::of(header, self.unexpected.source, payload.len());
        if envelope.is_tagged() != self.is_tagged {
            return false;
        }
        if envelope.label.tag != self.unexpected.tag {
            if self.queues.posted.find(envelope.label).is_some() {
                return false;
            }
            self.unexpected = envelope.label;
        }
        self.queues.recent.push(&envelope, self.member, payload)
    }
}

impl State {
    /// For what follows a message that [`State::hold_recent`] has just taken.
    #[inline(always)]
    pub fn backlog(&mut self, (is_tagged, unexpected): (bool, Label), member: u32) -> Backlog<'_> {
        Backlog { queues: self.queues(is_tagged), member, is_tagged, unexpected }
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
}
