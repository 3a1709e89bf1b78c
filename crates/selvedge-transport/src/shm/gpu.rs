//! One lane's direct copies of GPU memory, which the GPU carries out while we go on.

use selvedge_gpu::share::{DESCRIPTION, Offers, Progress, Visitor};
use selvedge_memory::Segment;
use selvedge_process::Descriptor;

use super::direct::Boards;
use crate::{Direction, Event, Events, Outcome};

#[derive(Default)]
pub(super) struct GpuCopies {
    offers: Option<Offers>,
    /// The peer's end of its offers, until a visitor has it.
    invitation: Option<Descriptor>,
    visitor: Option<Visitor>,
    is_closed: bool,
}

/// Reads a lane's socket, which brings wake-up bytes and perhaps an invitation. Returns how many bytes.
pub(super) fn read_socket(
    socket: &Descriptor,
    gpu: &mut Option<Box<GpuCopies>>,
) -> rustix::io::Result<usize> {
    let (count, invitation) = Visitor::read_lane(socket, &mut [0; 256])?;
    if invitation.is_some() {
        gpu.get_or_insert_default().invitation = invitation;
    }
    Ok(count)
}

impl GpuCopies {
    pub fn is_invited(&self) -> bool {
        self.visitor.is_some() || self.invitation.is_some()
    }

    pub fn is_driving(&self) -> bool {
        self.visitor.as_ref().is_some_and(Visitor::is_busy)
    }

    pub fn offer(
        &mut self,
        socket: &Descriptor,
        (token, memory): (u32, Segment),
        direction: Direction,
    ) -> Option<[u8; DESCRIPTION]> {
        self.offers = self.offers.take().or_else(|| Offers::open(socket));
        self.offers.as_mut()?.offer(token, memory, direction == Direction::Pull)
    }

    pub fn withdraw(&mut self, token: u32) {
        self.offers.iter_mut().for_each(|offers| offers.withdraw(token));
    }

    /// `ids` is the copy's token, and the count of revocations that came with the offer.
    pub fn copy(
        &mut self,
        (boards, is_own_process): (Boards<'_>, bool),
        ids: (u32, u32),
        (local, offer): (Segment, &[u8]),
        direction: Direction,
    ) -> bool {
        self.visitor =
            self.visitor.take().or_else(|| Visitor::open(&mut self.invitation, is_own_process));
        let Some(visitor) = &mut self.visitor else { return false };
        // SAFETY: the engine lends the buffer until the copy has ended, or it has cancelled that.
        let is_accepted =
            unsafe { visitor.accept(ids, local, offer, direction == Direction::Pull) };
        if is_accepted {
            boards.set_copying_on_gpu(true);
            visitor.start(&|revocations| boards.is_valid(Some(revocations)));
        }
        is_accepted
    }

    pub fn drive(&mut self, boards: Boards<'_>, events: &mut Events) {
        let Some(visitor) = self.visitor.as_mut().filter(|it| it.is_busy()) else { return };
        visitor.advance(&|revocations| boards.is_valid(Some(revocations)), |token, progress| {
            let outcome = match progress {
                Progress::Done => Outcome::Done,
                Progress::Failed => Outcome::Declined,
                Progress::Stalled => Outcome::Stalled,
            };
            events.push_back(Event::Copied(token, outcome));
        });
        if !visitor.is_busy() {
            boards.set_copying_on_gpu(false);
        }
    }

    pub fn help(&self) {
        self.offers.iter().for_each(Offers::help);
    }

    pub fn cancel(&mut self, token: u32) {
        self.visitor.iter_mut().for_each(|visitor| visitor.cancel(|other| other == token));
    }

    /// Follows the revocation on the board.
    pub fn revoke(&mut self, boards: Boards<'_>) {
        self.offers.iter_mut().for_each(|it| it.revoke(boards.is_peer_copying_on_gpu()));
    }

    /// The same, as the lane closes. Our own copies stop too.
    pub fn close(&mut self, boards: Boards<'_>) {
        self.visitor.iter_mut().for_each(|visitor| visitor.cancel(|_| true));
        self.is_closed = true;
        self.revoke(boards);
    }

    pub fn has_let_go(&mut self, boards: Boards<'_>, is_peer_alive: impl Fn() -> bool) -> bool {
        if self.visitor.as_ref().is_some_and(|visitor| !visitor.has_let_go()) {
            return false;
        }
        if self.is_closed {
            boards.set_copying_on_gpu(false);
        }
        let is_peer_copying = || boards.is_peer_copying_on_gpu() && is_peer_alive();
        self.offers.as_mut().is_none_or(|offers| offers.have_let_go(is_peer_copying))
    }
}
