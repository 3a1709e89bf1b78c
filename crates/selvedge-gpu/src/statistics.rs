//! Which ways this process's GPU bytes have gone.

use std::fmt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use selvedge_process::PerProcess;

#[derive(Clone, Copy)]
pub enum Path {
    Mapped,
    Staged,
    Shared,
    Adapter,
    Overridden,
}

const NAMES: [&str; 5] = ["gdrcopy", "staged", "ipc", "gpudirect", "overridden"];
static BYTES: PerProcess<[AtomicU64; NAMES.len()]> = PerProcess::new();

pub fn count(path: Path, bytes: usize) {
    BYTES.get_or_init(Default::default)[path as usize].fetch_add(bytes as u64, Relaxed);
}

/// The name of each path, and the bytes that have taken it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Statistics(pub [(&'static str, u64); NAMES.len()]);

/// This process's counts so far.
pub fn statistics() -> Statistics {
    let bytes = BYTES.get_or_init(Default::default);
    Statistics(std::array::from_fn(|index| (NAMES[index], bytes[index].load(Relaxed))))
}

impl fmt::Display for Statistics {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("gpu bytes:")?;
        self.0.iter().try_for_each(|(name, bytes)| write!(out, " {name}={bytes}"))
    }
}
