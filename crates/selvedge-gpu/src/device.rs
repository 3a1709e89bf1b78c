//! All that Selvedge needs from a kind of GPU.

use std::io;
use std::ops::Range;

use selvedge_memory::{Source, Target};
use selvedge_process::Descriptor;

/// What another process opens an allocation with.
pub type Handle = [u8; 64];

/// One allocation, as the driver describes it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Allocation {
    pub range: Range<usize>,
    /// Never used again in this process, though the addresses may be.
    pub id: u64,
    /// Which GPU holds it.
    pub ordinal: i32,
    /// Whatever else the driver needs in order to work on it.
    pub context: usize,
    /// Whether its pages stay in place, so that they can be pinned.
    pub resident: bool,
    /// Whether it has a [`Handle`].
    pub shareable: bool,
}

/// The host's side of a copy.
#[derive(Clone, Copy)]
pub enum Host<'a> {
    Into(Target<'a>),
    From(Source<'a>),
}

impl Host<'_> {
    pub fn size(self) -> usize {
        match self {
            Self::Into(target) => target.len(),
            Self::From(source) => source.len(),
        }
    }

    pub(crate) fn part(self, offset: usize, len: usize) -> Self {
        match self {
            Self::Into(target) => Self::Into(target.skip(offset).take(len)),
            Self::From(source) => Self::From(source.skip(offset).take(len)),
        }
    }
}

/// A GPU driver. Each copy has landed by the time its call returns, and no call changes the calling
/// thread's state.
pub trait Device: Send + Sync {
    /// The allocation that holds `address`, or `None` for memory that the CPU can reach itself.
    fn locate(&self, address: usize) -> io::Result<Option<Allocation>>;

    /// Allocates `len` bytes, which is not 0, on GPU number `ordinal`.
    fn allocate(&self, ordinal: i32, len: usize) -> io::Result<Box<dyn Block>>;

    /// Readies an allocation to be read and written behind its owner's back: the owner's blocking copies
    /// have landed, and later ones will have when they return. If this says false, they may not, and
    /// each use must follow [`Device::await_copies`].
    fn adopt(&self, allocation: &Allocation) -> bool;

    /// Waits for the blocking copies that the allocation's owner has started.
    fn await_copies(&self, allocation: &Allocation);

    /// Copies between `host` and a device address, through a bounded amount of pinned memory.
    fn stage(&self, within: &Allocation, address: usize, host: Host<'_>) -> io::Result<()>;

    /// Copies between two device addresses, one of which lies in `beside`.
    fn copy(&self, beside: &Allocation, to: usize, from: usize, len: usize) -> io::Result<()>;

    /// Whether [`Device::map`] can work at all.
    fn can_map(&self) -> bool;

    /// Whether it also needs no call of the compute API. A window never makes one.
    fn maps_without_api(&self) -> bool;

    /// Pins `range` and lets the CPU reach it.
    fn map(&self, within: &Allocation, range: Range<usize>) -> io::Result<Box<dyn Window>>;

    fn export(&self, allocation: &Allocation) -> io::Result<Handle>;

    /// Opens another process's allocation, for copies to and from `beside`.
    fn import(&self, beside: &Allocation, handle: &Handle) -> io::Result<Box<dyn Block>>;

    /// A dma-buf for `pages`, which are whole host pages.
    fn dma_buf(&self, within: &Allocation, pages: Range<usize>) -> io::Result<Descriptor>;

    /// Makes what an adapter has written visible to the GPU.
    fn flush(&self, allocation: &Allocation) -> io::Result<()>;
}

/// Device memory that the CPU can reach, named by its device addresses. Dropping it unpins.
pub trait Window: Send + Sync {
    fn copy(&self, address: usize, host: Host<'_>) -> io::Result<()>;
}

/// An allocation that we made, or opened from another process. Dropping it frees or closes.
pub trait Block: Send + Sync {
    /// Where it lies in this process.
    fn range(&self) -> Range<usize>;
}
