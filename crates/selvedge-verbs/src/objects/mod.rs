//! Owners of libibverbs' objects. Each keeps its parents alive, and releases only in `Drop`.
//!
//! Two rules hold for `fork`. A child never releases what its parent made, because the two share the
//! kernel's context. And no thread forks during a call that creates or destroys, because the library
//! takes locks there that a child would inherit held.

mod context;
mod events;
mod protection;
mod queue_pair;
mod queues;
mod region;
mod window;

use std::io;

pub use context::{Context, Listing};
pub use events::{Alarm, Events};
pub use queue_pair::{QueuePair, Route};
pub use queues::Queues;
pub use region::{ProtectionDomain, Region};
use selvedge_process::{Generation, opening_between_forks};
pub use window::Window;

use crate::failure::{check, created};

/// A pointer from libibverbs, with the function that destroys it.
struct Owned<T> {
    pointer: *mut T,
    destroy: unsafe extern "C" fn(*mut T) -> std::ffi::c_int,
    generation: Generation,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// Runs `create`, which is the function named `call`, and whose result `destroy` undoes.
    fn new(
        call: &str,
        destroy: unsafe extern "C" fn(*mut T) -> std::ffi::c_int,
        create: impl FnOnce() -> *mut T,
    ) -> io::Result<Self> {
        let generation = Generation::current();
        Ok(Self {
            pointer: opening_between_forks(|| created(call, create()))?,
            destroy,
            generation,
        })
    }

    #[inline(always)]
    fn get(&self) -> &T {
        // SAFETY: the object lives until drop, and the fields that we declare change only by its owner.
        unsafe { &*self.pointer }
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if self.generation.is_current() {
            // SAFETY: this value owns the object, and its children have gone.
            let destroy =
                || check("releasing a verbs object", unsafe { (self.destroy)(self.pointer) });
            if let Err(error) = opening_between_forks(destroy) {
                log::warn!("{error}");
            }
        }
    }
}

/// Lets a descriptor that the library owns be read without waiting.
fn set_nonblocking(fd: std::os::fd::BorrowedFd<'_>) -> io::Result<()> {
    Ok(rustix::io::ioctl_fionbio(fd, true)?)
}
