//! The thread that moves the kernel's memory events into the journal.
//!
//! A thread that unmaps watched memory sleeps until this one has read the event. So this is not the
//! service thread, and it does nothing else: it must never wait for a lock, or free memory.

use std::io;
use std::ops::Range;
use std::ptr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use rustix::mm::{self, MapFlags, ProtFlags};
use selvedge_process::stack::with_room;
use selvedge_process::{Generation, PerProcess, service};

use super::journal::Journal;
use super::userfault::Userfault;
use super::{maps, trial};

/// Yields that a lookup spends on events in flight, before it does without the cache.
const PATIENCE: usize = 64;

pub struct Watcher {
    file: Userfault,
    pub journal: Journal,
    running: AtomicBool,
    stopping: AtomicBool,
}

/// Keeps this process's watcher running. With none left, there is no thread and no descriptor.
pub struct Lease {
    watcher: Arc<Watcher>,
    /// A watched page, whose unmapping wakes the thread.
    wake_page: usize,
    generation: Generation,
}

static CURRENT: PerProcess<Mutex<Weak<Lease>>> = PerProcess::new();

impl Lease {
    /// `None` if the kernel refuses a watcher.
    pub fn get() -> Option<Arc<Self>> {
        let current = CURRENT.get_or_init(Mutex::default);
        let mut current = current.lock().unwrap_or_else(PoisonError::into_inner);
        let refused = |error: &io::Error| {
            log::warn!("registrations are not cached, because userfaultfd failed: {error}");
        };
        let lease =
            current.upgrade().or_else(|| with_room(Self::start).inspect_err(refused).ok())?;
        *current = Arc::downgrade(&lease);
        Some(lease)
    }

    fn start() -> io::Result<Arc<Self>> {
        let file = Userfault::open()?;
        if !trial::counts_changes(&file)? {
            return Err(io::Error::other(
                "this kernel does not report unmapping in time (Linux 5.15 does)",
            ));
        }
        let watcher = Arc::new(Watcher {
            file,
            journal: Journal::new(),
            running: AtomicBool::new(false),
            stopping: AtomicBool::new(false),
        });
        let (wake_page, shared) = (watcher.watched_page()?, watcher.clone());
        let lease = Self { watcher, wake_page, generation: Generation::current() };
        service::spawn("selvedge-memory", move || shared.run(wake_page))?;
        // Starting a thread allocates and may unmap, which must be over before more is watched.
        while !lease.running.load(Relaxed) {
            std::thread::yield_now();
        }
        Ok(Arc::new(lease))
    }
}

impl std::ops::Deref for Lease {
    type Target = Watcher;

    fn deref(&self) -> &Watcher {
        &self.watcher
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if !self.generation.is_current() {
            return;
        }
        // Closing would do this, but not while a child that ran no fork handler has a copy.
        let wake_page = self.wake_page..self.wake_page + rustix::param::page_size();
        for mapping in maps::all() {
            let parts = [
                mapping.start..mapping.end.min(wake_page.start),
                mapping.start.max(wake_page.end)..mapping.end,
            ];
            parts.iter().filter(|part| !part.is_empty()).for_each(|part| self.file.unwatch(part));
        }
        if !self.running.load(Relaxed) {
            self.file.unwatch(&wake_page);
        }
        self.stopping.store(true, SeqCst);
        unmap_page(self.wake_page);
        while Arc::strong_count(&self.watcher) > 1 {
            std::thread::yield_now();
        }
    }
}

fn unmap_page(page: usize) {
    // SAFETY: each caller has the page from `watched_page`, and is done with it.
    let _ = unsafe { mm::munmap(ptr::without_provenance_mut(page), rustix::param::page_size()) };
}

impl Watcher {
    fn run(&self, wake_page: usize) {
        let wake_page = wake_page..wake_page + rustix::param::page_size();
        self.running.store(true, Relaxed);
        let mut is_stopped = false;
        while !is_stopped && self.file.wait() {
            // The wake page is the last event: nothing else is watched by the time it is unmapped.
            let is_wake_page =
                |range: &Range<usize>| *range == wake_page && self.stopping.load(SeqCst);
            self.journal.record(|| {
                self.file.read::<16>().inspect(|range| is_stopped |= is_wake_page(range))
            });
        }
        self.running.store(false, Relaxed);
    }

    fn watched_page(&self) -> io::Result<usize> {
        let (len, access) = (rustix::param::page_size(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: a fresh mapping at an address of the kernel's choice aliases nothing.
        let page = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, access, MapFlags::PRIVATE) }?;
        let page = page.addr();
        self.file.watch(&(page..page + len)).map(|()| page).inspect_err(|_| unmap_page(page))
    }

    /// Asks for events about `pages`.
    pub fn watch(&self, pages: &Range<usize>) -> bool {
        self.file.watch(pages).is_ok()
    }

    /// Waits briefly until the journal holds every change that happened before this call.
    ///
    /// An address can be mapped again, by another thread, before the event about its unmapping has
    /// been read. The kernel covers the time until that read, and the journal the time after it.
    pub fn settle(&self) -> bool {
        let soon = |done: &dyn Fn() -> bool| {
            (0..PATIENCE).any(|attempt| {
                if attempt > 0 {
                    std::thread::yield_now();
                }
                done()
            })
        };
        self.running.load(Relaxed)
            && soon(&|| !self.file.is_changing())
            && soon(&|| self.journal.is_settled())
    }
}
