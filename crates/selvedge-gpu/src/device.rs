//! All that Selvedge needs from a kind of GPU.

use std::io;
use std::ops::Range;

use selvedge_discovery::PciAddress;
use selvedge_memory::{Source, Target};
use selvedge_process::Descriptor;

/// Names an allocation to another process.
pub type Handle = [u8; 64];

/// What another process opens memory with.
pub enum Key {
    /// What this opens cannot be closed without [draining](Block) the GPU.
    Handle(Handle),
    File(Descriptor),
    /// A file for host pages that a GPU copies to and from by itself.
    Pages(Descriptor),
}

/// Where work on some memory is done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Site {
    /// Which GPU holds it.
    pub ordinal: i32,
    /// Whatever else the driver needs in order to work on it.
    pub context: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Way {
    ToHost,
    ToDevice,
    OnDevice,
}

/// One allocation, as the driver describes it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Allocation {
    pub range: Range<usize>,
    /// Never used again in this process, though the addresses may be.
    pub id: u64,
    pub site: Site,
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

/// A GPU driver. No call changes the calling thread's state.
pub trait Device: Send + Sync {
    /// The allocation that holds `address`, or `None` for memory that the CPU can reach itself.
    fn locate(&self, address: usize) -> io::Result<Option<Allocation>>;

    /// Whether `address` is surely the host's. It is quicker than [`Device::locate`].
    fn is_host(&self, address: usize) -> bool;

    /// A site that the program has started, for copies into host memory, and whether all of `range` is
    /// pinned there.
    fn site_for_host(&self, range: Range<usize>) -> Option<(Site, bool)>;

    /// Starts GPU number `ordinal`, for good.
    fn start(&self, ordinal: i32) -> io::Result<Site>;

    fn location(&self, site: Site) -> Option<PciAddress>;

    /// Allocates `len` bytes for the program, which is not 0. Freeing them [drains](Block) the GPU.
    fn allocate(&self, site: Site, len: usize) -> io::Result<Box<dyn Block>>;

    /// Allocates a multiple of 2 MiB for copies to pass through, with its key. Neither freeing it nor closing it
    /// drains the GPU. If it is `on_host` the CPU can reach it too.
    fn allocate_own(
        &self,
        site: Site,
        len: usize,
        on_host: bool,
    ) -> io::Result<(Box<dyn Block>, Key)>;

    /// Waits until the blocking copies of an allocation's owner have landed, so no endpoint may be locked. It says
    /// whether later ones will have when they return. If not, each use of the memory must follow another call.
    fn order(&self, allocation: &Allocation) -> bool;

    fn stream(&self, site: Site) -> io::Result<Box<dyn Stream>>;

    /// Lets every GPU copy to and from host `pages` by itself. Unpinning them [drains](Block) the GPU.
    ///
    /// # Safety
    /// They stay mapped until the result has been dropped.
    unsafe fn pin(&self, site: Site, pages: Range<usize>) -> io::Result<Box<dyn Block>>;

    /// Whether [`Device::map`] can work at all.
    fn can_map(&self) -> bool;

    /// Whether it also needs no call of the compute API. A window never makes one.
    fn maps_without_api(&self) -> bool;

    /// Pins `range` and lets the CPU reach it.
    fn map(&self, within: &Allocation, range: Range<usize>) -> io::Result<Box<dyn Window>>;

    /// The part of an allocation around `address` that one key opens, and that key.
    fn export(&self, within: &Allocation, address: usize) -> io::Result<(Range<usize>, Key)>;

    /// Opens `len` bytes of another process's, for copies at `site`.
    fn import(&self, site: Site, key: &Key, len: usize) -> io::Result<Box<dyn Block>>;

    /// A dma-buf for `pages`, which are whole host pages.
    fn dma_buf(&self, within: &Allocation, pages: Range<usize>) -> io::Result<Descriptor>;

    /// Makes what an adapter has written visible to the GPU. False means that it takes a read to do that.
    fn flush(&self, allocation: &Allocation) -> io::Result<bool>;
}

/// Copies that land in order, and that are not ordered against the program's kernels.
pub trait Stream: Send {
    /// False once the program has destroyed its site.
    fn is_alive(&self) -> bool;

    /// # Safety
    /// Host memory that is named stays valid until the copy has landed, or a wait has returned.
    unsafe fn start(&mut self, way: Way, to: usize, from: usize, len: usize) -> io::Result<()>;

    /// Puts a mark behind the copies so far.
    fn mark(&mut self, number: u64);

    /// Takes off the oldest mark, if all before it have landed.
    fn passed(&mut self) -> io::Result<Option<u64>>;

    /// Waits for every copy, and takes off every mark.
    fn wait(&mut self) -> io::Result<()>;

    /// What waits for the copies so far, while other threads go on using the stream.
    fn waiter(&self) -> Waiter;
}

pub type Waiter = Box<dyn Fn() -> io::Result<()> + Send + Sync>;

/// Device memory that the CPU can reach, named by its device addresses. Dropping it unpins.
pub trait Window: Send + Sync {
    fn copy(&self, address: usize, host: Host<'_>) -> io::Result<()>;
}

/// Memory that we allocated, pinned or opened from another process. Dropping it undoes that.
///
/// Some kinds drain the GPU first: the driver waits for every kernel of the process, and meanwhile lets no thread start
/// a copy or a kernel. One that spins for a message then never ends. The driver cannot be asked whether any is running
/// without spoiling a graph that is being recorded. So those kinds go only when a program closes or frees something.
pub trait Block: Send + Sync {
    /// Where it lies in this process.
    fn range(&self) -> Range<usize>;

    /// False once the program has destroyed its site.
    fn is_alive(&self) -> bool;
}
