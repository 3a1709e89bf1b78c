//! Letting a network reach GPU memory directly. What it makes of the memory belongs to that memory's
//! [`Registration`], so it is made once, and released after its last use.

use std::any::Any;
use std::io::{self, Result};
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::task::Poll;

use selvedge_discovery::{Distance, PciAddress};
use selvedge_memory::{Buffer, Segment};

use crate::address::Marked;
use crate::registration::Registration;
use crate::runtime::{Runtime, Use};
use crate::staging::Download;
use crate::statistics::{Path, count, explain};

/// How an adapter is to reach GPU memory.
#[derive(Clone, Debug)]
pub enum Reach<'a> {
    /// The file's bytes from `offset` on are to be known by the addresses in `range`.
    DmaBuf {
        /// Open only for the call.
        file: BorrowedFd<'a>,
        /// Where `range` starts in the file.
        offset: u64,
        /// Device addresses.
        range: Range<usize>,
    },
    /// By device address, through a kernel module such as nvidia-peermem.
    PeerMemory(Range<usize>),
}

/// Stands for one opening of an RDMA device, or one endpoint of another library.
#[derive(Default)]
pub struct Adapter {
    identity: Arc<()>,
    location: Option<PciAddress>,
}

impl Adapter {
    /// One whose place is known. It is kept from GPUs on another socket, which do better through host memory.
    pub fn at(location: Option<PciAddress>) -> Self {
        Self { location, ..Self::default() }
    }

    fn is_far_from(&self, memory: &Registration) -> bool {
        let distance =
            |ours: PciAddress| ours.distance_to(memory.device.location(memory.allocation.site)?);
        self.location.and_then(distance) == Some(Distance::AcrossSockets)
    }

    /// Lets a device reach a marked piece. `register` is offered a dma-buf first and the bare
    /// addresses second, unless something has been made of that memory with these `rights` already.
    pub fn reach<T: Any + Send + Sync>(
        &self,
        piece: Segment,
        rights: u64,
        register: impl Fn(Reach<'_>) -> Result<T>,
    ) -> Result<Reached<T>> {
        self.attach(piece, rights, |memory| {
            let range = memory.range.clone();
            let by_file = match &memory.supplied {
                Some((file, base)) => {
                    let offset = (range.start - base) as u64;
                    register(Reach::DmaBuf { file: file.as_fd(), offset, range })
                }
                None if Marked::decode(piece.address).policy.no_api => {
                    Err(io::ErrorKind::Unsupported.into())
                }
                None => {
                    let range = whole_pages(range);
                    // The adapter keeps its own reference to the dma-buf, so the file can close.
                    let file = memory.device.dma_buf(&memory.allocation, range.clone());
                    file.and_then(|file| {
                        register(Reach::DmaBuf { file: file.as_fd(), offset: 0, range })
                    })
                }
            };
            by_file.or_else(|first| {
                let is_exhausted = first.kind() == io::ErrorKind::OutOfMemory;
                let second = register(Reach::PeerMemory(memory.range.clone()));
                second.map_err(|second| if is_exhausted { first } else { second })
            })
        })
    }

    /// As [`Adapter::reach`], for a library that is given addresses and the GPU's number. It talks
    /// to the GPU's driver itself, so it gets no piece for which the compute API is forbidden.
    pub fn lend<T: Any + Send + Sync>(
        &self,
        piece: Segment,
        rights: u64,
        register: impl Fn(Range<usize>, i32) -> Result<T>,
    ) -> Result<Reached<T>> {
        if Marked::decode(piece.address).policy.no_api {
            return Err(io::ErrorKind::Unsupported.into());
        }
        self.attach(piece, rights, |memory| {
            register(memory.range.clone(), memory.allocation.site.ordinal)
        })
    }

    fn attach<T: Any + Send + Sync>(
        &self,
        piece: Segment,
        rights: u64,
        make: impl Fn(&Registration) -> Result<T>,
    ) -> Result<Reached<T>> {
        let place = Marked::decode(piece.address);
        if place.policy.no_peer_to_peer {
            return Err(io::ErrorKind::Unsupported.into());
        }
        let runtime = Runtime::current()?;
        let registration = runtime.register(place, piece.len, Use::Direct)?;
        // Without the compute API the only other way is to read by gdrcopy, which is slower still.
        let make = || match !place.policy.no_api && self.is_far_from(&registration) {
            true => Err(io::Error::other("the adapter is on another socket than the GPU")),
            false => make(&registration),
        };
        let attachment = registration.attach(&runtime, (&self.identity, rights), make);
        Ok(Reached {
            attachment: attachment.ok_or(io::ErrorKind::Unsupported)?,
            piece: Segment { address: place.address, ..piece },
            place,
            registration,
        })
    }
}

/// GPU memory that an adapter can reach for as long as this lives.
pub struct Reached<T> {
    /// What the adapter made of it.
    pub attachment: Arc<T>,
    /// The piece without its marks.
    pub piece: Segment,
    place: Marked,
    registration: Arc<Registration>,
}

impl<T> Reached<T> {
    /// The adapter has finished. If it wrote, this makes the bytes visible to the GPU. That may take a read
    /// of this address by the adapter, which cannot overtake its writes.
    pub fn finish(&self, written: bool, read_back: impl FnOnce(usize) -> Result<()>) -> Result<()> {
        count(Path::Adapter, self.piece.len);
        let Registration { device, allocation, .. } = &*self.registration;
        if !written || !self.place.policy.no_api && device.flush(allocation).unwrap_or(false) {
            return Ok(());
        }
        let address = self.place.address + self.piece.len.max(1) - 1;
        read_back(address).or_else(|error| {
            explain("a read by the CPU stands in for an adapter's flush", error);
            self.read_byte(address).ok_or_else(|| io::Error::other("cannot read GPU memory"))
        })
    }

    /// It polls, as a read by the adapter does.
    fn read_byte(&self, address: usize) -> Option<()> {
        let piece = Segment { address: Marked { address, ..self.place }.encode(1)?, len: 1 };
        // SAFETY: the byte is ours for as long as this lives, and the download ends here.
        let (byte, mut download) =
            (unsafe { Buffer::from_segments([piece]) }?, Download::default());
        loop {
            match download.poll(&byte) {
                Poll::Ready(has_come) => return has_come.then_some(()),
                Poll::Pending => std::thread::yield_now(),
            }
        }
    }
}

pub(crate) fn whole_pages(range: Range<usize>) -> Range<usize> {
    let page = rustix::param::page_size();
    range.start - range.start % page..range.end.next_multiple_of(page)
}
