//! Callers whose names may be others' too, as behind NAT. Such a name is only a *claim*.

use foldhash::HashMap;
use selvedge_protocol::Fingerprint;

use super::PeerId;
use crate::{Error, Result};

/// The peers that make each claim, with their instances.
#[derive(Default)]
pub(super) struct Claims(HashMap<Fingerprint, Vec<(PeerId, u64)>>);

impl Claims {
    pub fn add(&mut self, name: Fingerprint, id: PeerId, instance: u64) {
        self.0.entry(name).or_default().push((id, instance));
    }

    pub fn remove(&mut self, name: Fingerprint, id: PeerId) {
        let Some(claimants) = self.0.get_mut(&name) else { return };
        claimants.retain(|&(other, _)| other != id);
        if claimants.is_empty() {
            self.0.remove(&name);
        }
    }

    /// The peer that claims `name`, if one does. If two endpoints do, a guess could give one the other's data.
    pub fn claimant(&self, name: Fingerprint) -> Result<Option<PeerId>> {
        let Some([(id, instance), rest @ ..]) = self.0.get(&name).map(Vec::as_slice) else {
            return Ok(None);
        };
        rest.iter().all(|(_, other)| other == instance).then_some(Some(*id)).ok_or(Error::Ambiguous)
    }
}
