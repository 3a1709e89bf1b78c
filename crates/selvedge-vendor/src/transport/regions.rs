//! Registrations with the vendor. A GPU's is shared through that memory's reference count, and so
//! may be let go of on any thread, and after its endpoint has closed. The vendor's objects therefore
//! lie in one table, and whoever takes an object out of it closes it.

use std::cell::Cell;
use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use selvedge_ffi::*;
use selvedge_gpu::{Adapter, Reached};
use selvedge_memory::cache::{Cache, Limits};
use selvedge_memory::{Access, Buffer, Registrar, Segment};

use super::device_endpoint::{DeviceEndpoint, Place};
use crate::objects::Owned;

#[derive(Clone, Default)]
struct Table(Arc<Mutex<HashMap<u64, Owned<fid_mr>>>>);

impl Table {
    /// Objects close under the lock, so that their endpoint cannot close meanwhile.
    fn lock(&self) -> MutexGuard<'_, HashMap<u64, Owned<fid_mr>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// One device endpoint's registrations. Dropping it closes those that are left.
pub struct Regions {
    table: Table,
    /// Numbers them, and gives the keys that are ours to choose.
    last: Cell<u64>,
    key_mask: u64,
    /// The provider's `mr_mode`.
    modes: i32,
    /// `None` if the provider takes no GPU memory.
    gpu: Option<Adapter>,
    /// Of host memory that only our own transfers use. What a peer is offered ends with its transfer, or its region.
    pub cache: Cache<Option<Region>>,
}

impl Regions {
    pub fn new(modes: i32, key_size: usize, caps: u64) -> io::Result<Self> {
        Ok(Self {
            table: Table::default(),
            last: Cell::new(u64::from_ne_bytes(selvedge_process::random()?)),
            // Without the top bit, which keeps clear of `FI_KEY_NOTAVAIL`.
            key_mask: u64::MAX >> (65 - key_size.clamp(1, 8) * 8),
            modes: match modes {
                FI_MR_BASIC => FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_PROV_KEY,
                modes => modes,
            },
            gpu: (caps & FI_HMEM != 0).then(Adapter::default),
            cache: Cache::new(Limits::from_environment()),
        })
    }

    pub fn demand(&self, mode: i32) -> bool {
        self.modes & mode != 0
    }

    pub fn close_all(&self) {
        self.table.lock().clear();
    }
}

impl Drop for Regions {
    fn drop(&mut self) {
        self.close_all();
    }
}

/// A registration, which lasts until this or its device endpoint is dropped.
pub struct Region {
    table: Table,
    number: u64,
    pub descriptor: usize,
    key: u64,
    /// Taken from one of our addresses, it gives what a peer calls that byte.
    origin: usize,
}

impl Region {
    /// `gpu` is the number of the GPU that holds the memory, if one does.
    fn new(
        endpoint: &DeviceEndpoint,
        range: Range<usize>,
        access: u64,
        gpu: Option<i32>,
    ) -> io::Result<Self> {
        let regions = &endpoint.regions;
        let number = regions.last.get().wrapping_add(1);
        regions.last.set(number);
        let attr = fi_mr_attr {
            mr_iov: &iovec { iov_base: range.start as _, iov_len: range.len() },
            iov_count: 1,
            access,
            requested_key: number & regions.key_mask,
            iface: gpu.map_or(FI_HMEM_SYSTEM, |_| FI_HMEM_CUDA),
            device: gpu.unwrap_or(0) as u64,
            ..Zeroed::ZERO
        };
        // SAFETY: the one range outlives the call, and the object is open when its fields are read.
        let (object, fid_mr { mem_desc, key, .. }) = unsafe {
            let object = endpoint.open_region(&attr)?;
            let fields = *object.get();
            (object, fields)
        };
        regions.table.lock().insert(number, object);
        let origin = if regions.demand(FI_MR_VIRT_ADDR) { 0 } else { range.start };
        Ok(Self {
            table: regions.table.clone(),
            number,
            descriptor: mem_desc as usize,
            key,
            origin,
        })
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        let mut table = self.table.lock();
        drop(table.remove(&self.number));
    }
}

/// For memory that no peer reaches: the pool of packets, and what the cache holds.
impl Registrar for DeviceEndpoint {
    type Registration = Option<Region>;

    fn register(&self, range: Range<usize>, access: Access) -> io::Result<Option<Region>> {
        let rights = match access {
            Access::Read => FI_WRITE,
            Access::Write => FI_READ,
            Access::Local => FI_SEND | FI_RECV | FI_READ | FI_WRITE,
        };
        let register = || Region::new(self, range, rights, None);
        self.regions.demand(FI_MR_LOCAL).then(register).transpose()
    }
}

/// A buffer that the provider can reach for as long as this lives.
pub enum Pinned {
    /// Its address, and its registration if it needs one.
    Host(usize, Arc<Option<Region>>),
    /// One of the endpoint's slots.
    Packet(Place),
    Gpu {
        reached: Reached<Region>,
        is_written: bool,
    },
}

impl Pinned {
    /// `access` is one of the four rights of RMA. `None` if the buffer is scattered or is refused.
    pub fn new(endpoint: &DeviceEndpoint, buffer: &Buffer, access: u64) -> Option<Self> {
        let &[piece] = buffer.segments() else { return None };
        Self::of(endpoint, piece, access)
    }

    /// The same for one piece, and any of those rights.
    pub fn of(endpoint: &DeviceEndpoint, piece: Segment, access: u64) -> Option<Self> {
        // A raw key does not fit in an offer.
        if access & (FI_REMOTE_READ | FI_REMOTE_WRITE) != 0 && endpoint.regions.demand(FI_MR_RAW) {
            return None;
        }
        if piece.is_device() {
            let register = |range, gpu| Region::new(endpoint, range, access, Some(gpu));
            let reached = endpoint.regions.gpu.as_ref()?.lend(piece, access, register).ok()?;
            return Some(Self::Gpu {
                reached,
                is_written: access & (FI_READ | FI_REMOTE_WRITE) != 0,
            });
        }
        let (range, regions) =
            (piece.address..piece.address.checked_add(piece.len)?, &endpoint.regions);
        let region = match access {
            FI_READ | FI_WRITE if !regions.demand(FI_MR_LOCAL) => Ok(Arc::new(None)),
            FI_READ => regions.cache.get(endpoint, range, Access::Write),
            FI_WRITE => regions.cache.get(endpoint, range, Access::Read),
            _ => Region::new(endpoint, range, access, None).map(Some).map(Arc::new),
        };
        Some(Self::Host(piece.address, region.ok()?))
    }

    fn parts(&self) -> (usize, Option<&Region>) {
        match self {
            Self::Host(address, region) => (*address, Option::as_ref(region)),
            Self::Packet((address, _)) => (*address, None),
            Self::Gpu { reached, .. } => (reached.piece.address, Some(&reached.attachment)),
        }
    }

    /// Its address and descriptor.
    pub fn local(&self) -> Place {
        if let Self::Packet(place) = self {
            return *place;
        }
        let (address, region) = self.parts();
        (address, region.map_or(0, |region| region.descriptor))
    }

    /// The address and the key that a peer uses.
    pub fn remote(&self) -> Option<(u64, u64)> {
        let (address, region) = self.parts();
        region.map(|region| ((address - region.origin) as u64, region.key))
    }

    /// The provider has finished with the buffer. False if a GPU may not see what it wrote.
    pub fn finish(&self) -> bool {
        let Self::Gpu { reached, is_written } = self else { return true };
        reached
            .finish(*is_written, |_| Err(std::io::ErrorKind::Unsupported.into()))
            .inspect_err(|error| log::warn!("{error}"))
            .is_ok()
    }
}
