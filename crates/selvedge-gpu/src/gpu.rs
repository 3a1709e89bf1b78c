//! The handles that domains and regions hold.

use std::io::{self, Result};
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use selvedge_memory::Segment;
use selvedge_process::{Descriptor, Generation};

use crate::adapter::whole_pages;
use crate::address::{Marked, Policy};
use crate::registration::Registration;
use crate::runtime::{Runtime, Session, Use, outside, overlap};

/// Keeps GPU support running. A forked child can neither use nor release its parent's.
pub struct Gpu {
    runtime: Arc<Session>,
    generation: Generation,
}

impl Gpu {
    /// Loads the driver, unless that has been done.
    pub fn open() -> Result<Self> {
        Runtime::get_or_start().map(Self::holding)
    }

    pub(crate) fn holding(runtime: Arc<Session>) -> Self {
        Self { runtime, generation: Generation::current() }
    }

    pub(crate) fn runtime(&self) -> Result<&Arc<Session>> {
        let inherited = || io::Error::other("GPU memory belongs to the parent of this process");
        self.generation.is_current().then_some(&self.runtime).ok_or_else(inherited)
    }

    /// Whether data can move under [`Policy::no_api`].
    pub fn works_without_api(&self) -> bool {
        self.runtime().is_ok_and(|runtime| runtime.device.maps_without_api())
    }

    /// Whether an address that came with no descriptor is surely the host's.
    #[inline]
    pub fn is_host(&self, address: usize) -> bool {
        self.generation.is_current() && self.runtime.device.is_host(address)
    }

    /// Marks a piece that came with no descriptor, if it is in GPU memory. It may wait for the program's own copies.
    pub fn classify(&self, piece: Segment, policy: Policy) -> Result<Segment> {
        let runtime = self.runtime()?;
        let on_device = match policy.no_api {
            _ if piece.len == 0 => false,
            true => runtime.claims.find(&range_of(piece)?).is_some(),
            false => match runtime.device.locate(piece.address)? {
                Some(first) => {
                    if range_of(piece)?.end > first.range.end {
                        runtime.locate(&range_of(piece)?)?;
                    }
                    runtime.device.order(&first);
                    true
                }
                None => false,
            },
        };
        if on_device { mark(piece, policy, policy.no_api) } else { Ok(piece) }
    }

    /// Marks a region's piece if it is in GPU memory, and gives its parts that are each to be claimed.
    ///
    /// That is all of it, unless it has been rounded out to host pages, as the NCCL plug-in does. It may then run
    /// into other allocations, or at its ends into none. At its start that is looked into only if it `is_declared`.
    pub fn survey(
        &self,
        piece: &mut Segment,
        policy: Policy,
        is_declared: bool,
    ) -> Result<Vec<Segment>> {
        let (runtime, range) = (self.runtime()?, range_of(*piece)?);
        let starts_inside = !range.is_empty() && runtime.device.locate(range.start)?.is_some();
        let parts = match starts_inside.then(|| runtime.locate(&range)) {
            Some(Ok(_)) => vec![*piece],
            _ if (starts_inside || is_declared) && whole_pages(range.clone()) == range => {
                parts_of_pages(runtime, range)?
            }
            Some(Err(error)) => return Err(error),
            None => Vec::new(),
        };
        if !parts.is_empty() {
            *piece = mark(*piece, policy, true)?;
        }
        Ok(parts)
    }

    /// Registers GPU memory for as long as the claim lives. `dma_buf` is a file for the same memory, with the address
    /// of its first byte. If it `needs_dma_buf` and has none, that is made now.
    pub fn claim(
        &self,
        piece: Segment,
        dma_buf: Option<(BorrowedFd<'_>, usize)>,
        needs_dma_buf: bool,
    ) -> Result<Claim> {
        let (runtime, range) = (self.runtime()?, range_of(piece)?);
        let (allocation, _) = runtime.locate(&range)?;
        let is_ordered = runtime.device.order(&allocation);
        let place = Marked { address: range.start, policy: Policy::default(), claimed: false };
        let supplied = match dma_buf {
            Some((_, base)) if base > range.start => return Err(io::ErrorKind::InvalidInput.into()),
            Some((file, base)) => Some((Descriptor::open(|| file.try_clone_to_owned())?, base)),
            None if needs_dma_buf && allocation.resident => {
                let pages = whole_pages(range.clone());
                runtime.device.dma_buf(&allocation, pages.clone()).ok().zip(Some(pages.start))
            }
            None => None,
        };
        let device = runtime.device.clone();
        let registration = match supplied {
            Some(_) => Arc::new(Registration::new(device, allocation, range.clone(), supplied)),
            None => runtime.find_or_make(place, piece.len, Use::Direct)?,
        };
        runtime.claims.add(registration.clone(), range.clone());
        Ok(Claim { registration, range, is_ordered, gpu: Self::holding(runtime.clone()) })
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        if !self.generation.is_current() {
            // A child's reference is never given up, so it releases nothing of its parent's.
            std::mem::forget(self.runtime.clone());
        }
    }
}

/// What lies in each allocation of some whole `pages`. There is none if they are the host's.
fn parts_of_pages(runtime: &Runtime, pages: Range<usize>) -> Result<Vec<Segment>> {
    /// Every allocation starts at a multiple of this.
    const ALIGNMENT: usize = 256;
    let (mut parts, mut address, page) = (Vec::new(), pages.start, rustix::param::page_size());
    while address < pages.end {
        let is_at_an_end = address - pages.start < page || pages.end - address <= page;
        match runtime.device.locate(address)? {
            Some(found) => {
                let len = found.range.end.clamp(address + 1, pages.end) - address;
                parts.push(Segment { address, len });
                address += len;
            }
            None if is_at_an_end => address = (address + 1).next_multiple_of(ALIGNMENT),
            None if parts.is_empty() => break,
            None => return Err(outside()),
        }
    }
    Ok(parts)
}

fn range_of(piece: Segment) -> Result<Range<usize>> {
    Ok(piece.address..piece.address.checked_add(piece.len).ok_or(io::ErrorKind::InvalidInput)?)
}

fn mark(piece: Segment, policy: Policy, claimed: bool) -> Result<Segment> {
    let address = Marked { address: piece.address, policy, claimed }.encode(piece.len);
    Ok(Segment { address: address.ok_or(io::ErrorKind::InvalidInput)?, len: piece.len })
}

/// A region's reference to its registration. The program promises that the memory is allocated while it uses the region.
pub struct Claim {
    /// The runtime has a reference too, which a forked child leaves there.
    registration: Arc<Registration>,
    range: Range<usize>,
    is_ordered: bool,
    gpu: Gpu,
}

impl Claim {
    /// Whether the program's blocking copies have landed when they return. If not, only an operation of its own
    /// can wait for them, and so peers must not reach the memory.
    pub fn is_ordered(&self) -> bool {
        self.is_ordered
    }

    /// Marks `piece` for an operation, or returns `None` if it lies outside the claim.
    pub fn mark(&self, piece: Segment, policy: Policy) -> Option<Segment> {
        self.registration.holds(&range_of(piece).ok()?).then_some(())?;
        if !self.is_ordered && !policy.no_api {
            self.gpu.runtime().ok()?.device.order(&self.registration.allocation);
        }
        mark(piece, policy, true).ok()
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let Ok(runtime) = self.gpu.runtime() else { return };
        let ours = &self.registration;
        runtime.claims.remove(ours, &self.range);
        // Mappings made on the claim's word alone cannot be checked once it has gone.
        if !ours.allocation.shareable {
            runtime.forget(&ours.range);
        }
        // The program may free the memory next, and gets it back only if nothing of ours holds it.
        let is_unclaimed = |range: &_| overlap(range, &ours.range) && !runtime.claims.touch(range);
        runtime.evict(|known| is_unclaimed(&known.range));
        crate::share::recall(runtime, is_unclaimed);
    }
}
