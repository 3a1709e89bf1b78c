//! Atomics on GPU memory, which the CPU reads, changes and writes back.
//!
//! A process's go one at a time, in order. Whoever asks about one moves along those before it, so none
//! depends on another endpoint's being polled.

use std::io;
use std::sync::{Arc, OnceLock};
use std::task::{Poll, ready};

use selvedge_memory::{Buffer, Target};
use selvedge_process::locked;

use crate::runtime::Runtime;
use crate::staging::await_end;
use crate::{Download, Landing, Store};

type Change = Box<dyn FnOnce(&mut [u8]) + Send>;
/// The bytes as they were, or `None` after a failure.
type Outcome = OnceLock<Option<Vec<u8>>>;

enum Stage {
    Fetching(Download),
    Storing(Store),
}

pub struct Job {
    stage: Stage,
    buffer: Buffer,
    change: Option<Change>,
    old: Vec<u8>,
    new: Vec<u8>,
    outcome: Arc<Outcome>,
}

impl Job {
    /// Says whether it has succeeded, once it has ended.
    fn advance(&mut self) -> Poll<bool> {
        loop {
            self.stage = match &mut self.stage {
                Stage::Fetching(download) => {
                    ready!(download.poll(&self.buffer));
                    let Some(old) = download.bytes() else { return Poll::Ready(false) };
                    Target::from(&mut self.old[..]).copy_from(old);
                    self.new.clone_from(&self.old);
                    self.change.take().into_iter().for_each(|change| change(&mut self.new));
                    if self.new == self.old {
                        return Poll::Ready(true);
                    }
                    Stage::Storing(Store::default())
                }
                Stage::Storing(store) => return store.poll(&self.buffer, self.new[..].into()),
            };
        }
    }
}

/// One that is under way. Dropping it waits for its end, unless a [`Landing`] lasts.
pub struct Update(Arc<Claim>);

struct Claim(Arc<Outcome>);

impl Update {
    /// Has `change` work on a host copy of `buffer`, and what it has changed written back.
    pub fn start(
        buffer: &Buffer,
        change: impl FnOnce(&mut [u8]) + Send + 'static,
    ) -> io::Result<Self> {
        let (runtime, outcome) = (Runtime::current()?, Arc::<Outcome>::default());
        locked(&runtime.updates).push_back(Job {
            stage: Stage::Fetching(Download::default()),
            // SAFETY: the job has ended before the result has been dropped.
            buffer: unsafe { buffer.duplicate() },
            change: Some(Box::new(change)),
            old: vec![0; buffer.len()],
            new: Vec::new(),
            outcome: outcome.clone(),
        });
        Ok(Self(Arc::new(Claim(outcome))))
    }

    /// The bytes as they were, or `None` if it has failed.
    pub fn poll(&self) -> Poll<Option<&[u8]>> {
        self.0.poll()
    }

    /// The rest of it, unless it has ended.
    pub fn landing(&self) -> Option<Landing> {
        let claim = self.poll().is_pending().then(|| self.0.clone())?;
        Some(Landing::new(move || claim.poll().is_ready()))
    }
}

impl Claim {
    fn poll(&self) -> Poll<Option<&[u8]>> {
        let Ok(runtime) = Runtime::current() else { return Poll::Ready(None) };
        let mut jobs = locked(&runtime.updates);
        while let Some(job) = jobs.front_mut().filter(|_| self.0.get().is_none()) {
            let has_succeeded = ready!(job.advance());
            let _ = job.outcome.set(has_succeeded.then(|| std::mem::take(&mut job.old)));
            jobs.pop_front();
        }
        Poll::Ready(self.0.get().and_then(Option::as_deref))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        await_end(|| self.poll());
    }
}
