//! Reports in Prometheus's text format. Peers are left out, since each would be a series of its own.

use std::collections::HashMap;
use std::fmt::Write;

use selvedge_inspect::Traffic;

use crate::look::report::{Host, Process, State};

/// A metric's samples for one process, each with the labels that it adds.
type Samples = Vec<(String, u64)>;
/// A name that ends in `_total` is a counter's.
type Metric = (&'static str, &'static str, fn(&Process) -> Samples);

fn label(name: &str, value: &str) -> String {
    let value = selvedge_log::escaped(value).replace('\\', r"\\").replace('"', r#"\""#);
    format!(",{name}=\"{value}\"")
}

fn one(value: impl Into<u64>) -> Samples {
    vec![(String::new(), value.into())]
}

fn by_transport(process: &Process, part: fn(&Traffic) -> u64) -> Samples {
    process.transports.iter().map(|it| (label("transport", &it.name), part(&it.traffic))).collect()
}

fn by_rail(process: &Process) -> Samples {
    let rails = process.rails.iter().map(|used| &used.rail);
    let ways = rails.flat_map(|rail| [(rail, "out", rail.bytes_out), (rail, "in", rail.bytes_in)]);
    ways.map(|(rail, way, bytes)| (label("rail", &rail.name) + &label("direction", way), bytes))
        .collect()
}

/// A counter that lacked an endpoint's part would seem to have been reset.
fn is_whole(process: &Process) -> bool {
    !process.endpoints.is_empty() && !process.is_partial
}

/// These are given of every process.
const STATES: [Metric; 2] = [
    ("up", "Whether the process answered in full.", |it| one(is_whole(it))),
    ("stopped", "Whether a signal or a debugger has stopped it.", |it| {
        one(matches!(it.state, State::Stopped | State::Traced))
    }),
];

const COUNTS: [Metric; 14] = [
    ("messages_sent_total", "Messages sent.", |it| by_transport(it, |all| all.sent)),
    ("messages_received_total", "Messages received.", |it| by_transport(it, |all| all.received)),
    ("sent_bytes_total", "The payload of the messages sent.", |it| {
        by_transport(it, |all| all.bytes)
    }),
    ("accesses_total", "Reads, writes and atomics started.", |it| {
        by_transport(it, |all| all.accesses)
    }),
    ("rail_bytes_total", "What each of several rails has carried.", by_rail),
    ("resumes_total", "Connections that broke, and were dialled again.", |it| one(it.resumes)),
    ("failures_total", "Operations that ended in an error.", |it| one(it.failures)),
    ("lost_peers_total", "Peers that were given up or never reached.", |it| one(it.lost_peers)),
    ("endpoints", "Open endpoints.", |it| one(it.endpoints.len() as u64)),
    ("peers", "Peers that are connected or being dialled.", |it| one(it.queues().peers)),
    ("operations", "Sends and accesses that have not ended.", |it| one(it.queues().operations)),
    ("posted_receives", "Receives that wait for a message.", |it| one(it.queues().posted)),
    ("unexpected_messages", "Messages that wait for a receive.", |it| one(it.queues().unexpected)),
    ("unexpected_bytes", "The bytes held for those.", |it| one(it.queues().unexpected_bytes)),
];

pub fn render(hosts: &[Host]) -> String {
    let (mut processes, mut copies) = (Vec::new(), HashMap::<_, u32>::new());
    for (host, process) in
        hosts.iter().flat_map(|it| it.processes.iter().map(|process| (&it.host, process)))
    {
        let mut labels = label("host", host) + &label("pid", &process.pid.to_string());
        labels += &label("command", &process.command);
        labels.extend(process.rank.map(|rank| label("rank", &rank.to_string())));
        // Two series with the same labels would spoil the whole scrape.
        let copy = *copies.entry(labels.clone()).and_modify(|copy| *copy += 1).or_insert(1);
        labels.extend((copy > 1).then(|| label("copy", &copy.to_string())));
        processes.push((labels.split_off(1), process));
    }
    let mut text = String::new();
    for (at, (name, help, samples)) in STATES.into_iter().chain(COUNTS).enumerate() {
        let sort = if name.ends_with("_total") { "counter" } else { "gauge" };
        let _ = writeln!(text, "# HELP selvedge_{name} {help}\n# TYPE selvedge_{name} {sort}");
        for (labels, process) in
            processes.iter().filter(|(_, it)| at < STATES.len() || is_whole(it))
        {
            for (more, value) in samples(process) {
                let _ = writeln!(text, "selvedge_{name}{{{labels}{more}}} {value}");
            }
        }
    }
    text
}
