//! The program's standard input, output and error, any of which may be closed.
//!
//! A file that takes a free number among them gets whatever the program prints.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::ptr::null_mut;
use std::sync::Mutex;

use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use crate::blocking::Uncancellable;
use crate::{Generation, PerProcess, locked};

const STANDARD: RawFd = 3;

#[derive(Default)]
struct Filled {
    users: usize,
    is_ours: [bool; STANDARD as usize],
}

static FILLED: PerProcess<Mutex<Filled>> = PerProcess::new();

/// While one lives, no file that is opened gets the number 0, 1 or 2, whichever library opens it.
/// Each of those that is free holds a placeholder, on which reads and writes fail as they did before.
pub struct Placeholders(Generation);

impl Placeholders {
    #[allow(clippy::new_without_default)]
    pub fn new() -> Self {
        let mut filled = locked(FILLED.get_or_init(Mutex::default));
        filled.users += 1;
        for _ in (0..STANDARD).filter(|&fd| flags_of(fd).is_none()) {
            let Ok(file) = rustix::fs::open(c"/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())
            else {
                break;
            };
            match filled.is_ours.get_mut(file.as_raw_fd() as usize) {
                Some(is_ours) => (*is_ours, _) = (true, file.into_raw_fd()),
                None => close(file.into_raw_fd()),
            }
        }
        Self(Generation::current())
    }
}

impl Drop for Placeholders {
    fn drop(&mut self) {
        let Some(mut filled) = FILLED.get().filter(|_| self.0.is_current()).map(locked) else {
            return;
        };
        filled.users -= 1;
        if filled.users == 0 {
            for (fd, is_ours) in (0..).zip(std::mem::take(&mut filled.is_ours)) {
                // The program may have put a file of its own there since.
                if is_ours && flags_of(fd).is_some_and(|flags| flags & libc::O_PATH != 0) {
                    close(fd);
                }
            }
        }
    }
}

fn flags_of(fd: RawFd) -> Option<i32> {
    // SAFETY: the command takes no pointer.
    Some(unsafe { libc::fcntl(fd, libc::F_GETFL) }).filter(|&flags| flags >= 0)
}

/// libc's `close` is a cancellation point.
pub(crate) fn close(owned: RawFd) {
    // SAFETY: each caller owns the descriptor.
    unsafe { libc::syscall(libc::SYS_close, owned) };
}

/// Gives `file` another number if it has one of the three.
pub(crate) fn move_clear(file: OwnedFd) -> io::Result<OwnedFd> {
    if file.as_raw_fd() >= STANDARD {
        return Ok(file);
    }
    let _uncancellable = Uncancellable::new();
    let moved = rustix::io::fcntl_dupfd_cloexec(&file, STANDARD);
    drop(file);
    Ok(moved?)
}

/// Writes to standard error, in one piece if it can. It takes no lock that a forked child could
/// inherit, and raises no `SIGPIPE` if the reader has gone.
pub fn print_error(text: &str) {
    let (pipe, mut pending) = (SigSet::from(Signal::SIGPIPE), MaybeUninit::uninit());
    let _uncancellable = Uncancellable::new();
    let before = pipe.thread_swap_mask(SigmaskHow::SIG_BLOCK);
    // SAFETY: the set is filled before it is read, and a write to a closed descriptor only fails.
    unsafe {
        libc::sigpending(pending.as_mut_ptr());
        let (file, mut rest) = (BorrowedFd::borrow_raw(libc::STDERR_FILENO), text.as_bytes());
        while !rest.is_empty() {
            match rustix::io::write(file, rest) {
                Ok(written @ 1..) => rest = &rest[written..],
                Err(Errno::INTR) => {}
                // One that was pending already is the program's own.
                Err(Errno::PIPE) if libc::sigismember(pending.as_ptr(), libc::SIGPIPE) == 0 => {
                    let at_once = libc::timespec { tv_sec: 0, tv_nsec: 0 };
                    libc::sigtimedwait(pipe.as_ref(), null_mut(), &at_once);
                    break;
                }
                _ => break,
            }
        }
    }
    let _ = before.map(|before| before.thread_set_mask());
}
