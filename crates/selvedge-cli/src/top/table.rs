//! Reports as tables of text.

use std::collections::BTreeMap;

use selvedge_inspect::Phase;
use selvedge_log::escaped;

use crate::look::Directory;
use crate::look::report::{Host, Peer, Rates, State};
use crate::why::count;

/// Of more peers than this, those that wait and the busiest are listed.
const MOST_PEERS: usize = 1000;
const RATES: [&str; 4] = ["SENT/s", "RECV/s", "BYTES/s", "RMA/s"];

#[derive(Clone)]
pub struct Line {
    pub text: String,
    pub is_heading: bool,
}

#[derive(Default)]
pub struct Tables {
    title: String,
    /// Those of processes, transports and rails.
    upper: Vec<Line>,
    peers: Vec<Line>,
}

/// Three figures and a prefix.
fn figure(value: f64) -> String {
    let prefixes = ["", "k", "M", "G", "T", "P", "E"];
    let power =
        (0..prefixes.len() - 1).take_while(|&at| value >= 999.5 * 1e3_f64.powi(at as i32)).count();
    let scaled = value / 1e3_f64.powi(power as i32);
    format!("{scaled:.*}{}", usize::from(power > 0 && scaled < 9.95), prefixes[power])
}

fn rates(Rates { sent, received, bytes, accesses }: Rates) -> impl Iterator<Item = String> {
    [sent, received, bytes, accesses].into_iter().map(figure)
}

fn counts<const N: usize>(values: [u64; N]) -> impl Iterator<Item = String> {
    values.into_iter().map(|value| figure(value as f64))
}

/// A blank line, and a table whose `words` columns go to the left and `numbers` to the right.
fn table(words: &[&str], numbers: &[&str], rows: impl Iterator<Item = Vec<String>>) -> Vec<Line> {
    let heading = Vec::from_iter(words.iter().chain(numbers).map(|word| word.to_string()));
    let rows = rows.map(|row| Vec::from_iter(row.iter().map(|cell| escaped(cell))));
    let rows: Vec<_> = std::iter::once(heading).chain(rows).collect();
    if rows.len() == 1 {
        return Vec::new();
    }
    let width = |column: usize| {
        rows.iter().filter_map(|row| row.get(column)).map(|it| it.chars().count()).max()
    };
    let widths = Vec::from_iter((0..rows[0].len()).filter_map(width).map(|width| width.min(60)));
    let line = |(at, row): (usize, &Vec<String>)| {
        let cells = row.iter().zip(&widths).enumerate().map(|(column, (cell, &width))| {
            if column < words.len() {
                format!("{cell:width$.width$}")
            } else {
                format!("{cell:>width$}")
            }
        });
        Line { text: Vec::from_iter(cells).join(" ").trim_end().into(), is_heading: at == 0 }
    };
    let blank = Line { text: String::new(), is_heading: false };
    std::iter::once(blank).chain(rows.iter().enumerate().map(line)).collect()
}

fn processes(directory: &Directory<'_>) -> Vec<Line> {
    let row = |id| {
        let process = directory.process(id);
        let state = match process.state {
            State::Moving => "moving",
            State::Waiting => "waiting",
            State::Away => "away",
            State::Stopped | State::Traced => "stopped",
            State::Silent => "silent",
            State::OtherVersion => "version?",
        };
        let rank = process.rank.map_or("-".into(), |rank| rank.to_string());
        let host = directory.host(id).host.clone();
        let mut row =
            vec![host, process.pid.to_string(), rank, process.command.clone(), state.into()];
        if !process.endpoints.is_empty() {
            let (mut all, queues) = (Rates::default(), process.queues());
            process.transports.iter().for_each(|transport| all += transport.rates);
            row.extend(rates(all));
            row.extend(counts([queues.peers, queues.operations, queues.posted, queues.unexpected]));
            let errors = process.failures.saturating_add(process.lost_peers);
            row.extend(counts([queues.unexpected_bytes, process.resumes, errors]));
        }
        row
    };
    let numbers =
        [&RATES[..], &["PEERS", "OPS", "POSTED", "UNEXP", "HELD", "RESUMES", "ERRORS"]].concat();
    table(&["HOST", "PID", "RANK", "COMMAND", "STATE"], &numbers, directory.ids().map(row))
}

fn networks(hosts: &[Host]) -> Vec<Line> {
    let mut transports: BTreeMap<_, Rates> = BTreeMap::new();
    let mut rails: BTreeMap<_, (f64, f64)> = BTreeMap::new();
    for Host { host, processes, .. } in hosts {
        for transport in processes.iter().flat_map(|process| &process.transports) {
            *transports.entry([host, &transport.name]).or_default() += transport.rates;
        }
        for used in processes.iter().flat_map(|process| &process.rails) {
            let rail = rails.entry([host, &used.rail.name]).or_default();
            *rail = (rail.0 + used.rate_out, rail.1 + used.rate_in);
        }
    }
    let transports = transports
        .into_iter()
        .map(|(names, all)| names.into_iter().cloned().chain(rates(all)).collect());
    let rails = rails.into_iter().map(|([host, name], (out, into))| {
        vec![host.clone(), name.clone(), figure(out), figure(into)]
    });
    let rails = table(&["HOST", "RAIL"], &["BYTES OUT/s", "BYTES IN/s"], rails);
    [table(&["HOST", "TRANSPORT"], &RATES, transports), rails].concat()
}

fn peers(directory: &Directory<'_>) -> Vec<Line> {
    let of = |id| {
        directory.process(id).endpoints.iter().flat_map(|it| &it.peers).map(move |peer| (id, peer))
    };
    let mut all: Vec<_> = directory.ids().flat_map(of).collect();
    let weight = |peer: &Peer| (peer.rates.sent + peer.rates.received + peer.rates.accesses) as u64;
    all.sort_by_key(|(_, peer)| std::cmp::Reverse((peer.is_notable(), weight(peer))));
    let row = |&(id, peer): &(usize, &Peer)| {
        let seen = &peer.seen;
        let state = match seen.phase {
            Phase::Connecting => "connecting",
            Phase::Reconnecting => "resuming",
            Phase::Open if seen.lacks_credit => "no credit",
            Phase::Open if seen.is_held_back => "held back",
            Phase::Open => "open",
        };
        let words = [
            directory.title(id),
            directory.peer_title(id, &seen.name),
            seen.transport.clone(),
            state.into(),
        ];
        let queues = counts([seen.queued, seen.in_flight, seen.resumes.into()]);
        words.into_iter().chain(rates(peer.rates)).chain(queues).collect()
    };
    let numbers = [&RATES[..], &["QUEUED", "IN FLIGHT", "RESUMES"]].concat();
    let mut lines =
        table(&["PROCESS", "PEER", "VIA", "STATE"], &numbers, all.iter().take(MOST_PEERS).map(row));
    let text = format!("and {} quieter peers", all.len().saturating_sub(MOST_PEERS));
    lines.extend((all.len() > MOST_PEERS).then_some(Line { text, is_heading: false }));
    lines
}

impl Tables {
    pub fn of(hosts: &[Host]) -> Self {
        let directory = Directory::new(hosts);
        let all = count(directory.ids().len() as u64, "process");
        Self {
            title: format!("{all} on {}", count(hosts.len() as u64, "host")),
            upper: [processes(&directory), networks(hosts)].concat(),
            peers: peers(&directory),
        }
    }

    pub fn lines(&self, only_peers: bool) -> Vec<Line> {
        let title = Line { text: self.title.clone(), is_heading: false };
        [&[title][..], if only_peers { &[] } else { &self.upper }, &self.peers].concat()
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_figure_has_at_most_three_digits() {
        let figures =
            [0.0, 999.0, 999.6, 1234.0, 9960.0, 2.5e6, u64::MAX as f64].map(super::figure);
        assert_eq!(figures, ["0", "999", "1.0k", "1.2k", "10k", "2.5M", "18E"]);
    }
}
