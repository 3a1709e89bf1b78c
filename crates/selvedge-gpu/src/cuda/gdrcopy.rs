//! gdrcopy, which maps GPU memory for the CPU. It is not thread-safe and has process-wide state, so
//! one lock covers everything but the copies.

use std::ffi::{c_int, c_ulong};
use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

use selvedge_process::stdio::Placeholders;
use selvedge_process::{PerProcess, locked};

use crate::device::{Host, Window};

const GPU_PAGE: usize = 64 << 10;
const USING_DMA_BUF_MMAP: c_int = 3;
/// The first version with that attribute, and with the backend that it tells of.
const FIRST_WITH_DMA_BUF: (c_int, c_int) = (2, 6);

type Session = usize;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Pin(c_ulong);

/// The start of both versions of `gdr_info`, and room for the rest.
#[derive(Default)]
#[repr(C)]
pub struct Info {
    address: u64,
    mapped_size: u64,
    _rest: [u64; 14],
}

selvedge_process::library! {
    Functions = "libgdrapi.so.2", Private;
    required {
        gdr_open() -> Session;
        gdr_close(Session) -> c_int;
        gdr_pin_buffer(Session, c_ulong, usize, u64, u32, *mut Pin) -> c_int;
        gdr_unpin_buffer(Session, Pin) -> c_int;
        gdr_map(Session, Pin, *mut usize, usize) -> c_int;
        gdr_unmap(Session, Pin, usize, usize) -> c_int;
        gdr_copy_to_mapping(Pin, usize, *const u8, usize) -> c_int;
        gdr_copy_from_mapping(Pin, *mut u8, usize, usize) -> c_int;
        gdr_runtime_get_version(*mut c_int, *mut c_int);
    }
    optional {
        gdr_driver_get_version(Session, *mut c_int, *mut c_int) -> c_int;
        gdr_get_attribute(Session, c_int, *mut c_int) -> c_int;
        gdr_get_info_v2(Session, Pin, *mut Info) -> c_int;
        gdr_get_info(Session, Pin, *mut Info) -> c_int;
    }
}

fn alone() -> MutexGuard<'static, ()> {
    static LOCK: PerProcess<Mutex<()>> = PerProcess::new();
    locked(LOCK.get_or_init(Mutex::default))
}

fn check(call: &str, status: c_int) -> io::Result<()> {
    if status == 0 {
        return Ok(());
    }
    let error = io::Error::from_raw_os_error(status.saturating_abs());
    Err(io::Error::new(error.kind(), format!("{call} failed: {error}")))
}

/// An open session. Closing one unpins everything, so each pin holds a reference to it.
pub struct Gdrcopy {
    functions: Functions,
    session: Session,
    /// It works with no kernel module, and pins by calling the GPU's driver in the current context.
    pub uses_dma_buf: bool,
}

impl Gdrcopy {
    /// `None` if it is not installed or does not work, with the reason in the log.
    pub fn open() -> Option<Arc<Self>> {
        let functions =
            Functions::load().inspect_err(|e| log::info!("gdrcopy is not used: {e}")).ok()?;
        let (mut library, mut module) = ((0, 0), (0, 0));
        let guards = (alone(), Placeholders::new());
        // SAFETY: the calls write one or two integers each.
        let (session, uses_dma_buf, asked) = unsafe {
            (functions.gdr_runtime_get_version)(&mut library.0, &mut library.1);
            let (session, mut answer) = ((functions.gdr_open)(), 0);
            let has_module = library < FIRST_WITH_DMA_BUF
                || functions.gdr_get_attribute.is_some_and(|ask| {
                    session != 0
                        && ask(session, USING_DMA_BUF_MMAP, &mut answer) == 0
                        && answer == 0
                });
            // Asking the version of a module that is not there aborts the process.
            let ask = functions.gdr_driver_get_version.filter(|_| session != 0 && has_module);
            let asked = ask.is_some_and(|ask| ask(session, &mut module.0, &mut module.1) == 0);
            (session, !has_module, asked)
        };
        drop(guards);
        let open = (session != 0).then(|| Self { functions, session, uses_dma_buf });
        if open.is_some() && (!asked || module.0 == library.0) {
            return open.map(Arc::new);
        }
        let module = match std::fs::read_to_string("/sys/module/gdrdrv/version") {
            _ if asked => format!("version {}.{}", module.0, module.1),
            Ok(version) => format!("version {}", version.trim()),
            Err(_) => "not loaded, or of unknown version".into(),
        };
        let (major, minor) = library;
        log::warn!(
            "gdrcopy is not used, so short GPU copies are slower: its library is version \
             {major}.{minor}, and its kernel module gdrdrv is {module}"
        );
        None
    }

    pub fn map(self: &Arc<Self>, range: Range<usize>) -> io::Result<Mapping> {
        let (calls, session) = (&self.functions, self.session);
        let page = if self.uses_dma_buf { rustix::param::page_size() } else { GPU_PAGE };
        let pages = range.start - range.start % page..range.end.next_multiple_of(page);
        let (mut pin, mut info) = (Pin(0), Info::default());
        let describe =
            calls.gdr_get_info_v2.or(calls.gdr_get_info).ok_or(io::ErrorKind::Unsupported)?;
        // SAFETY: the session is open, each call writes one value, and from the moment that there is
        // a pin, `mapping` owns it.
        unsafe {
            let pinned = {
                // A dma-buf is a file.
                let _guards = (alone(), self.uses_dma_buf.then(Placeholders::new));
                (calls.gdr_pin_buffer)(session, pages.start as c_ulong, pages.len(), 0, 0, &mut pin)
            };
            check("gdr_pin_buffer", pinned)?;
            let mut mapping =
                Mapping { owner: self.clone(), pin, host: None, len: pages.len(), device: 0..0 };
            let (_alone, mut host) = (alone(), 0);
            check("gdr_map", (calls.gdr_map)(session, pin, &mut host, pages.len()))?;
            mapping.host = Some(host);
            check("gdr_get_info", describe(session, pin, &mut info))?;
            let start = info.address as usize;
            mapping.device = start..start + pages.len().min(info.mapped_size as usize);
            Ok(mapping)
        }
    }
}

impl Drop for Gdrcopy {
    fn drop(&mut self) {
        let _alone = alone();
        // SAFETY: this value owns the session, and no pin is left.
        unsafe { (self.functions.gdr_close)(self.session) };
    }
}

/// A pin and its one mapping.
pub struct Mapping {
    owner: Arc<Gdrcopy>,
    pin: Pin,
    host: Option<usize>,
    len: usize,
    /// The device addresses that `host` shows.
    device: Range<usize>,
}

impl Window for Mapping {
    fn copy(&self, address: usize, host: Host<'_>) -> io::Result<()> {
        let (calls, len) = (&self.owner.functions, host.size());
        // gdrcopy checks no bounds.
        let inside = self.device.start <= address && len <= self.device.end.saturating_sub(address);
        let mapped = self.host.filter(|_| inside).ok_or(io::ErrorKind::InvalidInput)?;
        let (pin, at) = (self.pin, mapped + (address - self.device.start));
        let (load, store) = (calls.gdr_copy_from_mapping, calls.gdr_copy_to_mapping);
        // SAFETY: the bytes lie inside the mapping, which this borrows.
        unsafe {
            match host {
                Host::Into(to) => check("gdr_copy_from_mapping", load(pin, to.as_ptr(), at, len)),
                Host::From(from) => {
                    check("gdr_copy_to_mapping", store(pin, at, from.as_ptr(), len))
                }
            }
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let (calls, session, _alone) = (&self.owner.functions, self.owner.session, alone());
        // SAFETY: this value owns both. Unpinning frees the handle even if it fails, so no failure
        // is ever tried again.
        unsafe {
            if let Some(host) = self.host {
                (calls.gdr_unmap)(session, self.pin, host, self.len);
            }
            (calls.gdr_unpin_buffer)(session, self.pin);
        }
    }
}
