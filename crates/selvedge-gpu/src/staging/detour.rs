//! A copy that could not be started, for lack of pinned memory or after a failure. A thread of its own makes it
//! by whichever way works, and does the waiting.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};
use std::task::Poll;

use selvedge_memory::Buffer;
use selvedge_process::PerProcess;

use crate::backlog::Backlog;
use crate::transfer::{load, store};

/// Dropping it waits for its end.
pub(super) struct Detour(Arc<OnceLock<Option<Vec<u8>>>>);

impl Detour {
    pub fn load(buffer: &Buffer) -> Self {
        Self::start(buffer, |buffer| {
            let mut bytes = vec![0; buffer.len()];
            load(buffer, 0, bytes.as_mut_slice().into()).ok().map(|_| bytes)
        })
    }

    pub fn store(buffer: &Buffer, bytes: Vec<u8>) -> Self {
        Self::start(buffer, move |buffer| {
            store(buffer, 0, bytes[..].into()).ok().map(|_| Vec::new())
        })
    }

    fn start(
        buffer: &Buffer,
        copy: impl FnOnce(&Buffer) -> Option<Vec<u8>> + Send + 'static,
    ) -> Self {
        static BACKLOG: PerProcess<Backlog> = PerProcess::new();
        let (backlog, detour) = (BACKLOG.get_or_init(Backlog::default), Self(Arc::default()));
        // SAFETY: the copy has ended before the result has been dropped.
        let (buffer, outcome) = (unsafe { buffer.duplicate() }, detour.0.clone());
        let job = move || {
            _ = outcome.set(catch_unwind(AssertUnwindSafe(|| copy(&buffer))).unwrap_or(None))
        };
        if !backlog.add("selvedge-copy", job) {
            backlog.finish();
        }
        detour
    }

    /// The bytes that it has loaded, or `None` after a failure.
    pub fn poll(&self) -> Poll<Option<&[u8]>> {
        self.0.get().map_or(Poll::Pending, |bytes| Poll::Ready(bytes.as_deref()))
    }

    /// What says whether it has ended.
    pub fn watch(&self) -> impl Fn() -> bool + use<> {
        let outcome = self.0.clone();
        move || outcome.get().is_some()
    }
}

impl Drop for Detour {
    fn drop(&mut self) {
        super::await_end(|| self.poll());
    }
}
