//! A thread that answers other processes, and lets go of idle or freed memory, whatever the program is doing.
//!
//! It cannot be the service thread, which takes endpoints' locks: an endpoint waits for its answers.

use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Condvar, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use selvedge_process::{Descriptor, locked};

use crate::runtime::Runtime;
use crate::share::Link;

/// How often cached registrations that no region vouches for are checked.
const SWEEP: Duration = Duration::from_secs(1);

/// Whether the thread is running, and its end.
type Life = Arc<(Mutex<bool>, Condvar)>;

pub struct Keeper {
    runtime: Weak<Runtime>,
    links: Mutex<Vec<Arc<Link>>>,
    bell: OnceLock<Descriptor>,
    life: Life,
    is_stopping: AtomicBool,
    sweeps: AtomicBool,
}

impl Keeper {
    pub fn new(runtime: Weak<Runtime>) -> Self {
        let (links, bell, life, is_stopping, sweeps) = Default::default();
        Self { runtime, links, bell, life, is_stopping, sweeps }
    }

    fn start(&self) -> io::Result<()> {
        let mut is_running = locked(&self.life.0);
        if !*is_running {
            let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
            let _ = self.bell.set(Descriptor::open(|| eventfd(0, flags))?);
            let runtime = self.runtime.upgrade().ok_or(io::ErrorKind::NotFound)?;
            let life = self.life.clone();
            selvedge_process::service::spawn("selvedge-gpu", move || {
                let (_ending, runtime) = (Ending(life), runtime);
                runtime.keeper.run(&runtime);
            })?;
            *is_running = true;
        }
        Ok(())
    }

    /// Has it look at everything again.
    pub fn wake(&self) {
        self.bell.get().inspect(|bell| _ = rustix::io::write(bell, &1_u64.to_ne_bytes()));
    }

    /// Has it serve a link until that is over.
    pub fn add(&self, link: Arc<Link>) -> io::Result<()> {
        self.start()?;
        locked(&self.links).push(link);
        self.wake();
        Ok(())
    }

    pub fn links(&self) -> Vec<Arc<Link>> {
        locked(&self.links).clone()
    }

    /// Something has been cached for memory that may be freed without our hearing of it.
    pub fn expect_frees(&self) {
        if !self.sweeps.load(SeqCst) && !self.sweeps.swap(true, SeqCst) && self.start().is_ok() {
            self.wake();
        }
    }

    /// Ends the thread, which has let go of the runtime when this returns.
    pub fn stop(&self) {
        self.is_stopping.store(true, SeqCst);
        self.wake();
        drop(self.life.1.wait_while(locked(&self.life.0), |is_running| *is_running));
    }

    fn run(&self, runtime: &Runtime) {
        let mut swept = Instant::now();
        while let Some(bell) = self.bell.get() {
            let _ = rustix::io::read(bell, &mut [0; 8]);
            if self.is_stopping.load(SeqCst) {
                break;
            }
            if swept.elapsed() >= SWEEP && self.sweeps.swap(false, SeqCst) {
                self.sweeps.fetch_or(runtime.sweep(), SeqCst);
                swept = Instant::now();
            }
            let links = self.links();
            let turns = links.iter().filter_map(|link| link.tend(runtime));
            let timeout = turns.chain(self.sweeps.load(SeqCst).then_some(SWEEP)).min();
            drop(links);
            locked(&self.links).retain(|link| !link.is_over());
            let links = self.links();
            let mut files: Vec<_> = links.iter().filter_map(|link| link.awaited()).collect();
            files.push(PollFd::new(bell, PollFlags::IN));
            let _ = poll(&mut files, timeout.and_then(|it| it.try_into().ok()).as_ref());
        }
    }
}

/// Tells of the thread's end, however that comes.
struct Ending(Life);

impl Drop for Ending {
    fn drop(&mut self) {
        *locked(&self.0.0) = false;
        self.0.1.notify_all();
    }
}
