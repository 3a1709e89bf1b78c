//! Which ways this process's GPU bytes have gone.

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

/// Each path's name, and the bytes that have taken it so far.
pub fn summary() -> String {
    let counts = NAMES.iter().zip(BYTES.get_or_init(Default::default));
    counts.map(|(name, bytes)| format!(" {name}={}", bytes.load(Relaxed))).collect()
}
