//! A lane's life before it is up: dialling, retrying and giving up. [`steps`] is the handshake.

mod dial_queue;
mod resume;
mod steps;

use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily};
use selvedge_process::service::Registration;
use selvedge_process::{Descriptor, reserve};
use selvedge_protocol::Name;
use selvedge_protocol::handshake::{Hello, Role, Transcript};

use super::wire::{Wire, explain};
use super::{Network, Slot, listener, unix};
use crate::tcp::socket;
use crate::{Event, Events, Fault, LaneId, shm};
pub(super) use dial_queue::DialQueue;
pub(super) use resume::Session;

/// A peer that has published its name may be about to listen, or to listen again.
const ABSENT_PATIENCE: Duration = Duration::from_millis(500);
/// How long the peer's own call, or its letting go of an earlier lane, is waited for.
const DUPLICATE_PATIENCE: Duration = Duration::from_secs(2);
/// How many handshakes may break off before the peer is given up.
const ATTEMPTS: u32 = 8;
/// A caller gets this long to say who it is.
const HELLO_PATIENCE: Duration = Duration::from_secs(10);
/// Or this long, while others are waiting to be accepted.
const CROWDED_HELLO_PATIENCE: Duration = Duration::from_millis(250);

pub(super) struct Handshake {
    role: Role,
    step: Step,
    wire: Option<Wire>,
    /// The peer's process, when the socket is a Unix one.
    local_peer: Option<i32>,
    /// The name that we dialled. An adopted socket has none, and is never dialled again.
    target: Option<Name>,
    /// Whether the engine knows of the lane, and so must hear if it fails.
    claimed: bool,
    insist: bool,
    /// Whether it is to carry on the lane's session.
    resumes: bool,
    transcript: Transcript,
    hello: Option<Hello>,
    /// The carrier that holds state for this lane.
    carrier: Option<usize>,
    began: Instant,
    attempts: u32,
    deadline: Option<Instant>,
}

enum Step {
    /// Dial again at the deadline.
    Resting,
    Connecting,
    AwaitingHello,
    AwaitingTerms,
    /// Our terms carry descriptors, and the kernel had too many in flight.
    Resending {
        record: Vec<u8>,
        rings: Option<(shm::Parts, Descriptor)>,
    },
    AwaitingGo,
}

/// Why a handshake stopped.
enum HandshakeError {
    /// Nobody listens there at the moment.
    Absent(Fault),
    /// The peer is dialling us too, and its lane is to be kept.
    Duplicate,
    /// The peer has yet to let go of an earlier connection.
    Early,
    /// It may work another time.
    Passing(io::Error),
    Final(Fault, String),
}

impl<E: Into<io::Error>> From<E> for HandshakeError {
    fn from(error: E) -> Self {
        Self::Passing(error.into())
    }
}

fn fault_of(error: &io::Error) -> Fault {
    let fallback =
        if error.kind() == io::ErrorKind::OutOfMemory { Errno::NOMEM } else { Errno::IO };
    match socket::fault_of(Errno::from_io_error(error).unwrap_or(fallback)) {
        Fault::Reset => Fault::Closed,
        fault => fault,
    }
}

impl Handshake {
    fn new(role: Role, target: Option<Name>) -> Box<Self> {
        Box::new(Self {
            role,
            step: Step::Resting,
            wire: None,
            local_peer: None,
            claimed: target.is_some(),
            target,
            insist: false,
            resumes: false,
            transcript: Transcript::default(),
            hello: None,
            carrier: None,
            began: Instant::now(),
            attempts: 0,
            deadline: None,
        })
    }

    fn wire(&self) -> io::Result<&Wire> {
        self.wire.as_ref().ok_or_else(|| Errno::NOTCONN.into())
    }

    /// The other end, for the log.
    fn describe(&self) -> String {
        let address =
            || SocketAddr::try_from(net::getpeername(&self.wire().ok()?.socket).ok()??).ok();
        let name = self.target.as_ref().or(self.hello.as_ref().map(|hello| &hello.name));
        (name.map(Name::to_string).or_else(|| address().map(|address| address.to_string())))
            .unwrap_or_else(|| "a process on this host".into())
    }
}

impl Network {
    /// Makes a call from `name` that has all but come up stand for a dial of ours.
    fn claim_call_from(&mut self, name: &Name) -> Option<LaneId> {
        let (lane, _) = self.all_handshakes().find(|(_, call)| {
            let from = call.hello.as_ref().map(|hello| hello.name.fingerprint());
            !call.claimed
                && matches!(call.step, Step::AwaitingGo)
                && from == Some(name.fingerprint())
        })?;
        let Slot::Handshake(call) = &mut self.slots[lane as usize] else { return None };
        (call.claimed, call.target) = (true, Some(name.clone()));
        Some(lane)
    }

    pub(super) fn begin_dial(&mut self, name: &Name) -> io::Result<LaneId> {
        if let Some(lane) = self.claim_call_from(name) {
            return Ok(lane);
        }
        let mut handshake = Handshake::new(Role::Dialler, Some(name.clone()));
        if reserve::is_short() {
            return Err(Errno::NOMEM.into());
        }
        let lane = self.new_slot();
        if self.must_wait(name) {
            self.queue_dial(lane, name, handshake);
            return Ok(lane);
        }
        let outcome = self.connect(lane, &mut handshake);
        if let Err(HandshakeError::Passing(error)) = &outcome
            && let Some(code @ (libc::EMFILE | libc::ENFILE)) = error.raw_os_error()
        {
            if !std::mem::replace(&mut self.listeners.warned, true) {
                log::warn!("cannot reach {name}: {}", explain(error));
            }
            self.free.push(lane);
            return Err(io::Error::from_raw_os_error(code));
        }
        self.begin(lane, handshake, outcome);
        Ok(lane)
    }

    /// Has the service thread come once to learn of a timer, unless it will be here in time anyway.
    pub(super) fn note_timer(&mut self, due: Instant) {
        if let Some(registration) = &self.registration
            && self.expected.is_none_or(|expected| due < expected)
        {
            (self.expected, self.reminded) = (Some(due), true);
            registration.summon();
        }
    }

    /// Runs the handshake on a TCP socket that is already connected, as if we had dialled or accepted
    /// it. [`Event::Up`] or [`Event::Down`] follows.
    pub fn adopt(&mut self, socket: Descriptor, dialled: bool) -> LaneId {
        let lane = self.new_slot();
        let mut handshake =
            Handshake::new(if dialled { Role::Dialler } else { Role::Acceptor }, None);
        (handshake.claimed, handshake.insist) = (true, true);
        let outcome = self.seat(lane, &mut handshake, socket).and_then(|()| match dialled {
            true => self.say_hello(&mut handshake),
            false => Ok(()),
        });
        self.begin(lane, handshake, outcome);
        lane
    }

    fn begin(
        &mut self,
        lane: LaneId,
        handshake: Box<Handshake>,
        outcome: Result<(), HandshakeError>,
    ) {
        let mut events = Events::new();
        self.handshakes.push(lane);
        self.settle(lane, handshake, outcome, &mut events);
        if !events.is_empty() {
            self.note_timer(Instant::now());
        }
        self.early.extend(events);
        self.schedule.force_poll();
    }

    /// Takes in a caller.
    pub(super) fn greet(&mut self, socket: Descriptor, events: &mut Events) {
        let lane = self.new_slot();
        let mut handshake = Handshake::new(Role::Acceptor, None);
        handshake.deadline = Some(handshake.began + HELLO_PATIENCE);
        self.handshakes.push(lane);
        let outcome = self.seat(lane, &mut handshake, socket);
        self.settle(lane, handshake, outcome, events);
        self.advance_handshake(lane, events);
    }

    /// Gives a handshake its socket.
    fn seat(
        &self,
        lane: LaneId,
        handshake: &mut Handshake,
        socket: Descriptor,
    ) -> Result<(), HandshakeError> {
        if net::getsockname(&socket)?.address_family() == AddressFamily::UNIX {
            let stranger =
                || HandshakeError::Final(Fault::Refused, "it belongs to another user".into());
            handshake.local_peer = Some(unix::same_user(&socket).ok_or_else(stranger)?);
        } else {
            handshake.local_peer = None;
            socket::configure(&socket, self.settings.peer_timeout)?;
        }
        let socket = &handshake.wire.insert(Wire::new(socket)).socket;
        handshake.step = Step::AwaitingHello;
        self.watch(lane, socket, EventFlags::IN)?;
        let may_be_connecting = handshake.local_peer.is_none() && handshake.role == Role::Dialler;
        let watch =
            if may_be_connecting { Registration::watch } else { Registration::watch_for_input };
        Ok(self.registration.as_ref().map_or(Ok(()), |registration| watch(registration, socket))?)
    }

    fn connect(&mut self, lane: LaneId, handshake: &mut Handshake) -> Result<(), HandshakeError> {
        let Some(target) = handshake.target.clone() else { return Err(Errno::NOTCONN.into()) };
        (handshake.role, handshake.deadline) = (Role::Dialler, None);
        let remote = match target {
            Name::Ip(address) if self.settings.tcp || !self.carriers.is_empty() => Some(address),
            _ => None,
        };
        if self.shm.is_some() && !handshake.resumes {
            match self.listeners.place.connect(&target) {
                Ok(socket) if remote.is_none() || unix::same_user(&socket).is_some() => {
                    self.seat(lane, handshake, socket)?;
                    return self.say_hello(handshake);
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Err(error.into()),
                Err(error) if error.raw_os_error() == Some(libc::EMFILE) => {
                    return Err(error.into());
                }
                _ => {}
            }
        }
        let address = remote.ok_or(HandshakeError::Absent(Fault::Unreachable))?;
        let socket = unix::socket(listener::family(address))?;
        match net::connect(&socket, &address) {
            Ok(()) | Err(Errno::INPROGRESS) => {}
            Err(errno) => return Err(HandshakeError::Absent(socket::fault_of(errno))),
        }
        self.seat(lane, handshake, socket)?;
        handshake.step = Step::Connecting;
        handshake.deadline = Some(Instant::now() + self.settings.peer_timeout);
        Ok(self.watch(lane, &handshake.wire()?.socket, EventFlags::OUT)?)
    }

    /// Drops a handshake's socket and whatever was agreed on it.
    pub(super) fn hang_up(&mut self, lane: LaneId, handshake: &mut Handshake) {
        if let Some(wire) = handshake.wire.take() {
            self.unwatch(&wire.socket);
            // The peer may think that the connection is up, and would take an orderly end for our death.
            if handshake.resumes {
                socket::reset_on_close(&wire.socket);
            }
        }
        if let Some(carrier) = handshake.carrier.take() {
            self.carriers[carrier].close(lane);
        }
        (handshake.step, handshake.transcript) = (Step::Resting, Transcript::default());
    }

    /// Puts a handshake back in its slot, to go on or to try again, or else ends it.
    fn settle(
        &mut self,
        lane: LaneId,
        mut handshake: Box<Handshake>,
        outcome: Result<(), HandshakeError>,
        events: &mut Events,
    ) {
        if let Err(failure) = outcome {
            let peer = handshake.describe();
            self.hang_up(lane, &mut handshake);
            let pause = match handshake.resumes {
                true => self.pause_in_resuming(lane, &handshake, failure),
                false => self.pause_after(&mut handshake, failure),
            };
            match pause {
                Ok(pause) => handshake.deadline = Some(Instant::now() + pause),
                Err((fault, reason)) => {
                    let routine =
                        (handshake.resumes || !handshake.claimed) && fault == Fault::Closed;
                    self.sessions[lane as usize] = None;
                    let level = if routine { log::Level::Debug } else { log::Level::Warn };
                    log::log!(level, "no lane between {} and {peer}: {reason}", self.settings.name);
                    self.handshakes.retain(|&other| other != lane);
                    match handshake.claimed {
                        true => events.push_back(Event::Down(lane, fault)),
                        false => self.free.push(lane),
                    }
                    return;
                }
            }
        }
        if let Some(deadline) = handshake.deadline {
            self.note_timer(deadline);
        }
        self.slots[lane as usize] = Slot::Handshake(handshake);
    }

    /// How long to wait before dialling again, or why not to.
    fn pause_after(
        &self,
        handshake: &mut Handshake,
        failure: HandshakeError,
    ) -> Result<Duration, (Fault, String)> {
        let (age, can_dial) = (handshake.began.elapsed(), handshake.target.is_some());
        match failure {
            HandshakeError::Absent(Fault::Unreachable) if can_dial && age < ABSENT_PATIENCE => {
                Ok(age.clamp(Duration::from_millis(2), ABSENT_PATIENCE / 5))
            }
            // A listener that closes resets the calls that it had not accepted.
            HandshakeError::Absent(Fault::Reset) => Err((Fault::Closed, Fault::Closed.to_string())),
            HandshakeError::Absent(fault) => Err((fault, fault.to_string())),
            HandshakeError::Duplicate if can_dial => {
                (handshake.insist, handshake.began) = (true, Instant::now());
                Ok(DUPLICATE_PATIENCE)
            }
            HandshakeError::Early if can_dial => {
                handshake.insist |= age > DUPLICATE_PATIENCE;
                Ok(age.clamp(Duration::from_millis(1), ABSENT_PATIENCE))
            }
            HandshakeError::Duplicate | HandshakeError::Early => {
                Err((Fault::Refused, "it refused a second lane".into()))
            }
            // A full queue of callers shows that the peer lives.
            HandshakeError::Passing(error)
                if can_dial && error.kind() == io::ErrorKind::WouldBlock =>
            {
                Ok(Duration::from_millis(20))
            }
            HandshakeError::Passing(_) if can_dial && handshake.attempts < ATTEMPTS => {
                handshake.attempts += 1;
                Ok(Duration::from_millis(1 << handshake.attempts))
            }
            HandshakeError::Passing(error) => Err(match fault_of(&error) {
                Fault::Closed => {
                    (Fault::Closed, "it hung up in the handshake; is it running Selvedge?".into())
                }
                fault => (fault, explain(&error)),
            }),
            HandshakeError::Final(fault, reason) => Err((fault, reason)),
        }
    }

    fn handshake(&self, lane: LaneId) -> Option<&Handshake> {
        match &self.slots[lane as usize] {
            Slot::Handshake(handshake) => Some(handshake),
            _ => None,
        }
    }

    fn take_handshake(&mut self, lane: LaneId) -> Option<Box<Handshake>> {
        self.handshake(lane)?;
        match std::mem::replace(&mut self.slots[lane as usize], Slot::Empty) {
            Slot::Handshake(handshake) => Some(handshake),
            _ => None,
        }
    }

    fn all_handshakes(&self) -> impl Iterator<Item = (LaneId, &Handshake)> {
        self.handshakes.iter().filter_map(|&lane| Some((lane, self.handshake(lane)?)))
    }

    pub(super) fn incoming_handshakes(&self) -> usize {
        self.all_handshakes().filter(|(_, handshake)| !handshake.claimed).count()
    }

    /// Makes room by dropping a TCP caller that has said nothing. If it is a peer, it dials again.
    pub(super) fn evict_mute_caller(&mut self) -> bool {
        let mute = self.all_handshakes().find(|(_, handshake)| {
            let unknown =
                !handshake.claimed && handshake.hello.is_none() && handshake.local_peer.is_none();
            unknown && handshake.began.elapsed() > CROWDED_HELLO_PATIENCE
        });
        let Some((lane, _)) = mute else { return false };
        self.vacate(lane);
        self.free.push(lane);
        true
    }

    pub(super) fn next_deadline(&self) -> Option<Instant> {
        self.all_handshakes()
            .filter_map(|(_, handshake)| handshake.deadline)
            .chain(self.dial_queue.deadline())
            .min()
    }

    pub(super) fn expire_handshakes(&mut self, now: Instant, events: &mut Events) {
        let is_due =
            |handshake: &Handshake| handshake.deadline.is_some_and(|deadline| deadline <= now);
        let due: Vec<_> =
            self.all_handshakes().filter(|(_, m)| is_due(m)).map(|(l, _)| l).collect();
        for lane in due {
            // We may be the ones who were stopped, with the answer waiting in the socket.
            self.advance_handshake(lane, events);
            if self.handshake(lane).is_some_and(is_due)
                && let Some(mut handshake) = self.take_handshake(lane)
            {
                let outcome = match handshake.step {
                    Step::Resting => self.connect(lane, &mut handshake),
                    Step::Connecting => Err(HandshakeError::Absent(Fault::TimedOut)),
                    _ => {
                        Err(HandshakeError::Final(Fault::TimedOut, "its handshake stalled".into()))
                    }
                };
                self.settle(lane, handshake, outcome, events);
            }
        }
        self.advance_dial_queue(events);
    }
}
