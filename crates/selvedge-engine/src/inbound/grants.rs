//! Letting a peer reach a region by itself, and taking that back.
//!
//! A vendor's provider does not promise to stop an access when its region closes, and may answer a wrong key by
//! ending the connection. So the initiator checks each access against its grant, and closing recalls that first.

use selvedge_protocol::frame::{Granting, Header, kind};
use selvedge_transport::{Fault, Lanes, Offer, Rights};

use super::Inbound;
use super::serve::CheckedRange;
use crate::flags;
use crate::peer::{Body, OnSent, OutboundFrame, PeerId, Peers};
use crate::region::Lease;

fn send_grant(
    peers: &mut Peers<impl Lanes>,
    id: PeerId,
    (key, lease): (u64, &Lease),
    offer: &Offer,
) {
    let header = Header { kind: kind::GRANT, tag: key, data: lease.base(), ..Header::default() };
    let lead = peers.pool().join(&[&(lease.buffer().len() as u64).to_le_bytes(), offer.bytes()]);
    peers.post(id, OutboundFrame::new(header, lead, Body::default(), OnSent::Nothing), &());
}

impl Inbound {
    /// Lets a peer on this host read the region of `range` from now on, unless its reads are counted.
    #[cold]
    pub(super) fn grant_reads(
        &mut self,
        peers: &mut Peers<impl Lanes>,
        id: PeerId,
        range: &CheckedRange,
    ) {
        if let Some(key) = range.pieces().next().map(|piece| piece.key)
            && let Some(lease) = self.regions.lease(key).filter(|_| !self.contexts.count_reads())
            && let Some(offer) = peers.network().grant(id, lease.buffer())
        {
            send_grant(peers, id, (key, lease), &offer);
            self.regions.note_grant(key, id);
        }
    }

    /// Lets a peer's adapter do to a region all that its frames may, unless any of that is counted.
    fn expose(&mut self, peers: &mut Peers<impl Lanes>, id: PeerId, key: u64) {
        self.regions.look_up(key);
        let is_counted = self.contexts.count_reads() || self.contexts.count_writes();
        let Some(lease) = self.regions.lease(key).filter(|it| it.is_plain() && !is_counted) else {
            return;
        };
        let has = |right| lease.rights() & self.regions.allowed & right != 0;
        let rights = Rights { read: has(flags::REMOTE_READ), write: has(flags::REMOTE_WRITE) };
        if let Some(offer) = peers.network().expose(id, key, lease.buffer(), rights) {
            send_grant(peers, id, (key, lease), &offer);
            self.regions.note_grant(key, id);
        }
    }

    #[cold]
    pub(super) fn on_granting(
        &mut self,
        peers: &mut Peers<impl Lanes>,
        id: PeerId,
        header: &Header,
    ) -> Result<(), Fault> {
        let (key, may_answer) = (header.tag, !peers[id].is_backed_up());
        match Granting::decode(header.data).ok_or(Fault::ProtocolViolation)? {
            Granting::Ask if may_answer => self.expose(peers, id, key),
            Granting::Recall if peers.network().drop_grant(id, key) && may_answer => {
                peers.signal(id, Granting::Release.header(key));
            }
            Granting::Release if self.regions.lease(key).is_none() => {
                self.regions.forget_grant(key, id);
            }
            _ => {}
        }
        Ok(())
    }

    /// Ends the grants of a closing region that need no answer, and gives the peers that still have one.
    pub fn end_grants(&mut self, peers: &mut Peers<impl Lanes>, key: u64) -> Vec<PeerId> {
        let mut grantees = self.regions.grantees(key);
        grantees.retain(|&id| {
            if peers.get(id).is_some_and(|peer| !peer.is_remote()) {
                peers.network().revoke(id);
                peers.has_let_go(id);
            }
            let is_awaited = peers.get(id).is_some_and(|peer| peer.limits().needs_grants);
            if !is_awaited {
                self.regions.forget_grant(key, id);
            }
            is_awaited
        });
        grantees
    }

    /// Takes a closing region away from the adapters, whoever has yet to let go of it.
    pub fn conceal(&mut self, peers: &mut Peers<impl Lanes>, key: u64) {
        self.regions.grantees(key).into_iter().for_each(|id| self.regions.forget_grant(key, id));
        peers.network().conceal(key);
    }
}
