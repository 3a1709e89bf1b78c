//! How long a blocking wait polls in vain before it sleeps.
//!
//! Waking takes tens of microseconds. Two programs that take turns would each pay that at every turn, and that alone
//! would make the other wait long enough to sleep. So a sleep that ends soon has the next waits poll for longer.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

pub(super) const SHORTEST: Duration = Duration::from_micros(15);
/// Beside a wait of this length, waking costs little.
const LONGEST: Duration = Duration::from_micros(200);

/// In nanoseconds. Threads that wait at once may lose each other's notes, which only shifts a sleep.
#[derive(Default)]
pub(super) struct Spin(AtomicU32);

impl Spin {
    pub fn get(&self) -> Duration {
        Duration::from_nanos(self.0.load(Relaxed).into()).max(SHORTEST)
    }

    /// A sleep has ended, this long after the last work.
    pub fn note_waking(&self, idle: Duration) {
        let next =
            if idle < LONGEST { (2 * idle).clamp(self.get(), LONGEST) } else { self.get() / 2 };
        self.0.store(next.as_nanos() as u32, Relaxed);
    }
}

#[test]
fn short_sleeps_lengthen_it_and_long_ones_undo_that() {
    let spin = Spin::default();
    let after = [5000, 40, 20, 150, 200, 5000, 5000, 5000, 5000].map(|idle| {
        spin.note_waking(Duration::from_micros(idle));
        spin.get().as_micros()
    });
    assert_eq!(after, [15, 80, 80, 200, 100, 50, 25, 15, 15]);
}
