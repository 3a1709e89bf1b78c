//! A lane's send queue.
//!
//! The queue is short, so that an idle connection costs little. That does not limit the message rate:
//! while it is full, frames are gathered in one slot, and they then leave as one request.

use std::collections::VecDeque;
use std::mem::MaybeUninit;

use selvedge_memory::{Source, Target};
use selvedge_process::cold_path;
use selvedge_transport::{Header, LaneId, Mark, Outcome, kind};

use super::buffers::{Buffers, NO_SLOT, SLOT};
use super::direct::Transfer;
use super::window::Window;
use crate::ffi::{self, Piece, Remote};
use crate::objects::QueuePair;

/// Requests on one queue. Drivers add one, and round up to a power of two.
pub const DEPTH: u32 = 15;
/// The most that is sent inline: with its control words, four of mlx5's 64-byte blocks.
pub const INLINE: usize = 220;
/// Set in the id of every request on a send queue. A receive's id is its slot.
pub const SENT: u64 = 1 << 63;
const SIGNAL_EVERY: u32 = 12;
/// Entries that transfers leave free, so that frames do not wait behind a long line of them.
const KEPT_FOR_FRAMES: u32 = 3;
/// Stands in `holds` for a request that is part of a transfer.
const TRANSFER: u32 = NO_SLOT - 1;

/// A transfer that has ended, and is still to be reported.
pub struct Ended {
    pub lane: LaneId,
    pub token: u32,
    pub outcome: Outcome,
}

pub struct Outbox {
    pub pair: QueuePair,
    pub window: Window,
    lane: LaneId,
    depth: u32,
    inline: usize,
    /// Counts of requests. A completion retires its request and all before it.
    posted: u32,
    signalled: u32,
    retired: u32,
    /// How many had been retired when the first one failed.
    failed_at: Option<u32>,
    /// The slot that each request in flight holds, by its number, and how many hold one.
    holds: [u32; DEPTH as usize + 1],
    holders: u32,
    /// The slot in which frames are being gathered, and its bytes so far.
    gathering: Option<(u32, usize)>,
    transfers: VecDeque<Transfer>,
    /// The driver refused a request with this `errno`. Nothing is posted after that.
    pub refusal: Option<i32>,
}

/// The opcode, flags and immediate data of a send with these flags of its window's.
#[inline(always)]
fn send(flags: u32, window: u32) -> (u32, u32, u32) {
    if window == 0 {
        return (ffi::WR_SEND, flags, 0);
    }
    cold_path();
    (ffi::WR_SEND_WITH_IMM, flags, window.to_be())
}

impl Outbox {
    pub fn new(pair: QueuePair, lane: LaneId, depth: u32) -> Self {
        Self {
            inline: pair.inline.min(INLINE),
            pair,
            window: Window::NEW,
            lane,
            depth,
            posted: 0,
            signalled: 0,
            retired: 0,
            failed_at: None,
            holds: [NO_SLOT; _],
            holders: 0,
            gathering: None,
            transfers: VecDeque::new(),
            refusal: None,
        }
    }

    #[inline(always)]
    pub fn in_flight(&self) -> u32 {
        self.posted.wrapping_sub(self.retired)
    }

    /// The number of the request that carries the last byte taken.
    pub fn taken(&self) -> Mark {
        self.posted.wrapping_add((self.gathering.is_some() || self.refusal.is_some()).into())
    }

    /// The number of the last request that the peer's adapter has acknowledged.
    pub fn confirmed(&self) -> Mark {
        self.failed_at.unwrap_or(self.retired)
    }

    #[inline(always)]
    fn has_room(&self, buffers: &Buffers) -> bool {
        self.in_flight() < self.depth && buffers.sends < buffers.most_sends
    }

    /// Whether anything waits for room on the queue.
    #[inline(always)]
    pub fn is_holding(&self) -> bool {
        self.gathering.is_some()
            || self.window.owes
            || self.transfers.iter().any(|t| !t.waiting.is_empty())
    }

    /// # Safety
    /// As for [`QueuePair::post`].
    #[inline(always)]
    unsafe fn post(
        &mut self,
        buffers: &mut Buffers,
        (opcode, mut flags, immediate): (u32, u32, u32),
        (piece, remote): (Piece, Remote),
        holds: u32,
    ) -> bool {
        let number = self.posted.wrapping_add(1);
        // Requests that are never signalled stay on the books while their lane is idle. They may take
        // up only half of the endpoint's allowance.
        if number.wrapping_sub(self.signalled) >= SIGNAL_EVERY
            || self.in_flight() + 1 >= self.depth
            || buffers.sends >= buffers.most_sends / 2
        {
            cold_path();
            flags |= ffi::SEND_SIGNALED;
        }
        if flags & ffi::SEND_SIGNALED != 0 {
            self.signalled = number;
        }
        let id = SENT | u64::from(number);
        // SAFETY: the caller's promise.
        if let Err(errno) = unsafe { self.pair.post(id, (opcode, flags, immediate), piece, remote) }
        {
            // The stream has lost bytes, so nothing may follow them.
            (self.refusal, self.depth) = (Some(errno), 0);
            return false;
        }
        if holds != NO_SLOT {
            self.holds[number as usize % self.holds.len()] = holds;
            self.holders += 1;
        }
        self.posted = number;
        buffers.sends += 1;
        true
    }

    /// Takes `header` and as much of `payload` as there is room for.
    #[inline(always)]
    pub fn start(
        &mut self,
        buffers: &mut Buffers,
        header: &Header,
        payload: &[Source<'_>],
    ) -> Option<usize> {
        let len = Header::LEN + header.len as usize;
        if !self.takes_inline(buffers, len) {
            return self.start_in_slot(buffers, header, payload);
        }
        let mut frame = MaybeUninit::<[u8; INLINE]>::uninit();
        // SAFETY: `frame` is writable, and longer than a header.
        let room = unsafe {
            frame.as_mut_ptr().cast::<[u8; Header::LEN]>().write(header.encode());
            Target::from_raw(frame.as_mut_ptr().cast(), len)
        };
        let taken = room.skip(Header::LEN).gather(payload);
        // A message that takes no fast path is likely to have a completion, which waits for the
        // adapter's.
        let signal = if header.kind == kind::MESSAGE { ffi::SEND_SIGNALED } else { 0 };
        self.send_inline(buffers, room.as_source().take(Header::LEN + taken), signal)
            .then_some(taken)
    }

    #[inline(always)]
    pub fn takes_inline(&self, buffers: &Buffers, len: usize) -> bool {
        len <= self.inline
            && self.gathering.is_none()
            && self.has_room(buffers)
            && self.window.is_open()
    }

    /// Sends bytes that [`Outbox::takes_inline`], or returns false because the driver has refused.
    #[inline(always)]
    pub fn send_inline(&mut self, buffers: &mut Buffers, bytes: Source<'_>, flags: u32) -> bool {
        let addr = bytes.as_ptr().expose_provenance() as u64;
        let piece = Piece { addr, length: bytes.len() as u32, lkey: 0 };
        let kind = send(ffi::SEND_INLINE | flags, self.window.spend());
        // SAFETY: the driver copies inline bytes before it returns.
        unsafe { self.post(buffers, kind, (piece, Remote::default()), NO_SLOT) }
    }

    #[inline(never)]
    fn start_in_slot(
        &mut self,
        buffers: &mut Buffers,
        header: &Header,
        payload: &[Source<'_>],
    ) -> Option<usize> {
        // A frame that fits in one slot is taken whole or not at all.
        let needed = (Header::LEN + header.len as usize).min(SLOT);
        let (slot, filled) = self.slot_with(buffers, needed)?;
        buffers.room(slot).skip(filled).copy_from(header.encode().as_slice().into());
        self.gathering = Some((slot, filled + Header::LEN));
        Some(self.resume(buffers, payload))
    }

    /// Takes as much of `payload` as there is room for.
    pub fn resume(&mut self, buffers: &mut Buffers, payload: &[Source<'_>]) -> usize {
        let mut taken = 0;
        for mut source in payload.iter().copied() {
            while !source.is_empty() {
                let Some((slot, filled)) = self.slot_with(buffers, 1) else { return taken };
                let count = buffers.room(slot).skip(filled).copy_from(source);
                self.gathering = Some((slot, filled + count));
                (source, taken) = (source.skip(count), taken + count);
            }
        }
        self.send_gathered(buffers);
        taken
    }

    /// A slot with `needed` bytes free, and how full it is.
    fn slot_with(&mut self, buffers: &mut Buffers, needed: usize) -> Option<(u32, usize)> {
        if self.gathering.is_some_and(|(_, filled)| SLOT - filled < needed) {
            self.send_gathered(buffers);
        }
        match self.gathering {
            _ if self.refusal.is_some() => None,
            Some((slot, filled)) => (SLOT - filled >= needed).then_some((slot, filled)),
            None => Some((buffers.take()?, 0)),
        }
    }

    fn send_gathered(&mut self, buffers: &mut Buffers) {
        if let Some((slot, filled)) = self.gathering
            && self.has_room(buffers)
            && (self.window.is_open() || self.window.owes)
        {
            // Signalled, or an idle lane would keep the slot.
            let kind = send(ffi::SEND_SIGNALED, self.window.spend_and_answer());
            let piece = buffers.piece(slot, filled);
            // SAFETY: the slot is registered, and is held until the request is retired.
            if unsafe { self.post(buffers, kind, (piece, Remote::default()), slot) } {
                self.gathering = None;
            }
        }
    }

    /// Posts what was waiting for room.
    pub fn advance(&mut self, buffers: &mut Buffers) {
        self.send_gathered(buffers);
        // Nothing overtakes gathered frames, whose mark is the next request's number.
        if self.gathering.is_some() {
            return;
        }
        if self.window.owes && self.has_room(buffers) {
            let kind = send(0, self.window.spend_and_answer());
            // SAFETY: it names no memory.
            unsafe { self.post(buffers, kind, Default::default(), NO_SLOT) };
        }
        for index in 0..self.transfers.len() {
            while !self.transfers[index].waiting.is_empty() {
                if !self.has_room(buffers) || self.in_flight() >= DEPTH - KEPT_FOR_FRAMES {
                    return self.signal(buffers);
                }
                let Some(request) = self.transfers[index].waiting.next() else { break };
                let kind = (self.transfers[index].opcode, ffi::SEND_SIGNALED, 0);
                // SAFETY: the transfer keeps its memory registered until its requests are retired.
                if !unsafe { self.post(buffers, kind, request, TRANSFER) } {
                    return;
                }
                self.transfers[index].in_flight += 1;
            }
        }
    }

    /// Whether a completion has come, or will, for everything taken.
    #[inline]
    pub fn is_all_signalled(&self) -> bool {
        self.signalled == self.posted && self.gathering.is_none()
    }

    /// Makes sure that a completion will come for everything posted so far.
    pub fn signal(&mut self, buffers: &mut Buffers) {
        self.send_gathered(buffers);
        if self.signalled != self.posted && self.gathering.is_none() && self.has_room(buffers) {
            self.probe(buffers);
        }
    }

    /// Posts a write of no bytes, which the peer's device answers without its program's help. The
    /// caller has made sure of room on the completion queue.
    pub fn probe(&mut self, buffers: &mut Buffers) {
        if self.in_flight() < self.depth {
            let kind = (ffi::WR_RDMA_WRITE, ffi::SEND_SIGNALED, 0);
            // SAFETY: it names no memory.
            unsafe { self.post(buffers, kind, Default::default(), NO_SLOT) };
        }
    }

    pub fn add_transfer(&mut self, buffers: &mut Buffers, transfer: Transfer) {
        self.transfers.push_back(transfer);
        self.advance(buffers);
    }

    /// Stops a transfer from posting more, and from being reported.
    pub fn cancel(&mut self, token: u32) {
        for transfer in self.transfers.iter_mut().filter(|t| t.token == Some(token)) {
            transfer.token = None;
            transfer.waiting.clear();
        }
        self.transfers.retain(|transfer| transfer.token.is_some() || transfer.in_flight > 0);
    }

    /// Whether the device may still touch the memory of a cancelled transfer.
    pub fn is_cancelling(&self) -> bool {
        self.transfers.iter().any(|transfer| transfer.token.is_none())
    }

    /// The request with this number has completed, and so have all before it. Transfers that it ends
    /// are added to `copied`.
    #[inline(always)]
    pub fn retire(&mut self, buffers: &mut Buffers, number: u32, copied: &mut Vec<Ended>) {
        let count = number.wrapping_sub(self.retired);
        if count > self.in_flight() {
            return;
        }
        buffers.sends -= count;
        match self.holders {
            0 => self.retired = number,
            _ => self.release(buffers, count, copied),
        }
    }

    /// Retires `count` requests, and frees what they hold.
    #[inline(never)]
    fn release(&mut self, buffers: &mut Buffers, count: u32, copied: &mut Vec<Ended>) {
        for _ in 0..count {
            self.retired = self.retired.wrapping_add(1);
            let place = &mut self.holds[self.retired as usize % (DEPTH as usize + 1)];
            let holds = std::mem::replace(place, NO_SLOT);
            self.holders -= u32::from(holds != NO_SLOT);
            match holds {
                NO_SLOT => {}
                TRANSFER => self.retire_transfer(copied),
                slot => buffers.give_back(slot),
            }
        }
    }

    fn retire_transfer(&mut self, copied: &mut Vec<Ended>) {
        let Some(oldest) = self.transfers.front_mut() else { return };
        oldest.in_flight -= 1;
        if oldest.in_flight == 0 && oldest.waiting.is_empty() {
            if let Some(token) = oldest.token {
                let outcome =
                    if oldest.pinned.finish() { Outcome::Done } else { Outcome::Declined };
                copied.push(Ended { lane: self.lane, token, outcome });
            }
            self.transfers.pop_front();
        }
    }

    /// Makes sure that nothing more is reported as done, because the connection has failed.
    pub fn abandon(&mut self) {
        self.failed_at.get_or_insert(self.retired);
        for transfer in &mut self.transfers {
            transfer.token = None;
            transfer.waiting.clear();
        }
        self.transfers.retain(|transfer| transfer.in_flight > 0);
    }

    /// Destroys the queue pair, and only then frees what its requests were using.
    pub fn destroy(self, buffers: &mut Buffers) {
        let (in_flight, Self { pair, holds, retired, gathering, transfers, .. }) =
            (self.in_flight(), self);
        drop(pair);
        drop(transfers);
        buffers.sends -= in_flight;
        let held = (1..=in_flight).map(|n| holds[retired.wrapping_add(n) as usize % holds.len()]);
        for slot in held.filter(|&slot| slot < TRANSFER).chain(gathering.map(|(slot, _)| slot)) {
            buffers.give_back(slot);
        }
    }
}
