//! Locks on single bytes of an open file. The kernel frees those of a process that dies.

use std::os::fd::AsRawFd;

use selvedge_ffi::FI_EINTR;
use selvedge_process::Descriptor;

use crate::boundary::{Code, Result};

/// Waits until nobody else holds the byte.
pub fn take(file: &Descriptor, byte: i64) -> Result {
    control(file, libc::F_OFD_SETLKW, libc::F_WRLCK, byte, 1).map(drop)
}

/// Takes the byte unless someone else holds it.
pub fn try_take(file: &Descriptor, byte: i64) -> bool {
    control(file, libc::F_OFD_SETLK, libc::F_WRLCK, byte, 1).is_ok()
}

/// Holds the byte together with others.
pub fn share(file: &Descriptor, byte: i64) -> Result {
    control(file, libc::F_OFD_SETLKW, libc::F_RDLCK, byte, 1).map(drop)
}

pub fn release(file: &Descriptor, byte: i64) -> Result {
    control(file, libc::F_OFD_SETLK, libc::F_UNLCK, byte, 1).map(drop)
}

/// Where some lock that another opener holds in the range starts.
pub fn find(file: &Descriptor, start: i64, len: i64) -> Result<Option<i64>> {
    let found = control(file, libc::F_OFD_GETLK, libc::F_WRLCK, start, len)?;
    Ok((i32::from(found.l_type) != libc::F_UNLCK).then_some(found.l_start))
}

fn control(
    file: &Descriptor,
    command: i32,
    kind: i32,
    start: i64,
    len: i64,
) -> Result<libc::flock> {
    let mut range = libc::flock {
        l_type: kind as _,
        l_whence: libc::SEEK_SET as _,
        l_start: start,
        l_len: len,
        l_pid: 0,
    };
    // SAFETY: each of these commands takes one `flock`.
    while unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut range) } != 0 {
        let code = Code::from(std::io::Error::last_os_error());
        if code != Code(FI_EINTR) {
            return Err(code);
        }
    }
    Ok(range)
}
