//! Peers that have gone, until the program has heard. One that never asks pays an entry for each peer that it
//! has not forgotten.

use std::collections::BTreeMap;

use selvedge_engine::{Address, Error, Result};
use selvedge_process::Lock;

use crate::bell::Bell;

#[derive(Default)]
pub(crate) struct Departures {
    untold: Lock<BTreeMap<Address, Error>>,
    /// Whoever adds one rings it, once no lock is held.
    pub bell: Bell,
}

impl Departures {
    pub(super) fn add(&self, peer: Address, reason: Error) {
        let _ = self.untold.lock().map(|mut untold| untold.insert(peer, reason));
    }

    /// The peer's number may be given to another.
    pub(super) fn remove(&self, peer: Address) {
        let _ = self.untold.lock().map(|mut untold| untold.remove(&peer));
    }

    pub fn take(&self) -> Result<Option<(Address, Error)>> {
        Ok(self.untold.lock()?.pop_first())
    }

    pub fn are_waiting(&self) -> bool {
        self.untold.lock().map_or(true, |untold| !untold.is_empty())
    }
}
