//! Closing an endpoint without blocking.

use std::ops::ControlFlow;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use selvedge_engine as engine;
use selvedge_process::Lock;
use selvedge_process::service::{Client, Registration};

use crate::bell::Bell;
use crate::endpoint::Inner;
use crate::error::During;
use crate::{Endpoint, Result};

/// A close, which the waking thread carries on whatever becomes of its future.
#[derive(Default)]
struct Closer {
    work: Lock<Option<Work>>,
    outcome: OnceLock<engine::Result>,
    bell: Bell,
}

struct Work {
    endpoint: Inner,
    closing: engine::Closing,
    /// A loss from before the close that the program has not heard of.
    untold: engine::Result,
    registration: Registration,
    /// Keeps the closer alive until this is taken out of it.
    _closer: Arc<Closer>,
}

impl Closer {
    /// Gives the result, unless the waking thread has taken over.
    fn start(self: &Arc<Self>, endpoint: Inner) -> engine::Result<Option<engine::Result>> {
        endpoint.tracker.progress();
        let untold = endpoint.tracker.tell_loss();
        // Without the thread, blocking is better than losing what was injected.
        let registration = Registration::for_tasks(Arc::downgrade(self) as _);
        endpoint.tracker.stop();
        let Ok(registration) = registration else {
            return Ok(Some(endpoint.engine.close().and(untold)));
        };
        let mut closing = endpoint.engine.begin_close()?;
        if let ControlFlow::Break(result) = endpoint.engine.continue_close(&mut closing) {
            return Ok(Some(result.and(untold)));
        }
        let work = Work { endpoint, closing, untold, registration, _closer: self.clone() };
        self.work.lock()?.insert(work).registration.summon();
        Ok(None)
    }
}

impl Client for Closer {
    fn on_ready(&self, _: bool) -> Option<Duration> {
        let mut slot = self.work.lock().ok()?;
        let Work { endpoint, closing, untold, .. } = slot.as_mut()?;
        let result = match endpoint.engine.continue_close(closing) {
            ControlFlow::Continue(pause) => return Some(pause),
            ControlFlow::Break(result) => result.and(*untold),
        };
        let work = slot.take();
        drop(slot);
        drop(work);
        let _ = self.outcome.set(result);
        self.bell.ring();
        None
    }
}

impl Endpoint {
    /// Drops this clone, and never blocks. If it is the last, the future ends once what was injected has left
    /// and the endpoint has closed, and fails as [`Endpoint::flush`] does.
    ///
    /// The closing goes on whether or not the future is awaited.
    pub fn close(self) -> impl Future<Output = Result<()>> + Send + use<> {
        let closer = Arc::new(Closer::default());
        let started = Arc::into_inner(self.0).map_or(Ok(Some(Ok(()))), |last| closer.start(last));
        async move {
            if let Some(result) = started.during("close")? {
                return result.during("close");
            }
            closer
                .bell
                .after(0)
                .await
                .and_then(|()| closer.outcome.get().copied().unwrap_or(Ok(())))
                .during("close")
        }
    }

    /// Drops this clone. If it is the last, the endpoint closes at once, and what was injected and has not
    /// left is lost. It is for a peer that is to be evicted.
    pub fn abort(self) {
        if let Some(last) = Arc::into_inner(self.0) {
            last.tracker.stop();
            last.engine.abort();
        }
    }
}
