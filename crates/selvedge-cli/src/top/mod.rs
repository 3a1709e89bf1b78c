//! `selvedge top`.

mod prometheus;
mod screen;
mod table;

use std::io::{BufRead, IsTerminal, stdin, stdout};
use std::time::Duration;

use anyhow::Result;

use crate::look::report::Host;
use crate::look::{self, Scope, records};
use crate::say;

/// Show your processes' traffic, queues and peers as they change
///
/// On a terminal it keeps a table up to date: q leaves, p shows only the peers, and the arrows scroll.
/// Otherwise it prints once. For several hosts: srun selvedge top --json --follow | selvedge top --merge -
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    scope: Scope,
    /// The time between looks, over which rates are taken
    #[arg(long, value_name = "SECONDS", default_value = "1", value_parser = look::seconds)]
    interval: Duration,
    /// Print the table once, even on a terminal
    #[arg(long, group = "form")]
    once: bool,
    /// Print a report as JSON
    #[arg(long, group = "form")]
    json: bool,
    /// Print counters and gauges in Prometheus's text format
    #[arg(long, group = "form")]
    prometheus: bool,
    /// Print a report after each interval, without end
    #[arg(long, requires = "json", conflicts_with_all = ["merge", "once", "prometheus"])]
    follow: bool,
}

/// Gives `show` each new report, until that fails or there can be no more.
fn watch(
    scope: &Scope,
    interval: Duration,
    mut show: impl FnMut(Host) -> Result<()>,
) -> Result<()> {
    if scope.is_standard_input() {
        let (mut merger, mut has_shown) = (records::Merger::default(), false);
        for line in stdin().lock().split(b'\n') {
            merger.read(&line?)?;
            for host in merger.take_hosts() {
                has_shown = true;
                show(host)?;
            }
        }
        anyhow::ensure!(has_shown, "standard input held no report");
        return Ok(());
    }
    let mut before = scope.first_look(interval)?;
    loop {
        std::thread::sleep(interval);
        let now = scope.look(interval)?;
        show(Host::between(&before, &now))?;
        before = now;
    }
}

pub fn run(Arguments { scope, interval, once, json, prometheus, follow }: Arguments) -> Result<()> {
    let print_json = |hosts: &[Host]| records::print(hosts, &[(); 0]);
    let can_change = !scope.is_merged() || scope.is_standard_input();
    if follow {
        watch(&scope, interval, |host| print_json(&[host]))
    } else if json {
        print_json(&scope.reports(Some(interval))?)
    } else if prometheus {
        Ok(crate::print(prometheus::render(&scope.reports(None)?).as_bytes())?)
    } else if !once && can_change && stdout().is_terminal() {
        screen::show(move |show| watch(&scope, interval, show))
    } else {
        let tables = table::Tables::of(&scope.reports(Some(interval))?);
        for line in tables.lines(false) {
            say!("{}", line.text);
        }
        Ok(())
    }
}
