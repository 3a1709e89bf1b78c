//! Blocking, and the thread that wakes futures.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use selvedge_engine::{Error, Result};

use super::{Key, Receipt, Tracker};

/// No result tells of a peer's having caught up, so refused operations are retried this often.
const RETRY: Duration = Duration::from_micros(200);
/// Polls before a wait with no timeout starts to sleep.
const SPINS: u32 = 256;

impl Tracker {
    /// Blocks until an operation has ended, even if the thread cannot sleep.
    #[inline(never)]
    pub fn wait(&self, key: Key) -> Result<Receipt> {
        let mut spins = SPINS;
        loop {
            if let Some(result) = self.poll(key, None) {
                return result;
            }
            if spins > 0 {
                spins -= 1;
            } else if self.pause(Some(key), None).is_err() {
                std::thread::sleep(RETRY);
            }
        }
    }

    /// Waits a little for a peer that has refused something, after `refusals` of them.
    pub fn back_off(&self, refusals: u32) {
        self.progress();
        if refusals > SPINS {
            std::thread::sleep(RETRY);
        }
    }

    /// Blocks until there may be news for the operation `key`, or for any.
    pub fn pause(&self, key: Option<Key>, timeout: Option<Duration>) -> Result {
        let retrying = self.is_retrying();
        let timeout = timeout.into_iter().chain(retrying.then_some(RETRY)).min();
        let done = || {
            key.is_some_and(|key| self.has_news(key))
                || self.stopped.load(SeqCst)
                || self.is_retrying() != retrying
        };
        match self.queue.wait_unless(timeout, done) {
            Err(Error::TimedOut | Error::Interrupted) => Ok(()),
            waited => waited,
        }
    }

    /// Futures need someone to sleep on the network for them, whatever executor they run on.
    pub fn ensure_reactor(self: &Arc<Self>) -> Result {
        if !self.has_reactor.load(Relaxed) && !self.has_reactor.swap(true, SeqCst) {
            let tracker = self.clone();
            selvedge_process::service::spawn("selvedge-wake", move || {
                while !tracker.stopped.load(SeqCst) {
                    let turn = || {
                        if tracker.pause(None, None).is_err() {
                            std::thread::sleep(RETRY);
                        }
                        tracker.progress();
                    };
                    // A panic has failed the operations in flight, and their tasks are still to be woken.
                    let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(turn));
                }
            })
            .inspect_err(|_| self.has_reactor.store(false, SeqCst))?;
        }
        Ok(())
    }

    /// Ends the reactor. The endpoint closes next.
    pub fn stop(&self) {
        self.stopped.store(true, SeqCst);
        if self.has_reactor.load(SeqCst) {
            let _ = self.queue.signal();
        }
    }
}
