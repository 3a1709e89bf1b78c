//! The handshake, step by step. Its records are described in `selvedge_protocol::handshake`.
//!
//! When two endpoints dial each other at once, the one with the higher instance refuses the other's
//! call, and the other lets the call that it accepted take the place of its own.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Instant;

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{self, sockopt};
use selvedge_process::Descriptor;
use selvedge_protocol::Name;
use selvedge_protocol::handshake::{Hello, Record, Refusal, Role, Terms};

use super::{Handshake, HandshakeError, Step};
use crate::network::wire::{Trouble, explain};
use crate::network::{Network, Slot};
use crate::shm::{self, Shm};
use crate::{Event, Events, Fault, LaneId, PeerInfo, tcp};

/// What the two ends agreed on.
enum Agreed {
    Shm(shm::Parts),
    Tcp,
    Carrier(usize),
}

type Progress = Result<Option<Agreed>, HandshakeError>;

fn protocol_violation(reason: impl ToString) -> HandshakeError {
    HandshakeError::Final(Fault::ProtocolViolation, reason.to_string())
}

fn refused(refusal: Refusal) -> HandshakeError {
    match refusal {
        Refusal::Duplicate => HandshakeError::Duplicate,
        Refusal::Early => HandshakeError::Early,
        Refusal::Forgotten => HandshakeError::Final(Fault::Forgotten, refusal.to_string()),
        _ => HandshakeError::Final(Fault::Refused, refusal.to_string()),
    }
}

impl Handshake {
    fn send(&self, record: &Record) -> io::Result<()> {
        self.wire()?.send(&record.encode(), &[])
    }

    pub(super) fn refuse(&self, refusal: Refusal) -> HandshakeError {
        let _ = self.send(&Record::Refuse(refusal));
        match refusal {
            Refusal::Duplicate | Refusal::Early | Refusal::Forgotten => {
                HandshakeError::Final(Fault::Closed, refusal.to_string())
            }
            _ => refused(refusal),
        }
    }

    fn local_address(&self) -> io::Result<SocketAddr> {
        Ok(net::getsockname(&self.wire()?.socket)?.try_into()?)
    }

    fn peer_has(&self, transport: &str) -> bool {
        self.hello.iter().flat_map(|hello| &hello.transports).any(|name| name == transport)
    }
}

impl Network {
    pub(in crate::network) fn advance_handshake(&mut self, lane: LaneId, events: &mut Events) {
        self.step_handshake(lane, events);
        self.advance_dial_queue(events);
    }

    pub(super) fn step_handshake(&mut self, mut lane: LaneId, events: &mut Events) {
        let Some(mut handshake) = self.take_handshake(lane) else { return };
        let outcome = match self.converse(&mut lane, &mut handshake) {
            Ok(Some(agreed)) => match self.establish(lane, &mut handshake, agreed) {
                Ok(()) => return events.push_back(Event::Up(lane)),
                Err(error) => Err(error.into()),
            },
            outcome => outcome.map(drop),
        };
        self.settle(lane, handshake, outcome, events);
    }

    /// Goes as far as the peer's records allow. A call that replaces our own dial takes its number.
    fn converse(&mut self, lane: &mut LaneId, handshake: &mut Handshake) -> Progress {
        match std::mem::replace(&mut handshake.step, Step::Resting) {
            Step::Resting => return Ok(None),
            Step::Connecting => {
                handshake.step = Step::Connecting;
                return self.finish_connecting(*lane, handshake).map(|()| None);
            }
            Step::Resending { record, rings } => {
                return self.send_shm_terms(handshake, record, rings);
            }
            step => handshake.step = step,
        }
        while let Some(wire) = &mut handshake.wire {
            let (record, bytes, files) = match wire.receive() {
                Ok(Some(received)) => received,
                Ok(None) => break,
                Err(Trouble::Io(error)) if error.raw_os_error() == Some(libc::ETIMEDOUT) => {
                    return Err(HandshakeError::Absent(Fault::TimedOut));
                }
                Err(Trouble::Io(error)) => return Err(error.into()),
                Err(Trouble::Malformed(malformed)) => {
                    handshake.refuse(Refusal::Unreadable);
                    return Err(protocol_violation(malformed));
                }
            };
            let agreed = match (record, &handshake.step, handshake.role) {
                (Record::Refuse(refusal), ..) => return Err(refused(refusal)),
                (Record::Hello(hello), Step::AwaitingHello, _) => {
                    handshake.transcript.add(&bytes);
                    self.on_hello(*lane, handshake, hello)?
                }
                (Record::Terms(terms), Step::AwaitingTerms, Role::Acceptor) => {
                    self.answer(lane, handshake, &terms, &files)?
                }
                (Record::Terms(terms), Step::AwaitingTerms, Role::Dialler) => {
                    self.conclude(*lane, handshake, &terms, &files)?
                }
                (Record::Go(true), Step::AwaitingGo, _) => handshake.carrier.map(Agreed::Carrier),
                (Record::Go(false), Step::AwaitingGo, _) if self.settings.tcp => Some(Agreed::Tcp),
                _ => return Err(protocol_violation("its handshake is out of order")),
            };
            if agreed.is_some() || matches!(handshake.step, Step::Resending { .. }) {
                return Ok(agreed);
            }
        }
        Ok(None)
    }

    fn finish_connecting(
        &mut self,
        lane: LaneId,
        handshake: &mut Handshake,
    ) -> Result<(), HandshakeError> {
        let socket = &handshake.wire()?.socket;
        if let Err(errno) = sockopt::socket_error(socket)? {
            return Err(HandshakeError::Absent(tcp::socket::fault_of(errno)));
        }
        match net::getpeername(socket) {
            Err(Errno::NOTCONN) => Ok(()),
            // With nobody listening, the kernel can give a socket the very port that it dials.
            Ok(Some(peer)) if peer == net::getsockname(socket)? => {
                Err(HandshakeError::Absent(Fault::Unreachable))
            }
            _ => {
                self.watch(lane, socket, EventFlags::IN)?;
                (handshake.step, handshake.deadline) = (Step::AwaitingHello, None);
                self.say_hello(handshake)
            }
        }
    }

    pub(super) fn say_hello(&self, handshake: &mut Handshake) -> Result<(), HandshakeError> {
        let carriers = self.carriers.iter().map(|carrier| carrier.limits().name);
        let transports = match handshake.local_peer {
            Some(_) => vec![Shm::NAME],
            None => carriers.chain(self.settings.tcp.then_some(tcp::LIMITS.name)).collect(),
        };
        let mut name = self.settings.name.clone();
        if let Name::Ip(address) = &mut name
            && address.ip().is_unspecified()
            && let Ok(local) = handshake.local_address()
        {
            address.set_ip(local.ip());
        }
        let (instance, nonce) = (self.instance, selvedge_process::random()?);
        let transports = transports.into_iter().map(String::from).collect();
        let record = Record::Hello(Hello { instance, nonce, name, transports }).encode();
        handshake.transcript.add(&record);
        Ok(handshake.wire()?.send(&record, &[])?)
    }

    fn is_linked_to(&self, instance: u64) -> bool {
        self.peers.iter().flatten().any(|peer| peer.instance == instance)
    }

    fn terms(
        &self,
        lane: LaneId,
        handshake: &Handshake,
        transport: &str,
        lane_address: Vec<u8>,
    ) -> Record {
        let resumption = self.sessions[lane as usize].as_ref().map(|session| session.resumption);
        let proof = handshake.transcript.prove(&self.settings.key, handshake.role);
        Record::Terms(Terms {
            proof,
            insist: handshake.insist,
            resumption,
            transport: transport.into(),
            lane_address,
        })
    }

    /// The acceptor greets in return. The dialler proposes the best transport that both have.
    fn on_hello(&mut self, lane: LaneId, handshake: &mut Handshake, hello: Hello) -> Progress {
        if self.sessions[lane as usize].as_ref().is_some_and(|it| it.instance != hello.instance) {
            return Err(HandshakeError::Final(
                Fault::Closed,
                "another endpoint has its address now".into(),
            ));
        }
        handshake.insist |= hello.instance == self.instance || self.is_linked_to(hello.instance);
        (handshake.hello, handshake.step) = (Some(hello), Step::AwaitingTerms);
        if handshake.role == Role::Acceptor {
            let patience = self.settings.peer_timeout.max(super::HELLO_PATIENCE);
            // One of our own user's processes may wait long for its turn, and cannot die unseen.
            let is_trusted = handshake.claimed || handshake.local_peer.is_some();
            handshake.deadline = (!is_trusted).then(|| Instant::now() + patience);
            return self.say_hello(handshake).map(|()| None);
        }
        if let Some(shm) = self.shm.as_ref().filter(|_| handshake.local_peer.is_some()) {
            let record = self.terms(lane, handshake, Shm::NAME, shm.lane_address(lane)).encode();
            if self.dial_queue.is_backing_off() {
                handshake.step = Step::Resending { record, rings: None };
                return Ok(None);
            }
            return self.send_shm_terms(handshake, record, None);
        }
        let mut failure = None;
        for index in 0..self.carriers.len() {
            let name = self.carriers[index].limits().name;
            if handshake.peer_has(name) {
                handshake.carrier = Some(index);
                match self.carriers[index].propose(lane, handshake.local_address()?) {
                    Ok(lane_address) => {
                        return Ok(handshake
                            .send(&self.terms(lane, handshake, name, lane_address))
                            .map(|()| None)?);
                    }
                    Err(error) => failure = Some(self.drop_carrier(lane, handshake, error)),
                }
            }
        }
        if !self.can_use_tcp(handshake) {
            return Err(failure.unwrap_or_else(|| handshake.refuse(Refusal::Transport)));
        }
        handshake.send(&self.terms(lane, handshake, tcp::LIMITS.name, Vec::new()))?;
        Ok(None)
    }

    fn can_use_tcp(&self, handshake: &Handshake) -> bool {
        self.settings.tcp && handshake.peer_has(tcp::LIMITS.name)
    }

    fn drop_carrier(
        &mut self,
        lane: LaneId,
        handshake: &mut Handshake,
        error: io::Error,
    ) -> HandshakeError {
        if let Some(index) = handshake.carrier.take() {
            let (name, peer) = (self.carriers[index].limits().name, handshake.describe());
            let next = if self.can_use_tcp(handshake) { "; using TCP" } else { "" };
            log::warn!("cannot make a {name} lane to {peer}: {}{next}", explain(&error));
            self.carriers[index].close(lane);
        }
        error.into()
    }

    /// Sends terms with our pool, and from the acceptor with the rings too.
    fn send_shm_terms(
        &mut self,
        handshake: &mut Handshake,
        record: Vec<u8>,
        rings: Option<(shm::Parts, Descriptor)>,
    ) -> Progress {
        let pool = self.shm.iter().map(Shm::pool_file);
        let files: Vec<_> =
            pool.chain(rings.iter().map(|(_, file)| file)).map(AsFd::as_fd).collect();
        match handshake.wire()?.send(&record, &files) {
            Ok(()) => {
                (handshake.step, handshake.deadline) = (Step::AwaitingTerms, None);
                Ok(rings.map(|(parts, _)| Agreed::Shm(parts)))
            }
            Err(error) if error.raw_os_error() == Some(libc::ETOOMANYREFS) => {
                (handshake.step, handshake.deadline) = (Step::Resending { record, rings }, None);
                self.back_off();
                Ok(None)
            }
            Err(error) => Err(error.into()),
        }
    }

    /// Settles which of two lanes between the same endpoints is kept. A caller that insists knows that
    /// we may have a lane to it already, but still gives way to a dial of ours that is under way.
    fn break_tie(
        &mut self,
        lane: &mut LaneId,
        handshake: &mut Handshake,
        insists: bool,
    ) -> Result<(), HandshakeError> {
        let is_other = |hello: &&Hello| hello.instance != self.instance;
        let Some(hello) = handshake.hello.as_ref().filter(is_other) else { return Ok(()) };
        let fingerprint = hello.name.fingerprint();
        let ours =
            self.all_handshakes().filter(|(_, dial)| !dial.resumes).find_map(|(other, dial)| {
                let same = dial.target.as_ref()?.fingerprint() == fingerprint
                    || dial.hello.as_ref()?.instance == hello.instance;
                // A dial that has not got through may never do so, and gives way.
                let idle = matches!(dial.step, Step::Resting | Step::Connecting);
                same.then_some((other, idle))
            });
        let ours = ours.or_else(|| Some((self.dial_queue.find(fingerprint)?, true)));
        let we_win = self.instance > hello.instance && matches!(ours, Some((_, false)));
        if we_win {
            return Err(handshake.refuse(Refusal::Duplicate));
        }
        if !insists && self.is_linked_to(hello.instance) {
            return Err(handshake.refuse(Refusal::Early));
        }
        ours.map_or(Ok(()), |(other, _)| self.replace_dial(other, lane, handshake))
    }

    /// Has a call that we accepted take the place, and the number, of our dial `other`.
    pub(super) fn replace_dial(
        &mut self,
        other: LaneId,
        lane: &mut LaneId,
        handshake: &mut Handshake,
    ) -> Result<(), HandshakeError> {
        let Some(mut dial) = self.take_handshake(other) else { return Ok(()) };
        self.hang_up(other, &mut dial);
        self.dial_queue.leave(other);
        self.handshakes.retain(|&listed| listed != *lane && listed != other);
        self.handshakes.push(other);
        self.free.push(std::mem::replace(lane, other));
        (handshake.claimed, handshake.resumes, handshake.target) =
            (true, dial.resumes, dial.target);
        (handshake.began, handshake.attempts) = (dial.began, dial.attempts);
        Ok(self.watch(other, &handshake.wire()?.socket, EventFlags::IN)?)
    }

    /// The acceptor's reply to the dialler's terms.
    fn answer(
        &mut self,
        lane: &mut LaneId,
        handshake: &mut Handshake,
        terms: &Terms,
        files: &[OwnedFd],
    ) -> Progress {
        if !handshake.transcript.verify(&self.settings.key, Role::Dialler, &terms.proof) {
            return Err(handshake.refuse(Refusal::Key));
        }
        match terms.resumption.filter(|_| handshake.local_peer.is_none()) {
            Some(resumption) => self.take_resuming_call(lane, handshake, resumption)?,
            None => self.break_tie(lane, handshake, terms.insist)?,
        }
        if let Some(shm) = self.shm.as_ref().filter(|_| handshake.local_peer.is_some()) {
            let (Some(lane_address), [pool]) =
                (shm::LaneAddress::decode(&terms.lane_address), files)
            else {
                return Err(protocol_violation("it sent no shared memory"));
            };
            let record = self.terms(*lane, handshake, Shm::NAME, shm.lane_address(*lane)).encode();
            return self.send_shm_terms(
                handshake,
                record,
                Some(shm::Lane::create_parts(lane_address, pool)?),
            );
        }
        let mut failure = None;
        handshake.carrier = self.carriers.iter().position(|c| c.limits().name == terms.transport);
        if let Some(index) = handshake.carrier {
            match self.carriers[index].answer(
                *lane,
                handshake.local_address()?,
                &terms.lane_address,
            ) {
                Ok(lane_address) => {
                    handshake.send(&self.terms(
                        *lane,
                        handshake,
                        &terms.transport,
                        lane_address,
                    ))?;
                    handshake.step = Step::AwaitingGo;
                    // It has proved the key, and keep-alive will show if it is gone.
                    handshake.deadline = None;
                    return Ok(None);
                }
                Err(error) => failure = Some(self.drop_carrier(*lane, handshake, error)),
            }
        }
        if !self.can_use_tcp(handshake) {
            return Err(failure.unwrap_or_else(|| handshake.refuse(Refusal::Transport)));
        }
        handshake.send(&self.terms(*lane, handshake, tcp::LIMITS.name, Vec::new()))?;
        Ok(Some(Agreed::Tcp))
    }

    /// The dialler's last step.
    fn conclude(
        &mut self,
        lane: LaneId,
        handshake: &mut Handshake,
        terms: &Terms,
        files: &[OwnedFd],
    ) -> Progress {
        if !handshake.transcript.verify(&self.settings.key, Role::Acceptor, &terms.proof) {
            return Err(refused(Refusal::Key));
        }
        if let (Some(session), Some(theirs)) = (&mut self.sessions[lane as usize], terms.resumption)
        {
            session.catch_up(theirs);
        }
        if handshake.local_peer.is_some() {
            let (Some(lane_address), [pool, rings]) =
                (shm::LaneAddress::decode(&terms.lane_address), files)
            else {
                return Err(protocol_violation("it sent no shared memory"));
            };
            return Ok(Some(Agreed::Shm(shm::Lane::map_parts(lane_address, pool, rings)?)));
        }
        if let Some(index) = handshake.carrier.filter(|_| terms.transport != tcp::LIMITS.name) {
            let confirmed = self.carriers[index].confirm(lane, &terms.lane_address);
            if let Err(error) = confirmed {
                let failure = self.drop_carrier(lane, handshake, error);
                if !self.can_use_tcp(handshake) {
                    return Err(failure);
                }
            }
            handshake.send(&Record::Go(handshake.carrier.is_some()))?;
            return Ok(Some(handshake.carrier.map_or(Agreed::Tcp, Agreed::Carrier)));
        }
        match self.can_use_tcp(handshake) {
            true => Ok(Some(Agreed::Tcp)),
            false => Err(refused(Refusal::Transport)),
        }
    }

    fn establish(
        &mut self,
        lane: LaneId,
        handshake: &mut Handshake,
        agreed: Agreed,
    ) -> io::Result<()> {
        if let Some(registration) = &self.registration {
            registration.unwatch(&handshake.wire()?.socket);
            // A TCP lane's end is found behind its input. The others' sockets are seldom looked at,
            // and the owner of a connected endpoint may be waiting for nothing but its end.
            if !matches!(agreed, Agreed::Tcp) || !self.settings.listen {
                registration.watch_for_hang_up(&handshake.wire()?.socket)?;
            }
        }
        if handshake.local_peer.is_none() && self.settings.listen {
            self.note_connection(lane, handshake)?;
        }
        let (Some(hello), Some(wire)) = (handshake.hello.take(), handshake.wire.take()) else {
            return Err(Errno::NOTCONN.into());
        };
        let (slot, limits) = match agreed {
            Agreed::Shm(parts) => {
                let pid = handshake.local_peer.unwrap_or(0);
                let limits = self.shm.as_ref().ok_or(Errno::NOTCONN)?.limits();
                (
                    Slot::Shm(Box::new(shm::Lane::new(parts, wire.socket, handshake.role, pid))),
                    limits,
                )
            }
            Agreed::Tcp => {
                if let Some(carrier) = handshake.carrier.take() {
                    self.carriers[carrier].close(lane);
                }
                self.schedule.sockets += 1;
                self.own_sockets.extend((hello.instance == self.instance).then_some(lane));
                (Slot::Tcp(Box::new(tcp::Lane::new(wire.socket))), tcp::LIMITS)
            }
            Agreed::Carrier(carrier) => {
                self.schedule.carried += 1;
                self.schedule.carriers_changed = true;
                (
                    Slot::Carried { carrier, socket: Some(wire.socket) },
                    self.carriers[carrier].limits(),
                )
            }
        };
        log::debug!("{} is linked to {} by {}", self.settings.name, hello.name, limits.name);
        self.slots[lane as usize] = slot;
        let (Hello { name, instance, .. }, is_dialled) = (hello, handshake.role == Role::Dialler);
        let can_resume = self.sessions[lane as usize].is_some();
        self.peers[lane as usize] =
            Some(PeerInfo { name, instance, limits, is_dialled, can_resume });
        self.handshakes.retain(|&other| other != lane);
        self.heat_ring(lane);
        self.schedule.force_poll();
        Ok(())
    }
}
