//! Carrying on a lane between hosts after its connection has broken.
//!
//! Both ends dial at once, since either may be the only one that knows, or the only one that can. If both
//! get through, the call from the end that dialled first is kept. An orderly end of the stream, a refused
//! dial or another endpoint at the address means that the peer closed or died.

use std::time::Duration;

use super::host::Result;
use super::steps::Handshake;
use super::{Driver, HandshakeError, Handshakes, Host, Refusal, Remote, Resumption, Role, State};
use crate::{Fault, LaneId, Name};

/// How long a caller whose own address refuses us gets to call again. It may be behind NAT.
const CALLER_PATIENCE: Duration = Duration::from_secs(1);
const PAUSES: (Duration, Duration) = (Duration::from_millis(1), Duration::from_millis(500));

/// What a lane keeps from one connection to the next.
pub(super) struct Session {
    pub resumption: Resumption,
    pub instance: u64,
    name: Name,
    role: Role,
    /// Whether the peer is known to listen at that name.
    is_proven: bool,
    /// Its connection ended in a way that shows the peer to be gone.
    is_over: bool,
}

impl Session {
    /// One end may have counted a connection that the other never saw come up.
    pub fn catch_up(&mut self, theirs: Resumption) {
        self.resumption.connections = self.resumption.connections.max(theirs.connections);
    }
}

impl Handshakes {
    /// Notes how a lane's channel has ended, which decides whether it can resume.
    pub fn note_fault(&mut self, lane: LaneId, fault: Fault) {
        if let Some(session) = &mut self.lanes[lane as usize].session {
            session.is_over |= !matches!(fault, Fault::Reset | Fault::System(_));
        }
    }

    /// Whether a handshake is to carry on its lane's session.
    pub(super) fn resumes(&self, handshake: &Handshake) -> bool {
        self.lanes[handshake.lane as usize].session.is_some()
    }

    /// Starts a lane's session, or counts another of its connections.
    pub(super) fn note_connection(&mut self, handshake: &Handshake, remote: &Remote) {
        let session = &mut self.lanes[handshake.lane as usize].session;
        if let Some(Session { resumption, .. }) = session.as_deref_mut() {
            resumption.connections = resumption.connections.saturating_add(1);
            return log::info!("the lane to {} has a new connection", remote.name);
        }
        let (role, name) = (handshake.role, handshake.target.as_ref().unwrap_or(&remote.name));
        let source = handshake.channel.addresses.map(|(_, theirs)| theirs.ip());
        *session = Some(Box::new(Session {
            resumption: Resumption { token: handshake.transcript.token(role), connections: 1 },
            instance: remote.instance,
            is_proven: role == Role::Dialler
                || matches!(name, Name::Ip(claimed) if Some(claimed.ip()) == source),
            name: name.clone(),
            role,
            is_over: false,
        }));
    }
}

impl<H: Host> Driver<'_, H> {
    /// Drops a lane's connection, and starts to make another to the same endpoint. False means that the
    /// peer is gone, and that nothing was done.
    pub fn redial(&mut self, lane: LaneId, fault: Fault) -> bool {
        let session = self.all.lanes.get(lane as usize).and_then(|lane| lane.session.as_ref());
        let Some(session) = session.filter(|it| !it.is_over && fault != Fault::ProtocolViolation)
        else {
            return false;
        };
        let mut handshake =
            Handshake::new(lane, Role::Dialler, Some(session.name.clone()), self.now);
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
        let caller = (theirs.token ^ 1, call.hello.as_ref().map(|hello| hello.instance));
        let found = (0..).zip(&mut self.all.lanes).find_map(|(number, lane)| {
            let session = lane.session.as_mut().filter(|session| !session.is_over)?;
            let is_it = (session.resumption.token, Some(session.instance)) == caller;
            is_it.then_some((number, &lane.state, session))
        });
        let refusal = match found {
            None => Refusal::Forgotten,
            Some((_, State::Opening(ours), session))
                if (session.role, ours.role) == (Role::Dialler, Role::Dialler)
                    && ours.is_through() =>
            {
                Refusal::Duplicate
            }
            Some((lane, State::Opening(_), session)) => {
                session.catch_up(theirs);
                return self.replace_dial(lane, call);
            }
            // Only the caller has seen it break.
            Some((lane, State::Up(_), session))
                if theirs.connections >= session.resumption.connections =>
            {
                self.take_down(lane, Fault::Reset);
                Refusal::Early
            }
            Some(_) => Refusal::Early,
        };
        Err(self.refuse(call, refusal))
    }
}
