//! Loads the vendor's library and calls its exported functions.

use std::ffi::{CStr, CString, c_char, c_void};
use std::ptr::{null, null_mut};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use selvedge_ffi::*;
use selvedge_process::{PerProcess, settings};

use crate::objects::enter;
use crate::{environment, imports};

type GetInfo = unsafe extern "C" fn(
    u32,
    *const c_char,
    *const c_char,
    u64,
    *const fi_info,
    *mut *mut fi_info,
) -> i32;
type FreeInfo = unsafe extern "C" fn(*mut fi_info);
type OpenFabric =
    unsafe extern "C" fn(*mut fi_fabric_attr, *mut *mut fid_fabric, *mut c_void) -> i32;
type Open = unsafe extern "C" fn(
    u32,
    *const c_char,
    *mut c_void,
    usize,
    u64,
    *mut *mut fid,
    *mut c_void,
) -> i32;

/// The symbol versions that we can use, newest first. The oldest came with libfabric 1.9.
const LAYOUTS: [(&CStr, Layout); 5] = [
    (c"FABRIC_1.10", Layout::ABI_1_10),
    (c"FABRIC_1.9", Layout::ABI_1_9),
    (c"FABRIC_1.8", Layout::ABI_1_8),
    (c"FABRIC_1.7", Layout::ABI_1_7),
    (c"FABRIC_1.3", Layout::ABI_1_3),
];

/// Another libfabric. It is never unloaded.
#[derive(Debug)]
pub struct Library {
    pub path: String,
    /// Its newest API version, or ours if that is older.
    pub api_version: u32,
    /// The layout of the entries that it returns.
    pub layout: Layout,
    get_info: GetInfo,
    free_info: FreeInfo,
    open_fabric: OpenFabric,
    /// From libfabric 1.13.
    open: Option<Open>,
}

static IS_FORGONE: AtomicBool = AtomicBool::new(false);

impl Library {
    /// Has this process use none. As a plug-in we are inside that library, which would call us back.
    pub fn forgo() {
        IS_FORGONE.store(true, Relaxed);
    }

    /// The library that `SELVEDGE_VENDOR_LIBRARY` names, or else the program's own if this host has an
    /// adapter that needs it. The error is for the user.
    pub fn get() -> Option<Result<&'static Self, &'static str>> {
        static LOADED: PerProcess<Result<Library, String>> = PerProcess::new();
        static IS_NEEDED: PerProcess<bool> = PerProcess::new();
        (!IS_FORGONE.load(Relaxed)).then_some(())?;
        let is_named = std::env::var_os("SELVEDGE_VENDOR_LIBRARY").is_some();
        let variable =
            if is_named { "SELVEDGE_VENDOR_LIBRARY" } else { "SELVEDGE_PROGRAM_LIBRARY" };
        let path = settings::text(variable)?;
        if !is_named && !IS_NEEDED.get_or_init(|| selvedge_discovery::vendor_network().is_some()) {
            return None;
        }
        let loaded = LOADED.get_or_init(|| {
            let problem = |problem| format!("cannot use {variable}={path}: {problem}");
            Self::load(&path).map_err(problem).inspect_err(|message| log::warn!("{message}"))
        });
        Some(loaded.as_ref().map_err(String::as_str))
    }

    fn load(path: &str) -> Result<Self, String> {
        // A bare name would find the libfabric that is loaded already.
        let mut file = std::fs::canonicalize(path).map_err(|error| error.to_string())?;
        if file.is_dir() {
            file.push("libfabric.so.1");
        }
        let name =
            CString::new(file.as_os_str().as_encoded_bytes()).map_err(|error| error.to_string())?;
        // SAFETY: the user vouches for the library, and each symbol has the type that its version fixes.
        unsafe {
            let handle = libc::dlopen(name.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL);
            if handle.is_null() {
                return Err(CStr::from_ptr(libc::dlerror()).to_string_lossy().into_owned());
            }
            let find = |name: &CStr, version: &CStr| {
                Some(libc::dlvsym(handle, name.as_ptr(), version.as_ptr()))
                    .filter(|address| !address.is_null())
            };
            if !libc::dlsym(handle, c"selvedge_getinfo_reasons".as_ptr()).is_null() {
                return Err("that is Selvedge itself".into());
            }
            let api_version = find(c"fi_version", c"FABRIC_1.0").ok_or("it is not a libfabric")?;
            let api_version =
                std::mem::transmute::<*mut c_void, extern "C" fn() -> u32>(api_version)();
            let too_old = || {
                format!(
                    "it is libfabric {}.{}, and 1.9 or later is needed",
                    api_version >> 16,
                    api_version & 0xffff
                )
            };
            let usable = LAYOUTS.into_iter().find_map(|(version, layout)| {
                Some((
                    layout,
                    find(c"fi_getinfo", version)?,
                    find(c"fi_freeinfo", version)?,
                    find(c"fi_fabric", c"FABRIC_1.1")?,
                ))
            });
            let (layout, get_info, free_info, open_fabric) =
                usable.filter(|_| api_version >= version(1, 9)).ok_or_else(too_old)?;
            imports::rebind(handle, &[(c"getenv", environment::getenv as *const () as usize)])
                .map_err(|error| error.to_string())?;
            Ok(Self {
                path: file.display().to_string(),
                api_version: api_version.min(API_VERSION),
                layout,
                get_info: std::mem::transmute::<*mut c_void, GetInfo>(get_info),
                free_info: std::mem::transmute::<*mut c_void, FreeInfo>(free_info),
                open_fabric: std::mem::transmute::<*mut c_void, OpenFabric>(open_fabric),
                open: find(c"fi_open", c"FABRIC_1.5")
                    .map(|open| std::mem::transmute::<*mut c_void, Open>(open)),
            })
        }
    }

    /// Its `fi_getinfo`, at the nearest API version that it has. The error is a positive code.
    ///
    /// # Safety
    /// `hints` is null or well formed, at the newest layout.
    pub unsafe fn get_info(
        &'static self,
        api_version: u32,
        node: Option<&CStr>,
        service: Option<&CStr>,
        flags: u64,
        hints: *const fi_info,
    ) -> Result<Entries, i32> {
        let (node, service) =
            (node.map_or(null(), CStr::as_ptr), service.map_or(null(), CStr::as_ptr));
        let mut first = null_mut();
        // SAFETY: the caller's promise.
        match enter(|| unsafe {
            (self.get_info)(
                api_version.min(self.api_version),
                node,
                service,
                flags,
                hints,
                &mut first,
            )
        }) {
            0 => Ok(Entries { library: self, first }),
            code => Err(-code),
        }
    }

    /// Its registration cache, which Open MPI opens in order to hand it memory hooks. Otherwise both
    /// would patch the C library. The error is a positive code.
    pub fn open_cache(&self, api_version: u32, context: usize) -> Result<*mut fid, i32> {
        let (open, mut cache) = (self.open.ok_or(FI_ENOSYS)?, null_mut());
        let (api_version, name) = (api_version.min(self.api_version), c"mr_cache".as_ptr());
        // SAFETY: the contract of fi_open(3), for an object that has no attributes.
        match enter(|| unsafe {
            open(api_version, name, null_mut(), 0, 0, &mut cache, context as _)
        }) {
            0 => Ok(cache),
            code => Err(-code),
        }
    }

    /// Its `fi_fabric`. From there on, calls go straight to its own function tables.
    ///
    /// # Safety
    /// The contract of fi_fabric(3).
    pub unsafe fn open_fabric(
        &self,
        attr: *mut fi_fabric_attr,
        result: *mut *mut fid_fabric,
        context: *mut c_void,
    ) -> i32 {
        // SAFETY: the caller's promise.
        unsafe { (self.open_fabric)(attr, result, context) }
    }
}

/// A list from the vendor's `fi_getinfo`.
pub struct Entries {
    library: &'static Library,
    first: *mut fi_info,
}

impl Entries {
    /// Each entry, at the library's layout, valid while the list is.
    pub fn iter(&self) -> impl Iterator<Item = *mut fi_info> {
        let present = |entry: *mut fi_info| (!entry.is_null()).then_some(entry);
        // SAFETY: the list is ours until it is dropped.
        std::iter::successors(present(self.first), move |entry| present(unsafe { (**entry).next }))
    }
}

impl Drop for Entries {
    fn drop(&mut self) {
        // SAFETY: the list is ours, and goes back to the library that made it.
        enter(|| unsafe { (self.library.free_info)(self.first) })
    }
}
