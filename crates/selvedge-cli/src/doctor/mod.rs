//! `selvedge doctor`.

mod gpu;
mod host;
mod hosts;
mod program;
mod providers;
mod rails;
mod rdma;
mod variables;

use std::borrow::Cow;
use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use console::style;
use selvedge_log::escaped;
use serde::{Deserialize, Serialize};
pub use variables::nearest;

use crate::fabric::Library;
use crate::say;

/// Check this host, and say what to do about each finding
///
/// It looks at RDMA devices, limits, huge pages, kernel features, the interface and rails, CUDA and the
/// environment, and ends with a transfer between two processes on each provider. The status is 1 when
/// something is broken; a warning alone leaves it 0.
///
/// With --listen and --connect, or --meet under a launcher, it checks instead that each pair of hosts can
/// meet: addresses, firewall, key, library version and rails.
#[derive(clap::Args)]
pub struct Arguments {
    /// Also say which libfabric and MPI this program would load, and whether it can run on Selvedge
    #[arg(value_hint = clap::ValueHint::ExecutablePath)]
    program: Option<OsString>,
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    hosts: hosts::Arguments,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    /// Something is absent that many hosts do without.
    Note,
    /// Jobs run, but slower or smaller than they could, or not as the user meant.
    Warning,
    Broken,
}

#[derive(Clone, Serialize, Deserialize)]
struct Finding {
    check: Cow<'static, str>,
    status: Status,
    detail: String,
    advice: Option<String>,
}

impl Status {
    fn of(self, check: &'static str, detail: impl Into<String>) -> Finding {
        Finding { check: check.into(), status: self, detail: detail.into(), advice: None }
    }
}

impl Finding {
    fn advise(self, advice: impl Into<String>) -> Self {
        Self { advice: Some(advice.into()), ..self }
    }

    fn print(&self) -> Result<()> {
        let status = match self.status {
            Status::Ok => style("ok").green(),
            Status::Note => style("note").dim(),
            Status::Warning => style("warning").yellow(),
            Status::Broken => style("broken").red().bold(),
        };
        let indent = format!("\n{:28}", "");
        let advice = self.advice.as_ref().map(|advice| format!("\n-> {advice}"));
        let text = self.detail.clone() + &advice.unwrap_or_default();
        // Another host may have written it.
        let lines = Vec::from_iter(text.split('\n').map(escaped));
        say!("{status:8}{:20}{}", escaped(&self.check), lines.join(&indent));
        Ok(())
    }
}

/// The trimmed text of a small file, such as those in /proc and /sys.
fn read(file: impl AsRef<Path>) -> Option<String> {
    Some(std::fs::read_to_string(file).ok()?.trim().into())
}

fn check_this_host(
    program: Option<OsString>,
    path: &Path,
    mut report: impl FnMut(Vec<Finding>) -> Result<()>,
) -> Result<()> {
    let has_rdma = !rdma::devices().is_empty();
    report(rdma::check())?;
    report(gpu::check())?;
    report(host::check(has_rdma))?;
    if let Some(program) = program {
        report(program::check(&program, path))?;
    }
    match Library::load(path) {
        Ok(library) => {
            report(vec![Status::Ok.of("library", path.display().to_string())])?;
            report(variables::check(&library)?)?;
            report(providers::check(&library, path))?;
        }
        Err(error) => {
            let finding = Status::Broken.of("library", format!("{error:#}"));
            report(vec![finding.advise("Build or install Selvedge again on this host.")])?;
        }
    }
    Ok(())
}

pub fn run(Arguments { program, json, hosts }: Arguments, path: &Path) -> Result<ExitCode> {
    let mut findings = Vec::new();
    let mut report = |more: Vec<Finding>| {
        if !json {
            more.iter().try_for_each(Finding::print)?;
        }
        findings.extend(more);
        anyhow::Ok(())
    };

    if !hosts.are_given() {
        check_this_host(program, path, &mut report)?;
    } else if let Some(findings) = hosts.check(path)? {
        report(findings)?;
    } else {
        return Ok(ExitCode::SUCCESS);
    }

    let count = |status| findings.iter().filter(|finding| finding.status == status).count();
    let (broken, warnings) = (count(Status::Broken), count(Status::Warning));
    if json {
        let document = serde_json::json!({ "ok": broken == 0, "findings": findings });
        say!("{document:#}");
    } else {
        say!("\n{broken} broken, {warnings} warning{}", if warnings == 1 { "" } else { "s" });
    }
    Ok(ExitCode::from(u8::from(broken != 0)))
}
