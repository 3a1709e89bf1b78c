//! The resource limits that a job draws on.

use std::os::fd::AsRawFd;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Some programs close every possible descriptor in turn, and a hard limit can be a billion.
const MOST_DESCRIPTORS: u64 = 1 << 20;

/// What is kept free for the program's own files, and for those that a handshake brings.
const SPARE_DESCRIPTORS: u64 = 16;

/// Doubles the soft limit on descriptors, as far as the hard one allows, if a peer's new one is close to it.
pub fn make_room_beyond(descriptor: impl AsRawFd) {
    let Rlimit { current: Some(current), maximum } = getrlimit(Resource::Nofile) else { return };
    let wanted = maximum
        .unwrap_or(u64::MAX)
        .min(2 * current.saturating_add(SPARE_DESCRIPTORS).min(MOST_DESCRIPTORS));
    if descriptor.as_raw_fd() as u64 + SPARE_DESCRIPTORS >= current && current < wanted {
        // Whatever runs short later names the limit.
        let _ = setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum });
    }
}

/// Raises the soft limits on descriptors and locked memory toward the hard ones. A batch system gives
/// each rank the soft limits of the shell that submitted the job.
pub fn raise() {
    for (resource, enough) in [(Resource::Nofile, MOST_DESCRIPTORS), (Resource::Memlock, u64::MAX)]
    {
        let Rlimit { current, maximum } = getrlimit(resource);
        let wanted = maximum.unwrap_or(u64::MAX).min(enough);
        if current.is_some_and(|current| current < wanted) {
            // Whatever runs short later names the limit.
            let _ = setrlimit(resource, Rlimit { current: Some(wanted), maximum });
        }
    }
}
