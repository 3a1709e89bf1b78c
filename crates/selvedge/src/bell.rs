//! Waking every task that waits for some news.

use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::task::{Poll, Waker};

use selvedge_engine::Result;
use selvedge_process::Lock;
use slab::Slab;

/// A task reads [`Bell::rings`], looks for its news, and with none waits for the next ring. A waker is the
/// program's own code, so none is cloned, woken or dropped under the lock.
#[derive(Default)]
pub(crate) struct Bell(Lock<State>);

#[derive(Default)]
struct State {
    rings: u64,
    wakers: Slab<Option<Waker>>,
}

/// A task's place among the wakers, given up on drop.
struct Seat<'a>(&'a Bell, usize);

impl Drop for Seat<'_> {
    fn drop(&mut self) {
        let waker = self.0.0.lock().map(|mut state| state.wakers.remove(self.1));
        drop(waker);
    }
}

/// One task's panic must not leave the others asleep.
pub(crate) fn wake_all(wakers: Vec<Waker>) {
    for waker in wakers {
        let _ = catch_unwind(AssertUnwindSafe(|| waker.wake()));
    }
}

impl Bell {
    pub fn rings(&self) -> u64 {
        self.0.lock().map_or(0, |state| state.rings)
    }

    pub fn ring(&self) {
        let wakers = self.0.lock().map(|mut state| {
            state.rings += 1;
            state.wakers.iter_mut().filter_map(|(_, waker)| waker.take()).collect()
        });
        wake_all(wakers.unwrap_or_default());
    }

    /// Ends once it has rung more than `rings` times.
    pub async fn after(&self, rings: u64) -> Result {
        let seat = Seat(self, self.0.lock()?.wakers.insert(None));
        let look = |waker: &mut Option<Waker>| -> Result<bool> {
            let mut state = self.0.lock()?;
            std::mem::swap(&mut state.wakers[seat.1], waker);
            Ok(state.rings != rings)
        };
        poll_fn(|context| match look(&mut Some(context.waker().clone())) {
            Ok(false) => Poll::Pending,
            looked => Poll::Ready(looked.map(drop)),
        })
        .await
    }
}
