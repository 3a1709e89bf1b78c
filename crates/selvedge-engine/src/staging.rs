//! Buffers in GPU memory. A link sees only host memory, so their frames pass through a bounded amount
//! of it. Only a direct copy is given the GPU's own addresses.

use selvedge_memory::{Buffer, Source, Target};
use selvedge_transport::{LinkId, Transport};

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

/// Lets `change` work on `buffer`, or on a host copy of it that is then written back.
#[inline]
pub(crate) fn update(buffer: &Buffer, change: impl FnOnce(&Buffer)) -> Result {
    if buffer.has_device_memory() {
        return selvedge_gpu::update(buffer, change).map_err(|_| FAILED);
    }
    change(buffer);
    Ok(())
}

/// A host copy of the start of a frame's body.
pub(crate) struct Staged(pub Result<Vec<u8>>);

impl Staged {
    #[cold]
    pub fn of(body: &Buffer, len: usize) -> Box<Self> {
        let mut bytes = vec![0; len];
        Box::new(Self(read(body, 0, bytes.as_mut_slice().into()).map(|_| bytes)))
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
    (transport, scratch): (&mut impl Transport, &mut Box<[u8]>),
    link: LinkId,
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
