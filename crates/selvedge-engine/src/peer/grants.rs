//! Regions that a peer lets us read by ourselves while its program is away. Grants between adapters are the
//! transport's to keep.

use selvedge_memory::Target;
use selvedge_protocol::frame::{Header, Span, word};
use selvedge_transport::{Lanes, Offer};

use super::{Peer, PeerId, Peers};

/// The oldest gives way to another. The peer grants it again when it next has to serve a read of it.
const MOST: usize = 16;

/// After this many reads in a row that they were of no use to, they are dropped: the program is back.
const MOST_MISSES: u8 = 64;

pub(super) struct Grant {
    region: Span,
    offer: Offer,
}

impl Peer {
    #[inline(always)]
    pub fn has_grants(&self) -> bool {
        !self.grants.is_empty()
    }
}

impl<T: Lanes> Peers<T> {
    /// Takes in a `GRANT` frame.
    pub fn on_grant(&mut self, id: PeerId, header: &Header, payload: &[u8]) {
        let (Some(len), Some(offer)) = (word(payload, 0), payload.get(8..).and_then(Offer::new))
        else {
            return;
        };
        let (peer, region) = (&mut self[id], Span { address: header.data, len, key: header.tag });
        if peer.is_remote() {
            return self.network.take_grant(id, region, offer.bytes());
        }
        peer.grants.retain(|it| it.region.key != header.tag);
        peer.grants.truncate(MOST - 1);
        peer.grants.insert(0, Grant { region, offer });
    }

    /// Reads `span` into `target` at once, if that has been granted and would overtake nothing.
    pub fn read_granted(&mut self, id: PeerId, span: &Span, target: Target<'_>) -> bool {
        let peer = &mut self.table[id as usize];
        let grant = peer.grants.iter().find(|it| it.region.key == span.key);
        let is_read = grant.is_some_and(|Grant { region, offer }| {
            let is_inside =
                |at: &u64| at.checked_add(span.len).is_some_and(|end| end <= region.len);
            let offset = span.address.checked_sub(region.address).filter(is_inside);
            offset.is_some_and(|offset| {
                peer.is_clear
                    && peer.order.len() == 0
                    && self.network.read_granted(id, offer.bytes(), offset, target)
            })
        });
        peer.counts.reads += u64::from(is_read);
        peer.grant_misses = if is_read { 0 } else { peer.grant_misses + 1 };
        if peer.grant_misses > MOST_MISSES {
            (peer.grants, peer.grant_misses) = Default::default();
        }
        is_read
    }
}
