//! What two looks at one host show. A list holds only objects, each of which becomes one line of JSON.

use std::collections::{BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr};
use std::time::{SystemTime, UNIX_EPOCH};

use selvedge_inspect::{
    self as seen, Departure, Message, Mpi, Operation, Phase, Queues, Rail, Receive, Snapshot,
    Traffic,
};
use selvedge_process::launcher::{self, Placement};
use serde::{Deserialize, Serialize};

use super::ask::{Look, Sighting};
use super::procfs::{self, TcpSocket};

/// A process that uses more CPU time than this for each poll is computing between them.
const CPU_US_A_POLL: u64 = 200;
const MOST_SOCKETS: usize = 64;

#[derive(Clone, Serialize, Deserialize)]
pub struct Host {
    pub host: String,
    pub unix_time_ms: u64,
    pub addresses: Vec<Address>,
    /// Every TCP port that anything listens on, if `knows_ports`.
    pub ports: Vec<Port>,
    pub knows_ports: bool,
    pub processes: Vec<Process>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Address {
    pub ip: IpAddr,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Port {
    pub port: u16,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Socket {
    pub address: SocketAddr,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Connection {
    pub local: SocketAddr,
    pub remote: SocketAddr,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum State {
    /// It has sent, received or posted something between the looks.
    Moving,
    /// It polls or sleeps in the library, and nothing comes.
    Waiting,
    /// It does something else.
    Away,
    /// By a signal, or by a debugger.
    Stopped,
    Traced,
    #[default]
    Silent,
    OtherVersion,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Process {
    pub pid: u32,
    /// Tells apart two copies of the library in one process.
    pub socket: String,
    pub command: String,
    pub rank: Option<u32>,
    pub ranks: Option<u32>,
    pub job: String,
    /// MPICH has been told to use libfabric within a host too.
    pub is_nolocal: bool,
    pub state: State,
    pub interval_ms: u64,
    /// Its totals lack some endpoints.
    pub is_partial: bool,
    pub failures: u64,
    pub resumes: u64,
    pub lost_peers: u64,
    pub transports: Vec<Transport>,
    pub rails: Vec<RailUse>,
    pub endpoints: Vec<Endpoint>,
    /// Our ends of its TCP sockets, if it cannot tell its endpoints itself.
    pub sockets: Vec<Socket>,
    /// Those that had no answer at either look.
    pub unanswered: Vec<Connection>,
}

/// [`Traffic`], in a second.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Rates {
    pub sent: f64,
    pub received: f64,
    pub bytes: f64,
    pub accesses: f64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Transport {
    pub name: String,
    pub traffic: Traffic,
    pub rates: Rates,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct RailUse {
    #[serde(flatten)]
    pub rail: Rail,
    pub rate_out: f64,
    pub rate_in: f64,
}

/// [`seen::Endpoint`] says what the fields mean.
#[derive(Clone, Serialize, Deserialize)]
pub struct Endpoint {
    pub name: String,
    pub mpi: Option<Mpi>,
    pub is_closing: bool,
    pub quiet_ms: Option<u64>,
    pub queues: Queues,
    pub peers: Vec<Peer>,
    pub departures: Vec<Departure>,
    pub receives: Vec<Receive>,
    pub messages: Vec<Message>,
    pub operations: Vec<Operation>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Peer {
    #[serde(flatten)]
    pub seen: seen::Peer,
    pub rates: Rates,
    /// It had no connection at either look.
    pub is_cut_off: bool,
}

impl Peer {
    /// Whether anything waits on it.
    pub fn is_notable(&self) -> bool {
        let seen::Peer { phase, queued, in_flight, lacks_credit, is_held_back, .. } = self.seen;
        phase != Phase::Open || queued > 0 || in_flight > 0 || lacks_credit || is_held_back
    }
}

impl std::ops::AddAssign for Rates {
    fn add_assign(&mut self, other: Self) {
        self.sent += other.sent;
        self.received += other.received;
        self.bytes += other.bytes;
        self.accesses += other.accesses;
    }
}

/// The time between two snapshots of a process.
#[derive(Clone, Copy)]
struct Interval {
    micros: u64,
}

impl Interval {
    fn rate(self, before: u64, now: u64) -> f64 {
        if self.micros == 0 {
            return 0.0;
        }
        (now.saturating_sub(before) as f64 * 1e7 / self.micros as f64).round() / 10.0
    }

    fn rates(self, before: Option<Traffic>, now: Traffic) -> Rates {
        let before = before.unwrap_or_default();
        Rates {
            sent: self.rate(before.sent, now.sent),
            received: self.rate(before.received, now.received),
            bytes: self.rate(before.bytes, now.bytes),
            accesses: self.rate(before.accesses, now.accesses),
        }
    }
}

type Endpoints<'a> = HashMap<u64, &'a seen::Endpoint>;

fn state_between(before: &Snapshot, earlier: &Endpoints<'_>, now: &Snapshot) -> State {
    let (mut polls, mut is_blocked) = (0, false);
    for endpoint in &now.endpoints {
        let Some(earlier) = earlier.get(&endpoint.serial) else { return State::Moving };
        if endpoint.is_locked || earlier.is_locked {
            return State::Silent;
        }
        let has_posted = endpoint.queues.posted != earlier.queues.posted;
        if endpoint.activity != earlier.activity || endpoint.transfers > 0 || has_posted {
            return State::Moving;
        }
        polls += u64::from(endpoint.polls.wrapping_sub(earlier.polls));
        is_blocked |= endpoint.is_awaited || endpoint.is_closing;
    }
    let is_polling = now.cpu_us.saturating_sub(before.cpu_us) < polls * CPU_US_A_POLL;
    if is_blocked || is_polling { State::Waiting } else { State::Away }
}

impl Endpoint {
    fn between(before: Option<&seen::Endpoint>, now: &seen::Endpoint, interval: Interval) -> Self {
        let earlier = before.into_iter().flat_map(|endpoint| &endpoint.peers);
        let earlier: HashMap<_, _> = earlier.map(|peer| (&peer.name, peer)).collect();
        let peer = |now: &seen::Peer| {
            let before = earlier.get(&now.name);
            Peer {
                seen: now.clone(),
                rates: interval.rates(before.map(|peer| peer.traffic), now.traffic),
                is_cut_off: now.phase != Phase::Open
                    && before.is_some_and(|it| it.phase == now.phase),
            }
        };
        Self {
            name: now.name.clone(),
            mpi: now.mpi,
            is_closing: now.is_closing,
            quiet_ms: now.quiet_ms,
            queues: now.queues,
            peers: now.peers.iter().map(peer).collect(),
            departures: now.departures.clone(),
            receives: now.receives.clone(),
            messages: now.messages.clone(),
            operations: now.operations.clone(),
        }
    }
}

impl Process {
    fn identify(Sighting { listener, pid, command, .. }: &Sighting) -> Self {
        let environment = procfs::environment(*pid);
        let placement = Placement::from_variables(|name| environment.get(name).cloned());
        let is_on = |name: &str| {
            environment
                .get(name)
                .is_some_and(|it| ["1", "yes", "true", "on"].contains(&&*it.to_lowercase()))
        };
        Self {
            pid: *pid,
            socket: listener.name.clone(),
            command: command.clone(),
            rank: placement.as_ref().map(|it| it.rank),
            ranks: placement.as_ref().and_then(|it| it.size),
            job: placement.map(|it| it.job).unwrap_or_default(),
            is_nolocal: is_on("MPIR_CVAR_NOLOCAL") || is_on("MPIR_CVAR_NO_LOCAL"),
            ..Self::default()
        }
    }

    fn compare(&mut self, before: &Snapshot, now: &Snapshot) {
        let micros = now.uptime_us.saturating_sub(before.uptime_us);
        let earlier: Endpoints<'_> = before.endpoints.iter().map(|it| (it.serial, it)).collect();
        // What a locked endpoint left out of the first totals would look like a burst.
        let interval = Interval { micros: if before.is_partial { 0 } else { micros } };
        self.state = if micros == 0 { State::Moving } else { state_between(before, &earlier, now) };
        (self.interval_ms, self.is_partial) = (micros / 1000, now.is_partial);
        (self.failures, self.resumes) = (now.failures, now.totals.resumes);
        self.lost_peers = now.totals.lost_peers;
        for seen::Transport { name, traffic } in &now.totals.transports {
            let before = before.totals.transports.iter().find(|it| it.name == *name);
            let rates = interval.rates(before.map(|it| it.traffic), *traffic);
            self.transports.push(Transport { name: name.clone(), traffic: *traffic, rates });
        }
        for rail in &now.totals.rails {
            let before = before.totals.rails.iter().find(|it| it.name == rail.name).unwrap_or(rail);
            let rate_out = interval.rate(before.bytes_out, rail.bytes_out);
            let rate_in = interval.rate(before.bytes_in, rail.bytes_in);
            self.rails.push(RailUse { rail: rail.clone(), rate_out, rate_in });
        }
        let endpoint =
            |it: &seen::Endpoint| Endpoint::between(earlier.get(&it.serial).copied(), it, interval);
        self.endpoints = now.endpoints.iter().map(endpoint).collect();
    }

    /// Notes what the host's TCP sockets say of it. `unanswered` are those that were so at the first look.
    fn find_sockets(&mut self, all: &[TcpSocket], unanswered: &[&TcpSocket]) {
        let is_mute = self.endpoints.is_empty();
        if !is_mute && unanswered.is_empty() {
            return;
        }
        let inodes = procfs::sockets_of(self.pid);
        let is_its = |socket: &&TcpSocket| inodes.contains(&socket.inode);
        if is_mute {
            let ends =
                BTreeSet::from_iter(all.iter().filter(is_its).map(|it| (!it.listens, it.local)));
            self.sockets
                .extend(ends.into_iter().take(MOST_SOCKETS).map(|(_, address)| Socket { address }));
        }
        // A dial that tries several rails in turn has a new socket for each.
        let ports = BTreeSet::from_iter(unanswered.iter().map(|socket| socket.remote.port()));
        let lasting = all.iter().filter(|it| it.is_unanswered && ports.contains(&it.remote.port()));
        self.unanswered.extend(
            lasting
                .filter(is_its)
                .take(MOST_SOCKETS)
                .map(|it| Connection { local: it.local, remote: it.remote }),
        );
    }

    /// Whether Open MPI matches its messages itself. On the tagged path the btl may still serve windows.
    pub fn uses_ob1(&self) -> bool {
        self.uses(Mpi::OpenMpiBtl) && !self.uses(Mpi::OpenMpiTagged)
    }

    pub fn uses(&self, mpi: Mpi) -> bool {
        self.endpoints.iter().any(|endpoint| endpoint.mpi == Some(mpi))
    }

    pub fn queues(&self) -> Queues {
        let mut all = Queues::default();
        self.endpoints.iter().for_each(|endpoint| all += endpoint.queues);
        all
    }
}

impl Host {
    pub fn between(first: &Look, second: &Look) -> Self {
        let earlier: HashMap<_, _> =
            first.sightings.iter().map(|it| (&it.listener.name, it)).collect();
        let unanswered = Vec::from_iter(first.tcp.iter().flatten().filter(|it| it.is_unanswered));
        let tcp = second.tcp.as_deref().unwrap_or_default();
        let process = |now: &Sighting| {
            let mut process = Process::identify(now);
            match (earlier.get(&now.listener.name).map(|it| &it.answer), &now.answer) {
                (Some(Ok(before)), Ok(now)) => process.compare(before, now),
                (_, Ok(now)) => process.compare(now, now),
                // A tracer stops its process at each system call, so one look proves nothing.
                (Some(Ok(_)), Err(State::Traced)) => process.state = State::Silent,
                (_, Err(state)) => process.state = *state,
            }
            process.find_sockets(tcp, &unanswered);
            process
        };
        let mut processes: Vec<_> = second.sightings.iter().map(process).collect();
        processes.sort_by_cached_key(|it| (it.job.clone(), it.rank, it.pid));
        let interfaces = selvedge_discovery::interfaces().unwrap_or_default();
        let addresses = BTreeSet::from_iter(interfaces.iter().map(|it| it.address.ip()));
        let ports =
            BTreeSet::from_iter(tcp.iter().filter(|it| it.listens).map(|it| it.local.port()));
        Self {
            host: launcher::host(),
            unix_time_ms: SystemTime::now()
                .duration_since(UNIX_EPOCH)
                .map_or(0, |it| it.as_millis() as u64),
            addresses: addresses.into_iter().map(|ip| Address { ip }).collect(),
            ports: ports.into_iter().map(|port| Port { port }).collect(),
            knows_ports: second.tcp.is_some(),
            processes,
        }
    }

    pub fn is_same_as(&self, other: &Self) -> bool {
        self.host == other.host && self.addresses == other.addresses
    }

    /// Leaves each endpoint its notable peers, and `others` more.
    pub fn prune_peers(&mut self, others: usize) {
        for endpoint in self.processes.iter_mut().flat_map(|process| &mut process.endpoints) {
            let mut room = 0..others;
            endpoint.peers.retain(|peer| peer.is_notable() || room.next().is_some());
        }
    }
}
