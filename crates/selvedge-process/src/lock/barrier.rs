//! A memory barrier on every thread of the process, for the side of a handshake that runs seldom.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use rustix::thread::{MembarrierCommand, membarrier};

use crate::PerProcess;

static READY: PerProcess<AtomicBool> = PerProcess::new();

/// Registers with the kernel. That takes tens of milliseconds in a threaded process, so a
/// short-lived thread does it. Until then, and where it is refused, no lock is biased.
pub(crate) fn prepare() {
    let mut first = false;
    let ready = READY.get_or_init(|| {
        first = true;
        AtomicBool::new(false)
    });
    if first {
        let register = || membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok();
        let _ = crate::service::spawn("selvedge-start", move || ready.store(register(), Release));
    }
}

pub(super) fn is_ready() -> bool {
    READY.get().is_some_and(|ready| ready.load(Acquire))
}

pub(super) fn run_on_every_thread() {
    if membarrier(MembarrierCommand::PrivateExpedited).is_err() {
        // A filter installed since we registered. Every busy CPU takes a timer interrupt, which is a
        // barrier too, within this time; and no lock will be biased again.
        if let Some(ready) = READY.get() {
            ready.store(false, Release);
        }
        std::thread::sleep(Duration::from_millis(20));
    }
}
