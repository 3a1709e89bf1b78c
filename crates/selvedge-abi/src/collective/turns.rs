//! The order of a group's collectives, by which members pair them up. No I/O here.
//!
//! A collective that ends badly at one member uses up its turn at all of them. One that has not yet
//! come to that turn skips it if it was cancelled, and otherwise fails there too.

use std::collections::{BTreeMap, BTreeSet};

use selvedge_ffi::FI_ECANCELED;

/// Messages for a lost turn can still be on their way, and are looked for again this many turns later.
const STRAGGLING: u64 = 1024;
/// How far ahead of this member a peer may say that a turn is lost.
const HORIZON: u64 = 1 << 20;

#[derive(Default)]
pub struct Turns {
    next: u64,
    /// The collective that has each turn.
    pub running: BTreeMap<u64, usize>,
    /// Turns that were lost before this member came to them, each with its error code.
    doomed: BTreeMap<u64, i32>,
    lost: BTreeSet<u64>,
    /// The program has closed the group.
    pub is_left: bool,
}

impl Turns {
    /// The next turn, and the error code if it is lost already.
    pub fn take(&mut self) -> (u64, Option<i32>) {
        let taken = (self.next, self.doomed.remove(&self.next));
        self.next += 1;
        self.skip_cancelled();
        taken
    }

    /// `turn` is unchecked input.
    pub fn lose(&mut self, turn: u64, code: i32) {
        if turn < self.next + HORIZON {
            self.lost.insert(turn);
            if turn >= self.next {
                self.doomed.entry(turn).or_insert(code);
                self.skip_cancelled();
            }
        }
    }

    fn skip_cancelled(&mut self) {
        while self.doomed.get(&self.next) == Some(&FI_ECANCELED) {
            self.doomed.remove(&self.next);
            self.next += 1;
        }
    }

    /// Whether nothing more will happen in the group.
    pub fn is_over(&self) -> bool {
        self.is_left && self.running.is_empty()
    }

    /// A lost turn whose messages are to be thrown away for the last time.
    pub fn retire(&mut self) -> Option<u64> {
        self.lost.first().filter(|&&turn| self.is_over() || turn + STRAGGLING < self.next)?;
        self.lost.pop_first()
    }
}
