//! The stock libfabric that has loaded us as a plug-in, and which then owns the log and the list of variables.

use std::ffi::{CStr, CString, c_char, c_void};
use std::mem::transmute;
use std::sync::OnceLock;

use selvedge_ffi::*;

type Enabled = unsafe extern "C" fn(*const fi_provider, u32, u32) -> i32;
type Log =
    unsafe extern "C" fn(*const fi_provider, u32, u32, *const c_char, i32, *const c_char, ...);
type Define =
    unsafe extern "C" fn(*const fi_provider, *const c_char, u32, *const c_char, ...) -> i32;

pub struct Host {
    /// The address of our own `fi_provider`, which the host keeps its settings in.
    provider: usize,
    enabled: Enabled,
    log: Log,
    define: Define,
}

static HOST: OnceLock<Host> = OnceLock::new();

impl Host {
    pub fn get() -> Option<&'static Self> {
        HOST.get()
    }

    /// Finds it, unless it is linked into a program that hides its symbols.
    ///
    /// # Safety
    /// `provider` is ours, and is never freed.
    pub unsafe fn find(provider: *const fi_provider) -> Option<&'static Self> {
        // SAFETY: nothing is loaded, and each symbol has the type that fi_provider(3) gives it.
        let host = unsafe {
            let handle =
                libc::dlopen(c"libfabric.so.1".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
            let find =
                |name: &CStr| Some(libc::dlsym(handle, name.as_ptr())).filter(|it| !it.is_null());
            let found = [c"fi_log_enabled", c"fi_log", c"fi_param_define"].map(find);
            // Selvedge's own library is no host: it has merely loaded one as the vendor's.
            let is_stock = find(c"selvedge_has_provider").is_none();
            (!handle.is_null()).then(|| libc::dlclose(handle));
            let ([Some(enabled), Some(log), Some(define)], true) = (found, is_stock) else {
                return None;
            };
            Self {
                provider: provider.addr(),
                enabled: transmute::<*mut c_void, Enabled>(enabled),
                log: transmute::<*mut c_void, Log>(log),
                define: transmute::<*mut c_void, Define>(define),
            }
        };
        Some(HOST.get_or_init(|| host))
    }

    pub fn logs(&self, level: u32) -> bool {
        // SAFETY: the host is loaded for as long as our objects are in use.
        unsafe { (self.enabled)(self.provider as _, level, FI_LOG_CORE) != 0 }
    }

    pub fn log(&self, level: u32, function: &str, line: i32, message: &str) {
        let [function, message] = [function, message]
            .map(|text| CString::new(text.replace('\0', " ")).unwrap_or_default());
        let (function, message) = (function.as_ptr(), message.as_ptr());
        // SAFETY: as above, and the format takes one string.
        unsafe {
            (self.log)(
                self.provider as _,
                level,
                FI_LOG_CORE,
                function,
                line,
                c"%s".as_ptr(),
                message,
            )
        }
    }

    /// Lists `FI_SELVEDGE_` and `name` among its variables.
    pub fn define_text(&self, name: &CStr, help: &CStr) {
        let (name, help) = (name.as_ptr(), help.as_ptr());
        // SAFETY: as above.
        unsafe { (self.define)(self.provider as _, name, FI_PARAM_STRING, c"%s".as_ptr(), help) };
    }
}
