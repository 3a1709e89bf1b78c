//! What a forked child sees of its parent's state.

use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};

use selvedge_process::{Descriptor, Lock, PerProcess, Refused};

/// `raw` forks by system call, which runs no fork handler.
fn holds_in_child(raw: bool, check: impl FnOnce() -> bool) -> bool {
    // SAFETY: the child runs `check` and exits without returning.
    unsafe {
        let pid = match raw {
            true => libc::syscall(libc::SYS_clone, libc::SIGCHLD, 0, 0, 0, 0) as i32,
            false => libc::fork(),
        };
        if pid == 0 {
            libc::_exit(i32::from(!check()));
        }
        let mut status = -1;
        libc::waitpid(pid, &mut status, 0);
        status == 0
    }
}

#[test]
fn a_child_builds_its_own_state() {
    static NUMBER: PerProcess<u32> = PerProcess::new();
    assert_eq!(*NUMBER.get_or_init(|| 1), 1);
    assert!(holds_in_child(false, || NUMBER.get().is_none() && *NUMBER.get_or_init(|| 2) == 2));
    assert_eq!(NUMBER.get(), Some(&1));
}

#[test]
fn a_child_can_neither_take_nor_release_what_a_lock_holds() {
    static DROPPED: AtomicBool = AtomicBool::new(false);
    struct Resource;
    impl Drop for Resource {
        fn drop(&mut self) {
            DROPPED.store(true, Ordering::SeqCst);
        }
    }
    let mut lock = Some(Lock::new(Resource));
    for raw in [false, true] {
        assert!(holds_in_child(raw, || {
            let refused = lock.as_ref().unwrap().lock().err() == Some(Refused::Inherited);
            lock = None;
            refused && !DROPPED.load(Ordering::SeqCst)
        }));
    }
    drop(lock);
    assert!(DROPPED.load(Ordering::SeqCst));
}

#[test]
fn a_child_closes_our_descriptors_and_no_others() {
    let (ours, theirs) = UnixStream::pair().unwrap();
    let ours = Descriptor::open(|| std::io::Result::Ok(OwnedFd::from(ours))).unwrap();
    let (our_number, their_number) = (ours.as_raw_fd(), theirs.as_raw_fd());
    // SAFETY: asking about a descriptor changes nothing.
    let open = |fd| unsafe { libc::fcntl(fd, libc::F_GETFD) } >= 0;
    assert!(holds_in_child(false, || !open(our_number) && open(their_number)));
    assert!(holds_in_child(true, || {
        // SAFETY: the child takes our number for a file of its own before it first calls us.
        unsafe { libc::dup2(their_number, our_number) };
        selvedge_process::Generation::current();
        open(our_number)
    }));
    assert!(open(our_number));
}

#[test]
fn a_child_keeps_an_eventfd_of_its_own_that_has_the_number_of_ours() {
    let open = || rustix::event::eventfd(0, rustix::event::EventfdFlags::CLOEXEC);
    let (kept, replaced) = (Descriptor::open(open).unwrap(), Descriptor::open(open).unwrap());
    let (kept, replaced, theirs) = (kept.as_raw_fd(), replaced.as_raw_fd(), open().unwrap());
    // SAFETY: the child takes our number before it first calls us, and then only asks about it.
    assert!(holds_in_child(true, || unsafe {
        libc::dup2(theirs.as_raw_fd(), replaced);
        selvedge_process::Generation::current();
        libc::fcntl(replaced, libc::F_GETFD) >= 0 && libc::fcntl(kept, libc::F_GETFD) < 0
    }));
}

#[test]
fn a_fork_waits_for_a_slow_call_into_another_library() {
    static IS_INSIDE: AtomicBool = AtomicBool::new(false);
    let call = std::thread::spawn(|| {
        selvedge_process::between_forks(|| {
            IS_INSIDE.store(true, Ordering::SeqCst);
            std::thread::sleep(std::time::Duration::from_millis(1500));
            IS_INSIDE.store(false, Ordering::SeqCst);
        })
    });
    while !IS_INSIDE.load(Ordering::SeqCst) && !call.is_finished() {
        std::thread::yield_now();
    }
    assert!(holds_in_child(false, || !IS_INSIDE.load(Ordering::SeqCst)));
    call.join().unwrap();
}

#[test]
fn another_library_can_call_back_and_fork() {
    use selvedge_process::between_forks;
    assert!(between_forks(|| between_forks(|| holds_in_child(false, || true))));
}
