//! A lane's further connections, which the engine never sees. The lane is their *trunk*, and they end
//! with its connection.
//!
//! A *stripe* carries a share of long transfers over one rail, or over an adapter's twin. A *probe* finds out whether a lane that has
//! left its first way or transport can return.

use super::host::Result;
use super::paths::Placement;
use super::search::Search;
use super::steps::Handshake;
use super::{Branching, Driver, Handshakes, Host, Lane, Refusal, Role, State, TCP};
use crate::{Fault, LaneId, rails};

/// What a branch is to its trunk.
#[derive(Clone, Copy)]
pub(super) struct Branch {
    pub trunk: LaneId,
    /// Which of the trunk's paths it takes.
    pub path: Option<usize>,
    pub is_probe: bool,
    /// Present if we dialled it: the transport to propose.
    pub transport: Option<&'static str>,
}

impl Handshakes {
    pub(super) fn branch(&self, lane: LaneId) -> Option<Branch> {
        self.lanes.get(lane as usize)?.branch.as_deref().copied()
    }

    fn graft(&mut self, lane: LaneId, branch: Branch) {
        self.lanes[lane as usize].branch = Some(Box::new(branch));
        self.lanes[branch.trunk as usize].branches.push(lane);
    }

    fn stripes(&self, trunk: LaneId) -> impl Iterator<Item = Branch> {
        let branches = self.lanes[trunk as usize].branches.iter();
        branches.filter_map(|&lane| self.branch(lane)).filter(|branch| !branch.is_probe)
    }

    /// When the next probe is due.
    pub(super) fn next_probe(&self) -> Option<std::time::Instant> {
        self.displaced.iter().map(|(_, backoff)| backoff.due).min()
    }

    /// A stripe has come up, or has ended with a fault.
    pub(super) fn note_stripe(&mut self, branch: Branch, fault: Option<Fault>) -> Option<()> {
        let is_on_twin = self.remote(branch.trunk)?.stripes_on? != TCP;
        let session = self.lanes[branch.trunk as usize].session.as_mut()?;
        if is_on_twin {
            return fault.is_none().then(|| session.placement.twin.shorten());
        }
        let path = session.paths.all.get_mut(branch.path?)?;
        let way = path.way;
        match fault {
            None => {
                path.stripe.as_mut()?.shorten();
                self.note_working(way);
            }
            Some(Fault::Closed | Fault::Reset | Fault::ProtocolViolation) => {}
            Some(_) => self.note_outage(way),
        }
        Some(())
    }
}

impl<H: Host> Driver<'_, H> {
    /// Dials the stripes that a lane lacks, except those that were tried lately. Says whether it has any, up
    /// or on its way. On TCP either end may use any stripe. On an adapter each dials its own.
    pub fn add_stripes(&mut self, trunk: LaneId) -> bool {
        let Some(transport) = self.all.remote(trunk).and_then(|remote| remote.stripes_on) else {
            return false;
        };
        let (now, paths) = (self.now, self.all.session(trunk).map(|session| &session.paths));
        let (count, current) = paths.map_or((0, 0), |paths| (paths.all.len(), paths.current));
        for index in if transport == TCP { 0..count } else { current..current + 1 } {
            let serves = |stripe: Branch| match transport {
                TCP => stripe.path == Some(index),
                _ => stripe.transport.is_some(),
            };
            if !self.all.stripes(trunk).any(serves)
                && let Some(session) = &mut self.all.lanes[trunk as usize].session
                && let Some(backoff) = match transport {
                    TCP => session.paths.all[index].stripe.as_mut(),
                    _ => Some(&mut session.placement.twin),
                }
                && backoff.take(now)
            {
                self.dial_branch(Branch {
                    trunk,
                    path: Some(index),
                    is_probe: false,
                    transport: Some(transport),
                });
            }
        }
        self.all.stripes(trunk).next().is_some()
    }

    fn dial_branch(&mut self, branch: Branch) -> Option<()> {
        let session = self.all.session(branch.trunk)?;
        let (way, name) = (session.paths.all.get(branch.path?)?.way, session.name.clone());
        let lane = self.all.allocate();
        self.all.graft(lane, branch);
        let mut dial = Handshake::new(lane, Role::Dialler, Some(name), self.now);
        (dial.is_claimed, dial.search) = (false, Search::new([(way, false)].into_iter()));
        let outcome = self.connect(&mut dial);
        self.start(dial, outcome);
        Some(())
    }

    /// Makes a call a branch of the lane that it names.
    pub(super) fn join(&mut self, call: &Handshake, theirs: Branching) -> Result {
        let trunk = self.all.find_session(call, theirs.token).filter(|&trunk| {
            let Lane { state, branches, .. } = &self.all.lanes[trunk as usize];
            matches!(state, State::Up(_)) && branches.len() < 2 * rails::MOST
        });
        let Some((trunk, session)) = trunk.and_then(|it| Some((it, self.all.session(it)?))) else {
            return Err(self.refuse(call, Refusal::Early));
        };
        let path = session.paths.find(&self.all.identity.rails, call);
        self.all
            .graft(call.lane, Branch { trunk, path, is_probe: theirs.is_probe, transport: None });
        Ok(())
    }

    pub(super) fn close_branches(&mut self, trunk: LaneId) {
        while let Some(lane) = self.all.lanes[trunk as usize].branches.pop() {
            self.close(lane);
        }
    }

    /// Starts the probes that are due.
    pub(super) fn probe(&mut self) {
        let (now, displaced) = (self.now, self.all.displaced.iter_mut());
        let due: Vec<_> =
            displaced.filter_map(|(it, backoff)| backoff.take(now).then_some(*it)).collect();
        for &trunk in &due {
            let Handshakes { identity, lanes, .. } = &mut *self.all;
            let Some(session) = &mut lanes[trunk as usize].session else { continue };
            let Placement { transport, best, probes, .. } = &mut session.placement;
            let better = (identity.rank(transport) - *best).max(1);
            let transport = identity.transports.get(*best + *probes % better).copied();
            *probes += 1;
            self.dial_branch(Branch { trunk, path: Some(0), is_probe: true, transport });
        }
        if let Some(next) = self.all.next_probe().filter(|_| !due.is_empty()) {
            self.host.wake_at(next);
        }
    }

    /// A probe has got through. Its trunk resumes, home first, if that gains anything.
    pub(super) fn end_probe(&mut self, probe: &Handshake, trunk: LaneId) {
        // The dialler has yet to read our last record, which a reset could discard.
        self.host.hang_up(probe.lane, false);
        self.all.deallocate(probe.lane);
        let Handshakes { identity, lanes, .. } = &mut *self.all;
        let Some(session) = &mut lanes[trunk as usize].session else { return };
        let (found, now) =
            (identity.rank(probe.transport), identity.rank(session.placement.transport));
        if found < now || found == now && session.paths.current > 0 {
            session.placement.transport = probe.transport;
            if probe.role == Role::Dialler {
                self.take_down(trunk, Fault::Reset);
            }
        }
    }
}
