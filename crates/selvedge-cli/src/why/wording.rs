//! The sentences of the findings.

use std::collections::BTreeSet;

use indicatif::{HumanBytes, HumanCount};
use selvedge_inspect::{Departure, Phase};

use super::tags::{Layout, Meaning};
use super::waits::{Need, Wait};
use crate::look::report::{Endpoint, State};
use crate::look::{Directory, Id, endpoint_address};

/// The processes that one sentence names.
const MOST_NAMED: usize = 8;

pub const OB1: &str = "Open MPI's ob1 matches messages itself, and carries short ones within a host, so its \
    receives and tags cannot be seen. To see them, start the job with --mca pml cm --mca mtl ofi";
pub const MPICH: &str = "MPICH carries messages within a host itself, so a wait for a rank on the same host \
    cannot be seen. To see it, start the job with MPIR_CVAR_NOLOCAL=1";

pub fn missing_ranks(missing: usize, all: u32) -> String {
    let verb = if missing == 1 { "was" } else { "were" };
    format!(
        "{missing} of a job's {all} ranks {verb} not seen. If it has other hosts, add their reports: \
         srun selvedge why --json | selvedge why --merge -"
    )
}

pub fn count(count: u64, noun: &str) -> String {
    let ending = if noun.ends_with('s') { "es" } else { "s" };
    format!("{} {noun}{}", HumanCount(count), if count == 1 { "" } else { ending })
}

fn span(millis: u64) -> String {
    match millis / 1000 {
        0 => format!("0.{} s", millis / 100),
        seconds @ ..120 => format!("{seconds} s"),
        seconds @ ..7200 => format!("{} min", seconds / 60),
        seconds => format!("{} h {} min", seconds / 3600, seconds / 60 % 60),
    }
}

/// "Rank 0 has waited 8 s".
fn has_waited(directory: &Directory<'_>, id: Id, endpoint: Option<&Endpoint>) -> String {
    let (title, watched) = (directory.title(id), directory.process(id).interval_ms);
    match endpoint.and_then(|endpoint| endpoint.quiet_ms).filter(|&quiet| quiet >= watched) {
        Some(quiet) => format!("{title} has waited {}", span(quiet)),
        None => format!("{title} has waited at least {}", span(watched)),
    }
}

fn who_waits(directory: &Directory<'_>, waiters: &BTreeSet<Id>) -> String {
    let mut titles = Vec::from_iter(waiters.iter().take(MOST_NAMED).map(|&id| directory.title(id)));
    titles.extend(
        (waiters.len() > MOST_NAMED).then(|| format!("{} more", waiters.len() - MOST_NAMED)),
    );
    match titles.split_last() {
        None => String::new(),
        Some((only, [])) => format!("; {only} waits for it"),
        Some((last, rest)) => format!("; {} and {last} wait for it", rest.join(", ")),
    }
}

pub fn stopped(directory: &Directory<'_>, id: Id, waiters: &BTreeSet<Id>) -> String {
    let process = directory.process(id);
    let how = match process.state {
        State::Traced => "in a debugger".into(),
        _ => format!("by a signal, until `kill -CONT {}`", process.pid),
    };
    format!("{} is stopped {how}{}", directory.full_title(id), who_waits(directory, waiters))
}

pub fn gone(
    directory: &Directory<'_>,
    title: &str,
    departure: Option<&Departure>,
    waiters: &BTreeSet<Id>,
) -> String {
    let how = match departure {
        Some(departure) => format!("died or closed its endpoint {} ago", span(departure.age_ms)),
        None => "has died or closed its endpoint: nothing listens at its address".into(),
    };
    format!("{title} {how}{}", who_waits(directory, waiters))
}

pub fn refused(directory: &Directory<'_>, id: Id, departure: &Departure) -> String {
    let Departure { name, reason, was_connected, age_ms, .. } = departure;
    let (title, peer) = (directory.title(id), directory.peer_title(id, name));
    let what = if *was_connected { "lost its connection to" } else { "could not connect to" };
    let advice = match directory.listens(id, name) {
        Some(true) => ". That peer does listen, so check the hosts with `selvedge doctor --meet`",
        _ => "",
    };
    format!("{title} {what} {peer} {} ago: {reason}{advice}", span(*age_ms))
}

pub fn blocked(directory: &Directory<'_>, id: Id, endpoint: &Endpoint, name: &str) -> String {
    let (title, peer) = (directory.title(id), directory.peer_title(id, name));
    let phase = endpoint.peers.iter().find(|it| it.seen.name == name).map(|it| it.seen.phase);
    let what =
        if phase == Some(Phase::Connecting) { "cannot connect to" } else { "is cut off from" };
    let place =
        endpoint_address(name).map_or(name.into(), |it| format!("{} port {}", it.ip(), it.port()));
    let though =
        if directory.listens(id, name) == Some(true) { ", though it listens there" } else { "" };
    format!(
        "{title} {what} {peer}: TCP to {place} gets no answer{though}. Look for a firewall, or a rail that is down"
    )
}

pub fn no_answer(directory: &Directory<'_>, id: Id) -> String {
    let why = match directory.process(id).state {
        State::OtherVersion => {
            "runs another version of Selvedge; use the command that came with it"
        }
        _ => {
            "did not answer: it is frozen, short of CPU, memory or descriptors, or in one long call"
        }
    };
    format!("{} {why}", directory.full_title(id))
}

/// What the peer is doing instead.
fn conduct(directory: &Directory<'_>, peer: Option<Id>) -> &'static str {
    match peer.map(|peer| directory.process(peer).state) {
        Some(State::Away) => ", which is busy outside the library",
        Some(State::Moving) => ", which is busy with other traffic",
        Some(State::Stopped | State::Traced) => ", which is stopped",
        _ => "",
    }
}

/// The unexpected messages of a process.
fn backlog(directory: &Directory<'_>, id: Id) -> Option<String> {
    let process = directory.process(id);
    let endpoint = process.endpoints.iter().max_by_key(|endpoint| endpoint.queues.unexpected)?;
    let (oldest, queues) = (endpoint.messages.first()?, endpoint.queues);
    let bytes = Some(queues.unexpected_bytes).filter(|&bytes| bytes > 0);
    Some(format!(
        "holds {}{} that no receive has taken, the oldest from {} with {}",
        count(queues.unexpected, "message"),
        bytes.map(|bytes| format!(" of {}", HumanBytes(bytes))).unwrap_or_default(),
        directory.peer_title(id, &oldest.from),
        Layout::of(endpoint).decode(oldest.tag, 0),
    ))
}

pub fn wait(directory: &Directory<'_>, id: Id, wait: &Wait<'_>) -> String {
    let found = wait.peer.and_then(|name| directory.find(id, name));
    let peer = wait.peer.map_or("anyone".into(), |name| directory.peer_title(id, name));
    let (start, conduct) =
        (has_waited(directory, id, Some(wait.endpoint)), conduct(directory, found));
    let sentence = match wait.need {
        Need::Message(Meaning::Collective { communicator })
        | Need::Receive(Meaning::Collective { communicator }) => {
            let place = if communicator == 0 {
                String::new()
            } else {
                format!(" of communicator {communicator}")
            };
            format!("{start} in a collective{place} for {peer}{conduct}")
        }
        Need::Message(Meaning::Untagged) => format!("{start} for a message from {peer}{conduct}"),
        Need::Message(meaning) => format!("{start} for {meaning} from {peer}{conduct}"),
        Need::Receive(meaning) => {
            format!("{start} for its message with {meaning} to be received by {peer}{conduct}")
        }
        Need::Connection => format!("{start} for a connection to {peer}{conduct}"),
        Need::Progress(operations) => {
            format!("{start} for {} to be taken by {peer}{conduct}", count(operations, "operation"))
        }
        Need::Credit => {
            let held =
                found.and_then(|other| Some(format!("; {peer} {}", backlog(directory, other)?)));
            format!(
                "{start} to send to {peer}{conduct}, held back by flow control{}",
                held.unwrap_or_default()
            )
        }
    };
    let Some((message, meaning)) = wait.near_miss else { return sentence };
    let (messages, verb) =
        if message.count == 1 { ("a message", "is") } else { ("messages", "are") };
    format!(
        "{sentence}; {messages} from {} with {meaning} {verb} waiting",
        directory.peer_title(id, &message.from)
    )
}

/// For a process that waits with nothing posted. One peer may have left some of its messages `unread`.
pub fn unseen_wait(directory: &Directory<'_>, id: Id, unread: Option<(Id, u64)>) -> String {
    let process = directory.process(id);
    let total = |part: fn(&selvedge_inspect::Traffic) -> u64| {
        process.transports.iter().fold(0, |sum: u64, it| sum.saturating_add(part(&it.traffic)))
    };
    let mut sentence = format!(
        "{} with no traffic, after sending {} and receiving {}",
        has_waited(directory, id, process.endpoints.first()),
        count(total(|it| it.sent), "message"),
        HumanCount(total(|it| it.received)),
    );
    if let Some((other, unread)) = unread {
        sentence +=
            &format!("; {} has not read {} of them", directory.title(other), HumanCount(unread));
    }
    sentence + &backlog(directory, id).map(|held| format!("; it {held}")).unwrap_or_default()
}

pub fn ring(directory: &Directory<'_>, ring: &[Id]) -> String {
    let first = directory.title(ring[0]);
    if ring.len() == 1 {
        return format!("{first} waits for itself");
    }
    let named = Vec::from_iter(ring[1..].iter().take(MOST_NAMED).map(|&id| directory.title(id)));
    let end = match ring.len() - 1 - named.len() {
        0 => "which waits for".into(),
        skipped => format!("and so on through {skipped} more to"),
    };
    let (all, named) = (count(ring.len() as u64, "process"), named.join(", which waits for "));
    format!("{all} wait for each other in a ring: {first} waits for {named}, {end} {first}")
}
