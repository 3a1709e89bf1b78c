//! Buffers in GPU memory. A link sees only host memory, so their frames pass through a bounded amount
//! of it. Only a direct copy is given the GPU's own addresses.

use std::sync::{Mutex, PoisonError};

use selvedge_memory::{Buffer, Source, Target};
use selvedge_process::PerProcess;
use selvedge_transport::{LaneId, Lanes};

use crate::{Error, Result};

/// The longest frame that is cut from GPU memory, which is what one link can hold of it.
pub(crate) const FRAME: usize = 512 << 10;
/// From this size up, a direct copy is worth trying whatever the link says of host memory.
pub(crate) const DIRECT_FROM: usize = 32 << 10;
/// How an operation fails when the GPU's driver does.
pub(crate) const FAILED: Error = Error::System(selvedge_ffi::FI_EIO);

/// [`Buffer::read`], for any kind of memory.
#[inline]
pub fn read(buffer: &Buffer, offset: usize, target: Target<'_>) -> Result<usize> {
    match buffer.has_device_memory() {
        false => Ok(buffer.read(offset, target)),
        true => selvedge_gpu::load(buffer, offset, target).map_err(|_| FAILED),
    }
}

/// [`Buffer::write`], for any kind of memory.
#[inline]
pub fn write(buffer: &Buffer, offset: usize, source: Source<'_>) -> Result<usize> {
    match buffer.has_device_memory() {
        false => Ok(buffer.write(offset, source)),
        true => selvedge_gpu::store(buffer, offset, source).map_err(|_| FAILED),
    }
}

/// Copies all of `from` to the start of `to`, whatever kind of memory each is.
pub fn copy(from: &Buffer, to: &Buffer) -> Result {
    if let Some(source) = from.as_source() {
        return write(to, 0, source).map(drop);
    }
    let mut bounce = vec![0; from.len().min(FRAME)];
    (0..from.len()).step_by(FRAME).try_for_each(|offset| {
        let count = read(from, offset, bounce.as_mut_slice().into())?;
        write(to, offset, bounce[..count].into()).map(drop)
    })
}

/// The bytes that an [`update`] works on.
#[derive(Clone, Copy)]
pub(crate) enum Updated<'a> {
    InPlace(&'a Buffer),
    HostCopy(Target<'a>),
}

impl<'a> Updated<'a> {
    pub fn len(self) -> usize {
        match self {
            Self::InPlace(buffer) => buffer.len(),
            Self::HostCopy(copy) => copy.len(),
        }
    }

    /// From `offset` to the end of its piece.
    pub fn target_at(self, offset: usize) -> Target<'a> {
        match self {
            Self::InPlace(buffer) => buffer.target_at(offset),
            Self::HostCopy(copy) => copy.skip(offset),
        }
    }

    pub fn read(self, offset: usize, target: Target<'_>) -> usize {
        match self {
            Self::InPlace(buffer) => buffer.read(offset, target),
            Self::HostCopy(copy) => target.copy_from(copy.skip(offset).as_source()),
        }
    }

    pub fn write(self, offset: usize, source: Source<'_>) -> usize {
        match self {
            Self::InPlace(buffer) => buffer.write(offset, source),
            Self::HostCopy(copy) => copy.skip(offset).copy_from(source),
        }
    }
}

/// Lets `change` work on `buffer`, or on a host copy of it that is then written back.
#[inline]
pub(crate) fn update(buffer: &Buffer, change: impl FnOnce(Updated<'_>)) -> Result {
    if buffer.has_device_memory() {
        return selvedge_gpu::update(buffer, |copy| change(Updated::HostCopy(copy)))
            .map_err(|_| FAILED);
    }
    change(Updated::InPlace(buffer));
    Ok(())
}

/// A host copy of the start of a frame's body, once it has been asked for.
#[derive(Default)]
pub(crate) struct Staged(Option<Box<HostCopy>>);

#[derive(Default)]
struct HostCopy {
    bytes: Vec<u8>,
    error: Option<Error>,
}

/// Copies that are kept for use again, so that steady traffic allocates nothing.
static SPARE: PerProcess<Mutex<[Option<Box<HostCopy>>; 8]>> = PerProcess::new();

fn with_spares<T>(work: impl FnOnce(&mut [Option<Box<HostCopy>>]) -> T) -> T {
    work(&mut *SPARE.get_or_init(Mutex::default).lock().unwrap_or_else(PoisonError::into_inner))
}

impl Staged {
    /// The first `len` bytes of `body`, or `None` if they cannot be read.
    #[cold]
    pub fn bytes(&mut self, body: &Buffer, len: usize) -> Option<&[u8]> {
        let copy = self.0.get_or_insert_with(|| {
            let spare = with_spares(|spares| spares.iter_mut().find_map(Option::take));
            let mut copy = spare.unwrap_or_default();
            copy.bytes.resize(len.max(copy.bytes.len()), 0);
            copy.error = read(body, 0, (&mut copy.bytes[..len]).into()).err();
            copy
        });
        copy.bytes.get(..len).filter(|_| copy.error.is_none())
    }

    /// What [`Staged::bytes`] last read, and perhaps more.
    pub fn bytes_so_far(&self) -> Option<&[u8]> {
        Some(&self.0.as_ref()?.bytes)
    }

    #[inline]
    pub fn error(&self) -> Option<Error> {
        self.0.as_ref()?.error
    }
}

impl Drop for Staged {
    #[inline(always)]
    fn drop(&mut self) {
        #[cold]
        fn keep(copy: Box<HostCopy>) {
            with_spares(|spares| {
                spares.iter_mut().find(|spare| spare.is_none()).map(|spare| *spare = Some(copy))
            });
        }
        if let Some(copy) = self.0.take() {
            keep(copy);
        }
    }
}

/// Bytes that were taken from a link, and whether they reached their place.
pub(crate) struct Taken {
    pub count: usize,
    pub placed: bool,
}

/// Reads up to `most` bytes from a link into GPU memory, by way of `scratch`.
#[cold]
pub(crate) fn receive(
    (transport, scratch): (&mut impl Lanes, &mut Box<[u8]>),
    link: LaneId,
    (buffer, offset): (&Buffer, usize),
    most: usize,
) -> Taken {
    let most = most.min(buffer.len().saturating_sub(offset));
    if scratch.len() < most.min(FRAME) {
        *scratch = vec![0; FRAME].into();
    }
    let mut taken = Taken { count: 0, placed: true };
    while taken.count < most {
        let wanted = (most - taken.count).min(scratch.len());
        let count = transport.read(link, (&mut scratch[..wanted]).into());
        let arrived = scratch[..count].into();
        taken.placed = taken.placed && write(buffer, offset + taken.count, arrived).is_ok();
        taken.count += count;
        if count < wanted {
            break;
        }
    }
    taken
}
