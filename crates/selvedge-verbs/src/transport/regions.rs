//! A domain's regions, each of which is registered once, as it opens, and outside the cache.

use std::io;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock};

use foldhash::HashMap;
use selvedge_memory::{Buffer, Segment};
use selvedge_process::Lock;
use selvedge_transport::{Rights, Update, Words};

use super::buffers::SLOT;
use super::key::Key;
use super::loopback::{Loopback, OnDemand};
use crate::device::Device;
use crate::ffi::{self, Piece};
use crate::objects::Region;
use crate::port::{Port, local_rank, port_for, ports};

/// As verbs' flags. An atomic needs both rights.
pub(super) fn access_flags(Rights { read, write }: Rights, has_atomics: bool) -> u32 {
    (u32::from(read) * ffi::ACCESS_REMOTE_READ)
        | (u32::from(write) * ffi::ACCESS_REMOTE_WRITE)
        | (u32::from(read && write && has_atomics) * ffi::ACCESS_REMOTE_ATOMIC)
}

/// Which of an adapter's atomics a domain's peers may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Atomics {
    /// None.
    Never,
    /// Those that exclude the processor's.
    IfCoherent,
    /// Any. If they do not exclude the processor's, all others on the same integers go through the adapter too.
    Always,
}

/// How our own requests name a region's bytes.
struct Local {
    range: Range<usize>,
    origin: u64,
    key: u32,
    is_writable: bool,
}

/// The regions of one domain, whose program keeps their pages in place.
pub struct Regions {
    /// `None` means this rank's among the best.
    port: Option<Port>,
    atomics: Atomics,
    /// That of the first region or lane. `None` if it could not be opened.
    home: OnceLock<Option<(Port, Arc<Device>)>>,
    /// The number that is mixed with its keys.
    space: u64,
    is_withheld: AtomicBool,
    has_warned: AtomicBool,
    by_descriptor: Lock<HashMap<usize, Local>>,
    loopback: OnDemand,
}

fn random() -> io::Result<u64> {
    selvedge_process::random().map(u64::from_ne_bytes)
}

impl Regions {
    /// On `port`, or on one of the best. It touches no device until its first region.
    pub fn new(port: Option<Port>, atomics: Atomics) -> io::Result<Arc<Self>> {
        let (home, is_withheld, has_warned, by_descriptor, loopback) = Default::default();
        let space = random()?;
        let regions =
            Self { port, atomics, home, space, is_withheld, has_warned, by_descriptor, loopback };
        Ok(Arc::new(regions))
    }

    /// Peers that connect from now on send frames instead, so that their accesses can be counted.
    pub fn withhold(&self) {
        self.is_withheld.store(true, Relaxed);
    }

    /// The number that a peer needs, if it can reach the regions by this device.
    pub(super) fn space_on(&self, port: &Port, device: &Arc<Device>) -> Option<u64> {
        let (_, own) = self.home.get_or_init(|| Some((port.clone(), device.clone()))).as_ref()?;
        (Arc::ptr_eq(own, device) && !self.is_withheld.load(Relaxed)).then_some(self.space)
    }

    fn home(&self) -> Option<&(Port, Arc<Device>)> {
        let open = || {
            let dealt = || ports().map(|all| port_for(local_rank().unwrap_or(0), &all).clone());
            let port = self.port.clone().map_or_else(dealt, Ok)?;
            Device::get(&port).map(|device| (port, device))
        };
        self.home.get_or_init(|| open().ok()).as_ref()
    }

    /// A `piece` of ours as `device` names it, if it is in the region that has this descriptor.
    pub(super) fn locate(
        &self,
        device: &Arc<Device>,
        descriptor: usize,
        (piece, is_written): (Segment, bool),
    ) -> Option<Piece> {
        self.home.get()?.as_ref().filter(|(_, own)| Arc::ptr_eq(own, device))?;
        let table = self.by_descriptor.lock().ok()?;
        let local = table.get(&descriptor).filter(|local| local.is_writable || !is_written)?;
        let offset = piece.address.checked_sub(local.range.start)?;
        (piece.len <= local.range.len().checked_sub(offset)?).then_some(Piece {
            addr: local.origin + offset as u64,
            length: piece.len as u32,
            lkey: local.key,
        })
    }

    fn by_loopback<T>(&self, work: impl FnOnce(&mut Loopback) -> io::Result<T>) -> io::Result<T> {
        let (port, device) = self.home().ok_or(io::ErrorKind::NotFound)?;
        self.loopback.with((port, device), work)
    }

    /// Chooses a key for `buffer`, and registers it if that can be done and is of use. Otherwise peers reach it
    /// by frames. If it `is_filled`, our own reads may go there.
    pub fn register(
        self: &Arc<Self>,
        buffer: &Buffer,
        rights: Rights,
        is_filled: bool,
    ) -> io::Result<Registration> {
        let random = random()?;
        let piece = match *buffer.segments() {
            // A region from address 0 stands for all memory.
            [piece] if !piece.is_device() && piece.address != 0 => Some(piece),
            _ => None,
        };
        // Our own short accesses are copied.
        let piece = piece.filter(|piece| piece.len > SLOT || rights != Rights::default());
        let pinned = piece.and_then(|piece| {
            let device = &self.home()?.1;
            device.domain().takes_program_memory().then_some(())?;
            let pinned = self.pin(device, (piece, random), rights, is_filled);
            pinned.inspect_err(|error| self.log_failure(piece, error)).ok()
        });
        let key = pinned.as_ref().map_or(Key::plain(random), |pinned| pinned.key);
        Ok(Registration { key, pinned: pinned.map(Arc::new) })
    }

    fn pin(
        self: &Arc<Self>,
        device: &Device,
        (piece, random): (Segment, u64),
        rights: Rights,
        is_filled: bool,
    ) -> io::Result<Pinned> {
        let ability = device.domain().context().limits.atomic_cap;
        let may_have_atomics = rights.read && rights.write && ability != ffi::ATOMIC_NONE;
        let is_coherent = ability == ffi::ATOMIC_GLOB;
        let has_atomics = may_have_atomics
            && match self.atomics {
                Atomics::Never => false,
                Atomics::IfCoherent => is_coherent,
                Atomics::Always => is_coherent || self.by_loopback(|_| Ok(())).is_ok(),
            };
        let key = Key::begin(random, (piece.address, rustix::param::page_size()), has_atomics);
        let origin = key.address(self.space, 0).ok_or(io::ErrorKind::InvalidInput)?;
        let (range, is_writable) =
            (piece.address..piece.address + piece.len, is_filled || rights.write);
        let flags =
            access_flags(rights, has_atomics) | (u32::from(is_writable) * ffi::ACCESS_LOCAL_WRITE);
        let register = || device.domain().register_at(range.clone(), origin, flags);
        // The cache may be what has used up the locked-memory limit.
        let region = register().or_else(|error| match error.kind() {
            io::ErrorKind::OutOfMemory if device.cache.clear() => register(),
            _ => Err(error),
        })?;
        Ok(Pinned {
            key: key.finish(region.remote_key()),
            local: Local { range, origin, key: region.local_key(), is_writable },
            needs_loopback: has_atomics && !is_coherent,
            region: Lock::new(Some(region)),
            descriptor: AtomicUsize::new(0),
            regions: self.clone(),
        })
    }

    fn log_failure(&self, piece: Segment, error: &io::Error) {
        let is_news =
            error.kind() == io::ErrorKind::OutOfMemory && !self.has_warned.swap(true, Relaxed);
        let (level, len) = (if is_news { log::Level::Warn } else { log::Level::Debug }, piece.len);
        log::log!(
            level,
            "a region of {len} bytes is not one-sided, because it cannot be pinned: {error}"
        );
    }
}

struct Pinned {
    /// Empty once the adapter's key has been revoked.
    region: Lock<Option<Region>>,
    key: Key,
    local: Local,
    needs_loopback: bool,
    descriptor: AtomicUsize,
    regions: Arc<Regions>,
}

impl Words for Pinned {
    fn update(&self, offset: usize, update: Update) -> Option<io::Result<u64>> {
        let region = self.region.lock().ok()?;
        let word = (self.local.origin + offset as u64, region.as_ref()?.remote_key());
        let old = self.regions.by_loopback(|loopback| loopback.update(word, update));
        Some(old.inspect_err(|error| log::warn!("an atomic through the adapter failed: {error}")))
    }
}

/// One region's key. The adapter's part of it stops working as this is dropped.
pub struct Registration {
    key: Key,
    pinned: Option<Arc<Pinned>>,
}

impl Registration {
    /// What peers name it by.
    pub fn key(&self) -> u64 {
        self.key.0
    }

    /// Present if atomics on its 64-bit integers must go through the adapter.
    pub fn words(&self) -> Option<Arc<dyn Words>> {
        self.pinned.clone().filter(|pinned| pinned.needs_loopback).map(|pinned| pinned as _)
    }

    /// Lets our own accesses that come with this descriptor use the registration.
    pub fn describe(&self, descriptor: usize) {
        let Some(pinned) = &self.pinned else { return };
        if let Ok(mut table) = pinned.regions.by_descriptor.lock() {
            pinned.descriptor.store(descriptor, Relaxed);
            table.insert(descriptor, Local { range: pinned.local.range.clone(), ..pinned.local });
        }
    }

    /// Takes the region away from the adapter. Peers then get to it only by frames.
    pub fn revoke(&self) {
        let Some(pinned) = &self.pinned else { return };
        if let Ok(mut table) = pinned.regions.by_descriptor.lock() {
            table.remove(&pinned.descriptor.load(Relaxed));
        }
        // Under the lock, so that no atomic is left to the processor while the adapter can still make one.
        pinned.region.lock().into_iter().for_each(|mut region| *region = None);
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.revoke();
    }
}
