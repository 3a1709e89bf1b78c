//! File descriptors that a forked child closes, so that it cannot hide its parent's death.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use once_cell::race::OnceBox;
use rustix::fs::FileType;

use crate::fork::{Generation, gate};
use crate::stdio::{self, Placeholders};

/// `fcntl` commands, with the same numbers on every architecture that Rust has for Linux.
const F_SETSIG: i32 = 10;
const F_GETSIG: i32 = 11;
/// Noted in each of our open files as the signal for `O_ASYNC`, which none of them has.
const TAG: i32 = 59;

const CHUNK: usize = 1024;
type Chunk = [AtomicU64; CHUNK];

/// For each of our descriptors, its [`mark_of`]. A child may reuse the numbers before it first calls
/// us, and the mark tells its files from ours. No lock guards the table, because a child may read it
/// at any moment.
static OURS: [OnceBox<Chunk>; 4096] = [const { OnceBox::new() }; 4096];

fn entry(fd: RawFd) -> Option<&'static AtomicU64> {
    let empty = || Box::new([const { AtomicU64::new(0) }; CHUNK]);
    Some(&OURS.get(fd as usize / CHUNK)?.get_or_init(empty)[fd as usize % CHUNK])
}

/// A file's device and inode in one word, or 0 if it cannot be ours. Every eventfd, epoll and timerfd
/// shares one inode, so those count only with our tag.
fn mark_of(fd: BorrowedFd<'_>, is_new: bool) -> u64 {
    let Ok(status) = rustix::fs::fstat(fd) else { return 0 };
    // SAFETY: neither command takes a pointer.
    let is_tagged = || unsafe {
        if is_new {
            libc::fcntl(fd.as_raw_fd(), F_SETSIG, TAG);
        }
        libc::fcntl(fd.as_raw_fd(), F_GETSIG) == TAG
    };
    if FileType::from_raw_mode(status.st_mode) == FileType::Unknown && !is_tagged() {
        return 0;
    }
    status.st_dev.wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_add(status.st_ino).max(1)
}

/// Closes what the parent had open. It allocates nothing, so a fork handler may call it.
pub(crate) fn close_inherited() {
    for (index, slot) in OURS.iter().enumerate() {
        let Some(chunk) = slot.get() else { continue };
        for (offset, entry) in chunk.iter().enumerate().filter(|(_, e)| e.load(Relaxed) != 0) {
            let fd = (index * CHUNK + offset) as RawFd;
            // SAFETY: `fstat` of a number that is no longer open only fails.
            if entry.swap(0, Relaxed) == mark_of(unsafe { BorrowedFd::borrow_raw(fd) }, false) {
                // Its `Descriptor` is of the parent's generation, and will not close it.
                stdio::close(fd);
            }
        }
    }
}

/// An open file that belongs to the process that opened it. Its number is never 0, 1 or 2. Open it
/// close-on-exec.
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
        gate().without_fork(|| {
            let _placeholders = Placeholders::new();
            let fd = stdio::move_clear(open()?)?;
            if let Some(entry) = entry(fd.as_raw_fd()) {
                entry.store(mark_of(fd.as_fd(), true), Relaxed);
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
            gate().without_fork(|| {
                if let Some(entry) = entry(self.fd) {
                    entry.store(0, Relaxed);
                }
                stdio::close(self.fd);
            });
        }
    }
}
