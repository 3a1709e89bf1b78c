//! Blocking on one of the program's threads, which a signal handler or `pthread_cancel` may end.
//!
//! Cancellation unwinds the stack, and Rust aborts if that passes a frame which catches panics. So a
//! wait is a series of steps, during which cancellation is put off, and the sleeps between them are
//! the only cancellation points.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::ops::ControlFlow;
use std::os::fd::RawFd;
use std::ptr::{null, null_mut};
use std::time::Duration;

use nix::sys::signal::{SigSet, SigmaskHow, Signal};

const CANCEL_DISABLE: c_int = 1;
/// A sleep that finds a descriptor ready delivers no signal, so one in this many first looks with none.
const SIGNAL_CHECK: u32 = 16;

/// `struct _pthread_cleanup_buffer`.
type CleanupBuffer = MaybeUninit<[usize; 4]>;

unsafe extern "C" {
    safe fn pthread_setcancelstate(state: c_int, before: &mut c_int) -> c_int;
    fn _pthread_cleanup_push(
        buffer: *mut CleanupBuffer,
        routine: unsafe extern "C" fn(*mut c_void),
        argument: *mut c_void,
    );
    fn _pthread_cleanup_pop(buffer: *mut CleanupBuffer, execute: c_int);
}

unsafe extern "C-unwind" {
    fn ppoll(
        files: *mut libc::pollfd,
        count: libc::nfds_t,
        timeout: *const libc::timespec,
        mask: *const libc::sigset_t,
    ) -> c_int;
}

thread_local! {
    /// How many [`Sleepless`] this thread has. Only a debug build counts them.
    static SLEEPLESS: Cell<u32> = const { Cell::new(0) };
}

/// Stands for a lock that others need. While it lives, a debug build panics at a [`sleep`].
pub struct Sleepless(std::marker::PhantomData<*const ()>);

impl Sleepless {
    #[allow(clippy::new_without_default)]
    #[inline(always)]
    pub fn new() -> Self {
        if cfg!(debug_assertions) {
            SLEEPLESS.set(SLEEPLESS.get() + 1);
        }
        Self(std::marker::PhantomData)
    }

    /// Comes before any wait for another process or a device.
    #[track_caller]
    pub fn assert_none() {
        debug_assert_eq!(SLEEPLESS.get(), 0, "a sleep with an endpoint locked");
    }
}

impl Drop for Sleepless {
    #[inline(always)]
    fn drop(&mut self) {
        if cfg!(debug_assertions) {
            SLEEPLESS.set(SLEEPLESS.get() - 1);
        }
    }
}

/// Like `std::thread::sleep`, but no cancellation point. A signal may cut it short.
#[track_caller]
pub fn sleep(time: Duration) {
    Sleepless::assert_none();
    sleep_for_lock(time);
}

/// The same, as part of taking a lock, which may be nested in another.
pub(crate) fn sleep_for_lock(time: Duration) {
    if let Ok(time) = time.try_into() {
        let _ = rustix::thread::nanosleep(&time);
    }
}

/// Puts off this thread's cancellation for as long as it lives.
pub struct Uncancellable {
    before: c_int,
    stays_on_thread: std::marker::PhantomData<*const ()>,
}

impl Uncancellable {
    #[allow(clippy::new_without_default)]
    pub fn new() -> Self {
        let mut before = CANCEL_DISABLE;
        pthread_setcancelstate(CANCEL_DISABLE, &mut before);
        Self { before, stays_on_thread: std::marker::PhantomData }
    }
}

impl Drop for Uncancellable {
    fn drop(&mut self) {
        pthread_setcancelstate(self.before, &mut 0);
    }
}

/// A sleep until a descriptor is readable, or the time is up.
#[derive(Clone, Copy, Debug)]
pub struct Sleep {
    file: Option<RawFd>,
    timeout: Option<Duration>,
}

impl Sleep {
    /// One that only lets a signal or a cancellation in.
    pub const NONE: Self = Self::time(Duration::ZERO);

    /// Whoever asks for it keeps `file` open. With no timeout there is no limit.
    pub const fn on(file: RawFd, timeout: Option<Duration>) -> Self {
        Self { file: Some(file), timeout }
    }

    /// One with no descriptor.
    pub const fn time(time: Duration) -> Self {
        Self { file: None, timeout: Some(time) }
    }
}

/// What a step of a wait comes to: its result, or a sleep before the next step.
pub type Step<T> = ControlFlow<T, Sleep>;

/// A wait in progress. Dropping it ends the wait, and gives the thread its signals back.
struct Waiting<F> {
    step: F,
    /// The thread's own mask. From the first sleep on, signals arrive only during sleeps, since one
    /// that came during a step would go unnoticed.
    mask: Option<SigSet>,
    sleeps: u32,
}

impl<F> Waiting<F> {
    /// Says whether a signal handler ran. It has nothing to drop, so it can be cancelled.
    fn sleep(&mut self, sleep: Sleep) -> bool {
        let mask = SigSet::as_ref(self.mask.get_or_insert_with(hold_signals_back));
        self.sleeps = self.sleeps.wrapping_add(1);
        let mut file =
            libc::pollfd { fd: sleep.file.unwrap_or(-1), events: libc::POLLIN, revents: 0 };
        let limit = |time: Duration| libc::timespec {
            tv_sec: time.as_secs().min(i32::MAX as u64) as _,
            tv_nsec: time.subsec_nanos().into(),
        };
        let timeout = sleep.timeout.map(limit);
        // SAFETY: every pointer is null or to a local.
        unsafe {
            let timeout = timeout.as_ref().map_or(null(), std::ptr::from_ref);
            (self.sleeps.is_multiple_of(SIGNAL_CHECK)
                && ppoll(null_mut(), 0, &limit(Duration::ZERO), mask) < 0
                || ppoll(&mut file, sleep.file.is_some().into(), timeout, mask) < 0)
                && *libc::__errno_location() == libc::EINTR
        }
    }
}

impl<F> Drop for Waiting<F> {
    fn drop(&mut self) {
        let _ = self.mask.map(|mask| mask.thread_set_mask());
    }
}

/// Blocks all but the signals that a step itself may cause, and returns the mask from before.
fn hold_signals_back() -> SigSet {
    use Signal::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP};
    let mut held = SigSet::all();
    for signal in [SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP] {
        held.remove(signal);
    }
    held.thread_swap_mask(SigmaskHow::SIG_BLOCK).unwrap_or(SigSet::empty())
}

/// Runs `step` until it has a result, and sleeps as it asks. Its argument says whether a signal
/// handler ran during the last sleep.
pub fn wait<T>(step: impl FnMut(bool) -> Step<T>) -> T {
    let _uncancellable = Uncancellable::new();
    let (mut waiting, mut was_interrupted) = (Waiting { step, mask: None, sleeps: 0 }, false);
    loop {
        match (waiting.step)(was_interrupted) {
            Step::Break(result) => return result,
            Step::Continue(sleep) => was_interrupted = waiting.sleep(sleep),
        }
    }
}

/// [`wait`], with each sleep a cancellation point. A cancellation drops `step`.
///
/// # Safety
/// `step` does not unwind. No Rust frame above this call catches panics, has anything to drop, or
/// is `extern "C"`.
pub unsafe fn wait_cancellably<T: Copy, F: FnMut(bool) -> Step<T>>(step: F) -> T {
    unsafe extern "C" fn end<F>(waiting: *mut c_void) {
        let _uncancellable = Uncancellable::new();
        // SAFETY: it runs once, while the frame that holds the wait is still there.
        unsafe { waiting.cast::<Waiting<F>>().drop_in_place() }
    }
    let mut waiting = ManuallyDrop::new(Waiting { step, mask: None, sleeps: 0 });
    let (waiting, mut cleanup) = (&raw mut *waiting, CleanupBuffer::uninit());
    let mut was_interrupted = false;
    // SAFETY: the buffer and the wait outlive the pop, and after that nothing uses either.
    unsafe {
        _pthread_cleanup_push(&mut cleanup, end::<F>, waiting.cast());
        let result = loop {
            let uncancellable = Uncancellable::new();
            let next = ((*waiting).step)(was_interrupted);
            drop(uncancellable);
            match next {
                Step::Break(result) => break result,
                Step::Continue(sleep) => was_interrupted = (*waiting).sleep(sleep),
            }
        };
        _pthread_cleanup_pop(&mut cleanup, 1);
        result
    }
}
