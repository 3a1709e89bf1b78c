//! Stacks of our own, for work that needs more than its caller may have. Argobots gives a thread 16 KiB, and
//! the resolver, the loader or a device's library can each take more than that.

use std::sync::Mutex;

use corosensei::stack::DefaultStack;

/// Only the pages that are touched take memory.
const SIZE: usize = 1 << 20;

/// Each is locked while it is in use, and is never waited for. So one that a fork has left locked does no harm.
static KEPT: [Mutex<Option<DefaultStack>>; 8] = [const { Mutex::new(None) }; _];

/// Runs `work` on a large stack, or on the caller's if there is no memory for one.
#[inline(never)]
pub fn with_room<R>(work: impl FnOnce() -> R) -> R {
    let (mut kept, mut spare) = (KEPT.iter().find_map(|place| place.try_lock().ok()), None);
    let place = kept.as_deref_mut().unwrap_or(&mut spare);
    if place.is_none() {
        *place = DefaultStack::new(SIZE).ok();
    }
    match place {
        Some(stack) => corosensei::on_stack(stack, || apart(work)),
        None => apart(work),
    }
}

/// Keeps the work's frame out of its caller's.
#[inline(never)]
fn apart<R>(work: impl FnOnce() -> R) -> R {
    work()
}
