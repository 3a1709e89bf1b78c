//! The thread that moves the kernel's memory events into the journal.
//!
//! A thread that unmaps watched memory sleeps until this one has read the event. So this is not the
//! service thread, and it does nothing else: it must never wait for a lock, or free memory.

use std::io;
use std::ops::Range;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rustix::mm::{self, MapFlags, ProtFlags};
use selvedge_process::{PerProcess, service};

use super::journal::Journal;
use super::userfault::Userfault;

/// Yields that a lookup spends on events in flight, before it does without the cache.
const PATIENCE: usize = 64;

pub struct Watcher {
    file: Userfault,
    pub journal: Journal,
    running: AtomicBool,
    /// The kernel did say that the first event was on its way.
    announces: AtomicBool,
}

static WATCHER: PerProcess<Option<Arc<Watcher>>> = PerProcess::new();

impl Watcher {
    /// This process's watcher, unless the kernel refuses one.
    pub fn get() -> Option<&'static Self> {
        let refused = |error: &io::Error| {
            log::warn!("registrations are not cached, because userfaultfd failed: {error}");
        };
        WATCHER.get_or_init(|| Self::start().inspect_err(refused).ok()).as_deref()
    }

    fn start() -> io::Result<Arc<Self>> {
        let watcher = Arc::new(Self {
            file: Userfault::open()?,
            journal: Journal::new(),
            running: AtomicBool::new(false),
            announces: AtomicBool::new(false),
        });
        let shared = watcher.clone();
        service::spawn("selvedge-memory", move || shared.run())?;
        // Starting a thread allocates and may unmap, which must be over before anything is watched.
        while !watcher.running.load(Relaxed) {
            std::thread::yield_now();
        }
        watcher.test()?;
        Ok(watcher)
    }

    fn run(&self) {
        self.running.store(true, Relaxed);
        if self.file.wait() {
            self.announces.store(self.file.is_changing(), Relaxed);
        }
        while self.file.wait() {
            self.journal.record(|| self.file.read());
        }
        self.running.store(false, Relaxed);
    }

    /// Unmaps a watched page, and checks both things that the cache needs the kernel to do.
    fn test(&self) -> io::Result<()> {
        let (len, access) = (rustix::param::page_size(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: a fresh mapping at an address of the kernel's choice aliases nothing.
        let page = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, access, MapFlags::PRIVATE) }?;
        let range = page.addr()..page.addr() + len;
        let watched = self.file.watch(&range);
        // SAFETY: the page is ours, and unused.
        unsafe { mm::munmap(page, len) }?;
        watched?;
        while !self.journal.is_settled() {
            std::thread::yield_now();
        }
        let mut reported = false;
        let _ = self.journal.replay(0..self.journal.position(), |seen| reported |= seen == range);
        if reported && self.announces.load(Relaxed) && !self.file.is_changing() {
            return Ok(());
        }
        Err(io::Error::other("this kernel does not report unmapping in time"))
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
