//! What one end tells the other about its endpoint and its memory.

use std::ffi::CStr;

use selvedge_transport::Offer;

/// One end of a lane. On the wire, the provider's name and its terminator lie between the two fields.
#[derive(Debug, PartialEq)]
pub struct LaneAddress<'a> {
    pub cookie: u64,
    /// The vendor's name for the endpoint.
    pub name: &'a [u8],
}

impl<'a> LaneAddress<'a> {
    pub fn encode(&self, provider: &CStr) -> Vec<u8> {
        [&self.cookie.to_le_bytes(), provider.to_bytes_with_nul(), self.name].concat()
    }

    /// `None` unless it is for this provider.
    pub fn decode(bytes: &'a [u8], provider: &CStr) -> Option<Self> {
        let (cookie, rest) = bytes.split_first_chunk()?;
        let name = rest.strip_prefix(provider.to_bytes_with_nul())?;
        Some(Self { cookie: u64::from_le_bytes(*cookie), name })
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

/// A fuzz target: what is accepted is what was sent, and a copy cannot wrap around.
#[cfg(feature = "fuzzing")]
pub fn lane_addresses(bytes: &[u8]) {
    if let Some(lane_address) = LaneAddress::decode(bytes, c"cxi") {
        assert_eq!(lane_address.encode(c"cxi"), bytes);
    }
    if let Some(window) = Window::decode(bytes, 1000) {
        assert!(window.base.checked_add(1000).is_some());
        assert!(window.encode().is_some_and(|offer| offer.bytes() == bytes));
    }
}
