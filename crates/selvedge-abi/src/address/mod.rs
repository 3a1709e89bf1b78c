//! Address vectors. `FI_AV_MAP` and `FI_AV_TABLE` alike give indexes that count from zero.

pub mod calls;
mod journal;
mod nameless;
mod range_lock;
pub mod set;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use journal::Journal;
use selvedge_engine::Name;
use selvedge_ffi::*;
use selvedge_process::Lock;

use crate::boundary::*;
use crate::domain::Domain;
use crate::events::EventQueue;

/// What the journal's records start with. A name or an index follows.
const INSERTED: u8 = b'+';
const REMOVED: u8 = b'-';

/// An address for a set or a group, which no index can equal.
pub fn group_address() -> fi_addr_t {
    static NEXT: AtomicU64 = AtomicU64::new(1 << 62 | 1 << 48);
    NEXT.fetch_add(1, Relaxed)
}

pub type Members = Arc<Lock<Vec<fi_addr_t>>>;

pub struct AddressVector {
    pub engine: Arc<selvedge_engine::AddressVector>,
    pub context_bits: u32,
    /// The members of each open set, by the set's address.
    pub sets: Lock<HashMap<fi_addr_t, Members>>,
    flags: u64,
    journal: Option<Lock<Journal>>,
    /// What `map_addr` points to. Programs read the addresses of a shared vector from there.
    _indexes: Vec<fi_addr_t>,
    pub domain: Held<Domain>,
}

identity!(AddressVector, fid_av);

impl Kind for AddressVector {
    /// Inserts are synchronous, so there is never an event for the queue.
    fn bind(_: &Object<Self>, other: Fid, flags: u64) -> Result {
        other.get::<EventQueue>().and(only(flags, 0))
    }
}

impl AddressVector {
    pub fn insert(&self, name: &Name) -> Result<fi_addr_t> {
        if self.journal.is_none() {
            return Ok(self.engine.insert(name)?);
        }
        self.replay(Some(&[&[INSERTED], &*self.domain.names().encode(name)].concat()))?;
        self.engine.find(name).ok_or(INVALID)
    }

    pub fn remove(&self, address: fi_addr_t) -> Result {
        if self.journal.is_none() {
            return Ok(self.engine.remove(address)?);
        }
        self.name_at(address)?;
        self.replay(Some(&[&[REMOVED][..], &address.to_ne_bytes()].concat())).map(drop)
    }

    pub fn name_at(&self, address: fi_addr_t) -> Result<Name> {
        self.catch_up();
        let index = address & (u64::MAX >> self.context_bits);
        self.engine.lookup(index).filter(|_| index >> 32 == 0).ok_or(INVALID)
    }

    /// Every address in use, in order.
    pub fn addresses(&self) -> Vec<fi_addr_t> {
        self.catch_up();
        let in_use = (0..=u32::MAX.into()).filter(|address| self.engine.lookup(*address).is_some());
        in_use.take(self.engine.len()).collect()
    }

    /// Takes in what other processes have changed, and says whether there was anything.
    pub fn catch_up(&self) -> bool {
        self.replay(None) == Ok(true)
    }

    fn replay(&self, own: Option<&[u8]>) -> Result<bool> {
        let Some(journal) = &self.journal else { return Ok(false) };
        let mut journal = journal.lock()?;
        let records = journal.exchange(own)?;
        for record in &records {
            // A removal that lost a race fails in every process alike.
            if let Some((&INSERTED, name)) = record.split_first() {
                let _ = self.domain.names().decode(name).map(|name| self.engine.insert(&name));
            } else if let Some((&REMOVED, index)) = record.split_first() {
                let _ = index.try_into().map(|index| self.engine.remove(u64::from_ne_bytes(index)));
            }
        }
        Ok(!records.is_empty())
    }
}
