//! How the members of a new group agree on its identity. No I/O here.
//!
//! The first member proposes a random one, and confirms it once every other has accepted. Nothing is
//! remembered from earlier joins, so a member may have restarted or given one up. A step that finds
//! no join under way is dropped: whichever side begins later makes the other repeat itself.

use std::collections::HashSet;

use super::notice::JoinStep;

/// Steps to send, each with the rank that it is for.
pub type Outbox = Vec<(usize, JoinStep)>;

pub struct Agreement {
    rank: usize,
    size: usize,
    /// What the first member proposes, or what this one has accepted.
    pub identity: Option<u64>,
    /// At the first member: those who have accepted.
    accepted: HashSet<usize>,
    /// The group's identity, or an error code.
    pub outcome: Option<Result<u64, i32>>,
}

impl Agreement {
    /// `random` is the proposal, if this member is the one to make it.
    pub fn new(rank: usize, size: usize, random: u64) -> Self {
        let identity = (rank == 0).then_some(random);
        Self { rank, size, identity, accepted: HashSet::new(), outcome: None }
    }

    pub fn begin(&mut self, out: &mut Outbox) {
        match self.proposal() {
            Some(identity) => {
                self.tell_all(JoinStep::Invite(identity), out);
                self.confirm_if_agreed(identity, out);
            }
            None => out.push((0, JoinStep::Hello(self.rank))),
        }
    }

    /// `step` is unchecked input.
    pub fn on_step(&mut self, step: JoinStep, out: &mut Outbox) {
        let is_other = |rank| (1..self.size).contains(&rank);
        match (self.proposal(), step) {
            (Some(identity), JoinStep::Hello(rank)) if is_other(rank) => {
                self.accepted.remove(&rank);
                out.push((rank, JoinStep::Invite(identity)));
            }
            (Some(identity), JoinStep::Accept(rank, same))
                if is_other(rank) && same == identity =>
            {
                self.accepted.insert(rank);
                self.confirm_if_agreed(identity, out);
            }
            (Some(_), JoinStep::Leave(rank)) => _ = self.accepted.remove(&rank),
            (None, JoinStep::Invite(identity)) => {
                self.identity = Some(identity);
                out.push((0, JoinStep::Accept(self.rank, identity)));
            }
            (None, JoinStep::Confirm(identity)) if self.identity == Some(identity) => {
                self.outcome = Some(Ok(identity));
            }
            (None, JoinStep::Fail(identity, code)) if self.identity == Some(identity) => {
                self.outcome = Some(Err(code));
            }
            _ => {}
        }
    }

    /// One of its steps could not be sent.
    pub fn fail(&mut self, code: i32, out: &mut Outbox) {
        match self.proposal() {
            Some(identity) => self.tell_all(JoinStep::Fail(identity, code), out),
            None => self.leave(out),
        }
        self.outcome = Some(Err(code));
    }

    /// The program has given the join up. The others go on waiting, since it may try again.
    pub fn leave(&self, out: &mut Outbox) {
        if self.rank != 0 && self.identity.is_some() {
            out.push((0, JoinStep::Leave(self.rank)));
        }
    }

    fn proposal(&self) -> Option<u64> {
        self.identity.filter(|_| self.rank == 0)
    }

    fn tell_all(&self, step: JoinStep, out: &mut Outbox) {
        out.extend((1..self.size).map(|rank| (rank, step)));
    }

    fn confirm_if_agreed(&mut self, identity: u64, out: &mut Outbox) {
        if self.accepted.len() + 1 == self.size {
            self.tell_all(JoinStep::Confirm(identity), out);
            self.outcome = Some(Ok(identity));
        }
    }
}
