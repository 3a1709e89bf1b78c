//! Joining and leaving groups.

use std::sync::Arc;

use selvedge_engine::Error;
use selvedge_ffi::*;

use super::{Collectives, Join, State};
use crate::boundary::{Code, Result};
use crate::collective::Group;
use crate::collective::agreement::{Agreement, Outbox};
use crate::collective::notice::Notice;
use crate::events::{Events, Subject};

impl Collectives {
    /// The group that was joined at `address`, if one was.
    pub fn joined(&self, address: fi_addr_t) -> Result<Option<Arc<Group>>> {
        self.state.lock()?.groups.get(&address).cloned().transpose().map_err(Code)
    }

    /// Begins a join, which is reported to `events`. Returns what [`Collectives::leave`] knows it by.
    pub fn join(
        &self,
        group: Group,
        address: fi_addr_t,
        random: u64,
        (events, subject): (Arc<Events>, Subject),
    ) -> Result<usize> {
        self.change(|state| {
            // Steps that came before this join began are not meant for it.
            self.take_results(state);
            let (number, membership) = (state.new_number(), group.identity);
            let agreement = Agreement::new(group.rank, group.members.len(), random);
            state.joins.insert(number, Join { group, address, agreement, events, subject });
            state.groups.insert(address, Err(FI_EAGAIN));
            let line = state.lines.entry(membership).or_default();
            line.push_back(number);
            if line.len() == 1 {
                self.negotiate(state, membership, Agreement::begin);
            }
            number
        })
    }

    /// A group is closing. Its join is not reported after this, and its collectives go on.
    pub fn leave(&self, address: fi_addr_t, number: usize) {
        let _ = self.change(|state| match state.groups.remove(&address) {
            Some(Ok(group)) => self.abandon_group(state, group.identity),
            Some(Err(FI_EAGAIN)) => {
                let Some(join) = state.joins.remove(&number) else { return };
                let mut out = Outbox::new();
                join.agreement.leave(&mut out);
                self.send_steps(state, &join.group, 0, out);
                join.agreement.identity.inspect(|&identity| self.abandon_group(state, identity));
                if state.lines[&join.group.identity].front() == Some(&number) {
                    self.negotiate(state, join.group.identity, Agreement::begin);
                }
            }
            _ => {}
        });
    }

    pub(super) fn fail_join(&self, state: &mut State, number: usize, error: Error) {
        if let Some(membership) = state.joins.get(&number).map(|join| join.group.identity) {
            self.negotiate(state, membership, |agreement, out| agreement.fail(error.code(), out));
        }
    }

    /// Lets `act` work on the first join of a membership. If that ends it, the next one begins.
    pub(super) fn negotiate(
        &self,
        state: &mut State,
        membership: u64,
        act: impl FnOnce(&mut Agreement, &mut Outbox),
    ) {
        let mut act = Some(act);
        while let Some(line) = state.lines.get_mut(&membership) {
            let Some(&number) = line.front() else { return drop(state.lines.remove(&membership)) };
            let Some(mut join) = state.joins.remove(&number) else {
                line.pop_front();
                continue;
            };
            let (before, mut out) = (join.agreement.identity, Outbox::new());
            match act.take() {
                Some(act) => act(&mut join.agreement, &mut out),
                None => join.agreement.begin(&mut out),
            }
            self.send_steps(state, &join.group, number, out);
            // A member that has its confirmation may cancel a collective before we have ours.
            let Agreement { identity, outcome, .. } = join.agreement;
            identity.inspect(|&identity| _ = state.turns.entry(identity).or_default());
            before.filter(|_| before != identity).inspect(|&old| self.abandon_group(state, old));
            match outcome {
                None => return drop(state.joins.insert(number, join)),
                Some(Ok(identity)) => {
                    let group = Group { identity, is_joined: true, ..join.group };
                    state.groups.insert(join.address, Ok(Arc::new(group)));
                    join.events.completed(FI_JOIN_COMPLETE, join.subject, 0);
                }
                Some(Err(code)) => {
                    identity.inspect(|&identity| self.abandon_group(state, identity));
                    state.groups.insert(join.address, Err(FI_ENOTCONN));
                    join.events.failed(join.subject, code, &[]);
                }
            }
        }
    }

    fn send_steps(&self, state: &mut State, group: &Group, join: usize, steps: Outbox) {
        for (rank, step) in steps {
            let notice = Notice::Join { membership: group.identity, step };
            self.send(state, group.members[rank], notice, join);
        }
    }
}
