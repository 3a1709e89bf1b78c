//! Releasing on a thread of its own. It takes long, and may wait for a kernel that waits for the thread that lets go.

use std::ops::Deref;

use selvedge_process::PerProcess;

use crate::backlog::Backlog;

/// What has yet to be released.
pub fn backlog() -> &'static Backlog {
    static BACKLOG: PerProcess<Backlog> = PerProcess::new();
    BACKLOG.get_or_init(Backlog::default)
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
        let value = self.0.take();
        backlog().add("selvedge-free", || drop(value));
    }
}
