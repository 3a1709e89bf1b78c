//! Ways into the Open MPI that is loaded.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::NonNull;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

pub(super) type Progress = extern "C-unwind" fn() -> c_int;

/// The start of `mca_btl_base_component_t`, in version 2.1 of the component architecture.
#[repr(C)]
pub(super) struct Component {
    architecture: [c_int; 3],
    project: [u8; 16],
    /// Open MPI's.
    version: [c_int; 3],
    names: [u8; 120],
    life_cycle: [usize; 4],
    reserved: [u8; 68],
    init: usize,
    pub progress: Option<Progress>,
}

impl Component {
    /// Whether it is of a version whose other structures are known.
    pub fn is_known(&self) -> bool {
        (4..=6).contains(&self.version[0])
    }

    pub fn of_btl() -> Option<NonNull<Self>> {
        // SAFETY: every version of the architecture starts with its number.
        let fits = |it: &NonNull<Self>| unsafe { it.cast::<[c_int; 2]>().read() } == [2, 1];
        symbol(c"mca_btl_ofi_component").filter(fits)
    }
}

/// `opal_class_t`.
#[repr(C)]
pub(super) struct Class {
    pub name: *const c_char,
    pointers: [usize; 3],
    numbers: [i32; 2],
    arrays: [usize; 2],
    pub size: usize,
}

/// The loader's handle for the btl's file, which is never closed.
static BTL: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());

/// A new handle for an object that is loaded already, or null.
fn handle_of(object: &CStr) -> *mut c_void {
    // SAFETY: the path is a C string, and nothing is loaded.
    unsafe { libc::dlopen(object.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) }
}

/// Call first, with the file that holds the btl.
pub(super) fn attach(btl: &CStr) {
    BTL.store(handle_of(btl), Relaxed);
}

/// The address of one of Open MPI's symbols, if it has it. Those of the btl and below are found even if an
/// interpreter has loaded MPI privately, so that its ranks are treated as the others are.
pub(super) fn symbol<T>(name: &CStr) -> Option<NonNull<T>> {
    // SAFETY: the name is a C string, and a null handle is `RTLD_DEFAULT`.
    let find = |scope| NonNull::new(unsafe { libc::dlsym(scope, name.as_ptr()) }.cast());
    find(libc::RTLD_DEFAULT).or_else(|| find(BTL.load(Relaxed)))
}

/// Points one import of a loaded object at a function of ours, which is never unloaded.
///
/// # Safety
/// `function` has the import's type, and no other thread is calling the import.
pub(super) unsafe fn replace(object: &CStr, import: &CStr, function: *const ()) {
    // SAFETY: the caller's promise, and the handle is open while it is used.
    unsafe {
        let handle = handle_of(object);
        if handle.is_null() {
            return;
        }
        if let Err(error) = selvedge_vendor::rebind(handle, &[(import, function as usize)]) {
            log::warn!("cannot replace {import:?} in {object:?}: {error}");
        }
        libc::dlclose(handle);
    }
}
