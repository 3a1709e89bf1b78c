//! What the library does for the endpoints that an MPI opens in a job under `selvedge run`.
//!
//! A rank may also hold a storage client or server, whose peers are no part of the job. So this goes
//! by the code that opens the endpoint, and not by the process or the provider.

pub mod btl_frags;
mod btl_module;
mod btl_polling;
mod caller;
mod opal;
pub mod open_mpi;

use std::env;
use std::ffi::OsString;

use caller::Caller;
use selvedge_engine::Mpi;
use selvedge_ffi::{FI_DELIVERY_COMPLETE, FI_TAGGED};
use selvedge_process::launcher::Placement;
use selvedge_process::limits;

use crate::info::Info;

/// Names of settings, which an MPI's libfabric code holds however it is named, linked or stripped.
const OPEN_MPI_MARKS: [&str; 2] = [open_mpi::BTL_MARK, "mtl_ofi_"];
/// These are also in MPICH's derivatives.
const MPICH_MARKS: [&str; 2] = ["MPIR_CVAR_CH4_OFI_", "MPIR_CVAR_OFI_"];

/// The user's own key, and the job's. A rank under `selvedge run` has one or both.
fn keys() -> [Option<OsString>; 2] {
    ["SELVEDGE_AUTH_KEY", "SELVEDGE_JOB_KEY"]
        .map(|name| env::var_os(name).filter(|it| !it.is_empty()))
}

pub fn is_mpich_calling() -> bool {
    keys().iter().any(Option::is_some) && Caller::find().is_some_and(|it| it.holds(&MPICH_MARKS))
}

/// Fits an endpoint to its job, if an MPI is opening it. Gives that MPI, and the default flags that its
/// sends are to do without.
pub fn prepare(domain: &Info, info: &mut Info) -> (Option<Mpi>, u64) {
    let [own_key, job_key] = keys();
    let has_key = own_key.is_some() || job_key.is_some();
    let caller = (has_key || Placement::current().is_some()).then(Caller::find).flatten();
    let Some(caller) = caller else { return (None, 0) };
    let mpi = identify(&caller, info);
    if mpi.is_none() || !has_key {
        return (mpi, 0);
    }
    if own_key.is_none() && info.endpoint_key.is_empty() && domain.domain_key.is_empty() {
        info.endpoint_key = job_key.unwrap_or_default().into_encoded_bytes();
    }
    limits::raise();
    // They ask for it for the sake of their writes. On a send it makes `MPI_Send` wait for a round trip, which
    // their other transports do not, and which they avoid themselves by injecting short messages.
    let is_spared = open_mpi::prepare(&caller) || mpi == Some(Mpi::Mpich);
    (mpi, if is_spared { FI_DELIVERY_COMPLETE } else { 0 })
}

fn identify(caller: &Caller, info: &Info) -> Option<Mpi> {
    if caller.holds(&OPEN_MPI_MARKS) {
        return Some(if info.caps & FI_TAGGED != 0 { Mpi::OpenMpiTagged } else { Mpi::OpenMpiBtl });
    }
    caller.holds(&MPICH_MARKS).then_some(Mpi::Mpich)
}
