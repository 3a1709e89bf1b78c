//! NVIDIA's GPUs, through the CUDA driver and gdrcopy.

mod context;
mod driver;
mod gdrcopy;
mod host;
mod ordering;
mod stream;
mod virtual_memory;

use std::ffi::{c_int, c_void};
use std::io::{self, Result};
use std::ops::Range;
use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::{Arc, OnceLock};

use selvedge_discovery::PciAddress;
use selvedge_process::{Descriptor, settings};

use crate::device::{Allocation, Block, Device, Key, Site, Stream, Window};
use context::Home;
use driver::{Driver, IpcHandle, call};
use gdrcopy::Gdrcopy;
use ordering::Ordering;
use stream::CudaStream;
use virtual_memory::Mapped;

/// Whether this process can use GPU memory, and if not, why. It creates no context.
pub fn availability() -> std::result::Result<(), String> {
    Driver::get().map(drop)
}

/// Where the program's GPU is: this thread's, or else one that has been started, or else the only one.
pub fn location() -> Option<PciAddress> {
    let (driver, mut current) = (Driver::get().ok()?, 0);
    // SAFETY: the call writes one integer.
    let gpu = unsafe { (driver.cuCtxGetDevice)(&mut current) == 0 }.then_some(current);
    let only = || gpu_numbered(driver, 1).is_none().then_some(0);
    let other = || gpu_numbered(driver, host::started_gpu(driver).or_else(only)?);
    pci_address(driver, gpu.or_else(other)?)
}

pub struct Cuda {
    driver: &'static Driver,
    gdrcopy: OnceLock<Option<Arc<Gdrcopy>>>,
    ordering: Ordering,
}

impl Cuda {
    pub fn new() -> Result<Self> {
        let driver =
            Driver::get().map_err(|reason| io::Error::new(io::ErrorKind::NotFound, reason))?;
        let (gdrcopy, ordering) = Default::default();
        Ok(Self { driver, gdrcopy, ordering })
    }

    fn gdrcopy(&self) -> Option<&Arc<Gdrcopy>> {
        let wanted = || settings::switch("FI_HMEM_CUDA_USE_GDRCOPY") != Some(false);
        self.gdrcopy.get_or_init(|| wanted().then(Gdrcopy::open)?).as_ref()
    }

    fn in_context<T>(&self, site: Site, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let home = Home::of(self.driver, site)?;
        let _entered = home.enter()?;
        work()
    }

    fn attribute(&self, allocation: &Allocation, which: c_int) -> Option<c_int> {
        attribute(self.driver, gpu_numbered(self.driver, allocation.site.ordinal)?, which)
    }
}

fn gpu_numbered(driver: &Driver, ordinal: c_int) -> Option<c_int> {
    let mut gpu = 0;
    // SAFETY: the call writes one integer.
    unsafe { (driver.cuDeviceGet)(&mut gpu, ordinal) == 0 }.then_some(gpu)
}

/// `None` if the driver is too old to know it.
fn attribute(driver: &Driver, gpu: c_int, which: c_int) -> Option<c_int> {
    let mut value = 0;
    // SAFETY: the call writes one integer.
    unsafe { call!(driver, cuDeviceGetAttribute(&mut value, which, gpu)) }.ok().map(|()| value)
}

fn pci_address(driver: &Driver, gpu: c_int) -> Option<PciAddress> {
    let [domain, bus, device] = driver::DEVICE_PCI.map(|which| attribute(driver, gpu, which));
    Some(PciAddress { domain: domain? as u16, bus: bus? as u8, device: device? as u8, function: 0 })
}

impl Device for Cuda {
    fn locate(&self, address: usize) -> Result<Option<Allocation>> {
        let (mut kind, mut managed, mut shareable, mut ordinal) = (0_u32, 0_u32, 0_u32, 0_i32);
        let (mut context, mut id, mut start, mut len) = (0_usize, 0_u64, 0_usize, 0_usize);
        let asked: [(c_int, *mut c_void); 8] = [
            (driver::POINTER_MEMORY_TYPE, (&raw mut kind).cast()),
            (driver::POINTER_IS_MANAGED, (&raw mut managed).cast()),
            (driver::POINTER_IS_LEGACY_IPC_CAPABLE, (&raw mut shareable).cast()),
            (driver::POINTER_DEVICE_ORDINAL, (&raw mut ordinal).cast()),
            (driver::POINTER_CONTEXT, (&raw mut context).cast()),
            (driver::POINTER_BUFFER_ID, (&raw mut id).cast()),
            (driver::POINTER_RANGE_START, (&raw mut start).cast()),
            (driver::POINTER_RANGE_SIZE, (&raw mut len).cast()),
        ];
        // SAFETY: each place is zeroed, and as large as its attribute.
        unsafe { self.driver.describe(address, asked) }?;
        let (resident, shareable) = (managed == 0, shareable != 0);
        let site = Site { ordinal, context };
        let allocation = Allocation { range: start..start + len, id, site, resident, shareable };
        if kind == driver::MEMORY_TYPE_DEVICE || !resident {
            return Ok(Some(allocation));
        }
        // Pinned memory has a context, and is the CPU's to read, or to write if it ever could.
        let is_the_drivers = kind != 0 || id != 0;
        if !is_the_drivers || host::cpu_can_reach(address, context == 0) {
            return Ok(None);
        }
        let ordinal = host::gpu_with_access(self.driver, address).unwrap_or(ordinal.max(0));
        let (site, resident, shareable) = (Site { ordinal, context: 0 }, false, false);
        Ok(Some(Allocation { site, resident, shareable, ..allocation }))
    }

    fn is_host(&self, address: usize) -> bool {
        let (mut kind, mut id) = (0_u32, 0_u64);
        let asked: [(c_int, *mut c_void); 2] = [
            (driver::POINTER_MEMORY_TYPE, (&raw mut kind).cast()),
            (driver::POINTER_BUFFER_ID, (&raw mut id).cast()),
        ];
        // SAFETY: each place is zeroed, and as large as its attribute.
        unsafe { self.driver.describe(address, asked) }.is_ok() && kind == 0 && id == 0
    }

    fn site_for_host(&self, range: Range<usize>) -> Option<(Site, bool)> {
        let started =
            || Some((Site { ordinal: host::started_gpu(self.driver)?, context: 0 }, false));
        host::pinned_at(self.driver, range).map(|site| (site, true)).or_else(started)
    }

    fn start(&self, ordinal: i32) -> Result<Site> {
        Ok(Site { ordinal, context: Home::lasting(self.driver, ordinal)?.context })
    }

    fn location(&self, site: Site) -> Option<PciAddress> {
        pci_address(self.driver, gpu_numbered(self.driver, site.ordinal)?)
    }

    fn allocate(&self, site: Site, len: usize) -> Result<Box<dyn Block>> {
        let (home, mut start) = (Home::of(self.driver, site)?, 0);
        let _entered = home.enter()?;
        // SAFETY: the call writes one address.
        unsafe { call!(self.driver, cuMemAlloc_v2(&mut start, len)) }?;
        Ok(Box::new(Opened { home, start, len, release: self.driver.cuMemFree_v2 }))
    }

    fn allocate_own(&self, site: Site, len: usize, on_host: bool) -> Result<(Box<dyn Block>, Key)> {
        let block = Mapped::create(self.driver, site, len, on_host)?;
        let file =
            self.in_context(site, || virtual_memory::export(self.driver, block.range().start))?;
        Ok((Box::new(block), if on_host { Key::Pages(file) } else { Key::File(file) }))
    }

    fn order(&self, allocation: &Allocation) -> bool {
        self.ordering.order(self.driver, allocation)
    }

    fn stream(&self, site: Site) -> Result<Box<dyn Stream>> {
        Ok(Box::new(CudaStream::new(Home::of(self.driver, site)?, site.context == 0)?))
    }

    unsafe fn pin(&self, site: Site, pages: Range<usize>) -> Result<Box<dyn Block>> {
        let (home, start, len) = (Home::of(self.driver, site)?, pages.start, pages.len());
        let _entered = home.enter()?;
        // SAFETY: the caller's promise.
        unsafe {
            call!(self.driver, cuMemHostRegister_v2(start, len, driver::HOST_REGISTER_PORTABLE))
        }?;
        Ok(Box::new(Opened { home, start, len, release: self.driver.cuMemHostUnregister }))
    }

    fn can_map(&self) -> bool {
        self.gdrcopy().is_some()
    }

    fn maps_without_api(&self) -> bool {
        self.gdrcopy().is_some_and(|gdrcopy| !gdrcopy.uses_dma_buf)
    }

    fn map(&self, within: &Allocation, range: Range<usize>) -> Result<Box<dyn Window>> {
        let gdrcopy = self.gdrcopy().ok_or(io::ErrorKind::Unsupported)?;
        Ok(Box::new(match gdrcopy.uses_dma_buf {
            true => self.in_context(within.site, || gdrcopy.map(range)),
            false => gdrcopy.map(range),
        }?))
    }

    fn export(&self, within: &Allocation, address: usize) -> Result<(Range<usize>, Key)> {
        if within.shareable {
            let mut handle = IpcHandle([0; _]);
            // SAFETY: the call writes one handle.
            self.in_context(within.site, || unsafe {
                call!(self.driver, cuIpcGetMemHandle(&mut handle, within.range.start))
            })?;
            return Ok((within.range.clone(), Key::Handle(handle.0)));
        }
        let mapping =
            within.resident.then(|| virtual_memory::exportable_mapping(self.driver, address));
        let reason = "it is pooled or managed, or is virtual memory that was not made to be shared";
        let mapping = mapping.flatten().ok_or_else(|| io::Error::other(reason))?;
        let file = self.in_context(within.site, || virtual_memory::export(self.driver, address))?;
        Ok((mapping, Key::File(file)))
    }

    fn import(&self, site: Site, key: &Key, len: usize) -> Result<Box<dyn Block>> {
        let handle = match key {
            Key::Handle(handle) => handle,
            Key::File(file) | Key::Pages(file) => {
                let on_host = matches!(key, Key::Pages(_));
                return Ok(Box::new(Mapped::open(self.driver, site, file, (len, on_host))?));
            }
        };
        let (home, mut start) = (Home::of(self.driver, site)?, 0);
        let open = self.driver.cuIpcOpenMemHandle_v2.ok_or(io::ErrorKind::Unsupported)?;
        let _entered = home.enter()?;
        // SAFETY: the calls write one value each, and the driver checks the handle.
        unsafe {
            let status = open(&mut start, IpcHandle(*handle), driver::IPC_LAZY_PEER_ACCESS);
            self.driver.check("cuIpcOpenMemHandle", status)?;
            let mut opened =
                Opened { home, start, len: 0, release: self.driver.cuIpcCloseMemHandle };
            call!(self.driver, cuMemGetAddressRange_v2(&mut 0, &mut opened.len, start))?;
            Ok(Box::new(opened))
        }
    }

    fn dma_buf(&self, within: &Allocation, pages: Range<usize>) -> Result<Descriptor> {
        let supported = |_: &_| {
            settings::switch("FI_HMEM_CUDA_USE_DMABUF") != Some(false)
                && self.attribute(within, driver::DEVICE_DMA_BUF_SUPPORTED) == Some(1)
        };
        let export = self.driver.cuMemGetHandleForAddressRange.filter(supported);
        let (export, mut fd) = (export.ok_or(io::ErrorKind::Unsupported)?, -1);
        let open = || {
            // SAFETY: the call writes one integer.
            let status = unsafe {
                export(&mut fd, pages.start, pages.len(), driver::HANDLE_TYPE_DMA_BUF, 0)
            };
            self.driver.check("cuMemGetHandleForAddressRange", status)?;
            // SAFETY: the descriptor is new, so nothing else owns it.
            Result::Ok(unsafe { OwnedFd::from_raw_fd(fd) })
        };
        self.in_context(within.site, || Descriptor::open(open))
    }

    fn flush(&self, allocation: &Allocation) -> Result<bool> {
        let attribute = |which| self.attribute(allocation, which).unwrap_or(0);
        if attribute(driver::DEVICE_WRITES_ORDERING) >= driver::TO_OWNER {
            return Ok(true);
        }
        let works =
            |_: &_| attribute(driver::DEVICE_FLUSH_OPTIONS) & driver::FLUSH_OPTION_HOST != 0;
        let Some(flush) = self.driver.cuFlushGPUDirectRDMAWrites.filter(works) else {
            return Ok(false);
        };
        // SAFETY: the call takes no pointer.
        let flush = || unsafe { flush(driver::FLUSH_CURRENT_CONTEXT, driver::TO_OWNER) };
        self.in_context(allocation.site, || {
            self.driver.check("cuFlushGPUDirectRDMAWrites", flush())
        })?;
        Ok(true)
    }
}

struct Opened {
    home: Home,
    start: usize,
    len: usize,
    release: unsafe extern "C" fn(usize) -> c_int,
}

impl Block for Opened {
    fn range(&self) -> Range<usize> {
        self.start..self.start + self.len
    }

    fn is_alive(&self) -> bool {
        self.home.is_alive()
    }
}

impl Drop for Opened {
    fn drop(&mut self) {
        if let Some(_entered) = self.home.enter_to_release() {
            // SAFETY: this value stands for one allocation, pin or open, and opens are counted.
            unsafe { (self.release)(self.start) };
        }
    }
}
