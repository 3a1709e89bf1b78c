//! Registered memory, and the domain whose endpoints serve it.

use std::collections::hash_map::Entry;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, Weak};

use foldhash::HashMap;
use selvedge_memory::Buffer;
use selvedge_process::Lock;
use selvedge_protocol::frame::Span;
use selvedge_transport::Words;

use crate::logging::Locked;
use crate::{Counter, Error, Result, flags};

/// An endpoint that may be using a region.
pub(crate) trait Revoke: Locked {
    /// Returns once nothing that came by this endpoint can touch the region.
    fn revoke(&self, key: u64);

    /// Its domain has regions that peers may reach.
    fn expect_requests(&self);
}

/// Memory that peers may reach.
struct Exposed {
    buffer: Buffer,
    base: u64,
    access: u64,
    counter: OnceLock<Arc<Counter>>,
    words: OnceLock<Arc<dyn Words>>,
    /// It has neither of those.
    is_plain: AtomicBool,
}

/// One endpoint's use of a region. The endpoint drops it when the key is revoked, and whatever it has in
/// flight refers to it only weakly or by the key.
pub(crate) struct Lease(Arc<Exposed>);

impl Lease {
    #[inline(always)]
    pub fn buffer(&self) -> &Buffer {
        &self.0.buffer
    }

    /// What peers call its first byte.
    pub fn base(&self) -> u64 {
        self.0.base
    }

    /// Counts the remote writes and atomics that change the region.
    #[inline(always)]
    pub fn counter(&self) -> Option<&Arc<Counter>> {
        self.0.counter.get()
    }

    /// Present if its 64-bit integers must be updated through an adapter.
    pub fn words(&self) -> Option<&dyn Words> {
        self.0.words.get().map(Arc::as_ref)
    }

    /// Whether an access needs nothing but the memory.
    #[inline(always)]
    pub fn is_plain(&self) -> bool {
        self.0.is_plain.load(Relaxed)
    }

    /// `REMOTE_READ` and `REMOTE_WRITE`, as far as it gives them.
    pub fn rights(&self) -> u64 {
        self.0.access
    }

    /// Where `span` starts in the buffer, if all of it is there and the region gives these `rights`.
    #[inline(always)]
    pub fn offset_of(&self, span: &Span, rights: u64) -> Option<usize> {
        let offset = span.address.checked_sub(self.0.base)?;
        let inside = offset.checked_add(span.len)? <= self.0.buffer.len() as u64;
        (inside && self.0.access & rights == rights).then_some(offset as usize)
    }
}

struct Listing {
    exposed: Arc<Exposed>,
    /// The endpoints that have looked it up.
    users: Vec<Weak<dyn Revoke>>,
}

/// Keys that cannot be guessed. They are drawn many at a time, since a system call costs more than a registration.
#[derive(Default)]
struct Keys(Vec<u64>);

impl Keys {
    /// The top bit stays clear, because all ones means "no key" and some callers use signed keys.
    fn draw(&mut self) -> Result<u64> {
        loop {
            if let Some(key) = self.0.pop() {
                return Ok(key >> 1);
            }
            let bytes = selvedge_process::random::<512>()?;
            self.0.extend(bytes.as_chunks().0.iter().copied().map(u64::from_ne_bytes));
        }
    }
}

#[derive(Default)]
struct Regions {
    listings: HashMap<u64, Listing>,
    keys: Keys,
    /// Whether there has been a region that peers may reach, and until then the endpoints that wait to hear so.
    has_exposed: bool,
    waiting: Vec<Weak<dyn Revoke>>,
}

/// A set of regions, each known to peers by a key.
#[derive(Default)]
pub struct Domain {
    regions: Lock<Regions>,
    wide_atomics: Lock<()>,
}

impl Domain {
    /// One with no regions.
    pub fn new() -> Arc<Self> {
        Arc::default()
    }

    /// Lets peers reach `buffer` as `REMOTE_READ` and `REMOTE_WRITE` in `access` allow. They call its
    /// first byte `base`. With no `key`, it gets one that cannot be guessed.
    pub fn register(
        self: &Arc<Self>,
        buffer: Buffer,
        base: u64,
        access: u64,
        key: Option<u64>,
    ) -> Result<Region> {
        let mut regions = self.regions.lock()?;
        if access & (flags::REMOTE_READ | flags::REMOTE_WRITE) == 0 {
            return Ok(Region { domain: self.clone(), key: key.unwrap_or(0), exposed: None });
        }
        let key = key.map_or_else(|| regions.keys.draw(), Ok)?;
        let Entry::Vacant(place) = regions.listings.entry(key) else { return Err(Error::KeyInUse) };
        let (counter, words, is_plain) = (OnceLock::new(), OnceLock::new(), true.into());
        let exposed = Arc::new(Exposed { buffer, base, access, counter, words, is_plain });
        place.insert(Listing { exposed: exposed.clone(), users: Vec::new() });
        regions.has_exposed = true;
        let waiting = std::mem::take(&mut regions.waiting);
        drop(regions);
        let region = Region { domain: self.clone(), key, exposed: Some(exposed) };
        waiting.iter().filter_map(Weak::upgrade).for_each(|user| user.expect_requests());
        Ok(region)
    }

    /// Has `user` expect requests, now or once there is a region for them.
    pub(crate) fn announce_to(&self, user: &Arc<impl Revoke + 'static>) -> Result {
        let mut regions = self.regions.lock()?;
        if regions.has_exposed {
            drop(regions);
            user.expect_requests();
        } else {
            regions.waiting.retain(|user| user.strong_count() > 0);
            regions.waiting.push(Arc::downgrade(user) as _);
        }
        Ok(())
    }

    /// Runs `update` on an element that the processor cannot update at one stroke.
    pub(crate) fn exclusively(&self, update: impl FnOnce()) {
        let _alone = self.wide_atomics.lock();
        update();
    }

    /// `user` may keep the answer until it is told to revoke the key.
    pub(crate) fn lend(&self, key: u64, user: &Weak<dyn Revoke>) -> Option<Lease> {
        let mut regions = self.regions.lock().ok()?;
        let listing = regions.listings.get_mut(&key)?;
        listing.users.retain(|user| user.strong_count() > 0);
        listing.users.push(user.clone());
        Some(Lease(listing.exposed.clone()))
    }
}

/// A registration. Once it has been dropped no peer touches the memory, and whatever was in flight
/// fails at its initiator.
pub struct Region {
    domain: Arc<Domain>,
    key: u64,
    exposed: Option<Arc<Exposed>>,
}

impl Region {
    /// What a peer names it by.
    pub fn key(&self) -> u64 {
        self.key
    }

    /// Whether the caller is a callback of an endpoint that serves the region. Dropping it then would
    /// leave it open to peers.
    pub fn is_calling_back(&self) -> bool {
        let users =
            |_| Some(self.domain.regions.lock().ok()?.listings.get(&self.key)?.users.clone());
        let users = self.exposed.as_ref().and_then(users).unwrap_or_default();
        users.iter().filter_map(Weak::upgrade).any(|user| user.is_held_here())
    }

    /// Counts each remote write or atomic that changes the region. It takes one counter.
    pub fn bind_counter(&self, counter: Arc<Counter>) -> Result {
        self.bind(|exposed| exposed.counter.set(counter).is_ok())
    }

    /// Has atomics on 64-bit integers go through the adapter that serves peers' own. Call it before any peer has
    /// the key.
    pub fn bind_words(&self, words: Arc<dyn Words>) -> Result {
        self.bind(|exposed| exposed.words.set(words).is_ok())
    }

    fn bind(&self, set: impl FnOnce(&Exposed) -> bool) -> Result {
        let Some(exposed) = &self.exposed else { return Ok(()) };
        exposed.is_plain.store(false, Relaxed);
        set(exposed).then_some(()).ok_or(Error::State)
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        let unlist = |_| self.domain.regions.lock().ok()?.listings.remove(&self.key);
        if let Some(listing) = self.exposed.take().and_then(unlist) {
            listing.users.iter().filter_map(Weak::upgrade).for_each(|user| user.revoke(self.key));
        }
    }
}
