//! What all of a process's endpoints on one device share.

use std::collections::{HashMap, HashSet};
use std::io;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use selvedge_gpu::{Adapter, Reach, Reached};
use selvedge_memory::cache::{Cache, Limits};
use selvedge_memory::{Access, Segment};
use selvedge_process::{Lock, PerProcess};

use crate::objects::{Events, Listing, ProtectionDomain, Region};
use crate::port::Port;

pub struct Device {
    pub cache: Cache<Region>,
    domain: ProtectionDomain,
    pub events: Arc<Events>,
    gpu: Adapter,
    /// The addresses of the ports that did not answer the last probe.
    pub unreachable: Lock<HashSet<[u8; 16]>>,
}

/// A forked child starts with an empty list, so it opens a context of its own.
static OPEN: PerProcess<Mutex<HashMap<String, Weak<Device>>>> = PerProcess::new();

impl Device {
    /// A port's device, which stays open for as long as anyone holds it.
    pub fn get(Port { device: name, pci, .. }: &Port) -> io::Result<Arc<Self>> {
        let open = OPEN.get_or_init(Mutex::default);
        let mut open = open.lock().unwrap_or_else(PoisonError::into_inner);
        let known = open.get(name).and_then(Weak::upgrade);
        if let Some(device) = known.filter(|device| !device.events.fatal.is_raised()) {
            return Ok(device);
        }
        let context = Arc::new(Listing::new()?.open(name)?);
        let (domain, events) = (ProtectionDomain::new(context.clone())?, Events::watch(context)?);
        let (cache, gpu) = (Cache::new(Limits::from_environment()), Adapter::at(*pci));
        let device = Arc::new(Self { cache, domain, events, gpu, unreachable: Default::default() });
        open.insert(name.to_owned(), Arc::downgrade(&device));
        Ok(device)
    }

    pub fn domain(&self) -> &ProtectionDomain {
        &self.domain
    }

    /// Registers a piece of the program's memory, from a cache if it can.
    pub fn pin(&self, piece: Segment, access: Access) -> io::Result<Pin> {
        let domain = self.domain();
        if piece.is_device() {
            let register = |reach: Reach<'_>| match reach {
                Reach::DmaBuf { file, offset, range } => {
                    domain.register_dma_buf(file, offset, range, access)
                }
                Reach::PeerMemory(range) => domain.register_peer_memory(range, access),
            };
            return self.gpu.reach(piece, access as u64, register).map(Pin::Gpu);
        }
        if !domain.takes_program_memory() {
            return Err(io::ErrorKind::Unsupported.into());
        }
        let end = piece.address.checked_add(piece.len).ok_or(io::ErrorKind::InvalidInput)?;
        Ok(Pin::Host(piece, self.cache.get(domain, piece.address..end, access)?))
    }
}

/// A piece of memory that the adapter can reach for as long as this lives.
pub enum Pin {
    Host(Segment, Arc<Region>),
    Gpu(Reached<Region>),
}

impl Pin {
    /// The piece as the adapter names it, and its keys.
    pub fn parts(&self) -> (Segment, &Region) {
        match self {
            Self::Host(piece, region) => (*piece, region),
            Self::Gpu(reached) => (reached.piece, &reached.attachment),
        }
    }
}
