//! Carrying on a lane between hosts after its connection has broken.
//!
//! Both ends dial at once, since either may be the only one that knows, or the only one that can. If both
//! get through, the call from the end that dialled first is kept. An orderly end of the stream, a refused
//! dial or another endpoint at the address means that the peer closed or died.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use rustix::io::Errno;
use selvedge_protocol::Name;
use selvedge_protocol::handshake::{Refusal, Resumption, Role};

use super::{Handshake, HandshakeError, Step};
use crate::network::{Network, Slot};
use crate::{Event, Fault, LaneId};

/// How long a caller whose own address refuses us gets to call again. It may be behind NAT.
const CALLER_PATIENCE: Duration = Duration::from_secs(1);
const PAUSES: (Duration, Duration) = (Duration::from_millis(1), Duration::from_millis(500));

/// What a lane keeps from one connection to the next.
pub(in crate::network) struct Session {
    pub(super) resumption: Resumption,
    pub(super) instance: u64,
    name: Name,
    role: Role,
    /// Whether the peer is known to listen at that name.
    is_proven: bool,
    /// Its connection ended in a way that shows the peer to be gone.
    is_over: bool,
}

impl Session {
    pub fn note(&mut self, fault: Fault) {
        self.is_over |= !matches!(fault, Fault::Reset | Fault::System(_));
    }

    /// One end may have counted a connection that the other never saw come up.
    pub(super) fn catch_up(&mut self, theirs: Resumption) {
        self.resumption.connections = self.resumption.connections.max(theirs.connections);
    }
}

impl Network {
    /// Starts a lane's session, or counts another of its connections.
    pub(super) fn note_connection(
        &mut self,
        lane: LaneId,
        handshake: &Handshake,
    ) -> io::Result<()> {
        let hello = handshake.hello.as_ref().ok_or(Errno::NOTCONN)?;
        if let Some(Session { resumption, .. }) = self.sessions[lane as usize].as_deref_mut() {
            resumption.connections = resumption.connections.saturating_add(1);
            log::info!("the lane to {} has a new connection", hello.name);
            return Ok(());
        }
        let source = rustix::net::getpeername(&handshake.wire()?.socket).ok().flatten();
        let source = source.and_then(|source| SocketAddr::try_from(source).ok());
        let is_at = |claimed: &SocketAddr| source.is_some_and(|source| source.ip() == claimed.ip());
        let (role, name) =
            (handshake.role, handshake.target.as_ref().unwrap_or(&hello.name).clone());
        self.sessions[lane as usize] = Some(Box::new(Session {
            resumption: Resumption { token: handshake.transcript.token(role), connections: 1 },
            instance: hello.instance,
            is_proven: role == Role::Dialler || matches!(&name, Name::Ip(at) if is_at(at)),
            name,
            role,
            is_over: false,
        }));
        Ok(())
    }

    /// See [`crate::Lanes::redial`].
    pub(in crate::network) fn begin_resuming(&mut self, lane: LaneId, fault: Fault) -> bool {
        let session = self.sessions.get(lane as usize).and_then(Option::as_ref);
        let Some(session) =
            session.filter(|session| !session.is_over && fault != Fault::ProtocolViolation)
        else {
            return false;
        };
        let mut handshake = Handshake::new(Role::Dialler, Some(session.name.clone()));
        handshake.resumes = true;
        self.vacate(lane);
        self.early.retain(|event| !matches!(*event, Event::Down(other, _) if other == lane));
        let outcome = self.connect(lane, &mut handshake);
        self.begin(lane, handshake, outcome);
        true
    }

    /// How long to wait before dialling again, or why not to.
    pub(super) fn pause_in_resuming(
        &self,
        lane: LaneId,
        handshake: &Handshake,
        failure: HandshakeError,
    ) -> Result<Duration, (Fault, String)> {
        let is_proven =
            self.sessions[lane as usize].as_ref().is_none_or(|session| session.is_proven);
        let (patience, fault) = match failure {
            HandshakeError::Final(fault, reason) => return Err((fault, reason)),
            HandshakeError::Absent(Fault::Unreachable) if is_proven => {
                (Duration::ZERO, Fault::Closed)
            }
            HandshakeError::Absent(Fault::Unreachable) => (CALLER_PATIENCE, Fault::Closed),
            _ => (self.settings.peer_timeout, Fault::TimedOut),
        };
        match handshake.began.elapsed() {
            age if age < patience => Ok((age / 2).clamp(PAUSES.0, PAUSES.1)),
            _ => Err((fault, fault.to_string())),
        }
    }

    /// Lets a call carry on the lane that it names, once the engine has let go of the last connection.
    pub(super) fn take_resuming_call(
        &mut self,
        lane: &mut LaneId,
        handshake: &mut Handshake,
        theirs: Resumption,
    ) -> Result<(), HandshakeError> {
        let caller = (theirs.token ^ 1, handshake.hello.as_ref().map(|hello| hello.instance));
        let found = self.sessions.iter_mut().enumerate().find_map(|(other, session)| {
            let session = session.as_mut().filter(|session| !session.is_over)?;
            let is_it = (session.resumption.token, Some(session.instance)) == caller;
            is_it.then_some((other as LaneId, session))
        });
        let Some((other, session)) = found else {
            return Err(handshake.refuse(Refusal::Forgotten));
        };
        match &self.slots[other as usize] {
            Slot::Handshake(ours) => {
                let is_through = !matches!(ours.step, Step::Resting | Step::Connecting);
                if session.role == Role::Dialler && ours.role == Role::Dialler && is_through {
                    return Err(handshake.refuse(Refusal::Duplicate));
                }
                session.catch_up(theirs);
                return self.replace_dial(other, lane, handshake);
            }
            // Only the caller has seen it break.
            Slot::Tcp(_) | Slot::Carried { .. }
                if theirs.connections >= session.resumption.connections =>
            {
                self.take_down_later(other, Fault::Reset);
            }
            _ => {}
        }
        Err(handshake.refuse(Refusal::Early))
    }
}
