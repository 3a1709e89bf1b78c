//! An operation in flight, which owns its buffer.

use std::future::Future;
use std::mem::ManuallyDrop;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use selvedge_engine::{self as engine, Buffer};

use crate::error::During;
use crate::tracker::{Failed, Key, Outcome, Receipt};
use crate::{Endpoint, Error, Result};

/// What only a receive or a probe does with its value.
pub(crate) struct Receiving<T> {
    /// Takes in the result.
    pub finish: fn(&mut T, Receipt),
    /// Gives the buffer, on the terms of `Lend::lend`. A probe has none.
    pub lend: Option<unsafe fn(*mut T) -> Buffer>,
}

/// An operation that has been started, and that gives a `T` when it ends.
///
/// Poll it with [`Pending::is_done`], block with [`Pending::wait`], or `.await` it. It may be dropped at
/// any moment, as `select!` does. A receive is then cancelled, and a message that had matched it goes to
/// the next receive that accepts it. Anything else runs to its end unseen.
#[must_use = "an operation that is dropped gives no result, and a receive is cancelled"]
pub struct Pending<'a, T: Send + 'static> {
    endpoint: &'a Endpoint,
    action: &'static str,
    /// Its key, or why it has none.
    state: engine::Result<Key>,
    value: Option<T>,
    /// Where a fetched value lands or an array stays, since `value` moves with this handle.
    landing: Vec<T>,
    receiving: Option<&'static Receiving<T>>,
}

impl<'a, T: Send + 'static> Pending<'a, T> {
    #[inline(always)]
    pub(crate) fn new(
        endpoint: &'a Endpoint,
        action: &'static str,
        state: engine::Result<Key>,
        value: T,
    ) -> Self {
        Self { endpoint, action, state, value: Some(value), landing: Vec::new(), receiving: None }
    }

    /// Has `start` lend out `value`, which is first moved to the heap if its bytes `are_inline`.
    #[inline(always)]
    pub(crate) fn lending(
        endpoint: &'a Endpoint,
        action: &'static str,
        (mut value, are_inline): (T, bool),
        start: impl FnOnce(*mut T) -> engine::Result<Key>,
    ) -> Self {
        if are_inline {
            let mut landing = vec![value];
            let state = start(landing.as_mut_ptr());
            return Self { endpoint, action, state, value: None, landing, receiving: None };
        }
        let state = start(&raw mut value);
        Self::new(endpoint, action, state, value)
    }

    #[inline(always)]
    pub(crate) fn receiving(mut self, receiving: &'static Receiving<T>) -> Self {
        self.receiving = Some(receiving);
        self
    }

    pub(crate) fn fetching(mut self, landing: Vec<T>) -> Self {
        self.landing = landing;
        self
    }

    #[inline(always)]
    fn end(&mut self, result: Outcome) -> Result<T> {
        let (mut landing, value) = (std::mem::take(&mut self.landing), self.value.take());
        let had_started = std::mem::replace(&mut self.state, Err(engine::Error::State)).is_ok();
        if had_started && matches!(result, Err(Failed { cause: engine::Error::Reentered, .. })) {
            // The result could not be looked at, so the operation may still be running.
            std::mem::forget((landing, value));
            return Err(engine::Error::Reentered).during(self.action);
        }
        let receipt = result.map_err(|failed| Error::of_operation(self.action, failed))?;
        let mut value = landing.pop().or(value).ok_or(engine::Error::State).during(self.action)?;
        self.receiving.inspect(|receiving| (receiving.finish)(&mut value, receipt));
        Ok(value)
    }

    /// Makes progress, and says whether [`Pending::wait`] would now return at once.
    pub fn is_done(&mut self) -> bool {
        self.state.map_or(true, |key| self.endpoint.0.tracker.is_done(key))
    }

    /// Blocks until it ends. The thread spins for some microseconds, then sleeps.
    #[inline(always)]
    pub fn wait(self) -> Result<T> {
        // With nothing to drop on a panic, the handle can stay in registers. Its buffer would be leaked.
        let mut this = ManuallyDrop::new(self);
        let result =
            this.state.map_err(Failed::from).and_then(|key| this.endpoint.0.tracker.wait(key));
        this.end(result)
    }

    /// Blocks for at most `timeout`, and says whether it has ended.
    pub fn wait_for(&mut self, timeout: Duration) -> Result<bool> {
        let deadline = Instant::now().checked_add(timeout);
        while let (false, Ok(key)) = (self.is_done(), self.state) {
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            if left == Some(Duration::ZERO) {
                return Ok(false);
            }
            self.endpoint.0.tracker.pause(Some(key), left).during(self.action)?;
        }
        Ok(true)
    }

    /// Asks for a receive or a probe to end with [`crate::ErrorKind::Cancelled`]. If a message has matched it
    /// already it ends as usual. Other operations go on.
    pub fn cancel(&mut self) {
        if let (Ok(key), Some(_)) = (self.state, self.receiving) {
            let _ = self.endpoint.0.tracker.receiver.cancel(key);
        }
    }

    #[inline(never)]
    fn leave(&mut self, key: Key) {
        let mut holding = Box::new((self.value.take(), std::mem::take(&mut self.landing)));
        let tracker = &self.endpoint.0.tracker;
        let Some(lend) = self.receiving.and_then(|receiving| receiving.lend) else {
            self.cancel();
            return tracker.orphan(key, holding);
        };
        let (value, landing) = &mut *holding;
        // SAFETY: the value is in one of the two, and the tracker keeps both for as long as it uses the view.
        let view = unsafe { lend(value.as_mut().map_or(landing.as_mut_ptr(), std::ptr::from_mut)) };
        tracker.give_up(key, holding, view);
    }
}

impl<T: Send + Unpin + 'static> Future for Pending<'_, T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        let (tracker, waker) = (&self.endpoint.0.tracker, Some(context.waker()));
        match self
            .state
            .map_or_else(|error| Some(Err(error.into())), |key| tracker.poll(key, waker))
        {
            Some(result) => Poll::Ready(self.end(result)),
            None => {
                tracker.ensure_reactor().during("start a thread")?;
                Poll::Pending
            }
        }
    }
}

impl<T: Send + 'static> Drop for Pending<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Ok(key) = self.state {
            self.leave(key);
        }
    }
}
