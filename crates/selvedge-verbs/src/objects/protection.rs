//! Verbs' fork protection, which leaves registered pages out of a child with `madvise`. Any library in
//! the process may have turned it on.

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use rustix::mm::{Advice, madvise};
use selvedge_process::PerProcess;

use crate::ffi::{self, Verbs};

/// What keeps a `fork` from taking pinned pages away from the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ForkSafety {
    /// The kernel gives a child copies of them (Linux 5.12 and later).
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

/// `ibv_is_fork_initialized` says "unneeded" on a recent kernel even when protection is on. But only
/// then does marking an address that cannot be mapped fail. After this call, it cannot change.
fn is_on(verbs: &Verbs) -> bool {
    static ON: PerProcess<bool> = PerProcess::new();
    // SAFETY: nothing is mapped at address 0.
    *ON.get_or_init(|| unsafe { (verbs.ibv_dontfork_range)(0, 1) } != 0)
}

/// What to register in place of `range`, which is whole small pages.
///
/// `madvise` refuses a part of a huge page. Verbs must not be the one to find that out: its failure
/// leaves its records cut at that place, and the whole page is then refused too.
///
/// # Safety
/// `ibv_reg_mr` of the result follows, with no fork in between.
pub unsafe fn acceptable(verbs: &Verbs, range: &Range<usize>) -> Range<usize> {
    let start = std::ptr::without_provenance_mut(range.start);
    // SAFETY: it is the mark that verbs is about to make.
    let refused =
        is_on(verbs) && unsafe { madvise(start, range.len(), Advice::LinuxDontFork) }.is_err();
    refused.then(|| whole_huge_pages(range)).flatten().unwrap_or(range.clone())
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
