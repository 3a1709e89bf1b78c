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

use super::{Meeting, Setback, Step};
use crate::network::wire::{Trouble, explain};
use crate::network::{Network, Slot};
use crate::shm::{self, Shm};
use crate::{Event, Events, Fault, LinkId, Peer, tcp};

/// What the two ends agreed on.
enum Agreed {
    Shm(shm::Parts),
    Tcp,
    Carrier(usize),
}

type Progress = Result<Option<Agreed>, Setback>;

fn garbled(reason: impl ToString) -> Setback {
    Setback::Final(Fault::Garbled, reason.to_string())
}

fn refused(refusal: Refusal) -> Setback {
    match refusal {
        Refusal::Duplicate => Setback::Duplicate,
        Refusal::Early => Setback::Early,
        Refusal::Forgotten => Setback::Final(Fault::Forgotten, refusal.to_string()),
        _ => Setback::Final(Fault::Refused, refusal.to_string()),
    }
}

impl Meeting {
    fn send(&self, record: &Record) -> io::Result<()> {
        self.wire()?.send(&record.encode(), &[])
    }

    pub(super) fn refuse(&self, refusal: Refusal) -> Setback {
        let _ = self.send(&Record::Refuse(refusal));
        match refusal {
            Refusal::Duplicate | Refusal::Early | Refusal::Forgotten => {
                Setback::Final(Fault::Closed, refusal.to_string())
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
    pub(in crate::network) fn advance_meeting(&mut self, link: LinkId, events: &mut Events) {
        self.step_meeting(link, events);
        self.take_turns(events);
    }

    pub(super) fn step_meeting(&mut self, mut link: LinkId, events: &mut Events) {
        let Some(mut meeting) = self.take_meeting(link) else { return };
        let outcome = match self.converse(&mut link, &mut meeting) {
            Ok(Some(agreed)) => match self.establish(link, &mut meeting, agreed) {
                Ok(()) => return events.push_back(Event::Up(link)),
                Err(error) => Err(error.into()),
            },
            outcome => outcome.map(drop),
        };
        self.settle(link, meeting, outcome, events);
    }

    /// Goes as far as the peer's records allow. A call that replaces our own dial takes its number.
    fn converse(&mut self, link: &mut LinkId, meeting: &mut Meeting) -> Progress {
        match std::mem::replace(&mut meeting.step, Step::Resting) {
            Step::Resting => return Ok(None),
            Step::Connecting => {
                meeting.step = Step::Connecting;
                return self.finish_connecting(*link, meeting).map(|()| None);
            }
            Step::Resending { record, rings } => {
                return self.send_shm_terms(meeting, record, rings);
            }
            step => meeting.step = step,
        }
        while let Some(wire) = &mut meeting.wire {
            let (record, bytes, files) = match wire.receive() {
                Ok(Some(arrival)) => arrival,
                Ok(None) => break,
                Err(Trouble::Io(error)) if error.raw_os_error() == Some(libc::ETIMEDOUT) => {
                    return Err(Setback::Absent(Fault::TimedOut));
                }
                Err(Trouble::Io(error)) => return Err(error.into()),
                Err(Trouble::Malformed(malformed)) => {
                    meeting.refuse(Refusal::Unreadable);
                    return Err(garbled(malformed));
                }
            };
            let agreed = match (record, &meeting.step, meeting.role) {
                (Record::Refuse(refusal), ..) => return Err(refused(refusal)),
                (Record::Hello(hello), Step::AwaitingHello, _) => {
                    meeting.transcript.add(&bytes);
                    self.hear_hello(*link, meeting, hello)?
                }
                (Record::Terms(terms), Step::AwaitingTerms, Role::Acceptor) => {
                    self.answer(link, meeting, &terms, &files)?
                }
                (Record::Terms(terms), Step::AwaitingTerms, Role::Dialler) => {
                    self.conclude(*link, meeting, &terms, &files)?
                }
                (Record::Go(true), Step::AwaitingGo, _) => meeting.carrier.map(Agreed::Carrier),
                (Record::Go(false), Step::AwaitingGo, _) if self.settings.tcp => Some(Agreed::Tcp),
                _ => return Err(garbled("its handshake is out of order")),
            };
            if agreed.is_some() || matches!(meeting.step, Step::Resending { .. }) {
                return Ok(agreed);
            }
        }
        Ok(None)
    }

    fn finish_connecting(&mut self, link: LinkId, meeting: &mut Meeting) -> Result<(), Setback> {
        let socket = &meeting.wire()?.socket;
        if let Err(errno) = sockopt::socket_error(socket)? {
            return Err(Setback::Absent(tcp::socket::fault_of(errno)));
        }
        match net::getpeername(socket) {
            Err(Errno::NOTCONN) => Ok(()),
            // With nobody listening, the kernel can give a socket the very port that it dials.
            Ok(Some(peer)) if peer == net::getsockname(socket)? => {
                Err(Setback::Absent(Fault::Unreachable))
            }
            _ => {
                self.watch(link, socket, EventFlags::IN)?;
                (meeting.step, meeting.deadline) = (Step::AwaitingHello, None);
                self.say_hello(meeting)
            }
        }
    }

    pub(super) fn say_hello(&self, meeting: &mut Meeting) -> Result<(), Setback> {
        let carriers = self.carriers.iter().map(|carrier| carrier.traits().name);
        let transports = match meeting.local_peer {
            Some(_) => vec![Shm::NAME],
            None => carriers.chain(self.settings.tcp.then_some(tcp::TRAITS.name)).collect(),
        };
        let mut name = self.settings.name.clone();
        if let Name::Ip(address) = &mut name
            && address.ip().is_unspecified()
            && let Ok(local) = meeting.local_address()
        {
            address.set_ip(local.ip());
        }
        let (instance, nonce) = (self.instance, selvedge_process::random()?);
        let transports = transports.into_iter().map(String::from).collect();
        let record = Record::Hello(Hello { instance, nonce, name, transports }).encode();
        meeting.transcript.add(&record);
        Ok(meeting.wire()?.send(&record, &[])?)
    }

    fn is_linked_to(&self, instance: u64) -> bool {
        self.peers.iter().flatten().any(|peer| peer.instance == instance)
    }

    fn terms(&self, link: LinkId, meeting: &Meeting, transport: &str, card: Vec<u8>) -> Record {
        let resumption = self.sessions[link as usize].as_ref().map(|session| session.resumption);
        let proof = meeting.transcript.prove(&self.settings.key, meeting.role);
        Record::Terms(Terms {
            proof,
            insist: meeting.insist,
            resumption,
            transport: transport.into(),
            card,
        })
    }

    /// The acceptor greets in return. The dialler proposes the best transport that both have.
    fn hear_hello(&mut self, link: LinkId, meeting: &mut Meeting, hello: Hello) -> Progress {
        if self.sessions[link as usize].as_ref().is_some_and(|it| it.instance != hello.instance) {
            return Err(Setback::Final(
                Fault::Closed,
                "another endpoint has its address now".into(),
            ));
        }
        meeting.insist |= hello.instance == self.instance || self.is_linked_to(hello.instance);
        (meeting.hello, meeting.step) = (Some(hello), Step::AwaitingTerms);
        if meeting.role == Role::Acceptor {
            let patience = self.settings.peer_timeout.max(super::HELLO_PATIENCE);
            // One of our own user's processes may wait long for its turn, and cannot die unseen.
            let is_trusted = meeting.claimed || meeting.local_peer.is_some();
            meeting.deadline = (!is_trusted).then(|| Instant::now() + patience);
            return self.say_hello(meeting).map(|()| None);
        }
        if let Some(shm) = self.shm.as_ref().filter(|_| meeting.local_peer.is_some()) {
            let record = self.terms(link, meeting, Shm::NAME, shm.card(link)).encode();
            if self.turns.is_backing_off() {
                meeting.step = Step::Resending { record, rings: None };
                return Ok(None);
            }
            return self.send_shm_terms(meeting, record, None);
        }
        let mut setback = None;
        for index in 0..self.carriers.len() {
            let name = self.carriers[index].traits().name;
            if meeting.peer_has(name) {
                meeting.carrier = Some(index);
                match self.carriers[index].propose(link, meeting.local_address()?) {
                    Ok(card) => {
                        return Ok(meeting
                            .send(&self.terms(link, meeting, name, card))
                            .map(|()| None)?);
                    }
                    Err(error) => setback = Some(self.drop_carrier(link, meeting, error)),
                }
            }
        }
        if !self.can_use_tcp(meeting) {
            return Err(setback.unwrap_or_else(|| meeting.refuse(Refusal::Transport)));
        }
        meeting.send(&self.terms(link, meeting, tcp::TRAITS.name, Vec::new()))?;
        Ok(None)
    }

    fn can_use_tcp(&self, meeting: &Meeting) -> bool {
        self.settings.tcp && meeting.peer_has(tcp::TRAITS.name)
    }

    fn drop_carrier(&mut self, link: LinkId, meeting: &mut Meeting, error: io::Error) -> Setback {
        if let Some(index) = meeting.carrier.take() {
            let (name, peer) = (self.carriers[index].traits().name, meeting.describe());
            let next = if self.can_use_tcp(meeting) { "; using TCP" } else { "" };
            log::warn!("cannot make a {name} link to {peer}: {}{next}", explain(&error));
            self.carriers[index].close(link);
        }
        error.into()
    }

    /// Sends terms with our pool, and from the acceptor with the rings too.
    fn send_shm_terms(
        &mut self,
        meeting: &mut Meeting,
        record: Vec<u8>,
        rings: Option<(shm::Parts, Descriptor)>,
    ) -> Progress {
        let pool = self.shm.iter().map(Shm::pool_file);
        let files: Vec<_> =
            pool.chain(rings.iter().map(|(_, file)| file)).map(AsFd::as_fd).collect();
        match meeting.wire()?.send(&record, &files) {
            Ok(()) => {
                (meeting.step, meeting.deadline) = (Step::AwaitingTerms, None);
                Ok(rings.map(|(parts, _)| Agreed::Shm(parts)))
            }
            Err(error) if error.raw_os_error() == Some(libc::ETOOMANYREFS) => {
                (meeting.step, meeting.deadline) = (Step::Resending { record, rings }, None);
                self.back_off();
                Ok(None)
            }
            Err(error) => Err(error.into()),
        }
    }

    /// Settles which of two links between the same endpoints is kept. A caller that insists knows that
    /// we may have a link to it already, but still gives way to a dial of ours that is under way.
    fn break_tie(
        &mut self,
        link: &mut LinkId,
        meeting: &mut Meeting,
        insists: bool,
    ) -> Result<(), Setback> {
        let is_other = |hello: &&Hello| hello.instance != self.instance;
        let Some(hello) = meeting.hello.as_ref().filter(is_other) else { return Ok(()) };
        let fingerprint = hello.name.fingerprint();
        let ours =
            self.all_meetings().filter(|(_, dial)| !dial.resumes).find_map(|(other, dial)| {
                let same = dial.target.as_ref()?.fingerprint() == fingerprint
                    || dial.hello.as_ref()?.instance == hello.instance;
                // A dial that has not got through may never do so, and gives way.
                let idle = matches!(dial.step, Step::Resting | Step::Connecting);
                same.then_some((other, idle))
            });
        let ours = ours.or_else(|| Some((self.turns.find(fingerprint)?, true)));
        let we_win = self.instance > hello.instance && matches!(ours, Some((_, false)));
        if we_win {
            return Err(meeting.refuse(Refusal::Duplicate));
        }
        if !insists && self.is_linked_to(hello.instance) {
            return Err(meeting.refuse(Refusal::Early));
        }
        ours.map_or(Ok(()), |(other, _)| self.replace_dial(other, link, meeting))
    }

    /// Has a call that we accepted take the place, and the number, of our dial `other`.
    pub(super) fn replace_dial(
        &mut self,
        other: LinkId,
        link: &mut LinkId,
        meeting: &mut Meeting,
    ) -> Result<(), Setback> {
        let Some(mut dial) = self.take_meeting(other) else { return Ok(()) };
        self.hang_up(other, &mut dial);
        self.turns.leave(other);
        self.meetings.retain(|&listed| listed != *link && listed != other);
        self.meetings.push(other);
        self.free.push(std::mem::replace(link, other));
        (meeting.claimed, meeting.resumes, meeting.target) = (true, dial.resumes, dial.target);
        (meeting.began, meeting.attempts) = (dial.began, dial.attempts);
        Ok(self.watch(other, &meeting.wire()?.socket, EventFlags::IN)?)
    }

    /// The acceptor's reply to the dialler's terms.
    fn answer(
        &mut self,
        link: &mut LinkId,
        meeting: &mut Meeting,
        terms: &Terms,
        files: &[OwnedFd],
    ) -> Progress {
        if !meeting.transcript.verify(&self.settings.key, Role::Dialler, &terms.proof) {
            return Err(meeting.refuse(Refusal::Key));
        }
        match terms.resumption.filter(|_| meeting.local_peer.is_none()) {
            Some(resumption) => self.take_resuming_call(link, meeting, resumption)?,
            None => self.break_tie(link, meeting, terms.insist)?,
        }
        if let Some(shm) = self.shm.as_ref().filter(|_| meeting.local_peer.is_some()) {
            let (Some(card), [pool]) = (shm::Card::decode(&terms.card), files) else {
                return Err(garbled("it sent no shared memory"));
            };
            let record = self.terms(*link, meeting, Shm::NAME, shm.card(*link)).encode();
            return self.send_shm_terms(
                meeting,
                record,
                Some(shm::Link::create_parts(card, pool)?),
            );
        }
        let mut setback = None;
        meeting.carrier = self.carriers.iter().position(|c| c.traits().name == terms.transport);
        if let Some(index) = meeting.carrier {
            match self.carriers[index].answer(*link, meeting.local_address()?, &terms.card) {
                Ok(card) => {
                    meeting.send(&self.terms(*link, meeting, &terms.transport, card))?;
                    meeting.step = Step::AwaitingGo;
                    // It has proved the key, and keep-alive will show if it is gone.
                    meeting.deadline = None;
                    return Ok(None);
                }
                Err(error) => setback = Some(self.drop_carrier(*link, meeting, error)),
            }
        }
        if !self.can_use_tcp(meeting) {
            return Err(setback.unwrap_or_else(|| meeting.refuse(Refusal::Transport)));
        }
        meeting.send(&self.terms(*link, meeting, tcp::TRAITS.name, Vec::new()))?;
        Ok(Some(Agreed::Tcp))
    }

    /// The dialler's last step.
    fn conclude(
        &mut self,
        link: LinkId,
        meeting: &mut Meeting,
        terms: &Terms,
        files: &[OwnedFd],
    ) -> Progress {
        if !meeting.transcript.verify(&self.settings.key, Role::Acceptor, &terms.proof) {
            return Err(refused(Refusal::Key));
        }
        if let (Some(session), Some(theirs)) = (&mut self.sessions[link as usize], terms.resumption)
        {
            session.catch_up(theirs);
        }
        if meeting.local_peer.is_some() {
            let (Some(card), [pool, rings]) = (shm::Card::decode(&terms.card), files) else {
                return Err(garbled("it sent no shared memory"));
            };
            return Ok(Some(Agreed::Shm(shm::Link::map_parts(card, pool, rings)?)));
        }
        if let Some(index) = meeting.carrier.filter(|_| terms.transport != tcp::TRAITS.name) {
            let confirmed = self.carriers[index].confirm(link, &terms.card);
            if let Err(error) = confirmed {
                let setback = self.drop_carrier(link, meeting, error);
                if !self.can_use_tcp(meeting) {
                    return Err(setback);
                }
            }
            meeting.send(&Record::Go(meeting.carrier.is_some()))?;
            return Ok(Some(meeting.carrier.map_or(Agreed::Tcp, Agreed::Carrier)));
        }
        match self.can_use_tcp(meeting) {
            true => Ok(Some(Agreed::Tcp)),
            false => Err(refused(Refusal::Transport)),
        }
    }

    fn establish(&mut self, link: LinkId, meeting: &mut Meeting, agreed: Agreed) -> io::Result<()> {
        if let Some(ticket) = &self.ticket {
            ticket.unwatch(&meeting.wire()?.socket);
            // A TCP link's end is found behind its input. The others' sockets are seldom looked at,
            // and the owner of a connected endpoint may be waiting for nothing but its end.
            if !matches!(agreed, Agreed::Tcp) || !self.settings.listen {
                ticket.watch_for_hang_up(&meeting.wire()?.socket)?;
            }
        }
        if meeting.local_peer.is_none() && self.settings.listen {
            self.note_connection(link, meeting)?;
        }
        let (Some(hello), Some(wire)) = (meeting.hello.take(), meeting.wire.take()) else {
            return Err(Errno::NOTCONN.into());
        };
        let (slot, traits) = match agreed {
            Agreed::Shm(parts) => {
                let pid = meeting.local_peer.unwrap_or(0);
                let traits = self.shm.as_ref().ok_or(Errno::NOTCONN)?.traits();
                (Slot::Shm(Box::new(shm::Link::new(parts, wire.socket, meeting.role, pid))), traits)
            }
            Agreed::Tcp => {
                if let Some(carrier) = meeting.carrier.take() {
                    self.carriers[carrier].close(link);
                }
                self.pace.sockets += 1;
                self.own_sockets.extend((hello.instance == self.instance).then_some(link));
                (Slot::Tcp(Box::new(tcp::Link::new(wire.socket))), tcp::TRAITS)
            }
            Agreed::Carrier(carrier) => {
                self.pace.carried += 1;
                self.pace.carriers_changed = true;
                (
                    Slot::Carried { carrier, socket: Some(wire.socket) },
                    self.carriers[carrier].traits(),
                )
            }
        };
        log::debug!("{} is linked to {} by {}", self.settings.name, hello.name, traits.name);
        self.slots[link as usize] = slot;
        let (Hello { name, instance, .. }, is_dialled) = (hello, meeting.role == Role::Dialler);
        let can_resume = self.sessions[link as usize].is_some();
        self.peers[link as usize] = Some(Peer { name, instance, traits, is_dialled, can_resume });
        self.meetings.retain(|&other| other != link);
        self.heat_ring(link);
        self.pace.stir();
        Ok(())
    }
}
