//! What MPICH and its derivatives need in order to use libfabric.

use std::fs;
use std::io::Read;
use std::path::Path;

use super::job::{Job, Mpi};
use super::plan::Plan;
use super::quoted;

pub const BUILD: &str = "MPICH configured --with-device=ch4:ofi --with-libfabric=PREFIX";

/// The launcher's options that keep the preload from the ranks.
const WITHHOLDING: [&str; 2] = ["-genvnone", "-envnone"];

/// MPICH reads each of its variables under three names.
fn names(variable: &str) -> [String; 3] {
    ["MPIR_CVAR_", "MPIR_PARAM_", "MPICH_"].map(|start| format!("{start}{variable}"))
}

pub fn configure(job: &Job, plan: &mut Plan) {
    let netmod = names("CH4_NETMOD");
    let on_command_line = job.words.windows(2).find_map(|pair| {
        let word = pair[0].to_str()?;
        let (name, value) = word.split_once('=').unwrap_or((word, pair[1].to_str()?));
        Some((netmod.iter().find(|known| *known == name)?, value.to_owned()))
    });
    let chosen =
        on_command_line.or_else(|| netmod.iter().find_map(|name| Some((name, plan.text(name)?))));
    let library = match &job.mpi {
        Some(Mpi::Mpich(library)) => Some(library),
        _ => None,
    };
    // The name is in a library that links it, and in one that opens it at run time, as Intel's does.
    let reason = if library.is_some_and(|library| holds(library, "libfabric.so") == Some(false)) {
        Some(format!("this MPICH does not load libfabric.so.1; it takes {BUILD}"))
    } else if let Some((name, value)) = chosen {
        (!value.eq_ignore_ascii_case("ofi"))
            .then(|| format!("{name}={} rules it out", quoted(value)))
    } else {
        plan.suggest(&netmod[0], "ofi");
        let option =
            WITHHOLDING.iter().find(|option| job.words.iter().any(|word| word == **option));
        option.map(|option| {
            format!("{option} keeps it from the ranks; put `selvedge run` around each")
        })
    };
    // Below this, MPICH packs the whole of a strided message into a copy. Version 5, which has the
    // setting that is looked for, sends a longer one in pieces if the receiver is strided too.
    let threshold = names("CH4_OFI_EAGER_THRESHOLD");
    if reason.is_none()
        && threshold.iter().all(|name| plan.get(name).is_none())
        && library.and_then(|library| holds(library, "CH4_OFI_RNDV_PROTOCOL")) == Some(true)
    {
        plan.suggest(&threshold[0], (32 << 20).to_string());
    }
    if let Some(reason) = reason.filter(|_| job.is_mpi && library.is_some()) {
        plan.say(format!("this job's messages will not use Selvedge: {reason}"));
    }
}

/// Whether `text` is in the file. Each rank may be asking, so it reads no further than it must.
fn holds(file: &Path, text: &str) -> Option<bool> {
    let (mut file, mut bytes) = (fs::File::open(file).ok()?, Vec::new());
    while (&mut file).take(1 << 20).read_to_end(&mut bytes).ok()? > 0 {
        if memchr::memmem::find(&bytes, text.as_bytes()).is_some() {
            return Some(true);
        }
        bytes.drain(..bytes.len().saturating_sub(text.len()));
    }
    Some(false)
}
