//! Verbs' fork protection, which leaves registered pages out of a child with `madvise`. Any library in
//! the process may have turned it on.

use std::ops::Range;
use std::ptr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, MremapFlags, ProtFlags};
use selvedge_process::PerProcess;

use crate::ffi::{self, Verbs};

/// What keeps a `fork` from taking pinned pages away from the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ForkSafety {
    /// The kernel gives a child copies of them (it says so from Linux 5.13).
    Kernel,
    /// The program has asked verbs to leave them out of a child.
    Program,
    /// We have, for our own pools and queues. The program's memory is then never registered,
    /// because a child would crash on the parts of its heap that were left out.
    OursOnly,
}

impl ForkSafety {
    pub fn of_process(verbs: &Verbs) -> Self {
        static CHOICE: PerProcess<ForkSafety> = PerProcess::new();
        *CHOICE.get_or_init(|| Self::establish(verbs))
    }

    /// Must come before the first object that pins memory.
    fn establish(verbs: &Verbs) -> Self {
        // Once we have turned protection on, verbs can no longer tell us who asked for it.
        static OURS: AtomicBool = AtomicBool::new(false);
        let asked = ["IBV_FORK_SAFE", "RDMAV_FORK_SAFE"].map(std::env::var_os) != [None, None];
        // SAFETY: the call takes no argument.
        match verbs.ibv_is_fork_initialized.map_or(ffi::FORK_DISABLED, |call| unsafe { call() }) {
            ffi::FORK_UNNEEDED => Self::Kernel,
            _ if asked => Self::Program,
            ffi::FORK_ENABLED if !OURS.load(SeqCst) => Self::Program,
            _ => {
                if !OURS.swap(true, SeqCst) {
                    // SAFETY: the call takes no argument.
                    let late = unsafe { (verbs.ibv_fork_init)() } != 0;
                    log::warn!(
                        "this kernel does not copy pinned pages at fork, so long messages are \
                         copied: set IBV_FORK_SAFE=1 for zero-copy RDMA{}",
                        if late { ", and before this program forks" } else { "" }
                    );
                }
                Self::OursOnly
            }
        }
    }
}

/// `ibv_is_fork_initialized` says "unneeded" on a recent kernel even when protection is on. So this
/// has verbs protect the middle of three pages, and sees whether that splits their mapping, which
/// `mremap` tells. After that call the answer cannot change.
fn is_on(verbs: &Verbs) -> bool {
    static ON: PerProcess<bool> = PerProcess::new();
    let page = rustix::param::page_size();
    // SAFETY: the mapping is ours, and cannot grow over its own third page.
    let probe = || unsafe {
        let start =
            mm::mmap_anonymous(ptr::null_mut(), 3 * page, ProtFlags::READ, MapFlags::PRIVATE)
                .ok()?;
        let marked = (verbs.ibv_dontfork_range)(start.addr() + page, page) == 0;
        let split =
            mm::mremap(start, 2 * page, 3 * page, MremapFlags::empty()) == Err(Errno::FAULT);
        if marked {
            (verbs.ibv_dofork_range)(start.addr() + page, page);
        }
        mm::munmap(start, 3 * page).ok().map(|()| split)
    };
    *ON.get_or_init(|| probe().unwrap_or(false))
}

/// What to register in place of `range`, if anything can be.
///
/// `madvise` refuses a part of a huge page. Verbs must not be the one to find that out: a failed
/// `madvise` spoils its counts, which every library in the process shares.
///
/// # Safety
/// `ibv_reg_mr` of the result follows, with no fork in between.
pub unsafe fn acceptable(verbs: &Verbs, range: &Range<usize>) -> Option<Range<usize>> {
    let page = rustix::param::page_size();
    let can_mark = |range: &Range<usize>| {
        let start = range.start - range.start % page;
        // SAFETY: it is the mark that verbs is about to make.
        unsafe {
            mm::madvise(
                ptr::without_provenance_mut(start),
                range.end - start,
                Advice::LinuxDontFork,
            )
        }
        .is_ok()
    };
    if !is_on(verbs) || can_mark(range) {
        return Some(range.clone());
    }
    whole_huge_pages(range).filter(can_mark)
}

/// `range` widened to the pages of the mapping that it starts in, if that makes a difference.
fn whole_huge_pages(range: &Range<usize>) -> Option<Range<usize>> {
    let details = std::fs::read_to_string("/proc/self/smaps").ok()?;
    let holds_start = |line: &&str| {
        let mut bounds = line.split(['-', ' ']).map(|bound| usize::from_str_radix(bound, 16));
        matches!((bounds.next(), bounds.next()), (Some(Ok(a)), Some(Ok(b))) if (a..b).contains(&range.start))
    };
    let mut lines = details.lines().skip_while(|line| !holds_start(line));
    let size = lines.find_map(|line| line.strip_prefix("KernelPageSize:"))?;
    let page = size.split_whitespace().next()?.parse::<usize>().ok()? * 1024;
    let end = range.end.checked_next_multiple_of(page)?;
    Some(range.start - range.start % page..end).filter(|whole| whole != range)
}
