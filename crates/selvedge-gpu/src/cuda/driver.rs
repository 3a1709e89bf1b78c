//! The CUDA driver API. Names are the versioned ones that cuda.h maps to.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::io::{self, ErrorKind};
use std::marker::PhantomData;

use selvedge_process::stdio::Placeholders;
use selvedge_process::{PerProcess, settings};

/// CUDA 12.0, before which there is no telling that a context has been reset.
const OLDEST: c_int = 12_000;

pub const POINTER_CONTEXT: c_int = 1;
pub const POINTER_MEMORY_TYPE: c_int = 2;
pub const POINTER_SYNC_MEMOPS: c_int = 6;
pub const POINTER_BUFFER_ID: c_int = 7;
pub const POINTER_IS_MANAGED: c_int = 8;
pub const POINTER_DEVICE_ORDINAL: c_int = 9;
pub const POINTER_IS_LEGACY_IPC_CAPABLE: c_int = 10;
pub const POINTER_RANGE_START: c_int = 11;
pub const POINTER_RANGE_SIZE: c_int = 12;
pub const POINTER_ALLOWED_HANDLE_TYPES: c_int = 14;
pub const POINTER_POOL: c_int = 17;
pub const POINTER_MAPPING_SIZE: c_int = 18;
pub const POINTER_MAPPING_START: c_int = 19;
pub const SHARED_AS_FILE: c_int = 1;
pub const ACCESS_READ_WRITE: c_int = 3;
pub const EVENT_DISABLE_TIMING: c_uint = 2;
pub const MEMORY_TYPE_HOST: u32 = 1;
pub const MEMORY_TYPE_DEVICE: u32 = 2;
/// The domain, the bus and the device.
pub const DEVICE_PCI: [c_int; 3] = [50, 33, 34];
pub const DEVICE_FLUSH_OPTIONS: c_int = 117;
pub const DEVICE_WRITES_ORDERING: c_int = 118;
pub const DEVICE_DMA_BUF_SUPPORTED: c_int = 124;
pub const DEVICE_HOST_NODE: c_int = 134;
pub const FLUSH_OPTION_HOST: c_int = 1;
/// As an ordering and as the scope of a flush.
pub const TO_OWNER: c_int = 100;
pub const FLUSH_CURRENT_CONTEXT: c_int = 0;
pub const HANDLE_TYPE_DMA_BUF: c_int = 1;
pub const STREAM_NON_BLOCKING: c_uint = 1;
pub const HOST_REGISTER_PORTABLE: c_uint = 1;
pub const IPC_LAZY_PEER_ACCESS: c_uint = 1;
pub const CAPTURE_MODE_RELAXED: c_int = 2;
pub const CONTEXT_MAP_HOST: c_uint = 0x08;
pub const CONTEXT_SYNC_MEMOPS: c_uint = 0x80;
pub const LOCATION_DEVICE: c_int = 1;
pub const LOCATION_HOST_NODE: c_int = 3;
pub const ALLOCATION_PINNED: c_int = 1;
/// The legacy one, which is the null stream of the names that we load.
pub const DEFAULT_STREAM: Stream = 0;

const INVALID_VALUE: Status = 1;
const OUT_OF_MEMORY: Status = 2;
const NO_DEVICE: Status = 100;
pub const NOT_READY: Status = 600;
pub const CAPTURE_IMPLICIT: Status = 906;

type Status = c_int;
pub type Context = usize;
pub type Stream = usize;
pub type Event = usize;

#[repr(C)]
pub struct IpcHandle(pub [u8; 64]);

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Location {
    pub kind: c_int,
    pub id: c_int,
}

#[repr(C)]
pub struct Access {
    pub location: Location,
    pub rights: c_int,
}

/// `CUmemAllocationProp`.
#[repr(C)]
pub struct Properties {
    pub kind: c_int,
    pub handle_types: c_int,
    pub location: Location,
    pub unused: [u64; 2],
}

selvedge_process::library! {
    Driver = "libcuda.so.1", Private;
    required {
        cuInit(c_uint) -> Status;
        cuDriverGetVersion(*mut c_int) -> Status;
        cuDeviceGet(*mut c_int, c_int) -> Status;
        cuDeviceGetAttribute(*mut c_int, c_int, c_int) -> Status;
        cuDevicePrimaryCtxRetain(*mut Context, c_int) -> Status;
        cuDevicePrimaryCtxGetState(c_int, *mut c_uint, *mut c_int) -> Status;
        cuCtxPushCurrent_v2(Context) -> Status;
        cuCtxPopCurrent_v2(*mut Context) -> Status;
        cuCtxGetCurrent(*mut Context) -> Status;
        cuCtxGetDevice(*mut c_int) -> Status;
        cuCtxGetFlags(*mut c_uint) -> Status;
        cuPointerGetAttributes(c_uint, *const c_int, *const *mut c_void, usize) -> Status;
        cuPointerGetAttribute(*mut c_void, c_int, usize) -> Status;
        cuPointerSetAttribute(*const c_void, c_int, usize) -> Status;
        cuMemGetAddressRange_v2(*mut usize, *mut usize, usize) -> Status;
        cuMemGetAccess(*mut u64, *const Location, usize) -> Status;
        cuMemAlloc_v2(*mut usize, usize) -> Status;
        cuMemFree_v2(usize) -> Status;
        cuStreamCreate(*mut Stream, c_uint) -> Status;
        cuStreamDestroy_v2(Stream) -> Status;
        cuStreamSynchronize(Stream) -> Status;
        cuStreamQuery(Stream) -> Status;
        cuStreamIsCapturing(Stream, *mut c_int) -> Status;
        cuEventCreate(*mut Event, c_uint) -> Status;
        cuEventRecord(Event, Stream) -> Status;
        cuEventQuery(Event) -> Status;
        cuEventDestroy_v2(Event) -> Status;
        cuMemcpyAsync(usize, usize, usize, Stream) -> Status;
        cuMemcpyHtoDAsync_v2(usize, usize, usize, Stream) -> Status;
        cuMemcpyDtoHAsync_v2(usize, usize, usize, Stream) -> Status;
        cuMemcpyDtoDAsync_v2(usize, usize, usize, Stream) -> Status;
        cuMemHostRegister_v2(usize, usize, c_uint) -> Status;
        cuMemHostUnregister(usize) -> Status;
        cuIpcGetMemHandle(*mut IpcHandle, usize) -> Status;
        cuIpcCloseMemHandle(usize) -> Status;
        cuMemCreate(*mut u64, usize, *const Properties, u64) -> Status;
        cuMemRetainAllocationHandle(*mut u64, usize) -> Status;
        cuMemExportToShareableHandle(*mut c_int, u64, c_int, u64) -> Status;
        cuMemImportFromShareableHandle(*mut u64, usize, c_int) -> Status;
        cuMemRelease(u64) -> Status;
        cuMemAddressReserve(*mut usize, usize, usize, usize, u64) -> Status;
        cuMemAddressFree(usize, usize) -> Status;
        cuMemMap(usize, usize, usize, u64, u64) -> Status;
        cuMemUnmap(usize, usize) -> Status;
        cuMemSetAccess(usize, usize, *const Access, usize) -> Status;
    }
    optional {
        cuGetErrorName(Status, *mut *const c_char) -> Status;
        cuDevicePrimaryCtxRelease_v2(c_int) -> Status;
        cuIpcOpenMemHandle_v2(*mut usize, IpcHandle, c_uint) -> Status;
        cuCtxGetId(Context, *mut u64) -> Status;
        cuCtxSetFlags(c_uint) -> Status;
        cuThreadExchangeStreamCaptureMode(*mut c_int) -> Status;
        cuMemGetHandleForAddressRange(*mut c_int, usize, usize, c_int, u64) -> Status;
        cuFlushGPUDirectRDMAWrites(c_int, c_int) -> Status;
    }
}

/// Calls a required driver function, and turns its status into a result.
macro_rules! call {
    ($driver:expr, $name:ident($($argument:expr),*)) => {
        $driver.check(stringify!($name), ($driver.$name)($($argument),*))
    };
}

pub(super) use call;

impl Driver {
    /// The initialised driver, or why there is none.
    pub fn get() -> Result<&'static Self, String> {
        static DRIVER: PerProcess<Result<Driver, String>> = PerProcess::new();
        let start = || Self::start().map_err(|reason| format!("CUDA is not usable: {reason}"));
        DRIVER.get_or_init(start).as_ref().map_err(String::clone)
    }

    fn start() -> Result<Self, String> {
        if settings::text("FI_HMEM")
            .is_some_and(|kinds| !settings::List::new(&kinds).admits("cuda"))
        {
            return Err("the variable FI_HMEM leaves it out".into());
        }
        let _placeholders = Placeholders::new();
        let (driver, mut version) = (Self::load()?, 0);
        // SAFETY: the call writes one integer. A driver that does not answer has our symbols all the same.
        if unsafe { (driver.cuDriverGetVersion)(&mut version) } == 0 && version < OLDEST {
            let [have, need] = [version, OLDEST].map(|v| format!("{}.{}", v / 1000, v % 1000 / 10));
            return Err(format!("the driver is for version {have}, and {need} or later is needed"));
        }
        // SAFETY: the call takes no pointer.
        match unsafe { (driver.cuInit)(0) } {
            NO_DEVICE => Err("this process can see no GPU".into()),
            status => driver.check("cuInit", status).map(|()| driver).map_err(|e| e.to_string()),
        }
    }

    /// Stores each attribute of the memory at `address`, or leaves them all empty for host memory.
    /// It needs no context.
    ///
    /// # Safety
    /// Each place is zeroed, and as large as its attribute.
    pub unsafe fn describe<const N: usize>(
        &self,
        address: usize,
        asked: [(c_int, *mut c_void); N],
    ) -> io::Result<()> {
        let (names, places) = (asked.map(|(name, _)| name), asked.map(|(_, place)| place));
        // SAFETY: the caller's promise.
        unsafe {
            let (count, names, places) = (N as _, names.as_ptr(), places.as_ptr());
            let one = |(name, place)| match (self.cuPointerGetAttribute)(place, name, address) {
                // In this form, that is the answer for host memory.
                INVALID_VALUE => Ok(()),
                status => self.check("cuPointerGetAttribute", status),
            };
            call!(self, cuPointerGetAttributes(count, names, places, address))
                .or_else(|_| asked.into_iter().try_for_each(one))
        }
    }

    pub fn check(&self, call: &str, status: Status) -> io::Result<()> {
        if status == 0 {
            return Ok(());
        }
        let mut name = std::ptr::null();
        // SAFETY: on success the call stores a pointer to a static string.
        let name = unsafe {
            let known = self.cuGetErrorName.is_some_and(|ask| ask(status, &mut name) == 0);
            if known && !name.is_null() { CStr::from_ptr(name) } else { c"error" }
        };
        let kind = if status == OUT_OF_MEMORY { ErrorKind::OutOfMemory } else { ErrorKind::Other };
        Err(io::Error::new(kind, format!("{call} failed: {} ({status})", name.to_string_lossy())))
    }

    /// Makes `context` current until the result is dropped.
    pub fn enter(&'static self, context: Context) -> io::Result<Entered> {
        // SAFETY: the context came from the driver.
        unsafe { call!(self, cuCtxPushCurrent_v2(context)) }?;
        // While any thread records a graph, waiting for a stream is refused in the default mode.
        let mut mode = CAPTURE_MODE_RELAXED;
        // SAFETY: the call swaps one integer.
        let swapped = self.cuThreadExchangeStreamCaptureMode.map(|swap| unsafe { swap(&mut mode) });
        let mode = (swapped == Some(0)).then_some(mode);
        Ok(Entered { driver: self, mode, thread: PhantomData })
    }
}

/// Puts the calling thread's own context back when it is dropped.
pub struct Entered {
    driver: &'static Driver,
    mode: Option<c_int>,
    thread: PhantomData<*const ()>,
}

impl Drop for Entered {
    fn drop(&mut self) {
        let swap = self.driver.cuThreadExchangeStreamCaptureMode;
        // SAFETY: each call undoes one that this thread made in `enter`.
        unsafe {
            swap.zip(self.mode.as_mut()).map(|(swap, mode)| swap(mode));
            (self.driver.cuCtxPopCurrent_v2)(&mut 0);
        }
    }
}
