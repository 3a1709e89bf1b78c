//! What Open MPI 4 and 5 need in order to use libfabric, on every host of a job.

use std::env;
use std::ffi::{OsStr, OsString};
use std::path::Path;

use super::Settings;
use crate::loader::find_program;

const FORWARDED: &str = "mca_base_env_list";

/// The user's own value for a parameter, from the environment or from their parameter files.
///
/// The command line needs no look, since it outranks the environment. The site's file gets none, since
/// its settings are what has to be overridden: Debian's turns libfabric off.
fn chosen(parameter: &str) -> Option<String> {
    let variable = |name| env::var(format!("OMPI_MCA_{name}")).ok();
    variable(parameter).or_else(|| {
        let files = variable("mca_base_param_files")
            .or_else(|| Some(env::var("HOME").ok()? + "/.openmpi/mca-params.conf"))?;
        let mut contents = files.split([':', ',']).filter_map(|file| std::fs::read(file).ok());
        contents.find_map(|bytes| {
            let text = String::from_utf8_lossy(&bytes);
            let mut pairs = text.lines().filter_map(assignment);
            pairs.rfind(|(name, _)| *name == parameter).map(|(_, value)| value.into())
        })
    })
}

/// A parameter file's `NAME = VALUE`, or its `--mca NAME VALUE`.
fn assignment(line: &str) -> Option<(&str, &str)> {
    let line = line.split('#').next()?.trim();
    let (name, value) = match line.split_once(char::is_whitespace) {
        Some(("--mca" | "-mca", rest)) => rest.trim_start().split_once(char::is_whitespace)?,
        _ => line.split_once('=')?,
    };
    Some((name.trim(), value.trim().trim_matches(['"', '\''])))
}

pub fn choose_libfabric(settings: &mut Settings) {
    let mut suggest = |parameter: &str, value: &str| {
        if chosen(parameter).is_none() {
            settings.insert(format!("OMPI_MCA_{parameter}"), value.into());
        }
    };
    // Naming the components makes a job stop, and not fall back in silence, if libfabric is unusable.
    if chosen("mtl").is_none_or(|list| list.starts_with('^') != list.contains("ofi")) {
        suggest("pml", "cm");
    }
    suggest("mtl", "ofi");
    // One-sided calls go through a btl.
    suggest("btl", "^uct,openib,usnic");
    suggest("osc", "^ucx");
    // Below that of the shared-memory component. Version 4.1 otherwise uses the btl for a window that it
    // allocated on one host, and crashes in compare-and-swap for want of a registration.
    suggest("osc_rdma_priority", "90");

    // Open MPI refuses tcp and shm unless they are on its list.
    let filters = [
        "opal_common_ofi_provider_exclude",
        "mtl_ofi_provider_include",
        "mtl_ofi_provider_exclude",
    ];
    if let Ok(providers) = env::var("FI_PROVIDER")
        && !providers.is_empty()
        && filters.iter().all(|filter| chosen(filter).is_none())
    {
        match providers.strip_prefix('^') {
            Some(unwanted) => suggest("opal_common_ofi_provider_exclude", unwanted),
            None => suggest("opal_common_ofi_provider_include", &providers),
        }
    }
}

fn is_launcher(word: &OsStr) -> bool {
    let stem = Path::new(word).file_stem().unwrap_or_default();
    ["mpirun", "mpiexec", "orterun", "oshrun"].iter().any(|known| stem == *known)
        && find_program(word).is_some_and(|file| {
            // Debian keeps MPICH's launchers in the same folder.
            let of_mpich =
                file.extension().is_some_and(|kind| kind == "hydra" || kind == "gforker");
            !of_mpich && file.with_file_name("ompi_info").exists()
        })
}

/// Makes Open MPI's launcher hand the library and its variables to other hosts. Left alone, it hands
/// on only those that start with `OMPI_`.
pub fn forward(command: &mut Vec<OsString>, settings: &mut Settings) {
    if !command.first().is_some_and(|program| is_launcher(program)) {
        return;
    }
    let ours = env::vars_os()
        .filter_map(|(name, _)| name.into_string().ok())
        .chain(settings.keys().cloned());
    let mut names: Vec<String> =
        ours.filter(|name| name.starts_with("SELVEDGE_") || name.starts_with("FI_")).collect();
    names.extend(["LD_PRELOAD".into(), "LD_LIBRARY_PATH".into()]);
    names.retain(|name| {
        let exports = |pair: &[OsString]| {
            pair[0] == "-x" && pair[1].to_string_lossy().split('=').next() == Some(name)
        };
        !command.windows(2).any(exports)
    });

    // The launcher refuses -x beside a list in a parameter, so an existing list is extended.
    let separator = chosen("mca_base_env_list_delimiter").unwrap_or(";".into());
    let extended = |list: &str| -> OsString {
        let listed =
            |name: &str| list.split(&separator).any(|item| item.split('=').next() == Some(name));
        let added = names.iter().map(String::as_str).filter(|name| !listed(name));
        added.chain([list]).collect::<Vec<_>>().join(&separator).into()
    };
    if let Some(at) = command.windows(2).position(|pair| pair[0] == FORWARDED) {
        command[at + 1] = extended(&command[at + 1].to_string_lossy());
    } else if let Some(list) = chosen(FORWARDED) {
        settings.insert(format!("OMPI_MCA_{FORWARDED}"), extended(&list));
    } else {
        // A colon starts another program of the same job, which has its own options.
        let exports = names.iter().flat_map(|name| ["-x".into(), OsString::from(name)]);
        for (at, word) in std::mem::take(command).into_iter().enumerate() {
            let starts_program = at == 0 || word == ":";
            command.push(word);
            if starts_program {
                command.extend(exports.clone());
            }
        }
    }
}
