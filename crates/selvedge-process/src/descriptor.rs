//! File descriptors that a forked child closes, so that it cannot hide its parent's death.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicU64};

use crate::fork::{Generation, between_forks};

const CHUNK: usize = 1024;
type Chunk = [AtomicU64; CHUNK];

/// For each of our descriptors, its inode plus one. A child that runs no fork handler may reuse the
/// numbers before it first calls us, and the inode tells its files from ours. No lock guards the
/// table, because a child may read it at any moment.
static OURS: [AtomicPtr<Chunk>; 4096] = [const { AtomicPtr::new(ptr::null_mut()) }; 4096];

fn entry(fd: RawFd) -> Option<&'static AtomicU64> {
    let slot = OURS.get(fd as usize / CHUNK)?;
    if slot.load(Acquire).is_null() {
        let fresh = Box::into_raw(Box::new([const { AtomicU64::new(0) }; CHUNK]));
        if slot.compare_exchange(ptr::null_mut(), fresh, AcqRel, Acquire).is_err() {
            // SAFETY: the box was never published.
            drop(unsafe { Box::from_raw(fresh) });
        }
    }
    // SAFETY: a published chunk is never freed.
    Some(unsafe { &(*slot.load(Acquire))[fd as usize % CHUNK] })
}

fn mark_of(fd: BorrowedFd<'_>) -> u64 {
    rustix::fs::fstat(fd).map_or(0, |status| status.st_ino.wrapping_add(1))
}

/// Closes what the parent had open. It allocates nothing, so a fork handler may call it.
pub(crate) fn close_inherited() {
    for (index, slot) in OURS.iter().enumerate() {
        // SAFETY: a published chunk is never freed.
        let Some(chunk) = (unsafe { slot.load(Acquire).as_ref() }) else { continue };
        for (offset, entry) in chunk.iter().enumerate().filter(|(_, e)| e.load(Relaxed) != 0) {
            let fd = (index * CHUNK + offset) as RawFd;
            // SAFETY: `fstat` of a number that is no longer open only fails.
            if entry.swap(0, Relaxed) == mark_of(unsafe { BorrowedFd::borrow_raw(fd) }) {
                // SAFETY: its `Descriptor` is of the parent's generation, and will not close it.
                unsafe { libc::close(fd) };
            }
        }
    }
}

/// An open file that belongs to the process that opened it. Open it close-on-exec.
#[derive(Debug)]
pub struct Descriptor {
    fd: RawFd,
    generation: Generation,
}

impl Descriptor {
    /// Runs `open`, which must not block, and lists its result before any thread can fork.
    pub fn open<E>(open: impl FnOnce() -> Result<OwnedFd, E>) -> io::Result<Self>
    where
        io::Error: From<E>,
    {
        let generation = Generation::current();
        between_forks(|| {
            let fd = open()?;
            if let Some(entry) = entry(fd.as_raw_fd()) {
                entry.store(mark_of(fd.as_fd()), Relaxed);
            }
            Ok(Self { fd: fd.into_raw_fd(), generation })
        })
    }
}

impl AsFd for Descriptor {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        // In a child the number may by now be another file's, so every call must fail instead.
        let fd = if self.generation.is_current() { self.fd } else { RawFd::MAX };
        // SAFETY: the descriptor is open until drop, or is a number that no file can have.
        unsafe { BorrowedFd::borrow_raw(fd) }
    }
}

impl AsRawFd for Descriptor {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        if self.generation.is_current() {
            between_forks(|| {
                if let Some(entry) = entry(self.fd) {
                    entry.store(0, Relaxed);
                }
                // SAFETY: this value owns the descriptor.
                unsafe { libc::close(self.fd) };
            });
        }
    }
}
