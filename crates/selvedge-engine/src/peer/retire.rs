//! Parting from a peer whose address has been removed, once both ends agree that nothing is in flight.

use selvedge_protocol::Fingerprint;
use selvedge_protocol::frame::{Header, Parting, kind};
use selvedge_transport::{Fault, Lanes};

use super::{PeerId, Peers};

/// This many peers that we dialled wait for the timer, in case their addresses come back. Those that
/// dialled us all do: a server removes a client's address after each request.
const SPARED: usize = 16;

/// How far a peer whose address was removed has got.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Retirement {
    /// The count of frames received when it was last looked at.
    heard: Option<u32>,
    /// Whether we have proposed to part, and whether the peer has been woken since.
    has_proposed: bool,
    has_woken_peer: bool,
}

impl<T: Lanes> Peers<T> {
    /// A name has been removed from the address vector.
    pub fn retire(&mut self, name: Fingerprint) {
        let Some(&id) = self.routes.by_name.get(&name) else {
            self.routes.unreachable.remove(&name);
            return;
        };
        self.cancel_retirement(id);
        let peer = &mut self[id];
        // Stock cannot say that it has nothing in flight, so its lane stays until it closes that.
        if peer.is_stock() {
            return;
        }
        peer.retirement =
            Some(Retirement { heard: None, has_proposed: false, has_woken_peer: false });
        let is_dialled = peer.is_dialled;
        self.retired.push_back(id);
        self.start_timer();
        if is_dialled && self.retired.len() > SPARED {
            self.review_retired(false);
        }
    }

    /// Keeps a peer after all.
    pub(super) fn cancel_retirement(&mut self, id: PeerId) {
        let peer = &mut self[id];
        let Some(retirement) = peer.retirement.take() else { return };
        // It is likely to be among the latest.
        self.retired.iter().rposition(|&other| other == id).map(|at| self.retired.remove(at));
        if retirement.has_proposed {
            self.send_part(id, Parting::Stay, self[id].proposal);
        }
    }

    fn send_part(&mut self, peer: PeerId, step: Parting, id: u32) {
        self.signal(peer, Header { kind: kind::PART, id, tag: step as u64, ..Header::default() });
    }

    fn is_listed(&self, id: PeerId) -> bool {
        self.routes.addresses().is_some_and(|it| it.source_of(self[id].source()).is_some())
    }

    pub fn has_retired(&self) -> bool {
        !self.retired.is_empty()
    }

    /// Proposes to part from the peers that have been idle since the timer last came, or between its ticks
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
            let peer = &mut self[id];
            let (is_idle, heard) = (peer.is_idle(), Some(peer.heard));
            let Some(retirement) = peer.retirement.as_mut().filter(|_| is_timer || peer.is_dialled)
            else {
                continue;
            };
            let is_quiet = std::mem::replace(&mut retirement.heard, heard) == heard;
            if retirement.has_proposed && is_quiet {
                if !std::mem::replace(&mut retirement.has_woken_peer, true) {
                    self.network.wake_peer(id);
                }
            } else if is_idle && (is_quiet || !is_timer) {
                (retirement.has_proposed, retirement.has_woken_peer) = (true, false);
                peer.proposal = peer.proposal.wrapping_add(1);
                self.send_part(id, Parting::Propose, self[id].proposal);
                // Once the peer has agreed, it waits for us.
                self.ensure_callbacks();
            } else if retirement.has_proposed {
                // The peer was busy and ignored it, or has agreed since and must not be left waiting.
                retirement.has_proposed = false;
                self.send_part(id, Parting::Stay, self[id].proposal);
            }
            is_in_use |= !is_quiet;
        }
        is_in_use
    }

    /// [`Fault::Closed`] means that both ends have agreed to part.
    #[cold]
    pub(super) fn on_part(&mut self, id: PeerId, header: &Header) -> Result<(), Fault> {
        let peer = &mut self[id];
        match Parting::decode(header.tag).ok_or(Fault::ProtocolViolation)? {
            Parting::Propose if peer.is_idle() => {
                (peer.is_parting, peer.is_clear) = (true, false);
                self.send_part(id, Parting::Agree, header.id);
            }
            Parting::Propose => {}
            Parting::Stay => {
                peer.is_parting = false;
                self.note_backlog(id);
            }
            Parting::Agree
                if peer.retirement.is_some_and(|it| it.has_proposed)
                    && peer.proposal == header.id =>
            {
                self.is_listed(id).then_some(()).ok_or(Fault::Closed)?;
                self.cancel_retirement(id);
            }
            // `Stay` is on its way.
            Parting::Agree => {}
        }
        Ok(())
    }
}
