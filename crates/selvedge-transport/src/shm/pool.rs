//! The sender's pool of blocks for payloads that are too long for the ring.

use std::collections::VecDeque;
use std::io;
use std::os::fd::AsFd;

use selvedge_memory::{SharedMapping, Source, Target};
use selvedge_process::Descriptor;

use super::doorbell::Doorbell;
use super::ring::Writer;

const BLOCK: usize = 32 << 10;
/// A longer payload goes in pieces, so that the reader can start on the first.
pub(super) const LONGEST: usize = BLOCK / 2;
/// The first block holds the doorbell. A block gets its pages when it is first needed.
const BLOCKS: usize = 256;
const LEN: usize = BLOCK * BLOCKS;
/// So that a peer that has stopped reading cannot hold the whole pool.
const BLOCKS_PER_LINK: usize = 16;

/// The processor fetches a longer piece ahead by itself.
pub(super) const LONGEST_HINTED: usize = 512;
/// It also fetches about this far past the end.
const OVERSHOOT: usize = 1024;

/// The lines of the piece that lies `pieces` further on, if all are as long as this one. There are none
/// for a long piece.
#[inline(always)]
pub(super) fn lines_ahead(piece: Source<'_>, pieces: u32) -> impl Iterator<Item = *const u8> {
    let (start, len) = (piece.as_ptr(), piece.len());
    let lines = if len <= LONGEST_HINTED { len.div_ceil(64) } else { 0 };
    (0..lines).map(move |line| start.wrapping_add(64 * (lines * pieces as usize + line)))
}

/// The lines of a piece's first page.
#[inline(always)]
pub(super) fn first_lines(piece: Source<'_>) -> impl Iterator<Item = *const u8> {
    let start = piece.as_ptr();
    (0..piece.len().min(4096).div_ceil(64)).map(move |line| start.wrapping_add(64 * line))
}

/// A pool's memory: ours, or a peer's.
pub(super) struct Mapping(SharedMapping);

impl Mapping {
    pub fn of_peer(file: impl AsFd) -> io::Result<Self> {
        SharedMapping::map(file, LEN).map(Self)
    }

    #[inline(always)]
    pub fn doorbell(&self) -> &Doorbell {
        // SAFETY: the mapping starts with a doorbell, which is all atomics.
        unsafe { self.0.start().cast().as_ref() }
    }

    /// `None` unless the range is inside the pool. The bytes last as long as the mapping.
    #[inline(always)]
    pub fn bytes(&self, offset: u32, len: u32) -> Option<Source<'static>> {
        let (offset, len) = (offset as usize, len as usize);
        // SAFETY: the range is mapped, and the link that keeps the view also keeps the mapping.
        (offset + len <= LEN)
            .then(|| unsafe { Source::from_raw(self.0.start().as_ptr().add(offset), len) })
    }
}

pub(super) struct Pool {
    mapping: Mapping,
    file: Descriptor,
    /// Offsets of blocks that have pages and no user.
    free: Vec<u32>,
    grown: usize,
    warned: bool,
}

impl Pool {
    pub fn new() -> io::Result<Self> {
        let (mapping, file) = SharedMapping::create("selvedge-pool", LEN, size_of::<Doorbell>())
            .inspect_err(|error| log::warn!("cannot open an endpoint: {error}"))?;
        let free = Vec::with_capacity(BLOCKS);
        Ok(Self { mapping: Mapping(mapping), file, free, grown: 1, warned: false })
    }

    pub fn file(&self) -> &Descriptor {
        &self.file
    }

    #[inline(always)]
    pub fn doorbell(&self) -> &Doorbell {
        self.mapping.doorbell()
    }

    fn take(&mut self) -> Option<u32> {
        if self.free.is_empty() && self.grown < BLOCKS {
            match SharedMapping::reserve(&self.file, self.grown * BLOCK, BLOCK) {
                Ok(()) => {
                    self.free.push((self.grown * BLOCK) as u32);
                    self.grown += 1;
                }
                Err(error) if !std::mem::replace(&mut self.warned, true) => {
                    log::warn!("{error}; long messages will be slow until there is more");
                }
                Err(_) => {}
            }
        }
        self.free.pop()
    }
}

/// Why [`Leases::allocate`] gave nothing.
pub(super) enum Shortage {
    /// The peer will give some back as it reads.
    Link,
    /// Other links hold the pool, and may never let go.
    Pool,
}

/// The blocks that one link holds, oldest first, each with the count of cells that frees it.
#[derive(Default)]
pub(super) struct Leases {
    blocks: VecDeque<(u32, u32)>,
    /// What is left of the newest.
    room: usize,
}

impl Leases {
    /// `want` bytes, or [`LONGEST`] if that is less, for the ring's next cell, and their offset in the pool.
    #[inline(always)]
    pub fn allocate<'a>(
        &mut self,
        pool: &'a mut Pool,
        ring: &mut Writer,
        want: usize,
    ) -> Result<(u32, Target<'a>), Shortage> {
        let len = want.min(LONGEST);
        if self.room < len {
            self.add_block(pool, ring)?;
        }
        let (block, freed_by) = self.blocks.back_mut().ok_or(Shortage::Pool)?;
        *freed_by = ring.count().wrapping_add(1);
        let offset = *block as usize + BLOCK - self.room;
        self.room -= len.next_multiple_of(64);
        // SAFETY: the range lies in a block that has pages and is leased to this link.
        let target = unsafe { Target::from_raw(pool.mapping.0.start().as_ptr().add(offset), len) };
        Ok((offset as u32, target))
    }

    /// Takes into our cache the lines that the next piece will have, if it is `len` long. They are kept
    /// clear of the last piece, which the peer is reading.
    pub fn prepare(&mut self, pool: &mut Pool, ring: &mut Writer, len: usize) {
        self.room = self.room.saturating_sub(OVERSHOOT);
        if self.room < len && self.add_block(pool, ring).is_err() {
            return;
        }
        let Some(&(block, _)) = self.blocks.back() else { return };
        let start =
            pool.mapping.0.start().as_ptr().wrapping_add(block as usize + BLOCK - self.room);
        // SAFETY: the range lies in the unused end of a block that has pages and is leased to this link.
        unsafe { Target::from_raw(start, len.min(self.room)) }.seize();
    }

    #[inline(never)]
    fn add_block(&mut self, pool: &mut Pool, ring: &mut Writer) -> Result<(), Shortage> {
        self.reclaim(pool, ring);
        if self.blocks.len() == BLOCKS_PER_LINK {
            return Err(Shortage::Link);
        }
        let shortage = if self.blocks.is_empty() { Shortage::Pool } else { Shortage::Link };
        let block = pool.take().ok_or(shortage)?;
        self.blocks.reserve_exact(BLOCKS_PER_LINK - self.blocks.len());
        self.blocks.push_back((block, ring.count()));
        self.room = BLOCK;
        Ok(())
    }

    /// Returns to the pool every block that the peer has finished with.
    pub fn reclaim(&mut self, pool: &mut Pool, ring: &mut Writer) {
        if !self.blocks.is_empty() {
            ring.look();
        }
        while let Some(&(block, _)) = self.blocks.front().filter(|(_, by)| ring.has_consumed(*by)) {
            pool.free.push(block);
            self.blocks.pop_front();
        }
        if self.blocks.is_empty() {
            self.room = 0;
        }
    }

    /// Returns them all, for a peer that is known to read no more.
    pub fn forfeit(&mut self, pool: &mut Pool) {
        pool.free.extend(self.blocks.drain(..).map(|(block, _)| block));
        self.room = 0;
    }
}
