//! A service thread's clients, and when each is to be called.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};
use std::sync::{Arc, Weak};
use std::time::Instant;

use super::files::Files;
use super::{Cause, Client};

pub(super) const QUIET: u8 = 0;
pub(super) const WITHDRAWN: u8 = 1;
pub(super) const DEFERRED: u8 = 2;
pub(super) const REQUESTED: u8 = 3;
pub(super) const SUMMONED: u8 = 4;

#[derive(Default)]
pub(super) struct Request {
    pub how: AtomicU8,
    /// Its token is in [`Registry::asking`].
    pub is_listed: AtomicBool,
    /// When it last asked for the alarm, in rough nanoseconds.
    pub deferred_at: AtomicU64,
}

pub(super) struct Entry {
    pub client: Weak<dyn Client>,
    pub request: Arc<Request>,
    pub due: Option<Instant>,
}

/// A round costs in proportion to the clients that it calls, however many are idle.
#[derive(Default)]
pub(super) struct Registry {
    pub by_token: BTreeMap<u64, Entry>,
    pub last_token: u64,
    pub asking: Vec<u64>,
    /// When those of them that have deferred are to be called.
    pub alarm: Option<Instant>,
    /// When to look for requests, which wake nobody meanwhile.
    pub tick: Option<Instant>,
    by_due: BTreeSet<(Instant, u64)>,
    /// Present while there is a client.
    pub files: Option<Arc<Files>>,
    /// What their timer is set to.
    timer: Option<Instant>,
    pub has_thread: bool,
}

impl Registry {
    pub fn set_due(&mut self, token: u64, due: Option<Instant>) {
        let Some(entry) = self.by_token.get_mut(&token) else { return };
        if let Some(before) = std::mem::replace(&mut entry.due, due) {
            self.by_due.remove(&(before, token));
        }
        self.by_due.extend(due.map(|due| (due, token)));
    }

    /// Lists the clients that have asked for a callback, or are due one. True if any wants ticks.
    pub fn choose(&mut self, now: Instant, tokens: &mut Vec<(u64, Cause)>) -> bool {
        let mut wants_ticks = false;
        self.alarm = None;
        for token in self.asking.drain(..) {
            let Some(Entry { request, .. }) = self.by_token.get(&token) else { continue };
            request.is_listed.store(false, SeqCst);
            let how = request.how.swap(QUIET, SeqCst);
            wants_ticks |= how == REQUESTED;
            tokens.extend((how >= DEFERRED).then_some((token, Cause::Request)));
        }
        let due = self.by_due.range(..=(now, u64::MAX));
        tokens.extend(due.map(|&(_, token)| (token, Cause::Timer)));
        wants_ticks
    }

    fn next_round(&self) -> Option<Instant> {
        let due = self.by_due.first().map(|&(due, _)| due);
        [due, self.alarm, self.tick].into_iter().flatten().min()
    }

    /// Has the thread wake for its next round.
    pub fn set_timer(&mut self) {
        let next = self.next_round();
        if let Some(files) = &self.files
            && std::mem::replace(&mut self.timer, next) != next
        {
            files.set_timer(next.map(|next| next.saturating_duration_since(Instant::now())));
        }
    }

    /// The same, unless that round is due. It says whether the thread may sleep.
    pub fn prepare_sleep(&mut self) -> bool {
        let may_sleep = self.next_round().is_none_or(|next| next > Instant::now());
        if may_sleep {
            self.set_timer();
        }
        may_sleep
    }

    /// Lets go of the files.
    pub fn close(&mut self) {
        (self.files, self.timer) = (None, None);
    }
}
