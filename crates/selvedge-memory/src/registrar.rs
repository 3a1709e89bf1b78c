//! What pools and the registration cache need from a device.

use std::io;
use std::ops::Range;

/// What a device may do to registered memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Read it, for this process or for a peer that is given the key.
    Read,
    /// Write it, for this process or for a peer that is given the key.
    Write,
    /// Read and write it, for this process alone.
    Local,
}

/// A device that must be told about memory before it can reach it.
pub trait Registrar {
    /// Keeps the pages pinned. Dropping it is the only way to release them.
    type Registration;

    /// Pins the pages that are behind `range` now. It may allocate, unmap and call `madvise`.
    fn register(&self, range: Range<usize>, access: Access) -> io::Result<Self::Registration>;
}
