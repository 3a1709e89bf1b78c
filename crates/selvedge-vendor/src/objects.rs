//! The vendor's objects as owned values. Each is closed once, in `Drop`, and every call into the
//! library passes one process-wide gate, so no race inside it can fire.

use std::ffi::c_void;
use std::io;
use std::ptr::null_mut;

use selvedge_ffi::*;
use selvedge_process::{Lock, PerProcess, between_forks};

/// Runs `calls` while no other thread is in the vendor's library on our behalf, and none forks.
#[inline]
pub fn enter<T>(calls: impl FnOnce() -> T) -> T {
    static GATE: PerProcess<Lock<()>> = PerProcess::new();
    between_forks(|| {
        // This process's own lock is refused only to a thread that is inside already.
        let _inside = GATE.get_or_init(|| Lock::new(())).lock();
        calls()
    })
}

/// Calls an entry of one of an [`Owned`] object's tables, with the object as its first argument.
macro_rules! call {
    ($object:expr, $table:ident.$entry:ident($($argument:expr),*)) => {{
        let object = $object.get();
        $crate::objects::enter(|| ((*(*object).$table).$entry)(object.cast(), $($argument),*))
    }};
}
pub(crate) use call;

/// Turns the result of the call `what` into an error that names it.
pub fn check(what: &str, code: i32) -> io::Result<()> {
    match -code {
        ..=0 => Ok(()),
        code @ ..FI_EOTHER => {
            Err(io::Error::other(format!("{what}: {}", io::Error::from_raw_os_error(code))))
        }
        code => Err(io::Error::other(format!("{what}: libfabric error {code}"))),
    }
}

/// An open object, whose C structure `T` starts with a `fid`.
pub struct Owned<T>(*mut T);

// SAFETY: every use of the pointer is inside the gate.
unsafe impl<T> Send for Owned<T> {}

impl<T> Owned<T> {
    /// # Safety
    /// `open` passes the gate. When it returns 0, it has stored an open object that nothing else will close.
    pub unsafe fn open(what: &str, open: impl FnOnce(*mut *mut T) -> i32) -> io::Result<Self> {
        let mut object = null_mut();
        check(what, open(&mut object))?;
        Ok(Self(object))
    }

    #[inline]
    pub fn get(&self) -> *mut T {
        self.0
    }

    pub fn fid(&self) -> *mut fid {
        self.0.cast()
    }

    pub fn bind<U>(&self, other: &Owned<U>, flags: u64) -> io::Result<()> {
        // SAFETY: both are open.
        check(
            "fi_bind",
            enter(|| unsafe { ((*(*self.fid()).ops).bind)(self.fid(), other.fid(), flags) }),
        )
    }

    /// # Safety
    /// `argument` is what `command` takes.
    pub unsafe fn control(&self, command: i32, argument: *mut c_void) -> io::Result<()> {
        // SAFETY: the caller's promise, and the object is open.
        check(
            "fi_control",
            enter(|| unsafe { ((*(*self.fid()).ops).control)(self.fid(), command, argument) }),
        )
    }

    pub fn enable(&self) -> io::Result<()> {
        // SAFETY: the command takes no argument.
        unsafe { self.control(FI_ENABLE, null_mut()) }
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the object is open, and this is its only owner.
        let code = enter(|| unsafe { ((*(*self.fid()).ops).close)(self.fid()) });
        if let Err(error) = check("fi_close", code) {
            log::warn!("the vendor's library kept an object open: {error}");
        }
    }
}
