//! Sharing memory from the virtual-memory API, as one file for each of its mappings.

use std::ffi::c_void;
use std::io::{self, Result};
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use selvedge_process::Descriptor;

use super::context::Home;
use super::driver::{self, Access, Driver, Location, call};
use crate::device::Block;

/// The mapping that holds `address`, if it was made to be exported as a file.
pub fn exportable_mapping(driver: &Driver, address: usize) -> Option<Range<usize>> {
    let (mut types, mut pool, mut start, mut len) = (0_u64, 0_usize, 0_usize, 0_usize);
    let asked: [(_, *mut c_void); 4] = [
        (driver::POINTER_ALLOWED_HANDLE_TYPES, (&raw mut types).cast()),
        (driver::POINTER_POOL, (&raw mut pool).cast()),
        (driver::POINTER_MAPPING_START, (&raw mut start).cast()),
        (driver::POINTER_MAPPING_SIZE, (&raw mut len).cast()),
    ];
    // SAFETY: each place is zeroed, and as large as its attribute.
    unsafe { driver.describe(address, asked) }.ok()?;
    let mapping = start..start.checked_add(len)?;
    let is_exportable = pool == 0 && types & driver::SHARED_AS_FILE as u64 != 0;
    (is_exportable && mapping.contains(&address)).then_some(mapping)
}

/// A file for the mapping at `address`. The memory lasts for as long as that is open.
pub fn export(driver: &Driver, address: usize) -> Result<Descriptor> {
    let (mut handle, mut fd) = (0, -1);
    // SAFETY: two calls write one value each, the descriptor is new, and the handle is released once.
    unsafe {
        call!(driver, cuMemRetainAllocationHandle(&mut handle, address))?;
        let file = Descriptor::open(|| {
            call!(
                driver,
                cuMemExportToShareableHandle(&mut fd, handle, driver::SHARED_AS_FILE, 0)
            )?;
            let file = OwnedFd::from_raw_fd(fd);
            rustix::io::fcntl_setfd(&file, rustix::io::FdFlags::CLOEXEC)?;
            io::Result::Ok(file)
        });
        (driver.cuMemRelease)(handle);
        file
    }
}

/// Another process's mapping, at addresses of our own.
pub struct Mapped {
    home: Home,
    range: Range<usize>,
    is_mapped: bool,
}

impl Mapped {
    /// Maps the `len` bytes of `file` for GPU number `ordinal`.
    pub fn new(home: Home, ordinal: i32, file: &Descriptor, len: usize) -> Result<Self> {
        let (driver, _entered, mut start, mut handle) = (home.driver, home.enter()?, 0, 0);
        let location = Location { kind: driver::LOCATION_DEVICE, id: ordinal };
        let access = Access { location, rights: driver::ACCESS_READ_WRITE };
        let fd = file.as_raw_fd() as usize;
        // SAFETY: two calls write one value each, and the driver checks the file and its length. `mapped`
        // owns the addresses, and its mapping keeps the memory once the handle has been released.
        unsafe {
            call!(driver, cuMemAddressReserve(&mut start, len, 0, 0, 0))?;
            let mut mapped = Self { home, range: start..start + len, is_mapped: false };
            call!(driver, cuMemImportFromShareableHandle(&mut handle, fd, driver::SHARED_AS_FILE))?;
            let result = call!(driver, cuMemMap(start, len, 0, handle, 0));
            (driver.cuMemRelease)(handle);
            mapped.is_mapped = result.is_ok();
            result.and_then(|()| call!(driver, cuMemSetAccess(start, len, &access, 1)))?;
            Ok(mapped)
        }
    }
}

impl Block for Mapped {
    fn range(&self) -> Range<usize> {
        self.range.clone()
    }

    fn is_alive(&self) -> bool {
        self.home.is_alive()
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        // A mapping belongs to no context, and so outlives one.
        let (driver, _entered) = (self.home.driver, self.home.enter_to_release());
        // SAFETY: this owns the addresses and what is mapped there.
        unsafe {
            if self.is_mapped {
                (driver.cuMemUnmap)(self.range.start, self.range.len());
            }
            (driver.cuMemAddressFree)(self.range.start, self.range.len());
        }
    }
}
