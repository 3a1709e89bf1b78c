//! Address vectors: small numbers for peers' names.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::num::NonZeroU32;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use foldhash::HashMap;
use hashbrown::HashTable;
use selvedge_process::Lock;
use selvedge_protocol::{Fingerprint, Name};

use crate::bytes::NO_MEMORY;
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

/// An endpoint that may have a peer for a name in the vector.
pub(crate) trait Retire: Send + Sync {
    /// The name has been removed.
    fn retire(&self, name: Fingerprint);
}

/// A table of peers. Inserting one contacts nobody.
pub struct AddressVector {
    /// Changes whenever an index loses its meaning.
    version: AtomicU32,
    table: Lock<Table>,
    users: Lock<Vec<Weak<dyn Retire>>>,
}

impl Default for AddressVector {
    /// Nothing is remembered under the stamp 0.
    fn default() -> Self {
        Self { version: AtomicU32::new(1), table: Lock::default(), users: Lock::default() }
    }
}

#[derive(Default)]
struct Table {
    entries: Vec<Option<Entry>>,
    /// Indexes of entries, by their fingerprints.
    indexes: HashTable<u32>,
    free: BinaryHeap<Reverse<u32>>,
    aliases: HashMap<u32, Address>,
}

struct Entry {
    fingerprint: Fingerprint,
    insertions: u32,
    /// It is never dialled.
    is_firewalled: bool,
    name: Packed,
}

/// A name in half the room, since a job may insert a million that it never contacts.
enum Packed {
    V4(SocketAddrV4),
    Multihomed(SocketAddrV4, [Ipv4Addr; 2]),
    /// A local name of the usual length, and that length.
    Local(Box<[u8; SHORT]>, u8),
    Other(Box<Name>),
}

const SHORT: usize = 40;

impl Packed {
    fn new(name: &Name) -> Self {
        match *name {
            Name::Ip(SocketAddr::V4(address)) => Self::V4(address),
            Name::Multihomed(address, spares) => Self::Multihomed(address, spares),
            Name::Local(ref text) if text.len() <= SHORT => {
                let mut bytes = Box::new([0; SHORT]);
                bytes[..text.len()].copy_from_slice(text.as_bytes());
                Self::Local(bytes, text.len() as u8)
            }
            _ => Self::Other(Box::new(name.clone())),
        }
    }

    fn unpack(&self) -> Name {
        match self {
            Self::V4(address) => Name::Ip((*address).into()),
            Self::Multihomed(address, spares) => Name::Multihomed(*address, *spares),
            Self::Local(bytes, len) => {
                Name::Local(str::from_utf8(&bytes[..usize::from(*len)]).unwrap_or_default().into())
            }
            Self::Other(name) => Name::clone(name),
        }
    }
}

impl Table {
    fn index_of(&self, fingerprint: Fingerprint) -> Option<u32> {
        let is_it = |&index: &u32| {
            self.entries[index as usize].as_ref().is_some_and(|e| e.fingerprint == fingerprint)
        };
        self.indexes.find(fingerprint.get(), is_it).copied()
    }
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
        let fingerprint = name.fingerprint();
        if let Some(index) = table.index_of(fingerprint) {
            table.entries[index as usize]
                .iter_mut()
                .for_each(|e| e.insertions = count(e.insertions));
            return Ok(index.into());
        }
        let Table { entries, indexes, free, .. } = table;
        entries.try_reserve(1).map_err(|_| NO_MEMORY)?;
        let hash =
            |&index: &u32| entries[index as usize].as_ref().map_or(0, |e| e.fingerprint.get());
        indexes.try_reserve(1, hash).map_err(|_| NO_MEMORY)?;
        let index = free.pop().map_or(entries.len() as u32, |Reverse(index)| index);
        indexes.insert_unique(fingerprint.get(), index, hash);
        entries.resize_with(entries.len().max(index as usize + 1), || None);
        entries[index as usize] = Some(Entry {
            fingerprint,
            insertions: 1,
            is_firewalled: false,
            name: Packed::new(name),
        });
        Ok(index.into())
    }

    /// Undoes one insertion. Operations already started go on, and the lane is closed once it is idle.
    pub fn remove(&self, address: Address) -> Result {
        let Some(name) = self.unlist(address)? else { return Ok(()) };
        let users: Vec<_> = self.users.lock()?.iter().filter_map(Weak::upgrade).collect();
        users.iter().for_each(|user| user.retire(name));
        Ok(())
    }

    fn unlist(&self, address: Address) -> Result<Option<Fingerprint>> {
        let table = &mut *self.table.lock()?;
        let entry = table.entries.get_mut(address as usize).ok_or(Error::UnknownAddress)?;
        entry.as_mut().ok_or(Error::UnknownAddress)?.insertions -= 1;
        let Some(Entry { fingerprint, .. }) = entry.take_if(|entry| entry.insertions == 0) else {
            return Ok(None);
        };
        let listed = table.indexes.find_entry(fingerprint.get(), |&index| index == address as u32);
        listed.into_iter().for_each(|listed| _ = listed.remove());
        table.aliases.remove(&(address as u32));
        table.free.push(Reverse(address as u32));
        self.version.fetch_add(1, Relaxed);
        Ok(Some(fingerprint))
    }

    /// Has `user` hear of each removal.
    pub(crate) fn add_user(&self, user: Weak<dyn Retire>) -> Result {
        let mut users = self.users.lock()?;
        users.retain(|user| user.strong_count() > 0);
        users.push(user);
        Ok(())
    }

    /// The name at `address`.
    pub fn lookup(&self, address: Address) -> Option<Name> {
        Some(self.table.lock().ok()?.entries.get(index_of(address))?.as_ref()?.name.unpack())
    }

    /// Notes that `name`, if it is here, is reached only over a connection that it has made.
    pub fn set_firewalled(&self, name: Fingerprint) -> Result {
        let table = &mut *self.table.lock()?;
        let entry = table.index_of(name).and_then(|index| table.entries[index as usize].as_mut());
        entry.into_iter().for_each(|entry| entry.is_firewalled = true);
        Ok(())
    }

    pub(crate) fn is_firewalled(&self, address: Address) -> bool {
        let is_it =
            |table: &Table| Some(table.entries.get(index_of(address))?.as_ref()?.is_firewalled);
        self.table.lock().is_ok_and(|table| is_it(&table) == Some(true))
    }

    /// The index of `name`.
    pub fn find(&self, name: &Name) -> Option<Address> {
        self.table.lock().ok()?.index_of(name.fingerprint()).map(Into::into)
    }

    /// The name that has this fingerprint.
    pub(crate) fn name_of(&self, fingerprint: Fingerprint) -> Option<Name> {
        let index = self.table.lock().ok()?.index_of(fingerprint)?;
        self.lookup(index.into())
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
        let index = table.index_of(source)?;
        Some(table.aliases.get(&index).copied().unwrap_or(index.into()))
    }

    #[inline(always)]
    pub(crate) fn version(&self) -> u32 {
        self.version.load(Relaxed)
    }
}

/// What one object has worked out for each address, so that it need not take the vector's lock.
/// Each answer is stamped, and a new stamp voids them all at once.
pub(crate) struct AddressCache<T>(Vec<Option<(NonZeroU32, T)>>);

impl<T> Default for AddressCache<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T: Copy> AddressCache<T> {
    #[inline(always)]
    pub fn get(&self, address: Address, stamp: u32) -> Option<T> {
        self.0.get(index_of(address))?.filter(|cache| cache.0.get() == stamp).map(|cache| cache.1)
    }

    pub fn set(&mut self, address: Address, stamp: u32, value: T) {
        if self.0.len() <= index_of(address) {
            self.0.resize(index_of(address) + 1, None);
        }
        self.0[index_of(address)] = NonZeroU32::new(stamp).map(|stamp| (stamp, value));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_of_each_kind_come_back_and_freed_indexes_are_reused() {
        let ip = |text: &str| Name::Ip(text.parse().unwrap());
        let local = |count| Name::Local("é".repeat(count).into());
        let names = [ip("192.0.2.1:7"), ip("[fe80::1%3]:7"), local(2), local(20), local(21)];
        let vector = AddressVector::new();
        for (index, name) in names.iter().enumerate() {
            assert_eq!([vector.insert(name), vector.insert(name)], [Ok(index as u64); 2]);
            assert_eq!(vector.lookup(index as u64).as_ref(), Some(name));
        }
        vector.remove(1).unwrap();
        assert_eq!(vector.find(&names[1]), Some(1));
        vector.remove(1).unwrap();
        assert_eq!((vector.find(&names[1]), vector.remove(1)), (None, Err(Error::UnknownAddress)));
        assert_eq!(vector.insert(&ip("192.0.2.2:7")), Ok(1));
    }
}
