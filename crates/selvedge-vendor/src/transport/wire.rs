//! What one end tells the other about its endpoint and its memory.

use std::ffi::CStr;

use selvedge_transport::{Offer, Rights};

/// One end of a lane. On the wire, the provider's name and its terminator lie before the endpoint's.
#[derive(Debug, PartialEq)]
pub struct LaneAddress<'a> {
    pub cookie: u64,
    /// It grants its regions to those who ask.
    pub grants: bool,
    /// The vendor's name for the endpoint.
    pub name: &'a [u8],
}

impl<'a> LaneAddress<'a> {
    pub fn encode(&self, provider: &CStr) -> Vec<u8> {
        [
            &self.cookie.to_le_bytes()[..],
            &[self.grants.into()],
            provider.to_bytes_with_nul(),
            self.name,
        ]
        .concat()
    }

    /// `None` unless it is for this provider.
    pub fn decode(bytes: &'a [u8], provider: &CStr) -> Option<Self> {
        let (cookie, rest) = bytes.split_first_chunk()?;
        let (&grants, rest) = rest.split_first().filter(|(grants, _)| **grants < 2)?;
        let name = rest.strip_prefix(provider.to_bytes_with_nul())?;
        Some(Self { cookie: u64::from_le_bytes(*cookie), grants: grants == 1, name })
    }
}

/// Registered memory that a peer may copy to or from.
pub struct Window {
    pub base: u64,
    pub len: u64,
    pub key: u64,
}

impl Window {
    pub fn encode(&self) -> Option<Offer> {
        Offer::new([self.base, self.len, self.key].map(u64::to_le_bytes).as_flattened())
    }

    /// `None` if the offer is malformed, or holds less than `needed`.
    pub fn decode(offer: &[u8], needed: usize) -> Option<Self> {
        let ([base, len, key], []) = offer.as_chunks::<8>() else { return None };
        let [base, len, key] = [base, len, key].map(|word| u64::from_le_bytes(*word));
        (needed as u64 <= len && base.checked_add(len).is_some()).then_some(Self { base, len, key })
    }
}

/// What a peer needs in order to reach a region by itself.
pub struct Grant {
    /// That of the lane at the granting end. It is void on any other.
    pub cookie: u64,
    /// The vendor's address of the first byte, and its key.
    pub base: u64,
    pub key: u64,
    pub rights: Rights,
}

impl Grant {
    pub fn encode(&self) -> Option<Offer> {
        let rights = u64::from(self.rights.read) | u64::from(self.rights.write) << 1;
        Offer::new([self.cookie, self.base, self.key, rights].map(u64::to_le_bytes).as_flattened())
    }

    /// `None` if it is malformed, or cannot be of `len` bytes.
    pub fn decode(grant: &[u8], len: u64) -> Option<Self> {
        let ([cookie, base, key, rights], []) = grant.as_chunks::<8>() else { return None };
        let [cookie, base, key, rights] =
            [cookie, base, key, rights].map(|it| u64::from_le_bytes(*it));
        let is_sound = rights < 4 && base.checked_add(len).is_some();
        let rights = Rights { read: rights & 1 != 0, write: rights & 2 != 0 };
        is_sound.then_some(Self { cookie, base, key, rights })
    }
}

/// A fuzz target: what is accepted is what was sent, and a copy cannot wrap around.
#[cfg(feature = "fuzzing")]
pub fn lane_addresses(bytes: &[u8]) {
    if let Some(lane_address) = LaneAddress::decode(bytes, c"cxi") {
        assert_eq!(lane_address.encode(c"cxi"), bytes);
    }
    if let Some(grant) = Grant::decode(bytes, 1000) {
        assert!(grant.encode().is_some_and(|offer| offer.bytes() == bytes));
    }
    if let Some(window) = Window::decode(bytes, 1000) {
        assert!(window.base.checked_add(1000).is_some());
        assert!(window.encode().is_some_and(|offer| offer.bytes() == bytes));
    }
}
