//! Hints that a cache line will soon be needed. Any address will do.

macro_rules! hint {
    ($address:expr, $x86:literal, $arm:literal) => {{
        let _address: *const u8 = $address;
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch cannot fault, and changes nothing that a program can see.
        unsafe {
            std::arch::asm!($x86, in(reg) _address, options(nostack, readonly, preserves_flags));
        }
        #[cfg(target_arch = "aarch64")]
        // SAFETY: as above.
        unsafe {
            std::arch::asm!($arm, in(reg) _address, options(nostack, readonly, preserves_flags));
        }
    }};
}

/// The line at `address` will be read.
#[inline(always)]
pub fn prefetch(address: *const u8) {
    hint!(address, "prefetcht0 [{}]", "prfm pldl1keep, [{}]");
}

/// The line at `address` will be written.
#[inline(always)]
pub fn prefetch_for_write(address: *const u8) {
    hint!(address, "prefetchw [{}]", "prfm pstl1keep, [{}]");
}
