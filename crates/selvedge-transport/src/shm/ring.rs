//! A ring of cache lines with one writer and one reader.
//!
//! A cell's stamp is written last and says which cell of the stream it is, so the reader polls the
//! very line that brings the data. The writer looks at the reader's count only when it seems nearly full.
//!
//! A *run* is a cell whose body goes on through the next few, over their stamps.

use std::cell::UnsafeCell;
use std::mem::offset_of;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::compiler_fence;

use super::direct::Board;
use crate::sync::{AtomicU32, fence};

pub(super) const CELLS: u32 = 120;
pub(super) const LINE: u32 = 64;
/// The bytes of a cell that are not its stamp.
pub(super) const BODY: usize = 60;
/// A stamp's low bits say what the cell holds; the rest count cells from 1.
const SORT_BITS: u32 = 3;

/// Keeps what it holds clear of its neighbours, and of the line that is prefetched with theirs.
#[repr(C, align(128))]
pub(super) struct Apart<T>(pub T);

#[repr(C, align(64))]
struct Cell {
    stamp: AtomicU32,
    body: UnsafeCell<[u8; BODY]>,
}

/// Words that seldom change, and that the writer reads with every frame.
#[repr(C)]
struct Signals {
    /// The reader is not polling this ring: ring its doorbell.
    parked: AtomicU32,
    /// The writer is asleep until the reader makes room.
    wants_room: AtomicU32,
    /// The reader gets long payloads sooner from memory than from the writer's cache.
    prefers_memory: AtomicU32,
}

/// One direction of a lane. All zeroes is its empty state.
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
#[derive(Clone, Copy)]
struct Cursor {
    ring: NonNull<Ring>,
    /// The cell's distance from the first, in bytes.
    offset: u32,
    /// How many cells came before.
    count: u32,
}

impl Cursor {
    #[inline(always)]
    fn ring(&self) -> &Ring {
        // SAFETY: the promise made to `new`. Every field may change through a shared reference.
        unsafe { self.ring.as_ref() }
    }

    #[inline(always)]
    fn cell(&self) -> &Cell {
        // SAFETY: `plus` keeps the offset at the start of one of the cells.
        unsafe { &*self.ring().cells.as_ptr().byte_add(self.offset as usize) }
    }

    /// The offset `cells` further on.
    #[inline(always)]
    fn ahead(&self, cells: u32) -> u32 {
        let offset = self.offset + cells * LINE;
        if offset >= CELLS * LINE { offset - CELLS * LINE } else { offset }
    }

    #[inline(always)]
    fn plus(&self, cells: u32) -> Self {
        Self { ring: self.ring, offset: self.ahead(cells), count: self.count.wrapping_add(cells) }
    }

    #[inline(always)]
    fn address_ahead(&self, cells: u32) -> *const u8 {
        self.body_at(self.ahead(cells))
    }

    /// A pointer that may go on into later cells.
    #[inline(always)]
    fn body_at(&self, offset: u32) -> *mut u8 {
        let cells = self.ring().cells.as_ptr().cast::<u8>().cast_mut();
        cells.wrapping_add(offset as usize + offset_of!(Cell, body))
    }

    /// Whether `more` cells follow before the ring's end.
    #[inline(always)]
    fn is_followed_by(&self, more: u32) -> bool {
        u64::from(self.offset) + u64::from(more) * u64::from(LINE) < u64::from(CELLS * LINE)
    }

    /// The second cell of a run that would start here, if it would fit.
    #[inline(always)]
    fn rest_of_run(&self, more: u32) -> Option<*const u8> {
        self.is_followed_by(more).then(|| self.body_at(self.offset + LINE).cast_const())
    }

    #[inline(always)]
    fn stamp(&self) -> u32 {
        self.count.wrapping_add(1) << SORT_BITS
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
        Self { at: Cursor { ring, offset: 0, count: 0 }, consumed: 0 }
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
        self.has_room(1).then(|| self.at.cell().body.get().cast())
    }

    /// Whether so many cells are free. It looks at the reader's count only if they seem not to be.
    #[inline(always)]
    pub fn has_room(&mut self, cells: u32) -> bool {
        self.had_room(cells) || self.look() && self.had_room(cells)
    }

    /// The body of a run that takes `more` further cells, if there is room for it before the ring's end.
    #[inline(always)]
    pub fn reserve_run(&mut self, more: u32) -> Option<*mut u8> {
        (self.has_room(1 + more) && self.at.is_followed_by(more))
            .then(|| self.at.body_at(self.at.offset))
    }

    /// For a reserved run that ends within the stamp that lies `ahead`: what is left of that then cannot be mistaken.
    #[inline(always)]
    pub fn spoil_stamp(&mut self, ahead: u32) {
        self.at.plus(ahead).cell().stamp.store(!self.next_lap(ahead), Relaxed);
    }

    /// Whether a run may put these bytes over the stamp that lies `ahead`. The reader will poll that on its
    /// next lap, perhaps before it has been written again.
    #[inline(always)]
    pub fn may_cover(&self, ahead: u32, bytes: [u8; 4]) -> bool {
        u32::from_ne_bytes(bytes) ^ self.next_lap(ahead) >= 1 << SORT_BITS
    }

    #[inline(always)]
    fn next_lap(&self, ahead: u32) -> u32 {
        Cursor { count: self.at.count.wrapping_add(CELLS + ahead), ..self.at }.stamp()
    }

    /// Hands over the cell that [`Writer::reserve`] gave.
    #[inline(always)]
    pub fn publish(&mut self, sort: u32) {
        self.publish_run(sort, 0);
    }

    /// The same for [`Writer::reserve_run`].
    #[inline(always)]
    pub fn publish_run(&mut self, sort: u32, more: u32) {
        let at = self.at;
        at.cell().stamp.store(at.stamp() | sort, Release);
        let at = at.plus(1 + more);
        (self.at.offset, self.at.count) = (at.offset, at.count);
    }

    /// Starts to take the line of a cell that will soon be written out of the reader's cache.
    #[inline(always)]
    pub fn prefetch(&self, ahead: u32) {
        selvedge_memory::prefetch_for_write(self.at.address_ahead(ahead));
    }

    /// The same, for the very next cell.
    #[inline(always)]
    pub fn prefetch_next(&self) {
        selvedge_memory::prefetch_for_write(std::ptr::from_ref(self.at.cell()).cast());
    }

    /// Where the next frame would go on, if it took `more` further cells.
    #[inline(always)]
    pub fn next_run(&self, more: u32) -> Option<*const u8> {
        self.at.rest_of_run(more)
    }

    /// Takes the lines of the cells that lie so far `ahead` from the reader, all at once, as far as there is room.
    ///
    /// A prefetch is not enough: after one, Zen 4 still waits for each line when it comes to write it.
    #[inline(never)]
    pub fn claim(&mut self, ahead: Range<u32>) {
        if self.room() < ahead.end {
            self.look();
        }
        let count = ahead.end.min(self.room()).saturating_sub(ahead.start);
        let first = self.at.ahead(ahead.start) / LINE;
        let before_end = count.min(CELLS - first);
        for cells in [first..first + before_end, 0..count - before_end] {
            for cell in &self.ring().cells[cells.start as usize..cells.end as usize] {
                // SAFETY: the body of a cell that has been released is ours until we publish it.
                unsafe { cell.body.get().cast::<u8>().write_volatile(0) };
            }
        }
    }

    /// How many cells were free when we last looked.
    fn room(&self) -> u32 {
        CELLS.saturating_sub(self.used())
    }

    /// Whether so many were.
    #[inline(always)]
    pub fn had_room(&self, cells: u32) -> bool {
        self.used() <= CELLS - cells
    }

    #[inline(always)]
    fn used(&self) -> u32 {
        self.at.count.wrapping_sub(self.consumed)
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

    #[inline]
    pub fn reader_prefers_memory(&self) -> bool {
        self.ring().signals.0.prefers_memory.load(Relaxed) != 0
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

    /// The reader's count, and what it was when we last looked.
    #[inline(always)]
    pub fn consumed(&self) -> (&AtomicU32, u32) {
        (&self.ring().consumed.0, self.consumed)
    }

    /// Whether, when we last looked, the reader was done with the first `count` cells.
    #[inline(always)]
    pub fn has_consumed(&self, count: u32) -> bool {
        self.used() <= self.at.count.wrapping_sub(count)
    }
}

pub(super) struct Reader(Cursor);

impl Reader {
    /// # Safety
    /// `ring` outlives the reader.
    pub unsafe fn new(ring: NonNull<Ring>) -> Self {
        Self(Cursor { ring, offset: 0, count: 0 })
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
        (sort < 1 << SORT_BITS).then_some((sort, self.body()))
    }

    #[inline(always)]
    pub fn body(&self) -> *const u8 {
        self.0.body_at(self.0.offset)
    }

    /// Whether a run that starts there can take `more` further cells.
    #[inline(always)]
    pub fn has_run(&self, more: u32) -> bool {
        self.0.is_followed_by(more)
    }

    /// Where the frame after such a run would go on, if it were as long.
    #[inline(always)]
    pub fn next_run(&self, more: u32) -> Option<*const u8> {
        self.0.plus(1 + more).rest_of_run(more)
    }

    #[inline(always)]
    pub fn skip(&mut self, cells: u32) {
        self.0 = self.0.plus(cells);
    }

    #[inline(always)]
    pub fn prefetch(&self, ahead: u32) {
        selvedge_memory::prefetch(self.0.address_ahead(ahead));
    }

    /// Moves past that cell. The writer cannot reuse it until [`Reader::release`].
    #[inline(always)]
    pub fn advance(&mut self) {
        self.skip(1);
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

    /// Tells the writer whether to ring the doorbell, and says whether that is news.
    pub fn set_parked(&self, parked: bool) -> bool {
        set_signal(&self.ring().signals.0.parked, parked)
    }

    pub fn set_prefers_memory(&self, prefers: bool) {
        set_signal(&self.ring().signals.0.prefers_memory, prefers);
    }
}

/// A store would take the line from the writer even if it changed nothing.
fn set_signal(signal: &AtomicU32, value: bool) -> bool {
    let is_news = signal.load(Relaxed) != u32::from(value);
    if is_news {
        signal.store(value.into(), Relaxed);
    }
    is_news
}
