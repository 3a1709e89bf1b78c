//! Reports as JSON: one array, with one short record on each line.
//!
//! A launcher mixes its tasks' lines, may put a label before each, and cuts long ones (Slurm at 1,024 bytes).
//! So every record names its report and its place there, and is found wherever it stands in the text. A
//! record's kind is the path of lists that leads to it, such as `processes.endpoints`, and it belongs to
//! the last record of the kind above.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::report::Host;

const FORMAT: u32 = 1;
const ROOT: &str = "host";

#[derive(Serialize, Deserialize)]
struct Record {
    record: String,
    /// The format, and a random number.
    selvedge_report: String,
    line: usize,
    lines: usize,
    #[serde(flatten)]
    fields: Map<String, Value>,
}

fn flatten(kind: &str, value: Value, records: &mut Vec<(String, Map<String, Value>)>) {
    let Value::Object(mut fields) = value else { return };
    let lists = fields.iter_mut().filter_map(|(name, field)| {
        let kind = if kind == ROOT { name.clone() } else { format!("{kind}.{name}") };
        Some((kind, std::mem::take(field.as_array_mut()?)))
    });
    let lists: Vec<_> = lists.collect();
    records.push((kind.into(), fields));
    for (kind, items) in lists {
        items.into_iter().for_each(|item| flatten(&kind, item, records));
    }
}

/// JSON lets through some characters that a terminal would act on.
fn line_of(record: &impl Serialize) -> Result<String> {
    let mut line = String::new();
    for character in serde_json::to_string(record)?.chars() {
        match selvedge_log::is_plain(character) {
            true => line.push(character),
            false => line += &format!("\\u{:04x}", u32::from(character)),
        }
    }
    Ok(line)
}

/// Prints `hosts`, and then `more` records that are no part of any report.
pub fn print(hosts: &[Host], more: &[impl Serialize]) -> Result<()> {
    let mut all = Vec::new();
    for host in hosts {
        let mut records = Vec::new();
        flatten(ROOT, serde_json::to_value(host)?, &mut records);
        let nonce = u64::from_ne_bytes(selvedge_process::random()?);
        let (id, lines) = (format!("{FORMAT}-{nonce:016x}"), records.len());
        for (line, (record, fields)) in (1..).zip(records) {
            all.push(line_of(&Record {
                record,
                selvedge_report: id.clone(),
                line,
                lines,
                fields,
            })?);
        }
    }
    more.iter().try_for_each(|record| line_of(record).map(|line| all.push(line)))?;
    // A write for each line, so that tasks which share a pipe or a file never cut into each other's.
    crate::print(b"[\n")?;
    for (line, number) in all.iter().zip(1..) {
        crate::say!("{line}{}", if number < all.len() { "," } else { "" });
    }
    Ok(crate::print(b"]\n")?)
}

fn assemble(records: BTreeMap<usize, Record>) -> Option<Value> {
    let mut records = records.into_values();
    let mut root = Value::Object(records.next().filter(|first| first.record == ROOT)?.fields);
    for Record { record, fields, .. } in records {
        let mut path = record.split('.');
        let (list, mut parent) = (path.next_back()?, &mut root);
        for step in path {
            parent = parent.get_mut(step)?.as_array_mut()?.last_mut()?;
        }
        parent.get_mut(list)?.as_array_mut()?.push(Value::Object(fields));
    }
    Some(root)
}

#[derive(Default)]
pub struct Merger {
    unfinished: BTreeMap<String, BTreeMap<usize, Record>>,
    /// The latest of each host.
    hosts: Vec<Host>,
}

impl Merger {
    /// The reports that have become whole since this was last called.
    pub fn take_hosts(&mut self) -> Vec<Host> {
        std::mem::take(&mut self.hosts)
    }

    pub fn read_file(&mut self, bytes: &[u8]) -> Result<()> {
        let is_wide =
            matches!(bytes, [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [0, _, 0, ..] | [_, 0, _, 0, ..]);
        ensure!(!is_wide, "it is UTF-16 or UTF-32; save it as UTF-8");
        let records = self.read(bytes)?;
        ensure!(
            records > 0,
            "it holds nothing that `selvedge why --json` or `selvedge top --json` printed"
        );
        Ok(())
    }

    /// Takes in the records in some text, and says how many there were.
    pub fn read(&mut self, bytes: &[u8]) -> Result<usize> {
        let (mut rest, mut records) = (bytes, 0);
        while let Some(start) = memchr::memchr(b'{', rest) {
            let mut stream = serde_json::Deserializer::from_slice(&rest[start..]).into_iter();
            let mut len = 1;
            if let Some(Ok(record)) = stream.next() {
                (len, records) = (stream.byte_offset(), records + 1);
                self.add(record)?;
            }
            rest = &rest[start + len..];
        }
        Ok(records)
    }

    fn add(&mut self, record: Record) -> Result<()> {
        let (id, lines) = (record.selvedge_report.clone(), record.lines);
        ensure!(
            id.starts_with(&format!("{FORMAT}-")),
            "a report is from another version of selvedge"
        );
        let records = self.unfinished.entry(id.clone()).or_default();
        records.insert(record.line, record);
        if records.len() < lines {
            return Ok(());
        }
        let tree = self.unfinished.remove(&id).and_then(assemble);
        let host = serde_json::from_value(tree.context("a report's records are out of place")?);
        let plainly = |error: serde_json::Error| anyhow!(selvedge_log::escaped(&error.to_string()));
        self.add_host(host.map_err(plainly).context("a report is damaged")?);
        Ok(())
    }

    /// A launcher may start several tasks on one host, and each may look at different processes.
    fn add_host(&mut self, mut host: Host) {
        let is_same = |it: &Host| it.is_same_as(&host);
        if let Some(mut other) = self.hosts.iter().position(is_same).map(|at| self.hosts.remove(at))
        {
            if other.unix_time_ms > host.unix_time_ms {
                std::mem::swap(&mut other, &mut host);
            }
            other
                .processes
                .retain(|it| host.processes.iter().all(|known| known.socket != it.socket));
            host.processes.append(&mut other.processes);
        }
        self.hosts.insert(self.hosts.partition_point(|it| it.host < host.host), host);
    }

    pub fn finish(self) -> Result<Vec<Host>> {
        let Some(records) = self.unfinished.values().next() else { return Ok(self.hosts) };
        let host = records.get(&1).and_then(|first| first.fields.get(ROOT)?.as_str());
        let lines = records.values().next().map_or(0, |record| record.lines);
        bail!(
            "the report of {} has only {} of its {lines} records; if the launcher cuts lines, \
             have each host write a file of its own",
            selvedge_log::escaped(host.unwrap_or("one host")),
            records.len()
        )
    }
}
