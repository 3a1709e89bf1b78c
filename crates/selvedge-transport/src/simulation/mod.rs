//! A network inside one thread, whose every delay, refusal and failure comes from a seed.

mod host;
mod state;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use fastrand::Rng;
pub use host::Simulated;
use selvedge_protocol::Name;
use state::{Host, Lane, State};

use crate::{LaneId, LaneLimits};

/// Every host and lane.
#[derive(Clone)]
pub struct World(Arc<Mutex<State>>);

impl World {
    /// The seed also picks the lanes' capacity and limits. One in four gives lanes like shared memory,
    /// which deliver at once and never reset.
    pub fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let limits = LaneLimits {
            name: "simulated",
            eager_limit: 4096 << random.usize(..9),
            direct_from: [1000, 32 << 10, usize::MAX][random.usize(..3)],
            delivers_at_once: seed.is_multiple_of(4),
            copies_in_order: random.bool(),
        };
        let capacity = 2048 << random.usize(..10);
        Self(Arc::new(Mutex::new(State {
            random,
            hosts: Vec::new(),
            limits,
            capacity,
            now: Instant::now(),
            sessions: 0,
            carried: 0,
            cut_at: None,
            resumptions: 0,
            waiting: None,
        })))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Starts a host. Hosts are numbered in the order in which they start.
    pub fn host(&self, name: Name) -> Simulated {
        let mut state = self.state();
        state.hosts.push(Host {
            name,
            alive: true,
            panics: false,
            client: None,
            lanes: Vec::new(),
        });
        Simulated::new(self.clone(), state.hosts.len() - 1)
    }

    /// Resets all of a host's connections. Often only one end is told.
    pub fn reset(&self, host: usize) {
        let mut state = self.state();
        (0..state.hosts[host].lanes.len() as LaneId).for_each(|lane| state.reset((host, lane)));
    }

    /// Resets the connection that carries the next byte after `count` have arrived in the whole world.
    pub fn cut_at(&self, count: usize) {
        self.state().cut_at = Some(count);
    }

    /// How many bytes have arrived.
    pub fn carried(&self) -> usize {
        self.state().carried
    }

    /// How many connections have replaced a broken one.
    pub fn resumptions(&self) -> usize {
        self.state().resumptions
    }

    /// How many lanes a host has.
    pub fn lanes(&self, host: usize) -> usize {
        self.state().hosts[host].lanes.iter().flatten().count()
    }

    /// Ends a host's process. What has not left it never will.
    pub fn kill(&self, host: usize) {
        let mut state = self.state();
        state.hosts[host].alive = false;
        (0..state.hosts[host].lanes.len() as LaneId).for_each(|lane| state.hang_up((host, lane)));
    }

    /// Has a host's next poll panic.
    pub fn sabotage(&self, host: usize) {
        self.state().hosts[host].panics = true;
    }

    /// Moves the clock on, and runs a host's service thread once.
    pub fn run_service(&self, host: usize, after: Duration) {
        let mut state = self.state();
        state.now += after;
        let client = state.hosts[host].client.as_ref().and_then(std::sync::Weak::upgrade);
        drop(state);
        client.inspect(|client| _ = client.on_ready(true));
    }

    /// Runs a call of `host`'s that waits for its peers, whose service threads run meanwhile.
    pub fn meanwhile<R>(&self, host: usize, call: impl FnOnce() -> R) -> R {
        self.state().waiting = Some(host);
        let result = call();
        self.state().waiting = None;
        result
    }

    /// Puts bytes on every lane into `host`, as if its peers had sent them.
    pub fn forge(&self, host: usize, bytes: &[u8]) {
        let mut state = self.state();
        state.hosts[host].lanes.iter_mut().flatten().for_each(|lane| lane.input.extend(bytes));
    }

    /// Whether no byte, copy or failure is on its way.
    pub fn is_quiet(&self) -> bool {
        let state = self.state();
        let alive = state.hosts.iter().filter(|host| host.alive);
        alive.flat_map(|host| &host.lanes).flatten().all(Lane::is_quiet)
    }
}
