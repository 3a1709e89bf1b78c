//! Has Open MPI poll its `ofi` btl seldom while that is idle, and leaves yielding to it.
//!
//! It otherwise reads our queue twice in each of its loops, which slows its own shared memory by a fifth.

use std::ffi::c_int;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use selvedge_process::clock::rough_nanos;

use super::opal::{Component, Progress, symbol};

/// After this many polls in vain the btl is idle.
const PATIENCE: u32 = 1024;
/// It is then left out of as many loops as take this long, up to this many.
const PAUSE: (u64, u32) = (1_000, 31);
/// It is not polled again for a nanosecond more with each poll in vain, up to this many.
const LONGEST_REST: u32 = 8_000;
/// Until it has had a peer it is left out of this many. The service thread takes its first call.
const UNUSED: u32 = 4095;

static PROGRESS: OnceLock<Progress> = OnceLock::new();
/// Whether Open MPI yields in each idle loop, as it does on a host that it knows to be crowded.
static YIELDS: OnceLock<&AtomicBool> = OnceLock::new();
/// Threads that poll at once may lose each other's notes, which only shifts a poll.
static TO_SKIP: AtomicU32 = AtomicU32::new(0);
static LOOPS: AtomicU32 = AtomicU32::new(0);
static SKIPPED: AtomicU32 = AtomicU32::new(0);
static IN_VAIN: AtomicU32 = AtomicU32::new(0);
static FRUITFUL: AtomicU32 = AtomicU32::new(0);
static LOOKED_AT: AtomicU64 = AtomicU64::new(0);
static POLLED_AT: AtomicU64 = AtomicU64::new(0);

/// Call while the btl starts, which is before Open MPI takes note of its function.
pub(super) fn install() {
    // SAFETY: no other thread is in MPI.
    if let Some(component) = Component::of_btl().map(|mut it| unsafe { it.as_mut() })
        && component.progress.is_some_and(|theirs| PROGRESS.set(theirs).is_ok())
    {
        component.progress = Some(progress);
    }
    if let Some(flag) = symbol(c"opal_progress_yield_when_idle") {
        // SAFETY: it is a C `bool`, in a library that outlasts the btl.
        YIELDS.get_or_init(|| unsafe { flag.as_ref() });
    }
}

extern "C-unwind" fn progress() -> c_int {
    if !selvedge_engine::has_had_peers() {
        let loops = LOOPS.load(Relaxed).wrapping_add(1);
        LOOPS.store(loops, Relaxed);
        return if loops & UNUSED == 0 { poll() } else { 0 };
    }
    match TO_SKIP.load(Relaxed).checked_sub(1) {
        Some(rest) => {
            TO_SKIP.store(rest, Relaxed);
            0
        }
        None => poll(),
    }
}

#[inline(never)]
fn poll() -> c_int {
    let theirs = || PROGRESS.get().map_or(0, |progress| progress());
    if YIELDS.get().is_some_and(|yields| yields.load(Relaxed)) {
        return selvedge_engine::without_yielding(theirs);
    }
    if IN_VAIN.load(Relaxed) >= PATIENCE && rests() {
        return 0;
    }
    let events = theirs();
    // Serving a peer's read or write is no event of the btl's.
    let fruitful = selvedge_engine::fruitful_spells();
    let is_busy = events != 0 || FRUITFUL.load(Relaxed) != fruitful;
    let in_vain = if is_busy { 0 } else { LONGEST_REST.min(IN_VAIN.load(Relaxed) + 1) };
    FRUITFUL.store(fruitful, Relaxed);
    IN_VAIN.store(in_vain, Relaxed);
    if is_busy {
        TO_SKIP.store(0, Relaxed);
    }
    events
}

/// Plans the next look at the clock for an idle btl, and says whether to leave it out until then.
fn rests() -> bool {
    let (now, loops) = (rough_nanos(), u64::from(SKIPPED.load(Relaxed)) + 1);
    let each = now.wrapping_sub(LOOKED_AT.load(Relaxed)) / loops;
    let count = (PAUSE.0 / each.max(1)).min(PAUSE.1.into()) as u32;
    LOOKED_AT.store(now, Relaxed);
    SKIPPED.store(count, Relaxed);
    TO_SKIP.store(count, Relaxed);
    let rests = now.wrapping_sub(POLLED_AT.load(Relaxed))
        < IN_VAIN.load(Relaxed).saturating_sub(PATIENCE).into();
    if !rests {
        POLLED_AT.store(now, Relaxed);
    }
    rests
}
