//! `selvedge run`: sets up the environment, then becomes the command, so that signals and the exit
//! status need no passing on.

pub mod agent;
mod cache;
mod job;
pub mod job_key;
mod mpich;
mod ompi_info;
mod open_mpi;
mod plan;
mod providers;
mod vendor;

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};

use anyhow::Result;
use job::Job;
pub use mpich::BUILD as MPICH_BUILD;
pub use open_mpi::BUILD as OPEN_MPI_BUILD;
use plan::Plan;

use crate::{library, loader, say};

/// Start a program on Selvedge
///
/// Put it around a launcher (selvedge run -- mpirun -n 4 ./app), a job script, or each rank (srun
/// selvedge run -- ./app). It makes the program load Selvedge's libfabric.so.1, makes Open MPI and MPICH
/// choose libfabric, and closes the job to other users. Any setting that you made yourself is kept.
#[derive(clap::Args)]
pub struct Arguments {
    /// Print the variables that would be set, apart from secrets, and start nothing
    #[arg(long)]
    dry_run: bool,
    /// The program and its arguments
    #[arg(
        trailing_var_arg = true,
        required_unless_present = "dry_run",
        value_hint = clap::ValueHint::CommandWithArguments
    )]
    command: Vec<OsString>,
}

/// Variables to add to the environment.
pub type Settings = BTreeMap<String, OsString>;

pub fn run(Arguments { dry_run, mut command }: Arguments, library: &Path) -> Result<ExitCode> {
    let library = library::plain_path(library, library::NAME)?;
    let mut plan = Plan::inherit();
    let job = Job::examine(&command, &unloaded(&plan, &library));
    vendor::look_for_hardware(&job, &mut plan);
    let user_agent = configure(&job, &library, &mut plan);
    if !dry_run {
        job_key::provide(&mut plan)?;
    }
    agent::install(&mut command, user_agent, &library, &mut plan)?;
    if !dry_run {
        return Ok(start(Command::new(&command[0]).args(&command[1..]), plan));
    }
    for (name, value) in plan.shown() {
        say!("{name}={}", quoted(value));
    }
    if !command.is_empty() {
        let words: Vec<_> = command.iter().map(quoted).collect();
        eprintln!("selvedge: would run {}", words.join(" "));
    }
    Ok(ExitCode::SUCCESS)
}

/// Plans what each rank needs. Gives the agent that the user has Open MPI 4 start ranks through.
fn configure(job: &Job, library: &Path, plan: &mut Plan) -> Option<String> {
    vendor::pass_on(job, plan);
    providers::replace_intels(plan);
    mpich::configure(job, plan);
    let user_agent = open_mpi::configure(job, plan);
    load(library, plan);
    user_agent
}

/// Returns only if the command cannot start.
fn start(command: &mut Command, plan: Plan) -> ExitCode {
    selvedge_process::limits::raise();
    let error = command.env_clear().envs(plan.into_environment()).exec();
    eprintln!("selvedge: cannot run {}: {error}", quoted(command.get_program()));
    // The statuses of a shell.
    ExitCode::from(if error.kind() == ErrorKind::NotFound { 127 } else { 126 })
}

fn folder_of(library: &Path) -> &OsStr {
    library.parent().unwrap_or(library).as_os_str()
}

fn load(library: &Path, plan: &mut Plan) {
    // A preload wins over an RPATH. It goes last, because sanitizers insist on being first.
    let mut preloads = loader::parts(plan.get("LD_PRELOAD"));
    if !preloads.iter().any(|known| library == known) {
        preloads.push(library.into());
    }
    plan.suggest("LD_PRELOAD", preloads.join(OsStr::new(":")));
    let mut folders = loader::parts(plan.get("LD_LIBRARY_PATH"));
    folders.retain(|folder| folder != folder_of(library));
    folders.insert(0, folder_of(library).into());
    plan.suggest("LD_LIBRARY_PATH", folders.join(OsStr::new(":")));
}

/// What makes the loader find a program's libraries as it would without Selvedge.
fn unloaded(plan: &Plan, library: &Path) -> Settings {
    let mut folders = loader::parts(plan.get("LD_LIBRARY_PATH"));
    folders.retain(|folder| folder != folder_of(library));
    let folders = folders.join(OsStr::new(":"));
    [("LD_PRELOAD".into(), OsString::new()), ("LD_LIBRARY_PATH".into(), folders)].into()
}

/// What makes a program load `library`.
pub fn loader_settings(library: &Path) -> Result<Settings> {
    let mut plan = Plan::inherit();
    load(&library::plain_path(library, library::NAME)?, &mut plan);
    Ok(plan.shown().map(|(name, value)| (name.into(), value.into())).collect())
}

/// The word as a shell would take it, on one line.
fn quoted(word: impl AsRef<OsStr>) -> String {
    let word = word.as_ref().to_string_lossy();
    let plain = |c: char| c.is_ascii_alphanumeric() || "_-+=.,:/@%^".contains(c);
    if !word.is_empty() && word.chars().all(plain) {
        return word.into();
    }
    if word.contains(char::is_control) {
        return format!("$'{}'", word.as_bytes().escape_ascii());
    }
    format!("'{}'", word.replace('\'', r"'\''"))
}
