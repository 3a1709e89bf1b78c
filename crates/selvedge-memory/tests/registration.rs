//! Pools and the cache against the real kernel, with a device that remembers what it saw.

use std::io;
use std::ops::Range;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use rustix::mm::{self, Advice, MapFlags, MremapFlags, ProtFlags};
use selvedge_memory::cache::{self, Limits};
use selvedge_memory::pool::{Pool, SLAB};
use selvedge_memory::{Access, Registrar};

/// A multiple of every page size.
const UNIT: usize = 64 << 10;
const ROOMY: Limits = Limits { count: 64, bytes: 1 << 30 };

#[derive(Default)]
struct Device {
    live: Arc<AtomicUsize>,
    /// It refuses while this many registrations are live, unless this is zero.
    ceiling: AtomicUsize,
    /// Calls still to be refused.
    refusals: AtomicUsize,
}

struct Pinned {
    /// The first word at the time, which stands for the identity of the pages.
    stamp: usize,
    live: Arc<AtomicUsize>,
}

impl Registrar for Device {
    type Registration = Pinned;

    fn register(&self, range: Range<usize>, _: Access) -> io::Result<Pinned> {
        let ceiling = self.ceiling.load(SeqCst);
        if self.refusals.fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1)).is_ok()
            || (ceiling != 0 && self.live.load(SeqCst) >= ceiling)
        {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        self.live.fetch_add(1, SeqCst);
        // SAFETY: the tests register only memory that they have mapped.
        let stamp = unsafe { ptr::with_exposed_provenance::<usize>(range.start).read() };
        Ok(Pinned { stamp, live: self.live.clone() })
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        self.live.fetch_sub(1, SeqCst);
    }
}

struct Memory(*mut libc::c_void, usize);

impl Memory {
    fn map(at: *mut libc::c_void, len: usize, flags: MapFlags) -> *mut libc::c_void {
        // SAFETY: `at` is null, or the caller's own mapping.
        unsafe { mm::mmap_anonymous(at, len, ProtFlags::READ | ProtFlags::WRITE, flags) }.unwrap()
    }

    fn new(units: usize) -> Self {
        Self(Self::map(ptr::null_mut(), units * UNIT, MapFlags::PRIVATE), units * UNIT)
    }

    fn units(&self, units: Range<usize>) -> Range<usize> {
        let start = self.0.expose_provenance();
        start + units.start * UNIT..start + units.end * UNIT
    }

    fn stamp(&self, stamp: usize) {
        // SAFETY: the mapping is ours.
        unsafe { self.0.cast::<usize>().write(stamp) }
    }

    /// Puts new pages behind the first unit, in one of the ways that a program can.
    fn replace(&mut self, way: usize) {
        // SAFETY: the mapping is ours, and nothing points into it.
        unsafe {
            match way % 4 {
                0 => drop(Self::map(self.0, UNIT, MapFlags::PRIVATE | MapFlags::FIXED)),
                1 => mm::madvise(self.0, UNIT, Advice::LinuxDontNeed).unwrap(),
                2 => {
                    let other = Self::map(ptr::null_mut(), UNIT, MapFlags::PRIVATE);
                    mm::mremap_fixed(other, UNIT, UNIT, MremapFlags::MAYMOVE, self.0).unwrap();
                }
                _ => *self = Self::new(self.1 / UNIT),
            }
        }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours.
        unsafe { mm::munmap(self.0, self.1) }.unwrap();
    }
}

/// The tests share one watcher, and one that floods it makes another's lookups miss.
fn alone() -> std::sync::MutexGuard<'static, ()> {
    static TURN: std::sync::Mutex<()> = std::sync::Mutex::new(());
    TURN.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// A cache, and the device that it registers with.
struct Cache {
    cache: cache::Cache<Pinned>,
    device: Device,
}

impl Cache {
    fn new(limits: Limits) -> Self {
        Self { cache: cache::Cache::new(limits), device: Device::default() }
    }

    fn get(&self, range: Range<usize>, access: Access) -> std::io::Result<Arc<Pinned>> {
        self.cache.get(&self.device, range, access)
    }
}

impl std::ops::Deref for Cache {
    type Target = cache::Cache<Pinned>;

    fn deref(&self) -> &Self::Target {
        &self.cache
    }
}

/// Asks until the answer comes from the cache: a lookup that meets an event in flight does without.
fn cached(cache: &Cache, range: Range<usize>) -> Arc<Pinned> {
    let hits = cache.statistics().hits;
    (0..1000)
        .map(|_| cache.get(range.clone(), Access::Read).unwrap())
        .find(|_| cache.statistics().hits > hits)
        .expect("nothing is cached: does this kernel allow userfaultfd?")
}

#[test]
fn a_range_inside_a_cached_one_calls_no_device_unless_it_needs_other_access() {
    let (_turn, memory, cache) = (alone(), Memory::new(4), Cache::new(ROOMY));
    let whole = cached(&cache, memory.units(0..4));
    assert!(Arc::ptr_eq(&whole, &cached(&cache, memory.units(1..2))));
    assert!(!Arc::ptr_eq(&whole, &cache.get(memory.units(0..4), Access::Write).unwrap()));
}

#[test]
fn threads_that_keep_replacing_their_pages_are_never_served_old_ones() {
    let (_turn, cache) = (alone(), Cache::new(Limits { count: 3, ..ROOMY }));
    std::thread::scope(|scope| {
        for thread in 0..4 {
            let cache = &cache;
            scope.spawn(move || {
                let mut memory = Memory::new(2);
                for round in 0..400 {
                    memory.replace(round + thread);
                    memory.stamp(round * 4 + thread);
                    for _ in 0..2 {
                        let pinned = cache.get(memory.units(0..2), Access::Read).unwrap();
                        assert_eq!(pinned.stamp, round * 4 + thread);
                    }
                }
            });
        }
    });
    assert!(cache.statistics().hits > 0);
    cache.clear();
    assert_eq!(cache.device.live.load(SeqCst), 0);
}

#[test]
fn a_cache_that_slept_through_more_events_than_the_journal_holds_starts_afresh() {
    let (_turn, cache) = (alone(), Cache::new(ROOMY));
    let (mut memory, mut noise) = (Memory::new(1), Memory::new(1));
    cached(&cache, noise.units(0..1));
    cached(&cache, memory.units(0..1));
    memory.replace(1);
    memory.stamp(7);
    (0..1100).for_each(|_| noise.replace(1));
    assert_eq!(cache.get(memory.units(0..1), Access::Read).unwrap().stamp, 7);
}

#[test]
fn the_least_recently_used_goes_first_and_lives_on_while_it_is_held() {
    let (_turn, memory) = (alone(), Memory::new(3));
    for limits in [Limits { count: 2, ..ROOMY }, Limits { bytes: 2 * UNIT, ..ROOMY }] {
        let cache = Cache::new(limits);
        let [first, second] = [0, 1].map(|unit| cached(&cache, memory.units(unit..unit + 1)));
        cached(&cache, memory.units(0..1));
        cached(&cache, memory.units(2..3));
        assert_eq!((cache.statistics().count, cache.statistics().bytes), (2, 2 * UNIT));
        assert_eq!([&first, &second].map(Arc::strong_count), [2, 1]);
        assert_eq!(cache.device.live.load(SeqCst), 3);
    }
}

#[test]
fn shared_memory_and_a_disabled_cache_register_each_time() {
    let (_turn, private) = (alone(), Memory::new(1));
    let shared = Memory(Memory::map(ptr::null_mut(), UNIT, MapFlags::SHARED), UNIT);
    for (memory, limits) in [(&shared, ROOMY), (&private, Limits { count: 0, ..ROOMY })] {
        let cache = Cache::new(limits);
        (0..3).for_each(|_| drop(cache.get(memory.units(0..1), Access::Read).unwrap()));
        assert_eq!((cache.statistics().misses, cache.device.live.load(SeqCst)), (3, 0));
    }
}

#[test]
fn a_full_device_empties_the_cache_and_is_asked_again() {
    let (_turn, memory, cache) = (alone(), Memory::new(2), Cache::new(ROOMY));
    cache.device.ceiling.store(1, SeqCst);
    cached(&cache, memory.units(0..1));
    let held = cached(&cache, memory.units(1..2));
    assert!(cache.get(memory.units(0..1), Access::Read).is_err());
    drop(held);
}

#[test]
fn freed_memory_is_unpinned_by_a_sweep_and_a_part_that_was_cached_can_still_be_remapped() {
    let (_turn, cache) = (alone(), Cache::new(ROOMY));
    let mut memory = Memory::new(4);
    cached(&cache, memory.units(1..2));
    // SAFETY: the mapping is ours, and nothing points into it.
    memory.0 = unsafe { mm::mremap(memory.0, 4 * UNIT, 64 * UNIT, MremapFlags::MAYMOVE) }.unwrap();
    memory.1 = 64 * UNIT;
    drop(memory);
    assert!((0..100_000).any(|_| {
        std::thread::yield_now();
        cache.sweep();
        cache.device.live.load(SeqCst) == 0
    }));
}

#[test]
fn a_pool_whose_growth_fails_is_unchanged_and_grows_later() {
    let (device, mut pool) = (Device::default(), Pool::new(UNIT));
    for slabs in 0..3 {
        device.refusals.store(2, SeqCst);
        assert!(pool.grow(&device).is_err());
        assert_eq!((pool.capacity(), device.live.load(SeqCst)), (slabs * SLAB / UNIT, slabs));
        device.refusals.store(0, SeqCst);
        pool.grow(&device).unwrap();
    }
    let slots: Vec<_> = std::iter::from_fn(|| pool.take()).collect();
    let mut addresses: Vec<_> = slots.iter().map(|&slot| pool.locate(slot).0).collect();
    addresses.sort_unstable();
    assert_eq!(addresses.len(), pool.capacity());
    assert!(addresses.windows(2).all(|pair| pair[1] - pair[0] >= UNIT));
    drop(pool);
    assert_eq!(device.live.load(SeqCst), 0);
}
