//! `selvedge run`: sets up the environment, then becomes the command, so that signals and the exit
//! status need no passing on.

mod open_mpi;
mod vendor;

use std::collections::BTreeMap;
use std::env;
use std::ffi::{OsStr, OsString};
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};

use anyhow::Result;

use crate::loader::list;
use crate::{library, say};

/// Start a program on Selvedge
///
/// Put it around a launcher (selvedge run -- mpirun -n 4 ./app) or around each rank (srun selvedge run
/// -- ./app). It makes the program load Selvedge's libfabric.so.1, and makes Open MPI and MPICH choose
/// libfabric. Any setting that you made yourself is kept.
#[derive(clap::Args)]
pub struct Arguments {
    /// Print the variables that would be set, and start nothing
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
    let mut settings = settings(library)?;
    vendor::choose(&command, &mut settings);
    open_mpi::forward(&mut command, &mut settings);
    if dry_run {
        for (name, value) in &settings {
            say!("{name}={}", quoted(value));
        }
        if !command.is_empty() {
            let words: Vec<_> = command.iter().map(|word| quoted(word)).collect();
            eprintln!("selvedge: would run {}", words.join(" "));
        }
        return Ok(ExitCode::SUCCESS);
    }
    let error = Command::new(&command[0]).args(&command[1..]).envs(settings).exec();
    eprintln!("selvedge: cannot run {}: {error}", command[0].display());
    // The statuses of a shell.
    Ok(ExitCode::from(if error.kind() == ErrorKind::NotFound { 127 } else { 126 }))
}

/// What a program needs in its environment to run on `library`.
pub fn settings(library: &Path) -> Result<Settings> {
    let library = library::preloadable(library)?;
    let folder = library.parent().unwrap_or(&library).as_os_str();
    let mut settings = Settings::new();

    // A preload wins over an RPATH. It goes last, because sanitizers insist on being first.
    let mut preloads = list("LD_PRELOAD");
    if !preloads.iter().any(|known| library == *known) {
        preloads.push(library.clone().into());
    }
    settings.insert("LD_PRELOAD".into(), preloads.join(OsStr::new(":")));
    let mut folders = list("LD_LIBRARY_PATH");
    if folders.first().is_none_or(|first| first != folder) {
        folders.insert(0, folder.into());
    }
    settings.insert("LD_LIBRARY_PATH".into(), folders.join(OsStr::new(":")));

    // MPICH reads each of its variables under three names.
    let names = ["MPIR_CVAR_CH4_NETMOD", "MPIR_PARAM_CH4_NETMOD", "MPICH_CH4_NETMOD"];
    if names.iter().all(|name| env::var_os(name).is_none()) {
        settings.insert(names[0].into(), "ofi".into());
    }
    open_mpi::choose_libfabric(&mut settings);
    Ok(settings)
}

fn quoted(word: &OsStr) -> String {
    let word = word.to_string_lossy();
    let plain = |c: char| c.is_ascii_alphanumeric() || "_-+=.,:/@%^".contains(c);
    if !word.is_empty() && word.chars().all(plain) {
        return word.into();
    }
    format!("'{}'", word.replace('\'', r"'\''"))
}
