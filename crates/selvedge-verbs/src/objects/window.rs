//! Memory windows of type 2: keys for exact bytes of a region, which requests on a send queue make and end.
//! See ibv_alloc_mw(3).

use std::io;
use std::sync::Arc;

use selvedge_memory::Segment;

use super::{Owned, ProtectionDomain, Region};
use crate::ffi;

/// Fields are dropped in order: a region cannot be released while a window is bound to it.
pub struct Window {
    raw: Owned<ffi::Window>,
    /// What it is bound to, or is about to be, with verbs' flags for the peer's rights.
    extent: Option<(Arc<Region>, Segment, u32)>,
    key: u32,
    _domain: ProtectionDomain,
}

impl Window {
    pub fn new(domain: &ProtectionDomain) -> io::Result<Self> {
        let operations = &domain.context().raw.get().ops;
        let calls = operations.alloc_mw.zip(operations.dealloc_mw);
        let (allocate, release) = calls.ok_or(io::ErrorKind::Unsupported)?;
        // SAFETY: the domain outlives the window.
        let create = || unsafe { allocate(domain.pointer(), ffi::MW_TYPE_2) };
        let raw = Owned::new("ibv_alloc_mw", release, create)?;
        Ok(Self { key: raw.get().rkey, raw, extent: None, _domain: domain.clone() })
    }

    /// Chooses its next key, and what that will reach. It must be free.
    pub fn aim(&mut self, region: Arc<Region>, piece: Segment, rights: u32) -> u32 {
        // Only the low byte is ours to choose.
        self.key = self.key & !0xff | self.key.wrapping_add(1) & 0xff;
        self.extent = Some((region, piece, rights));
        self.key
    }

    /// It has been invalidated, and is free again.
    pub fn release(&mut self) {
        self.extent = None;
    }

    /// Has `post` bind it as it has been aimed.
    pub(super) fn bind<T>(&mut self, post: impl FnOnce(ffi::Bind) -> T) -> Option<T> {
        let (region, piece, rights) = self.extent.as_ref()?;
        let (addr, length) = (piece.address as u64, piece.len as u64);
        let bind_info =
            ffi::Extent { mr: region.pointer(), addr, length, mw_access_flags: *rights };
        let result = post(ffi::Bind { mw: self.raw.pointer, rkey: self.key, bind_info });
        // SAFETY: the window is ours alone. Drivers name it by this field, and leave its updating to us.
        unsafe { (*self.raw.pointer).rkey = self.key };
        Some(result)
    }
}
