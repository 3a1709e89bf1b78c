//! The parameter types for an operation's own memory.
//!
//! Their rule is the promise of `Buffer::new`: the memory stays valid until the operation ends. A
//! descriptor is followed only in a domain that has `FI_HMEM`, where it is null or an open object.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ptr::null_mut;
use std::sync::Arc;

use selvedge_engine::{Buffer, Run, Segment, Source, Target};
use selvedge_ffi::*;

use crate::boundary::*;
use crate::endpoint::Endpoint;
use crate::hmem::EndpointMemory;
use crate::provider::offer::IOV_LIMIT;
use crate::region::Region;

/// The most bytes in several pieces that are joined on the caller's stack, for a fast path.
const JOINED: usize = 2 << 10;

/// The memory of one operation.
pub trait Local: Sized {
    fn buffer(self, ep: &Endpoint) -> Result<Buffer>;

    /// Its one piece, if a fast path may take it with these flags and the endpoint takes only host memory.
    fn run(self, ep: &Endpoint, flags: u64) -> Option<Run>;

    /// The descriptor of its one piece, as a number that may be any.
    fn descriptor(&self, ep: &Endpoint) -> usize;

    /// The same memory, for a call whose lengths count elements and not bytes.
    ///
    /// # Safety
    /// Its elements have `size` bytes, and this is done only once.
    unsafe fn in_elements(self, size: usize) -> Self;

    /// libfabric's `fi_recv` takes a null buffer of any length, and it serves for an empty message.
    #[inline(always)]
    fn null_as_empty(self) -> Self {
        self
    }
}

/// A pointer and a length, and if `IS_DESCRIBED` a descriptor.
pub struct Piece<'a, const IS_DESCRIBED: bool = true> {
    start: *const u8,
    len: usize,
    descriptor: *mut c_void,
    call: PhantomData<&'a ()>,
}

/// The memory of an inject.
pub type Bare<'a> = Piece<'a, false>;

argument!(['a, P: Pointer<To = c_void>] Bare<'a> = |start: P, len: usize| {
    Self { start: start.cast(), len, descriptor: null_mut(), call: PhantomData }
});

argument!(['a, P: Pointer<To = c_void>] Piece<'a> = |start: P, len: usize, descriptor: *mut c_void| {
    Self { start: start.cast(), len, descriptor, call: PhantomData }
});

impl<const IS_DESCRIBED: bool> Piece<'_, IS_DESCRIBED> {
    /// In elements.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it lies in a host region that its descriptor names. This calls nothing.
    #[inline(always)]
    fn is_in_host_region(&self) -> bool {
        self.region().is_some_and(|it| it.has_host_memory(self.start.addr(), self.len))
    }

    /// For a domain that has `FI_HMEM`.
    #[inline(always)]
    fn region(&self) -> Option<&Object<Region>> {
        // SAFETY: the type's rule.
        let descriptor: Fid =
            unsafe { convert(self.descriptor) }.ok().filter(|_| IS_DESCRIBED && self.len > 0)?;
        descriptor.get().ok()
    }

    /// The same by any means.
    #[inline(always)]
    pub fn is_on_host(&self, ep: &Endpoint) -> bool {
        // With a descriptor of GPU memory, the driver need not be asked.
        let is_unknown = self.region().is_none_or(|it| !it.has_gpu_memory());
        let ask = |gpu: &Arc<EndpointMemory>| {
            gpu.is_host(Segment { address: self.start.addr(), len: self.len })
        };
        self.is_in_host_region() || is_unknown && ep.gpu.as_ref().is_none_or(ask)
    }

    /// Its bytes, if a fast path may take them with these flags. On an endpoint that takes GPU memory, a fast
    /// path must be reached through [`host_first`].
    #[inline(always)]
    pub fn plain(&self, flags: u64) -> Option<Run> {
        if self.start.is_null() || flags & FI_TRIGGER != 0 {
            selvedge_process::cold_path();
            return None;
        }
        // SAFETY: the type's rule.
        Some(unsafe { Run::new(self.start, self.len) })
    }
}

/// The entry point of an endpoint that takes GPU memory, for a call that starts with a [`Piece`]. The first is
/// any other endpoint's, and is for host memory alone.
macro_rules! host_first {
    ($is_described:literal, $fast:expr, $general:expr) => {
        $crate::boundary::Either(
            $crate::data::buffer::is_described_as_host::<$is_described>,
            $fast,
            $crate::boundary::Either(
                $crate::data::buffer::is_on_host::<$is_described>,
                $fast,
                $general,
            ),
        )
    };
}

pub(super) use host_first;

#[inline(always)]
pub fn is_described_as_host<const IS_DESCRIBED: bool>(
    _: Own<Endpoint>,
    piece: Piece<IS_DESCRIBED>,
    _: Ignored,
) -> bool {
    piece.is_in_host_region()
}

#[inline(always)]
pub fn is_on_host<const IS_DESCRIBED: bool>(
    Own(ep): Own<Endpoint>,
    piece: Piece<IS_DESCRIBED>,
    _: Ignored,
) -> bool {
    piece.is_on_host(ep)
}

/// The address under which the engine is to know a piece of memory.
#[inline(never)]
fn mark(gpu: &EndpointMemory, piece: Segment, descriptor: Fid) -> Result<usize> {
    let region = (piece.len > 0).then(|| descriptor.get::<Region>().ok()).flatten();
    let described = region.and_then(|region| region.describe(piece, gpu.policy()));
    Ok(described.map_or_else(|| gpu.classify(piece), Ok)?.address)
}

impl<const IS_DESCRIBED: bool> Local for Piece<'_, IS_DESCRIBED> {
    #[inline(always)]
    fn buffer(self, ep: &Endpoint) -> Result<Buffer> {
        require(!self.start.is_null() || self.len == 0, FI_EINVAL)?;
        let piece = Segment { address: self.start.expose_provenance(), len: self.len };
        // SAFETY: the type's rule.
        unsafe {
            let Some(gpu) = &ep.gpu else { return Ok(Buffer::new(self.start, self.len)) };
            let address = mark(gpu, piece, convert(self.descriptor)?)?;
            Ok(Buffer::new(std::ptr::with_exposed_provenance(address), self.len))
        }
    }

    #[inline(always)]
    fn run(self, ep: &Endpoint, flags: u64) -> Option<Run> {
        self.plain(flags).filter(|_| ep.gpu.is_none())
    }

    #[inline(always)]
    fn descriptor(&self, _: &Endpoint) -> usize {
        self.descriptor.addr()
    }

    #[inline(always)]
    unsafe fn in_elements(self, size: usize) -> Self {
        Self { len: self.len.saturating_mul(size), ..self }
    }

    #[inline(always)]
    fn null_as_empty(self) -> Self {
        Self { len: if self.start.is_null() { 0 } else { self.len }, ..self }
    }
}

/// An array of `iovec` or `fi_ioc`, null or an array of their descriptors, and how many there are.
pub struct Pieces<'a> {
    pieces: *const Segment,
    descriptors: *const *mut c_void,
    count: usize,
    element_size: usize,
    call: PhantomData<&'a ()>,
}

argument!(['a, P: Pointer] Pieces<'a> = |pieces: P, descriptors: *mut *mut c_void, count: usize| {
    const { assert!(size_of::<P::To>() == size_of::<Segment>()) };
    Self { pieces: pieces.cast(), descriptors, count, element_size: 1, call: PhantomData }
});

impl<'a> Pieces<'a> {
    /// Its one piece, for a fast path, if the endpoint takes only host memory.
    #[inline(always)]
    pub fn only(&self, ep: &Endpoint) -> Option<Piece<'a>> {
        (self.count == 1 && ep.gpu.is_none()).then_some(())?;
        // SAFETY: the type's rule.
        let &Segment { address, len } = unsafe { array(self.pieces, 1) }.ok()?.first()?;
        Some(Piece { start: address as _, len, descriptor: null_mut(), call: self.call })
    }

    /// Offers its bytes to a fast path with these flags, as one piece or a short copy of several.
    #[inline(always)]
    pub fn offer(&self, ep: &Endpoint, flags: u64, start: impl FnOnce(Source) -> bool) -> bool {
        let mut copy = MaybeUninit::<[u8; JOINED]>::uninit();
        let run = self.only(ep).and_then(|piece| piece.plain(flags));
        let bytes = run.as_ref().map(Run::source).or_else(
            #[inline(always)]
            || {
                (self.count <= IOV_LIMIT && ep.gpu.is_none() && flags & FI_TRIGGER == 0)
                    .then_some(())?;
                // SAFETY: the type's rule. Only what has been written to the copy is read.
                unsafe {
                    let (room, mut done) = (Target::from_raw(copy.as_mut_ptr().cast(), JOINED), 0);
                    for &Segment { address, len } in array(self.pieces, self.count).ok()? {
                        (address != 0 && len <= JOINED - done).then_some(())?;
                        done += room.skip(done).copy_short(Source::from_raw(address as _, len));
                    }
                    Some(room.as_source().take(done))
                }
            },
        );
        bytes.is_some_and(start)
    }
}

impl Local for Pieces<'_> {
    #[inline(always)]
    fn run(self, ep: &Endpoint, flags: u64) -> Option<Run> {
        // SAFETY: the size is the one that these pieces were given.
        unsafe { self.only(ep)?.in_elements(self.element_size) }.plain(flags)
    }

    #[inline(always)]
    fn descriptor(&self, ep: &Endpoint) -> usize {
        let is_given =
            ep.domain.regions.is_some() && self.count == 1 && !self.descriptors.is_null();
        // SAFETY: the type's rule.
        if is_given { unsafe { *self.descriptors }.addr() } else { 0 }
    }

    #[inline(always)]
    unsafe fn in_elements(self, element_size: usize) -> Self {
        Self { element_size, ..self }
    }

    #[inline(always)]
    fn buffer(self, ep: &Endpoint) -> Result<Buffer> {
        let size = self.element_size;
        require(self.count <= IOV_LIMIT, FI_EINVAL)?;
        // SAFETY: the type's rule.
        unsafe {
            let pieces = array(self.pieces, self.count)?;
            let is_described = ep.gpu.is_some() && !self.descriptors.is_null();
            let descriptor =
                |index| if is_described { *self.descriptors.add(index) } else { null_mut() };
            if let &[Segment { address, len }] = pieces {
                let only: Piece =
                    Piece { start: address as _, len, descriptor: descriptor(0), call: self.call };
                return only.in_elements(size).buffer(ep);
            }
            require(pieces.iter().all(|piece| piece.address != 0 || piece.len == 0), FI_EINVAL)?;
            let mut in_bytes: [_; IOV_LIMIT] = std::array::from_fn(|index| {
                let given = pieces.get(index).copied().unwrap_or_default();
                Segment { len: given.len.saturating_mul(size), ..given }
            });
            if let Some(gpu) = &ep.gpu {
                for (index, piece) in
                    in_bytes.iter_mut().enumerate().filter(|(index, _)| *index < self.count)
                {
                    piece.address = mark(gpu, *piece, convert(descriptor(index))?)?;
                }
            }
            Buffer::from_segments(in_bytes).ok_or(INVALID)
        }
    }
}

/// A pointer and a descriptor, for as many elements as the call's first buffer has.
pub struct Twin<'a>(Piece<'a>);

argument!(['a, P: Pointer<To = c_void>] Twin<'a> = |start: P, descriptor: *mut c_void| {
    Self(Piece { start: start.cast(), len: 0, descriptor, call: PhantomData })
});

/// An atomic's buffer for comparands or results, in a call whose operands are an `L`.
pub trait Beside<L> {
    fn beside(self, operands: &L) -> Option<L>;
}

impl<L> Beside<L> for () {
    fn beside(self, _: &L) -> Option<L> {
        None
    }
}

impl Beside<Self> for Pieces<'_> {
    fn beside(self, _: &Self) -> Option<Self> {
        Some(self)
    }
}

impl<'a> Beside<Piece<'a>> for Twin<'a> {
    #[inline(always)]
    fn beside(self, operands: &Piece<'a>) -> Option<Piece<'a>> {
        Some(Piece { len: operands.len, ..self.0 })
    }
}
