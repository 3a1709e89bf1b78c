//! Asks an Open MPI how it was built and what its parameter files say.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde::{Deserialize, Serialize};

use super::cache;
use super::plan::Plan;

/// The site's file, whose settings are what has to be overridden: Debian's turns libfabric off.
const SITE_FILE: &str = "/openmpi-mca-params.conf:";

/// The parameters that [`super::open_mpi`] reads start with one of these.
const OF_INTEREST: [&str; 8] =
    ["pml", "mtl", "btl", "osc", "smsc", "mpi_ft_", "opal_common_ofi_", "orte_fork_agent"];

/// The variables that say which Open MPI answers, and from which files, start with one of these.
const STEERING: [&str; 5] = ["OMPI_MCA_mca_", "OPAL_", "HOME=", "PATH=", "LD_"];

#[derive(Clone, Serialize, Deserialize)]
pub struct Answer {
    /// The tool, and the variables that chose its files.
    asked: (PathBuf, Vec<String>),
    pub version: [u32; 3],
    /// It was configured with `--enable-debug`, which changes its structures.
    pub is_debug: bool,
    /// Which of `btl` and `mtl` have an `ofi` component.
    pub has_ofi: Vec<String>,
    /// What the user's files set, what the site does not let them change, and the site's interfaces.
    pub chosen: BTreeMap<String, String>,
}

/// `None` if the tool does not work here.
pub fn ask(tool: &Path, plan: &mut Plan) -> Option<Answer> {
    let variables = plan.variables().map(|(name, value)| (name.to_string_lossy(), value));
    let files = variables
        .filter(|(name, _)| name.starts_with("OMPI_MCA_mca_") && name.contains("_file"))
        .map(|(name, value)| format!("{name}={}", value.display()));
    let asked = (tool.to_owned(), files.collect());
    if plan.answer().as_ref().is_none_or(|earlier| earlier.asked != asked) {
        // A variable would hide what a file says, and may be gone from a rank.
        let hides = |name: &str| name.strip_prefix("OMPI_MCA_").is_some_and(is_of_interest);
        let environment = plan.variables().filter(|(name, _)| !hides(&name.to_string_lossy()));
        let mut command = Command::new(tool);
        command.args(["--all", "--parsable"]).env_clear().envs(environment).stdin(Stdio::null());
        let question =
            plan.variables().map(|(name, it)| format!("{}={}", name.display(), it.display()));
        let question = question.filter(|it| STEERING.iter().any(|start| it.starts_with(start)));
        *plan.answer() = cache::remembered(tool, question.collect(), || {
            let listing = String::from_utf8_lossy(&command.output().ok()?.stdout).into_owned();
            Some((read(asked, &listing)?, inputs(&listing).unwrap_or_default()))
        });
    }
    plan.answer().clone()
}

fn is_of_interest(parameter: &str) -> bool {
    OF_INTEREST.iter().any(|start| parameter.starts_with(start))
}

fn read(asked: (PathBuf, Vec<String>), listing: &str) -> Option<Answer> {
    let (mut version, mut has_ofi, mut chosen, mut value) = (None, Vec::new(), BTreeMap::new(), "");
    for line in listing.lines() {
        match Vec::from_iter(line.splitn(7, ':'))[..] {
            ["ompi", "version", "full", full] => {
                let mut numbers = full.split(|c: char| !c.is_ascii_digit()).flat_map(str::parse);
                version = Some([(); 3].map(|()| numbers.next().unwrap_or(0)));
            }
            ["mca", framework, "ofi", "version", ..] => has_ofi.push(framework.into()),
            ["mca", _, _, "param", _, "value", text] => value = text.trim_matches('"'),
            ["mca", _, _, "param", name, "source", source] => {
                let is_overridden = source.contains(SITE_FILE) && !name.starts_with("btl_tcp_if_");
                let is_from_file = source.contains("file (") && !is_overridden;
                if is_of_interest(name) && (is_from_file || source.contains("override")) {
                    chosen.insert(name.into(), value.into());
                }
            }
            _ => {}
        }
    }
    has_ofi.dedup();
    let is_debug = listing.contains("option:debug:yes");
    Some(Answer { asked, version: version?, is_debug, has_ofi, chosen })
}

/// The files and folders that a listing comes from, unless some are searched for.
fn inputs(listing: &str) -> Option<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for line in listing.lines() {
        match Vec::from_iter(line.splitn(7, ':'))[..] {
            ["path", "libdir", folder] => paths.push(folder),
            ["mca", "mca", "base", "param", name, "value", text] if !text.is_empty() => {
                match name {
                    "mca_base_param_files"
                    | "mca_base_override_param_file"
                    | "mca_base_component_path" => {
                        paths.extend(text.trim_matches('"').split([',', ':']));
                    }
                    "mca_base_param_file_prefix" | "mca_base_envar_file_prefix" => return None,
                    _ => {}
                }
            }
            _ => {}
        }
    }
    Some(paths.into_iter().map(PathBuf::from).collect())
}
