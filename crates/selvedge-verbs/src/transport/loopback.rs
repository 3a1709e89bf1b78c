//! A connection from an adapter to itself, by which this process's atomics exclude those of peers, and its writes
//! to a GPU are flushed.

use std::io;
use std::mem::MaybeUninit;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use selvedge_memory::Mapping;
use selvedge_process::Lock;
use selvedge_transport::Update;

use super::access::atomic;
use super::lane_address::{Half, choose_gid};
use crate::device::Device;
use crate::ffi::{self, Far, Piece, Remote};
use crate::objects::{QueuePair, Queues, Region};
use crate::port::Port;

/// Longer than a queue pair goes on trying.
const LIMIT: Duration = Duration::from_secs(10);

/// One that is made when it is first needed, and again after a failure.
#[derive(Default)]
pub struct OnDemand(Lock<Option<Loopback>>);

impl OnDemand {
    pub fn with<T>(
        &self,
        (port, device): (&Port, &Device),
        work: impl FnOnce(&mut Loopback) -> io::Result<T>,
    ) -> io::Result<T> {
        let mut slot = self.0.lock().map_err(|_| io::ErrorKind::ResourceBusy)?;
        let mut loopback = slot.take().map_or_else(|| Loopback::new(port, device), Ok)?;
        work(&mut loopback).inspect(|_| *slot = Some(loopback))
    }
}

/// Fields are dropped in order: the queue pair must go before the memory that it uses.
pub struct Loopback {
    pair: QueuePair,
    queues: Arc<Queues>,
    region: Region,
    /// Where old values, and bytes that are read back, land. No peer is told its key.
    page: Mapping,
}

impl Loopback {
    fn new(port: &Port, device: &Device) -> io::Result<Self> {
        let (domain, size) = (device.domain(), rustix::param::page_size());
        let page = Mapping::private(size, false)?;
        let start = page.start().as_ptr().expose_provenance();
        let rights = ffi::ACCESS_LOCAL_WRITE | ffi::ACCESS_REMOTE_WRITE;
        let region = domain.register_at(start..start + size, start as u64, rights)?;
        let queues = Arc::new(Queues::new(domain.clone(), None, 2)?);
        let pair = QueuePair::new(queues.clone(), port.number, 1, 0)?;
        let mut port = port.clone();
        port.check_addresses(domain.context());
        let gid = choose_gid(&port, Ipv4Addr::UNSPECIFIED.into(), None)?;
        let half = Half::new(domain.context(), &port, gid, pair.number())?;
        pair.connect(half.route(&half.lane_address)?)?;
        Ok(Self { pair, queues, region, page })
    }

    /// Updates the integer that has this address and key, and waits for its old value. After a failure the
    /// connection is of no more use.
    pub fn update(&mut self, word: (u64, u32), update: Update) -> io::Result<u64> {
        let (old, (opcode, far)) = (self.page.start().cast::<u64>(), atomic(word, update));
        let addr = old.as_ptr().expose_provenance() as u64;
        let piece = Piece { addr, length: 8, lkey: self.region.local_key() };
        // SAFETY: the page is registered, and outlives the queue pair. Once the adapter has finished it is ours.
        unsafe { self.run(opcode, piece, far).map(|()| old.read_volatile()) }
    }

    /// Has the adapter read one byte of a region, which comes after all that it has written there.
    pub fn read_back(&mut self, region: &Region, address: usize) -> io::Result<()> {
        let piece = Piece { addr: address as u64, length: 1, lkey: region.local_key() };
        let address = self.page.start().as_ptr().expose_provenance() as u64;
        let rdma = Remote { address, key: self.region.remote_key() };
        // SAFETY: the adapter only reads the byte, and checks it against its region.
        unsafe { self.run(ffi::WR_RDMA_WRITE, piece, Far { rdma }) }
    }

    /// # Safety
    /// As for [`QueuePair::post`].
    unsafe fn run(&mut self, opcode: u32, piece: Piece, far: Far) -> io::Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.pair.post(0, (opcode, ffi::SEND_SIGNALED, 0), piece, far) }
            .map_err(io::Error::from_raw_os_error)?;
        let (start, mut room) = (Instant::now(), [MaybeUninit::uninit()]);
        loop {
            let is_late = start.elapsed() > LIMIT;
            match self.queues.poll(&mut room) {
                Some([]) if !is_late => std::thread::yield_now(),
                Some([done]) if done.status == ffi::WC_SUCCESS => return Ok(()),
                _ => return Err(io::Error::other("the adapter does not reach itself")),
            }
        }
    }
}
