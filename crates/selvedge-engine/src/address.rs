//! Address vectors: small numbers for peers' names.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::HashMap;
use selvedge_process::Lock;
use selvedge_protocol::{Fingerprint, Name};

use crate::{Error, Result};

/// A peer's index in an address vector. The top byte names one of its receive contexts.
pub type Address = u64;
/// Any peer in a receive, and an unknown one in a completion.
pub const ANY: Address = Address::MAX;
/// Where the receive context starts in an [`Address`].
pub const CONTEXT_SHIFT: u32 = 56;

#[inline(always)]
pub(crate) fn index_of(address: Address) -> usize {
    (address & ((1 << CONTEXT_SHIFT) - 1)) as usize
}

/// A table of peers. Inserting one contacts nobody.
#[derive(Default)]
pub struct AddressVector {
    /// Changes whenever an index loses its meaning.
    version: AtomicU32,
    table: Lock<Table>,
}

#[derive(Default)]
struct Table {
    /// Each name, and how many times it has been inserted.
    entries: Vec<Option<(Name, u32)>>,
    indexes: HashMap<Fingerprint, u32>,
    free: BinaryHeap<Reverse<u32>>,
    aliases: HashMap<u32, Address>,
}

impl AddressVector {
    /// An empty one.
    pub fn new() -> Arc<Self> {
        Arc::default()
    }

    /// Gives `name` the lowest free index. A name that is there already keeps its index, and must then
    /// be removed once more.
    pub fn insert(&self, name: &Name) -> Result<Address> {
        self.add(name, |insertions| insertions.saturating_add(1))
    }

    /// As [`AddressVector::insert`], but one removal undoes any number of these.
    pub fn enrol(&self, name: &Name) -> Result<Address> {
        self.add(name, |insertions| insertions.max(1))
    }

    fn add(&self, name: &Name, count: fn(u32) -> u32) -> Result<Address> {
        let table = &mut *self.table.lock()?;
        let index = *table.indexes.entry(name.fingerprint()).or_insert_with(|| {
            table.free.pop().map_or(table.entries.len() as u32, |Reverse(index)| index)
        });
        match table.entries.get_mut(index as usize) {
            Some(Some((_, insertions))) => *insertions = count(*insertions),
            Some(entry) => *entry = Some((name.clone(), 1)),
            None => table.entries.push(Some((name.clone(), 1))),
        }
        Ok(index.into())
    }

    /// Undoes one insertion. Operations already started go on.
    pub fn remove(&self, address: Address) -> Result {
        let table = &mut *self.table.lock()?;
        let entry = table.entries.get_mut(address as usize).ok_or(Error::UnknownAddress)?;
        entry.as_mut().ok_or(Error::UnknownAddress)?.1 -= 1;
        if let Some((name, _)) = entry.take_if(|(_, insertions)| *insertions == 0) {
            table.indexes.remove(&name.fingerprint());
            table.aliases.remove(&(address as u32));
            table.free.push(Reverse(address as u32));
            self.version.fetch_add(1, Relaxed);
        }
        Ok(())
    }

    /// The name at `address`.
    pub fn lookup(&self, address: Address) -> Option<Name> {
        Some(self.table.lock().ok()?.entries.get(index_of(address))?.as_ref()?.0.clone())
    }

    /// The index of `name`.
    pub fn find(&self, name: &Name) -> Option<Address> {
        self.table.lock().ok()?.indexes.get(&name.fingerprint()).map(|&index| index.into())
    }

    /// Has completions report `alias` as the source in place of `address`.
    pub fn set_alias(&self, address: Address, alias: Address) -> Result {
        self.lookup(address).ok_or(Error::UnknownAddress)?;
        self.table.lock()?.aliases.insert(address as u32, alias);
        self.version.fetch_add(1, Relaxed);
        Ok(())
    }

    /// How many names there are.
    pub fn len(&self) -> usize {
        self.table.lock().map_or(0, |table| table.indexes.len())
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// What a completion reports for a message from `source`.
    pub fn source_of(&self, source: Fingerprint) -> Option<Address> {
        let table = self.table.lock().ok()?;
        let index = table.indexes.get(&source)?;
        Some(table.aliases.get(index).copied().unwrap_or((*index).into()))
    }

    #[inline(always)]
    pub(crate) fn version(&self) -> u32 {
        self.version.load(Relaxed)
    }
}

/// What one object has worked out for each address, so that it need not take the vector's lock.
/// Each answer is stamped, and a new stamp voids them all at once.
pub(crate) struct Memo<T>(Vec<Option<(u32, T)>>);

impl<T> Default for Memo<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T: Copy> Memo<T> {
    #[inline(always)]
    pub fn get(&self, address: Address, stamp: u32) -> Option<T> {
        self.0.get(index_of(address))?.filter(|memo| memo.0 == stamp).map(|memo| memo.1)
    }

    pub fn set(&mut self, address: Address, stamp: u32, value: T) {
        if self.0.len() <= index_of(address) {
            self.0.resize(index_of(address) + 1, None);
        }
        self.0[index_of(address)] = Some((stamp, value));
    }
}
