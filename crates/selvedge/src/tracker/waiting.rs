//! Blocking, and waking futures.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use selvedge_engine::{Error, Result};
use selvedge_process::service::{Client, Registration};

use super::{Key, Outcome, Tracker};

/// No result tells of a peer's having caught up, so refused operations are retried this often.
const RETRY: Duration = Duration::from_micros(200);
const SLOWEST_RETRY: Duration = Duration::from_millis(25);
/// Polls before a wait with no timeout starts to sleep.
const SPINS: u32 = 256;

/// How long a task's operation rests, once it has been refused for so long. A server may have many stalled peers.
pub(crate) fn retry_pause(refused_for: Duration) -> Duration {
    (refused_for / 8).clamp(RETRY, SLOWEST_RETRY)
}

impl Tracker {
    /// Blocks until an operation has ended, even if the thread cannot sleep.
    #[inline(never)]
    pub fn wait(&self, key: Key) -> Outcome {
        let mut spins = SPINS;
        loop {
            if let Some(receipt) = self.progress_for(Some(key)) {
                return Ok(receipt);
            }
            // Looking at every spin would make each longer, and so an arrival be seen later.
            if spins.is_multiple_of(8)
                && let Some(result) = self.collect(key, None)
            {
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
        self.pause_unless(timeout, || key.is_some_and(|key| self.has_news(key)))
    }

    /// Blocks until there may be news, unless there `is_news` already.
    pub fn pause_unless(&self, timeout: Option<Duration>, is_news: impl Fn() -> bool) -> Result {
        let retrying = self.is_retrying();
        let timeout = timeout.into_iter().chain(retrying.then_some(RETRY)).min();
        let done = || is_news() || self.is_retrying() != retrying;
        match self.queue.wait_unless(timeout, done) {
            Err(Error::TimedOut | Error::Interrupted) => Ok(()),
            waited => waited,
        }
    }

    /// Futures need someone to sleep on the network for them, whatever executor they run on.
    pub fn ensure_reactor(self: &Arc<Self>) -> Result {
        if !self.has_reactor.load(Relaxed) && !self.has_reactor.swap(true, SeqCst) {
            let registration = Registration::for_tasks(Arc::downgrade(self) as _);
            let added = registration.map_err(Error::from).and_then(|it| self.queue.add_client(it));
            added.inspect_err(|_| self.has_reactor.store(false, SeqCst))?;
        }
        Ok(())
    }

    /// Ends the callbacks. The endpoint closes next.
    pub fn stop(&self) {
        self.queue.dismiss_client();
    }

    /// Makes progress for the tasks that wait, and says how soon to do so again unasked.
    fn serve(&self, stalled_for: Duration) -> Option<Duration> {
        self.progress();
        // That may have brought the credit for what is deferred.
        self.retry();
        match self.queue.try_wait() {
            Err(Error::Again) => Some(Duration::ZERO),
            Ok(()) if !self.is_retrying() => None,
            _ => Some(retry_pause(stalled_for)),
        }
    }
}

impl Client for Tracker {
    fn on_ready(&self, _: bool) -> Option<Duration> {
        *self.stalled.lock().ok()? = None;
        self.serve(Duration::ZERO)
    }

    fn on_timer(&self) -> Option<Duration> {
        let stalled_for = self.stalled.lock().ok()?.get_or_insert_with(Instant::now).elapsed();
        self.serve(stalled_for)
    }
}
