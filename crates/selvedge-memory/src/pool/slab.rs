//! One whole mapping together with its registration.

use std::io;
use std::ops::Range;
use std::ptr;

use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use selvedge_process::Generation;

use crate::{Access, Registrar};

/// The size of every slab, which is one huge page.
pub const SLAB: usize = 2 << 20;

struct Mapping {
    start: usize,
    generation: Generation,
}

impl Mapping {
    /// A huge page is reserved by the `mmap`, so a shortage is an error here and not a signal later.
    fn new(huge: bool) -> io::Result<Self> {
        let size = if huge { MapFlags::HUGETLB | MapFlags::HUGE_2MB } else { MapFlags::empty() };
        let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | size);
        // SAFETY: a fresh mapping at an address of the kernel's choice aliases nothing.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), SLAB, access, flags) }?;
        Ok(Self { start: start.expose_provenance(), generation: Generation::current() })
    }

    fn pointer(&self) -> *mut libc::c_void {
        ptr::with_exposed_provenance_mut(self.start)
    }

    /// A fork would otherwise copy every pinned page, and fail if it found no huge page to copy to.
    fn hide_from_children(&self) -> io::Result<()> {
        // SAFETY: a child never touches or unmaps what its parent's generation mapped.
        Ok(unsafe { mm::madvise(self.pointer(), SLAB, Advice::LinuxDontFork) }?)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.generation.is_current() {
            // SAFETY: this value owns the mapping, and the device has let go of it.
            let _ = unsafe { mm::munmap(self.pointer(), SLAB) };
        }
    }
}

/// [`SLAB`] registered bytes. Neither half can exist without the other, so a failure part of the way
/// through leaves nothing behind.
pub struct Slab<R> {
    /// Declared first, so that it is released before the memory is.
    registration: R,
    mapping: Mapping,
}

impl<R> Slab<R> {
    /// A slab on a huge page if one can be had and registered, and on small pages if not.
    pub fn new(device: &impl Registrar<Registration = R>) -> io::Result<Self> {
        Self::on_pages(device, true).or_else(|error| {
            log::debug!("a pool uses small pages, because a huge one failed: {error}");
            Self::on_pages(device, false)
        })
    }

    fn on_pages(device: &impl Registrar<Registration = R>, huge: bool) -> io::Result<Self> {
        let mapping = Mapping::new(huge)?;
        mapping.hide_from_children()?;
        let registration = device.register(mapping.start..mapping.start + SLAB, Access::Local)?;
        Ok(Self { registration, mapping })
    }

    /// The addresses of its bytes.
    pub fn range(&self) -> Range<usize> {
        self.mapping.start..self.mapping.start + SLAB
    }

    /// What the device returned for it.
    pub fn registration(&self) -> &R {
        &self.registration
    }
}
