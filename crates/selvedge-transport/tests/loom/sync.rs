//! Atomics that are laid out like the real ones, and whose every access goes to loom.
//!
//! So the model runs on zeroed memory, as the library does. One kind of ordering can be weakened.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::atomic::Ordering::{self, Relaxed};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Weaken {
    Nothing,
    Stores,
    Loads,
    /// The fences of the model's main thread, or of the other.
    Fences {
        main: bool,
    },
}

#[derive(Default)]
struct Words {
    /// Made before any thread starts, so that making one is no event in the model.
    unused: Vec<Rc<loom::sync::atomic::AtomicU64>>,
    by_address: HashMap<usize, Rc<loom::sync::atomic::AtomicU64>>,
    main: Option<loom::thread::ThreadId>,
}

// Loom runs all of a model's threads on one real thread.
thread_local! {
    static WORDS: RefCell<Words> = RefCell::default();
    static WEAKEN: Cell<Weaken> = const { Cell::new(Weaken::Nothing) };
}

pub fn begin_execution(weaken: Weaken) {
    let unused = (0..140).map(|_| Rc::default()).collect();
    WORDS.set(Words {
        unused,
        by_address: HashMap::new(),
        main: Some(loom::thread::current().id()),
    });
    WEAKEN.set(weaken);
}

fn word<T>(place: &T) -> Rc<loom::sync::atomic::AtomicU64> {
    WORDS.with_borrow_mut(|Words { unused, by_address, .. }| {
        by_address
            .entry(std::ptr::from_ref(place).addr())
            .or_insert_with(|| unused.pop().unwrap())
            .clone()
    })
}

fn unless(weakened: Weaken, ordering: Ordering) -> Ordering {
    if WEAKEN.get() == weakened { Relaxed } else { ordering }
}

pub fn fence(ordering: Ordering) {
    let main = WORDS.with_borrow(|words| words.main) == Some(loom::thread::current().id());
    if WEAKEN.get() != (Weaken::Fences { main }) {
        loom::sync::atomic::fence(ordering);
    }
}

macro_rules! atomic {
    ($name:ident, $word:ty) => {
        pub struct $name($word);

        impl $name {
            pub fn load(&self, ordering: Ordering) -> $word {
                word(self).load(unless(Weaken::Loads, ordering)) as $word
            }

            pub fn store(&self, value: $word, ordering: Ordering) {
                word(self).store(value.into(), unless(Weaken::Stores, ordering));
            }

            pub fn swap(&self, value: $word, ordering: Ordering) -> $word {
                word(self).swap(value.into(), ordering) as $word
            }

            pub fn fetch_or(&self, value: $word, ordering: Ordering) -> $word {
                word(self).fetch_or(value.into(), ordering) as $word
            }
        }
    };
}

atomic!(AtomicU32, u32);
atomic!(AtomicU64, u64);
