//! GPU memory that we allocate, for programs that have no CUDA code of their own.

use std::io;

use selvedge_memory::{Buffer, Segment};

use crate::device::Block;
use crate::{Claim, Gpu, Policy};

/// Zeroed GPU memory, which is freed on drop.
pub struct Owned {
    marked: Segment,
    claim: Option<Claim>,
    /// `None` if it is empty, which the driver does not allow.
    block: Option<Box<dyn Block>>,
    gpu: Gpu,
}

impl Owned {
    /// Allocates `len` bytes on GPU number `ordinal`.
    pub fn new(ordinal: i32, len: usize) -> io::Result<Self> {
        let (gpu, marked) = (Gpu::open()?, Segment::default());
        let device = &gpu.runtime()?.device;
        let block = (len > 0).then(|| device.allocate(device.start(ordinal)?, len)).transpose()?;
        let mut owned = Self { marked, claim: None, block, gpu };
        if let Some(block) = &owned.block {
            let piece = Segment { address: block.range().start, len };
            owned.claim = Some(owned.gpu.claim(piece, None, false)?);
            let marked =
                owned.claim.as_ref().and_then(|claim| claim.mark(piece, Policy::default()));
            owned.marked = marked.ok_or(io::ErrorKind::InvalidData)?;
        }
        let zeroes = vec![0; len.min(1 << 20)];
        for offset in (0..len).step_by(1 << 20) {
            crate::store(&owned.buffer(), offset, zeroes.as_slice().into())?;
        }
        Ok(owned)
    }

    /// Its bytes. Once this value has been dropped, using them is an error or reaches other GPU memory,
    /// and never touches the host's.
    pub fn buffer(&self) -> Buffer {
        // SAFETY: a marked address is reached only through this crate, which asks the driver about it.
        unsafe {
            Buffer::new(std::ptr::with_exposed_provenance(self.marked.address), self.marked.len)
        }
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        self.claim = None;
        match (self.gpu.runtime(), self.block.take()) {
            (Ok(runtime), Some(block)) => runtime.forget(&block.range()),
            // In a forked child it is still the parent's.
            (_, block) => std::mem::forget(block),
        }
    }
}
