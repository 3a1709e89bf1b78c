//! The sender's pool of blocks for payloads that are too long for the ring.

use std::collections::VecDeque;
use std::io;
use std::os::fd::AsFd;

use selvedge_memory::{SharedMapping, Source, Target};
use selvedge_process::Descriptor;
use selvedge_process::clock::rough_nanos;

use super::doorbell::Doorbell;
use super::ring::Writer;

const BLOCK: usize = 32 << 10;
/// A longer payload goes in pieces, so that the reader can start on the first.
pub(super) const LONGEST: usize = BLOCK / 2;
/// The first block holds the doorbell. A block gets its pages when it is first needed.
const BLOCKS: usize = 256;
const LEN: usize = BLOCK * BLOCKS;
/// So that a peer that has stopped reading cannot hold the whole pool.
const BLOCKS_PER_LANE: usize = 16;
/// A line is quicker to write once it has left the cache of the core that read it. So a burst of pieces
/// of this length or more cycles through 2 MiB, which is more than most cores keep to themselves.
const SHORTEST_CYCLED: usize = 1024;
const CYCLE: usize = (2 << 20) / BLOCK;
/// New pages are dear, most of all in a virtual machine. So the cycle rests this many times as long as its last block
/// took, before it gains another.
const REST: u64 = 16;

/// The processor fetches about this far past the end of a long piece.
pub(super) const OVERSHOOT: usize = 1024;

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
        // SAFETY: the range is mapped, and the lane that keeps the view also keeps the mapping.
        (offset + len <= LEN)
            .then(|| unsafe { Source::from_raw(self.0.start().as_ptr().add(offset), len) })
    }
}

pub(super) struct Pool {
    mapping: Mapping,
    file: Descriptor,
    /// Offsets of blocks that have pages and no user, the longest idle first.
    free: VecDeque<u32>,
    grown: usize,
    /// When it last grew, and how long it is to rest.
    grown_at: u64,
    rest: u64,
    /// The block that was leased last.
    latest: u32,
    warned: bool,
}

impl Pool {
    pub fn new() -> io::Result<Self> {
        let (mapping, file) = SharedMapping::create("selvedge-pool", LEN, size_of::<Doorbell>())
            .inspect_err(|error| log::warn!("cannot open an endpoint: {error}"))?;
        let free = VecDeque::with_capacity(BLOCKS);
        Ok(Self {
            mapping: Mapping(mapping),
            file,
            free,
            grown: 1,
            grown_at: 0,
            rest: 0,
            latest: 0,
            warned: false,
        })
    }

    pub fn file(&self) -> &Descriptor {
        &self.file
    }

    #[inline(always)]
    pub fn doorbell(&self) -> &Doorbell {
        self.mapping.doorbell()
    }

    fn take_newest(&mut self) -> Option<u32> {
        self.free.pop_back().or_else(|| self.grow())
    }

    fn take_oldest(&mut self) -> Option<u32> {
        if self.free.len() < CYCLE
            && rough_nanos().wrapping_sub(self.grown_at) >= self.rest
            && let Some(block) = self.grow()
        {
            return Some(block);
        }
        self.free.pop_front().or_else(|| self.grow())
    }

    fn grow(&mut self) -> Option<u32> {
        let offset = Some(self.grown * BLOCK).filter(|&offset| offset < LEN)?;
        let start = rough_nanos();
        if let Err(error) = SharedMapping::reserve(&self.file, offset, BLOCK) {
            if !std::mem::replace(&mut self.warned, true) {
                log::warn!("{error}; long messages will be slow until there is more");
            }
            return None;
        }
        self.mapping.0.populate(offset, BLOCK);
        (self.grown, self.grown_at) = (self.grown + 1, rough_nanos());
        self.rest = REST.saturating_mul(self.grown_at.saturating_sub(start));
        Some(offset as u32)
    }
}

/// Why [`Leases::allocate`] gave nothing.
pub(super) enum Shortage {
    /// The peer will give some back as it reads.
    Lane,
    /// Other lanes hold the pool, and may never let go.
    Pool,
}

/// The blocks that one lane holds, oldest first, each with the count of cells that frees it.
#[derive(Default)]
pub(super) struct Leases {
    blocks: VecDeque<(u32, u32)>,
    /// What is left of the newest.
    room: usize,
}

impl Leases {
    /// `want` bytes, or [`LONGEST`] if that is less, for the ring's next cell, and their offset in the pool.
    /// Only one that `is_in_burst` cycles. For ends that take turns, that would only crowd both caches.
    #[inline(always)]
    pub fn allocate<'a>(
        &mut self,
        pool: &'a mut Pool,
        ring: &mut Writer,
        want: usize,
        is_in_burst: bool,
    ) -> Result<(u32, Target<'a>), Shortage> {
        let len = want.min(LONGEST);
        if self.room < len {
            self.add_block(pool, ring, is_in_burst && len >= SHORTEST_CYCLED)?;
        }
        let (block, freed_by) = self.blocks.back_mut().ok_or(Shortage::Pool)?;
        *freed_by = ring.count().wrapping_add(1);
        let offset = *block as usize + BLOCK - self.room;
        self.room -= len.next_multiple_of(64);
        // SAFETY: the range lies in a block that has pages and is leased to this lane.
        let target = unsafe { Target::from_raw(pool.mapping.0.start().as_ptr().add(offset), len) };
        Ok((offset as u32, target))
    }

    /// Whether `len` more bytes would fit, and leave half of the pool to other lanes.
    pub fn could_hold(&self, pool: &Pool, len: usize) -> bool {
        let wanted = len.div_ceil(BLOCK);
        self.blocks.len() + wanted <= BLOCKS_PER_LANE
            && pool.grown - pool.free.len() + wanted <= BLOCKS / 2
            && !pool.warned
    }

    /// Takes into our cache the lines that the next piece will have, if it is `len` long. They are kept
    /// clear of the last piece, which the peer is reading.
    pub fn prepare(&mut self, pool: &mut Pool, ring: &mut Writer, len: usize) {
        self.room = self.room.saturating_sub(OVERSHOOT);
        // There is time to take the lines back, so they need not have left the reader's cache.
        if self.room < len && self.add_block(pool, ring, false).is_err() {
            return;
        }
        let Some(&(block, _)) = self.blocks.back() else { return };
        let start =
            pool.mapping.0.start().as_ptr().wrapping_add(block as usize + BLOCK - self.room);
        // SAFETY: the range lies in the unused end of a block that has pages and is leased to this lane.
        unsafe { Target::from_raw(start, len.min(self.room)) }.seize();
    }

    #[inline(never)]
    fn add_block(
        &mut self,
        pool: &mut Pool,
        ring: &mut Writer,
        may_cycle: bool,
    ) -> Result<(), Shortage> {
        // Lanes that take turns are better off with blocks that are still in the cache.
        let is_run =
            may_cycle && self.blocks.back().is_some_and(|&(block, _)| block == pool.latest);
        self.reclaim(pool, ring);
        if self.blocks.len() == BLOCKS_PER_LANE {
            return Err(Shortage::Lane);
        }
        let shortage = if self.blocks.is_empty() { Shortage::Pool } else { Shortage::Lane };
        let block = if is_run { pool.take_oldest() } else { pool.take_newest() }.ok_or(shortage)?;
        self.blocks.reserve_exact(BLOCKS_PER_LANE - self.blocks.len());
        self.blocks.push_back((block, ring.count()));
        (self.room, pool.latest) = (BLOCK, block);
        Ok(())
    }

    /// Returns to the pool every block that the peer has finished with.
    pub fn reclaim(&mut self, pool: &mut Pool, ring: &mut Writer) {
        if !self.blocks.is_empty() {
            ring.look();
        }
        while let Some(&(block, _)) = self.blocks.front().filter(|(_, by)| ring.has_consumed(*by)) {
            pool.free.push_back(block);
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

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::shm::ring::{Reader, Ring};

    /// The blocks that `count` turns use, when each is given back before the next.
    fn used(pool: &mut Pool, take: fn(&mut Pool) -> Option<u32>, count: usize) -> usize {
        let turn = |_| take(pool).inspect(|&block| pool.free.push_back(block)).unwrap();
        (0..count).map(turn).collect::<BTreeSet<_>>().len()
    }

    fn take_oldest_after_rest(pool: &mut Pool) -> Option<u32> {
        pool.rest = 0;
        pool.take_oldest()
    }

    #[test]
    fn only_a_long_run_grows_the_pool_and_only_to_its_cycle() {
        let mut pool = Pool::new().unwrap();
        assert_eq!(used(&mut pool, Pool::take_newest, 5000), 1);
        assert!(pool.rest > 0);
        pool.rest = u64::MAX;
        assert_eq!(used(&mut pool, Pool::take_oldest, 5000), 1);
        assert_eq!(used(&mut pool, take_oldest_after_rest, 5000), CYCLE);
        assert_eq!(used(&mut pool, Pool::take_oldest, CYCLE), CYCLE);
    }

    #[test]
    fn only_bursts_on_one_lane_take_more_than_a_block_for_each() {
        let blocks_for = |(lanes, is_in_burst)| {
            // SAFETY: all zeroes is an empty ring, which outlives its two ends.
            let ring: Box<Ring> = Box::new(unsafe { std::mem::zeroed() });
            // SAFETY: as above.
            let (mut writer, mut reader) =
                unsafe { (Writer::new((&*ring).into()), Reader::new((&*ring).into())) };
            let mut pool = Pool::new().unwrap();
            let mut leases: Vec<_> = (0..lanes).map(|_| Leases::default()).collect();
            for turn in 0..5000 {
                pool.rest = 0;
                let leases = &mut leases[turn % lanes];
                assert!(leases.allocate(&mut pool, &mut writer, LONGEST, is_in_burst).is_ok());
                writer.publish(0);
                reader.advance();
                reader.release();
            }
            pool.grown - 1
        };
        assert_eq!([(1, true), (3, true), (1, false)].map(blocks_for), [CYCLE, 3, 1]);
    }

    #[test]
    fn no_block_is_given_twice_and_none_is_the_doorbell() {
        let mut pool = Pool::new().unwrap();
        used(&mut pool, take_oldest_after_rest, 100);
        let blocks: Vec<_> = std::iter::from_fn(|| pool.take_oldest()).collect();
        assert_eq!((blocks.len(), pool.take_newest()), (BLOCKS - 1, None));
        assert!(
            BTreeSet::from_iter(blocks).into_iter().eq((BLOCK as u32..LEN as u32).step_by(BLOCK))
        );
    }
}
