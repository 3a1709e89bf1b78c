//! A connection from an adapter to itself, by which this process's atomics exclude those of peers.

use std::io;
use std::mem::MaybeUninit;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use selvedge_memory::{Access, Mapping, Registrar};
use selvedge_transport::Update;

use super::access::atomic;
use super::lane_address::{Half, choose_gid};
use crate::device::Device;
use crate::ffi::{self, Piece};
use crate::objects::{QueuePair, Queues, Region};
use crate::port::Port;

/// Longer than a queue pair goes on trying.
const LIMIT: Duration = Duration::from_secs(10);

/// Fields are dropped in order: the queue pair must go before the memory that it uses.
pub struct Loopback {
    pair: QueuePair,
    queues: Arc<Queues>,
    region: Region,
    /// Where old values land.
    page: Mapping,
}

impl Loopback {
    pub fn new(port: &Port, device: &Device) -> io::Result<Self> {
        let (domain, size) = (device.domain(), rustix::param::page_size());
        let page = Mapping::private(size, false)?;
        let start = page.start().as_ptr().expose_provenance();
        let region = domain.register(start..start + size, Access::Local)?;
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
        // SAFETY: the page is registered, and outlives the queue pair.
        unsafe { self.pair.post(0, (opcode, ffi::SEND_SIGNALED, 0), piece, far) }
            .map_err(io::Error::from_raw_os_error)?;
        let (start, mut room) = (Instant::now(), [MaybeUninit::uninit()]);
        loop {
            let is_late = start.elapsed() > LIMIT;
            match self.queues.poll(&mut room) {
                Some([]) if !is_late => std::thread::yield_now(),
                Some([done]) if done.status == ffi::WC_SUCCESS => {
                    // SAFETY: the page is ours, and the adapter has finished with it.
                    return Ok(unsafe { old.read_volatile() });
                }
                _ => return Err(io::Error::other("the adapter does not reach itself")),
            }
        }
    }
}
