//! The resource limits that a job draws on.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Some programs close every possible descriptor in turn, and a hard limit can be a billion.
const MOST_DESCRIPTORS: u64 = 1 << 20;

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
