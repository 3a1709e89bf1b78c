//! Releasing on a thread of its own. The driver frees and closes memory only once every running kernel has
//! ended, and one of those may be waiting for the very thread that lets go.

use std::collections::VecDeque;
use std::ops::Deref;
use std::sync::{Condvar, Mutex};

use selvedge_process::{PerProcess, locked};

#[derive(Default)]
struct Backlog {
    values: VecDeque<Box<dyn Send>>,
    has_thread: bool,
}

fn backlog() -> &'static (Mutex<Backlog>, Condvar) {
    static BACKLOG: PerProcess<(Mutex<Backlog>, Condvar)> = PerProcess::new();
    BACKLOG.get_or_init(Default::default)
}

fn release_all() {
    let (backlog, emptied) = backlog();
    let next = || {
        let mut backlog = locked(backlog);
        let value = backlog.values.pop_front();
        backlog.has_thread = value.is_some();
        value
    };
    std::iter::from_fn(next).for_each(drop);
    emptied.notify_all();
}

/// Whether anything has yet to be released.
pub fn is_behind() -> bool {
    let backlog = locked(&backlog().0);
    backlog.has_thread || !backlog.values.is_empty()
}

/// Waits until nothing has, and does the work itself if no thread could be started.
pub fn finish() {
    let (backlog, emptied) = backlog();
    if let Ok(mut backlog) = emptied.wait_while(locked(backlog), |it| it.has_thread) {
        backlog.has_thread = true;
        drop(backlog);
        release_all();
    }
}

/// A value that is dropped on that thread.
pub struct Deferred<T: Send + 'static>(Option<T>);

impl<T: Send> Deferred<T> {
    pub fn new(value: T) -> Self {
        Self(Some(value))
    }
}

impl<T: Send> Deref for Deferred<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("it is taken only on drop")
    }
}

impl<T: Send> Drop for Deferred<T> {
    fn drop(&mut self) {
        let mut backlog = locked(&backlog().0);
        backlog.values.push_back(Box::new(self.0.take()));
        backlog.has_thread = backlog.has_thread
            || selvedge_process::service::spawn("selvedge-free", release_all).is_ok();
    }
}
