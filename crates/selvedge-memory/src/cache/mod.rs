//! A cache of device registrations that is never stale and cannot deadlock.
//!
//! It patches nothing in libc. The kernel reports unmapping to a `watcher` thread, which writes to a
//! lock-free `journal`, and each lookup applies the journal first. The device is called only with the
//! cache's lock released, so a registration may itself unmap, `madvise` or use the cache.

mod journal;
mod limits;
mod maps;
mod order;
mod ranges;
mod sync;
mod table;
mod trial;
mod userfault;
mod watcher;

use std::io;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use selvedge_process::Lock;

use crate::{Access, Registrar};
pub use limits::Limits;
use table::Table;
use watcher::Lease;

/// What a [`Cache`] holds, and what it has done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Statistics {
    /// Registrations held now.
    pub count: usize,
    /// Their bytes.
    pub bytes: usize,
    /// Requests that made no call into the device.
    pub hits: u64,
    /// Requests that did.
    pub misses: u64,
}

/// Registrations of the program's memory with one device, kept for use again.
pub struct Cache<R> {
    table: Lock<Table<R>>,
    watcher: OnceLock<Option<Arc<Lease>>>,
    limits: Limits,
    hits: AtomicU64,
    misses: AtomicU64,
}

enum Lookup<R> {
    Hit(Arc<R>),
    /// With the journal's position, and the mappings around the range if they are known.
    Miss(u64, Option<Range<usize>>),
    Unwatchable,
}

impl<R> Cache<R> {
    /// An empty cache. No thread starts until it is used.
    pub fn new(limits: Limits) -> Self {
        let (table, watcher) = (Lock::new(Table::new()), OnceLock::new());
        Self { table, watcher, limits, hits: AtomicU64::new(0), misses: AtomicU64::new(0) }
    }

    /// A registration of the pages that are behind `range` now. It lasts until the cache and every
    /// caller have let go of it. `device` is the same in every call.
    pub fn get(
        &self,
        device: &impl Registrar<Registration = R>,
        range: Range<usize>,
        access: Access,
    ) -> io::Result<Arc<R>> {
        // Never more than the caller's own pages. `madvise` is reported before it acts, so a
        // neighbour's pages could be pinned after their event and then be discarded unnoticed.
        let page = rustix::param::page_size();
        let end = range.end.checked_next_multiple_of(page).ok_or(io::ErrorKind::InvalidInput)?;
        let pages = range.start - range.start % page..end;
        let fits = self.limits.count > 0 && (1..=self.limits.bytes).contains(&pages.len());
        let watcher = fits.then(|| self.watcher.get_or_init(Lease::get).as_ref()).flatten();
        let watcher = watcher.filter(|watcher| watcher.settle());
        let Some(watcher) = watcher else { return self.register(device, pages, access) };

        let lookup = self.with_table(|table| {
            let position = table.catch_up(&watcher.journal);
            table.find(&pages, access).map(Lookup::Hit).unwrap_or_else(|| {
                if table.unwatchable().covering(&pages).is_some() {
                    return Lookup::Unwatchable;
                }
                Lookup::Miss(position, table.watchable.covering(&pages).map(|(around, _)| around))
            })
        });
        let (before, known) = match lookup {
            Some(Lookup::Hit(registration)) => {
                self.hits.fetch_add(1, Relaxed);
                return Ok(registration);
            }
            Some(Lookup::Miss(position, known)) => (position, known),
            Some(Lookup::Unwatchable) | None => return self.register(device, pages, access),
        };

        // Whole mappings are watched. Watching a part would split one, and `mremap` refuses a range
        // that has been split.
        let around = known.or_else(|| maps::private_anonymous_around(&pages));
        let around = around.filter(|around| watcher.watch(around));
        let registration = self.register(device, pages.clone(), access)?;
        if let Some(around) = around {
            self.with_table(|table| {
                let now = table.catch_up(&watcher.journal);
                table.watchable.insert(around, (), |_, ()| {});
                table.insert(pages, access, registration.clone(), self.limits);
                // The new entry has missed whatever happened while the device worked.
                if watcher.journal.replay(before..now, |range| table.forget(&range)).is_err() {
                    table.forget(&(0..usize::MAX));
                }
            });
        } else {
            self.with_table(|table| table.unwatchable().insert(pages, (), |_, ()| {}));
        }
        Ok(registration)
    }

    fn register(
        &self,
        device: &impl Registrar<Registration = R>,
        pages: Range<usize>,
        access: Access,
    ) -> io::Result<Arc<R>> {
        self.misses.fetch_add(1, Relaxed);
        match device.register(pages.clone(), access) {
            Err(error) if error.kind() == io::ErrorKind::OutOfMemory && self.clear() => {
                device.register(pages, access)
            }
            result => result,
        }
        .map(Arc::new)
    }

    /// Releases what pins memory that the program has freed. Lookups do this too.
    pub fn sweep(&self) {
        if self.with_table(|table| table.count() > 0) == Some(true)
            && let Some(Some(watcher)) = self.watcher.get()
        {
            self.with_table(|table| table.catch_up(&watcher.journal));
        }
    }

    /// Lets go of everything, and says whether there was anything.
    pub fn clear(&self) -> bool {
        let clear = |table: &mut Table<_>| {
            table.forget(&(0..usize::MAX));
            !table.retired.is_empty()
        };
        self.with_table(clear) == Some(true)
    }

    /// What it holds, and what it has done.
    pub fn statistics(&self) -> Statistics {
        let (count, bytes) = self.with_table(|t| (t.count(), t.bytes())).unwrap_or_default();
        Statistics {
            count,
            bytes,
            hits: self.hits.load(Relaxed),
            misses: self.misses.load(Relaxed),
        }
    }

    /// The one place that takes the lock. `None` in a forked child.
    fn with_table<T>(&self, work: impl FnOnce(&mut Table<R>) -> T) -> Option<T> {
        let mut table = self.table.lock().ok()?;
        let result = work(&mut table);
        let retired = std::mem::take(&mut table.retired);
        drop(table);
        drop(retired);
        Some(result)
    }
}
