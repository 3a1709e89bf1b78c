//! Carrying on a lane between hosts after its connection has broken.
//!
//! Both ends dial at once, since either may be the only one that knows, or the only one that can. If both
//! get through, the call from the end that dialled first is kept. An orderly end of the stream, a refused
//! dial or another endpoint at the address means that the peer closed or died.
//!
//! A lane with several ways tries each in turn, and so leaves a rail that has failed.

use std::time::{Duration, Instant};

use super::host::Result;
use super::paths::{Backoff, Paths, Placement};
use super::steps::Handshake;
use super::{
    Driver, HandshakeError, Handshakes, Host, Refusal, Remote, Resumption, Role, State, TCP,
};
use crate::{Fault, LaneId, Name};

/// How long a caller whose own address refuses us gets to call again. It may be behind NAT.
const CALLER_PATIENCE: Duration = Duration::from_secs(1);
/// How long the other ways get after one has been silent for the whole of the peer's timeout.
const LAST_CHANCE: Duration = Duration::from_secs(5);
const PAUSES: (Duration, Duration) = (Duration::from_millis(1), Duration::from_millis(500));

/// What a lane keeps from one connection to the next.
pub(super) struct Session {
    pub resumption: Resumption,
    pub instance: u64,
    pub name: Name,
    pub paths: Paths,
    pub placement: Placement,
    role: Role,
    /// Whether the peer is known to listen at that name.
    is_proven: bool,
    /// Its connection ended in a way that shows the peer to be gone.
    is_over: bool,
}

impl Resumption {
    /// One end may have counted a connection that the other never saw come up.
    pub(super) fn catch_up(&mut self, theirs: Self) {
        self.connections = self.connections.max(theirs.connections);
    }
}

impl Handshakes {
    /// Notes how a lane's channel has ended, which decides whether it can resume.
    pub fn note_fault(&mut self, lane: LaneId, fault: Fault) {
        if let Some(session) = &mut self.lanes[lane as usize].session {
            session.is_over |= match fault {
                Fault::Reset | Fault::Silent | Fault::System(_) => false,
                Fault::TimedOut => !session.paths.has_spare(),
                _ => true,
            };
        }
    }

    /// Whether a handshake is to carry on its lane's session.
    pub(super) fn resumes(&self, handshake: &Handshake) -> bool {
        self.lanes[handshake.lane as usize].session.is_some()
    }

    /// The lane that a caller means by `token`.
    pub(super) fn find_session(&self, call: &Handshake, token: u64) -> Option<LaneId> {
        let caller = (token ^ 1, call.hello.as_ref()?.instance);
        let is_it = |it: &Session| !it.is_over && (it.resumption.token, it.instance) == caller;
        (0..self.lanes.len() as LaneId).find(|&lane| self.session(lane).is_some_and(is_it))
    }

    pub(super) fn start_session(
        &mut self,
        first: &Handshake,
        remote: &Remote,
        paths: Paths,
        now: Instant,
    ) {
        let Some(Resumption { token, connections }) = first.resumption else { return };
        let (role, name) = (first.role, first.target.as_ref().unwrap_or(&remote.name));
        let source = first.channel.addresses.map(|(_, theirs)| theirs.ip());
        let has_called_from_home = paths.way().is_some_and(|home| Some(home.to.ip()) == source);
        self.lanes[first.lane as usize].session = Some(Box::new(Session {
            resumption: Resumption { token, connections: connections.saturating_add(1) },
            instance: remote.instance,
            is_proven: role == Role::Dialler || has_called_from_home && !remote.is_firewalled,
            name: name.clone(),
            paths,
            placement: Placement {
                transport: remote.transport,
                is_silent: false,
                best: self.identity.rank(remote.transport),
                probes: 0,
                twin: Backoff::new(now),
            },
            role,
            is_over: false,
        }));
    }
}

impl<H: Host> Driver<'_, H> {
    /// Counts another of a lane's connections, and sees to its return if it is not where it began.
    pub(super) fn note_connection(&mut self, handshake: &Handshake) {
        let Some(session) = &mut self.all.lanes[handshake.lane as usize].session else { return };
        let Session { resumption, paths, name, role, placement, .. } = &mut **session;
        resumption.connections = resumption.connections.saturating_add(1);
        log::info!("the lane to {name} has a new connection");
        let before = paths.way();
        paths.current = paths.find(&self.all.identity.rails, handshake).unwrap_or(paths.current);
        let (now, is_home) = (paths.way(), paths.current == 0);
        let (name, rank) = (name.clone(), self.all.identity.rank(handshake.transport));
        let left = std::mem::replace(&mut placement.transport, handshake.transport);
        (placement.is_silent, placement.best) = (false, placement.best.min(rank));
        placement.twin = Backoff::new(self.now);
        if *role == Role::Dialler && (!is_home || rank > placement.best) {
            let mut backoff = Backoff::new(self.now);
            backoff.take(self.now);
            self.host.wake_at(backoff.due);
            self.all.displaced.push((handshake.lane, backoff));
        }
        before.filter(|_| before != now && !is_home).inspect(|&way| self.all.note_outage(way));
        now.inspect(|&way| self.all.note_working(way));
        self.all.note_transport(left, handshake.transport, &name);
    }

    /// Drops a lane's connection, and starts to make another to the same endpoint. False means that the
    /// peer is gone, and that nothing was done.
    pub fn redial(&mut self, lane: LaneId, fault: Fault) -> bool {
        let session = self.all.lanes.get_mut(lane as usize).and_then(|lane| lane.session.as_mut());
        let Some(session) = session.filter(|it| !it.is_over && fault != Fault::ProtocolViolation)
        else {
            return false;
        };
        let mut handshake =
            Handshake::new(lane, Role::Dialler, Some(session.name.clone()), self.now);
        // An adapter's silence says nothing of the way that its handshake took.
        let is_adapter_silent = fault == Fault::Silent && session.placement.transport != TCP;
        let is_way_silent = matches!(fault, Fault::Silent | Fault::TimedOut) && !is_adapter_silent;
        session.placement.is_silent |= is_adapter_silent;
        handshake.search = session.paths.search(is_way_silent);
        if fault == Fault::TimedOut {
            let spent = self.all.identity.peer_timeout.saturating_sub(LAST_CHANCE);
            handshake.began = self.now.checked_sub(spent).unwrap_or(self.now);
        }
        self.disconnect(lane);
        let outcome = self.connect(&mut handshake);
        self.start(handshake, outcome);
        true
    }

    /// How long to wait before dialling again, if at all.
    pub(super) fn redial_pause(
        &self,
        dial: &Handshake,
        failure: HandshakeError,
    ) -> Result<Duration> {
        let session = self.all.lanes[dial.lane as usize].session.as_ref();
        let (patience, fault) = match failure {
            HandshakeError::Final(..) => return Err(failure),
            HandshakeError::Absent(Fault::Unreachable) if session.is_none_or(|it| it.is_proven) => {
                (Duration::ZERO, Fault::Closed)
            }
            HandshakeError::Absent(Fault::Unreachable) => (CALLER_PATIENCE, Fault::Closed),
            _ => (self.all.identity.peer_timeout, Fault::TimedOut),
        };
        match self.now - dial.began {
            age if age < patience => Ok((age / 2).clamp(PAUSES.0, PAUSES.1)),
            _ => Err(HandshakeError::Absent(fault)),
        }
    }

    /// Lets a call carry on the lane that it names, once the engine has let go of the last connection.
    pub(super) fn resume_by(&mut self, call: &mut Handshake, theirs: Resumption) -> Result {
        let found = self.all.find_session(call, theirs.token);
        let is_ours =
            |dial: &Handshake| dial.resumption.is_some_and(|it| it.token ^ 1 == theirs.token);
        let is_dialling = self.all.under_way().any(is_ours);
        let found = found.and_then(|number| {
            let lane = &mut self.all.lanes[number as usize];
            Some((number, &lane.state, lane.session.as_mut()?))
        });
        let refusal = match found {
            // Only the caller has had it up. Our dial resumes it.
            None if is_dialling => Refusal::Early,
            None => Refusal::Forgotten,
            Some((_, State::Opening(ours), session))
                if (session.role, ours.role) == (Role::Dialler, Role::Dialler)
                    && ours.is_through() =>
            {
                Refusal::Duplicate
            }
            Some((lane, State::Opening(_), session)) => {
                session.resumption.catch_up(theirs);
                return self.replace_dial(lane, call);
            }
            // Only the caller has seen it break.
            Some((lane, State::Up(_), session))
                if theirs.connections.max(1) >= session.resumption.connections =>
            {
                self.take_down(lane, Fault::Reset);
                Refusal::Early
            }
            Some(_) => Refusal::Early,
        };
        Err(self.refuse(call, refusal))
    }
}
