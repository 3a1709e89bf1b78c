//! The `selvedge` command.
//!
//! It links no provider. It finds `libfabric.so.1` ([`library`]) and loads it as any program
//! would ([`fabric`]), so what it shows and measures is what programs get.

mod bench;
mod control;
mod doctor;
mod fabric;
mod info;
mod library;
mod loader;
mod look;
mod run;
mod top;
mod why;
mod worker;

use std::io::{ErrorKind, Write, stdout};
use std::path::PathBuf;
use std::process::{ExitCode, exit};

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};

/// Run programs on Selvedge, a drop-in libfabric, and inspect, measure or diagnose it
#[derive(Parser)]
#[command(name = "selvedge", version, max_term_width = 110)]
struct Arguments {
    /// Use this libfabric.so.1 in place of the one that came with the command
    #[arg(long, global = true, value_name = "FILE")]
    library: Option<PathBuf>,
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    Run(run::Arguments),
    Info(info::Arguments),
    Bench(bench::Arguments),
    Doctor(doctor::Arguments),
    Why(why::Arguments),
    Top(top::Arguments),
    /// Print the folder to put in FI_PROVIDER_PATH, so that stock libfabric offers the selvedge provider
    Plugin,
    /// Print a completion script for a shell
    Completions {
        shell: clap_complete::Shell,
    },
    /// Print the manual page, or write one page for each command into a folder
    Manual {
        folder: Option<PathBuf>,
    },
    /// What Open MPI's launcher starts each rank through, under `run`
    #[command(hide = true)]
    Rank(run::agent::Arguments),
    /// One side of a measurement, driven over standard input and output
    #[command(hide = true)]
    Worker,
}

fn perform(Arguments { library: chosen, action }: Arguments) -> Result<ExitCode> {
    let library = || library::locate(chosen.as_deref());
    match action {
        Action::Run(arguments) => return run::run(arguments, &library()?),
        Action::Rank(arguments) => return run::agent::run(arguments, &library()?),
        Action::Doctor(arguments) => return doctor::run(arguments, &library()?),
        Action::Why(arguments) => return why::run(arguments),
        Action::Top(arguments) => top::run(arguments)?,
        Action::Info(arguments) => info::run(arguments, &library()?)?,
        Action::Bench(arguments) => bench::run(arguments, &library()?)?,
        Action::Plugin => {
            let folder = library::plugin_folder(chosen.as_deref())?;
            print(&[folder.as_os_str().as_encoded_bytes(), b"\n"].concat())?;
        }
        Action::Worker => worker::serve(&library()?)?,
        Action::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "selvedge", &mut script);
            print(&script)?;
        }
        Action::Manual { folder: None } => {
            let mut page = Vec::new();
            clap_mangen::Man::new(Arguments::command()).render(&mut page)?;
            print(&page)?;
        }
        Action::Manual { folder: Some(folder) } => {
            std::fs::create_dir_all(&folder)?;
            clap_mangen::generate_to(Arguments::command(), folder)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// Prints a line, and returns from the caller if that fails.
#[macro_export]
macro_rules! say {
    ($($argument:tt)*) => {
        $crate::print(format!("{}\n", format_args!($($argument)*)).as_bytes())?
    };
}

/// Ends quietly if the reader has gone, as after `| head`.
fn print(bytes: &[u8]) -> std::io::Result<()> {
    match stdout().write_all(bytes) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => exit(128 + libc::SIGPIPE),
        result => result,
    }
}

fn main() -> ExitCode {
    perform(Arguments::parse()).unwrap_or_else(|error| {
        eprintln!("selvedge: {error:#}");
        ExitCode::FAILURE
    })
}
