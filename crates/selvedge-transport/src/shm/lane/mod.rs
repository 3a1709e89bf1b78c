//! One lane's state: making it, and parking it when it is idle.

mod copies;
mod receive;
mod send;
#[cfg(test)]
mod tests;

use std::io;
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::Arc;

use selvedge_memory::{SharedMapping, Source};
use selvedge_process::Descriptor;
use selvedge_protocol::handshake::Role;

use super::direct::Direct;
use super::distance::Distance;
use super::hint::Hint;
use super::placement::{Timings, Trial};
use super::pool::{self, Leases};
use super::predictor::PingPongPredictor;
use super::ring::{BODY, LINE, Reader, Ring, Writer};
use super::{Common, LaneAddress};
use crate::{Header, LaneId};

/// A cell that starts a frame begins with its header.
const HEAD: u32 = 1;
/// A cell whose payload is in the pool holds an offset, a length and any trial in its place.
const POOLED: u32 = 2;
/// A head whose payload goes on in the next cells.
const RUN: u32 = HEAD | 4;
/// A head with a [compact](Header::encode_compact) header, which leaves more room.
const COMPACT: u32 = 4;
const HEAD_ROOM: usize = BODY - Header::LEN;
const COMPACT_ROOM: usize = BODY - Header::COMPACT_LEN;
/// A payload that takes no more cells than this after its head may go in them, which spares it the pool.
const LONGEST_RUN: u32 = 2;
/// In a burst, pieces of these lengths are too long to claim ahead. They are written as long ones are, and so far
/// apart that a reader of one does not fetch the next while that is being written.
const SPACED: Range<usize> = 385..1024;
const RINGS_LEN: usize = 2 * size_of::<Ring>();

/// How many cells after its head a payload of `len` bytes runs into.
#[inline(always)]
fn more_cells(len: u32) -> u32 {
    ((u64::from(len) + u64::from(LINE - 1) - HEAD_ROOM as u64) / u64::from(LINE)) as u32
}

/// A short frame's cost grows with each cache line that it writes, so the first has all that a send changes.
#[repr(C, align(64))]
pub(super) struct Lane {
    writer: Writer,
    peer_may_sleep: bool,
    /// The ring or the pool refused bytes, and has taken none since.
    blocked: bool,
    distance: Distance,
    /// The poll during which we last sent a long frame.
    epoch: u32,
    /// Long pieces written so far.
    pieces: u32,
    /// The length of the last one, if another like it is worth making ready for.
    to_prepare: u32,
    /// How far ahead lie the cells that a burst like the last would need, and that have not been claimed.
    to_claim: Range<u32>,
    /// Where the next turn's payload will be each way, if it is like the last. Its lines then travel together with
    /// the head's, and not after it.
    next_written: Hint,
    next_read: Hint,
    reader: Reader,
    /// The reader's count when it last ended a turn, and released its cells.
    drained_at: u32,
    /// The writer's count at the last poll that found nothing.
    idle_at: u32,
    predictor: PingPongPredictor,
    /// What is unread of the current cell's payload.
    piece: Source<'static>,
    /// How many more cells that takes.
    more: u32,
    /// The current piece is to be timed.
    trial: Option<Trial>,
    timings: Timings,
    /// What is left of the frame behind that.
    left: usize,
    pub protocol_violation: bool,
    pub hung_up: bool,
    /// How many sweeps in a row have found nothing new.
    idle_sweeps: u8,
    swept_at: u32,
    /// Its ring is polled.
    pub hot: bool,
    /// It leads to this very endpoint.
    pub is_own: bool,
    direct: Direct,
    leases: Leases,
    peer_pool: pool::Mapping,
    /// The peer's number for this lane.
    bell: LaneId,
    socket: Arc<Descriptor>,
    _rings: SharedMapping,
}

// SAFETY: its pointers are into mappings that it owns.
unsafe impl Send for Lane {}

/// The memory of a lane that is being made.
pub(super) struct Parts {
    rings: SharedMapping,
    peer_pool: pool::Mapping,
    lane_address: LaneAddress,
}

impl Lane {
    /// The acceptor's side: maps the dialler's pool, and makes the rings and their file.
    pub fn create_parts(
        lane_address: LaneAddress,
        pool: impl AsFd,
    ) -> io::Result<(Parts, Descriptor)> {
        let peer_pool = pool::Mapping::of_peer(pool)?;
        let (rings, file) = SharedMapping::create("selvedge-rings", RINGS_LEN, RINGS_LEN)?;
        Ok((Parts { rings, peer_pool, lane_address }, file))
    }

    /// The dialler's side: maps the acceptor's pool and rings.
    pub fn map_parts(
        lane_address: LaneAddress,
        pool: impl AsFd,
        rings: impl AsFd,
    ) -> io::Result<Parts> {
        let rings = SharedMapping::map(rings, RINGS_LEN)?;
        Ok(Parts { rings, peer_pool: pool::Mapping::of_peer(pool)?, lane_address })
    }

    pub fn new(parts: Parts, socket: Arc<Descriptor>, role: Role, pid: i32) -> Self {
        let Parts { rings, peer_pool, lane_address } = parts;
        let first = rings.start().cast::<Ring>();
        // SAFETY: the mapping holds two rings, and the lane keeps it.
        let (writer, reader) = unsafe {
            let (out, back) = (first.add(role as usize), first.add(1 - role as usize));
            (Writer::new(out), Reader::new(back))
        };
        Self {
            writer,
            peer_may_sleep: lane_address.may_sleep,
            epoch: 0,
            predictor: PingPongPredictor::default(),
            distance: Distance::default(),
            pieces: 0,
            to_prepare: 0,
            to_claim: 0..0,
            idle_at: 0,
            next_written: Hint::default(),
            next_read: Hint::default(),
            more: 0,
            trial: None,
            timings: Timings::default(),
            reader,
            drained_at: 0,
            piece: Source::EMPTY,
            left: 0,
            protocol_violation: false,
            hung_up: false,
            blocked: false,
            idle_sweeps: 0,
            swept_at: 0,
            hot: false,
            is_own: false,
            direct: Direct::new(pid, lane_address.cookie),
            leases: Leases::default(),
            peer_pool,
            bell: lane_address.lane,
            socket,
            _rings: rings,
        }
    }
}

#[cfg(any(test, feature = "fuzzing"))]
impl Lane {
    /// Both ends of a lane, with one pool.
    pub fn pair(common: &Common) -> io::Result<(Self, Self)> {
        use std::os::unix::net::UnixStream;
        let address = || LaneAddress::decode(&common.lane_address(0)).expect("our own address");
        let (near, far) = UnixStream::pair()?;
        let own = |socket: UnixStream| Descriptor::open(|| io::Result::Ok(socket.into()));
        let (accepted, rings) = Self::create_parts(address(), common.pool.file())?;
        let dialled = Self::map_parts(address(), common.pool.file(), rings)?;
        let acceptor = Self::new(accepted, own(near)?.into(), Role::Acceptor, 0);
        Ok((acceptor, Self::new(dialled, own(far)?.into(), Role::Dialler, 0)))
    }
}

/// Parking and sleeping.
impl Lane {
    pub fn set_parked(&mut self, parked: bool) {
        self.reader.set_parked(parked);
        self.idle_sweeps = 0;
    }

    /// Parks a hot lane that has been idle, and at a later sweep says to stop polling it.
    pub fn park_if_idle(&mut self) -> bool {
        let moved = std::mem::replace(&mut self.swept_at, self.drained_at) != self.drained_at;
        if moved || self.direct.is_busy() {
            self.set_parked(false);
            return false;
        }
        self.idle_sweeps += 1;
        if self.idle_sweeps == 6 {
            self.reader.set_parked(true);
        }
        self.idle_sweeps >= 8
    }

    /// Returns pool blocks that the peer is done with, unless we are still sending.
    pub fn reclaim(&mut self, common: &mut Common) {
        if common.epoch.wrapping_sub(self.epoch) > 64 {
            self.leases.reclaim(&mut common.pool, &mut self.writer);
        }
    }

    /// The first half of going to sleep, which says whether the ring was not parked already. A fence and
    /// [`Lane::can_sleep`] follow.
    pub fn ask_to_be_woken(&mut self) -> bool {
        self.idle_sweeps = 0;
        if self.blocked {
            self.writer.ask_for_room();
        }
        self.reader.set_parked(true)
    }

    pub fn can_sleep(&mut self) -> bool {
        let has_room = self.blocked && self.writer.look();
        self.blocked &= !has_room;
        !(has_room || self.is_readable() || self.direct.is_driving())
    }

    /// Empties the socket of wake-up bytes, and notes if the peer has gone.
    pub fn drain_socket(&mut self) {
        match self.direct.read_socket(&self.socket) {
            Ok(1..) | Err(rustix::io::Errno::AGAIN | rustix::io::Errno::INTR) => {}
            _ => self.hung_up = true,
        }
    }
}
