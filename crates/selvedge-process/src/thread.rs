//! Threads of our own, inside someone else's program.

use std::cell::Cell;
use std::ffi::{CString, c_void};
use std::io;
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::null_mut;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

const STACK: usize = 1 << 20;

type Start = (CString, Box<dyn FnOnce() + Send>);

thread_local!(static IS_OWN: Cell<bool> = const { Cell::new(false) });

/// Whether [`spawn`] started this thread.
pub fn is_own_thread() -> bool {
    IS_OWN.get()
}

/// Starts a detached thread that receives none of the program's signals.
///
/// A thread of `std` aborts the process if `malloc` fails as it starts, which this one cannot.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let start: *mut Start = Box::into_raw(Box::new((CString::new(name)?, Box::new(work))));
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    let (mut attributes, mut thread) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each structure is filled by one call before another reads it.
    let code = unsafe {
        libc::pthread_attr_init(attributes.as_mut_ptr());
        let stack = (STACK + least_stack(attributes.assume_init_ref())).next_multiple_of(64 << 10);
        libc::pthread_attr_setstacksize(attributes.as_mut_ptr(), stack);
        libc::pthread_attr_setdetachstate(attributes.as_mut_ptr(), libc::PTHREAD_CREATE_DETACHED);
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
        let code =
            libc::pthread_create(thread.as_mut_ptr(), attributes.as_ptr(), run, start.cast());
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), null_mut());
        libc::pthread_attr_destroy(attributes.as_mut_ptr());
        code
    };
    if code == 0 {
        return Ok(());
    }
    // SAFETY: no thread took it.
    drop(unsafe { Box::from_raw(start) });
    log::warn!("cannot start a thread: out of memory, or of threads (`ulimit -u`)");
    // `EAGAIN` would have the program try again at once, and for ever.
    Err(io::Error::from_raw_os_error(if code == libc::EAGAIN { libc::ENOMEM } else { code }))
}

extern "C" fn run(start: *mut c_void) -> *mut c_void {
    // SAFETY: `spawn` gave the box to this thread.
    let (name, work) = *unsafe { Box::from_raw(start.cast::<Start>()) };
    IS_OWN.set(true);
    let _ = rustix::thread::set_name(&name);
    let _ = catch_unwind(AssertUnwindSafe(work));
    null_mut()
}

/// glibc takes the program's thread-local variables from each thread's stack, and counts them here.
fn least_stack(attributes: &libc::pthread_attr_t) -> usize {
    type Ask = unsafe extern "C" fn(*const libc::pthread_attr_t) -> usize;
    // SAFETY: the symbol is absent, or is a function of that type.
    unsafe {
        let found = libc::dlsym(libc::RTLD_DEFAULT, c"__pthread_get_minstack".as_ptr());
        std::mem::transmute::<*mut c_void, Option<Ask>>(found).map_or(0, |ask| ask(attributes))
    }
}

/// Names a thread by the clock of the CPU time that it has used. All zeroes is none.
#[derive(Default)]
#[repr(transparent)]
pub(crate) struct ThreadClock(AtomicI32);

fn own_clock() -> libc::clockid_t {
    let mut clock = 0;
    // SAFETY: the thread is alive, and the call writes one integer.
    unsafe { libc::pthread_getcpuclockid(libc::pthread_self(), &mut clock) };
    clock
}

impl ThreadClock {
    pub fn take(&self) {
        self.0.store(own_clock(), SeqCst);
    }

    pub fn is_ours(&self) -> bool {
        self.0.load(SeqCst) == own_clock()
    }

    fn cpu_time(&self) -> (libc::time_t, libc::c_long) {
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        if let clock @ ..0 = self.0.load(SeqCst) {
            // SAFETY: the call writes one value, or fails if the thread has ended.
            unsafe { libc::clock_gettime(clock, &mut time) };
        }
        (time.tv_sec, time.tv_nsec)
    }

    /// Waits until `is_done`, or returns false once the thread has stood still for a second: it may be
    /// waiting for us. The second is counted in our own naps, so it is longer on a crowded host.
    pub fn wait_while_it_runs(&self, is_done: impl Fn() -> bool) -> bool {
        const LONGEST_NAP: Duration = Duration::from_millis(10);
        let (mut used, mut still) = (self.cpu_time(), Duration::ZERO);
        let mut nap = Duration::from_micros(20);
        while still < Duration::from_secs(1) {
            if is_done() {
                return true;
            }
            crate::blocking::sleep_for_lock(nap);
            let before = std::mem::replace(&mut used, self.cpu_time());
            still = if before == used { still + nap } else { Duration::ZERO };
            nap = (nap * 3 / 2).min(LONGEST_NAP);
        }
        false
    }
}
