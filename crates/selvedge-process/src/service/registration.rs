//! What a client can ask of a service thread.

use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, EventData, EventFlags};

use super::files::Files;
use super::registry::{DEFERRED, Entry, REQUESTED, Request, SUMMONED, WITHDRAWN};
use super::{Client, SERVICE, Service, TICK, WAKER};
use crate::clock::rough_nanos;
use crate::locked;

/// A client's place with the service thread, given up on drop.
pub struct Registration {
    service: &'static Service,
    files: Arc<Files>,
    token: u64,
    request: Arc<Request>,
}

impl Registration {
    /// Starts the thread if this process has none yet. Keep the registration inside a [`crate::Lock`],
    /// which stops a forked child from using or dropping it.
    pub fn new(client: Weak<dyn Client>) -> io::Result<Self> {
        Self::with(SERVICE.get_or_init(Service::default), client)
    }

    /// The same, with the thread that wakes tasks. Its clients are not told of an exit.
    pub fn for_tasks(client: Weak<dyn Client>) -> io::Result<Self> {
        Self::with(
            WAKER.get_or_init(|| Service { wakes_tasks: true, ..Service::default() }),
            client,
        )
    }

    fn with(service: &'static Service, client: Weak<dyn Client>) -> io::Result<Self> {
        let registry = &mut *locked(&service.registry);
        let (files, request) = (service.start(registry)?, Arc::<Request>::default());
        registry.last_token += 1;
        registry
            .by_token
            .insert(registry.last_token, Entry { client, request: request.clone(), due: None });
        // So that asking never allocates.
        registry.asking.reserve(registry.by_token.len());
        Ok(Self { service, files, token: registry.last_token, request })
    }

    /// Asks for a callback within a [`TICK`].
    #[inline]
    pub fn request(&self) {
        self.ask(REQUESTED);
    }

    /// Asks for one callback, and starts no ticks: those of hundreds of processes would fill a host.
    pub fn summon(&self) {
        self.ask(SUMMONED);
    }

    #[inline]
    fn ask(&self, how: u8) {
        if self.request.how.load(Relaxed) != how {
            self.request.how.store(how, SeqCst);
            if !self.request.is_listed.load(SeqCst) {
                self.join_list();
            }
        }
    }

    #[cold]
    fn join_list(&self) {
        if !self.request.is_listed.swap(true, SeqCst) {
            locked(&self.service.registry).asking.push(self.token);
            if !self.service.ticking.swap(true, SeqCst) {
                self.files.wake();
            }
        }
    }

    /// Asks for a callback within a [`TICK`] of the last such call. A client that keeps making them, or that does
    /// the work itself, only has the alarm put off about once a tick, which costs its core less than waking the thread would.
    #[inline]
    pub fn defer(&self) {
        let Request { how, is_listed, deferred_at } = &*self.request;
        if how.load(Relaxed) > DEFERRED {
            return;
        }
        how.store(DEFERRED, SeqCst);
        let age = rough_nanos().wrapping_sub(deferred_at.load(Relaxed));
        if !is_listed.load(SeqCst) || age > TICK.as_nanos() as u64 / 8 * 7 {
            self.set_alarm();
        }
    }

    #[cold]
    fn set_alarm(&self) {
        self.request.deferred_at.store(rough_nanos(), Relaxed);
        let mut registry = locked(&self.service.registry);
        if !self.request.is_listed.swap(true, SeqCst) {
            registry.asking.push(self.token);
        }
        // Another client's callback is not put off.
        if registry.alarm.is_none() || registry.asking.len() == 1 {
            registry.alarm = Some(Instant::now() + TICK);
            registry.set_timer();
        }
    }

    /// Takes back what [`Registration::defer`] asked for, because the client has done the work itself.
    #[inline]
    pub fn withdraw(&self) {
        if self.request.how.load(Relaxed) == DEFERRED {
            self.request.how.store(WITHDRAWN, Relaxed);
        }
    }

    /// Changes the time that the client last gave to so long from now, without waking the thread. `delay` is called
    /// only if no callback is under way, and none begins before it returns.
    pub fn postpone(&self, delay: impl FnOnce() -> Option<Duration>) {
        if let Ok(mut registry) = self.service.registry.try_lock()
            && self.service.rounds.load(SeqCst).is_multiple_of(2)
            && let Some(delay) = delay()
        {
            registry.set_due(self.token, Some(Instant::now() + delay));
            registry.set_timer();
        }
    }

    /// Asks for a callback whenever `fd` gets input or finishes connecting.
    pub fn watch(&self, fd: impl AsFd) -> io::Result<()> {
        self.watch_for(fd, EventFlags::IN | EventFlags::OUT)
    }

    /// Asks for a callback whenever `fd` gets input. [`Registration::watch`] would also wake the
    /// thread each time that the other end of a Unix socket reads.
    pub fn watch_for_input(&self, fd: impl AsFd) -> io::Result<()> {
        self.watch_for(fd, EventFlags::IN)
    }

    /// Asks for a callback when the other end of `socket` closes.
    pub fn watch_for_hang_up(&self, socket: impl AsFd) -> io::Result<()> {
        self.watch_for(socket, EventFlags::RDHUP)
    }

    /// Asks for callbacks for as long as `fd` is readable.
    pub fn watch_while_readable(&self, fd: impl AsFd) -> io::Result<()> {
        Ok(epoll::add(&self.files.epoll, fd, EventData::new_u64(self.token), EventFlags::IN)?)
    }

    fn watch_for(&self, fd: impl AsFd, edges: EventFlags) -> io::Result<()> {
        let token = EventData::new_u64(self.token);
        Ok(epoll::add(&self.files.epoll, fd, token, edges | EventFlags::ET)?)
    }

    /// Ends a watch.
    pub fn unwatch(&self, fd: impl AsFd) {
        let _ = epoll::delete(&self.files.epoll, fd);
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let mut registry = locked(&self.service.registry);
        registry.set_due(self.token, None);
        registry.by_token.remove(&self.token);
        if registry.by_token.is_empty() {
            registry.close();
            drop(registry);
            // The files must be closed when this returns, and the thread may be asleep on them.
            self.files.wake();
            self.service.thread.wait_while_it_runs(|| Arc::strong_count(&self.files) == 1);
        }
    }
}
