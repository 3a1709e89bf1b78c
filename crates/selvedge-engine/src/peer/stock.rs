//! Peers that run stock libfabric. They grant no credit and ask for none, and lack some operations.

use selvedge_protocol::credit::SendCredit;
use selvedge_protocol::frame::Header;
use selvedge_protocol::stock;

use super::Peer;
use crate::{Error, Result};

impl Peer {
    #[inline(always)]
    pub fn is_stock(&self) -> bool {
        self.limits.is_stock
    }

    /// Gives us the credit that such a peer never sends.
    #[inline(always)]
    pub(super) fn renew_credit_if_stock(&mut self) {
        if self.is_stock() {
            self.send_credit = SendCredit::unmetered();
        }
    }

    /// Whether such a peer can take a request with this header, for `len` bytes.
    #[cold]
    pub fn check_for_stock(&self, header: &Header, len: usize) -> Result {
        let too_long =
            (len > stock::LONGEST).then_some(("operations of 4 GiB or more", Error::TooLong));
        let lack = stock::refusal(header).map(|what| (what, Error::Unsupported)).or(too_long);
        let Some(((what, error), name)) = lack.zip(self.name()) else { return Ok(()) };
        log::warn!("{name} runs stock libfabric, which cannot take {what}");
        Err(error)
    }
}
