//! A lane's send queue.
//!
//! The queue is short, so that an idle connection costs little. That does not limit the message rate:
//! while it is full, frames are gathered in one slot, and they then leave as one request.

use std::collections::VecDeque;
use std::mem::MaybeUninit;

use selvedge_memory::{Run, Source, Target};
use selvedge_process::cold_path;
use selvedge_transport::{Aftermath, Event, Header, LaneId, Mark, Outcome, Posting, kind};

use super::buffers::{Buffers, NO_SLOT, SLOT};
use super::direct::Transfer;
use super::loans::{Command, Loans};
use super::window::Window;
use crate::device::Pin;
use crate::ffi::{self, Far, Piece, Remote};
use crate::objects::QueuePair;

/// Requests on one queue. Drivers add one, and round up to a power of two.
pub const DEPTH: u32 = 15;
/// The most that is sent inline: with its control words, four of mlx5's 64-byte blocks.
pub const INLINE: usize = 220;
/// Set in the id of every request on a send queue. A receive's id is its slot.
pub const SENT: u64 = 1 << 63;
const SIGNAL_EVERY: u32 = 12;
/// Entries that transfers and accesses leave free, so that frames do not wait behind a long line of them.
const KEPT_FOR_FRAMES: u32 = 3;
/// Stands in `holds` for a request that is part of a transfer.
const TRANSFER: u32 = NO_SLOT - 1;
/// The same for a [`Command`].
const COMMAND: u32 = NO_SLOT - 2;
/// The same for the last request of an access that is inline, and of one that is in place.
const INLINE_ACCESS: u32 = NO_SLOT - 4;
const LONG_ACCESS: u32 = NO_SLOT - 3;
/// Added there to a slot that an access passes through.
const COPIED_ACCESS: u32 = 1 << 30;
/// The packets of long accesses that may be in flight, which is a quarter of what their 24 bits can count.
const MOST_PACKETS: usize = 1 << 22;
/// A request of no bytes.
const NOTHING: (Piece, Far) =
    (Piece { addr: 0, length: 0, lkey: 0 }, Far { rdma: Remote { address: 0, key: 0 } });

/// What an access holds until it has completed.
pub enum Held {
    /// It is inline.
    Nothing,
    /// The slot that its bytes pass through, and where they then go.
    Slot(u32, Run),
    /// Its length, and the registration of its memory unless an open region has one.
    Memory(usize, Option<Pin>),
}

/// The end of a transfer or of an access, which is still to be reported.
pub struct Ended {
    pub lane: LaneId,
    pub event: Event,
}

/// A count of packets as a mark, which wraps when their sequence numbers do, and is never 0.
#[inline(always)]
pub fn packet_mark(packets: u32) -> Mark {
    packets << 8 | 1
}

/// Fields are dropped in order.
pub struct Outbox {
    pub loans: Loans,
    pub pair: QueuePair,
    pub window: Window,
    lane: LaneId,
    depth: u32,
    pub inline: usize,
    /// Counts of requests. A completion retires its request and all before it.
    posted: u32,
    signalled: u32,
    retired: u32,
    /// How many of those posted, and of those retired, were commands. Those can overtake gathered frames, so marks
    /// leave them out.
    commands: (u32, u32),
    /// What had been confirmed when the first one failed.
    failed_at: Option<u32>,
    /// The last request that had been posted when accesses were recalled.
    recalled: Option<u32>,
    /// The slot that each request in flight holds, by its number, and how many hold one.
    holds: [u32; DEPTH as usize + 1],
    holders: u32,
    /// The slot in which frames are being gathered, and its bytes so far.
    gathering: Option<(u32, usize)>,
    transfers: VecDeque<Transfer>,
    /// Where the bytes go that each request in flight fetches into a slot, by its number.
    results: [Run; DEPTH as usize + 1],
    /// See [`Held::Memory`]. Oldest first.
    long_accesses: VecDeque<(usize, Option<Pin>)>,
    /// How many accesses have completed.
    accessed: u32,
    /// A packet holds two to the power of this many bytes.
    pub packet_bits: u32,
    /// Packets so far, beyond one for each request.
    more_packets: u32,
    /// The status of the first request that failed.
    pub error: Option<u32>,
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

/// The slot, if any, in an entry of `holds`.
fn slot_of(holds: u32) -> Option<u32> {
    (holds < INLINE_ACCESS).then_some(holds % COPIED_ACCESS)
}

impl Outbox {
    pub fn new(pair: QueuePair, lane: LaneId, depth: u32) -> Self {
        Self {
            inline: pair.inline.min(INLINE),
            loans: Loans::default(),
            pair,
            window: Window::NEW,
            lane,
            depth,
            posted: 0,
            signalled: 0,
            retired: 0,
            commands: (0, 0),
            failed_at: None,
            recalled: None,
            holds: [NO_SLOT; _],
            holders: 0,
            gathering: None,
            transfers: VecDeque::new(),
            results: [Run::EMPTY; _],
            long_accesses: VecDeque::new(),
            accessed: 0,
            packet_bits: 0,
            more_packets: 0,
            error: None,
            refusal: None,
        }
    }

    #[inline(always)]
    pub fn in_flight(&self) -> u32 {
        self.posted.wrapping_sub(self.retired)
    }

    /// The number of the oldest request in flight.
    pub fn oldest(&self) -> Option<u32> {
        (self.in_flight() > 0).then(|| self.retired.wrapping_add(1))
    }

    /// Whether one of those in flight has asked for a completion.
    pub fn awaits_completion(&self) -> bool {
        self.posted.wrapping_sub(self.signalled) < self.in_flight()
    }

    /// The number of the request that carries the last byte taken.
    pub fn taken(&self) -> Mark {
        let has_more = self.gathering.is_some() || self.refusal.is_some();
        self.last_posted().wrapping_add(has_more.into())
    }

    #[inline(always)]
    fn last_posted(&self) -> Mark {
        self.posted.wrapping_sub(self.commands.0)
    }

    /// The number of the last request that the peer's adapter has acknowledged.
    pub fn confirmed(&self) -> Mark {
        self.failed_at.unwrap_or(self.retired.wrapping_sub(self.commands.1))
    }

    #[inline(always)]
    fn has_room(&self, buffers: &Buffers) -> bool {
        self.in_flight() < self.depth && buffers.sends < buffers.most_sends
    }

    /// Whether the next request has to ask for a completion. If not, there is room for it.
    #[inline(always)]
    fn must_signal(&self, buffers: &Buffers) -> bool {
        // Requests that are never signalled stay on the books while their lane is idle. They may take
        // up only half of the endpoint's allowance.
        self.posted.wrapping_sub(self.signalled) >= SIGNAL_EVERY - 1
            || self.in_flight() + 1 >= self.depth
            || buffers.sends >= buffers.most_sends / 2
    }

    /// Whether anything waits for room on the queue.
    #[inline(always)]
    pub fn is_holding(&self) -> bool {
        self.gathering.is_some()
            || self.window.owes
            || !self.loans.waiting.is_empty()
            || self.transfers.iter().any(|t| !t.waiting.is_empty())
    }

    /// # Safety
    /// As for [`QueuePair::post`].
    #[inline(always)]
    unsafe fn post(
        &mut self,
        buffers: &mut Buffers,
        (opcode, flags, immediate): (u32, u32, u32),
        (piece, remote): (Piece, Far),
        holds: u32,
    ) -> bool {
        // An inline request is shorter than any packet.
        if flags & ffi::SEND_INLINE == 0 {
            let more = piece.length.saturating_sub(1) >> self.packet_bits;
            self.more_packets = self.more_packets.wrapping_add(more);
        }
        self.post_by(
            buffers,
            (flags, holds),
            #[inline(always)]
            |this, id, flags| {
                // SAFETY: the caller's promise.
                unsafe { this.pair.post(id, (opcode, flags, immediate), piece, remote) }
            },
        )
    }

    /// Accounts for a request that `post` makes, given its id and its flags.
    #[inline(always)]
    fn post_by(
        &mut self,
        buffers: &mut Buffers,
        (mut flags, holds): (u32, u32),
        post: impl FnOnce(&mut Self, u64, u32) -> Result<(), i32>,
    ) -> bool {
        let number = self.posted.wrapping_add(1);
        if flags & ffi::SEND_SIGNALED == 0 && self.must_signal(buffers) {
            cold_path();
            flags |= ffi::SEND_SIGNALED;
        }
        if flags & ffi::SEND_SIGNALED != 0 {
            self.signalled = number;
        }
        if let Err(errno) = post(self, SENT | u64::from(number), flags) {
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
        // It may name a window that has yet to be bound.
        if !(self.takes_inline(buffers, len) && self.loans.waiting.is_empty()) {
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
    fn takes_inline(&self, buffers: &Buffers, len: usize) -> bool {
        len <= self.inline
            && self.gathering.is_none()
            && self.has_room(buffers)
            && self.window.is_open()
    }

    /// Sends `frame` inline if it can, and gives its mark.
    #[inline(always)]
    pub fn try_inline(
        &mut self,
        buffers: &mut Buffers,
        frame: Source<'_>,
        is_awaited: bool,
    ) -> Option<Mark> {
        // The usual cases get copies of their own, in which all further tests are known to fail.
        if !self.window.is_far_from_asking() {
            return self.try_inline_slowly(buffers, frame, is_awaited);
        }
        if !(1..=self.inline).contains(&frame.len()) || self.gathering.is_some() {
            return None;
        }
        let is_sent = if is_awaited {
            self.has_room(buffers) && self.send_inline(buffers, frame, ffi::SEND_SIGNALED)
        } else if self.must_signal(buffers) {
            return self.try_inline_slowly(buffers, frame, false);
        } else {
            self.send_inline(buffers, frame, 0)
        };
        is_sent.then(|| self.last_posted())
    }

    #[cold]
    #[inline(never)]
    fn try_inline_slowly(
        &mut self,
        buffers: &mut Buffers,
        frame: Source<'_>,
        is_awaited: bool,
    ) -> Option<Mark> {
        let flags = u32::from(is_awaited) * ffi::SEND_SIGNALED;
        (self.takes_inline(buffers, frame.len()) && self.send_inline(buffers, frame, flags))
            .then(|| self.last_posted())
    }

    /// Sends bytes that [`Outbox::takes_inline`], or returns false because the driver has refused.
    #[inline(always)]
    fn send_inline(&mut self, buffers: &mut Buffers, bytes: Source<'_>, flags: u32) -> bool {
        let addr = bytes.as_ptr().expose_provenance() as u64;
        let piece = Piece { addr, length: bytes.len() as u32, lkey: 0 };
        let kind = send(ffi::SEND_INLINE | flags, self.window.spend());
        // SAFETY: the driver copies inline bytes before it returns.
        unsafe { self.post(buffers, kind, (piece, Far { none: () }), NO_SLOT) }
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

    /// Posts the commands that there is room for. No room is left for frames unless that is all.
    pub fn post_commands(&mut self, buffers: &mut Buffers) {
        while let Some(&command) = self.loans.waiting.front()
            && self.has_room(buffers)
        {
            // An invalidation is signalled, or an idle lane would keep the memory pinned.
            let signal = u32::from(matches!(command, Command::Invalidate(_))) * ffi::SEND_SIGNALED;
            let post = |this: &mut Self, id, flags| match command {
                Command::Bind(key) => {
                    this.pair.bind(id, flags, this.loans.window(key).ok_or(libc::EINVAL)?)
                }
                // SAFETY: it names no memory.
                Command::Invalidate(key) => unsafe {
                    this.pair.post(id, (ffi::WR_LOCAL_INV, flags, key), NOTHING.0, NOTHING.1)
                },
            };
            if self.post_by(buffers, (signal, COMMAND), post) {
                self.loans.note_posted();
                self.commands.0 = self.commands.0.wrapping_add(1);
                self.more_packets = self.more_packets.wrapping_sub(1);
            }
        }
    }

    fn send_gathered(&mut self, buffers: &mut Buffers) {
        self.post_commands(buffers);
        if let Some((slot, filled)) = self.gathering
            && self.has_room(buffers)
            && (self.window.is_open() || self.window.owes)
        {
            // Signalled, or an idle lane would keep the slot.
            let kind = send(ffi::SEND_SIGNALED, self.window.spend_and_answer());
            let piece = buffers.piece(slot, filled);
            // SAFETY: the slot is registered, and is held until the request is retired.
            if unsafe { self.post(buffers, kind, (piece, Far { none: () }), slot) } {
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
            unsafe { self.post(buffers, kind, NOTHING, NO_SLOT) };
        }
        for index in 0..self.transfers.len() {
            while !self.transfers[index].waiting.is_empty() {
                if !self.has_room(buffers) || self.in_flight() >= self.most_accesses() {
                    return self.signal(buffers);
                }
                let Some((piece, rdma)) = self.transfers[index].waiting.next() else { break };
                let kind = (self.transfers[index].opcode, ffi::SEND_SIGNALED, 0);
                // SAFETY: the transfer keeps its memory registered until its requests are retired.
                if !unsafe { self.post(buffers, kind, (piece, Far { rdma }), TRANSFER) } {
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
    #[cold]
    #[inline(never)]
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
            unsafe { self.post(buffers, kind, NOTHING, NO_SLOT) };
        }
    }

    pub fn add_transfer(&mut self, buffers: &mut Buffers, transfer: Transfer) {
        self.transfers.push_back(transfer);
        self.advance(buffers);
    }

    /// How many requests transfers and accesses may have in flight.
    #[inline(always)]
    pub fn most_accesses(&self) -> u32 {
        self.depth.min(DEPTH - KEPT_FOR_FRAMES)
    }

    /// Whether an access of `count` requests and `len` bytes can be posted now. If not, a completion will come.
    #[inline(always)]
    pub fn takes_access(&mut self, buffers: &mut Buffers, count: u32, len: usize) -> bool {
        let long = || self.long_accesses.iter().map(|(len, _)| len).sum::<usize>();
        let has_room = self.gathering.is_none()
            && self.in_flight() + count <= self.most_accesses()
            && buffers.sends + count <= buffers.most_sends
            && (len <= SLOT || (long() + len) >> self.packet_bits <= MOST_PACKETS);
        if !has_room {
            self.signal(buffers);
        }
        has_room
    }

    /// Posts a request of an access that is not its last.
    ///
    /// # Safety
    /// As for [`QueuePair::post`].
    pub unsafe fn post_part(&mut self, buffers: &mut Buffers, opcode: u32, part: (Piece, Far)) {
        if self.refusal.is_none() {
            // SAFETY: the caller's promise.
            unsafe { self.post(buffers, (opcode, 0, 0), part, NO_SLOT) };
        }
    }

    /// Posts the last request of an access. If the driver refuses, the access ends with the connection.
    ///
    /// # Safety
    /// As for [`QueuePair::post`].
    #[inline(always)]
    pub unsafe fn post_access(
        &mut self,
        buffers: &mut Buffers,
        (opcode, flags): (u32, u32),
        request: (Piece, Far),
        held: Held,
    ) -> Posting {
        let holds = match held {
            Held::Nothing => INLINE_ACCESS,
            Held::Slot(slot, result) => {
                self.results[self.posted.wrapping_add(1) as usize % self.results.len()] = result;
                slot + COPIED_ACCESS
            }
            Held::Memory(len, pin) => {
                self.long_accesses.push_back((len, pin));
                LONG_ACCESS
            }
        };
        let kind = (opcode, flags | ffi::SEND_SIGNALED, 0);
        // SAFETY: the caller's promise.
        let is_posted =
            self.refusal.is_none() && unsafe { self.post(buffers, kind, request, holds) };
        if !is_posted {
            cold_path();
            slot_of(holds).inspect(|&slot| buffers.give_back(slot));
        }
        let packets = self.posted.wrapping_add(self.more_packets).wrapping_add((!is_posted).into());
        Posting::Posted(packet_mark(packets))
    }

    /// Has [`Outbox::has_let_go`] wait for the accesses so far.
    pub fn recall_accesses(&mut self) {
        self.recalled = Some(self.posted);
    }

    /// How its accesses have ended, once its queue pair has stopped.
    pub fn aftermath(&self, received: Mark) -> Aftermath {
        let is_refused =
            matches!(self.error, Some(ffi::WC_REM_ACCESS_ERR | ffi::WC_REM_INV_REQ_ERR));
        Aftermath { completed: self.accessed, is_refused, received }
    }

    /// Stops a transfer from posting more, and from being reported.
    pub fn cancel(&mut self, token: u32) {
        for transfer in self.transfers.iter_mut().filter(|t| t.token == Some(token)) {
            transfer.token = None;
            transfer.waiting.clear();
        }
        self.transfers.retain(|transfer| transfer.token.is_some() || transfer.in_flight > 0);
    }

    /// Whether the device has done with cancelled transfers and recalled accesses.
    pub fn has_let_go(&mut self) -> bool {
        let is_accessing = self.holds.iter().any(|it| (COPIED_ACCESS..=LONG_ACCESS).contains(it));
        self.recalled.take_if(|last| !is_accessing || self.retired.wrapping_sub(*last) as i32 >= 0);
        self.recalled.is_none() && self.transfers.iter().all(|transfer| transfer.token.is_some())
    }

    /// The request with this number has completed, and so have all before it. Transfers that it ends
    /// are added to `copied`.
    #[inline(always)]
    pub fn retire(&mut self, buffers: &mut Buffers, number: u32, copied: &mut Vec<Ended>) {
        let count = number.wrapping_sub(self.retired);
        if !self.retire_plain(buffers, number) && count <= self.in_flight() {
            buffers.sends -= count;
            self.release(buffers, count, copied);
        }
    }

    /// The same if no request holds anything, and otherwise it returns false.
    #[inline(always)]
    pub fn retire_plain(&mut self, buffers: &mut Buffers, number: u32) -> bool {
        let count = number.wrapping_sub(self.retired);
        let is_plain = self.holders == 0 && count <= self.in_flight();
        if is_plain {
            (self.retired, buffers.sends) = (number, buffers.sends - count);
        }
        is_plain
    }

    /// Whether the request with this number is the oldest, and is a short access.
    #[inline(always)]
    pub fn is_short_access(&self, number: u32) -> bool {
        (COPIED_ACCESS..=INLINE_ACCESS).contains(&self.holds[number as usize % self.holds.len()])
            && number == self.retired.wrapping_add(1)
    }

    /// [`Outbox::retire`], for such a one. Says how many accesses have then completed.
    #[inline(always)]
    pub fn retire_short_access(&mut self, buffers: &mut Buffers, number: u32) -> u32 {
        let holds =
            std::mem::replace(&mut self.holds[number as usize % (DEPTH as usize + 1)], NO_SLOT);
        (self.retired, self.holders, buffers.sends) = (number, self.holders - 1, buffers.sends - 1);
        self.retire_access(buffers, holds);
        self.accessed
    }

    /// Retires `count` requests, and frees what they hold.
    #[inline(never)]
    fn release(&mut self, buffers: &mut Buffers, count: u32, copied: &mut Vec<Ended>) {
        let accessed = self.accessed;
        for _ in 0..count {
            self.retired = self.retired.wrapping_add(1);
            let place = &mut self.holds[self.retired as usize % (DEPTH as usize + 1)];
            let holds = std::mem::replace(place, NO_SLOT);
            self.holders -= u32::from(holds != NO_SLOT);
            match holds {
                NO_SLOT => {}
                TRANSFER => self.retire_transfer(copied),
                COMMAND => self.retire_command(buffers),
                ..COPIED_ACCESS => buffers.give_back(holds),
                _ => self.retire_access(buffers, holds),
            }
        }
        if self.accessed != accessed {
            let event = Event::Accessed(self.lane, self.accessed);
            copied.push(Ended { lane: self.lane, event });
        }
    }

    #[inline(always)]
    fn retire_access(&mut self, buffers: &mut Buffers, holds: u32) {
        if let Some(slot) = slot_of(holds) {
            if self.error.is_none() {
                let result = self.results[self.retired as usize % self.results.len()];
                result.target().copy_from(buffers.room(slot).as_source());
            }
            buffers.give_back(slot);
        } else if holds == LONG_ACCESS {
            self.retire_long_access();
        }
        self.accessed = self.accessed.wrapping_add(self.error.is_none().into());
    }

    #[inline(never)]
    fn retire_command(&mut self, buffers: &mut Buffers) {
        self.commands.1 = self.commands.1.wrapping_add(1);
        self.loans.retire(buffers, self.error.is_none());
    }

    #[inline(never)]
    fn retire_long_access(&mut self) {
        self.long_accesses.pop_front();
    }

    #[inline(never)]
    fn retire_transfer(&mut self, copied: &mut Vec<Ended>) {
        let Some(oldest) = self.transfers.front_mut() else { return };
        oldest.in_flight -= 1;
        if oldest.in_flight == 0 && oldest.waiting.is_empty() {
            if let Some(token) = oldest.token {
                let outcome =
                    if oldest.pinned.finish() { Outcome::Done } else { Outcome::Declined };
                copied.push(Ended { lane: self.lane, event: Event::Copied(token, outcome) });
            }
            self.transfers.pop_front();
        }
    }

    /// Makes sure that nothing more is reported as done, because the connection has failed.
    pub fn abandon(&mut self) {
        self.failed_at = Some(self.confirmed());
        for transfer in &mut self.transfers {
            transfer.token = None;
            transfer.waiting.clear();
        }
        self.transfers.retain(|transfer| transfer.in_flight > 0);
    }

    /// Destroys the queue pair, and only then frees what its requests were using.
    pub fn destroy(self, buffers: &mut Buffers) {
        let (
            in_flight,
            Self { loans, pair, holds, retired, gathering, transfers, long_accesses, .. },
        ) = (self.in_flight(), self);
        drop(loans);
        drop(pair);
        drop((transfers, long_accesses));
        buffers.sends -= in_flight;
        let held = (1..=in_flight).map(|n| holds[retired.wrapping_add(n) as usize % holds.len()]);
        for slot in held.filter_map(slot_of).chain(gathering.map(|(slot, _)| slot)) {
            buffers.give_back(slot);
        }
    }
}
