//! Asks the system which files a command names, and which libraries they would load.

use std::env;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::library::NAME;
use crate::run::Settings;

/// The parts of a value such as that of `PATH`.
pub fn parts(value: Option<&OsStr>) -> Vec<OsString> {
    let value = value.filter(|value| !value.is_empty());
    value.iter().flat_map(env::split_paths).map(PathBuf::into_os_string).collect()
}

/// The file that a shell would run for this word.
pub fn find_program(word: &OsStr) -> Option<PathBuf> {
    if word.as_encoded_bytes().contains(&b'/') {
        return Path::new(word).canonicalize().ok();
    }
    let folders = parts(env::var_os("PATH").as_deref());
    let mut places = folders.into_iter().map(|folder| Path::new(&folder).join(word));
    places.find(|place| place.is_file())?.canonicalize().ok()
}

/// The same, or else a file of that name in the working directory.
pub fn find_file(word: &OsStr) -> Option<PathBuf> {
    find_program(word).or_else(|| Path::new(word).canonicalize().ok())
}

/// A library by the name that asks for it, and its file if the loader finds one.
pub struct Needed {
    pub name: String,
    pub path: Option<PathBuf>,
}

/// What the loader would map for an executable or a library, with `settings` in the environment.
pub fn libraries(file: &Path, settings: &Settings) -> Result<Vec<Needed>> {
    trace(Command::new("ldd").arg(file).envs(settings)).context("cannot run ldd")
}

/// The libfabric that a program with no search path of its own would load, with `settings`.
pub fn default_libfabric(settings: &Settings) -> Option<PathBuf> {
    let tracing = [("LD_TRACE_LOADED_OBJECTS", "1"), ("LD_PRELOAD", NAME)];
    let mut command = Command::new(env::current_exe().ok()?);
    libfabric_among(&trace(command.envs(settings).envs(tracing)).ok()?)
}

pub fn libfabric_among(libraries: &[Needed]) -> Option<PathBuf> {
    libraries.iter().find(|library| library.name == NAME)?.path.clone()
}

/// Reads lines of the forms "NAME => PATH (ADDRESS)", "PATH (ADDRESS)" and "NAME => not found".
fn trace(command: &mut Command) -> Result<Vec<Needed>> {
    let listing = command.env("LC_ALL", "C").output()?.stdout;
    let needed = |line: &str| {
        let line = line.strip_prefix('\t')?;
        if let Some(name) = line.strip_suffix(" => not found") {
            return Some(Needed { name: name.into(), path: None });
        }
        let (line, _) = line.rsplit_once(" (0x")?;
        let (name, path) = line.split_once(" => ").unwrap_or((line, line));
        path.contains('/').then(|| Needed { name: name.into(), path: Some(path.into()) })
    };
    Ok(String::from_utf8_lossy(&listing).lines().filter_map(needed).collect())
}
