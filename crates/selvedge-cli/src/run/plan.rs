//! The environment that the command will get.
//!
//! One `run` can be inside another, and Open MPI's ranks each pass through [`super::agent`]. The inner
//! one knows more, so it takes back what the outer one suggested and decides again.

use std::collections::{BTreeMap, BTreeSet};
use std::env;
use std::ffi::{OsStr, OsString};

use serde::{Deserialize, Serialize};

use super::ompi_info::Answer;

/// Open MPI's launcher hands every `OMPI_` variable to every host, and puts only those that start with
/// `OMPI_MCA_` on a command line.
const RECORD: &str = "OMPI_SELVEDGE_RECORD";

/// Where launchers put a rank's number.
const RANK_VARIABLES: [&str; 5] =
    ["OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "PALS_RANKID", "SLURM_PROCID"];

/// What a `run` leaves for those inside it. It holds no secret.
#[derive(Default, Serialize, Deserialize)]
struct Record {
    /// Each variable that it set, with its value and the one before.
    suggested: BTreeMap<String, (String, Option<String>)>,
    said: BTreeSet<String>,
    answer: Option<Answer>,
}

pub struct Plan {
    variables: BTreeMap<OsString, OsString>,
    record: Record,
}

impl Plan {
    /// This process's environment, as its user made it.
    pub fn inherit() -> Self {
        let mut variables: BTreeMap<_, _> = env::vars_os().collect();
        let record = variables.remove(OsStr::new(RECORD));
        let record = record.and_then(|text| serde_json::from_slice(text.as_encoded_bytes()).ok());
        let mut plan = Self { variables, record: record.unwrap_or_default() };
        for (name, (suggested, before)) in std::mem::take(&mut plan.record.suggested) {
            if plan.get(&name).is_some_and(|value| *value == *suggested) {
                match before {
                    Some(before) => plan.set(&name, before),
                    None => plan.remove(&name),
                }
            }
        }
        plan
    }

    pub fn get(&self, name: &str) -> Option<&OsStr> {
        self.variables.get(OsStr::new(name)).map(OsString::as_os_str)
    }

    /// The variable's value, unless it is unset or blank.
    pub fn text(&self, name: &str) -> Option<String> {
        Some(self.get(name)?.to_string_lossy().trim().to_owned()).filter(|text| !text.is_empty())
    }

    pub fn variables(&self) -> impl Iterator<Item = (&OsString, &OsString)> {
        self.variables.iter()
    }

    /// The variable as its user made it.
    pub fn original(&self, name: &str) -> Option<&OsStr> {
        match self.record.suggested.get(name) {
            Some((_, before)) => before.as_deref().map(OsStr::new),
            None => self.get(name),
        }
    }

    /// Sets a variable as if the user had. `--dry-run` does not show it.
    pub fn set(&mut self, name: &str, value: impl Into<OsString>) {
        self.variables.insert(name.into(), value.into());
    }

    pub fn remove(&mut self, name: &str) {
        self.variables.remove(OsStr::new(name));
    }

    /// Sets a variable that is no secret, and that an inner `run` may take back.
    pub fn suggest(&mut self, name: &str, value: impl Into<OsString>) {
        let (value, text) = (value.into(), |value: &OsStr| value.to_string_lossy().into_owned());
        let entry = (text(&value), self.original(name).map(text));
        self.record.suggested.insert(name.into(), entry);
        self.set(name, value);
    }

    /// Makes a suggestion one that an inner `run` keeps.
    pub fn keep(&mut self, name: &str) {
        let suggestion = self.record.suggested.entry(name.into());
        suggestion.and_modify(|(value, before)| *before = Some(value.clone()));
    }

    pub fn shown(&self) -> impl Iterator<Item = (&str, &OsStr)> {
        self.record.suggested.keys().filter_map(|name| Some((&**name, self.get(name)?)))
    }

    /// Tells the user something, once for the whole job.
    pub fn say(&mut self, line: String) {
        let rank = RANK_VARIABLES.iter().find_map(|name| self.text(name));
        if rank.is_none_or(|rank| rank == "0") && !self.record.said.contains(&line) {
            eprintln!("selvedge: {line}");
            self.record.said.insert(line);
        }
    }

    /// What Open MPI last answered, so that each rank need not ask again.
    pub fn answer(&mut self) -> &mut Option<Answer> {
        &mut self.record.answer
    }

    pub fn into_environment(mut self) -> BTreeMap<OsString, OsString> {
        self.set(RECORD, serde_json::to_string(&self.record).unwrap_or_default());
        self.variables
    }
}
