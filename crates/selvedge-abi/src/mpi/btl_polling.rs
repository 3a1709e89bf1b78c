//! Has Open MPI poll its `ofi` btl seldom while that is idle, and leaves yielding to it.
//!
//! It otherwise reads our queue twice in each of its loops, which slows its own shared memory by a fifth. Even a call
//! that returns at once costs that 3%.

use std::ffi::c_int;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use selvedge_engine::{Contact, Manner};
use selvedge_process::clock::rough_nanos;

use super::opal::{Component, Progress, symbol};

/// After this many polls in vain the btl is idle.
const PATIENCE: u32 = 1024;
/// It then rests between polls for this part of the time that it has been polled in vain.
const PART: u64 = 128;
/// A rest of more rough nanoseconds than this is long.
const SHORT_REST: u64 = 8_000;
const NO_REST: u64 = 0;

/// `opal_progress_register` and its like. Each also takes the function off the other's list, and may be called from it.
type Register = extern "C" fn(Progress) -> c_int;

struct Hooks {
    theirs: Progress,
    in_every_loop: Register,
    in_every_eighth_loop: Register,
    /// Whether Open MPI yields in each idle loop, as it does on a host that it knows to be crowded.
    yields: &'static AtomicBool,
}

static HOOKS: OnceLock<Hooks> = OnceLock::new();
/// Threads that poll at once may lose each other's notes, which only shifts a poll.
static IN_VAIN: AtomicU32 = AtomicU32::new(0);
static CALLS: AtomicU32 = AtomicU32::new(0);
static FRUITFUL: AtomicU32 = AtomicU32::new(0);
/// Zero unless the btl is idle.
static RESTS_FOR: AtomicU64 = AtomicU64::new(0);
static POLLED_AT: AtomicU64 = AtomicU64::new(0);

/// Call while the btl starts, which is before Open MPI takes note of its function.
pub(super) fn install() -> Option<()> {
    // SAFETY: no other thread is in MPI. The symbols have these types, in a library that outlasts the btl.
    unsafe {
        let component = Component::of_btl()?.as_mut();
        let register =
            |name| Some(std::mem::transmute::<*mut u8, Register>(symbol(name)?.as_ptr()));
        let hooks = Hooks {
            theirs: component.progress?,
            in_every_loop: register(c"opal_progress_register")?,
            in_every_eighth_loop: register(c"opal_progress_register_lp")?,
            yields: symbol(c"opal_progress_yield_when_idle")?.as_ref(),
        };
        HOOKS.set(hooks).ok()?;
        component.progress = Some(progress);
    }
    Some(())
}

extern "C-unwind" fn progress() -> c_int {
    let Some(hooks) = HOOKS.get() else { return 0 };
    let (yields, contact) = (hooks.yields.load(Relaxed), Contact::so_far());
    let (rest, longest) = (RESTS_FOR.load(Relaxed), longest_rest(contact, yields));
    if rest > 0 {
        if matches!(contact, Contact::None) && !is_time_for_clock() {
            return 0;
        }
        let now = rough_nanos();
        if now.wrapping_sub(POLLED_AT.load(Relaxed)) < rest.min(longest) {
            return 0;
        }
        POLLED_AT.store(now, Relaxed);
    } else if longest == NO_REST {
        return Manner::Yielding.poll(|| (hooks.theirs)());
    }
    hooks.poll(yields, rest, longest)
}

/// With no lane, a poll could find only a failed dial. Even reading the clock slows Open MPI's short messages.
fn is_time_for_clock() -> bool {
    let calls = CALLS.load(Relaxed).wrapping_add(1);
    CALLS.store(calls, Relaxed);
    calls.is_multiple_of(16)
}

impl Hooks {
    #[inline(never)]
    fn poll(&self, yields: bool, rest: u64, longest: u64) -> c_int {
        let manner = match rest {
            _ if yields => Manner::Yielding,
            ..=SHORT_REST => Manner::Usual,
            _ => Manner::Seldom,
        };
        let events = manner.poll(|| (self.theirs)());
        // Serving a peer's read or write is no event of the btl's.
        let fruitful = selvedge_engine::fruitful_spells();
        let is_busy = longest == NO_REST || events != 0 || FRUITFUL.load(Relaxed) != fruitful;
        let in_vain = if is_busy { 0 } else { IN_VAIN.load(Relaxed).wrapping_add(1) };
        FRUITFUL.store(fruitful, Relaxed);
        IN_VAIN.store(in_vain, Relaxed);
        if in_vain >= PATIENCE {
            // With no peer, a rank that takes turns has nothing to lose by the longest rest at once.
            let longer = if yields { longest } else { longest.min(rest + rest / PART + 1) };
            RESTS_FOR.store(longer, Relaxed);
            // Again and again, since Open MPI undoes it for each new peer.
            if in_vain.is_multiple_of(PATIENCE) {
                (self.in_every_eighth_loop)(progress);
            }
        } else if rest > 0 {
            RESTS_FOR.store(0, Relaxed);
            (self.in_every_loop)(progress);
        }
        events
    }
}

/// Any poll upsets the pace of Open MPI's short messages on one host, so rests are as long as they can be.
fn longest_rest(contact: Contact, yields: bool) -> u64 {
    match (contact, yields) {
        // The service thread then stays in the program's place, and has no need to look at it.
        (Contact::None, false) => 600_000,
        // It gives a rank that takes turns longer.
        (Contact::None, true) => 20_000_000,
        // A rest would cost a peer's message many turns of the other ranks.
        (_, true) => NO_REST,
        // With more it would seem away, and a peer that reads a window would never ask it again.
        (Contact::Local, false) => 150_000,
        // Short messages come this way too.
        (Contact::Remote, false) => SHORT_REST,
    }
}
