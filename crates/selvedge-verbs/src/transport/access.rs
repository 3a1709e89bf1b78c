//! Reads, writes and atomics on a peer's region, each of which is one request unless the port's limit is lower.

use selvedge_memory::{self as memory, Run, Segment, Source, Target};
use selvedge_transport::{Access, Posting, Update, Work};

use super::buffers::{Buffers, SLOT};
use super::key::Key;
use super::lane::Lane;
use super::outbox::Held;
use super::regions::Regions;
use crate::ffi::{self, Far, Piece, Remote, RemoteWord};

/// What the peer at the end of a lane lets its adapter do.
#[derive(Clone, Copy, Default)]
pub struct Reach {
    /// See [`Key::address`].
    pub space: u64,
    /// Verbs' flags for remote access.
    pub rights: u32,
}

/// The opcode and the far side of an atomic on the integer that has this address and key.
#[inline]
pub fn atomic((address, key): (u64, u32), update: Update) -> (u32, Far) {
    let (opcode, compare_add, swap) = match update {
        Update::Add(addend) => (ffi::WR_ATOMIC_FETCH_AND_ADD, addend, 0),
        Update::Swap { compare, new } => (ffi::WR_ATOMIC_CMP_AND_SWP, compare, new),
    };
    (opcode, Far { atomic: RemoteWord { address, compare_add, swap, key } })
}

impl Lane {
    /// See [`selvedge_transport::OneSided::access`]. `regions` gives our own domain's.
    #[inline(always)]
    pub fn access<'a>(
        &mut self,
        buffers: &mut Buffers,
        regions: impl FnOnce() -> Option<&'a Regions>,
        access: &Access<'_>,
    ) -> Posting {
        let key = Key(access.key);
        let address = key.address(self.reach.space, access.address);
        let Some(address) = address.filter(|_| key.is_registered()) else {
            return Posting::Declined;
        };
        let may = |right| self.reach.rights & right != 0;
        let rdma = Remote { address, key: key.adapters() };
        let (opcode, bytes) = match access.work {
            Work::Write(source) if may(ffi::ACCESS_REMOTE_WRITE) => {
                if source.len() <= self.outbox.inline {
                    return self.write_inline(buffers, source, rdma);
                }
                (ffi::WR_RDMA_WRITE, source)
            }
            Work::Read(target) if may(ffi::ACCESS_REMOTE_READ) => {
                if target.len() <= SLOT {
                    let request = (ffi::WR_RDMA_READ, Far { rdma }, target.len());
                    return self.access_by_slot(buffers, request, (Source::EMPTY, target));
                }
                (ffi::WR_RDMA_READ, target.as_source())
            }
            Work::Update(update, old)
                if may(ffi::ACCESS_REMOTE_ATOMIC)
                    && key.takes_atomics()
                    && address.is_multiple_of(8) =>
            {
                let (opcode, far) = atomic((address, rdma.key), update);
                return self.access_by_slot(buffers, (opcode, far, 8), (Source::EMPTY, old));
            }
            _ => return Posting::Declined,
        };
        self.access_more(buffers, (regions(), access.descriptor), bytes, (opcode, rdma))
    }

    #[inline(always)]
    fn write_inline(&mut self, buffers: &mut Buffers, source: Source<'_>, rdma: Remote) -> Posting {
        if !self.outbox.takes_access(buffers, 1, 0) {
            return Posting::Busy;
        }
        let addr = source.as_ptr().expose_provenance() as u64;
        let request = (Piece { addr, length: source.len() as u32, lkey: 0 }, Far { rdma });
        let kind = (ffi::WR_RDMA_WRITE, ffi::SEND_INLINE);
        // SAFETY: the driver copies inline bytes before it returns.
        unsafe { self.outbox.post_access(buffers, kind, request, Held::Nothing) }
    }

    /// An access of `len` bytes, which are copied from `source` before it or to `result` after it.
    #[inline(always)]
    fn access_by_slot(
        &mut self,
        buffers: &mut Buffers,
        (opcode, far, len): (u32, Far, usize),
        (source, result): (Source<'_>, Target<'_>),
    ) -> Posting {
        if !self.outbox.takes_access(buffers, 1, 0) {
            return Posting::Busy;
        }
        let Some(slot) = buffers.take() else { return Posting::Declined };
        if !source.is_empty() {
            buffers.room(slot).copy_from(source);
        }
        let piece = buffers.piece(slot, len);
        // SAFETY: the slot is registered. The result is ours until the access has completed or its lane has closed.
        unsafe {
            let held = Held::Slot(slot, Run::new(result.as_ptr(), result.len()));
            self.outbox.post_access(buffers, (opcode, 0), (piece, far), held)
        }
    }

    /// A write that is too long to be inline, or a read that is too long for a slot.
    #[inline(never)]
    fn access_more(
        &mut self,
        buffers: &mut Buffers,
        (regions, descriptor): (Option<&Regions>, usize),
        bytes: Source<'_>,
        (opcode, remote): (u32, Remote),
    ) -> Posting {
        if bytes.len() <= SLOT {
            let request = (opcode, Far { rdma: remote }, bytes.len());
            return self.access_by_slot(buffers, request, (bytes, Target::EMPTY));
        }
        let is_written = opcode == ffi::WR_RDMA_READ;
        let segment = Segment { address: bytes.as_ptr().expose_provenance(), len: bytes.len() };
        let largest = self.largest_message as usize;
        let count = segment.len.div_ceil(largest);
        if count > self.outbox.most_accesses() as usize {
            return Posting::Declined;
        }
        if !self.outbox.takes_access(buffers, count as u32, segment.len) {
            return Posting::Busy;
        }
        let device = &buffers.device;
        let known = regions.and_then(|it| it.locate(device, descriptor, (segment, is_written)));
        let (whole, pin) = match known {
            Some(whole) => (whole, None),
            None => {
                let way = if is_written { memory::Access::Write } else { memory::Access::Read };
                let Ok(pin) = device.pin(segment, way) else { return Posting::Declined };
                let (addr, lkey) = (segment.address as u64, pin.parts().1.local_key());
                (Piece { addr, length: segment.len as u32, lkey }, Some(pin))
            }
        };
        let part = |index: usize| {
            let (at, length) =
                ((index * largest) as u64, largest.min(segment.len - index * largest));
            let far = Far { rdma: Remote { address: remote.address + at, ..remote } };
            (Piece { addr: whole.addr + at, length: length as u32, lkey: whole.lkey }, far)
        };
        let held = Held::Memory(segment.len, pin);
        // The last part goes first. If the adapter takes that, all the others are in range.
        // SAFETY: the memory is pinned until the access has completed, or its queue pair has gone. If its region
        // closes sooner, the adapter refuses the key.
        unsafe {
            (1..count).rev().for_each(|index| self.outbox.post_part(buffers, opcode, part(index)));
            self.outbox.post_access(buffers, (opcode, 0), part(0), held)
        }
    }
}
