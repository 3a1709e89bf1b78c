//! Environment variables that are misspelt or have no effect.

use anyhow::Result;

use super::{Finding, Status};
use crate::fabric::Library;

const CHECK: &str = "variables";
const UNKNOWN: &str = "Selvedge has no such variable; docs/variables.md lists them.";
const FOREIGN: &str = "Only another libfabric reads it, and Selvedge does not need it.";

/// The known name that `word` is most likely a slip for.
pub fn nearest<'a>(word: &str, known: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let distances =
        known.map(|name| (strsim::damerau_levenshtein(&word.to_uppercase(), name), name));
    distances.min().filter(|(distance, _)| *distance <= 2 + word.len() / 12).map(|(_, name)| name)
}

pub fn check(library: &Library) -> Result<Vec<Finding>> {
    let known = library.variables()?;
    let names = std::env::vars_os().map(|(name, _)| name.to_string_lossy().into_owned());
    let (mut read, mut findings) = (Vec::new(), Vec::new());
    for name in std::collections::BTreeSet::from_iter(names) {
        let near = nearest(&name, known.iter().map(String::as_str));
        let unread = Status::Warning.of(CHECK, format!("{name} has no effect"));
        match near {
            Some(near) if near == name => read.push(name),
            Some(near) => findings.push(unread.advise(format!("Did you mean {near}?"))),
            None if name.starts_with("SELVEDGE_") => findings.push(unread.advise(UNKNOWN)),
            None if name.starts_with("FI_") => findings.push(unread.advise(FOREIGN)),
            None => {}
        }
    }
    // Values stay out of the report, since one of them is a secret.
    let names = read.join(", ");
    let detail = if read.is_empty() { "none in effect" } else { &format!("in effect: {names}") };
    findings.insert(0, Status::Ok.of(CHECK, detail));
    Ok(findings)
}
