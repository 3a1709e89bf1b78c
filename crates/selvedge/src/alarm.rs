//! A bell that the waking thread rings when a socket is ready, or a time has come.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use selvedge_engine::Result;
use selvedge_process::service::{Client, Registration};
use selvedge_process::{Descriptor, Lock};

use crate::bell::Bell;

#[derive(Default)]
pub(crate) struct Alarm {
    bell: Bell,
    state: Lock<State>,
}

#[derive(Default)]
struct State {
    registration: Option<Registration>,
    due: Option<Instant>,
}

impl Alarm {
    pub fn new() -> Result<Arc<Self>> {
        let alarm = Arc::new(Self::default());
        let registration = Registration::for_tasks(Arc::downgrade(&alarm) as _)?;
        alarm.state.lock()?.registration = Some(registration);
        Ok(alarm)
    }

    fn with_registration<R>(&self, work: impl FnOnce(&Registration) -> R) -> Option<R> {
        self.state.lock().ok()?.registration.as_ref().map(work)
    }

    /// Has it ring whenever `socket` gets input or connects. Asking twice is harmless.
    pub fn watch(&self, socket: &Descriptor) -> io::Result<()> {
        match self.with_registration(|registration| registration.watch(socket)) {
            Some(Err(error)) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
            _ => Ok(()),
        }
    }

    pub fn unwatch(&self, socket: &Descriptor) {
        self.with_registration(|registration| registration.unwatch(socket));
    }

    /// It wakes no task itself, so any lock may be held.
    pub fn ring_within(&self, time: Duration) {
        let (Ok(mut state), due) = (self.state.lock(), Instant::now() + time) else { return };
        if state.due.is_none_or(|earlier| due < earlier) {
            state.due = Some(due);
            state.registration.iter().for_each(Registration::summon);
        }
    }

    pub fn rings(&self) -> u64 {
        self.bell.rings()
    }

    /// Ends once it has rung more than `rings` times, which it does within `timeout`.
    pub async fn wait(&self, rings: u64, timeout: Option<Duration>) -> Result {
        timeout.inspect(|&time| self.ring_within(time));
        self.bell.after(rings).await
    }
}

impl Client for Alarm {
    fn on_ready(&self, is_ready: bool) -> Option<Duration> {
        let (mut state, now) = (self.state.lock().ok()?, Instant::now());
        let is_due = state.due.take_if(|due| *due <= now).is_some();
        let left = state.due.map(|due| due - now);
        drop(state);
        if is_ready || is_due {
            self.bell.ring();
        }
        left
    }
}

impl std::fmt::Debug for Alarm {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Alarm")
    }
}
