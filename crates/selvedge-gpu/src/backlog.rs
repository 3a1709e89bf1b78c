//! Work that may block, done in order on a thread that lasts while there is any.

use std::collections::VecDeque;
use std::sync::{Condvar, Mutex};

use selvedge_process::locked;

type Job = Box<dyn FnOnce() + Send>;

#[derive(Default)]
struct State {
    jobs: VecDeque<Job>,
    has_thread: bool,
}

#[derive(Default)]
pub struct Backlog {
    state: Mutex<State>,
    emptied: Condvar,
}

impl Backlog {
    /// Adds a job, and says whether a thread, of this `name`, will do it.
    pub fn add(&'static self, name: &str, job: impl FnOnce() + Send + 'static) -> bool {
        let mut state = locked(&self.state);
        state.jobs.push_back(Box::new(job));
        state.has_thread =
            state.has_thread || selvedge_process::service::spawn(name, || self.run()).is_ok();
        state.has_thread
    }

    fn run(&self) {
        let next = || {
            let mut state = locked(&self.state);
            let job = state.jobs.pop_front();
            state.has_thread = job.is_some();
            job
        };
        std::iter::from_fn(next).for_each(|job| job());
        self.emptied.notify_all();
    }

    pub fn is_behind(&self) -> bool {
        let state = locked(&self.state);
        state.has_thread || !state.jobs.is_empty()
    }

    /// Waits until it is not, and does the work itself if no thread could be started.
    pub fn finish(&self) {
        if let Ok(mut state) = self.emptied.wait_while(locked(&self.state), |it| it.has_thread) {
            state.has_thread = true;
            drop(state);
            self.run();
        }
    }
}
