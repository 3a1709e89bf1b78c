//! Buffers in GPU memory. A lane sees only host memory, so their frames pass through a bounded amount
//! of it. Only a direct copy is given the GPU's own addresses.

use std::sync::Mutex;

use selvedge_gpu::{Download, Landing};
use selvedge_memory::{Buffer, Slice, Source, Target};
use selvedge_process::{PerProcess, locked};

use crate::bytes::{BufferPool, Bytes};
use crate::{Error, INJECT_SIZE, MAX_ATOMIC_BYTES, Result};

/// The longest frame that is cut from GPU memory, which is what one peer can hold of it.
pub(crate) const FRAME: usize = 512 << 10;
/// From this size up, a direct copy is worth trying whatever the lane says of host memory.
pub(crate) const DIRECT_FROM: usize = 32 << 10;
/// The same for a message behind others: a staged one must land before the next can, and direct copies overlap.
pub(crate) const DIRECT_IN_BURSTS_FROM: usize = 1 << 10;
/// The same for one from a region that is being used again. The CPU cannot read this much sooner than a GPU copies it.
pub(crate) const DIRECT_REUSED_FROM: usize = 8 << 10;
/// A longer message goes by rendezvous on any lane, so that its frames overlap and need not be kept.
pub(crate) const LONGEST_EAGER: usize = 256 << 10;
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

/// Runs `work` on a host copy of a short `buffer`, so that the wait for it comes before any lock is taken.
#[cold]
pub(crate) fn with_copy(buffer: &Buffer, work: impl FnOnce(&Buffer) -> Result) -> Result {
    if buffer.len() > INJECT_SIZE.max(MAX_ATOMIC_BYTES) {
        return Err(Error::TooLong);
    }
    let mut copy = vec![0; buffer.len()];
    read(buffer, 0, copy.as_mut_slice().into())?;
    work(&Slice::from(Target::from(copy.as_mut_slice())))
}

/// A host copy of the start of a frame's body, once it has been asked for.
#[derive(Default)]
pub(crate) struct Staged(Option<Box<HostCopy>>);

#[derive(Default)]
struct HostCopy {
    /// This frame's bytes and the next one's, as the GPU brings them.
    downloads: [Download; 2],
    /// Nothing but those keeps the frame from its lane.
    is_awaited: bool,
}

/// Copies that are kept for use again, so that steady traffic allocates nothing.
static SPARE: PerProcess<Mutex<[Option<Box<HostCopy>>; 8]>> = PerProcess::new();

fn with_spares<T>(work: impl FnOnce(&mut [Option<Box<HostCopy>>]) -> T) -> T {
    work(&mut *locked(SPARE.get_or_init(Mutex::default)))
}

impl Staged {
    fn copy(&mut self) -> &mut HostCopy {
        let spare = || with_spares(|spares| spares.iter_mut().find_map(Option::take));
        self.0.get_or_insert_with(|| spare().unwrap_or_default())
    }

    /// Has the GPU start on `body`, which is this frame's or if it `is_next` the one after.
    pub fn start(&mut self, body: &Buffer, is_next: bool) {
        self.copy().downloads[usize::from(is_next)].start(body);
    }

    /// Goes on getting this frame's `body`.
    pub fn fetch(&mut self, body: &Buffer) -> Result {
        let copy = self.copy();
        let outcome = copy.downloads[0].poll(body);
        copy.is_awaited = outcome.is_pending();
        (outcome != false.into()).then_some(()).ok_or(FAILED)
    }

    /// Those bytes and perhaps more, once they have come.
    pub fn bytes_so_far(&self) -> Option<Source<'_>> {
        self.0.as_ref()?.downloads[0].bytes()
    }

    /// [`BufferPool::copy_behind`] for this frame's `body`, unless that has yet to come from a GPU.
    pub fn copy_behind(
        &mut self,
        lead: &[u8],
        body: &Buffer,
        pool: &mut BufferPool,
    ) -> Result<Option<Bytes>> {
        if !body.has_device_memory() {
            return pool.copy_behind(lead, body).map(Some);
        }
        self.fetch(body)?;
        let Some(bytes) = self.bytes_so_far() else { return Ok(None) };
        let mut whole = pool.take(lead.len() + body.len())?;
        Target::from(&mut whole[..]).gather(&[lead.into(), bytes.take(body.len())]);
        Ok(Some(whole))
    }

    /// The copies that are reading the body.
    pub fn landings(&mut self) -> impl Iterator<Item = Landing> {
        self.0.iter_mut().flat_map(|copy| &mut copy.downloads).filter_map(Download::landing)
    }

    /// Whether [`Staged::fetch`] last found them still on their way.
    pub fn is_coming(&self) -> bool {
        self.0.as_ref().is_some_and(|copy| copy.is_awaited)
    }

    /// Moves on to the next frame.
    #[inline]
    pub fn advance(&mut self) {
        if let Some(copy) = &mut self.0 {
            copy.downloads[0].clear();
            copy.downloads.swap(0, 1);
        }
    }
}

impl Drop for Staged {
    #[inline(always)]
    fn drop(&mut self) {
        #[cold]
        fn keep(mut copy: Box<HostCopy>) {
            copy.downloads.iter_mut().for_each(Download::clear);
            copy.is_awaited = false;
            with_spares(|spares| {
                spares.iter_mut().find(|spare| spare.is_none()).map(|spare| *spare = Some(copy))
            });
        }
        if let Some(copy) = self.0.take() {
            keep(copy);
        }
    }
}
