//! Finds the executable or library that is calling this one.

use std::ffi::{CStr, CString, c_void};
use std::ops::Range;

use libc::{Elf64_Phdr, PF_R, PF_W, PF_X, PT_LOAD, dl_phdr_info};

/// Our own frames between an entry point and here are far fewer.
const DEPTH: usize = 32;

/// A loaded object, which stays loaded because one of its calls is under way.
pub struct Caller {
    /// Empty for the executable.
    pub path: CString,
    /// Its read-only segments, with those that hold no code first.
    constant: Vec<Range<usize>>,
}

impl Caller {
    /// The nearest object on this thread's stack that is not this library.
    pub fn find() -> Option<Self> {
        let mut frames = [std::ptr::null_mut(); DEPTH];
        // SAFETY: the array has room for as many as are asked for.
        let found = unsafe { libc::backtrace(frames.as_mut_ptr(), DEPTH as i32) };
        let ours = Self::at(Self::find as *const () as usize)?;
        let frames = frames.iter().take(found as usize).map(|frame| frame.addr());
        // A sanitizer's wrapper of `backtrace` comes before our own frames.
        let mut frames = frames.skip_while(|frame| !ours.contains(*frame));
        Self::at(frames.find(|frame| !ours.contains(*frame))?)
    }

    /// Whether any of `marks` is among the object's strings.
    pub fn holds(&self, marks: &[&str]) -> bool {
        // SAFETY: the loader mapped the segment readable, and nothing writes to it.
        let has = |part: &Range<usize>, mark: &str| unsafe {
            !libc::memmem(part.start as _, part.len(), mark.as_ptr().cast(), mark.len()).is_null()
        };
        self.constant.iter().any(|part| marks.iter().any(|mark| has(part, mark)))
    }

    fn contains(&self, address: usize) -> bool {
        self.constant.iter().any(|part| part.contains(&address))
    }

    fn at(address: usize) -> Option<Self> {
        unsafe extern "C" fn visit(object: *mut dl_phdr_info, _: usize, data: *mut c_void) -> i32 {
            // SAFETY: the loader describes a loaded object, and `data` is the pair below.
            let ((address, found), base, path, headers) = unsafe {
                let dl_phdr_info { dlpi_addr, dlpi_name, dlpi_phdr, dlpi_phnum, .. } = *object;
                let headers = std::slice::from_raw_parts(dlpi_phdr, dlpi_phnum.into());
                (&mut *data.cast::<Search>(), dlpi_addr, CStr::from_ptr(dlpi_name), headers)
            };
            *found = Some(Caller::of(base, path, headers)).filter(|one| one.contains(*address));
            found.is_some().into()
        }
        type Search = (usize, Option<Caller>);
        let mut search: Search = (address, None);
        // SAFETY: `search` outlives the call.
        unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
        search.1
    }

    fn of(base: u64, path: &CStr, headers: &[Elf64_Phdr]) -> Self {
        let is_constant =
            |it: &&Elf64_Phdr| it.p_type == PT_LOAD && it.p_flags & (PF_R | PF_W) == PF_R;
        let mut headers: Vec<_> = headers.iter().filter(is_constant).collect();
        headers.sort_by_key(|header| header.p_flags & PF_X);
        let constant = headers.iter().map(|header| {
            let start = base.wrapping_add(header.p_vaddr) as usize;
            start..start + header.p_filesz as usize
        });
        Self { path: path.into(), constant: constant.collect() }
    }
}
