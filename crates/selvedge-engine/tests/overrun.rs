//! A completion queue in a process that has run out of memory.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use selvedge_engine::{Completion, CompletionQueue, Error, Failure};

thread_local!(static IS_EXHAUSTED: Cell<bool> = const { Cell::new(false) });

struct Rationed;

// SAFETY: it is the system's allocator, but for refusing.
unsafe impl GlobalAlloc for Rationed {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        if IS_EXHAUSTED.get() { std::ptr::null_mut() } else { unsafe { System.alloc(layout) } }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(start, layout) }
    }
}

#[global_allocator]
static HEAP: Rationed = Rationed;

#[test]
fn one_entry_stands_for_what_was_lost_and_the_queue_goes_on() {
    let queue = CompletionQueue::new(false);
    IS_EXHAUSTED.set(true);
    (0..1000).for_each(|context| queue.push(Completion::new(context, 0)));
    queue.push_failure(Failure::new(Completion::new(1000, 0), Error::Cancelled));
    IS_EXHAUSTED.set(false);
    queue.push(Completion::new(2000, 0));

    let kept: Vec<_> = std::iter::from_fn(|| Some(queue.read_one().ok()?.context)).collect();
    assert!((1..1000).contains(&kept.len()) && kept.iter().copied().eq(0..kept.len()));
    assert_eq!(queue.read_one().err(), Some(Error::Available));
    assert_eq!(queue.read_failure().unwrap().error.code(), selvedge_ffi::FI_EOVERRUN);
    assert_eq!(queue.read_one().unwrap().context, 2000);
    assert_eq!(queue.read_one().err(), Some(Error::Again));
}
