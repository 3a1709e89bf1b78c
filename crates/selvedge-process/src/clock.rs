//! A clock cheap enough to read in a polling loop. It paces work and times nothing that matters:
//! its rate is only about right, and it may jump when a thread moves between CPUs.

/// Roughly nanoseconds since some moment. Compare readings with `wrapping_sub`.
#[inline(always)]
pub fn rough_nanos() -> u64 {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: reading the time-stamp counter has no effect. It runs at 2 to 4 GHz.
    return unsafe { std::arch::x86_64::_rdtsc() } / 2;
    #[cfg(not(target_arch = "x86_64"))]
    {
        let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: `now` is valid for the write.
        unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut now) };
        now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
    }
}

/// [`rough_nanos`], once every earlier load has finished.
#[inline(always)]
pub fn settled_nanos() -> u64 {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a fence has no effect but to wait.
    unsafe {
        std::arch::x86_64::_mm_lfence();
    }
    rough_nanos()
}

/// The CPU time that all threads of the process have used.
pub fn cpu_time() -> std::time::Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime)
        .try_into()
        .unwrap_or_default()
}
