//! A network inside one thread, whose every delay, refusal and failure comes from a seed.

mod connect;
mod lanes;
mod state;

use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use fastrand::Rng;
pub use lanes::Simulated;
use selvedge_protocol::Name;
pub use selvedge_protocol::handshake::Refusal;
use selvedge_protocol::handshake::{Handshakes, Identity, TCP};
use selvedge_protocol::rails::{IpNet, Rail, Rails};
use state::{Host, Lane, State};

use crate::stripe::Stripes;
use crate::{LaneId, LaneLimits};

/// Every host and lane.
#[derive(Clone)]
pub struct World(Arc<Mutex<State>>);

impl World {
    /// The seed also picks the lanes' capacity and limits. One in four gives lanes like shared memory,
    /// which deliver at once and never reset. The others have one, two or three rails, on which a host has the
    /// addresses in its name.
    pub fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let limits = LaneLimits {
            name: "simulated",
            eager_limit: 4096 << random.usize(..9),
            eager_if_room: if seed.is_multiple_of(3) { 256 << 10 } else { 0 },
            direct_from: [1000, 32 << 10, usize::MAX][random.usize(..3)],
            delivers_at_once: seed.is_multiple_of(4),
            copies_in_order: random.bool(),
            needs_grants: false,
            is_stock: false,
        };
        let capacity = 2048 << random.usize(..10);
        Self(Arc::new(Mutex::new(State {
            random,
            hosts: Vec::new(),
            limits,
            capacity,
            rails: vec![true; [1, 1, 2, 3][seed as usize % 4]],
            carried_in_stripes: 0,
            now: Instant::now(),
            handshake_time: Instant::now(),
            carried: 0,
            cut_at: None,
            resumptions: 0,
            broken_handshakes: 0,
            refusals: Vec::new(),
            waiting: None,
        })))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Starts a host. Hosts are numbered in the order in which they start.
    pub fn host(&self, name: Name) -> Simulated {
        self.host_with_key(name, &[])
    }

    /// The same for one whose peers must have this key.
    pub fn host_with_key(&self, name: Name, key: &[u8]) -> Simulated {
        let mut state = self.state();
        let rail = |address: SocketAddr| Rail {
            address: IpNet::new_assert(address.ip(), 24),
            ..Rail::default()
        };
        let usable = name.address().into_iter().chain(name.spares()).take(state.rails.len());
        let rails = Rails { usable: usable.map(rail).collect(), ..Rails::default() };
        let handshakes = Some(Handshakes::new(Identity {
            name: name.clone(),
            instance: state.random.u64(..),
            key: key.into(),
            transports: ["device", TCP][state.random.usize(..2)..].into(),
            twins: None,
            peer_timeout: Duration::from_secs(60),
            listens: true,
            rails: rails.clone(),
            is_firewalled: false,
        }));
        state.hosts.push(Host {
            name,
            alive: true,
            panics: false,
            client: None,
            lanes: Vec::new(),
            handshakes,
            rails,
            stripes: Stripes::default(),
            holding: Default::default(),
        });
        Simulated::new(self.clone(), state.hosts.len() - 1)
    }

    /// Resets a host's connections. Often only one end is told. Most handshakes are spared, since a dial
    /// gives up after a few breaks.
    pub fn reset(&self, host: usize) {
        let mut state = self.state();
        for lane in 0..state.hosts[host].lanes.len() as LaneId {
            if state.random.usize(..4) == 0
                || state.lane((host, lane)).is_some_and(|it| !it.is_opening)
            {
                state.reset((host, lane));
            }
        }
    }

    /// Has a rail fail, unless it is the last that works, or brings one back. Nobody is told.
    pub fn switch_a_rail(&self) {
        let mut state = self.state();
        let count = state.rails.len();
        let rail = state.random.usize(..count);
        state.rails[rail] = !state.rails[rail] || state.rails.iter().filter(|&&it| it).count() == 1;
    }

    /// Brings back every rail.
    pub fn restore_rails(&self) {
        self.state().rails.fill(true);
    }

    /// The rail of each lane that a host has up, apart from stripes.
    pub fn rails_in_use(&self, host: usize) -> Vec<usize> {
        let state = self.state();
        let lanes = state.hosts[host].lanes.iter().flatten();
        lanes.filter(|lane| lane.up && !lane.is_stripe).map(|lane| lane.rail).collect()
    }

    /// How many bytes have arrived on stripes.
    pub fn carried_in_stripes(&self) -> usize {
        self.state().carried_in_stripes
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

    /// How many lanes' first handshakes have been cut by a reset.
    pub fn broken_handshakes(&self) -> usize {
        self.state().broken_handshakes
    }

    /// Every refusal that a handshake has sent.
    pub fn refusals(&self) -> Vec<Refusal> {
        self.state().refusals.clone()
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

    /// Lets every handshake end, and puts bytes on every lane into `host` as if its peers had sent them.
    pub fn forge(&self, host: usize, bytes: &[u8]) {
        let mut state = self.state();
        while state.hosts.iter().any(|host| host.alive && host.is_connecting()) {
            state.advance_handshakes(host);
        }
        state.hosts[host].lanes.iter_mut().flatten().for_each(|lane| lane.input.extend(bytes));
    }

    /// Whether no handshake, byte, copy or failure is on its way.
    pub fn is_quiet(&self) -> bool {
        let state = self.state();
        let is_quiet = |host: &Host| {
            !host.is_connecting()
                && !host.stripes.is_active()
                && host.lanes.iter().flatten().all(Lane::is_quiet)
        };
        state.hosts.iter().filter(|host| host.alive).all(is_quiet)
    }
}
