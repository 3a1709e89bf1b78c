//! Which process this is.
//!
//! Identity lives in a page that the kernel zeroes in a child (`MADV_WIPEONFORK`), not in a fork
//! handler: the program's own handler may run before ours and call us, and a raw `clone` runs none.

use std::marker::PhantomData;
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicPtr, AtomicU64};

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::gate::Gate;

/// Generations count in the bits above any address, so that a lock can fold one into a thread's id.
const STEP: u64 = 1 << 48;
const UNSET: u64 = 0;
const STARTING: u64 = STEP / 2;

#[repr(C)]
struct Wiped {
    generation: AtomicU64,
    gate: Gate,
}

static WIPED: AtomicPtr<Wiped> = AtomicPtr::new(ptr::null_mut());
/// Inherited, so that a child's generation differs from that of every ancestor.
static LATEST: AtomicU64 = AtomicU64::new(0);

fn wiped() -> &'static Wiped {
    let mut page = WIPED.load(Acquire);
    if page.is_null() {
        page = install_page();
    }
    // SAFETY: the page is never unmapped, and all zeroes is a valid `Wiped`.
    unsafe { &*page }
}

#[cold]
fn install_page() -> *mut Wiped {
    let (len, access) = (rustix::param::page_size(), ProtFlags::READ | ProtFlags::WRITE);
    // SAFETY: a fresh mapping at an address of the kernel's choice aliases nothing.
    let Ok(page) = (unsafe { mm::mmap_anonymous(ptr::null_mut(), len, access, MapFlags::PRIVATE) })
    else {
        std::alloc::handle_alloc_error(std::alloc::Layout::new::<Wiped>());
    };
    // SAFETY: the page is ours alone.
    let wipes = unsafe { mm::madvise(page, len, Advice::LinuxWipeOnFork) }.is_ok();
    if let Err(winner) = WIPED.compare_exchange(ptr::null_mut(), page.cast(), AcqRel, Acquire) {
        // SAFETY: the page was never published.
        let _ = unsafe { mm::munmap(page, len) };
        return winner;
    }
    let child = if wipes { in_child as extern "C" fn() } else { in_child_without_wipe };
    // SAFETY: the handlers are plain functions of a library that is never unloaded.
    unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(child)) };
    page.cast()
}

pub(crate) fn gate() -> &'static Gate {
    &wiped().gate
}

extern "C" fn before_fork() {
    gate().begin_fork();
}

extern "C" fn in_parent() {
    gate().end_fork();
}

extern "C" fn in_child() {
    Generation::current();
}

/// Linux before 4.14, and some sandboxes, leave the wiping to us.
extern "C" fn in_child_without_wipe() {
    gate().wipe();
    wiped().generation.store(UNSET, SeqCst);
    in_child();
}

/// The process that made an object. It stops being current in a forked child.
#[derive(Clone, Copy, Debug)]
pub struct Generation {
    live: &'static AtomicU64,
    value: u64,
}

impl Generation {
    /// This process's generation. The first call in a child closes the inherited descriptors.
    pub fn current() -> Self {
        let live = &wiped().generation;
        loop {
            match live.load(Acquire) {
                UNSET if live.compare_exchange(UNSET, STARTING, Acquire, Relaxed).is_ok() => {
                    crate::descriptor::close_inherited();
                    let next = LATEST.load(Relaxed).wrapping_add(STEP).max(STEP);
                    LATEST.store(next, Relaxed);
                    live.store(next, Release);
                }
                UNSET | STARTING => std::thread::yield_now(),
                value => return Self { live, value },
            }
        }
    }

    /// False in a forked child of the process that made this value.
    #[inline]
    pub fn is_current(self) -> bool {
        self.live_value() == self.value
    }

    #[inline]
    pub(crate) fn live_value(self) -> u64 {
        self.live.load(Relaxed)
    }
}

/// A `static` that each process builds for itself at first use. A child never sees its parent's
/// value, and never drops it.
pub struct PerProcess<T> {
    slot: AtomicPtr<(Generation, OnceLock<T>)>,
    shares: PhantomData<OnceLock<T>>,
}

impl<T: 'static> PerProcess<T> {
    /// An empty cell.
    #[allow(clippy::new_without_default, reason = "it is only ever a static")]
    pub const fn new() -> Self {
        Self { slot: AtomicPtr::new(ptr::null_mut()), shares: PhantomData }
    }

    /// This process's value, if it has built one.
    pub fn get(&self) -> Option<&'static T> {
        Self::cell_if_current(self.slot.load(Acquire))?.get()
    }

    /// This process's value, built by `build` at the first call.
    pub fn get_or_init(&self, build: impl FnOnce() -> T) -> &'static T {
        loop {
            let seen = self.slot.load(Acquire);
            if let Some(cell) = Self::cell_if_current(seen) {
                return cell.get_or_init(build);
            }
            let fresh = Box::into_raw(Box::new((Generation::current(), OnceLock::new())));
            if self.slot.compare_exchange(seen, fresh, AcqRel, Acquire).is_err() {
                // SAFETY: the box was never published.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }

    fn cell_if_current(slot: *mut (Generation, OnceLock<T>)) -> Option<&'static OnceLock<T>> {
        // SAFETY: a published slot is a box that is never freed.
        let (generation, cell) = unsafe { slot.as_ref() }?;
        generation.is_current().then_some(cell)
    }
}
