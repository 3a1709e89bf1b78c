//! Host pages that the driver has mapped. Those of the virtual-memory API may be open to a GPU alone.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::ptr::null;

use super::driver::{self, Driver, Location};
use crate::device::Site;

/// Whether the CPU can read the word at `address`, and with `writes` also write it. The kernel tries
/// for us, so the answer is an error code and not a signal.
pub fn cpu_can_reach(address: usize, writes: bool) -> bool {
    let (word, unused) = (address & !3, 0_u32);
    let at_once = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    let add_nothing = libc::FUTEX_OP(libc::FUTEX_OP_ADD, 0, libc::FUTEX_OP_CMP_EQ, 0);
    let private = |operation: c_int| operation | libc::FUTEX_PRIVATE_FLAG;
    // SAFETY: the kernel checks the word's address, and neither call changes its value.
    let result = unsafe {
        if writes {
            let operation = private(libc::FUTEX_WAKE_OP);
            libc::syscall(libc::SYS_futex, &unused, operation, 0, null::<u8>(), word, add_nothing)
        } else {
            // The time is absolute and long past, and the value is one that few words have.
            let operation = private(libc::FUTEX_WAIT_BITSET);
            libc::syscall(libc::SYS_futex, word, operation, 0x5e1f_ed6e, &at_once, null::<u8>(), 1)
        }
    };
    result >= 0 || std::io::Error::last_os_error().raw_os_error() != Some(libc::EFAULT)
}

/// The first GPU that the memory at `address` is open to.
pub fn gpu_with_access(driver: &Driver, address: usize) -> Option<c_int> {
    // SAFETY: each call writes one integer.
    unsafe {
        (0..).take_while(|&ordinal| (driver.cuDeviceGet)(&mut 0, ordinal) == 0).find(|&id| {
            let (mut rights, location) = (0, Location { kind: driver::LOCATION_DEVICE, id });
            (driver.cuMemGetAccess)(&mut rights, &location, address) == 0 && rights != 0
        })
    }
}

/// Where the program has pinned `range`, if it has all of it in one piece.
pub fn pinned_at(driver: &Driver, range: Range<usize>) -> Option<Site> {
    let (mut kind, mut site) = (0_u32, Site { ordinal: 0, context: 0 });
    let (mut start, mut len) = (0_usize, 0_usize);
    let asked: [(c_int, *mut c_void); 5] = [
        (driver::POINTER_MEMORY_TYPE, (&raw mut kind).cast()),
        (driver::POINTER_DEVICE_ORDINAL, (&raw mut site.ordinal).cast()),
        (driver::POINTER_CONTEXT, (&raw mut site.context).cast()),
        (driver::POINTER_RANGE_START, (&raw mut start).cast()),
        (driver::POINTER_RANGE_SIZE, (&raw mut len).cast()),
    ];
    // SAFETY: each place is zeroed, and as large as its attribute.
    unsafe { driver.describe(range.start, asked) }.ok()?;
    let is_inside = start <= range.start && range.end <= start.saturating_add(len);
    (kind == driver::MEMORY_TYPE_HOST && site.context != 0 && is_inside).then_some(site)
}

/// The first GPU whose primary context the program has started.
pub fn started_gpu(driver: &Driver) -> Option<c_int> {
    let is_started = |gpu| {
        let mut is_active = 0;
        // SAFETY: the call writes two integers.
        unsafe { (driver.cuDevicePrimaryCtxGetState)(gpu, &mut 0, &mut is_active) };
        is_active != 0
    };
    (0..)
        .map_while(|ordinal| super::gpu_numbered(driver, ordinal))
        .position(is_started)
        .map(|it| it as c_int)
}

#[cfg(test)]
mod tests {
    use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};

    #[test]
    fn each_protection_is_told_apart() {
        let (read, write) = (ProtFlags::READ, ProtFlags::WRITE);
        for rights in [ProtFlags::empty(), read, read | write] {
            // SAFETY: a fresh mapping at an address of the kernel's choice aliases nothing.
            let page =
                unsafe { mmap_anonymous(std::ptr::null_mut(), 1, rights, MapFlags::PRIVATE) };
            let reaches = |writes| super::cpu_can_reach(page.unwrap().addr() + 7, writes);
            assert_eq!([false, true].map(reaches), [read, write].map(|one| rights.contains(one)));
        }
    }
}
