//! Looking at running processes, for `why` and `top`.
//!
//! | Module | Job |
//! |---|---|
//! | [`procfs`] | What the kernel knows, which is all that there is of a stopped process |
//! | [`ask`] | One look at this host's processes |
//! | [`report`] | What two looks show |
//! | [`records`] | Reports as JSON, which survives a launcher's mixing of lines |
//! | [`directory`] | From the addresses in reports to processes, and what to call those |

mod ask;
mod directory;
mod procfs;
pub mod records;
pub mod report;

use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
pub use ask::Look;
pub use directory::{Directory, Id, endpoint_address};
use report::Host;

/// The least time that processes are given to answer.
const PATIENCE: Duration = Duration::from_millis(600);

/// Which processes a command is about.
#[derive(clap::Args, Clone)]
pub struct Scope {
    /// Look only at these processes and their descendants, such as a launcher's ranks
    #[arg(value_name = "PID", conflicts_with = "merge")]
    pids: Vec<u32>,
    /// Read what --json printed on several hosts, in place of looking at this one; - is standard input
    #[arg(long, value_name = "FILE", num_args = 1..)]
    merge: Vec<PathBuf>,
}

/// Reads `--interval`.
pub fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.05..=3600.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("expected 0.05 to 3600 seconds")
}

impl Scope {
    pub fn is_merged(&self) -> bool {
        !self.merge.is_empty()
    }

    pub fn is_standard_input(&self) -> bool {
        self.merge == [Path::new("-")]
    }

    /// The merged reports, or this host's over `interval`. With none, it is from one look and has no rates.
    pub fn reports(&self, interval: Option<Duration>) -> Result<Vec<Host>> {
        if self.is_merged() {
            return self.read();
        }
        let first = self.first_look(interval.unwrap_or_default())?;
        let Some(interval) = interval.filter(|_| first.has_processes()) else {
            return Ok(vec![Host::between(&first, &first)]);
        };
        std::thread::sleep(interval);
        Ok(vec![Host::between(&first, &first.again(patience(interval)))])
    }

    /// Fails if a pid that was named leads to no endpoint.
    pub fn first_look(&self, interval: Duration) -> Result<Look> {
        let look = self.look(interval)?;
        for &pid in &self.pids {
            ensure!(procfs::status(pid).is_some(), "there is no process {pid}");
            ensure!(
                look.has_any_of(&procfs::family(&[pid])),
                "neither process {pid} nor a descendant has a Selvedge endpoint that you can see; \
                 it must be yours, and in this network namespace"
            );
        }
        Ok(look)
    }

    pub fn look(&self, interval: Duration) -> Result<Look> {
        let family = (!self.pids.is_empty()).then(|| procfs::family(&self.pids));
        Look::take(family.as_ref(), patience(interval))
    }

    fn read(&self) -> Result<Vec<Host>> {
        let mut merger = records::Merger::default();
        for file in &self.merge {
            let mut read = || {
                let mut bytes = Vec::new();
                match file == Path::new("-") {
                    true => std::io::stdin().read_to_end(&mut bytes)?,
                    false => std::fs::File::open(file)?.read_to_end(&mut bytes)?,
                };
                merger.read_file(&bytes)
            };
            read().with_context(|| format!("cannot read {}", file.display()))?;
        }
        merger.finish()
    }
}

fn patience(interval: Duration) -> Duration {
    interval.clamp(PATIENCE, 10 * PATIENCE)
}
