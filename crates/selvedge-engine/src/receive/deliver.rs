//! Matching a message with the receives that wait, and reporting the result.

use std::cell::Cell;

use selvedge_memory::{Run, Source};
use selvedge_protocol::Name;
use selvedge_protocol::matching::{Pattern, Slot};

use super::share::carve;
use super::{Delivery, Entry, Envelope, Matched, Reach, Sort, State, Waiting};
use crate::bytes::NO_MEMORY;
use crate::{Address, Completion, Error, Failure, Result, flags};

impl State {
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

    /// Whether any receive accepts a message.
    #[inline]
    pub fn expects(&mut self, envelope: &Envelope) -> bool {
        self.queues(envelope.is_tagged()).posted.find(envelope.label).is_some()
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

    pub(super) fn match_posted(&mut self, envelope: Envelope) -> Option<Matched> {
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
