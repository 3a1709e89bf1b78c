//! From reports to findings.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use selvedge_inspect::{Departure, Mpi};

use super::waits::{self, Need, Wait};
use super::{Finding, Kind, graph, wording};
use crate::look::report::{Connection, Endpoint, State};
use crate::look::{Directory, Id, endpoint_address};

/// The waits that are told of one process.
const MOST_WAITS: usize = 3;
/// A connection that failed longer ago than this is no news, unless something waits for that peer.
const RECENT_MS: u64 = 600_000;

/// What keeps a peer from ever serving a wait.
#[derive(Clone, Copy)]
enum Obstacle<'a> {
    Stopped(Id),
    /// With its departure, unless there was never a connection.
    Gone(Option<&'a Departure>),
    Refused(&'a Departure),
    /// Packets for it get no answer.
    Blocked,
}

/// For a process, the peer that has left most of its messages unread, and how many.
type Unread = HashMap<Id, (Id, u64)>;

struct Diagnosis<'a> {
    directory: &'a Directory<'a>,
    waits: Vec<Vec<Wait<'a>>>,
    findings: Vec<Finding>,
}

pub fn diagnose<'a>(directory: &'a Directory<'a>) -> Vec<Finding> {
    let waits_of = |id| match directory.process(id) {
        process if process.state == State::Waiting => waits::waits(process),
        _ => Vec::new(),
    };
    let waits = directory.ids().map(waits_of).collect();
    let mut diagnosis = Diagnosis { directory, waits, findings: Vec::new() };
    let is_obstructed = diagnosis.find_obstacles();
    let unread = diagnosis.unread();
    let is_released = diagnosis.released(is_obstructed, &unread);
    diagnosis.tell_waits(&is_released, &unread);
    diagnosis.tell_rings(&is_released);
    diagnosis.tell_limits();
    diagnosis.findings.sort_by_key(|finding| finding.kind);
    diagnosis.findings
}

impl<'a> Diagnosis<'a> {
    fn add(&mut self, kind: Kind, about: Option<Id>, text: String) {
        let process = about.map(|id| self.directory.process(id));
        self.findings.push(Finding {
            record: "findings",
            kind,
            is_cause: kind.is_cause(),
            host: about.map(|id| self.directory.host(id).host.clone()),
            pid: process.map(|process| process.pid),
            rank: process.and_then(|process| process.rank),
            text: selvedge_log::escaped(&text),
        });
    }

    fn is_stopped(&self, id: Id) -> bool {
        matches!(self.directory.process(id).state, State::Stopped | State::Traced)
    }

    fn obstacle(&self, id: Id, endpoint: &'a Endpoint, name: &str) -> Option<Obstacle<'a>> {
        let found = self.directory.find(id, name);
        if let Some(other) = found.filter(|&other| self.is_stopped(other)) {
            return Some(Obstacle::Stopped(other));
        }
        if let Some(peer) = endpoint.peers.iter().find(|peer| peer.seen.name == name) {
            let (theirs, ours) = (endpoint_address(name)?, endpoint_address(&endpoint.name)?);
            // A port is the same on every rail, and a caller's own port is not that of its name.
            let leads_to_it = |Connection { local, remote }: &Connection| {
                remote.port() == theirs.port()
                    || local.port() == ours.port() && remote.ip() == theirs.ip()
            };
            let is_unanswered = self.directory.process(id).unanswered.iter().any(leads_to_it);
            return (is_unanswered && peer.rates.received == 0.0).then_some(Obstacle::Blocked);
        }
        match endpoint.departures.iter().find(|departure| departure.name == name) {
            Some(departure) if !departure.has_closed => Some(Obstacle::Refused(departure)),
            _ if found.is_some() => None,
            departure => {
                let listens = self.directory.listens(id, name);
                (listens == Some(false) || departure.is_some() && listens.is_none())
                    .then_some(Obstacle::Gone(departure))
            }
        }
    }

    /// The peers whose trouble concerns a process, each with whether it is seen to wait for them.
    fn concerns(&self, id: Id) -> BTreeMap<&'a str, (&'a Endpoint, bool)> {
        let (process, mut concerns) = (self.directory.process(id), BTreeMap::new());
        let is_hidden =
            process.state == State::Waiting && waits::is_open_ended(process, &self.waits[id]);
        let lacks_rank = is_hidden && self.directory.missing_ranks(id) > Some(0);
        for endpoint in &process.endpoints {
            let peers =
                endpoint.peers.iter().filter(|it| it.is_cut_off || !process.unanswered.is_empty());
            let departures = endpoint.departures.iter().filter(|it| match it.has_closed {
                // Ranks close one after another at the end of every job.
                true => lacks_rank && endpoint.mpi.is_some() && it.age_ms > process.interval_ms,
                false => {
                    is_hidden
                        && it.age_ms < RECENT_MS
                        && (endpoint.mpi.is_some() || !it.was_connected)
                }
            });
            let names = peers.map(|it| &it.seen.name).chain(departures.map(|it| &it.name));
            concerns.extend(names.map(|name| (name.as_str(), (endpoint, false))));
        }
        let awaited =
            self.waits[id].iter().filter_map(|wait| Some((wait.peer?, (wait.endpoint, true))));
        concerns.extend(awaited);
        concerns
    }

    /// Tells of stopped, dead and unreachable peers, and says which processes are held up by one.
    fn find_obstacles(&mut self) -> Vec<bool> {
        let directory = self.directory;
        let mut is_obstructed = vec![false; self.waits.len()];
        let stopped = directory.ids().filter(|&id| self.is_stopped(id));
        let mut stopped: BTreeMap<Id, BTreeSet<Id>> =
            stopped.map(|id| (id, BTreeSet::new())).collect();
        let mut gone: BTreeMap<String, (Option<&Departure>, BTreeSet<Id>)> = BTreeMap::new();
        for id in directory.ids() {
            for (name, (endpoint, is_awaited)) in self.concerns(id) {
                let Some(obstacle) = self.obstacle(id, endpoint, name) else { continue };
                is_obstructed[id] = true;
                let waiter = is_awaited.then_some(id);
                match obstacle {
                    Obstacle::Stopped(other) => stopped.entry(other).or_default().extend(waiter),
                    Obstacle::Gone(departure) => {
                        let (known, waiters) =
                            gone.entry(directory.peer_title(id, name)).or_default();
                        *known = known.or(departure);
                        waiters.extend(waiter);
                    }
                    Obstacle::Refused(departure) => {
                        self.add(
                            Kind::Unreachable,
                            Some(id),
                            wording::refused(directory, id, departure),
                        );
                    }
                    Obstacle::Blocked => {
                        self.add(
                            Kind::Unreachable,
                            Some(id),
                            wording::blocked(directory, id, endpoint, name),
                        );
                    }
                }
            }
        }
        for (id, waiters) in stopped {
            self.add(Kind::Stopped, Some(id), wording::stopped(directory, id, &waiters));
        }
        for (title, (departure, waiters)) in gone {
            self.add(Kind::Gone, None, wording::gone(directory, &title, departure, &waiters));
        }
        is_obstructed
    }

    /// Whether each process can go on, or has its reason not to in an obstacle. A job is one more node, which
    /// waits for all its ranks.
    fn released(&self, mut is_free: Vec<bool>, unread: &Unread) -> Vec<bool> {
        let directory = self.directory;
        let mut edges = vec![Vec::new(); is_free.len()];
        let mut jobs = HashMap::new();
        // A message that is on its way may be the one that its receiver waits for.
        for (&from, &(to, _)) in unread {
            is_free[to] |= self.waits[from].iter().all(|wait| wait.need != Need::Credit);
        }
        for id in directory.ids() {
            let (process, waits) = (directory.process(id), &self.waits[id]);
            // These two need nothing of the peer's program, and so are only slow.
            let is_slow =
                |wait: &Wait<'_>| matches!(wait.need, Need::Connection | Need::Progress(_));
            is_free[id] |= process.state != State::Waiting || waits.iter().any(is_slow);
            let mut names: Vec<_> = waits.iter().filter_map(|wait| wait.peer).collect();
            match directory.job_members(id) {
                _ if is_free[id] || !waits::is_open_ended(process, waits) => {}
                Some(members) => {
                    let job = *jobs.entry(members[0]).or_insert_with(|| {
                        edges.push(members.to_vec());
                        is_free.push(directory.missing_ranks(id) != Some(0));
                        edges.len() - 1
                    });
                    edges[id].push(job);
                }
                None => {
                    let peers = process.endpoints.iter().flat_map(|endpoint| &endpoint.peers);
                    names.extend(peers.map(|peer| peer.seen.name.as_str()));
                    is_free[id] = names.is_empty();
                }
            }
            for name in names {
                match directory.find(id, name) {
                    Some(other) => edges[id].push(other),
                    None => is_free[id] = true,
                }
            }
        }
        graph::released(&edges, is_free)
    }

    fn tell_waits(&mut self, is_released: &[bool], unread: &Unread) {
        let directory = self.directory;
        for id in directory.ids() {
            let told = self.waits[id].iter().take(MOST_WAITS).map(|wait| {
                let kind = match wait.need {
                    _ if is_released[id] => Kind::Wait,
                    Need::Credit => Kind::FlowControl,
                    _ if wait.is_mismatch() => Kind::Mismatch,
                    _ => Kind::Wait,
                };
                (kind, wording::wait(directory, id, wait))
            });
            let mut told: Vec<_> = told.collect();
            match (directory.process(id).state, self.waits[id].len()) {
                (State::Waiting, 0) => {
                    told.push((
                        Kind::Wait,
                        wording::unseen_wait(directory, id, unread.get(&id).copied()),
                    ));
                }
                (_, count) if count > MOST_WAITS => {
                    told[MOST_WAITS - 1].1 +=
                        &format!(" (it has {} more waits)", count - MOST_WAITS);
                }
                (State::Silent | State::OtherVersion, _) => {
                    told.push((Kind::NoAnswer, wording::no_answer(directory, id)));
                }
                _ => {}
            }
            told.into_iter().for_each(|(kind, text)| self.add(kind, Some(id), text));
        }
    }

    fn unread(&self) -> Unread {
        let mut counts: HashMap<_, (u64, Option<u64>)> = HashMap::new();
        for id in self.directory.ids() {
            let process = self.directory.process(id);
            let peers =
                process.endpoints.iter().flat_map(|it| it.peers.iter().map(|peer| (it.mpi, peer)));
            for (mpi, peer) in peers.filter(|_| process.state != State::Moving) {
                let Some(other) = self.directory.find(id, &peer.seen.name) else { continue };
                let sent = &mut counts.entry((id, other, mpi.map(|it| it as u8))).or_default().0;
                *sent = sent.saturating_add(peer.seen.traffic.sent);
                let received = counts
                    .entry((other, id, mpi.map(|it| it as u8)))
                    .or_default()
                    .1
                    .get_or_insert(0);
                *received = received.saturating_add(peer.seen.traffic.received);
            }
        }
        let mut unread = HashMap::new();
        for ((from, to, _), (sent, received)) in counts {
            if let count @ 1.. = sent.saturating_sub(received.unwrap_or(sent)) {
                let most: &mut (Id, u64) = unread.entry(from).or_default();
                *most = std::cmp::max_by_key(*most, (to, count), |&(to, count)| (count, to));
            }
        }
        unread
    }

    fn tell_rings(&mut self, is_released: &[bool]) {
        let directory = self.directory;
        let next = |id: Id| {
            let names =
                self.waits[id].iter().filter_map(|wait| wait.peer).filter(|_| !is_released[id]);
            let targets = names.filter_map(|name| directory.find(id, name));
            targets.min_by_key(|&other| self.waits[other].iter().all(|wait| wait.peer.is_none()))
        };
        for ring in graph::rings(&Vec::from_iter(directory.ids().map(next))) {
            self.add(Kind::Ring, Some(ring[0]), wording::ring(directory, &ring));
        }
    }

    /// What could not be seen.
    fn tell_limits(&mut self) {
        let (directory, mut notes) = (self.directory, BTreeSet::new());
        for id in directory.ids().filter(|&id| directory.process(id).state == State::Waiting) {
            let process = directory.process(id);
            let is_neighbour = |&other: &Id| {
                other != id && std::ptr::eq(directory.host(other), directory.host(id))
            };
            let has_neighbour =
                || directory.job_members(id).unwrap_or_default().iter().any(is_neighbour);
            if process.uses_ob1() {
                notes.insert(wording::OB1.into());
            }
            if process.uses(Mpi::Mpich) && !process.is_nolocal && has_neighbour() {
                notes.insert(wording::MPICH.into());
            }
            if let Some(missing @ 1..) = directory.missing_ranks(id) {
                notes.insert(wording::missing_ranks(missing, process.ranks.unwrap_or(0)));
            }
        }
        notes.into_iter().for_each(|note| self.add(Kind::Note, None, note));
    }
}
