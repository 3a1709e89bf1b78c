//! What the library does for the endpoints that an MPI opens in a job under `selvedge run`.
//!
//! A rank may also hold a storage client or server, whose peers are no part of the job. So this goes
//! by the code that opens the endpoint, and not by the process or the provider.

mod btl_module;
mod btl_polling;
mod caller;
pub mod open_mpi;

use std::env;

use caller::Caller;
use selvedge_process::limits;

use crate::info::Info;

/// Names of settings, which an MPI's libfabric code holds however it is named, linked or stripped.
/// The last two are also in MPICH's derivatives.
const MARKS: [&str; 4] = [open_mpi::BTL_MARK, "mtl_ofi_", "MPIR_CVAR_CH4_OFI_", "MPIR_CVAR_OFI_"];

/// Fits an endpoint to its job, if an MPI is opening it. Gives the default flags that its
/// `fi_send` is to do without.
pub fn prepare(domain: &Info, info: &mut Info) -> u64 {
    let secret = |name| env::var_os(name).filter(|value| !value.is_empty());
    let (own_key, job_key) = (secret("SELVEDGE_AUTH_KEY"), secret("SELVEDGE_JOB_KEY"));
    if own_key.is_none() && job_key.is_none() {
        return 0;
    }
    let Some(caller) = Caller::find().filter(|caller| caller.holds(&MARKS)) else { return 0 };
    if own_key.is_none() && info.endpoint_key.is_empty() && domain.domain_key.is_empty() {
        info.endpoint_key = job_key.unwrap_or_default().into_encoded_bytes();
    }
    limits::raise();
    open_mpi::prepare(&caller)
}
