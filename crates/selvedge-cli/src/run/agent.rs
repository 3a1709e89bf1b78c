//! Gets Selvedge to Open MPI's ranks on every host.
//!
//! The launcher hands other hosts only the variables that start with `OMPI_`, and may be deep in a
//! script, where no `-x` can be added. But it can be told to start each rank through an agent. Ours is
//! `selvedge rank`, which unpacks the other variables and then does as `run` does around a rank.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};

use super::job::{self, Job};
use super::plan::Plan;
use super::{job_key, open_mpi};
use crate::{library, loader};

/// Each variable that names the agent and its parameter, in versions 4 and 5.
const SETTINGS: [(&str, &str); 2] = [
    ("OMPI_MCA_orte_fork_agent", "orte_fork_agent"),
    ("PRTE_MCA_odls_base_exec_agent", "odls_base_exec_agent"),
];

/// What a variable's name starts with on its way. These travel in the launch message.
const PACKED: &str = "OMPI_SELVEDGE_PACKED_";

/// Lists, in which a host's own entries come first.
const PATHS: [&str; 2] = ["LD_PRELOAD", "LD_LIBRARY_PATH"];

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(trailing_var_arg = true, required = true)]
    command: Vec<OsString>,
}

/// Puts our agent in front of any that the user has, on the command line, in a variable or in a file.
pub fn install(
    command: &mut [OsString],
    in_file: Option<String>,
    library: &Path,
    plan: &mut Plan,
) -> Result<()> {
    let this = env::current_exe().context("cannot find this command's own file")?;
    let mut ours = library::plain_path(&this, "selvedge")?.into_os_string();
    ours.extend([OsStr::new(" --library "), library.as_os_str(), OsStr::new(" rank --")]);
    let before = |theirs: Option<&OsStr>| {
        let theirs = theirs.filter(|theirs| !theirs.is_empty());
        Vec::from_iter([&*ours].into_iter().chain(theirs)).join(OsStr::new(" "))
    };
    for ((variable, _), in_file) in SETTINGS.into_iter().zip([in_file, None]) {
        let agent = before(plan.get(variable).or(in_file.as_deref().map(OsStr::new)));
        plan.suggest(variable, agent);
    }
    for at in 2..command.len() {
        let is_parameter = open_mpi::OPTIONS.iter().any(|option| command[at - 2] == *option)
            && SETTINGS.iter().any(|(_, parameter)| command[at - 1] == *parameter);
        if is_parameter || command[at - 1] == "--exec-agent" {
            command[at] = before(Some(&command[at]));
        }
    }
    pack(plan);
    Ok(())
}

fn names(plan: &Plan) -> Vec<String> {
    plan.variables().filter_map(|(name, _)| Some(name.to_str()?.into())).collect()
}

fn pack(plan: &mut Plan) {
    let names = names(plan);
    names.iter().filter(|name| name.starts_with(PACKED)).for_each(|name| plan.remove(name));
    for name in names {
        if (name.starts_with("SELVEDGE_") || name.starts_with("FI_") || PATHS.contains(&&*name))
            && let Some(value) = plan.original(&name).map(OsString::from)
        {
            plan.set(&format!("{PACKED}{name}"), value);
        }
    }
}

/// What the rank has already is kept, since the user may have given it with `-x`.
fn unpack(plan: &mut Plan) {
    for packed in names(plan) {
        let (Some(name), Some(value)) = (packed.strip_prefix(PACKED), plan.get(&packed)) else {
            continue;
        };
        if PATHS.contains(&name) {
            let (mut parts, mut more) = (loader::parts(plan.get(name)), loader::parts(Some(value)));
            more.retain(|part| !parts.contains(part));
            parts.extend(more);
            plan.set(name, parts.join(OsStr::new(":")));
        } else if plan.get(name).is_none() {
            plan.set(name, value.to_owned());
        }
    }
}

/// The launcher looks for a program in its `--path`, in the `PATH` and in the working directory.
fn locate(word: &OsStr, plan: &Plan) -> PathBuf {
    let folders = ["OMPI_exec_path", "PATH"].map(|variable| loader::parts(plan.get(variable)));
    let folders = folders.into_iter().flatten().chain([".".into()]);
    let mut places = folders.map(|folder| Path::new(&folder).join(word));
    let is_bare = !word.as_encoded_bytes().contains(&b'/');
    places.find(|place| is_bare && job::is_executable(place)).unwrap_or(word.into())
}

pub fn run(Arguments { mut command }: Arguments, library: &Path) -> Result<ExitCode> {
    let mut plan = Plan::inherit();
    unpack(&mut plan);
    let program = locate(&command[0], &plan);
    let name = std::mem::replace(&mut command[0], program.into());
    let job = Job::examine(&command, &super::unloaded(&plan, library));
    let user_agent = super::configure(&job, library, &mut plan);
    job_key::provide(&mut plan)?;
    // For the jobs that this rank spawns.
    install(&mut [], user_agent, library, &mut plan)?;
    Ok(super::start(Command::new(&command[0]).arg0(name).args(&command[1..]), plan))
}
