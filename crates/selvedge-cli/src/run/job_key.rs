//! The secret that closes a user's MPI jobs to other users.
//!
//! It is kept in a file, so that the user's separate jobs share it, and so do ranks that each start
//! under a `run` of their own. Around a launcher it travels in the environment, and needs no shared home.

use std::ffi::OsString;
use std::fs::{DirBuilder, File};
use std::io::{self, ErrorKind, Read, Write};
use std::ops::RangeInclusive;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::plan::Plan;
use super::quoted;

const VARIABLE: &str = "SELVEDGE_JOB_KEY";

/// The longest is the most that an endpoint's `auth_key` takes.
const LENGTHS: RangeInclusive<usize> = 16..=256;

/// The key that a rank under `run` would have here, and where it comes from.
pub fn in_force() -> Result<(&'static str, OsString)> {
    let mut plan = Plan::inherit();
    let given = |name| Some((name, plan.get(name).filter(|key| !key.is_empty())?.to_owned()));
    if let Some(given) = given("SELVEDGE_AUTH_KEY").or_else(|| given(VARIABLE)) {
        return Ok(given);
    }
    provide(&mut plan)?;
    Ok(("its job-key file", plan.get(VARIABLE).unwrap_or_default().to_owned()))
}

pub(super) fn provide(plan: &mut Plan) -> Result<()> {
    let is_set = |name| plan.get(name).is_some_and(|key| !key.is_empty());
    if is_set("SELVEDGE_AUTH_KEY") || is_set(VARIABLE) {
        return Ok(());
    }
    let user = rustix::process::geteuid().as_raw();
    // No XDG variable moves it, since a login shell and a batch job must agree on the place.
    let home = std::env::home_dir().filter(|home| home.is_absolute() && home.is_dir());
    let in_home = home.map(|home| home.join(".config/selvedge/job-key"));
    // In the temporary folder another user may have left a link or a pipe.
    let in_temporary = format!("/tmp/selvedge-{user}-job-key").into();
    let places = in_home.map(|path| (path, 0)).into_iter();
    let places = places.chain([(in_temporary, libc::O_NOFOLLOW | libc::O_NONBLOCK)]);
    let is_ours = |file: &File| file.metadata().is_ok_and(|found| found.uid() == user);
    let mut files =
        places.filter_map(|(path, flags)| Some((open(&path, flags).ok().filter(is_ours)?, path)));
    let key = match files.next() {
        Some((file, path)) => read(file).with_context(|| format!("cannot use {}", quoted(path)))?,
        None => fresh()?,
    };
    plan.set(VARIABLE, key);
    Ok(())
}

fn fresh() -> io::Result<String> {
    Ok(selvedge_process::random::<32>()?.map(|byte| format!("{byte:02x}")).concat())
}

/// Makes the file if need be. Every rank of a job may be doing so at once, on any host.
fn open(path: &Path, flags: i32) -> io::Result<File> {
    let existing = || File::options().read(true).custom_flags(flags).open(path);
    match existing() {
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        found => return found,
    }
    let folder = path.parent().unwrap_or(path);
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let mut draft = tempfile::NamedTempFile::new_in(folder)?;
    writeln!(draft, "{}", fresh()?)?;
    draft.as_file().sync_all()?;
    // Whoever was first has won.
    let _ = draft.persist_noclobber(path);
    existing()
}

fn read(file: File) -> Result<String> {
    ensure!(
        file.metadata()?.mode() & 0o077 == 0,
        "other users have access to it; delete it to get a new key, or `chmod 600` it"
    );
    let mut bytes = Vec::new();
    file.take(4096).read_to_end(&mut bytes)?;
    let key = str::from_utf8(&bytes).unwrap_or_default().trim_start_matches('\u{feff}').trim();
    let (least, most) = LENGTHS.into_inner();
    ensure!(
        LENGTHS.contains(&key.len()) && !key.contains(char::is_control),
        "a key is one line of {least} to {most} bytes in UTF-8; delete the file to get a new one"
    );
    Ok(key.into())
}
