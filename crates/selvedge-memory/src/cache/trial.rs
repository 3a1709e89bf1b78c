//! Tries whether the kernel counts the unmappings that are under way. Before Linux 5.15, unless the fix
//! was carried back, it has one flag, which one thread's event clears while another's is still unread.
//! The cache could then serve a stale registration.

use std::io;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::yield_now;

use rustix::mm::{self, MapFlags, ProtFlags};
use selvedge_process::service;

use super::userfault::Userfault;

/// Has two threads each replace a watched page, and reads their events one at a time. Nothing else
/// may be using `file`.
pub fn counts_changes(file: &Userfault) -> io::Result<bool> {
    let (page, access) = (rustix::param::page_size(), ProtFlags::READ | ProtFlags::WRITE);
    // SAFETY: a fresh mapping at an address of the kernel's choice aliases nothing.
    let start =
        unsafe { mm::mmap_anonymous(ptr::null_mut(), 2 * page, access, MapFlags::PRIVATE) }?;
    let pages = [0, page].map(|offset| start.expose_provenance() + offset);
    let first_byte = ptr::with_exposed_provenance_mut::<u8>;
    let (finished, failed) = (Arc::new(AtomicU8::new(0)), Arc::new(AtomicU8::new(0)));
    let replace = |address: usize| {
        // SAFETY: the page is ours.
        unsafe { first_byte(address).write_volatile(1) };
        file.watch(&(address..address + page))?;
        let (finished, failed) = (finished.clone(), failed.clone());
        service::spawn("selvedge-trial", move || {
            let flags = MapFlags::PRIVATE | MapFlags::FIXED;
            // SAFETY: the page is ours, and stays mapped until this thread has finished.
            let made = unsafe {
                mm::mmap_anonymous(first_byte(address).cast(), page, ProtFlags::empty(), flags)
            };
            failed.fetch_add(made.is_err().into(), SeqCst);
            finished.fetch_add(1, SeqCst);
        })
    };
    let started = pages.map(replace);
    let wait_for = |is_done: &dyn Fn() -> bool| {
        while !is_done() && failed.load(SeqCst) == 0 {
            yield_now();
        }
    };
    let mut counts = false;
    if started.iter().all(Result::is_ok) {
        // A page is replaced after its change has been counted, and before its event is sent.
        wait_for(&|| pages.into_iter().all(is_untouched) || finished.load(SeqCst) > 0);
        wait_for(&|| file.read::<1>().count() == 1 || !file.is_changing());
        wait_for(&|| finished.load(SeqCst) > 0);
        counts = file.is_changing() && failed.load(SeqCst) == 0;
    }
    while usize::from(finished.load(SeqCst)) < started.iter().flatten().count() {
        file.read::<1>().for_each(drop);
        yield_now();
    }
    pages.iter().for_each(|address| file.unwatch(&(*address..address + page)));
    // SAFETY: the mapping is ours, and its threads are done with it.
    unsafe { mm::munmap(start, 2 * page) }?;
    started.into_iter().try_for_each(|started| started).map(|()| counts && !file.is_changing())
}

/// Whether no memory is behind a page.
fn is_untouched(address: usize) -> bool {
    let mut state = 0;
    // SAFETY: the call writes one byte for the one page.
    unsafe { libc::mincore(ptr::without_provenance_mut(address), 1, &mut state) };
    state & 1 == 0
}
