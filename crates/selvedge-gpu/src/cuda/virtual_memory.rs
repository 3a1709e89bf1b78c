//! Memory from the virtual-memory API, which is shared as one file for each of its mappings. Unmapping it waits for
//! no kernel.

use std::ffi::{c_int, c_void};
use std::io::{self, Result};
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use selvedge_process::Descriptor;

use super::context::Home;
use super::driver::{self, Access, Driver, Location, Properties, call};
use crate::device::{Block, Site};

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

/// One mapping, of new memory or another process's.
pub struct Mapped {
    home: Home,
    range: Range<usize>,
    is_mapped: bool,
}

impl Mapped {
    /// Makes `len` bytes that can be exported.
    pub fn create(driver: &'static Driver, site: Site, len: usize, on_host: bool) -> Result<Self> {
        Self::new(driver, site, (len, on_host), |handle, location| {
            let (kind, handle_types) = (driver::ALLOCATION_PINNED, driver::SHARED_AS_FILE);
            let properties = Properties { kind, handle_types, location, unused: [0; _] };
            // SAFETY: the call writes one value.
            unsafe { call!(driver, cuMemCreate(handle, len, &properties, 0)) }
        })
    }

    /// Opens the `len` bytes of `file`.
    pub fn open(
        driver: &'static Driver,
        site: Site,
        file: &Descriptor,
        (len, on_host): (usize, bool),
    ) -> Result<Self> {
        let fd = file.as_raw_fd() as usize;
        // SAFETY: the call writes one value, and the driver checks the file.
        Self::new(driver, site, (len, on_host), |handle, _| unsafe {
            call!(driver, cuMemImportFromShareableHandle(handle, fd, driver::SHARED_AS_FILE))
        })
    }

    /// Maps the handle that `obtain` stores, for the site's GPU, and if it is `on_host` for the CPU too. That is told
    /// where new pages belong.
    fn new(
        driver: &'static Driver,
        site: Site,
        (len, on_host): (usize, bool),
        obtain: impl FnOnce(&mut u64, Location) -> Result<()>,
    ) -> Result<Self> {
        let home = Home::of(driver, site)?;
        let (_entered, mut start, mut handle) = (home.enter()?, 0, 0);
        let gpu = Location { kind: driver::LOCATION_DEVICE, id: site.ordinal };
        let place = if on_host { host_node(driver, site.ordinal) } else { gpu };
        let access =
            [gpu, place].map(|location| Access { location, rights: driver::ACCESS_READ_WRITE });
        let users = 1 + usize::from(on_host);
        // SAFETY: one call writes a value, and the driver checks the length. `mapped` owns the addresses, and its
        // mapping keeps the memory once the handle has been released.
        unsafe {
            call!(driver, cuMemAddressReserve(&mut start, len, 0, 0, 0))?;
            let mut mapped = Self { home, range: start..start + len, is_mapped: false };
            obtain(&mut handle, place)?;
            let result = call!(driver, cuMemMap(start, len, 0, handle, 0));
            (driver.cuMemRelease)(handle);
            mapped.is_mapped = result.is_ok();
            result
                .and_then(|()| call!(driver, cuMemSetAccess(start, len, access.as_ptr(), users)))?;
            Ok(mapped)
        }
    }
}

/// The host's memory that is nearest a GPU. A host without NUMA has only node 0.
fn host_node(driver: &Driver, ordinal: c_int) -> Location {
    let gpu = super::gpu_numbered(driver, ordinal);
    let node = gpu.and_then(|gpu| super::attribute(driver, gpu, driver::DEVICE_HOST_NODE));
    Location { kind: driver::LOCATION_HOST_NODE, id: node.unwrap_or(0).max(0) }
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
