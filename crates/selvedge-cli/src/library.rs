//! Finds the `libfabric.so.1` and the plug-in that belong to this command.

use std::hash::{DefaultHasher, Hasher};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf, absolute};
use std::{env, fs};

use anyhow::{Context, Result, ensure};

pub const NAME: &str = "libfabric.so.1";
const PLUGIN: &str = "libselvedge-fi.so";

/// The loader splits a list at the first three. Open MPI puts its settings in double quotes for a shell.
const SPECIAL: [char; 8] = [' ', ':', ';', '"', '$', '`', '\\', '\n'];

/// Empty unless `build.rs` built the library.
static CARRIED: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libfabric.so"));
static CARRIED_PLUGIN: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libselvedge_plugin.so"));

/// The absolute path of the library: the chosen one, the one that this command carries, or the one
/// that was built or installed beside it.
pub fn locate(chosen: Option<&Path>) -> Result<PathBuf> {
    if let Some(chosen) = chosen {
        return named(chosen);
    }
    let command = env::current_exe().context("cannot find this command's own file")?;
    let beside = command.with_file_name(NAME);
    if !CARRIED.is_empty() {
        return if holds(&beside, CARRIED) { Ok(beside) } else { unpack(NAME, CARRIED) };
    }
    let prefix = command.ancestors().nth(2).unwrap_or(Path::new("/"));
    // Cargo alone leaves the library without its version number.
    let places =
        [beside, prefix.join("lib/selvedge").join(NAME), command.with_file_name("libfabric.so")];
    let [first, second] = [0, 1].map(|index| places[index].display());
    places.iter().find(|place| place.is_file()).cloned().with_context(|| {
        format!(
            "there is neither {first} nor {second}; run `make`, or name the library with --library"
        )
    })
}

/// The folder that holds the plug-in which goes with that library.
pub fn plugin_folder(chosen: Option<&Path>) -> Result<PathBuf> {
    let mut plugin = match chosen.is_none() && !CARRIED_PLUGIN.is_empty() {
        true => unpack(PLUGIN, CARRIED_PLUGIN)?,
        false => locate(chosen)?.with_file_name(PLUGIN),
    };
    ensure!(plugin.is_file(), "there is no {}; run `make`", plugin.display());
    plugin.pop();
    Ok(plugin)
}

/// The library that a user named by its file or its folder.
pub fn named(path: &Path) -> Result<PathBuf> {
    let file = if path.is_dir() { path.join(NAME) } else { path.to_owned() };
    ensure!(file.is_file(), "there is no library at {}", file.display());
    Ok(absolute(file)?)
}

/// A path to the same file that `LD_PRELOAD` or a launcher's setting can hold: both are split at spaces.
/// Any copy that this takes is called `name`.
pub fn plain_path(file: &Path, name: &str) -> Result<PathBuf> {
    let usable = |path: &Path| !path.to_string_lossy().contains(SPECIAL);
    if usable(file) {
        return Ok(file.to_owned());
    }
    let copy = unpack(name, &fs::read(file)?)?;
    const ADVICE: &str = "set XDG_CACHE_HOME to a path without spaces or punctuation";
    ensure!(usable(&copy), "cannot use {}; {ADVICE}", copy.display());
    Ok(copy)
}

fn holds(file: &Path, bytes: &[u8]) -> bool {
    fs::read(file).is_ok_and(|found| found == bytes)
}

/// Keeps a file of code in the user's cache, which a cluster's hosts usually share, or else in the
/// temporary folder.
fn unpack(name: &str, bytes: &[u8]) -> Result<PathBuf> {
    let folder = |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let user = rustix::process::geteuid().as_raw();
    let cache = folder("XDG_CACHE_HOME").or_else(|| Some(folder("HOME")?.join(".cache")));
    let cached = cache.and_then(|cache| unpack_in(&cache.join("selvedge"), user, name, bytes).ok());
    let temporary = env::temp_dir().join(format!("selvedge-{user}"));
    cached
        .map_or_else(|| unpack_in(&temporary, user, name, bytes), Ok)
        .context("cannot unpack the library; set XDG_CACHE_HOME to a folder that you can write in")
}

fn unpack_in(cache: &Path, user: u32, name: &str, bytes: &[u8]) -> Result<PathBuf> {
    let mut hasher = DefaultHasher::new();
    hasher.write(bytes);
    let folder = cache.join(format!("{}-{:016x}", env!("CARGO_PKG_VERSION"), hasher.finish()));
    let create = |path| fs::DirBuilder::new().recursive(true).mode(0o700).create(path);
    create(cache)?;
    // Code is loaded from here, so nobody else may be able to change it.
    let (entry, target) = (fs::symlink_metadata(cache)?, fs::metadata(cache)?);
    let is_ours = entry.uid() == user && target.uid() == user && target.mode() & 0o022 == 0;
    ensure!(is_ours, "{} is not yours alone", cache.display());
    create(&folder)?;

    let library = folder.join(name);
    if !holds(&library, bytes) {
        // Every rank of a job may be doing this at once, on any host.
        let mut draft = tempfile::NamedTempFile::new_in(&folder)?;
        draft.write_all(bytes)?;
        draft.as_file().set_permissions(fs::Permissions::from_mode(0o700))?;
        // A sound copy is never replaced, since another host may have mapped it.
        if let Err(refused) = draft.into_temp_path().persist_noclobber(&library)
            && !holds(&library, bytes)
        {
            refused.path.persist(&library)?;
        }
    }
    Ok(library)
}
