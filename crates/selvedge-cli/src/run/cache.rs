//! Keeps what a slow tool has said, for as long as the files that it read stay as they were.
//!
//! Nothing depends on it: an entry that is missing, damaged or cannot be written only costs the wait.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use xdg::BaseDirectories;

/// A file that is younger may change again without showing it, where times are coarse.
const SETTLED: Duration = Duration::from_secs(2);

/// A file's number, length and times of change, or `None` if it is absent.
type Stamp = Option<(u64, u64, [i64; 4])>;

#[derive(Serialize, Deserialize)]
struct Entry<T> {
    /// All else that the answer depends on.
    question: Vec<String>,
    inputs: Vec<(PathBuf, Stamp)>,
    answer: T,
}

fn stamp(path: &Path) -> Stamp {
    let it = path.metadata().ok()?;
    Some((it.ino(), it.len(), [it.mtime(), it.mtime_nsec(), it.ctime(), it.ctime_nsec()]))
}

/// What `tool` answers to `question`. If that is not known, `ask` gives it with the files that it depends on, or
/// none if it is not to be kept.
pub fn remembered<T: Serialize + DeserializeOwned>(
    tool: &Path,
    mut question: Vec<String>,
    ask: impl FnOnce() -> Option<(T, Vec<PathBuf>)>,
) -> Option<T> {
    question.push(env!("CARGO_PKG_VERSION").into());
    let name = format!("{:.16x}.json", Sha256::digest(tool.as_os_str().as_encoded_bytes()));
    let home = std::env::home_dir().filter(|home| home.is_dir());
    let place =
        home.and_then(|_| BaseDirectories::with_prefix("selvedge").place_cache_file(name).ok());
    let kept = place.as_ref().and_then(|it| serde_json::from_slice(&std::fs::read(it).ok()?).ok());
    let is_fresh = |entry: &Entry<T>| {
        entry.question == question && entry.inputs.iter().all(|(path, then)| stamp(path) == *then)
    };
    if let Some(entry) = kept.filter(is_fresh) {
        return Some(entry.answer);
    }
    let settled = SystemTime::now() - SETTLED;
    let (answer, paths) = ask()?;
    let paths = paths.iter().map(PathBuf::as_path).chain([tool]);
    let entry =
        Entry { question, inputs: paths.map(|it| (it.into(), stamp(it))).collect(), answer };
    let is_young =
        |path: &Path| path.metadata().and_then(|it| it.modified()).is_ok_and(|at| at > settled);
    if entry.inputs.len() > 1 && !entry.inputs.iter().any(|(path, _)| is_young(path)) {
        place.and_then(|place| store(&place, &entry));
    }
    Some(entry.answer)
}

/// Every rank of a job may be doing so at once.
fn store(place: &Path, entry: &impl Serialize) -> Option<File> {
    let draft = tempfile::NamedTempFile::new_in(place.parent()?).ok()?;
    std::fs::write(&draft, serde_json::to_vec(entry).ok()?).ok()?;
    draft.persist(place).ok()
}
