//! Errors of verbs calls, worded so that they say what to do.

use std::ffi::c_int;
use std::io;

use rustix::process::{Resource, getrlimit};

/// The result of a call that returns 0 or an error number.
pub fn check(call: &str, status: c_int) -> io::Result<()> {
    match status {
        0 => Ok(()),
        1.. => Err(named(call, io::Error::from_raw_os_error(status))),
        _ => Err(named(call, io::Error::last_os_error())),
    }
}

/// The result of a call that returns an object, or null and sets `errno`.
pub fn created<T>(call: &str, object: *mut T) -> io::Result<*mut T> {
    if object.is_null() { Err(named(call, io::Error::last_os_error())) } else { Ok(object) }
}

fn named(call: &str, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{call} failed: {error}"))
}

/// Explains a failure to pin `bytes` more, if the locked-memory limit may be its cause.
pub fn while_pinning(bytes: usize, error: io::Error) -> io::Error {
    // The kernel says EPERM when the limit is zero.
    let likely =
        matches!(error.kind(), io::ErrorKind::OutOfMemory | io::ErrorKind::PermissionDenied);
    let Some(limit) = getrlimit(Resource::Memlock).current.filter(|_| likely) else { return error };
    let needed = pinned_kib() + bytes.div_ceil(1024);
    let advice = format!(
        "{error}; `ulimit -l` is {} KiB, and this process needs at least {needed} KiB: \
         raise it, best to unlimited",
        limit / 1024
    );
    io::Error::new(io::ErrorKind::OutOfMemory, advice)
}

fn pinned_kib() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let line = status.lines().find_map(|line| line.strip_prefix("VmPin:"));
    line.and_then(|line| line.split_whitespace().next()?.parse().ok()).unwrap_or(0)
}
