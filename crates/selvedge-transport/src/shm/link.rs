//! Frames between two processes: how they are cut into cells, and how the reader is told.

use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::compiler_fence;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{RecvFlags, SendFlags};
use selvedge_memory::{Buffer, SharedMapping, Source, Target};
use selvedge_process::Descriptor;
use selvedge_process::clock::{rough_nanos, settled_nanos};
use selvedge_protocol::handshake::Role;

use super::direct::{Boards, Direct};
use super::placement::{self, Placement, Timings};
use super::pool::{self, Leases, Shortage};
use super::ring::{BODY, CELLS, Reader, Ring, Writer};
use super::{Card, Shm};
use crate::{Direction, Events, Header, LinkId, Offer};

/// A cell that starts a frame begins with its header.
const HEAD: u32 = 1;
/// A cell whose payload is in the pool holds an offset and a length in its place.
const POOLED: u32 = 2;
const HEAD_ROOM: usize = BODY - Header::LEN;
/// Up to this much goes in cells, which arrive sooner than a reference and then what it names.
const INLINE_LIMIT: usize = HEAD_ROOM + 4 * BODY;
/// How many cells ahead each side fetches lines during a burst.
const WRITE_AHEAD: u32 = 8;
const READ_AHEAD: u32 = 4;
/// Below this size, a payload that is better sent through memory is not worth a direct copy.
const STREAM_BELOW: usize = 256 << 10;
const ROOM_PATIENCE_NS: u64 = 25_000;
const RINGS_LEN: usize = 2 * size_of::<Ring>();

pub(crate) struct Link {
    writer: Writer,
    peer_may_sleep: bool,
    /// The poll during which we last sent a long frame.
    epoch: u32,
    /// The writer's count when a frame last came the other way.
    turned_at: u32,
    /// Frames that have come since we last sent one, and in the turn before that.
    runs: (u32, u32),
    /// Long pieces written so far.
    pieces: u32,
    reader: Reader,
    /// The reader's count when it last found the ring empty.
    drained_at: u32,
    /// What is unread of the current cell's payload.
    piece: Source<'static>,
    /// The current piece is to be timed.
    trial: Option<Placement>,
    timings: Timings,
    /// What is left of the frame behind that.
    left: usize,
    pub garbled: bool,
    pub hung_up: bool,
    /// The ring or the pool refused bytes, and has taken none since.
    blocked: bool,
    /// How many sweeps in a row have found nothing new.
    idle_sweeps: u8,
    swept_at: u32,
    pub hot: bool,
    direct: Direct,
    leases: Leases,
    peer_pool: pool::Mapping,
    /// The peer's number for this link.
    bell: LinkId,
    pub socket: Descriptor,
    _rings: SharedMapping,
}

// SAFETY: its pointers are into mappings that it owns.
unsafe impl Send for Link {}

/// The memory of a link that is being made.
pub(crate) struct Parts {
    rings: SharedMapping,
    peer_pool: pool::Mapping,
    card: Card,
}

impl Link {
    /// The acceptor's side: maps the dialler's pool, and makes the rings and their file.
    pub fn create_parts(card: Card, pool: impl AsFd) -> io::Result<(Parts, Descriptor)> {
        let peer_pool = pool::Mapping::of_peer(pool)?;
        let (rings, file) = SharedMapping::create("selvedge-rings", RINGS_LEN, RINGS_LEN)?;
        Ok((Parts { rings, peer_pool, card }, file))
    }

    /// The dialler's side: maps the acceptor's pool and rings.
    pub fn map_parts(card: Card, pool: impl AsFd, rings: impl AsFd) -> io::Result<Parts> {
        let rings = SharedMapping::map(rings, RINGS_LEN)?;
        Ok(Parts { rings, peer_pool: pool::Mapping::of_peer(pool)?, card })
    }

    pub fn new(parts: Parts, socket: Descriptor, role: Role, pid: i32) -> Self {
        let Parts { rings, peer_pool, card } = parts;
        let first = rings.start().cast::<Ring>();
        // SAFETY: the mapping holds two rings, and the link keeps it.
        let (writer, reader) = unsafe {
            let (out, back) = (first.add(role as usize), first.add(1 - role as usize));
            (Writer::new(out), Reader::new(back))
        };
        Self {
            writer,
            peer_may_sleep: card.may_sleep,
            epoch: 0,
            turned_at: 0,
            runs: (0, 0),
            pieces: 0,
            trial: None,
            timings: Timings::default(),
            reader,
            drained_at: 0,
            piece: Source::EMPTY,
            left: 0,
            garbled: false,
            hung_up: false,
            blocked: false,
            idle_sweeps: 0,
            swept_at: 0,
            hot: false,
            direct: Direct::new(pid, card.cookie),
            leases: Leases::default(),
            peer_pool,
            bell: card.link,
            socket,
            _rings: rings,
        }
    }
}

/// Sending.
impl Link {
    #[inline(always)]
    pub fn start(
        &mut self,
        shm: &mut Shm,
        header: &Header,
        payload: &[Source<'_>],
    ) -> Option<usize> {
        if header.len as usize > HEAD_ROOM {
            return self.start_long(shm, *header, payload);
        }
        let sent = self.start_short(
            header,
            #[inline(always)]
            |room| _ = room.gather(payload),
        );
        self.blocked = !sent;
        sent.then_some(header.len as usize)
    }

    /// Sends a frame that fits one cell, whose payload `fill` writes.
    #[inline(always)]
    pub fn start_short(&mut self, header: &Header, fill: impl FnOnce(Target<'_>)) -> bool {
        let Some(body) = self.writer.reserve() else { return false };
        // SAFETY: a reserved body is ours for `BODY` bytes.
        unsafe {
            body.cast::<[u8; Header::LEN]>().write(header.encode());
            fill(Target::from_raw(body.add(Header::LEN), HEAD_ROOM));
        }
        self.writer.publish(HEAD);
        // In a burst, each store would otherwise wait for its line in turn.
        match self.writer.count().wrapping_sub(self.turned_at) {
            ..2 => {}
            2 => (0..=WRITE_AHEAD).for_each(|ahead| self.writer.prefetch(ahead)),
            _ => self.writer.prefetch(WRITE_AHEAD),
        }
        self.notify();
        true
    }

    #[cold]
    pub fn await_room(&mut self) -> bool {
        let start = rough_nanos();
        while !self.writer.look() {
            if rough_nanos().wrapping_sub(start) > ROOM_PATIENCE_NS {
                return false;
            }
            // Each look takes the line from the reader, who must get it back to release more.
            (0..8).for_each(|_| std::hint::spin_loop());
        }
        true
    }

    #[inline(never)]
    fn start_long(
        &mut self,
        shm: &mut Shm,
        header: Header,
        payload: &[Source<'_>],
    ) -> Option<usize> {
        let before = self.writer.count();
        let taken = self.write(shm, Some(&header), payload);
        (self.writer.count() != before).then_some(taken)
    }

    pub fn write(
        &mut self,
        shm: &mut Shm,
        mut header: Option<&Header>,
        payload: &[Source<'_>],
    ) -> usize {
        let len: usize = payload.iter().map(|source| source.len()).sum();
        // A reader that is waiting starts sooner on small pieces. In a burst it has work already.
        let alone = std::mem::replace(&mut self.epoch, shm.epoch) != shm.epoch && header.is_some();
        let small = if alone { (len / 4).next_multiple_of(1024).max(1024) } else { len };
        let mut done = 0;
        while done < len {
            let Some(body) = self.writer.reserve() else { break };
            let (mut sort, skip) = if header.is_some() { (HEAD, Header::LEN) } else { (0, 0) };
            // SAFETY: a reserved body is ours for `BODY` bytes.
            let room = unsafe { Target::from_raw(body, BODY) };
            let (left, prefers_memory) = (len - done, self.writer.reader_prefers_memory());
            let is_long = left >= placement::SHORTEST;
            let placement = if is_long {
                Placement::of(self.pieces, prefers_memory)
            } else {
                Placement::default()
            };
            let piece =
                if placement.in_memory || placement.is_trial { left } else { small.min(left) };
            let lease = match left {
                ..=INLINE_LIMIT => Err(Shortage::Pool),
                _ => self.leases.allocate(
                    &mut shm.pool,
                    &mut self.writer,
                    piece.min(pool::BLOCK / 2),
                ),
            };
            match lease {
                Ok((offset, target)) => {
                    let count = gather_from(target, payload, done, placement.in_memory);
                    self.pieces = self.pieces.wrapping_add(is_long.into());
                    let reference = [offset, placement.join(count as u32)].map(u32::to_ne_bytes);
                    room.skip(skip).copy_from(reference.as_flattened().into());
                    done += count;
                    sort |= POOLED;
                }
                Err(Shortage::Pool) => done += gather_from(room.skip(skip), payload, done, false),
                Err(Shortage::Link) => break,
            }
            if let Some(header) = header.take() {
                room.copy_from(header.encode()[..].into());
            }
            self.writer.publish(sort);
        }
        self.blocked = done < len;
        if done > 0 {
            self.notify();
        }
        done
    }

    #[inline(always)]
    fn notify(&mut self) {
        if self.writer.finds_parked(self.peer_may_sleep) {
            self.ring_bell();
        }
    }

    #[cold]
    fn ring_bell(&self) {
        if self.peer_pool.doorbell().ring(self.bell) {
            let _ =
                rustix::net::send(&self.socket, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        }
    }
}

/// Copies into `target` what follows the first `skip` bytes of `sources`.
#[inline]
fn gather_from(target: Target<'_>, sources: &[Source<'_>], mut skip: usize, stream: bool) -> usize {
    let mut done = 0;
    for source in sources {
        let (to, from) = (target.skip(done), source.skip(skip));
        done += if stream && !from.is_empty() { to.stream_from(from) } else { to.copy_from(from) };
        skip = skip.saturating_sub(source.len());
    }
    done
}

/// Receiving.
impl Link {
    #[inline(always)]
    pub fn is_readable(&self) -> bool {
        self.reader.peek().is_some()
    }

    #[inline(always)]
    pub fn header(&mut self) -> Option<Header> {
        let (sort, body) = self.reader.peek()?;
        let read = self.reader.count().wrapping_sub(self.drained_at);
        if read % 32 == 31 {
            self.reader.release();
        }
        // One ringful a turn, so that a fast writer cannot keep the reader from everything else.
        if read >= CELLS {
            return None;
        }
        // SAFETY: a published body is readable for `BODY` bytes.
        let (header, room) = unsafe { Self::open_head(body) };
        self.left = header.len as usize;
        self.open_cell(sort ^ HEAD, room).then_some(header)
    }

    #[inline(always)]
    pub fn skim(&mut self, mut take: impl FnMut(&Header, Source<'_>) -> bool) -> u32 {
        let mut reader = self.reader;
        if std::mem::replace(&mut self.turned_at, self.writer.count()) != self.writer.count() {
            self.runs = (0, self.runs.0);
            // The peer has answered, so we may well be about to answer it. The line is then ours by the
            // time that the frame is ready.
            self.writer.prefetch(0);
        }
        // Reading ahead of a writer that is not in a burst would only take lines that it needs.
        let is_burst = self.runs.0.max(self.runs.1) > 2;
        while let Some((sort, body)) = reader.peek() {
            if is_burst {
                reader.prefetch(READ_AHEAD);
            }
            // SAFETY: a published body is readable for `BODY` bytes.
            let (header, room) = unsafe { Self::open_head(body) };
            let len = header.len as usize;
            let payload = match sort {
                HEAD if len <= HEAD_ROOM => Some(room.take(len)),
                _ if sort == HEAD | POOLED => match self.pooled(room) {
                    Some((piece, placement)) if piece.len() == len && !placement.is_trial => {
                        Some(piece)
                    }
                    _ => None,
                },
                _ => None,
            };
            let Some(payload) = payload else { break };
            if !take(&header, payload) {
                break;
            }
            reader.advance();
        }
        // A ringful at most, since none of it is released until now.
        let count = reader.count().wrapping_sub(self.reader.count());
        if count > 0 {
            self.runs.0 = self.runs.0.saturating_add(count);
            self.reader.catch_up(reader);
            self.finish();
        }
        count
    }

    /// # Safety
    /// `body` is a published cell's.
    #[inline(always)]
    unsafe fn open_head(body: *const u8) -> (Header, Source<'static>) {
        // SAFETY: the caller's promise.
        unsafe {
            let header = Header::decode(&body.cast::<[u8; Header::LEN]>().read());
            // The compiler may not read it again: the peer could have changed it.
            compiler_fence(SeqCst);
            (header, Source::from_raw(body.add(Header::LEN), HEAD_ROOM))
        }
    }

    /// The bytes that a cell's reference names.
    #[inline(always)]
    fn pooled(&self, room: Source<'_>) -> Option<(Source<'static>, Placement)> {
        // SAFETY: the room is aligned, and longer than two words.
        let [offset, len] = unsafe { room.as_ptr().cast::<[u32; 2]>().read_volatile() };
        let (placement, len) = Placement::split(len);
        Some((self.peer_pool.bytes(offset, len)?, placement))
    }

    /// Makes a cell's payload the current piece. `sort` has been cleared of what was expected.
    #[inline(always)]
    fn open_cell(&mut self, sort: u32, room: Source<'static>) -> bool {
        let piece = match sort {
            0 => Some(room.take(self.left)),
            POOLED => self.pooled(room).and_then(|(piece, placement)| {
                self.trial = Some(placement).filter(|placement| placement.is_trial);
                Some(piece).filter(|piece| piece.len() <= self.left)
            }),
            _ => None,
        };
        let Some(piece) = piece else {
            self.garbled = true;
            return false;
        };
        self.left -= piece.len();
        self.piece = piece;
        if piece.is_empty() {
            self.reader.advance();
        }
        true
    }

    #[inline(always)]
    pub fn read(&mut self, target: Target<'_>) -> usize {
        let count = self.read_piece(target);
        if count == target.len() { count } else { count + self.read_on(target.skip(count)) }
    }

    #[inline(always)]
    fn read_piece(&mut self, target: Target<'_>) -> usize {
        let count = match self.trial {
            Some(trial) if target.len() >= placement::SHORTEST => self.time_copy(trial, target),
            _ => target.copy_from(self.piece),
        };
        self.piece = self.piece.skip(count);
        if count > 0 && self.piece.is_empty() {
            self.reader.advance();
        }
        count
    }

    #[cold]
    fn time_copy(&mut self, trial: Placement, target: Target<'_>) -> usize {
        let start = settled_nanos();
        let count = target.copy_from(self.piece);
        if self.trial.take().is_some() && count >= placement::SHORTEST {
            let took = settled_nanos().wrapping_sub(start);
            self.reader.set_prefers_memory(self.timings.note(trial, count, took));
        }
        count
    }

    #[inline(never)]
    fn read_on(&mut self, target: Target<'_>) -> usize {
        let mut done = 0;
        while done < target.len() {
            let Some((sort, body)) = self.reader.peek() else { break };
            // SAFETY: a published body is readable for `BODY` bytes.
            if !self.open_cell(sort, unsafe { Source::from_raw(body, BODY) }) {
                break;
            }
            let count = self.read_piece(target.skip(done));
            done += count;
            if count == 0 {
                self.garbled = true;
                break;
            } else if count >= 4096 {
                self.reader.release();
            }
        }
        done
    }

    #[inline(always)]
    pub fn finish(&mut self) {
        self.drained_at = self.reader.count();
        self.reader.release();
        if self.peer_may_sleep && self.reader.finds_writer_waiting() {
            self.ring_bell();
        }
    }
}

/// Parking and sleeping.
impl Link {
    pub fn set_parked(&mut self, parked: bool) {
        self.reader.set_parked(parked);
        self.idle_sweeps = 0;
    }

    /// Parks a hot link that has been idle, and at a later sweep says to stop polling it.
    pub fn cools(&mut self) -> bool {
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
    pub fn tidy(&mut self, shm: &mut Shm) {
        if shm.epoch.wrapping_sub(self.epoch) > 64 {
            self.leases.reclaim(&mut shm.pool, &mut self.writer);
        }
    }

    /// The first half of going to sleep. A fence and [`Link::can_sleep`] follow.
    pub fn ask_to_be_woken(&mut self) {
        self.set_parked(true);
        if self.blocked {
            self.writer.ask_for_room();
        }
    }

    pub fn can_sleep(&mut self) -> bool {
        let has_room = self.blocked && self.writer.look();
        self.blocked &= !has_room;
        !(has_room || self.is_readable() || self.direct.is_driving())
    }

    /// Empties the socket of wake-up bytes, and notes if the peer has gone.
    pub fn hear_socket(&mut self) {
        match rustix::net::recv(&self.socket, &mut [0; 256], RecvFlags::DONTWAIT) {
            Ok((1.., _)) | Err(rustix::io::Errno::AGAIN | rustix::io::Errno::INTR) => {}
            _ => self.hung_up = true,
        }
    }
}

/// Direct copies.
impl Link {
    fn split(&mut self) -> (&mut Direct, Boards<'_>, impl Fn() -> bool) {
        let boards = Boards { ours: &self.writer.ring().board, theirs: &self.reader.ring().board };
        let socket = &self.socket;
        let pause = move || {
            let mut hang_up = [PollFd::new(socket, PollFlags::RDHUP)];
            poll(&mut hang_up, Some(&Timespec { tv_sec: 0, tv_nsec: 50_000 })) != Ok(1)
        };
        (&mut self.direct, boards, pause)
    }

    #[inline(always)]
    pub fn has_copies(&self) -> bool {
        self.direct.is_busy()
    }

    #[inline(never)]
    pub fn advance_copies(&mut self, shm: &Shm, link: LinkId, events: &mut Events) {
        let (direct, boards, _) = self.split();
        direct.drive(boards, events);
        direct.help(&shm.direct, link, boards);
    }

    pub fn offer(
        &mut self,
        shm: &mut Shm,
        ids: (LinkId, u32),
        buffer: &Buffer,
        direction: Direction,
    ) -> Option<Offer> {
        if buffer.len() < STREAM_BELOW && !buffer.has_device_memory() && !shm.direct.is_forced() {
            let placement = Placement::of(self.pieces, self.writer.reader_prefers_memory());
            if placement.in_memory || placement.is_trial {
                return None;
            }
            self.pieces = self.pieces.wrapping_add(1);
        }
        self.direct.offer(&mut shm.direct, ids, buffer, direction)
    }

    pub fn withdraw(&mut self, shm: &mut Shm, token: u32) {
        self.direct.withdraw(&mut shm.direct, token);
    }

    pub fn copy(
        &mut self,
        shm: &Shm,
        token: u32,
        local: &Buffer,
        offer: &[u8],
        direction: Direction,
    ) -> bool {
        let (direct, boards, _) = self.split();
        direct.copy((&shm.direct, boards), token, local, offer, direction)
    }

    pub fn cancel(&mut self, token: u32) {
        let (direct, boards, pause) = self.split();
        direct.cancel(boards, token, pause);
    }

    /// Blocks that a living peer may yet read are never reused, or it could take new bytes for old.
    pub fn close(&mut self, shm: &mut Shm, link: LinkId) {
        let (direct, boards, pause) = self.split();
        direct.close(&mut shm.direct, link, boards, pause);
        if self.hung_up {
            self.leases.forfeit(&mut shm.pool);
        } else {
            self.leases.reclaim(&mut shm.pool, &mut self.writer);
        }
    }
}
