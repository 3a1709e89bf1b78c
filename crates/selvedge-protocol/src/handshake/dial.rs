//! Starting handshakes, trying them again, and giving up.

use std::time::Duration;

use super::host::Result;
use super::search::Search;
use super::steps::{HELLO_PATIENCE, Handshake, Step};
use super::{Destination, Driver, HandshakeError, Host, Identity, Role};
use crate::{Fault, LaneId, Name};

/// A peer that has published its name may be about to listen, or to listen again.
const ABSENT_PATIENCE: Duration = Duration::from_millis(500);
/// How long the peer's own call, or its letting go of an earlier lane, is waited for.
const DUPLICATE_PATIENCE: Duration = Duration::from_secs(2);
/// How many handshakes may break off before the peer is given up.
const ATTEMPTS: u32 = 8;
/// How long each of several ways gets to connect once all have been tried. For a first lane that outlasts
/// the kernel's three seconds of looking for a neighbour, so that a lack of any way shows.
const DIAL_PATIENCE: Duration = Duration::from_secs(4);
const REDIAL_PATIENCE: Duration = Duration::from_secs(1);

impl<H: Host> Driver<'_, H> {
    /// Lets a call from `name` that has all but come up stand for a dial of ours, if there is one.
    pub fn claim_call(&mut self, name: &Name) -> Option<LaneId> {
        let is_from_it = |call: &&Handshake| {
            let from = call.hello.as_ref().map(|hello| hello.name.fingerprint());
            let is_lane = self.all.branch(call.lane).is_none() && call.seen_as().is_none();
            !call.is_claimed
                && call.step == Step::AwaitingGo
                && is_lane
                && from == Some(name.fingerprint())
        };
        let lane = self.all.under_way().find(is_from_it)?.lane;
        let mut call = self.all.take(lane)?;
        (call.is_claimed, call.target, call.search) = (true, Some(name.clone()), self.search(name));
        self.all.put_back(call);
        Some(lane)
    }

    fn search(&self, name: &Name) -> Search {
        let first = name.address().map(|address| address.ip());
        let ways = self.all.identity.rails.ways_to(name).into_iter();
        Search::new(ways.map(|way| (way, Some(way.to.ip()) == first)))
    }

    /// Starts to make a lane. It fails at once only for lack of descriptors, with the `errno`.
    pub fn dial(&mut self, name: &Name) -> std::result::Result<LaneId, i32> {
        let lane = self.all.allocate();
        let mut handshake = Handshake::new(lane, Role::Dialler, Some(name.clone()), self.now);
        handshake.search = self.search(name);
        if self.all.must_wait(name) {
            self.queue_dial(handshake, name);
            return Ok(lane);
        }
        let outcome = self.connect(&mut handshake);
        if let Err(HandshakeError::Exhausted(errno, reason)) = outcome {
            log::warn!("cannot reach a peer: {reason}");
            self.close(lane);
            return Err(errno);
        }
        self.start(handshake, outcome);
        Ok(lane)
    }

    /// Takes in a caller, whose channel `install` gives to the host under the new lane's number.
    pub fn accept(&mut self, install: impl FnOnce(&mut H, LaneId) -> Result) {
        let lane = self.all.allocate();
        let mut handshake = Handshake::new(lane, Role::Acceptor, None, self.now);
        handshake.deadline = Some(self.now + HELLO_PATIENCE);
        let outcome = install(&mut self.host, lane).and_then(|()| self.greet(&mut handshake));
        self.start(handshake, outcome);
        self.advance(lane);
    }

    /// Likewise for a channel that the program has opened. It is never dialled again.
    pub fn adopt(
        &mut self,
        (role, is_stock): (Role, bool),
        install: impl FnOnce(&mut H, LaneId) -> Result,
    ) -> LaneId {
        let lane = self.all.allocate();
        let mut handshake = Handshake::new(lane, role, None, self.now);
        (handshake.is_claimed, handshake.insists) = (true, true);
        let begin = if is_stock { Self::adopt_stock } else { Self::greet };
        let outcome = install(&mut self.host, lane).and_then(|()| begin(self, &mut handshake));
        self.start(handshake, outcome);
        if is_stock {
            self.advance(lane);
        }
        lane
    }

    /// How many callers are in the handshake.
    pub fn callers(&self) -> usize {
        self.all.under_way().filter(|handshake| !handshake.is_claimed).count()
    }

    /// Drops one remote caller that has said nothing for `patience`. If it is a peer, it dials again.
    pub fn evict_silent_caller(&mut self, patience: Duration) -> bool {
        let is_silent = |call: &&Handshake| {
            let is_unknown = !call.is_claimed && call.hello.is_none() && !call.channel.is_local;
            is_unknown && self.now - call.began > patience
        };
        let lane = self.all.under_way().find(is_silent).map(|call| call.lane);
        lane.map(|lane| self.close(lane)).is_some()
    }

    /// Dials again for the handshakes that have rested, and ends those that have stalled.
    pub fn run_timers(&mut self) {
        let now = self.now;
        let is_due = |handshake: &&Handshake| handshake.deadline.is_some_and(|due| due <= now);
        let due: Vec<_> = self.all.under_way().filter(is_due).map(|it| it.lane).collect();
        for lane in due {
            // We may be the ones who were stopped, with the answer waiting in the channel.
            self.advance(lane);
            if self.all.get(lane).filter(is_due).is_some()
                && let Some(mut handshake) = self.all.take(lane)
            {
                let stalled =
                    || HandshakeError::Final(Fault::TimedOut, "its handshake stalled".into());
                let outcome = match handshake.step {
                    Step::Resting => self.connect(&mut handshake),
                    _ if handshake.is_guessing() => Err(HandshakeError::Absent(Fault::TimedOut)),
                    Step::Connecting => Err(HandshakeError::Absent(Fault::TimedOut)),
                    // A peer calls and says nothing in order to wake us.
                    _ if handshake.input.is_empty() && handshake.transcript.is_empty() => {
                        Err(HandshakeError::Absent(Fault::Closed))
                    }
                    _ => Err(stalled()),
                };
                self.settle(handshake, outcome);
            }
        }
        self.advance_dial_queue();
        self.probe();
    }

    pub(super) fn connect(&mut self, handshake: &mut Handshake) -> Result {
        let name = handshake.target.as_ref().ok_or(HandshakeError::Absent(Fault::Closed))?;
        let (search, resumes) = (&handshake.search, self.all.resumes(handshake));
        let is_branch = self.all.branch(handshake.lane).is_some();
        let (may_be_local, is_hasty) = (!resumes && !is_branch, search.has_choice() || is_branch);
        let patience = search.patience(if resumes { REDIAL_PATIENCE } else { DIAL_PATIENCE });
        let patience = patience.or(is_branch.then_some(REDIAL_PATIENCE));
        let to = Destination { name, way: search.way(), may_be_local, is_hasty };
        handshake.role = Role::Dialler;
        let is_open = self.host.connect(handshake.lane, to)?;
        handshake.step = Step::Connecting;
        handshake.deadline = Some(self.now + patience.unwrap_or(self.all.identity.peer_timeout));
        if is_open { self.greet(handshake) } else { Ok(()) }
    }

    pub(super) fn start(&mut self, handshake: Box<Handshake>, outcome: Result) {
        self.all.opening.push(handshake.lane);
        self.settle(handshake, outcome);
    }

    /// Puts a handshake back, to go on or to try again, or else ends it.
    pub(super) fn settle(&mut self, mut handshake: Box<Handshake>, outcome: Result) {
        if let Err(failure) = outcome {
            let (lane, resumes) = (handshake.lane, self.all.resumes(&handshake));
            // The acceptor may have the lane up, and would take an orderly end for our death.
            self.host.hang_up(lane, resumes || handshake.has_proposed());
            let failure = handshake.try_next_way(failure);
            handshake.rest();
            let pause = match failure {
                _ if self.all.branch(lane).is_some() => return self.all.deallocate(lane),
                None => Ok(Duration::ZERO),
                Some(failure) if resumes => self.redial_pause(&handshake, failure),
                Some(failure) => self.pause_after(&mut handshake, failure),
            };
            match pause {
                Ok(pause) => handshake.deadline = Some(self.now + pause),
                Err(failure) => return self.give_up(&handshake, failure),
            }
        }
        if let Some(deadline) = handshake.deadline {
            self.host.wake_at(deadline);
        }
        self.all.put_back(handshake);
    }

    /// How long to wait before dialling again, if at all.
    fn pause_after(&self, handshake: &mut Handshake, failure: HandshakeError) -> Result<Duration> {
        let age = self.now - handshake.began;
        match failure {
            _ if handshake.target.is_none() => Err(failure),
            HandshakeError::Absent(Fault::Unreachable) if age < ABSENT_PATIENCE => {
                Ok(age.clamp(Duration::from_millis(2), ABSENT_PATIENCE / 5))
            }
            HandshakeError::Absent(Fault::TimedOut) if age < self.all.identity.peer_timeout => {
                Ok(Duration::from_millis(1))
            }
            HandshakeError::Duplicate => {
                (handshake.insists, handshake.began) = (true, self.now);
                Ok(DUPLICATE_PATIENCE)
            }
            HandshakeError::Early => {
                handshake.insists |= age > DUPLICATE_PATIENCE;
                Ok(age.clamp(Duration::from_millis(1), ABSENT_PATIENCE))
            }
            HandshakeError::Busy | HandshakeError::Congested => Ok(Duration::from_millis(20)),
            HandshakeError::Transient(..)
            | HandshakeError::Exhausted(..)
            | HandshakeError::Absent(Fault::Reset)
                if handshake.attempts < ATTEMPTS =>
            {
                handshake.attempts += 1;
                Ok(Duration::from_millis(1 << handshake.attempts))
            }
            _ => Err(failure),
        }
    }

    fn give_up(&mut self, handshake: &Handshake, failure: HandshakeError) {
        let ((fault, reason), lane) = (failure.into_fault(), handshake.lane);
        let is_routine =
            fault == Fault::Closed && (self.all.resumes(handshake) || !handshake.is_claimed);
        let level = if is_routine { log::Level::Debug } else { log::Level::Warn };
        let Identity { name, rails, .. } = &self.all.identity;
        let tried = handshake.search.report(rails).filter(|_| handshake.search.has_choice());
        let tried = tried.map(|ways| format!("; tried {ways}")).unwrap_or_default();
        log::log!(level, "no lane between {name} and {handshake}: {reason}{tried}");
        if !handshake.is_claimed {
            return self.all.deallocate(lane);
        }
        self.all.end_session(lane);
        self.all.unlist(lane);
        self.host.report_down(lane, fault);
    }
}
