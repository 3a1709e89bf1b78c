//! From the addresses in reports to processes, and what to call those.

use std::collections::{BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr};

use super::report::{Host, Process};

/// A process's place among all those of the reports.
pub type Id = usize;

/// Where an endpoint is. A loopback address and a local name mean something only on one host.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Place<'a> {
    Network(SocketAddr),
    Loopback(usize, SocketAddr),
    Local(usize, &'a str),
}

/// The address in an endpoint's name, spelt as every host would.
pub fn endpoint_address(name: &str) -> Option<SocketAddr> {
    let address: SocketAddr = name.parse().ok()?;
    Some((address.ip().to_canonical(), address.port()).into())
}

impl<'a> Place<'a> {
    fn of(host: usize, name: &'a str) -> Self {
        endpoint_address(name).map_or(Self::Local(host, name), |address| Self::at(host, address))
    }

    fn at(host: usize, address: SocketAddr) -> Self {
        if address.ip().is_loopback() {
            Self::Loopback(host, address)
        } else {
            Self::Network(address)
        }
    }
}

#[derive(Default)]
struct Job<'a> {
    members: Vec<Id>,
    ranks: BTreeSet<u32>,
    /// Peers of its MPI's endpoints that are in no report.
    strangers: BTreeSet<Place<'a>>,
}

pub struct Directory<'a> {
    hosts: &'a [Host],
    processes: Vec<(usize, &'a Process)>,
    places: HashMap<Place<'a>, Id>,
    host_by_ip: HashMap<IpAddr, usize>,
    jobs: HashMap<(&'a str, Option<u32>), Job<'a>>,
    /// How many processes have each rank.
    holders: HashMap<u32, usize>,
}

impl<'a> Directory<'a> {
    pub fn new(hosts: &'a [Host]) -> Self {
        let each = hosts.iter().enumerate();
        let processes =
            each.clone().flat_map(|(at, host)| host.processes.iter().map(move |it| (at, it)));
        let ips = each.flat_map(|(at, host)| host.addresses.iter().map(move |it| (it.ip, at)));
        let (places, jobs, holders) = Default::default();
        let mut this = Self {
            hosts,
            processes: processes.collect(),
            places,
            host_by_ip: ips.collect(),
            jobs,
            holders,
        };
        this.ids().for_each(|id| this.enter_places(id));
        this.ids().for_each(|id| this.enter_job(id));
        this
    }

    fn enter_places(&mut self, id: Id) {
        let (host, process) = self.processes[id];
        let named = process.endpoints.iter().map(|endpoint| Place::of(host, &endpoint.name));
        for place in named.chain(process.sockets.iter().map(|it| Place::at(host, it.address))) {
            match place {
                Place::Network(any) if any.ip().is_unspecified() => {
                    let ips = self.hosts[host].addresses.iter().map(|address| address.ip);
                    self.places
                        .extend(ips.map(|ip| (Place::at(host, (ip, any.port()).into()), id)));
                }
                place => _ = self.places.insert(place, id),
            }
        }
    }

    fn enter_job(&mut self, id: Id) {
        let (host, process) = self.processes[id];
        let Some(rank) = process.rank else { return };
        let of_mpi = process.endpoints.iter().filter(|endpoint| endpoint.mpi.is_some());
        let names = of_mpi.flat_map(|endpoint| {
            let asked = endpoint.receives.iter().filter_map(|receive| receive.from.as_ref());
            let gone = endpoint.departures.iter().map(|departure| &departure.name);
            endpoint.peers.iter().map(|peer| &peer.seen.name).chain(asked).chain(gone)
        });
        let strangers: Vec<_> = names.filter(|name| self.find(id, name).is_none()).collect();
        let job = self.jobs.entry((&process.job, process.ranks)).or_default();
        job.members.push(id);
        job.ranks.insert(rank);
        job.strangers.extend(strangers.into_iter().map(|name| Place::of(host, name)));
        *self.holders.entry(rank).or_default() += 1;
    }

    pub fn ids(&self) -> std::ops::Range<Id> {
        0..self.processes.len()
    }

    pub fn process(&self, id: Id) -> &'a Process {
        self.processes[id].1
    }

    pub fn host(&self, id: Id) -> &'a Host {
        &self.hosts[self.processes[id].0]
    }

    /// The process that `asker` knows by `name`.
    pub fn find(&self, asker: Id, name: &str) -> Option<Id> {
        let host = self.processes[asker].0;
        self.places.get(&Place::of(host, name)).copied().or_else(|| {
            // A process that cannot answer has its pid in the names that the `shm` provider made for it.
            let pid: u32 = name.strip_prefix("fi_shm://")?.split(':').next()?.parse().ok()?;
            let is_it = |&(at, it): &(usize, &Process)| {
                at == host && it.pid == pid && it.endpoints.is_empty()
            };
            self.processes.iter().position(is_it)
        })
    }

    /// The host that `name` is on, if that has reported.
    pub fn host_of(&self, asker: Id, name: &str) -> Option<&'a Host> {
        match Place::of(self.processes[asker].0, name) {
            Place::Network(address) => {
                self.host_by_ip.get(&address.ip()).map(|&at| &self.hosts[at])
            }
            _ => Some(self.host(asker)),
        }
    }

    /// Whether anything listens at `name`, if that is known.
    pub fn listens(&self, asker: Id, name: &str) -> Option<bool> {
        let (host, port) = (self.host_of(asker, name)?, endpoint_address(name)?.port());
        host.knows_ports.then(|| host.ports.iter().any(|it| it.port == port))
    }

    fn job(&self, id: Id) -> Option<&Job<'a>> {
        let process = self.process(id);
        self.jobs.get(&(process.job.as_str(), process.ranks)).filter(|_| process.rank.is_some())
    }

    /// The ranks of its job that are in the reports, if it is a rank.
    pub fn job_members(&self, id: Id) -> Option<&[Id]> {
        Some(&self.job(id)?.members)
    }

    /// How many ranks of its job are in no report, if that is known.
    pub fn missing_ranks(&self, id: Id) -> Option<usize> {
        Some((self.process(id).ranks? as usize).saturating_sub(self.job(id)?.ranks.len()))
    }

    /// As briefly as is unambiguous.
    pub fn title(&self, id: Id) -> String {
        let (process, host) = (self.process(id), &self.host(id).host);
        let place = if self.hosts.len() > 1 { format!(" on {host}") } else { String::new() };
        match process.rank {
            Some(rank) if self.holders.get(&rank) == Some(&1) => format!("rank {rank}{place}"),
            Some(rank) => format!("rank {rank} (pid {}){place}", process.pid),
            None => format!("{} (pid {}){place}", process.command, process.pid),
        }
    }

    /// With all that it takes to find the process.
    pub fn full_title(&self, id: Id) -> String {
        let (Process { rank, command, pid, .. }, host) = (self.process(id), &self.host(id).host);
        let who = rank.map_or(command.clone(), |rank| format!("rank {rank}"));
        format!("{who} (pid {pid} on {host})")
    }

    /// What to call the peer that `asker` knows by `name`.
    pub fn peer_title(&self, asker: Id, name: &str) -> String {
        if let Some(id) = self.find(asker, name) {
            return self.title(id);
        }
        // With one rank and one address unaccounted for, they are the same.
        let place = Place::of(self.processes[asker].0, name);
        let job = self
            .job(asker)
            .filter(|job| job.strangers.len() == 1 && job.strangers.contains(&place));
        let job = job.filter(|_| self.missing_ranks(asker) == Some(1));
        let rank = job.and_then(|job| (0..).find(|rank| !job.ranks.contains(rank)));
        let host = self.host_of(asker, name).filter(|_| self.hosts.len() > 1);
        let host = host.map(|it| format!(" on {}", it.host)).unwrap_or_default();
        match rank {
            Some(rank) => format!("rank {rank}{host} ({name})"),
            None => format!("the peer at {name}{host}"),
        }
    }
}
