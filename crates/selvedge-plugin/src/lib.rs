//! `libselvedge-fi.so`, which stock libfabric loads from a folder in `FI_PROVIDER_PATH`.

use selvedge_ffi::fi_provider;
use selvedge_process::reserve::WithReserve;

#[global_allocator]
static ALLOCATOR: WithReserve = WithReserve;

// SAFETY: libfabric looks this name up in each plug-in's own symbols.
#[unsafe(no_mangle)]
extern "C" fn fi_prov_ini() -> *mut fi_provider {
    selvedge_abi::plugin::describe()
}
