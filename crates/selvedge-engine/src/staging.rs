//! Buffers in GPU memory. A lane sees only host memory, so their frames pass through a bounded amount
//! of it. Only a direct copy is given the GPU's own addresses.

use std::sync::Mutex;

use selvedge_memory::{Buffer, Slice, Source, Target};
use selvedge_process::{PerProcess, locked};

use crate::{Error, Result};

/// The longest frame that is cut from GPU memory, which is what one peer can hold of it.
pub(crate) const FRAME: usize = 512 << 10;
/// From this size up, a direct copy is worth trying whatever the lane says of host memory.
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

/// Lets `change` work on `buffer`, or on a host copy of it that is then written back.
#[inline]
pub(crate) fn update(buffer: &Buffer, change: impl FnOnce(&Buffer)) -> Result {
    if buffer.has_device_memory() {
        return selvedge_gpu::update(buffer, |copy| change(&Slice::from(copy))).map_err(|_| FAILED);
    }
    change(buffer);
    Ok(())
}

/// A host copy of the start of a frame's body, once it has been asked for.
#[derive(Default)]
pub(crate) struct Staged(Option<Box<HostCopy>>);

#[derive(Default)]
struct HostCopy(Vec<u8>);

/// Copies that are kept for use again, so that steady traffic allocates nothing.
static SPARE: PerProcess<Mutex<[Option<Box<HostCopy>>; 8]>> = PerProcess::new();

fn with_spares<T>(work: impl FnOnce(&mut [Option<Box<HostCopy>>]) -> T) -> T {
    work(&mut *locked(SPARE.get_or_init(Mutex::default)))
}

impl Staged {
    /// The bytes of `body`, which is the same each time.
    #[cold]
    pub fn bytes(&mut self, body: &Buffer) -> Result<&[u8]> {
        if self.0.is_none() {
            let spare = with_spares(|spares| spares.iter_mut().find_map(Option::take));
            let mut copy = spare.unwrap_or_default();
            copy.0.resize(body.len().max(copy.0.len()), 0);
            read(body, 0, (&mut copy.0[..body.len()]).into())?;
            self.0 = Some(copy);
        }
        Ok(&self.bytes_so_far().unwrap_or_default()[..body.len()])
    }

    /// What [`Staged::bytes`] has read, and perhaps more.
    pub fn bytes_so_far(&self) -> Option<&[u8]> {
        Some(&self.0.as_ref()?.0)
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
