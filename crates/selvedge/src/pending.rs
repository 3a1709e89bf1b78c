//! An operation in flight, which owns its buffer.

use std::future::Future;
use std::mem::ManuallyDrop;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use selvedge_engine as engine;

use crate::error::During;
use crate::tracker::Receipt;
use crate::{Endpoint, Result};

/// What an operation gives back: it holds the buffer all along, and takes in the result at the end.
pub(crate) type Finish<T> = fn(&mut T, Receipt);

/// An operation that has been started, and that gives a `T` when it ends.
///
/// Poll it with [`Pending::is_done`], block with [`Pending::wait`], or `.await` it. If it is dropped, a
/// receive is cancelled and anything else runs to its end unseen.
#[must_use = "an operation that is dropped gives no result, and a receive is cancelled"]
pub struct Pending<'a, T: Send + 'static> {
    endpoint: &'a Endpoint,
    action: &'static str,
    state: State,
    value: Option<T>,
    /// Where a fetched value lands, since `value` moves with this handle.
    landing: Vec<T>,
    finish: Finish<T>,
    cancellable: bool,
}

#[derive(Clone, Copy)]
enum State {
    Running(usize),
    Ended(engine::Result),
}

impl<'a, T: Send + 'static> Pending<'a, T> {
    #[inline(always)]
    pub(crate) fn new(
        endpoint: &'a Endpoint,
        action: &'static str,
        started: engine::Result<usize>,
        value: T,
    ) -> Self {
        let state = started.map_or_else(|error| State::Ended(Err(error)), State::Running);
        let (value, landing) = (Some(value), Vec::new());
        Self { endpoint, action, state, value, landing, finish: |_, _| (), cancellable: false }
    }

    #[inline(always)]
    pub(crate) fn receiving(mut self, finish: Finish<T>) -> Self {
        (self.finish, self.cancellable) = (finish, true);
        self
    }

    pub(crate) fn fetching(mut self, landing: Vec<T>) -> Self {
        self.landing = landing;
        self
    }

    #[inline(always)]
    fn end(&mut self, result: engine::Result<Receipt>) {
        if let (Ok(receipt), Some(value)) = (result, &mut self.value) {
            (self.finish)(value, receipt);
        }
        self.state = State::Ended(result.map(drop));
    }

    #[inline(always)]
    fn advance(&mut self, waker: Option<&std::task::Waker>) -> bool {
        let State::Running(key) = self.state else { return true };
        self.endpoint.0.tracker.poll(key, waker).map(|result| self.end(result)).is_some()
    }

    #[inline(always)]
    fn result(&mut self) -> Result<T> {
        let State::Ended(result) = self.state else {
            return Err(engine::Error::State).during(self.action);
        };
        let value = self.landing.pop().or(self.value.take());
        result.and(value.ok_or(engine::Error::State)).during(self.action)
    }

    /// Makes progress, and says whether [`Pending::wait`] would now return at once.
    #[inline(always)]
    pub fn is_done(&mut self) -> bool {
        self.advance(None)
    }

    /// Blocks until it ends. The thread spins for some microseconds, then sleeps.
    #[inline(always)]
    pub fn wait(self) -> Result<T> {
        // With nothing to drop on a panic, the handle can stay in registers. Its buffer would be leaked.
        let mut this = ManuallyDrop::new(self);
        let result = match this.state {
            State::Running(key) => this.endpoint.0.tracker.wait(key).map(Some),
            State::Ended(result) => result.map(|()| None),
        };
        let value = std::mem::take(&mut this.landing).pop().or(this.value.take());
        let receipt = result.during(this.action)?;
        let mut value = value.ok_or(engine::Error::State).during(this.action)?;
        if let Some(receipt) = receipt {
            (this.finish)(&mut value, receipt);
        }
        Ok(value)
    }

    /// Blocks for at most `timeout`, and says whether it has ended.
    pub fn wait_for(&mut self, timeout: Duration) -> Result<bool> {
        let deadline = Instant::now().checked_add(timeout);
        while let (false, State::Running(key)) = (self.advance(None), self.state) {
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            if left == Some(Duration::ZERO) {
                return Ok(false);
            }
            self.endpoint.0.tracker.pause(Some(key), left).during(self.action)?;
        }
        Ok(true)
    }

    /// Asks for a receive to end with [`crate::ErrorKind::Cancelled`]. If a message has matched it
    /// already it ends as usual, so that waiting after this loses nothing. Other operations go on.
    pub fn cancel(&mut self) {
        if let (State::Running(key), true) = (self.state, self.cancellable) {
            let _ = self.endpoint.0.tracker.receiver.cancel(key);
        }
    }
}

impl<T: Send + Unpin + 'static> Future for Pending<'_, T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        if self.advance(Some(context.waker())) {
            return Poll::Ready(self.result());
        }
        self.endpoint.0.tracker.ensure_reactor().during("start a thread")?;
        Poll::Pending
    }
}

impl<T: Send + 'static> Drop for Pending<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        if let State::Running(key) = self.state {
            self.cancel();
            let holding = (self.value.take(), std::mem::take(&mut self.landing));
            self.endpoint.0.tracker.orphan(key, Box::new(holding));
        }
    }
}
