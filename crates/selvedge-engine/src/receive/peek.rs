//! Looking at a message that has come, and claiming it for a later receive.

use std::sync::Arc;

use selvedge_memory::Run;
use selvedge_protocol::matching::{Label, Pattern};

use super::recent::Found;
use super::state::Queues;
use super::{Body, Entry, Envelope, Message, Receiver, State, Waiting, matched};
use crate::bytes::NO_MEMORY;
use crate::{Completion, CompletionBindings, Error, Failure, Receive, Result, flags};

impl Receiver {
    pub(super) fn peek(&self, receive: &Receive) -> Result {
        let mut state = self.state.lock()?;
        let (pattern, tagged) = (state.pattern(receive)?, receive.flags & flags::TAGGED != 0);
        let claims = receive.flags & (flags::CLAIM | flags::DISCARD) == flags::CLAIM;
        if claims && state.claimed.contains_key(&receive.context) {
            return Err(Error::Flags);
        }
        state.reservation.admit()?;
        let takes = receive.flags & (flags::CLAIM | flags::DISCARD) != 0;
        if (claims || !takes) && state.peek_at_recent(receive, &pattern, claims)? {
            return Ok(());
        }
        state.file_recent(tagged)?;
        let unexpected = &mut state.queues(tagged).unexpected;
        let Some(slot) = unexpected.find(&pattern) else {
            state.has_peeked_in_vain = true;
            state.refuse(receive, &pattern);
            return Ok(());
        };
        let found =
            unexpected.get(slot).map(|(label, message)| (message.envelope(*label), message.member));
        let taken = takes.then(|| unexpected.remove(slot)).flatten();
        if let Some((envelope, member)) = found {
            state.describe(receive, &envelope, member);
        }
        match taken {
            Some(entry) if claims => drop(state.claimed.insert(receive.context, entry)),
            Some((_, message)) => {
                if let Some(held) = state.consume(message, None) {
                    drop(state);
                    self.hand_over(held);
                }
            }
            None => {}
        }
        Ok(())
    }

    /// A claimed message is found by its context alone: callers do not repeat its source or tag.
    pub(super) fn collect_claimed(
        &self,
        claim: usize,
        receive: &mut Receive,
        bindings: Option<Arc<CompletionBindings>>,
    ) -> Result {
        let mut state = self.state.lock()?;
        state.reservation.admit()?;
        state.make_room_to_match().then_some(()).ok_or(NO_MEMORY)?;
        let (label, message): (Label, Message) =
            state.claimed.remove(&claim).ok_or(Error::NoMessage)?;
        let (context, asked) = (receive.context, receive.flags);
        let is_plain =
            bindings.is_none() && asked & flags::DISCARD == 0 && state.reversible.is_none();
        let fill = |run| state.fill_plainly((label, &message), Entry::plain(run, context, asked));
        if is_plain && Run::offer(&mut receive.buffer, fill) {
            state.release(message);
            return Ok(());
        }
        let envelope = message.envelope(label);
        let matched = if receive.flags & flags::DISCARD == 0 {
            Some(state.carve(&mut Waiting::new(receive, bindings), envelope).0)
        } else {
            state.describe(receive, &envelope, message.member);
            None
        };
        if let Some(held) = state.consume(message, matched) {
            drop(state);
            self.hand_over(held);
        }
        Ok(())
    }
}

impl State {
    /// Answers a peek from the recent messages, and says whether it could.
    fn peek_at_recent(
        &mut self,
        receive: &Receive,
        pattern: &Pattern,
        claims: bool,
    ) -> Result<bool> {
        let Queues { unexpected, recent, .. } =
            &mut self.queues[usize::from(receive.flags & flags::TAGGED != 0)];
        let Some(Found::At(at)) = unexpected.is_empty().then(|| recent.find(pattern)) else {
            return Ok(false);
        };
        let Some((envelope, member, payload)) = recent.record_at(at) else { return Ok(false) };
        if claims {
            let message =
                Message::new(&envelope, member, Body::Whole(self.buffer_pool.copy_of(payload)?));
            self.unexpected_bytes += message.cost();
            self.claimed.insert(receive.context, (envelope.label, message));
            recent.remove(at);
        }
        self.describe(receive, &envelope, member);
        Ok(true)
    }

    /// Reports a peek that found nothing. Peeks move no counter.
    fn refuse(&self, receive: &Receive, pattern: &Pattern) {
        let kind = matched::kind_of(receive.flags & flags::TAGGED != 0);
        let completion = Completion { tag: pattern.tag, ..Completion::new(receive.context, kind) };
        if let Some(queue) = &self.bindings(None).queue {
            queue.push_failure(Failure::new(completion, Error::NoMessage));
        }
    }

    /// Reports what a peek or a discard found, whether or not it asked: that is all that it is for.
    fn describe(&self, receive: &Receive, envelope: &Envelope, member: u32) {
        let source = self.member(member).and_then(|member| member.source_of(envelope.label.source));
        let completion = envelope.completion(receive.context, source);
        if let Some(queue) = &self.bindings(Some(member)).queue {
            queue.push(completion);
        }
    }
}
