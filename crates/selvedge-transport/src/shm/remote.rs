//! Reading and writing another process's memory.

use std::io;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use selvedge_memory::Segment;

use crate::Direction;

/// A process id cannot pass to another process this quickly.
const PROOF_LASTS: Duration = Duration::from_millis(100);

/// A random word and its address. Finding it there shows that a process id is still the peer's.
#[derive(Clone, Copy)]
pub(super) struct Cookie {
    pub address: u64,
    pub value: u64,
}

pub(super) struct Process {
    /// Zero if the peer is in a pid namespace that we cannot see into.
    pid: i32,
    cookie: Cookie,
    proven: Option<Duration>,
}

impl Process {
    pub fn new(pid: i32, cookie: Cookie) -> Self {
        Self { pid, cookie, proven: None }
    }

    pub fn is_ours(&self) -> bool {
        self.pid as u32 == std::process::id()
    }

    /// Checks that we may reach into the process, and that it is the peer.
    pub fn prove(&mut self) -> io::Result<()> {
        // The fine clock would add 2% to a short read.
        let now = Duration::try_from(clock_gettime(ClockId::MonotonicCoarse)).unwrap_or_default();
        if self.proven.is_none_or(|at| now.saturating_sub(at) > PROOF_LASTS) {
            let mut found = 0_u64;
            let local = Segment { address: (&raw mut found).expose_provenance(), len: 8 };
            // SAFETY: `found` is ours to write.
            unsafe { transfer(self.pid, local, self.cookie.address, Direction::Pull)? };
            if found != self.cookie.value {
                return Err(io::Error::from_raw_os_error(libc::ESRCH));
            }
            self.proven = Some(now);
        }
        Ok(())
    }

    /// # Safety
    /// For a pull, `local` may be overwritten.
    pub unsafe fn copy(&mut self, local: Segment, remote: u64, way: Direction) -> io::Result<()> {
        self.prove()?;
        // SAFETY: the caller's promise.
        unsafe { transfer(self.pid, local, remote, way) }
    }
}

/// # Safety
/// For a pull, `local` may be overwritten.
unsafe fn transfer(pid: i32, local: Segment, remote: u64, way: Direction) -> io::Result<()> {
    let vector = |address| libc::iovec {
        iov_base: std::ptr::with_exposed_provenance_mut(address),
        iov_len: local.len,
    };
    let (ours, theirs) = (vector(local.address), vector(remote as usize));
    // SAFETY: the caller's promise; the kernel checks both ranges.
    let copied = unsafe {
        match way {
            Direction::Pull => libc::process_vm_readv(pid, &ours, 1, &theirs, 1, 0),
            Direction::Push => libc::process_vm_writev(pid, &ours, 1, &theirs, 1, 0),
        }
    };
    match usize::try_from(copied) {
        Ok(copied) if copied == local.len => Ok(()),
        Ok(_) => Err(io::Error::from_raw_os_error(libc::EFAULT)),
        Err(_) => Err(io::Error::last_os_error()),
    }
}

/// How many times longer the kernel's copy takes than `memcpy`, or `None` if it is denied. Pinning
/// each page is cheap on most hosts and very dear under some hypervisors.
pub(super) fn slowdown() -> Option<f64> {
    let (from, mut to) = (vec![1_u8; 64 << 10], vec![2_u8; 64 << 10]);
    let (mut by_kernel, mut by_us) = (Duration::MAX, Duration::MAX);
    let remote = from.as_ptr().expose_provenance() as u64;
    for _ in 0..4 {
        let start = Instant::now();
        let local = Segment { address: to.as_mut_ptr().expose_provenance(), len: to.len() };
        // SAFETY: `to` is ours to write.
        unsafe { transfer(std::process::id() as i32, local, remote, Direction::Pull).ok()? };
        let middle = Instant::now();
        std::hint::black_box(&mut to).copy_from_slice(std::hint::black_box(&from));
        by_us = by_us.min(middle.elapsed());
        by_kernel = by_kernel.min(middle - start);
    }
    Some(by_kernel.as_secs_f64() / by_us.as_secs_f64())
}
