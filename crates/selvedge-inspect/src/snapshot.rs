//! One process at one moment. Every list has a bound, and the counts beside them cover what is left out.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Snapshot {
    /// Since the process opened its first endpoint.
    pub uptime_us: u64,
    /// What all its threads have used.
    pub cpu_us: u64,
    /// Operations that ended in an error, other than by being cancelled.
    pub failures: u64,
    /// Of its open endpoints and its closed ones.
    pub totals: Totals,
    pub endpoints: Vec<Endpoint>,
    /// Some are not listed, and are missing from the totals.
    pub is_partial: bool,
}

/// Counts that only rise.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Totals {
    pub transports: Vec<Transport>,
    /// Empty on a host with one rail.
    pub rails: Vec<Rail>,
    /// Connections that broke, and were to be made again.
    pub resumes: u64,
    /// Peers that were given up or never reached. One that closed or died is not among them.
    pub lost_peers: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Transport {
    pub name: String,
    pub traffic: Traffic,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Traffic {
    pub sent: u64,
    pub received: u64,
    /// The payload of the messages sent.
    pub bytes: u64,
    /// Reads, writes and atomics started here.
    pub accesses: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Rail {
    pub name: String,
    pub bytes_out: u64,
    pub bytes_in: u64,
}

/// The code that opened an endpoint, which says what its tags mean.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Mpi {
    OpenMpiTagged,
    /// `ob1` over the `ofi` btl, which matches messages itself.
    OpenMpiBtl,
    Mpich,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Endpoint {
    /// Tells it from the process's others.
    pub serial: u64,
    pub name: String,
    pub mpi: Option<Mpi>,
    /// A call kept it locked, so nothing below is known.
    pub is_locked: bool,
    /// It waits for what was injected to leave.
    pub is_closing: bool,
    /// A thread is blocked on it.
    pub is_awaited: bool,
    /// A wrapping count of the program's polls.
    pub polls: u32,
    /// Changes whenever anything is sent, arrives or is posted.
    pub activity: u64,
    /// How long the program has polled or slept with nothing to show for it, if that is known.
    pub quiet_ms: Option<u64>,
    /// Payloads that are on their way in.
    pub transfers: u64,
    pub queues: Queues,
    pub peers: Vec<Peer>,
    /// The latest that have gone.
    pub departures: Vec<Departure>,
    /// The oldest of each queue, with equal ones counted together.
    pub receives: Vec<Receive>,
    pub messages: Vec<Message>,
    pub operations: Vec<Operation>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Queues {
    pub peers: u64,
    /// Receives that wait for a message.
    pub posted: u64,
    /// Messages that wait for a receive, and the bytes held for them.
    pub unexpected: u64,
    pub unexpected_bytes: u64,
    /// Sends and accesses that have not ended.
    pub operations: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Phase {
    #[default]
    Connecting,
    Open,
    Reconnecting,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Peer {
    pub name: String,
    pub transport: String,
    pub phase: Phase,
    pub traffic: Traffic,
    /// Our sends and accesses that wait for their turn, and those that are under way.
    pub queued: u64,
    pub in_flight: u64,
    /// It has given us no credit for the next message.
    pub lacks_credit: bool,
    /// We keep its credit back, for all the unexpected messages that we hold.
    pub is_held_back: bool,
    pub resumes: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Departure {
    pub name: String,
    pub reason: String,
    /// If not, the connection could not be made.
    pub was_connected: bool,
    /// It closed its endpoint or died, and nothing failed on the way to it.
    pub has_closed: bool,
    pub age_ms: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Receive {
    /// `None` accepts any sender.
    pub from: Option<String>,
    /// `None` for an untagged one.
    pub tag: Option<u64>,
    pub ignore: u64,
    pub count: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Message {
    pub from: String,
    pub tag: Option<u64>,
    pub count: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Operation {
    pub to: String,
    pub sort: Sort,
    pub tag: Option<u64>,
    pub count: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Sort {
    /// A send whose bytes stay here until a receive matches it.
    Rendezvous,
    Send,
    Access,
}

impl std::ops::AddAssign for Traffic {
    fn add_assign(&mut self, other: Self) {
        self.sent = self.sent.saturating_add(other.sent);
        self.received = self.received.saturating_add(other.received);
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.accesses = self.accesses.saturating_add(other.accesses);
    }
}

impl std::ops::AddAssign for Queues {
    fn add_assign(&mut self, other: Self) {
        self.peers = self.peers.saturating_add(other.peers);
        self.posted = self.posted.saturating_add(other.posted);
        self.unexpected = self.unexpected.saturating_add(other.unexpected);
        self.unexpected_bytes = self.unexpected_bytes.saturating_add(other.unexpected_bytes);
        self.operations = self.operations.saturating_add(other.operations);
    }
}

impl Totals {
    pub fn add_traffic(&mut self, name: &str, traffic: Traffic) {
        match self.transports.iter_mut().find(|it| it.name == name) {
            Some(known) => known.traffic += traffic,
            None => self.transports.push(Transport { name: name.into(), traffic }),
        }
    }

    pub fn add(&mut self, other: &Self) {
        other.transports.iter().for_each(|it| self.add_traffic(&it.name, it.traffic));
        for rail in &other.rails {
            match self.rails.iter_mut().find(|it| it.name == rail.name) {
                Some(known) => {
                    known.bytes_out += rail.bytes_out;
                    known.bytes_in += rail.bytes_in;
                }
                None => self.rails.push(rail.clone()),
            }
        }
        self.resumes += other.resumes;
        self.lost_peers += other.lost_peers;
    }
}
