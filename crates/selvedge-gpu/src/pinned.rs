//! Host memory that the GPU copies to and from by itself.

use std::io;
use std::sync::{Arc, Mutex};

use selvedge_memory::{Mapping, Source, Target};
use selvedge_process::locked;

use crate::device::{Block, Device, Site};
use crate::slab::{Loan, Slab};
use crate::statistics::explain;

const SLAB: usize = 2 << 20;
/// Beyond this many, a slab is added only for a thread that waits for its copy.
const MOST_SLABS: usize = 16;

/// Our own mapping, so that it outlives the context if the program destroys that.
struct Pages {
    _pin: Option<Box<dyn Block>>,
    _mapping: Mapping,
}

/// It only grows, since unpinning waits for kernels.
#[derive(Default)]
pub struct Pool(Mutex<Vec<Arc<Slab<Pages>>>>);

impl Pool {
    /// `len` bytes, which is not 0. It is refused at the pool's limit, unless the caller `will_wait`.
    pub fn take(
        &self,
        device: &dyn Device,
        site: Site,
        len: usize,
        will_wait: bool,
    ) -> io::Result<Bounce> {
        let mut slabs = locked(&self.0);
        if let Some(loan) = slabs.iter().find_map(|slab| slab.lend(len)) {
            return Ok(Bounce(loan));
        }
        if len > SLAB || slabs.len() >= MOST_SLABS && !will_wait {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        let mapping = Mapping::private(SLAB, false)?;
        let start = mapping.start().as_ptr().expose_provenance();
        // SAFETY: the pin is dropped before the mapping.
        let pin = unsafe { device.pin(site, start..start + SLAB) };
        let pin = pin.inspect_err(|error| explain("staging has no pinned memory", error)).ok();
        let slab = Slab::new(start..start + SLAB, Pages { _pin: pin, _mapping: mapping });
        slabs.push(slab.clone());
        Ok(Bounce(slab.lend(len).ok_or(io::ErrorKind::OutOfMemory)?))
    }
}

/// Some of the pool.
pub struct Bounce(Loan<Pages>);

impl Bounce {
    pub fn address(&self) -> usize {
        self.0.address
    }

    pub fn target(&self) -> Target<'_> {
        // SAFETY: the loan keeps its slab mapped.
        unsafe {
            Target::from_raw(std::ptr::with_exposed_provenance_mut(self.0.address), self.0.len)
        }
    }

    pub fn source(&self) -> Source<'_> {
        self.target().as_source()
    }
}
