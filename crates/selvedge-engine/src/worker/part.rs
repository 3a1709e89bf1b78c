//! Closing the link to an address that has been removed, once both ends agree that nothing is in flight.

use selvedge_protocol::Fingerprint;
use selvedge_protocol::frame::{Header, Parting, kind};
use selvedge_transport::{Fault, LaneId, Lanes};

use super::Worker;
use super::outbound_frame::OnSent;
use crate::Error;

/// This many links that we dialled wait for the timer, in case their addresses come back. Those that
/// peers dialled all do: a server removes a client's address after each request.
const SPARED: usize = 16;

/// How far a link whose address was removed has got.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Retirement {
    /// The count of frames received when it was last looked at.
    heard: Option<u32>,
    /// Whether we have proposed to part, and whether the peer has been woken since.
    has_proposed: bool,
    has_woken_peer: bool,
}

impl<T: Lanes> Worker<T> {
    /// A name has been removed from the address vector.
    pub fn retire(&mut self, name: Fingerprint) {
        let Some(&id) = self.by_name.get(&name) else {
            self.unreachable.remove(&name);
            return;
        };
        self.cancel_retirement(id);
        let link = &mut self.links[id as usize];
        link.retirement =
            Some(Retirement { heard: None, has_proposed: false, has_woken_peer: false });
        let is_dialled = link.is_dialled;
        self.retired.push_back(id);
        self.start_timer();
        if is_dialled && self.retired.len() > SPARED {
            self.review_retired(false);
        }
    }

    /// Keeps a link after all.
    pub(super) fn cancel_retirement(&mut self, id: LaneId) {
        let link = &mut self.links[id as usize];
        let Some(retirement) = link.retirement.take() else { return };
        // It is likely to be among the latest.
        self.retired.iter().rposition(|&other| other == id).map(|at| self.retired.remove(at));
        if retirement.has_proposed {
            self.send_part(id, Parting::Stay, self.links[id as usize].proposal);
        }
    }

    fn send_part(&mut self, link: LaneId, step: Parting, id: u32) {
        self.signal(
            link,
            Header { kind: kind::PART, id, tag: step as u64, ..Header::default() },
            OnSent::Nothing,
        );
    }

    fn is_listed(&self, id: LaneId) -> bool {
        self.addresses
            .as_ref()
            .is_some_and(|it| it.source_of(self.links[id as usize].source).is_some())
    }

    /// Proposes to close the links that have been idle since the timer last came, or between its ticks
    /// the one that is one too many. Says whether any is still in use.
    pub(super) fn review_retired(&mut self, is_timer: bool) -> bool {
        let from_end =
            |count: usize| Some(*self.retired.get(self.retired.len().checked_sub(count + 1)?)?);
        let due: Vec<_> = match is_timer {
            true => self.retired.iter().copied().collect(),
            false => [from_end(SPARED), from_end(2 * SPARED)].into_iter().flatten().collect(),
        };
        let mut is_in_use = false;
        for id in due {
            if self.is_listed(id) {
                self.cancel_retirement(id);
                continue;
            }
            let link = &mut self.links[id as usize];
            let (is_idle, heard) = (link.is_idle(), Some(link.heard));
            let Some(retirement) = link.retirement.as_mut().filter(|_| is_timer || link.is_dialled)
            else {
                continue;
            };
            let is_quiet = std::mem::replace(&mut retirement.heard, heard) == heard;
            if retirement.has_proposed && is_quiet {
                if !std::mem::replace(&mut retirement.has_woken_peer, true) {
                    self.transport.wake_peer(id);
                }
            } else if is_idle && (is_quiet || !is_timer) {
                (retirement.has_proposed, retirement.has_woken_peer) = (true, false);
                link.proposal = link.proposal.wrapping_add(1);
                self.send_part(id, Parting::Propose, self.links[id as usize].proposal);
                // Once the peer has agreed, it waits for us.
                self.ensure_callbacks();
            } else if retirement.has_proposed {
                // The peer was busy and ignored it, or has agreed since and must not be left waiting.
                retirement.has_proposed = false;
                self.send_part(id, Parting::Stay, self.links[id as usize].proposal);
            }
            is_in_use |= !is_quiet;
        }
        is_in_use
    }

    /// [`Fault::Closed`] means that both ends have agreed to close the link.
    #[cold]
    pub(super) fn on_part(&mut self, id: LaneId, header: &Header) -> Result<(), Fault> {
        let link = &mut self.links[id as usize];
        match Parting::decode(header.tag).ok_or(Fault::ProtocolViolation)? {
            Parting::Propose if link.is_idle() => {
                (link.is_parting, link.clear) = (true, false);
                self.send_part(id, Parting::Agree, header.id);
            }
            Parting::Propose => {}
            Parting::Stay => {
                link.is_parting = false;
                self.note_backlog(id);
            }
            Parting::Agree
                if link.retirement.is_some_and(|it| it.has_proposed)
                    && link.proposal == header.id =>
            {
                self.is_listed(id).then_some(()).ok_or(Fault::Closed)?;
                self.cancel_retirement(id);
            }
            // `Stay` is on its way.
            Parting::Agree => {}
        }
        Ok(())
    }

    #[cold]
    pub(super) fn part(&mut self, id: LaneId) {
        self.transport.release(id);
        self.forget_link(id, Error::Peer(Fault::Closed));
    }
}
