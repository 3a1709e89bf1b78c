//! One look at the user's processes on this host. All are asked at once, so none can hold up another.

use std::io::{ErrorKind, Read};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use selvedge_inspect::{Snapshot, Unreadable, claimed_pid};
use selvedge_process::responder::same_user;

use super::procfs::{self, Family, TcpSocket};
use super::report::State;

const LONGEST_ANSWER: u64 = 64 << 20;

/// A process's socket, as the kernel lists it.
#[derive(Clone)]
pub(super) struct Listener {
    pub name: String,
    inode: u64,
    claimed_pid: u32,
}

pub(super) struct Sighting {
    pub listener: Listener,
    pub pid: u32,
    pub command: String,
    pub answer: Result<Snapshot, State>,
}

pub struct Look {
    pub(super) sightings: Vec<Sighting>,
    pub(super) tcp: Option<Vec<TcpSocket>>,
}

fn user() -> u32 {
    rustix::process::geteuid().as_raw()
}

fn stop_of(status: &procfs::Status) -> Option<State> {
    match status.state {
        'T' => Some(State::Stopped),
        't' => Some(State::Traced),
        _ => None,
    }
}

impl Listener {
    /// Gives the process, with a connection if it may answer. A name proves nothing, so the kernel must
    /// say that the process is this user's.
    fn call(self) -> Option<(Sighting, Option<UnixStream>)> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let address = SocketAddrUnix::new_abstract_name(self.name.as_bytes()).ok()?;
        let connected = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)
            .and_then(|socket| net::connect(&socket, &address).map(|()| UnixStream::from(socket)));
        let pid = match &connected {
            Ok(socket) => same_user(socket)?,
            Err(Errno::CONNREFUSED) => return None,
            // Earlier looks have filled its queue.
            Err(_) => Some(self.claimed_pid).filter(|&pid| {
                procfs::status(pid).is_some_and(|status| status.user == user())
                    && procfs::sockets_of(pid).contains(&self.inode)
            })?,
        };
        let status = procfs::status(pid);
        let stop = status.as_ref().and_then(stop_of);
        let command = status.map(|status| status.command).unwrap_or_default();
        let answer = Err(stop.unwrap_or(State::Silent));
        Some((
            Sighting { listener: self, pid, command, answer },
            connected.ok().filter(|_| stop.is_none()),
        ))
    }
}

/// Reads answers until all have come, or none has moved for `patience`.
fn collect(sightings: &mut [Sighting], calls: Vec<Option<UnixStream>>, patience: Duration) {
    let calls = calls.into_iter().enumerate();
    let mut open: Vec<_> = calls.filter_map(|(at, call)| Some((at, call?, Vec::new()))).collect();
    let mut deadline = Instant::now() + patience;
    while !open.is_empty() {
        let left = Timespec::try_from(deadline.saturating_duration_since(Instant::now()));
        let mut files: Vec<_> = open.iter().map(|it| PollFd::new(&it.1, PollFlags::IN)).collect();
        match poll(&mut files, left.ok().as_ref()) {
            Ok(1..) => deadline = Instant::now() + patience,
            Err(Errno::INTR) => continue,
            _ => return,
        }
        let mut ready = Vec::from_iter(files.iter().map(|it| !it.revents().is_empty())).into_iter();
        open.retain_mut(|(at, socket, bytes)| {
            if ready.next() == Some(false) {
                return true;
            }
            let read = socket.take(LONGEST_ANSWER - bytes.len() as u64).read_to_end(bytes);
            if read.is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
                return true;
            }
            sightings[*at].answer = Snapshot::decode(bytes).map_err(|why| match why {
                Unreadable::OtherVersion => State::OtherVersion,
                Unreadable::CutShort => State::Silent,
            });
            false
        });
    }
}

impl Look {
    /// At all the user's processes, or at those of `family`.
    pub fn take(family: Option<&Family>, patience: Duration) -> Result<Self> {
        selvedge_process::limits::raise();
        let names = procfs::abstract_listeners().context("cannot list the sockets in /proc/net")?;
        let listeners = names.into_iter().filter_map(|(name, inode)| {
            Some(Listener { claimed_pid: claimed_pid(&name, user())?, name, inode })
        });
        let is_wanted = |it: &Listener| {
            family.is_none_or(|family| family.values().any(|&inner| inner == it.claimed_pid))
        };
        let calls = listeners.filter(is_wanted).filter_map(Listener::call);
        let calls =
            calls.filter(|(it, _)| family.is_none_or(|family| family.contains_key(&it.pid)));
        Ok(Self::of(calls, patience))
    }

    /// At the same processes. One that was silent is not waited for twice.
    pub fn again(&self, patience: Duration) -> Self {
        let call = |before: &Sighting| {
            let (sighting, socket) = before.listener.clone().call()?;
            Some((sighting, socket.filter(|_| !matches!(before.answer, Err(State::Silent)))))
        };
        Self::of(self.sightings.iter().filter_map(call), patience)
    }

    fn of(calls: impl Iterator<Item = (Sighting, Option<UnixStream>)>, patience: Duration) -> Self {
        let (mut sightings, sockets): (Vec<_>, Vec<_>) = calls.unzip();
        collect(&mut sightings, sockets, patience);
        Self { sightings, tcp: procfs::tcp_sockets() }
    }

    pub fn has_processes(&self) -> bool {
        !self.sightings.is_empty()
    }

    pub(super) fn has_any_of(&self, family: &Family) -> bool {
        self.sightings.iter().any(|sighting| family.contains_key(&sighting.pid))
    }
}
