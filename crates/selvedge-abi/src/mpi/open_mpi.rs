//! Three habits of Open MPI's `ofi` transport (its btl) that no setting changes.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use selvedge_engine::{Error, Fault};
use selvedge_ffi::FI_DELIVERY_COMPLETE;

use super::Caller;
use crate::endpoint::defaults::Defaults;

pub(super) const BTL_MARK: &str = "btl_ofi_";

/// The files that the btl is built into. No program's own code is in them.
const BTL_FILES: [&str; 2] = ["/mca_btl_ofi.so", "/libopen-pal"];

static HAS_BTL: AtomicBool = AtomicBool::new(false);
static SKIPS_SLEEP: AtomicBool = AtomicBool::new(false);

pub(super) fn prepare(caller: &Caller, transmit: &mut Defaults) {
    if !BTL_FILES.iter().any(|file| caller.path.to_string_lossy().contains(file))
        || !caller.holds(&[BTL_MARK])
    {
        return;
    }
    HAS_BTL.store(true, Relaxed);
    // It asks for this for the sake of its writes. On a send it makes MPI_Send wait for a round trip,
    // which Open MPI's other transports do not, and which version 5 avoids by injecting.
    transmit.spare_sends(FI_DELIVERY_COMPLETE);
    if !SKIPS_SLEEP.swap(true, Relaxed) {
        shorten_finalize(caller);
    }
}

/// In MPI_Finalize the btl sleeps for a second, for the sake of libfabric's `sockets` provider.
fn shorten_finalize(btl: &Caller) {
    extern "C" fn sleep(seconds: u32) -> u32 {
        if seconds == 1 && SKIPS_SLEEP.swap(false, Relaxed) {
            return 0;
        }
        // SAFETY: the call has no preconditions.
        unsafe { libc::sleep(seconds) }
    }
    // SAFETY: the object is loaded, the replacement has the import's type and is never unloaded, and
    // no thread calls the import while MPI starts.
    unsafe {
        let handle = libc::dlopen(btl.path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        if handle.is_null() {
            return;
        }
        let replaced = [(c"sleep", sleep as *const () as usize)];
        if let Err(error) = selvedge_vendor::rebind(handle, &replaced) {
            log::info!("MPI_Finalize will sleep for a second: {error}");
        }
        libc::dlclose(handle);
    }
}

/// Whether a failure must be reported as that of the queue itself. The btl passes over one that has no
/// context, so a rank whose injected message was refused would wait for ever.
pub fn would_overlook(context: usize, error: &Error) -> bool {
    context == 0 && matches!(error, Error::Link(Fault::Refused)) && HAS_BTL.load(Relaxed)
}
