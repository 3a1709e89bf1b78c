//! The completions of one poll.

use std::mem::MaybeUninit;

use selvedge_transport::{Arrivals, LaneId, Readiness};

use super::buffers::{Buffers, NO_SLOT};
use super::lane::Lane;
use super::outbox::SENT;
use crate::ffi;
use crate::objects::Queues;

/// The most that one poll takes.
pub const BATCH: usize = 32;

/// Completions that have been taken from the device, and not acted on yet. They are newer than anything
/// in an inbox.
pub struct Batch {
    completions: [MaybeUninit<ffi::Completion>; BATCH],
    pub next: usize,
    end: usize,
    /// A receive that came before those, and has been opened: its slot or [`NO_SLOT`], its lane, and what is unread
    /// of it. One that has been read is recycled by the next poll, when the program has had its completion.
    pub slot: u32,
    pub arrivals: Arrivals,
    /// Receives that have come in full batches, and so had to wait, since this was last taken.
    pub backlog: u32,
}

impl Batch {
    pub const EMPTY: Self = Self {
        completions: [const { MaybeUninit::uninit() }; BATCH],
        next: 0,
        end: 0,
        slot: NO_SLOT,
        arrivals: Arrivals::NONE,
        backlog: 0,
    };

    /// Takes the next batch, and returns how many that is. `None` if the queue has broken.
    #[inline(always)]
    pub fn refill(&mut self, queues: &Queues) -> Option<usize> {
        let count = queues.poll(&mut self.completions).map(<[_]>::len);
        self.next = 0;
        let Some(count @ 1..BATCH) = count else {
            self.note_extreme(count.unwrap_or(0));
            return count;
        };
        self.end = count;
        Some(count)
    }

    /// The batch is empty or full.
    #[inline(always)]
    fn note_extreme(&mut self, count: usize) {
        self.end = count;
        while let Some(completion) = self.take() {
            self.backlog = self.backlog.saturating_add((completion.wr_id & SENT == 0).into());
        }
        self.next = 0;
    }

    #[inline(always)]
    pub fn peek(&self) -> Option<&ffi::Completion> {
        // SAFETY: the driver has written the entries below `end`, and said that they are no more than fit.
        (self.next < self.end)
            .then(|| unsafe { self.completions.get_unchecked(self.next).assume_init_ref() })
    }

    /// Puts another in the place of the next.
    pub fn replace(&mut self, completion: ffi::Completion) {
        self.completions[self.next].write(completion);
    }

    #[inline(always)]
    pub fn take(&mut self) -> Option<ffi::Completion> {
        // SAFETY: a completion is plain data.
        let completion = unsafe { std::ptr::read(self.peek()?) };
        self.next += 1;
        Some(completion)
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.slot == NO_SLOT && self.peek().is_none()
    }

    /// Opens the next completion, which is this lane's, if it is plain input and the lane is listening. It gives the
    /// kind of the first frame.
    #[inline(always)]
    pub fn open(&mut self, (id, lane): (LaneId, &Lane), buffers: &Buffers) -> Option<u8> {
        let &ffi::Completion { wr_id, status, byte_len, wc_flags, .. } = self.peek()?;
        let is_plain = status | wc_flags & ffi::WC_WITH_IMM == ffi::WC_SUCCESS && wr_id & SENT == 0;
        (is_plain && !lane.drops_input).then_some(())?;
        let input = buffers.run(wr_id as u32, byte_len)?;
        let [kind] = input.source().first()?;
        (self.arrivals.lane, self.slot, self.arrivals.input) = (id, wr_id as u32, input);
        (self.arrivals.readiness, self.next) = (Readiness::ready(id, kind), self.next + 1);
        Some(kind)
    }

    #[inline(always)]
    pub fn has_unread(&self) -> bool {
        !self.arrivals.input.source().is_empty()
    }
}
