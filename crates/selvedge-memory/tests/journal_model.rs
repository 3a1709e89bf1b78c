//! The registration cache's journal under loom. The same source is built once as it ships, and once
//! for each of its orderings with that one weakened, to show that the models would notice.

#![allow(clippy::duplicate_mod, clippy::modulo_one)]

#[path = "../src/cache/order.rs"]
mod shipped;

macro_rules! models {
    ($name:ident $(, $weakened:ident)?) => {
        #[path = "../src/cache"]
        #[allow(dead_code)]
        mod $name {
            mod journal;

            mod sync {
                pub use loom::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};

                pub const CAPACITY: usize = 1;

                pub fn fence(order: Ordering) {
                    if order != Ordering::Relaxed {
                        loom::sync::atomic::fence(order);
                    }
                }

                pub mod order {
                    pub use crate::shipped::*;
                    $(pub const $weakened: super::Ordering = super::Ordering::Relaxed;)?
                }
            }

            use journal::Journal;
            use loom::sync::Arc;
            use sync::{AtomicBool, Ordering};

            /// A lookup that follows `munmap` in program order must be told of it.
            pub fn an_unmap_is_seen() {
                loom::model(|| {
                    let shared = Arc::new((Journal::new(), AtomicBool::new(false)));
                    let watcher = shared.clone();
                    loom::thread::spawn(move || {
                        let (journal, woken) = &*watcher;
                        journal.record(|| {
                            woken.store(true, Ordering::Release);
                            Some(1..2)
                        });
                    });
                    let (journal, woken) = &*shared;
                    if woken.load(Ordering::Acquire) && journal.is_settled() {
                        assert_eq!(journal.position(), 1, "stale");
                    }
                });
            }

            /// A replay that succeeds has shown exactly what was recorded.
            pub fn a_replay_is_exact_or_fails() {
                loom::model(|| {
                    let journal = Arc::new(Journal::new());
                    let watcher = journal.clone();
                    loom::thread::spawn(move || {
                        let (position, mut seen) = (journal.position(), Vec::new());
                        if journal.replay(0..position, |range| seen.push(range)).is_ok() {
                            assert_eq!(seen, [1..2, 3..4][..position as usize], "stale");
                        }
                    });
                    watcher.record(|| [1..2, 3..4]);
                });
            }
        }
    };
}

models!(as_shipped);

#[test]
fn an_unmap_is_seen_by_the_next_lookup() {
    as_shipped::an_unmap_is_seen();
}

#[test]
fn a_replay_is_exact_or_reports_that_it_was_lapped() {
    as_shipped::a_replay_is_exact_or_fails();
}

macro_rules! needed {
    ($($name:ident: $ordering:ident, $model:ident;)*) => {$(
        models!($name, $ordering);

        #[test]
        #[should_panic(expected = "stale")]
        fn $name() {
            $name::$model();
        }
    )*};
}

needed! {
    weak_settle_fails: SETTLE, an_unmap_is_seen;
    weak_see_settled_fails: SEE_SETTLED, an_unmap_is_seen;
    weak_finish_fails: FINISH, a_replay_is_exact_or_fails;
    weak_see_finished_fails: SEE_FINISHED, a_replay_is_exact_or_fails;
    weak_before_overwrite_fails: BEFORE_OVERWRITE, a_replay_is_exact_or_fails;
    weak_after_replay_fails: AFTER_REPLAY, a_replay_is_exact_or_fails;
}
