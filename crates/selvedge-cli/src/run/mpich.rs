//! What MPICH and its derivatives need in order to use libfabric.

use std::fs;
use std::io::Read;
use std::path::Path;

use super::job::{Job, Mpi};
use super::plan::Plan;
use super::quoted;

pub const BUILD: &str = "MPICH configured --with-device=ch4:ofi --with-libfabric=PREFIX";

/// MPICH reads each of its variables under three names.
const NETMOD: [&str; 3] = ["MPIR_CVAR_CH4_NETMOD", "MPIR_PARAM_CH4_NETMOD", "MPICH_CH4_NETMOD"];

/// The launcher's options that keep the preload from the ranks.
const WITHHOLDING: [&str; 2] = ["-genvnone", "-envnone"];

pub fn configure(job: &Job, plan: &mut Plan) {
    let on_command_line = job.words.windows(2).find_map(|pair| {
        let word = pair[0].to_str()?;
        let (name, value) = word.split_once('=').unwrap_or((word, pair[1].to_str()?));
        Some((*NETMOD.iter().find(|known| **known == name)?, value.to_owned()))
    });
    let chosen =
        on_command_line.or_else(|| NETMOD.iter().find_map(|name| Some((*name, plan.text(name)?))));
    let library = match &job.mpi {
        Some(Mpi::Mpich(library)) => Some(library),
        _ => None,
    };
    let reason = if library.is_some_and(|library| !loads_libfabric(library)) {
        Some(format!("this MPICH does not load libfabric.so.1; it takes {BUILD}"))
    } else if let Some((name, value)) = chosen {
        (!value.eq_ignore_ascii_case("ofi"))
            .then(|| format!("{name}={} rules it out", quoted(value)))
    } else {
        plan.suggest(NETMOD[0], "ofi");
        let option =
            WITHHOLDING.iter().find(|option| job.words.iter().any(|word| word == **option));
        option.map(|option| {
            format!("{option} keeps it from the ranks; put `selvedge run` around each")
        })
    };
    if let Some(reason) = reason.filter(|_| job.is_mpi && library.is_some()) {
        plan.say(format!("this job's messages will not use Selvedge: {reason}"));
    }
}

/// The name is in a library that links it, and in one that opens it at run time, as Intel's does.
fn loads_libfabric(library: &Path) -> bool {
    const NAME: &[u8] = b"libfabric.so";
    let Ok(mut file) = fs::File::open(library) else { return true };
    // Each rank may be asking, so it reads no further than it must.
    let mut bytes = Vec::new();
    while (&mut file).take(1 << 20).read_to_end(&mut bytes).is_ok_and(|read| read > 0) {
        if memchr::memmem::find(&bytes, NAME).is_some() {
            return true;
        }
        bytes.drain(..bytes.len().saturating_sub(NAME.len()));
    }
    false
}
