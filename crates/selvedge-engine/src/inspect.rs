//! Answering `selvedge why` and `selvedge top`.
//!
//! Nothing is kept up to date for them. When one calls, the service thread takes each endpoint's lock in
//! turn and reads what is there, for a time that does not grow with the queues.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use selvedge_inspect::{Endpoint, Mpi, Snapshot, Totals};
use selvedge_process::clock::{cpu_time, rough_nanos};
use selvedge_process::responder::Responder;
use selvedge_process::service::{Client, TICK};
use selvedge_process::{Lock, PerProcess, reserve};

use crate::Name;

/// How many entries of a queue are read, and how many different ones are shown.
pub(crate) const SCANNED: usize = 4096;
const SHOWN: usize = 32;
const MOST_ENDPOINTS: usize = 16_384;
/// How long endpoints that stay locked are tried again.
const PATIENCE: Duration = Duration::from_millis(200);

/// Counts equal items together, and keeps those that come first.
pub(crate) fn tally<T: PartialEq>(items: impl Iterator<Item = T>) -> Vec<(T, u64)> {
    let mut groups: Vec<(T, u64)> = Vec::new();
    for item in items.take(SCANNED) {
        match groups.iter().position(|group| group.0 == item) {
            Some(at) => groups[at].1 += 1,
            None if groups.len() < SHOWN => groups.push((item, 1)),
            None => {}
        }
    }
    groups
}

/// What is seen of one endpoint.
#[derive(Default)]
pub(crate) struct View {
    pub endpoint: Endpoint,
    pub totals: Totals,
    /// In rough nanoseconds.
    pub quiet: Option<u64>,
}

pub(crate) trait Inspect: Send + Sync {
    /// Fills in `view`, or returns false if the endpoint is locked.
    fn inspect(&self, view: &mut View) -> bool;
}

struct Entry {
    endpoint: Weak<dyn Inspect>,
    name: Name,
    mpi: Option<Mpi>,
}

#[derive(Default)]
struct Directory {
    entries: BTreeMap<u64, Entry>,
    last_serial: u64,
    /// Those of the endpoints that have closed.
    retired: Totals,
    /// Present while there is an entry, if it could be opened.
    responder: Option<Responder>,
    /// Since when callers have waited for a locked endpoint.
    asked: Option<Instant>,
}

struct Inspector {
    directory: Lock<Directory>,
    failures: AtomicU64,
    /// By both clocks, which gives the rough one's rate.
    started: (Instant, u64),
}

static INSPECTOR: PerProcess<Arc<Inspector>> = PerProcess::new();

pub(crate) fn count_failure() {
    INSPECTOR.get().inspect(|inspector| _ = inspector.failures.fetch_add(1, Relaxed));
}

/// An endpoint's entry. The last one to be dropped closes the socket, so drop it with no endpoint locked.
pub(crate) struct Listing {
    inspector: &'static Inspector,
    serial: u64,
}

impl Listing {
    pub fn new(endpoint: Weak<dyn Inspect>, name: &Name, mpi: Option<Mpi>) -> Self {
        let inspector = INSPECTOR.get_or_init(|| {
            let (directory, failures) = Default::default();
            Arc::new(Inspector { directory, failures, started: (Instant::now(), rough_nanos()) })
        });
        let Ok(mut directory) = inspector.directory.lock() else {
            return Self { inspector, serial: 0 };
        };
        directory.last_serial += 1;
        let serial = directory.last_serial;
        directory.entries.insert(serial, Entry { endpoint, name: name.clone(), mpi });
        let opened = directory.responder.take().map_or_else(|| listen(inspector), Ok);
        let failure = opened.map(|responder| directory.responder = Some(responder));
        drop(directory);
        if let Err(error) = failure {
            log::info!("`selvedge why` and `selvedge top` cannot see this process: {error}");
        }
        Self { inspector, serial }
    }

    /// The endpoint is about to close, and its counts are to outlive it.
    pub fn retire(&mut self, totals: &Totals) {
        if let Ok(mut directory) = self.inspector.directory.lock() {
            directory.entries.remove(&self.serial);
            directory.retired.add(totals);
        }
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        let Ok(mut directory) = self.inspector.directory.lock() else { return };
        let Directory { entries, responder, .. } = &mut *directory;
        entries.remove(&self.serial);
        let unused = responder.take_if(|_| entries.is_empty());
        drop(directory);
        drop(unused);
    }
}

fn listen(inspector: &Arc<Inspector>) -> std::io::Result<Responder> {
    let user = rustix::process::geteuid().as_raw();
    let nonce = u64::from_ne_bytes(selvedge_process::random()?);
    let name = selvedge_inspect::socket_name(user, std::process::id(), nonce);
    Responder::open(&name, Arc::downgrade(inspector) as _)
}

impl Directory {
    /// What is known of each endpoint without its lock.
    fn outlines(&self) -> Vec<(Weak<dyn Inspect>, View)> {
        let outline = |(&serial, Entry { endpoint, name, mpi }): (&u64, &Entry)| {
            let shown =
                Endpoint { serial, name: name.to_string(), mpi: *mpi, ..Default::default() };
            (endpoint.clone(), View { endpoint: shown, ..View::default() })
        };
        self.entries.iter().take(MOST_ENDPOINTS).map(outline).collect()
    }
}

impl Inspector {
    fn snapshot(&self, directory: &Directory, views: impl Iterator<Item = View>) -> Snapshot {
        let uptime = self.started.0.elapsed();
        let rough_uptime = rough_nanos().saturating_sub(self.started.1).max(1);
        let millis = |rough: u64| uptime.as_millis() * u128::from(rough) / u128::from(rough_uptime);
        let mut snapshot = Snapshot {
            uptime_us: uptime.as_micros() as u64,
            cpu_us: cpu_time().as_micros() as u64,
            failures: self.failures.load(Relaxed),
            totals: directory.retired.clone(),
            endpoints: Vec::new(),
            is_partial: directory.entries.len() > MOST_ENDPOINTS,
        };
        // One that has closed meanwhile is in the totals already.
        for view in views.filter(|view| directory.entries.contains_key(&view.endpoint.serial)) {
            snapshot.totals.add(&view.totals);
            snapshot.is_partial |= view.endpoint.is_locked;
            let quiet_ms = view.quiet.map(|rough| millis(rough.min(rough_uptime)) as u64);
            snapshot.endpoints.push(Endpoint { quiet_ms, ..view.endpoint });
        }
        snapshot
    }
}

impl Client for Inspector {
    fn on_ready(&self, _: bool) -> Option<Duration> {
        let Some(mut directory) = self.directory.lock_soon() else { return Some(TICK) };
        let responder = directory.responder.as_mut()?;
        if !responder.accept() {
            return responder.flush();
        }
        if reserve::is_short() {
            responder.answer(Vec::new());
            return responder.flush();
        }
        let asked = directory.asked.take().unwrap_or_else(Instant::now);
        let mut views = directory.outlines();
        drop(directory);
        for (endpoint, view) in &mut views {
            view.endpoint.is_locked = endpoint.upgrade().is_some_and(|it| !it.inspect(view));
        }
        let Some(mut directory) = self.directory.lock_soon() else { return Some(TICK) };
        if views.iter().any(|(_, view)| view.endpoint.is_locked) && asked.elapsed() < PATIENCE {
            directory.asked = directory.responder.as_ref().map(|_| asked);
            return Some(4 * TICK);
        }
        let answer = self.snapshot(&directory, views.into_iter().map(|(_, view)| view)).encode();
        let responder = directory.responder.as_mut()?;
        responder.answer(answer);
        responder.flush()
    }
}
