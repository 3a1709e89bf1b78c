//! One handshake, record by record.
//!
//! When two endpoints dial each other at once, the one with the higher instance refuses the other's
//! call, and the other lets the call that it accepted take the place of its own.

use std::fmt;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::branch::Branch;
use super::host::Result;
use super::paths::Paths;
use super::search::Search;
use super::{
    Branching, Channel, Driver, HandshakeError, Hello, Host, Record, Refusal, Remote, Resumption,
    Role, SHM, STOCK, State, TCP, Terms, Transcript,
};
use crate::rails::Way;
use crate::{Fault, LaneId, Name};

/// A caller gets this long to say who it is.
pub(super) const HELLO_PATIENCE: Duration = Duration::from_secs(10);
/// How soon a transport is asked again whether its packets get through.
const CONFIRM_INTERVAL: Duration = Duration::from_micros(100);

#[derive(PartialEq, Eq)]
pub(super) enum Step {
    /// Dial again at the deadline.
    Resting,
    Connecting,
    AwaitingHello,
    AwaitingTerms,
    /// These terms of ours carry descriptors, and the kernel had too many in flight.
    Resending(Vec<u8>),
    /// Our transport is trying this lane address of the acceptor's.
    Confirming(Vec<u8>),
    AwaitingGo,
    Agreed,
}

pub(super) struct Handshake {
    pub lane: LaneId,
    pub role: Role,
    pub step: Step,
    pub channel: Channel,
    /// The name that we dialled, and may dial again.
    pub target: Option<Name>,
    /// The ways to it.
    pub search: Search,
    /// What a new lane is to be called, and how many connections the peer says that it has had. A dial
    /// keeps it through its attempts, since any of them may have left the peer with the lane up.
    pub resumption: Option<Resumption>,
    /// Whether the engine knows of the lane, and so must hear if it fails.
    pub is_claimed: bool,
    /// See [`Terms::insist`].
    pub insists: bool,
    pub transcript: Transcript,
    /// The peer's.
    pub hello: Option<Hello>,
    /// As much of the next record as has come.
    pub input: Vec<u8>,
    /// The one that our terms name.
    pub transport: &'static str,
    pub began: Instant,
    pub attempts: u32,
    pub deadline: Option<Instant>,
}

impl Handshake {
    pub fn new(lane: LaneId, role: Role, target: Option<Name>, now: Instant) -> Box<Self> {
        Box::new(Self {
            lane,
            role,
            step: Step::Resting,
            channel: Channel::default(),
            is_claimed: target.is_some(),
            target,
            search: Search::default(),
            resumption: None,
            insists: false,
            transcript: Transcript::default(),
            hello: None,
            input: Vec::new(),
            transport: TCP,
            began: now,
            attempts: 0,
            deadline: None,
        })
    }

    /// Forgets what was said on a channel that has gone.
    pub fn rest(&mut self) {
        (self.step, self.transcript, self.input) =
            (Step::Resting, Transcript::default(), Vec::new());
        if self.transport == STOCK {
            (self.transport, self.hello) = (TCP, None);
        }
        self.resumption.take_if(|_| self.role == Role::Acceptor);
    }

    /// Whether it is a dial whose terms have left, in this attempt or an earlier one.
    pub fn has_proposed(&self) -> bool {
        self.role == Role::Dialler && self.resumption.is_some()
    }

    pub fn dialled_way(&self) -> Option<Way> {
        self.search.way().filter(|_| self.role == Role::Dialler)
    }

    /// Whether it has dialled an address at which there may be another host, and has yet to find the peer.
    pub fn is_guessing(&self) -> bool {
        let is_early = !self.is_through() || self.step == Step::AwaitingHello;
        self.role == Role::Dialler && self.search.is_guess() && is_early
    }

    /// Moves on if the way is to blame. Otherwise, or after the last way, it gives the failure to act on.
    pub fn try_next_way(&mut self, failure: HandshakeError) -> Option<HandshakeError> {
        let fault = match failure {
            HandshakeError::Absent(fault) if self.role == Role::Dialler => fault,
            HandshakeError::Final(..) if self.is_guessing() => Fault::Unreachable,
            HandshakeError::Transient(fault, _) if self.is_guessing() => fault,
            failure => return Some(failure),
        };
        self.search.fail(fault).map(HandshakeError::Absent)
    }

    /// See [`Remote::seen_as`].
    pub fn seen_as(&self) -> Option<SocketAddr> {
        let (hello, (_, seen)) = self.hello.as_ref().zip(self.channel.addresses)?;
        let plain = |address: SocketAddr| (address.ip().to_canonical(), address.port());
        let is_loopback = |address| plain(address).0.is_loopback();
        let is_translated = hello.from.map(plain) != Some(plain(seen));
        let is_anybodys = hello.name.address().is_some_and(is_loopback) && !is_loopback(seen);
        (is_translated || is_anybodys).then_some(seen)
    }

    /// Whether it has reached the peer. A dial that has not may never do so, and gives way.
    pub fn is_through(&self) -> bool {
        !matches!(self.step, Step::Resting | Step::Connecting)
    }

    fn needs_go(&self) -> bool {
        ![SHM, TCP].contains(&self.transport)
    }
}

/// The other end, for the log.
impl fmt::Display for Handshake {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.target.as_ref().or(self.hello.as_ref().map(|hello| &hello.name));
        match (name, self.channel.addresses) {
            (Some(name), _) => name.fmt(f),
            // With no port, so that the warnings about one that keeps calling count as repeats.
            (None, Some((_, theirs))) => write!(f, "a caller at {}", theirs.ip()),
            (None, None) => f.write_str("a process on this host"),
        }
    }
}

impl From<Refusal> for HandshakeError {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Duplicate => Self::Duplicate,
            Refusal::Early => Self::Early,
            Refusal::Forgotten => Self::Final(Fault::Forgotten, refusal.to_string()),
            _ => Self::Final(Fault::Refused, refusal.to_string()),
        }
    }
}

fn protocol_violation(reason: impl ToString) -> HandshakeError {
    HandshakeError::Final(Fault::ProtocolViolation, reason.to_string())
}

impl<H: Host> Driver<'_, H> {
    /// Goes on with a lane's handshake, because its channel may have news.
    pub fn advance(&mut self, lane: LaneId) {
        self.step(lane);
        self.advance_dial_queue();
    }

    pub(super) fn step(&mut self, lane: LaneId) {
        let Some(mut handshake) = self.all.take(lane) else { return };
        let mut outcome = self.converse(&mut handshake);
        if outcome.is_ok() && handshake.step == Step::Agreed {
            if let Some(probe) = self.all.branch(handshake.lane).filter(|branch| branch.is_probe) {
                return self.end_probe(&handshake, probe.trunk);
            }
            outcome = self.establish(&handshake);
            if outcome.is_ok() {
                return;
            }
        }
        self.settle(handshake, outcome);
    }

    /// Goes as far as the peer's records allow.
    fn converse(&mut self, handshake: &mut Handshake) -> Result {
        match &handshake.step {
            Step::Connecting => return self.greet(handshake),
            Step::Resending(terms) => return self.send_terms(terms.clone(), handshake),
            Step::Confirming(theirs) => {
                let theirs = theirs.clone();
                // An acceptor that has hung up will not answer the transport either.
                if handshake.input.is_empty() {
                    self.receive_more(handshake, 1)?;
                }
                return self.confirm(theirs, handshake);
            }
            _ => {}
        }
        if self.may_hear_greeting(handshake) && !self.hear_greeting(handshake)? {
            return Ok(());
        }
        while matches!(handshake.step, Step::AwaitingHello | Step::AwaitingTerms | Step::AwaitingGo)
            && let Some((record, bytes)) = self.receive(handshake)?
        {
            match (record, &handshake.step, handshake.role) {
                (Record::Refuse(refusal), ..) => return Err(refusal.into()),
                (Record::Hello(hello), Step::AwaitingHello, _) => {
                    let has_spoken = !handshake.transcript.is_empty();
                    handshake.transcript.add(&bytes);
                    self.on_hello(handshake, hello, has_spoken)?;
                }
                (Record::Terms(terms), Step::AwaitingTerms, Role::Acceptor) => {
                    self.on_proposal(handshake, terms)?;
                }
                (Record::Terms(terms), Step::AwaitingTerms, Role::Dialler) => {
                    self.on_answer(handshake, terms)?;
                }
                (Record::Go(_), Step::AwaitingGo, Role::Dialler) => handshake.step = Step::Agreed,
                (Record::Go(works), Step::AwaitingGo, _) if works || self.has_tcp(handshake) => {
                    handshake.transport = if works { handshake.transport } else { TCP };
                    handshake.step = Step::Agreed;
                    self.host.send(handshake.lane, &bytes)?;
                }
                _ => return Err(protocol_violation("its handshake is out of order")),
            }
        }
        Ok(())
    }

    /// The next record and its bytes, once all have come. It reads nothing beyond them.
    fn receive(&mut self, handshake: &mut Handshake) -> Result<Option<(Record, Vec<u8>)>> {
        while let Ok(missing @ 1..) = Record::missing(&handshake.input) {
            if !self.receive_more(handshake, missing)? {
                return Ok(None);
            }
        }
        let input = &mut handshake.input;
        match Record::decode(input) {
            Ok(record) => Ok(Some((record, std::mem::take(input)))),
            Err(malformed) => {
                self.refuse(handshake, Refusal::Unreadable);
                Err(protocol_violation(malformed))
            }
        }
    }

    /// Adds up to `most` bytes to the input, and says whether any had come.
    pub(super) fn receive_more(&mut self, handshake: &mut Handshake, most: usize) -> Result<bool> {
        let mut room = vec![0; most];
        let count = self.host.receive(handshake.lane, &mut room)?;
        handshake.input.extend(&room[..count]);
        Ok(count > 0)
    }

    pub(super) fn refuse(&mut self, handshake: &Handshake, refusal: Refusal) -> HandshakeError {
        let _ = self.host.send(handshake.lane, &Record::Refuse(refusal).encode());
        match refusal {
            Refusal::Duplicate | Refusal::Early | Refusal::Forgotten => {
                HandshakeError::Final(Fault::Closed, refusal.to_string())
            }
            _ => refusal.into(),
        }
    }

    /// Begins, if the channel is open.
    pub(super) fn greet(&mut self, handshake: &mut Handshake) -> Result {
        handshake.step = Step::Connecting;
        let Some(channel) = self.host.channel(handshake.lane)? else { return Ok(()) };
        (handshake.channel, handshake.step) = (channel, Step::AwaitingHello);
        if handshake.role == Role::Acceptor {
            return Ok(());
        }
        handshake.deadline = handshake.is_guessing().then(|| self.now + HELLO_PATIENCE);
        if self.open_for_stock(handshake)? { Ok(()) } else { self.say_hello(handshake) }
    }

    fn transports(&self, handshake: &Handshake) -> &[&'static str] {
        let (all, stripe) = (
            &self.all.identity.transports,
            self.all.branch(handshake.lane).filter(|it| !it.is_probe),
        );
        match stripe.and_then(|stripe| all.get(self.all.identity.rank(stripe.transport?))) {
            _ if handshake.channel.is_local => &[SHM],
            Some(only) => std::slice::from_ref(only),
            None => all,
        }
    }

    /// The common transports. The one that a lane is to resume on, or that a probe is to try, comes first,
    /// unless it has fallen silent.
    fn proposals(&self, dial: &Handshake) -> Vec<&'static str> {
        let mut transports = self.common_transports(dial);
        let placement = self.all.session(dial.lane).map(|session| &session.placement);
        let first =
            placement.map(|it| it.transport).or_else(|| self.all.branch(dial.lane)?.transport);
        let is_silent = placement.is_some_and(|it| it.is_silent);
        transports.sort_by_key(|&it| (Some(it) == first) == is_silent);
        transports
    }

    /// See [`Remote::stripes_on`].
    fn stripes_on(&self, handshake: &Handshake, paths: &Paths) -> Option<&'static str> {
        let common = self.common_transports(handshake);
        match self.all.identity.twins.filter(|twins| twins.iter().all(|it| common.contains(it))) {
            _ if handshake.transport == TCP => paths.can_stripe().then_some(TCP),
            Some([one, other] | [other, one]) if one == handshake.transport => Some(other),
            _ => None,
        }
    }

    /// The transports that both ends have, best first.
    fn common_transports(&self, handshake: &Handshake) -> Vec<&'static str> {
        let theirs = || handshake.hello.iter().flat_map(|hello| &hello.transports);
        let ours = self.transports(handshake).iter().copied();
        ours.filter(|name| theirs().any(|other| other == name)).collect()
    }

    fn has_tcp(&self, handshake: &Handshake) -> bool {
        self.common_transports(handshake).contains(&TCP)
    }

    pub(super) fn say_hello(&mut self, handshake: &mut Handshake) -> Result {
        let mut name = self.all.identity.name.clone();
        if let (Name::Ip(address), Some((ours, _))) = (&mut name, handshake.channel.addresses)
            && address.ip().is_unspecified()
        {
            address.set_ip(ours.ip());
        }
        let transports = self.transports(handshake).iter().map(|&it| it.into()).collect();
        let record = Record::Hello(Hello {
            instance: self.all.identity.instance,
            nonce: self.host.nonce()?,
            name,
            transports,
            rails: self.all.identity.rails.addresses(),
            from: handshake.channel.addresses.map(|(ours, _)| ours),
            is_firewalled: self.all.identity.is_firewalled,
        })
        .encode();
        handshake.transcript.add(&record);
        self.host.send(handshake.lane, &record)
    }

    /// Says `Hello` in return, unless it `has_spoken`. The dialler proposes the best transport that both have.
    fn on_hello(&mut self, handshake: &mut Handshake, hello: Hello, has_spoken: bool) -> Result {
        let (identity, branch) = (&self.all.identity, self.all.branch(handshake.lane));
        let is_another = match self.all.session(branch.map_or(handshake.lane, |it| it.trunk)) {
            Some(session) => session.instance != hello.instance,
            None if handshake.is_guessing() && !handshake.channel.is_local => {
                handshake.target.as_ref().map(Name::fingerprint) != Some(hello.name.fingerprint())
            }
            None => false,
        };
        if is_another {
            return Err(HandshakeError::Absent(Fault::Unreachable));
        }
        handshake.insists |=
            hello.instance == identity.instance || self.all.has_lane_to(hello.instance);
        (handshake.hello, handshake.step) = (Some(hello), Step::AwaitingTerms);
        if !has_spoken {
            self.say_hello(handshake)?;
        }
        if handshake.role == Role::Dialler {
            return self.offer_terms(self.proposals(handshake), None, handshake);
        }
        // One of our own user's processes may wait long for its turn, and cannot die unseen.
        let is_trusted = handshake.is_claimed || handshake.channel.is_local;
        let patience = self.all.identity.peer_timeout.max(HELLO_PATIENCE);
        handshake.deadline = (!is_trusted).then(|| self.now + patience);
        Ok(())
    }

    /// Sends terms for the first of `transports` that can make its half of the lane.
    fn offer_terms(
        &mut self,
        transports: Vec<&'static str>,
        theirs: Option<&[u8]>,
        handshake: &mut Handshake,
    ) -> Result {
        let mut failure = None;
        for transport in transports {
            handshake.transport = transport;
            let lane_address = match self.host.open(handshake.lane, transport, theirs) {
                Ok(lane_address) => lane_address,
                Err(error) => {
                    failure = Some(self.transport_failed(handshake, error));
                    continue;
                }
            };
            let (resumption, branching) = self.purpose(handshake);
            let terms = Record::Terms(Terms {
                proof: handshake.transcript.prove(&self.all.identity.key, handshake.role),
                insist: handshake.insists,
                resumption,
                branching,
                transport: transport.into(),
                lane_address,
            });
            let is_proposal = handshake.channel.is_local && handshake.role == Role::Dialler;
            if is_proposal && self.all.dial_queue.is_backing_off() {
                handshake.step = Step::Resending(terms.encode());
                return Ok(());
            }
            return self.send_terms(terms.encode(), handshake);
        }
        Err(failure.unwrap_or_else(|| self.refuse(handshake, Refusal::Transport)))
    }

    /// What our terms say of the lane that the connection is for.
    fn purpose(&self, handshake: &mut Handshake) -> (Option<Resumption>, Option<Branching>) {
        let resumption = |lane| self.all.session(lane).map(|session| session.resumption);
        if let Some(Branch { trunk, is_probe, .. }) = self.all.branch(handshake.lane) {
            return (None, resumption(trunk).map(|it| Branching { token: it.token, is_probe }));
        }
        if !self.all.resumes(handshake) && self.can_resume(handshake) {
            let token = handshake.transcript.token();
            handshake.resumption.get_or_insert(Resumption { token, connections: 0 });
        }
        (resumption(handshake.lane).or(handshake.resumption), None)
    }

    fn can_resume(&self, handshake: &Handshake) -> bool {
        self.all.identity.listens && !handshake.channel.is_local && handshake.transport != STOCK
    }

    fn transport_failed(&self, handshake: &Handshake, error: HandshakeError) -> HandshakeError {
        if !handshake.needs_go() || self.all.branch(handshake.lane).is_some() {
            return error;
        }
        let (transport, (fault, reason)) = (handshake.transport, error.into_fault());
        let next = if self.has_tcp(handshake) { "; using TCP" } else { "" };
        // A lane that resumes on another transport has a warning of its own.
        let is_routine = self.all.resumes(handshake) && self.has_tcp(handshake);
        let level = if is_routine { log::Level::Info } else { log::Level::Warn };
        log::log!(level, "cannot make a {transport} lane to {handshake}: {reason}{next}");
        HandshakeError::Transient(fault, reason)
    }

    fn send_terms(&mut self, terms: Vec<u8>, handshake: &mut Handshake) -> Result {
        // A caller has proved the key by now, and keep-alive will show if it is gone.
        handshake.deadline = None;
        handshake.step = match self.host.send(handshake.lane, &terms) {
            Ok(()) if handshake.role == Role::Dialler => Step::AwaitingTerms,
            Ok(()) if handshake.needs_go() => Step::AwaitingGo,
            Ok(()) => Step::Agreed,
            Err(HandshakeError::Congested) => {
                self.host.wake_at(self.all.dial_queue.back_off(self.now));
                Step::Resending(terms)
            }
            Err(error) => return Err(error),
        };
        Ok(())
    }

    /// The acceptor's reply to the dialler's terms.
    fn on_proposal(&mut self, call: &mut Handshake, terms: Terms) -> Result {
        if !call.transcript.verify(&self.all.identity.key, Role::Dialler, &terms.proof) {
            return Err(self.refuse(call, Refusal::Key));
        }
        match (terms.branching, terms.resumption) {
            _ if !self.can_resume(call) => self.break_tie(call, terms.insist)?,
            (Some(branching), _) => self.join(call, branching)?,
            (_, Some(theirs))
                if theirs.connections > 0
                    || self.all.find_session(call, theirs.token).is_some() =>
            {
                self.resume_by(call, theirs)?
            }
            (_, theirs) => {
                call.resumption = theirs.map(|it| Resumption { token: it.token ^ 1, ..it });
                self.break_tie(call, terms.insist)?
            }
        }
        let mut transports = self.common_transports(call);
        let placement = self.all.session(call.lane).map(|session| &session.placement);
        let silent =
            placement.filter(|it| it.is_silent && self.has_tcp(call)).map(|it| it.transport);
        transports.retain(|&name| name == terms.transport && Some(name) != silent || name == TCP);
        self.offer_terms(transports, Some(&terms.lane_address), call)
    }

    /// Settles which of two lanes between the same endpoints is kept. A caller that insists knows that
    /// we may have a lane to it already, but still gives way to a dial of ours that is under way.
    fn break_tie(&mut self, call: &mut Handshake, insists: bool) -> Result {
        let instance = self.all.identity.instance;
        let Some(hello) = call.hello.as_ref().filter(|hello| hello.instance != instance) else {
            return Ok(());
        };
        let (fingerprint, may_be_another) = (hello.name.fingerprint(), call.seen_as().is_some());
        let is_first =
            |it: &&Handshake| !self.all.resumes(it) && self.all.branch(it.lane).is_none();
        let ours = self.all.under_way().filter(is_first).find_map(|dial| {
            // Whoever has answered at the name has a better right to it than a caller behind NAT.
            let has_reached = dial.is_through() && !dial.is_guessing() || dial.has_proposed();
            let is_same = dial.target.as_ref()?.fingerprint() == fingerprint
                && !(may_be_another && dial.hello.is_some())
                || dial.hello.as_ref()?.instance == hello.instance;
            is_same.then_some((dial.lane, has_reached))
        });
        let ours = ours.or_else(|| Some((self.all.dial_queue.find(fingerprint)?, false)));
        if instance > hello.instance && matches!(ours, Some((_, true))) {
            return Err(self.refuse(call, Refusal::Duplicate));
        }
        if !insists && self.all.has_lane_to(hello.instance) {
            return Err(self.refuse(call, Refusal::Early));
        }
        ours.map_or(Ok(()), |(lane, _)| self.replace_dial(lane, call))
    }

    /// Has a call that we accepted take the place, and the number, of our dial on `lane`.
    pub(super) fn replace_dial(&mut self, lane: LaneId, call: &mut Handshake) -> Result {
        let Some(dial) = self.all.take(lane) else { return Ok(()) };
        self.host.hang_up(lane, self.all.resumes(&dial));
        self.all.dial_queue.leave(lane);
        self.all.unlist(lane);
        self.all.opening.push(lane);
        let before = std::mem::replace(&mut call.lane, lane);
        self.all.deallocate(before);
        (call.is_claimed, call.target, call.search) = (true, dial.target, dial.search);
        (call.began, call.attempts) = (dial.began, dial.attempts);
        self.host.renumber(before, lane)
    }

    /// The dialler's reply to the acceptor's terms.
    fn on_answer(&mut self, dial: &mut Handshake, terms: Terms) -> Result {
        if !dial.transcript.verify(&self.all.identity.key, Role::Acceptor, &terms.proof) {
            return Err(Refusal::Key.into());
        }
        let session = self.all.lanes[dial.lane as usize].session.as_mut();
        let ours = session.map(|session| &mut session.resumption).or(dial.resumption.as_mut());
        if let Some((ours, theirs)) = ours.zip(terms.resumption) {
            ours.catch_up(theirs);
        }
        if terms.transport == dial.transport {
            return self.confirm(terms.lane_address, dial);
        }
        if terms.transport != TCP || !self.has_tcp(dial) {
            return Err(Refusal::Transport.into());
        }
        (dial.transport, dial.step) = (TCP, Step::Agreed);
        Ok(())
    }

    fn confirm(&mut self, theirs: Vec<u8>, dial: &mut Handshake) -> Result {
        let needs_go = dial.needs_go();
        match self.host.confirm(dial.lane, &theirs) {
            Ok(true) => {}
            Ok(false) => {
                dial.step = Step::Confirming(theirs);
                dial.deadline = Some(self.now + CONFIRM_INTERVAL);
                return Ok(());
            }
            Err(error) => {
                let failure = self.transport_failed(dial, error);
                dial.transport = if needs_go && self.has_tcp(dial) { TCP } else { Err(failure)? };
            }
        }
        (dial.step, dial.deadline) = (if needs_go { Step::AwaitingGo } else { Step::Agreed }, None);
        let go = Record::Go(dial.transport != TCP);
        if needs_go { self.host.send(dial.lane, &go.encode()) } else { Ok(()) }
    }

    fn establish(&mut self, handshake: &Handshake) -> Result {
        let Handshake { lane, role, transport, .. } = *handshake;
        let hello = handshake.hello.as_ref().ok_or(Refusal::Unreadable)?;
        let (can_resume, branch) = (self.can_resume(handshake), self.all.branch(lane));
        let name = handshake.target.as_ref().unwrap_or(&hello.name);
        let new_paths = (can_resume && branch.is_none() && !self.all.resumes(handshake))
            .then(|| Paths::new(&self.all.identity.rails, handshake, name, self.now));
        let paths = self.all.session(lane).map(|session| &session.paths).or(new_paths.as_ref());
        let is_resumed = handshake.resumption.is_some_and(|it| it.connections > 0);
        let remote = Remote {
            name: hello.name.clone(),
            instance: hello.instance,
            transport,
            role,
            can_resume,
            is_resumed: is_resumed || self.all.resumes(handshake),
            seen_as: handshake.seen_as().filter(|_| role == Role::Acceptor),
            is_firewalled: hello.is_firewalled,
            has_spare: branch.is_some() || paths.is_some_and(Paths::has_spare),
            stripes_on: paths.and_then(|paths| self.stripes_on(handshake, paths)),
            connection: handshake.transcript.token() as u32,
            trunk: branch.map(|branch| branch.trunk),
        };
        self.host.establish(lane, &remote)?;
        match (branch, new_paths) {
            (Some(branch), _) => _ = self.all.note_stripe(branch, None),
            (_, Some(paths)) => self.all.start_session(handshake, &remote, paths, self.now),
            _ => self.note_connection(handshake),
        }
        log::debug!("{} has a {transport} lane to {}", self.all.identity.name, remote.name);
        self.all.unlist(lane);
        self.all.lanes[lane as usize].state = State::Up(Box::new(remote));
        Ok(())
    }
}
