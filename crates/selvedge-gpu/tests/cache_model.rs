//! The registration cache under loom: whichever threads find, use, evict and drop, each pin is
//! released once, and never while it is in use.

#[path = "../src/cache.rs"]
mod cache;

mod sync {
    pub use loom::sync::{Arc, Mutex};
}

use cache::Cache;
use loom::cell::UnsafeCell;
use sync::Arc;

/// Counts its releases in a cell, so that loom fails any use which is not ordered before one.
struct Pin {
    range: u32,
    releases: std::sync::Arc<UnsafeCell<u32>>,
}

fn releases(cell: &UnsafeCell<u32>) -> u32 {
    // SAFETY: loom checks the access.
    cell.with(|count| unsafe { *count })
}

fn release(cell: &UnsafeCell<u32>) {
    // SAFETY: loom checks the access.
    cell.with_mut(|count| unsafe { *count += 1 });
}

impl Drop for Pin {
    fn drop(&mut self) {
        release(&self.releases);
    }
}

/// Two threads pin `ranges` through a cache of one entry, while a third sweeps it.
#[allow(clippy::arc_with_non_send_sync)]
fn race(ranges: [u32; 2], evict: fn(&Cache<Pin>)) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(2);
    model.check(move || {
        let cache = Arc::new(Cache::new(1, usize::MAX));
        let users = ranges.map(|range| {
            let cache = cache.clone();
            loom::thread::spawn(move || {
                let made = std::sync::Arc::new(UnsafeCell::new(0));
                let (new, wanted) =
                    (Pin { range, releases: made.clone() }, |pin: &Pin| pin.range == range);
                let pin = cache.find(wanted).unwrap_or_else(|| cache.insert(new, 1, wanted));
                assert_eq!(releases(&pin.releases), 0, "used after release");
                made
            })
        });
        evict(&cache);
        let made = users.map(|user| user.join().unwrap());
        drop(cache);
        assert_eq!(made.map(|cell| releases(&cell)), [1, 1]);
    });
}

#[test]
fn threads_that_share_a_pin_release_it_once() {
    race([1, 1], |cache| cache.remove(|_| true));
}

#[test]
fn threads_that_evict_each_other_release_each_pin_once() {
    race([1, 2], |cache| cache.remove(|_| true));
}

#[test]
#[should_panic]
fn the_model_catches_an_eviction_that_releases_by_hand() {
    race([1, 1], |cache| cache.find(|_| true).iter().for_each(|pin| release(&pin.releases)));
}
