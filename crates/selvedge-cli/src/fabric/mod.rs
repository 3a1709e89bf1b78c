//! A client of any `libfabric.so.1`, through its C interface.

mod endpoint;
pub mod log;
mod offer;

use std::ffi::{CStr, c_char};
use std::path::Path;
use std::ptr::null_mut;

use anyhow::{Context, Result, anyhow};
pub use endpoint::Endpoint;
pub use offer::{Offer, Query};
use selvedge_ffi::*;

type Text = *const c_char;
type GetInfo = unsafe extern "C" fn(u32, Text, Text, u64, *const fi_info, *mut *mut fi_info) -> i32;

/// The entry points of a loaded library. It is never unloaded.
pub struct Library {
    path: String,
    version: unsafe extern "C" fn() -> u32,
    getinfo: GetInfo,
    dupinfo: unsafe extern "C" fn(*const fi_info) -> *mut fi_info,
    freeinfo: unsafe extern "C" fn(*mut fi_info),
    fabric: unsafe extern "C" fn(*mut fi_fabric_attr, *mut *mut fid_fabric, *mut ()) -> i32,
    strerror: unsafe extern "C" fn(i32) -> *const c_char,
    getparams: unsafe extern "C" fn(*mut *mut fi_param, *mut i32) -> i32,
    freeparams: unsafe extern "C" fn(*mut fi_param),
    /// Only Selvedge has these two.
    has_provider: Option<unsafe extern "C" fn(*const c_char) -> i32>,
    reasons: Option<unsafe extern "C" fn() -> *const c_char>,
}

impl Library {
    pub fn load(path: &Path) -> Result<Self> {
        // SAFETY: the user vouches for the file, and the types are those of libfabric's headers.
        let load = || unsafe {
            let library = Box::leak(Box::new(libloading::Library::new(path)?));
            Ok::<_, libloading::Error>(Self {
                path: path.display().to_string(),
                version: *library.get(b"fi_version")?,
                getinfo: *library.get(b"fi_getinfo")?,
                dupinfo: *library.get(b"fi_dupinfo")?,
                freeinfo: *library.get(b"fi_freeinfo")?,
                fabric: *library.get(b"fi_fabric")?,
                strerror: *library.get(b"fi_strerror")?,
                getparams: *library.get(b"fi_getparams")?,
                freeparams: *library.get(b"fi_freeparams")?,
                has_provider: library.get(b"selvedge_has_provider").ok().map(|found| *found),
                reasons: library.get(b"selvedge_getinfo_reasons").ok().map(|found| *found),
            })
        };
        load().with_context(|| format!("cannot load {} as a libfabric", path.display()))
    }

    /// The newest API version that both the library and this command know.
    pub fn api_version(&self) -> u32 {
        // SAFETY: the call has no preconditions.
        unsafe { (self.version)() }.min(API_VERSION)
    }

    /// The names of the environment variables that the library reads.
    pub fn variables(&self) -> Result<Vec<String>> {
        let (mut list, mut count) = (null_mut(), 0);
        // SAFETY: on success the list has `count` entries, whose names are C strings.
        unsafe {
            self.check("fi_getparams", (self.getparams)(&mut list, &mut count))?;
            let names = (0..count as usize).map(|index| text((*list.add(index)).name)).collect();
            (self.freeparams)(list);
            Ok(names)
        }
    }

    fn error(&self, call: &str, code: i32) -> anyhow::Error {
        // SAFETY: the result is a static C string.
        anyhow!("{call}: {}", unsafe { text((self.strerror)(code)) })
    }

    fn check(&self, call: &str, result: i32) -> Result<()> {
        if result < 0 { Err(self.error(call, -result)) } else { Ok(()) }
    }
}

/// # Safety
/// `string` must be null or a C string.
unsafe fn text(string: *const c_char) -> String {
    if string.is_null() {
        return String::new();
    }
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(string) }.to_string_lossy().into()
}
