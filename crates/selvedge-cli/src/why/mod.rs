//! `selvedge why`.

mod diagnosis;
mod graph;
mod tags;
mod waits;
mod wording;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use console::style;
use serde::Serialize;
pub use wording::count;

use crate::look::report::{Host, State};
use crate::look::{self, Directory, Scope, records};
use crate::say;

/// The findings of one kind that are printed unless all are asked for.
const MOST_SHOWN: usize = 12;
/// The peers of an endpoint that a report lists although nothing waits on them.
const OTHER_PEERS: usize = 16;

/// Say who waits for what in a running job, and why it hangs
///
/// It looks twice at your processes on this host, and needs no flag at their start. For a job on several
/// hosts: srun selvedge why --json | selvedge why --merge -
///
/// The status is 1 if it names a cause. With --json it is 0, so that a launcher lets every host finish.
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    scope: Scope,
    /// The time between the two looks; whatever moves within it is not waiting
    #[arg(long, value_name = "SECONDS", default_value = "0.5", value_parser = look::seconds)]
    interval: Duration,
    /// Print every finding, and not only the first of each kind
    #[arg(long)]
    all: bool,
    /// Print the report and the findings as JSON
    #[arg(long)]
    json: bool,
}

/// In the order of printing.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
enum Kind {
    Stopped,
    Gone,
    Unreachable,
    FlowControl,
    Mismatch,
    Ring,
    Wait,
    NoAnswer,
    Note,
}

impl Kind {
    fn is_cause(self) -> bool {
        self < Self::Wait
    }
}

#[derive(Serialize)]
struct Finding {
    record: &'static str,
    kind: Kind,
    is_cause: bool,
    host: Option<String>,
    pid: Option<u32>,
    rank: Option<u32>,
    /// It has been escaped.
    text: String,
}

fn summary(hosts: &[Host], causes: usize) -> String {
    let states = Vec::from_iter(hosts.iter().flat_map(|host| &host.processes).map(|it| it.state));
    let place = match hosts {
        [only] => selvedge_log::escaped(&only.host),
        _ => count(hosts.len() as u64, "host"),
    };
    if states.is_empty() {
        return format!("No process of yours on {place} has a Selvedge endpoint.");
    }
    let groups: [(&[State], &str); 5] = [
        (&[State::Moving], "moving"),
        (&[State::Away], "busy outside the library"),
        (&[State::Waiting], "waiting"),
        (&[State::Stopped, State::Traced], "stopped"),
        (&[State::Silent, State::OtherVersion], "not answering"),
    ];
    let group = |(members, word): (&[State], &str)| {
        let size = states.iter().filter(|state| members.contains(state)).count();
        (size > 0).then(|| format!("{size} {word}"))
    };
    let verdict = match causes {
        0 => "No cause of a hang was found".into(),
        _ => format!("Found {} of a hang", count(causes as u64, "cause")),
    };
    let groups = Vec::from_iter(groups.into_iter().filter_map(group)).join(", ");
    format!("{} on {place}: {groups}. {verdict}.", count(states.len() as u64, "process"))
}

pub fn run(Arguments { scope, interval, all, json }: Arguments) -> Result<ExitCode> {
    let mut hosts = scope.reports(Some(interval))?;
    let findings = diagnosis::diagnose(&Directory::new(&hosts));
    if json {
        hosts.iter_mut().for_each(|host| host.prune_peers(OTHER_PEERS));
        records::print(&hosts, &findings)?;
        return Ok(ExitCode::SUCCESS);
    }
    for alike in findings.chunk_by(|one, other| one.kind == other.kind) {
        let label = match alike[0].kind {
            Kind::Wait => style("wait"),
            kind if kind.is_cause() => style("cause").red().bold(),
            _ => style("note").dim(),
        };
        let shown = if all { alike.len() } else { alike.len().min(MOST_SHOWN) };
        for finding in &alike[..shown] {
            say!("{label:7}{}", finding.text);
        }
        if shown < alike.len() {
            say!("{label:7}and {} more like these, which --all prints", alike.len() - shown);
        }
    }
    let causes = findings.iter().filter(|finding| finding.is_cause).count();
    say!("{}{}", if findings.is_empty() { "" } else { "\n" }, summary(&hosts, causes));
    Ok(ExitCode::from(u8::from(causes > 0)))
}
