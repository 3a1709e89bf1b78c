//! Which ways this process's GPU bytes have gone, and why.

use std::fmt::Display;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use selvedge_process::{PerProcess, locked};

#[derive(Clone, Copy)]
pub enum Path {
    Mapped,
    Staged,
    Shared,
    Adapter,
    Overridden,
    Relayed,
}

const NAMES: [&str; 6] = ["gdrcopy", "staged", "ipc", "gpudirect", "overridden", "relay"];
static BYTES: PerProcess<[AtomicU64; NAMES.len()]> = PerProcess::new();

pub fn count(path: Path, bytes: usize) {
    BYTES.get_or_init(Default::default)[path as usize].fetch_add(bytes as u64, Relaxed);
}

/// Logs why a transfer takes a slower path, once for each `outcome`.
pub fn explain(outcome: &'static str, cause: impl Display) {
    static TOLD: PerProcess<Mutex<Vec<&str>>> = PerProcess::new();
    if log::max_level() >= log::Level::Info {
        let mut told = locked(TOLD.get_or_init(Mutex::default));
        if !told.contains(&outcome) {
            told.push(outcome);
            drop(told);
            log::info!("{outcome}: {cause}");
        }
    }
}

/// Each path's name, and the bytes that have taken it so far.
pub fn summary() -> String {
    let counts = NAMES.iter().zip(BYTES.get_or_init(Default::default));
    counts.map(|(name, bytes)| format!(" {name}={}", bytes.load(Relaxed))).collect()
}
