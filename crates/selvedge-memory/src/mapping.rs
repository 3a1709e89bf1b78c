//! Pages of our own, and pages shared with another process through a sealed, nameless file.

use std::io;
use std::os::fd::AsFd;
use std::ptr::{self, NonNull};

use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use selvedge_process::{Descriptor, Generation};

/// Pages that a forked child does not get. A fork would otherwise copy each one that is pinned, and fail
/// if it found no huge page to copy to.
#[derive(Debug)]
pub struct Mapping {
    start: NonNull<u8>,
    len: usize,
    generation: Generation,
}

// SAFETY: the mapping is reached only through raw pointers, from any thread.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

const ACCESS: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

impl Mapping {
    /// `len` zeroed bytes. A huge page is reserved now, so a shortage is an error here and not a signal
    /// later.
    pub fn private(len: usize, is_huge: bool) -> io::Result<Self> {
        let size = if is_huge { MapFlags::HUGETLB | MapFlags::HUGE_2MB } else { MapFlags::empty() };
        let flags = MapFlags::PRIVATE | size;
        // SAFETY: a fresh mapping at an address of the kernel's choice aliases nothing, and `drop`
        // leaves it alone in a child.
        unsafe {
            let start = mm::mmap_anonymous(ptr::null_mut(), len, ACCESS, flags)?;
            let mapping = Self::owning(start.cast(), len)?;
            mm::madvise(start, len, Advice::LinuxDontFork)?;
            Ok(mapping)
        }
    }

    fn owning(start: *mut u8, len: usize) -> io::Result<Self> {
        let start = NonNull::new(start).ok_or(Errno::NOMEM)?;
        Ok(Self { start, len, generation: Generation::current() })
    }

    /// The first byte, which is aligned to a page.
    #[inline(always)]
    pub fn start(&self) -> NonNull<u8> {
        self.start
    }
}

/// A mapping that no peer can shrink.
#[derive(Debug)]
pub struct SharedMapping(Mapping);

fn shortage(len: usize, errno: Errno) -> io::Error {
    let text = format!("cannot reserve {len} bytes of shared memory: {errno}");
    io::Error::new(io::ErrorKind::OutOfMemory, text)
}

impl SharedMapping {
    /// Makes `len` zeroed bytes, and the file through which a peer maps them. Only the first
    /// `reserved` may be touched before a [`SharedMapping::reserve`].
    pub fn create(name: &str, len: usize, reserved: usize) -> io::Result<(Self, Descriptor)> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = Descriptor::open(|| fs::memfd_create(name, flags))?;
        fs::ftruncate(&file, len as u64).map_err(|errno| shortage(len, errno))?;
        Self::reserve(&file, 0, reserved)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok((Self::map(&file, len)?, file))
    }

    /// Gets pages for part of `file` now, so that a shortage is an error here and not a signal later.
    pub fn reserve(file: impl AsFd, offset: usize, len: usize) -> io::Result<()> {
        let reserve = || fs::fallocate(&file, FallocateFlags::empty(), offset as u64, len as u64);
        match rustix::io::retry_on_intr(reserve) {
            Ok(()) | Err(Errno::OPNOTSUPP | Errno::NOSYS) => Ok(()),
            Err(errno) => Err(shortage(len, errno)),
        }
    }

    /// Maps `len` reserved bytes from `offset` now. That is quicker than a fault for each page, here and at the peer.
    pub fn populate(&self, offset: usize, len: usize) {
        let start = self.start().as_ptr().wrapping_add(offset).cast();
        // SAFETY: the advice changes no byte. A kernel before 5.14 refuses it, and takes the faults.
        let _ = unsafe { mm::madvise(start, len, Advice::LinuxPopulateWrite) };
    }

    /// Maps a peer's file, which must be sealed at `len` bytes.
    pub fn map(file: impl AsFd, len: usize) -> io::Result<Self> {
        let sealed = fs::fcntl_get_seals(&file)?.contains(SealFlags::SHRINK);
        if !sealed || fs::fstat(&file)?.st_size as u64 != len as u64 {
            return Err(io::Error::other("the shared memory is not sealed at the agreed size"));
        }
        // SAFETY: a fresh mapping at an address of the kernel's choice aliases nothing of ours.
        let start = unsafe { mm::mmap(ptr::null_mut(), len, ACCESS, MapFlags::SHARED, file, 0)? };
        // SAFETY: the mapping is ours, and `drop` leaves it alone in a child.
        let _ = unsafe { mm::madvise(start, len, Advice::LinuxDontFork) };
        Mapping::owning(start.cast(), len).map(Self)
    }

    /// See [`Mapping::start`].
    #[inline(always)]
    pub fn start(&self) -> NonNull<u8> {
        self.0.start
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.generation.is_current() {
            // SAFETY: this value owns the mapping.
            let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.len) };
        }
    }
}
