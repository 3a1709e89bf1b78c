//! Telling other members of joins and lost turns, and acting on what they tell us.

use selvedge_engine::{ANY, Buffer, Completion, Error, Failure, Receive, Send};
use selvedge_ffi::*;

use super::{Collectives, DISCARDED, HeldUp, NOTICE_HEARD, NOTICE_SENT, State};
use crate::collective::notice::{self, Notice};
use crate::collective::{Group, address_of};

/// How many address sets' groups peers can have us remember.
const MOST_GROUPS: usize = 1 << 16;

impl Collectives {
    /// Fails a collective, and tells the other members, who would otherwise wait for ever.
    pub(super) fn fail_everywhere(&self, state: &mut State, number: usize, error: Error) {
        let Some(running) = state.running.get(&number).filter(|one| one.error.is_none()) else {
            return;
        };
        let (group, turn, code) = (running.task.group.clone(), running.turn, error.code());
        let Group { identity, is_joined, .. } = *group;
        self.lose_turn(state, identity, turn, code);
        for (_, &member) in group.members.iter().enumerate().filter(|(r, _)| *r != group.rank) {
            self.send(state, member, Notice::Abort { identity, is_joined, turn, code }, 0);
        }
    }

    fn lose_turn(&self, state: &mut State, identity: u64, turn: u64, code: i32) {
        if let Some(turns) = state.turns.get_mut(&identity) {
            turns.lose(turn, code);
            let running = turns.running.get(&turn).and_then(|number| state.running.get_mut(number));
            if let Some(running) = running.filter(|running| running.error.is_none()) {
                running.error = Some(Error::System(code));
                running.withdraw(&self.sender, &self.receiver);
                state.runnable.push_back(running.number);
            }
        }
        self.discard(Group::tag(identity, turn));
        self.tidy(state, identity);
    }

    pub(super) fn abandon_group(&self, state: &mut State, identity: u64) {
        state.turns.entry(identity).and_modify(|turns| turns.is_left = true);
        self.tidy(state, identity);
    }

    pub(super) fn tidy(&self, state: &mut State, identity: u64) {
        let Some(turns) = state.turns.get_mut(&identity) else { return };
        while let Some(turn) = turns.retire() {
            self.discard(Group::tag(identity, turn));
        }
        if turns.is_over() {
            state.turns.remove(&identity);
        }
    }

    /// Throws away a message that has come with this tag. Its result has the next one thrown away.
    pub(super) fn discard(&self, tag: u64) {
        let (buffer, flags) = (Buffer::default(), FI_TAGGED | FI_PEEK | FI_DISCARD | FI_COMPLETION);
        let mut peek = Receive { buffer, from: ANY, tag, ignore: 0, context: DISCARDED, flags };
        let _ = self.receiver.post(&mut peek);
    }

    pub(super) fn listen(&self, state: &mut State) {
        if !state.is_listening {
            let inbox = &mut *state.inbox;
            // SAFETY: the box is read only between receives, and lasts until the engine has let go.
            let buffer = unsafe { Buffer::new(inbox.as_mut_ptr(), inbox.len()) };
            let (tag, flags) = (notice::TAG, FI_TAGGED | FI_COMPLETION);
            let mut receive =
                Receive { buffer, from: ANY, tag, ignore: 0, context: NOTICE_HEARD, flags };
            state.is_listening = self.receiver.post(&mut receive).is_ok();
        }
    }

    /// `join` is the number of the join that fails if the notice does, or 0.
    pub(super) fn send(&self, state: &mut State, peer: fi_addr_t, notice: Notice, join: usize) {
        let bytes = notice.encode();
        let mut send = Send {
            // SAFETY: with `FI_INJECT`, the bytes are copied during the call.
            buffer: unsafe { Buffer::new(bytes.as_ptr(), bytes.len()) },
            to: address_of(peer),
            tag: notice::TAG,
            data: 0,
            context: NOTICE_SENT + join,
            flags: FI_TAGGED | FI_INJECT | FI_COMPLETION,
        };
        match (!state.held_up.contains_key(&peer)).then(|| self.sender.send(&mut send)) {
            Some(Ok(())) => state.notices_under_way += 1,
            None | Some(Err(Error::Again)) => state.hold_up(peer, HeldUp::Notice(notice, join)),
            Some(Err(error)) => {
                state.notices_under_way += 1;
                self.queue.push_failure(Failure::new(Completion::new(send.context, 0), error));
            }
        }
    }

    pub(super) fn on_notice(&self, state: &mut State, notice: Notice) {
        match notice {
            Notice::Join { membership, step } => {
                self.negotiate(state, membership, |agreement, out| agreement.on_step(step, out));
            }
            Notice::Abort { identity, is_joined, turn, code } => {
                if !is_joined && state.turns.len() < MOST_GROUPS {
                    state.turns.entry(identity).or_default();
                }
                self.lose_turn(state, identity, turn, code);
            }
        }
    }
}
