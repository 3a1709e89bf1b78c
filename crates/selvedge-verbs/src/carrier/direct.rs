//! Zero-copy transfers: what one end offers, and the RDMA reads or writes that the other makes of it.

use std::collections::VecDeque;
use std::io;

use selvedge_memory::{Access, Buffer, MAX_SEGMENTS, Segment};
use selvedge_transport::{Direction, Offer};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::device::{Device, Pin};
use crate::ffi::{self, Piece, Remote};
use crate::objects::Region;

/// One piece of an offer.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Window {
    address: U64,
    len: U64,
    key: U32,
}

/// The registrations of a buffer's pieces. They cannot be released while this lives.
pub struct Pinned {
    pins: [Option<Pin>; MAX_SEGMENTS],
    access: Access,
}

impl Pinned {
    pub fn new(device: &Device, buffer: &Buffer, access: Access) -> io::Result<Self> {
        let mut pins = [const { None }; MAX_SEGMENTS];
        for (pin, &piece) in pins.iter_mut().zip(buffer.segments()) {
            *pin = Some(device.pin(piece, access)?);
        }
        Ok(Self { pins, access })
    }

    fn pieces(&self) -> impl Iterator<Item = (Segment, &Region)> {
        self.pins.iter().flatten().map(Pin::parts)
    }

    pub fn offer(&self) -> Option<Offer> {
        let mut windows = [Window::new_zeroed(); MAX_SEGMENTS];
        for (window, (piece, region)) in windows.iter_mut().zip(self.pieces()) {
            let (address, len) = ((piece.address as u64).into(), (piece.len as u64).into());
            *window = Window { address, len, key: region.remote_key().into() };
        }
        Offer::new(windows[..self.pieces().count()].as_bytes())
    }

    /// The adapter has finished with the buffer. False if a GPU may not see what it wrote.
    pub fn finish(&self) -> bool {
        self.pins.iter().flatten().all(|pin| match pin {
            Pin::Host(..) => true,
            Pin::Gpu(reached) => {
                let flushed = reached.finish(self.access == Access::Write);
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
    pub waiting: VecDeque<(Piece, Remote)>,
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
        let waiting = plan(pieces, offer, largest).filter(|requests| !requests.is_empty())?;
        let opcode = match direction {
            Direction::Pull => ffi::WR_RDMA_READ,
            Direction::Push => ffi::WR_RDMA_WRITE,
        };
        Some(Self { token: Some(token), opcode, waiting, in_flight: 0, pinned })
    }
}

/// Cuts a copy wherever either side's piece ends, and at the port's limit.
fn plan(
    local: impl Iterator<Item = (Segment, u32)>,
    offer: &[u8],
    largest: u32,
) -> Option<VecDeque<(Piece, Remote)>> {
    let mut windows = <[Window]>::ref_from_bytes(offer).ok()?.iter();
    let (mut requests, mut remote, mut room) = (VecDeque::new(), Remote::default(), 0);
    for (piece, lkey) in local {
        let mut done = 0;
        while done < piece.len as u64 {
            while room == 0 {
                let window = windows.next()?;
                remote = Remote { address: window.address.get(), key: window.key.get() };
                room = window.len.get();
            }
            let len = (piece.len as u64 - done).min(room).min(largest.into());
            let addr = piece.address as u64 + done;
            requests.push_back((Piece { addr, length: len as u32, lkey }, remote));
            remote.address = remote.address.checked_add(len)?;
            (done, room) = (done + len, room - len);
        }
    }
    Some(requests)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cuts(local: &[(usize, usize)], remote: &[(u64, u64)]) -> Option<Vec<(u64, u64, u32)>> {
        let window =
            |&(at, len): &(u64, u64)| Window { address: at.into(), len: len.into(), key: 1.into() };
        let windows: Vec<_> = remote.iter().map(window).collect();
        let local = local.iter().map(|&(address, len)| (Segment { address, len }, 2));
        let requests = plan(local, windows.as_bytes(), 8)?;
        Some(requests.iter().map(|(piece, far)| (piece.addr, far.address, piece.length)).collect())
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
        assert!(plan(std::iter::empty(), &[0; 7], 8).is_none());
    }
}
