//! Locks on single bytes of an open file. The kernel frees those of a process that dies.

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use selvedge_process::Descriptor;

use crate::boundary::{Code, Result};

/// Waits until nobody else holds the byte.
pub fn take(file: &Descriptor, byte: i64) -> Result {
    change(file, libc::F_WRLCK, byte)
}

/// Takes the byte unless someone else holds it.
pub fn try_take(file: &Descriptor, byte: i64) -> bool {
    fcntl(file, FcntlArg::F_OFD_SETLK(&range(libc::F_WRLCK, byte, 1))).is_ok()
}

/// Holds the byte together with others.
pub fn share(file: &Descriptor, byte: i64) -> Result {
    change(file, libc::F_RDLCK, byte)
}

pub fn release(file: &Descriptor, byte: i64) -> Result {
    change(file, libc::F_UNLCK, byte)
}

/// Where some lock that another opener holds in the range starts.
pub fn find(file: &Descriptor, start: i64, len: i64) -> Result<Option<i64>> {
    let mut found = range(libc::F_WRLCK, start, len);
    fcntl(file, FcntlArg::F_OFD_GETLK(&mut found)).map_err(|errno| Code(errno as i32))?;
    Ok((i32::from(found.l_type) != libc::F_UNLCK).then_some(found.l_start))
}

fn range(kind: i32, l_start: i64, l_len: i64) -> libc::flock {
    libc::flock { l_type: kind as _, l_whence: libc::SEEK_SET as _, l_start, l_len, l_pid: 0 }
}

fn change(file: &Descriptor, kind: i32, byte: i64) -> Result {
    loop {
        match fcntl(file, FcntlArg::F_OFD_SETLKW(&range(kind, byte, 1))) {
            Err(Errno::EINTR) => {}
            changed => return changed.map(drop).map_err(|errno| Code(errno as i32)),
        }
    }
}
