//! How much a registration cache may hold. The variables are those of fi_mr(3).

use rustix::process::{Resource, getrlimit};
use selvedge_process::settings;

/// Bounds on what a [`super::Cache`] keeps. If either is zero, it keeps nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// The most registrations.
    pub count: usize,
    /// The most bytes, over all registrations.
    pub bytes: usize,
}

impl Limits {
    /// What the `FI_MR_CACHE_*` variables ask for. Left alone, a cache keeps 1024 registrations, within
    /// a quarter of the host's memory and half of the locked-memory limit.
    pub fn from_environment() -> Self {
        // Programs that name another monitor want a cache, and userfaultfd is the one we have.
        let monitors = "userfaultfd, memhooks, kdreg2, import or disabled";
        let enabled = settings::parsed("FI_MR_CACHE_MONITOR", monitors, |name| match name {
            "userfaultfd" | "memhooks" | "kdreg2" | "import" => Some(true),
            "disabled" => Some(false),
            _ => None,
        });
        if enabled == Some(false) {
            return Self { count: 0, bytes: 0 };
        }
        let host = rustix::system::sysinfo();
        let memory = host.totalram as usize * host.mem_unit as usize;
        let lockable = getrlimit(Resource::Memlock).current.map_or(usize::MAX, |n| n as usize);
        Self {
            count: settings::number("FI_MR_CACHE_MAX_COUNT").unwrap_or(1024),
            bytes: settings::number("FI_MR_CACHE_MAX_SIZE")
                .unwrap_or((memory / 4).min(lockable / 2)),
        }
    }
}
