//! Copies between the GPU buffers of two processes on one host, with no host memory in between.

use std::io;
use std::ops::Range;

use selvedge_memory::Segment;
use zerocopy::native_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::address::Marked;
use crate::device::{Allocation, Block, Handle};
use crate::registration::optional;
use crate::runtime::{Runtime, Use};
use crate::statistics::{Path, count};

/// The length of every [`describe`]d buffer.
pub const DESCRIPTION: usize = size_of::<Description>();

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Description {
    handle: Handle,
    process: U64,
    id: U64,
    /// The allocation's address in its own process, and the buffer's offset in it.
    base: U64,
    offset: U64,
}

/// An allocation of a peer's that is kept open, because opening takes far longer than a copy.
pub(crate) struct Imported {
    /// `None` if the driver refused, which is remembered too.
    import: Option<Box<dyn Block>>,
    process: u64,
    id: u64,
    base: u64,
    context: (i32, usize),
}

impl Imported {
    /// Where it lies in its own process.
    fn home(&self) -> Range<u64> {
        let len = self.import.as_ref().map_or(1, |import| import.range().len());
        self.base..self.base.saturating_add(len as u64)
    }
}

fn allowed(piece: Segment) -> Option<Marked> {
    let place = Marked::decode(piece.address);
    (piece.is_device() && !place.policy.no_api && !place.policy.no_peer_to_peer).then_some(place)
}

/// What another process needs in order to [`Visitor::copy`] to or from a marked piece.
pub fn describe(piece: Segment) -> Option<[u8; DESCRIPTION]> {
    let (place, runtime) = (allowed(piece)?, Runtime::current().ok()?);
    let registration = runtime.register(place, piece.len, Use::Direct).ok()?;
    let Allocation { range, id, .. } = &registration.allocation;
    let description = Description {
        handle: *registration.handle()?,
        process: runtime.identity.into(),
        id: (*id).into(),
        base: (range.start as u64).into(),
        offset: ((place.address - range.start) as u64).into(),
    };
    Some(zerocopy::transmute!(description))
}

/// One lane's use of its peer's allocations. Dropping it closes them.
#[derive(Default)]
pub struct Visitor {
    process: Option<u64>,
}

impl Visitor {
    /// Fills the marked piece `local` from the described buffer, or if not `pull`, the other way
    /// round. `description` is unchecked input.
    pub fn copy(&mut self, local: Segment, description: &[u8], pull: bool) -> io::Result<()> {
        let refused = || io::Error::from(io::ErrorKind::Unsupported);
        let theirs = Description::read_from_bytes(description).map_err(|_| refused())?;
        let (place, runtime) = (allowed(local).ok_or_else(refused)?, Runtime::current()?);
        let registration = runtime.register(place, local.len, Use::Direct)?;
        let beside = &registration.allocation;
        let imported;
        // The driver cannot open a handle in the process that made it.
        let whole = if theirs.process.get() == runtime.identity {
            let own = runtime.device.locate(theirs.base.get() as usize)?;
            own.filter(|own| own.id == theirs.id.get()).ok_or_else(refused)?.range
        } else {
            self.process = Some(theirs.process.get());
            imported = open(&runtime, beside, &theirs);
            imported.import.as_ref().ok_or_else(refused)?.range()
        };
        let offset = theirs.offset.get() as usize;
        if offset.checked_add(local.len).is_none_or(|end| end > whole.len()) {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let far = whole.start + offset;
        let (to, from) = if pull { (place.address, far) } else { (far, place.address) };
        runtime.device.copy(beside, to, from, local.len)?;
        count(Path::Shared, local.len);
        Ok(())
    }
}

fn open(runtime: &Runtime, beside: &Allocation, theirs: &Description) -> std::sync::Arc<Imported> {
    let (process, id, base) = (theirs.process.get(), theirs.id.get(), theirs.base.get());
    let context = (beside.ordinal, beside.context);
    let wanted =
        |known: &Imported| (known.process, known.id, known.context) == (process, id, context);
    if let Some(known) = runtime.imports.find(wanted) {
        return known;
    }
    // An older allocation at the same addresses has been freed, and must be closed first. The new
    // one's length is not known until it is open, so a refusal closes all that lie above it too.
    let close = |stale: &dyn Fn(Range<u64>) -> bool| {
        let is_other = |known: &Imported| known.process == process && known.id != id;
        runtime.imports.remove(|known| is_other(known) && stale(known.home()));
    };
    close(&|home| home.contains(&base));
    let import = runtime.device.import(beside, &theirs.handle).or_else(|_| {
        close(&|home| home.end > base);
        runtime.device.import(beside, &theirs.handle)
    });
    let new = Imported { import: optional("CUDA IPC", import), process, id, base, context };
    let ours = new.home();
    close(&|home| home.start < ours.end && ours.start < home.end);
    runtime.imports.insert(new, (ours.end - ours.start) as usize, wanted)
}

impl Drop for Visitor {
    fn drop(&mut self) {
        if let (Some(process), Ok(runtime)) = (self.process, Runtime::current()) {
            runtime.imports.remove(|known| known.process == process);
        }
    }
}
