//! The lock on real threads, with the kernel's barrier. `lock_model.rs` tries every interleaving.

use std::sync::Weak;
use std::time::Duration;

use selvedge_process::service::{Client, Registration};
use selvedge_process::{Lock, Refused};

struct Nobody;

impl Client for Nobody {
    fn on_ready(&self, _: bool) -> Option<Duration> {
        None
    }
}

fn bias_to_this_thread<T>(lock: &Lock<T>) {
    // No lock is biased until there has been a service thread.
    drop(Registration::new(Weak::<Nobody>::new()).unwrap());
    while lock.enter_if_favoured().is_none() {
        drop(lock.lock());
    }
}

#[test]
fn no_update_is_lost_while_the_bias_moves() {
    let lock = Lock::new((0_u64, 0_u64));
    bias_to_this_thread(&lock);
    std::thread::scope(|scope| {
        for _ in 0..12 {
            scope.spawn(|| {
                for round in 0..100_000 {
                    let mut pair = lock.lock().unwrap();
                    pair.0 = std::hint::black_box(pair.0) + 1;
                    pair.1 = std::hint::black_box(pair.0);
                    drop(pair);
                    if round % 5000 == 0 {
                        std::thread::sleep(Duration::from_micros(300));
                    }
                }
            });
        }
    });
    assert_eq!(*lock.lock().unwrap(), (1_200_000, 1_200_000));
}

#[test]
fn taking_it_twice_is_refused_in_both_modes() {
    let lock = Lock::new(());
    for _ in 0..2 {
        let held = lock.lock().unwrap();
        assert_eq!(lock.lock().err(), Some(Refused::Reentered));
        assert!(lock.try_lock().is_none());
        assert!(lock.is_held_here());
        drop(held);
        assert!(!lock.is_held_here());
        bias_to_this_thread(&lock);
    }
}

#[test]
fn a_thread_that_polls_is_not_favoured_between_the_visits_of_another() {
    let lock = Lock::new(());
    bias_to_this_thread(&lock);
    let was_favoured = |_: &u32| {
        std::thread::scope(|scope| _ = scope.spawn(|| drop(lock.lock())));
        (0..5000).for_each(|_| drop(lock.lock()));
        lock.enter_if_favoured().is_some()
    };
    // A bias that happens to last, as on a crowded host, makes the next one easy again.
    assert!((0..200).filter(was_favoured).count() < 100);
    bias_to_this_thread(&lock);
}
