//! A ring of cache lines with one writer and one reader.
//!
//! A cell's stamp is written last and says which cell of the stream it is, so the reader polls the
//! very line that brings the data. The writer looks at the reader's count only when it seems full.

use std::cell::UnsafeCell;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::compiler_fence;

use super::direct::Board;
use crate::sync::{AtomicU32, fence};

pub(super) const CELLS: u32 = 120;
/// The bytes of a cell that are not its stamp.
pub(super) const BODY: usize = 60;
/// A stamp's low bits say what the cell holds; the rest count cells from 1.
const SORT_BITS: u32 = 2;

/// Keeps what it holds clear of its neighbours, and of the line that is prefetched with theirs.
#[repr(C, align(128))]
pub(super) struct Apart<T>(pub T);

#[repr(C, align(64))]
struct Cell {
    body: UnsafeCell<[u8; BODY]>,
    stamp: AtomicU32,
}

/// Words that seldom change, and that the writer reads with every frame.
#[repr(C)]
struct Signals {
    /// The reader is not polling this ring: ring its doorbell.
    parked: AtomicU32,
    /// The writer is asleep until the reader makes room.
    wants_room: AtomicU32,
}

/// One direction of a link. All zeroes is its empty state.
#[repr(C)]
pub(super) struct Ring {
    consumed: Apart<AtomicU32>,
    signals: Apart<Signals>,
    /// Direct copies that this ring's writer drives.
    pub board: Board,
    cells: [Cell; CELLS as usize],
}

const _: () = assert!(size_of::<Ring>() == 8192);

/// A place in a ring.
struct Cursor {
    ring: NonNull<Ring>,
    /// How many cells came before.
    count: u32,
    index: u32,
}

impl Cursor {
    #[inline(always)]
    fn ring(&self) -> &Ring {
        // SAFETY: the promise made to `new`. Every field may change through a shared reference.
        unsafe { self.ring.as_ref() }
    }

    #[inline(always)]
    fn cell(&self) -> &Cell {
        // SAFETY: `advance` keeps the index below `CELLS`.
        unsafe { self.ring().cells.get_unchecked(self.index as usize) }
    }

    #[inline(always)]
    fn stamp(&self) -> u32 {
        self.count.wrapping_add(1) << SORT_BITS
    }

    #[inline(always)]
    fn advance(&mut self) {
        self.count = self.count.wrapping_add(1);
        self.index = if self.index + 1 == CELLS { 0 } else { self.index + 1 };
    }
}

pub(super) struct Writer {
    at: Cursor,
    /// The reader's count when we last looked.
    consumed: u32,
}

impl Writer {
    /// # Safety
    /// `ring` outlives the writer.
    pub unsafe fn new(ring: NonNull<Ring>) -> Self {
        Self { at: Cursor { ring, count: 0, index: 0 }, consumed: 0 }
    }

    #[inline(always)]
    pub fn ring(&self) -> &Ring {
        self.at.ring()
    }

    /// How many cells have been published.
    #[inline(always)]
    pub fn count(&self) -> u32 {
        self.at.count
    }

    /// The next cell's body, if the ring has room.
    #[inline(always)]
    pub fn reserve(&mut self) -> Option<*mut u8> {
        if self.at.count.wrapping_sub(self.consumed) >= CELLS {
            self.look();
            if self.at.count.wrapping_sub(self.consumed) >= CELLS {
                return None;
            }
        }
        Some(self.at.cell().body.get().cast())
    }

    /// Hands over the cell that [`Writer::reserve`] gave.
    #[inline(always)]
    pub fn publish(&mut self, sort: u32) {
        self.at.cell().stamp.store(self.at.stamp() | sort, Release);
        self.at.advance();
    }

    /// After publishing: whether the reader needs its doorbell rung.
    ///
    /// With no fence this can miss a reader that has just parked the ring. So one that never sleeps
    /// keeps polling for a while after it parks, and sweeps its parked rings besides.
    #[inline(always)]
    pub fn finds_parked(&self, reader_may_sleep: bool) -> bool {
        if reader_may_sleep {
            fence(SeqCst);
        } else {
            compiler_fence(SeqCst);
        }
        self.ring().signals.0.parked.load(Relaxed) != 0
    }

    /// Before sleeping with bytes that did not fit.
    pub fn ask_for_room(&self) {
        self.ring().signals.0.wants_room.store(1, Relaxed);
    }

    /// Reads the reader's count, and says whether it has moved.
    #[inline(always)]
    pub fn look(&mut self) -> bool {
        let consumed = self.ring().consumed.0.load(Acquire);
        std::mem::replace(&mut self.consumed, consumed) != consumed
    }

    /// Whether, when we last looked, the reader was done with the first `count` cells.
    #[inline(always)]
    pub fn has_consumed(&self, count: u32) -> bool {
        self.at.count.wrapping_sub(self.consumed) <= self.at.count.wrapping_sub(count)
    }
}

pub(super) struct Reader(Cursor);

impl Reader {
    /// # Safety
    /// `ring` outlives the reader.
    pub unsafe fn new(ring: NonNull<Ring>) -> Self {
        Self(Cursor { ring, count: 0, index: 0 })
    }

    #[inline(always)]
    pub fn ring(&self) -> &Ring {
        self.0.ring()
    }

    /// How many cells have been passed.
    #[inline(always)]
    pub fn count(&self) -> u32 {
        self.0.count
    }

    /// The next cell's sort and body, if it has been published.
    #[inline(always)]
    pub fn peek(&self) -> Option<(u32, *const u8)> {
        let cell = self.0.cell();
        let sort = cell.stamp.load(Acquire) ^ self.0.stamp();
        (sort < 1 << SORT_BITS).then_some((sort, cell.body.get().cast_const().cast()))
    }

    /// Moves past that cell. The writer cannot reuse it until [`Reader::release`].
    #[inline(always)]
    pub fn advance(&mut self) {
        self.0.advance();
    }

    /// Gives back every cell passed, with the pool bytes that they name.
    #[inline(always)]
    pub fn release(&self) {
        self.ring().consumed.0.store(self.0.count, Release);
    }

    /// After releasing, for a writer that may sleep: whether it needs its doorbell rung.
    #[inline(always)]
    pub fn finds_writer_waiting(&self) -> bool {
        fence(SeqCst);
        let wants_room = &self.ring().signals.0.wants_room;
        wants_room.load(Relaxed) != 0 && wants_room.swap(0, Relaxed) != 0
    }

    /// Tells the writer whether to ring the doorbell.
    pub fn set_parked(&self, parked: bool) {
        let signal = &self.ring().signals.0.parked;
        if signal.load(Relaxed) != u32::from(parked) {
            signal.store(parked.into(), Relaxed);
        }
    }
}
