//! A file that one user's processes find by name, and that the kernel frees with the last of them.
//!
//! The file is a `memfd`. Each process that has it locks one byte of the directory `/dev/shm`, whose
//! offset spells the name's hash and the process's id. A newcomer asks for a lock in the name's
//! range, and opens the file through that process's entry in `/proc`.

use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::fs::{self, FlockOperation, MemfdFlags};
use selvedge_ffi::*;
use selvedge_process::Descriptor;

use super::range_lock;
use crate::boundary::{Code, Result, require};

const BOARD: &str = "/dev/shm";
const PID_BITS: u32 = 22;
/// How long another process may be in the middle of opening a file, or of exiting.
const PATIENCE: Duration = Duration::from_secs(5);

/// The file, and the notice that lets other processes find it through this one.
pub fn open(user: u32, name: &str, may_create: bool) -> Result<(Descriptor, Descriptor)> {
    let mut hasher = DefaultHasher::new();
    (user, name).hash(&mut hasher);
    let label = format!("selvedge-av-{:016x}", hasher.finish());
    let range = (hasher.finish() >> (PID_BITS + 1) << PID_BITS) as i64;
    let board = Descriptor::open(|| File::open(BOARD).map(OwnedFd::from))?;
    // The whole directory is locked so that two newcomers do not both create the file.
    patiently(|| Ok(fs::flock(&board, FlockOperation::NonBlockingLockExclusive)?))?;
    let file = patiently(|| match range_lock::find(&board, range, 1 << PID_BITS)? {
        Some(offset) => open_from(offset - range, &label).map(Some),
        None => Ok(None),
    });
    let file = match file {
        Ok(Some(file)) => file,
        Ok(None) if !may_create => return Err(Code(FI_ENOENT)),
        Ok(None) => Descriptor::open(|| fs::memfd_create(&label, MemfdFlags::CLOEXEC))?,
        Err(Code(FI_EAGAIN)) => {
            log::warn!(
                "cannot reach the process that has the address vector {name} through /proc; \
                 set SELVEDGE_SHM_DIR to share it by a file"
            );
            return Err(Code(FI_EACCES));
        }
        Err(code) => return Err(code),
    };
    require(fs::fstat(&file)?.st_uid == user, FI_EACCES)?;
    range_lock::share(&board, range + i64::from(std::process::id()))?;
    fs::flock(&board, FlockOperation::Unlock)?;
    Ok((file, board))
}

/// Repeats an attempt that gives `FI_EAGAIN`, for a while.
fn patiently<T>(attempt: impl Fn() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    loop {
        match attempt() {
            Err(Code(FI_EAGAIN)) if start.elapsed() < PATIENCE => {
                std::thread::sleep(start.elapsed() / 8 + Duration::from_micros(100));
            }
            outcome => return outcome,
        }
    }
}

/// Gives `FI_EAGAIN` if the process does not show the file, as when it is closing it.
fn open_from(pid: i64, label: &str) -> Result<Descriptor> {
    let target = PathBuf::from(format!("/memfd:{label} (deleted)"));
    let is_the_file = |link: &Path| std::fs::read_link(link).is_ok_and(|found| found == target);
    let attempt = || {
        let mut links = std::fs::read_dir(format!("/proc/{pid}/fd"))?.flatten().map(|e| e.path());
        let link = links.find(|link| is_the_file(link)).ok_or(io::ErrorKind::NotFound)?;
        // The number may pass to another file at any moment, so it is pinned and looked at again.
        let pin =
            Descriptor::open(|| fs::open(&link, fs::OFlags::PATH | fs::OFlags::CLOEXEC, 0.into()))?;
        let pinned = PathBuf::from(format!("/proc/thread-self/fd/{}", pin.as_raw_fd()));
        if !is_the_file(&pinned) {
            return Err(io::ErrorKind::NotFound.into());
        }
        Descriptor::open(|| File::options().read(true).write(true).open(pinned).map(OwnedFd::from))
    };
    attempt().map_err(|error| match error.raw_os_error() {
        Some(code @ (libc::EMFILE | libc::ENFILE | libc::ENOMEM)) => Code(code),
        _ => Code(FI_EAGAIN),
    })
}
