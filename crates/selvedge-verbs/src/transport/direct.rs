//! Zero-copy transfers: what one end offers, and the RDMA reads or writes that the other makes of it.

use std::io;
use std::sync::Arc;

use selvedge_memory::{Access, Buffer, MAX_SEGMENTS, Segment};
use selvedge_transport::{Direction, Offer};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::loopback::OnDemand;
use crate::device::{Device, Pin};
use crate::ffi::{self, Piece, Remote};
use crate::objects::Region;
use crate::port::Port;

/// One piece of an offer.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Extent {
    address: U64,
    len: U64,
    key: U32,
}

/// What flushes an endpoint's writes to GPUs.
pub struct Flusher {
    loopback: OnDemand,
    port: Port,
    device: Arc<Device>,
}

impl Flusher {
    pub fn new(port: &Port, device: &Arc<Device>) -> Arc<Self> {
        Arc::new(Self { loopback: OnDemand::default(), port: port.clone(), device: device.clone() })
    }
}

/// The registrations of a buffer's pieces. They cannot be released while this lives.
pub struct Pinned {
    pins: [Option<Pin>; MAX_SEGMENTS],
    /// Present if the adapter writes to a GPU.
    flusher: Option<Arc<Flusher>>,
    access: Access,
    /// The keys of the windows that the pieces have been lent through.
    pub loans: [Option<u32>; MAX_SEGMENTS],
}

impl Pinned {
    pub fn new(flusher: &Arc<Flusher>, buffer: &Buffer, access: Access) -> io::Result<Self> {
        let mut pins = [const { None }; MAX_SEGMENTS];
        for (pin, &piece) in pins.iter_mut().zip(buffer.segments()) {
            *pin = Some(flusher.device.pin(piece, access)?);
        }
        let flusher =
            (access == Access::Write && buffer.has_device_memory()).then(|| flusher.clone());
        Ok(Self { pins, flusher, access, loans: [None; _] })
    }

    fn pieces(&self) -> impl Iterator<Item = (Segment, &Region)> {
        self.pins.iter().flatten().map(Pin::parts)
    }

    /// Has `lend` give a key for each piece of host memory, with verbs' flag for the peer's right. False if it fails.
    pub fn lend(
        &mut self,
        mut lend: impl FnMut((&Arc<Region>, Segment), u32) -> Option<u32>,
    ) -> bool {
        let is_read = self.access == Access::Read;
        let right = if is_read { ffi::ACCESS_REMOTE_READ } else { ffi::ACCESS_REMOTE_WRITE };
        self.pins.iter().zip(&mut self.loans).all(|(pin, loan)| {
            let Some(Pin::Host(piece, region)) = pin else { return true };
            *loan = lend((region, *piece), right);
            loan.is_some()
        })
    }

    pub fn offer(&self) -> Option<Offer> {
        let mut extents = [Extent::new_zeroed(); MAX_SEGMENTS];
        for ((extent, (piece, region)), loan) in
            extents.iter_mut().zip(self.pieces()).zip(self.loans)
        {
            let (address, len) = ((piece.address as u64).into(), (piece.len as u64).into());
            *extent = Extent { address, len, key: loan.unwrap_or(region.remote_key()).into() };
        }
        Offer::new(extents[..self.pieces().count()].as_bytes())
    }

    /// The adapter has finished with the buffer. False if a GPU may not see what it wrote.
    pub fn finish(&self) -> bool {
        self.pins.iter().flatten().all(|pin| match pin {
            Pin::Host(..) => true,
            Pin::Gpu(reached) => {
                let flushed = reached.finish(self.flusher.is_some(), |address| {
                    self.flusher.as_deref().map_or(Ok(()), |Flusher { loopback, port, device }| {
                        loopback
                            .with((port, device), |it| it.read_back(&reached.attachment, address))
                    })
                });
                flushed.inspect_err(|error| log::warn!("{error}")).is_ok()
            }
        })
    }
}

/// One buffer's copy to or from a peer's offer.
pub struct Transfer {
    /// `None` once cancelled.
    pub token: Option<u32>,
    pub opcode: u32,
    /// Requests still to be posted, and the number of those posted that have not completed.
    pub waiting: Plan,
    pub in_flight: u32,
    pub pinned: Pinned,
}

impl Transfer {
    /// `None` if the offer is malformed or too short.
    pub fn new(
        token: u32,
        pinned: Pinned,
        offer: &[u8],
        direction: Direction,
        largest: u32,
    ) -> Option<Self> {
        let pieces = pinned.pieces().map(|(piece, region)| (piece, region.local_key()));
        let waiting = Plan::new(pieces, offer, largest).filter(|plan| !plan.is_empty())?;
        let opcode = match direction {
            Direction::Pull => ffi::WR_RDMA_READ,
            Direction::Push => ffi::WR_RDMA_WRITE,
        };
        Some(Self { token: Some(token), opcode, waiting, in_flight: 0, pinned })
    }
}

/// Registered bytes on either side.
#[derive(Clone, Copy, Default)]
struct Run {
    address: u64,
    len: u64,
    key: u32,
}

/// The requests of a copy, cut wherever either side's piece ends, and at the port's limit.
#[derive(Default)]
pub struct Plan {
    local: [Run; MAX_SEGMENTS],
    remote: [Run; MAX_SEGMENTS],
    largest: u32,
}

impl Plan {
    pub fn new(
        local: impl Iterator<Item = (Segment, u32)>,
        offer: &[u8],
        largest: u32,
    ) -> Option<Self> {
        let mut plan = Self { largest, ..Self::default() };
        for (run, (piece, key)) in plan.local.iter_mut().zip(local) {
            *run = Run { address: piece.address as u64, len: piece.len as u64, key };
        }
        for (index, extent) in <[Extent]>::ref_from_bytes(offer).ok()?.iter().enumerate() {
            let (address, len, key) = (extent.address.get(), extent.len.get(), extent.key.get());
            address.checked_add(len)?;
            *plan.remote.get_mut(index)? = Run { address, len, key };
        }
        let total = |runs: &[Run]| runs.iter().map(|run| u128::from(run.len)).sum::<u128>();
        (total(&plan.local) <= total(&plan.remote)).then_some(plan)
    }

    pub fn is_empty(&self) -> bool {
        self.local.iter().all(|run| run.len == 0)
    }

    pub fn clear(&mut self) {
        *self = Self::default();
    }
}

impl Iterator for Plan {
    type Item = (Piece, Remote);

    fn next(&mut self) -> Option<Self::Item> {
        let local = self.local.iter_mut().find(|run| run.len > 0)?;
        let remote = self.remote.iter_mut().find(|run| run.len > 0)?;
        let len = local.len.min(remote.len).min(self.largest.into());
        let piece = Piece { addr: local.address, length: len as u32, lkey: local.key };
        let far = Remote { address: remote.address, key: remote.key };
        for run in [local, remote] {
            (run.address, run.len) = (run.address + len, run.len - len);
        }
        Some((piece, far))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cuts(local: &[(usize, usize)], remote: &[(u64, u64)]) -> Option<Vec<(u64, u64, u32)>> {
        let extent =
            |&(at, len): &(u64, u64)| Extent { address: at.into(), len: len.into(), key: 1.into() };
        let extents: Vec<_> = remote.iter().map(extent).collect();
        let local = local.iter().map(|&(address, len)| (Segment { address, len }, 2));
        let requests = Plan::new(local, extents.as_bytes(), 8)?;
        Some(requests.map(|(piece, far)| (piece.addr, far.address, piece.length)).collect())
    }

    #[test]
    fn a_copy_is_cut_at_every_boundary() {
        let requests = cuts(&[(100, 5), (200, 13)], &[(500, 3), (0, 0), (600, 99)]).unwrap();
        assert_eq!(requests, [(100, 500, 3), (103, 600, 2), (200, 602, 8), (208, 610, 5)]);
    }

    #[test]
    fn a_short_or_malformed_offer_is_refused() {
        assert_eq!(cuts(&[(100, 5)], &[(500, 4)]), None);
        assert_eq!(cuts(&[(100, 5)], &[(u64::MAX, 5)]), None);
        assert!(Plan::new(std::iter::empty(), &[0; 7], 8).is_none());
    }
}
