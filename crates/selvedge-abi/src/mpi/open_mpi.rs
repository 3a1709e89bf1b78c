//! Habits of Open MPI's `ofi` transport (its btl) that no setting changes.

use std::ffi::CStr;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicI32};

use selvedge_engine::{Error, Fault};

use super::caller::Caller;
use super::opal::{attach, replace, symbol};
use super::{btl_frags, btl_module, btl_polling};

pub(super) const BTL_MARK: &str = "btl_ofi_";

/// The files that the btl is built into. No program's own code is in them.
const BTL_FILES: [&str; 2] = ["/mca_btl_ofi.so", "/libopen-pal"];

static HAS_BTL: AtomicBool = AtomicBool::new(false);
static AWAITS_PEERS: AtomicBool = AtomicBool::new(false);
static SKIPS_SLEEP: AtomicBool = AtomicBool::new(false);

/// False if the caller is not the btl.
pub(super) fn prepare(caller: &Caller) -> bool {
    if !BTL_FILES.iter().any(|file| caller.path.to_string_lossy().contains(file))
        || !caller.holds(&[BTL_MARK])
    {
        return false;
    }
    HAS_BTL.store(true, Relaxed);
    attach(&caller.path);
    btl_frags::widen(caller);
    if !SKIPS_SLEEP.swap(true, Relaxed) {
        shorten_finalize(caller);
        btl_polling::install();
        AWAITS_PEERS.store(true, Relaxed);
    }
    true
}

/// Open MPI loads the layers above the btl after the btl has started, and before it names any peer.
pub fn note_peers() {
    if AWAITS_PEERS.load(Relaxed) && AWAITS_PEERS.swap(false, Relaxed) {
        allow_nested_sends();
        btl_module::adjust();
    }
}

/// In MPI_Finalize the btl sleeps for a second, for the sake of libfabric's `sockets` provider.
fn shorten_finalize(btl: &Caller) {
    unsafe extern "C-unwind" {
        #[link_name = "sleep"]
        safe fn system_sleep(seconds: u32) -> u32;
    }
    extern "C-unwind" fn sleep(seconds: u32) -> u32 {
        if seconds == 1 && SKIPS_SLEEP.swap(false, Relaxed) {
            return 0;
        }
        system_sleep(seconds)
    }
    // SAFETY: the types agree, and no thread calls the import while MPI starts.
    unsafe { replace(&btl.path, c"sleep", sleep as _) }
}

/// Version 4 answers a compare-and-swap with a blocking send from inside another wait. Its own
/// transports complete that at once, but this btl cannot. In a program that has threads, the inner wait
/// then sleeps until the outer one makes progress, which is never. If only one thread at a time calls
/// MPI, as such windows demand, `ob1` can wait as it does in a program with no threads.
fn allow_nested_sends() {
    static PROGRESS: OnceLock<extern "C" fn()> = OnceLock::new();
    /// The start of `ompi_wait_sync_t`.
    #[repr(C)]
    struct Wait {
        outstanding: AtomicI32,
        status: AtomicI32,
    }
    extern "C" fn wait(wait: &Wait) -> i32 {
        while wait.outstanding.load(Acquire) > 0 {
            PROGRESS.get().inspect(|progress| progress());
        }
        if wait.status.load(Relaxed) == 0 { 0 } else { -1 }
    }
    // SAFETY: each symbol has this type in every version that has the `pt2pt` component, and no other
    // thread is in MPI.
    unsafe {
        let find = symbol::<libc::c_void>;
        if find(c"mca_osc_pt2pt_component").is_some()
            && find(c"ompi_mpi_thread_multiple").is_some_and(|flag| flag.cast::<u8>().read() == 0)
            && let Some(progress) = find(c"opal_progress")
            && let Some(ob1) = find(c"mca_pml_ob1_component")
        {
            let mut object: libc::Dl_info = std::mem::zeroed();
            PROGRESS.get_or_init(|| std::mem::transmute(progress));
            if libc::dladdr(ob1.as_ptr(), &mut object) != 0 {
                replace(CStr::from_ptr(object.dli_fname), c"ompi_sync_wait_mt", wait as _);
            }
        }
    }
}

/// Whether a failure must be reported as that of the queue itself. The btl passes over one that has no
/// context, so a rank whose injected message was refused would wait for ever.
pub fn would_overlook(context: usize, error: &Error) -> bool {
    context == 0 && matches!(error, Error::Peer(Fault::Refused)) && HAS_BTL.load(Relaxed)
}
