//! Finding a posted receive by its context, and cancelling it.

use std::collections::BTreeSet;

use selvedge_process::reserve;
use selvedge_protocol::matching::Slot;

use super::matched::kind_of;
use super::state::Queues;
use super::{Entry, Sort, State, Waiting};
use crate::{Address, Completion, Error, Failure, Result, flags};

/// Up to this many receives, a scan beats the index.
const SCAN: usize = 32;

/// An index that only a search brings up to date, so that posting and matching pay nothing for it. It
/// may therefore list receives that have gone.
#[derive(Default)]
pub(super) struct ByContext {
    slots: BTreeSet<(usize, Slot)>,
    /// The queue's count of changes when it was last brought up to date, unless it is not in use.
    seen: Option<usize>,
}

impl State {
    /// Takes out a waiting receive that has `context`, and says whether it is tagged.
    pub(super) fn withdraw_by_context(&mut self, context: usize) -> Option<(bool, Waiting)> {
        [true, false].into_iter().find_map(|tagged| {
            let slot = self.find_by_context(tagged, context)?;
            Some((tagged, self.withdraw(tagged, slot)?))
        })
    }

    fn find_by_context(&mut self, tagged: bool, context: usize) -> Option<Slot> {
        let Queues { posted, by_context: index, .. } = &mut self.queues[usize::from(tagged)];
        let context_of = |entry: &Entry| match entry.sort {
            Sort::Other => self.others[entry.context].context,
            _ => entry.context,
        };
        let scan = || posted.iter().find(|(_, entry)| context_of(entry) == context).map(|e| e.0);
        if posted.span() <= SCAN || index.slots.len() > 2 * posted.span() {
            *index = ByContext::default();
        }
        if posted.span() <= SCAN {
            return scan();
        }
        let changes = index.seen.map_or(usize::MAX, |seen| posted.changes().wrapping_sub(seen));
        for (slot, entry) in posted.newest(changes) {
            if reserve::is_needed() {
                *index = ByContext::default();
                return scan();
            }
            index.slots.insert((context_of(entry), slot));
        }
        index.seen = Some(posted.changes());
        loop {
            let &(_, slot) = index.slots.range((context, 0)..=(context, Slot::MAX)).next()?;
            index.slots.remove(&(context, slot));
            if posted.get(slot).is_some_and(|entry| context_of(entry) == context) {
                return Some(slot);
            }
        }
    }

    /// Cancels a waiting receive that has `context`, if there is one.
    pub fn cancel(&mut self, context: usize) -> bool {
        let found = self.withdraw_by_context(context);
        found.map(|(tagged, waiting)| self.report_cancelled(tagged, waiting)).is_some()
            || self.fail_probes(Error::Cancelled, |probe| probe.context == context)
    }

    pub fn cancel_all(&mut self) {
        self.fail_probes(Error::Cancelled, |_| true);
        for tagged in [true, false] {
            while let Some((slot, _)) = { self.queues(tagged).posted.iter().next() }
                && let Some(waiting) = self.withdraw(tagged, slot)
            {
                self.report_cancelled(tagged, waiting);
            }
        }
    }

    pub fn cancel_from(&mut self, peer: Address) -> Result {
        let source = self.look_up(peer)?;
        self.fail_probes(Error::Cancelled, |probe| probe.pattern.source == Some(source));
        for tagged in [true, false] {
            for slot in self.queues(tagged).posted.directed_at(source).collect::<Vec<_>>() {
                let waiting = self.withdraw(tagged, slot);
                waiting.into_iter().for_each(|waiting| self.report_cancelled(tagged, waiting));
            }
        }
        Ok(())
    }

    fn report_cancelled(&mut self, tagged: bool, waiting: Waiting) {
        let kind = kind_of(tagged) | waiting.flags & flags::MULTI_RECV;
        let failure = Failure::new(Completion::new(waiting.context, kind), Error::Cancelled);
        if let Some(key) = waiting.share.map(|share| share as usize) {
            if self.shares[key].unfinished > 0 {
                self.shares[key].full = true;
                self.shares[key].cancellation = Some((failure, waiting.bindings));
                return;
            }
            self.shares.remove(key);
        }
        waiting.bindings.as_deref().unwrap_or_else(|| self.bindings(None)).fail(failure);
        self.is_wary |= self.bindings(None).is_full();
    }
}
