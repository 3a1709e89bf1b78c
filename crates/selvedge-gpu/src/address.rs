//! Marked addresses. A device address has at most 48 bits, and the bits above say how it may be
//! reached, so a buffer needs no field that host traffic would pay for.

use selvedge_memory::Segment;

const ADDRESS_BITS: u32 = Segment::DEVICE_ADDRESS_BITS;
const CLAIMED: usize = 1 << 62;
const NO_API: usize = 1 << 61;
const NO_PEER_TO_PEER: usize = 1 << 60;
/// The number of values of [`Policy::copier`].
pub const COPIERS: usize = 1 << 12;

/// What an endpoint or a domain allows to be done with its GPU buffers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Policy {
    /// The compute API must not be called while data moves: a running kernel may be waiting for us.
    pub no_api: bool,
    /// Neither an adapter nor another process may reach the memory directly.
    pub no_peer_to_peer: bool,
    /// [`crate::Override::number`], or 0 for our own copies.
    pub copier: u16,
}

impl Policy {
    /// Whether the driver may be asked for copies to and from the host.
    pub(crate) fn may_stage(self) -> bool {
        self.copier == 0 && !self.no_api
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Marked {
    pub address: usize,
    pub policy: Policy,
    /// It was given with a descriptor, so a [`crate::Claim`] vouches for it.
    pub claimed: bool,
}

impl Marked {
    /// `None` if the `len` bytes do not end below the marks.
    pub fn encode(self, len: usize) -> Option<usize> {
        let bit = |set: bool, bit: usize| if set { bit } else { 0 };
        let marks = Segment::DEVICE
            | bit(self.claimed, CLAIMED)
            | bit(self.policy.no_api, NO_API)
            | bit(self.policy.no_peer_to_peer, NO_PEER_TO_PEER)
            | (usize::from(self.policy.copier) % COPIERS) << ADDRESS_BITS;
        (self.address.checked_add(len)? < 1 << ADDRESS_BITS).then_some(self.address | marks)
    }

    pub fn decode(marked: usize) -> Self {
        let policy = Policy {
            no_api: marked & NO_API != 0,
            no_peer_to_peer: marked & NO_PEER_TO_PEER != 0,
            copier: ((marked >> ADDRESS_BITS) % COPIERS) as u16,
        };
        Self { address: marked % (1 << ADDRESS_BITS), policy, claimed: marked & CLAIMED != 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn marks_survive_an_offset_and_refuse_an_address_that_would_disturb_them() {
        for bits in 0..8 {
            let [no_api, no_peer_to_peer, claimed] = [1, 2, 4].map(|bit| bits & bit != 0);
            let policy = Policy { no_api, no_peer_to_peer, copier: 4095 };
            let marked = Marked { address: 0x7fff_0000_0000, policy, claimed };
            let moved = Marked::decode(marked.encode(100).unwrap() + 100);
            assert_eq!(moved, Marked { address: marked.address + 100, ..marked });
            assert_eq!(marked.encode(1 << 48), None);
        }
    }
}
