//! `selvedge doctor`.

mod gpu;
mod host;
mod program;
mod providers;
mod rails;
mod rdma;
mod variables;

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use console::style;
use serde::Serialize;
pub use variables::nearest;

use crate::fabric::Library;
use crate::say;

/// Check this host, and say what to do about each finding
///
/// It looks at RDMA devices, limits, huge pages, kernel features, the interface and rails, CUDA and the
/// environment, and ends with a transfer between two processes on each provider. The status is 1 when
/// something is broken; a warning alone leaves it 0.
#[derive(clap::Args)]
pub struct Arguments {
    /// Also say which libfabric and MPI this program would load, and whether it can run on Selvedge
    #[arg(value_hint = clap::ValueHint::ExecutablePath)]
    program: Option<OsString>,
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    /// Something is absent that many hosts do without.
    Note,
    /// Jobs run, but slower or smaller than they could, or not as the user meant.
    Warning,
    Broken,
}

#[derive(Serialize)]
struct Finding {
    check: &'static str,
    status: Status,
    detail: String,
    advice: Option<String>,
}

impl Status {
    fn of(self, check: &'static str, detail: impl Into<String>) -> Finding {
        Finding { check, status: self, detail: detail.into(), advice: None }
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
        say!("{status:8}{:20}{}", self.check, text.replace('\n', &indent));
        Ok(())
    }
}

/// The trimmed text of a small file, such as those in /proc and /sys.
fn read(file: impl AsRef<Path>) -> Option<String> {
    Some(std::fs::read_to_string(file).ok()?.trim().into())
}

pub fn run(Arguments { program, json }: Arguments, path: &Path) -> Result<ExitCode> {
    let mut findings = Vec::new();
    let mut report = |more: Vec<Finding>| {
        if !json {
            more.iter().try_for_each(Finding::print)?;
        }
        findings.extend(more);
        anyhow::Ok(())
    };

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
