//! What the lock is built from. Its loom model supplies others.

use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
pub use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::Duration;

use rustix::thread::{MembarrierCommand, futex, membarrier};

pub use crate::clock::rough_nanos;
pub use crate::thread::is_own_thread;
use crate::{Generation, PerProcess, blocking};

/// Acquisitions in a row that first earn the bias.
pub const STREAK: u32 = 1024;
/// The pauses of a wait that keep the CPU.
pub const SPINS: u32 = 200;

static READY: PerProcess<AtomicBool> = PerProcess::new();
static EXITING: AtomicU64 = AtomicU64::new(0);

/// Registers with the kernel. That takes tens of milliseconds once a process has threads, so a
/// short-lived one then does it. Until then, and where it is refused, no lock is biased.
pub fn prepare_heavy_fence() {
    let mut first = false;
    READY.get_or_init(|| {
        first = true;
        AtomicBool::new(false)
    });
    // The folder has two links of its own, and one for each thread.
    if first && rustix::fs::stat("/proc/self/task").is_ok_and(|tasks| tasks.st_nlink == 3) {
        allow_bias();
    } else if first {
        let _ = crate::service::spawn("selvedge-start", allow_bias);
    }
}

/// Lets locks be biased from now on, if the kernel agrees. It may take tens of milliseconds.
pub fn allow_bias() {
    let is_ready = membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok();
    READY.get_or_init(AtomicBool::default).store(is_ready, Release);
}

pub fn has_heavy_fence() -> bool {
    READY.get().is_some_and(|ready| ready.load(Acquire))
}

/// A memory barrier on every thread of the process, for the side of a handshake that runs rarely.
pub fn heavy_fence() {
    if membarrier(MembarrierCommand::PrivateExpedited).is_err() {
        // A filter installed since we registered. Every busy CPU takes a timer interrupt, which is a
        // barrier too, within this time; and no lock will be biased again.
        if let Some(ready) = READY.get() {
            ready.store(false, Release);
        }
        blocking::sleep_for_lock(Duration::from_millis(20));
    }
}

/// As strong as a full fence, when the other side runs [`heavy_fence`].
#[inline(always)]
pub fn light_fence() {
    std::sync::atomic::compiler_fence(SeqCst);
}

/// Waits a little, after `pauses` earlier ones.
pub fn pause(pauses: u32) {
    if pauses < SPINS {
        std::hint::spin_loop()
    } else {
        blocking::sleep_for_lock(Duration::from_micros(20))
    }
}

pub fn sleep_while(word: &AtomicU32, value: u32) {
    let _ = futex::wait(word, futex::Flags::PRIVATE, value, None);
}

pub fn wake_one(word: &AtomicU32) {
    let _ = futex::wake(word, futex::Flags::PRIVATE, 1);
}

/// Has other threads refused by whatever lock this one holds, for as long as `wait` runs.
pub fn while_exiting(wait: impl FnOnce()) {
    EXITING.store(thread_pointer() ^ Generation::current().live_value(), SeqCst);
    wait();
    EXITING.store(0, SeqCst);
}

pub fn exiting_thread() -> Option<u64> {
    Some(EXITING.load(Acquire)).filter(|&thread| thread != 0)
}

/// An address that only this thread has, aligned to 8 bytes. A thread-local in a shared library
/// costs a function call, so it is the last resort.
#[inline(always)]
pub fn thread_pointer() -> u64 {
    let pointer: u64;
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the ELF TLS ABI keeps the thread's control block, which points to itself, at fs:0.
    unsafe {
        std::arch::asm!("mov {}, fs:0", out(reg) pointer, options(nostack, pure, nomem, preserves_flags));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: reading the thread register has no effect.
    unsafe {
        std::arch::asm!("mrs {}, tpidr_el0", out(reg) pointer, options(nostack, pure, nomem, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    {
        thread_local!(static ANCHOR: u64 = const { 0 });
        pointer = ANCHOR.with(|anchor| std::ptr::from_ref(anchor) as u64);
    }
    pointer
}
