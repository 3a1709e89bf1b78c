//! Finds a vendor's libfabric for a network that Selvedge does not drive itself.

use std::env;
use std::path::{Path, absolute};
use std::process::Command;

use selvedge_discovery::vendor_network;

use super::job::Job;
use super::plan::Plan;

pub const VARIABLE: &str = "SELVEDGE_VENDOR_LIBRARY";
/// `psm3` is left out: it offers itself on verbs devices and plain Ethernet, which Selvedge drives.
pub const PROVIDERS: [&str; 4] = ["cxi", "efa", "opx", "psm2"];

/// Names the program's own libfabric, which a rank loads if its host has such an adapter. This host
/// may be a login node that has none.
pub fn pass_on(job: &Job, plan: &mut Plan) {
    const PROGRAMS: &str = "SELVEDGE_PROGRAM_LIBRARY";
    if plan.get(VARIABLE).is_some() || plan.get(PROGRAMS).is_some() {
        return;
    }
    match (job.libfabric.as_ref().and_then(|path| absolute(path).ok()), vendor_network()) {
        (Some(library), _) => plan.suggest(PROGRAMS, library),
        (None, Some(network)) => plan.say(format!(
            "this host has a {network} adapter, but no libfabric that drives it was found, so it \
             goes unused. Set {VARIABLE} to the vendor's libfabric.so.1, or to nothing to silence this."
        )),
        (None, None) => {}
    }
}

/// Names the program's libfabric as the vendor's if it finds an adapter that `/sys` does not show, as
/// in some containers.
pub fn look_for_hardware(job: &Job, plan: &mut Plan) {
    // Asking takes a good part of a second, which the distribution's own library is not worth.
    let of_system = |path: &Path| {
        ["/lib", "/lib64", "/usr/lib", "/usr/lib64"].iter().any(|top| path.starts_with(top))
    };
    if plan.get(VARIABLE).is_none()
        && vendor_network().is_none()
        && let Some(library) = job.libfabric.as_ref().and_then(|path| absolute(path).ok())
        && !of_system(&library)
        && offers_vendor_network(&library)
    {
        plan.suggest(VARIABLE, &library);
        plan.keep(VARIABLE);
    }
}

/// Asks in another process: a library's start-up code may change signal handlers and more.
fn offers_vendor_network(library: &Path) -> bool {
    let ask = || {
        let mut command = Command::new(env::current_exe().ok()?);
        command.args(["info", "--json", "--library"]).arg(library);
        command.env("FI_PROVIDER", PROVIDERS.join(",")).env_remove("LD_PRELOAD");
        serde_json::from_slice::<Vec<serde_json::Value>>(&command.output().ok()?.stdout).ok()
    };
    ask().into_iter().flatten().any(|offer| PROVIDERS.iter().any(|name| offer["provider"] == *name))
}
