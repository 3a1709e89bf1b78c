//! Memory for when `malloc` has no more.
//!
//! Rust aborts when an allocation fails, and small ones are everywhere: a line for the log, a
//! handshake, the completions of a peer that has gone. [`WithReserve`] serves them from a static
//! area. Work that can be refused asks [`is_needed`] or [`holds`], so the area is left for work
//! that cannot.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::UnsafeCell;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};

/// The size of a block on each shelf.
const BLOCKS: [usize; 6] = [128, 512, 2 << 10, 8 << 10, 32 << 10, 128 << 10];
const SHELF: usize = 2 << 20;
const ALIGNMENT: usize = 128;

/// It takes up no pages until it is used.
#[repr(C, align(128))]
struct Area(UnsafeCell<[[u8; SHELF]; BLOCKS.len()]>);

// SAFETY: each block has one owner at a time, who holds its flag in `TAKEN`.
unsafe impl Sync for Area {}

static AREA: Area = Area(UnsafeCell::new([[0; SHELF]; BLOCKS.len()]));
/// Flags and no lock, because a thread may fork while another allocates.
static TAKEN: [[AtomicBool; SHELF / BLOCKS[0]]; BLOCKS.len()] =
    [const { [const { AtomicBool::new(false) }; SHELF / BLOCKS[0]] }; BLOCKS.len()];
static DRAWN: AtomicUsize = AtomicUsize::new(0);

#[cold]
fn draw(layout: Layout) -> *mut u8 {
    let fits = |&(_, size): &(usize, usize)| layout.size() <= size && layout.align() <= ALIGNMENT;
    for (shelf, size) in BLOCKS.into_iter().enumerate().filter(fits) {
        let claim = |taken: &AtomicBool| !taken.load(Relaxed) && !taken.swap(true, Acquire);
        if let Some(block) = TAKEN[shelf][..SHELF / size].iter().position(claim) {
            DRAWN.fetch_add(1, Relaxed);
            return AREA.0.get().cast::<u8>().wrapping_add(shelf * SHELF + block * size);
        }
    }
    null_mut()
}

#[cold]
fn give_back(block: *mut u8) {
    let shelf = offset_of(block) / SHELF;
    TAKEN[shelf][offset_of(block) % SHELF / BLOCKS[shelf]].store(false, Release);
    DRAWN.fetch_sub(1, Relaxed);
}

#[inline]
fn offset_of(block: *const u8) -> usize {
    block.addr().wrapping_sub(AREA.0.get().addr())
}

/// Whether an allocation came from the reserve.
#[inline]
pub fn holds(block: *const u8) -> bool {
    offset_of(block) < size_of::<Area>()
}

/// Whether some of the reserve is in use, and memory is still short. Usually it costs one load.
#[inline]
pub fn is_needed() -> bool {
    DRAWN.load(Relaxed) != 0 && is_short()
}

/// Whether `malloc` is out of memory, or nearly.
pub fn is_short() -> bool {
    // SAFETY: the block is freed at once, and null may be freed.
    unsafe {
        let trial = std::hint::black_box(libc::malloc(64 << 10));
        libc::free(trial);
        trial.is_null()
    }
}

/// The system's allocator, with the reserve behind it.
pub struct WithReserve;

// SAFETY: a block is the system's, or is a part of the area that fits its layout and has no other owner.
unsafe impl GlobalAlloc for WithReserve {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        let block = unsafe { System.alloc(layout) };
        if block.is_null() { draw(layout) } else { block }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        let block = unsafe { System.alloc_zeroed(layout) };
        if !block.is_null() {
            return block;
        }
        let block = draw(layout);
        if !block.is_null() {
            // SAFETY: the block is ours, and large enough.
            unsafe { block.write_bytes(0, layout.size()) };
        }
        block
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise, and a block outside the area is the system's.
        if holds(block) { give_back(block) } else { unsafe { System.dealloc(block, layout) } }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        if !holds(block) {
            // SAFETY: the caller's promise, and the block is the system's.
            let grown = unsafe { System.realloc(block, layout, size) };
            if !grown.is_null() {
                return grown;
            }
        }
        // SAFETY: the caller promises a valid size, and the two blocks are apart.
        unsafe {
            let moved = self.alloc(Layout::from_size_align_unchecked(size, layout.align()));
            if !moved.is_null() {
                moved.copy_from_nonoverlapping(block, size.min(layout.size()));
                self.dealloc(block, layout);
            }
            moved
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_are_apart_and_come_back() {
        let layout = Layout::from_size_align(20 << 10, 64).unwrap();
        for _ in 0..2 {
            let drawn = std::iter::repeat_with(|| draw(layout));
            let blocks: Vec<_> = drawn.take_while(|block| !block.is_null()).collect();
            assert_eq!(blocks.len(), SHELF / BLOCKS[4] + SHELF / BLOCKS[5]);
            assert!(blocks.windows(2).all(|pair| pair[1].addr() - pair[0].addr() >= layout.size()));
            assert!(blocks.iter().all(|block| holds(block.wrapping_add(layout.size() - 1))));
            blocks.into_iter().for_each(give_back);
            assert_eq!(DRAWN.load(Relaxed), 0);
        }
    }
}
