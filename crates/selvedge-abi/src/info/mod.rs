//! `fi_info` as plain data, and its conversions to and from the C allocator's lists.

pub mod address;
pub mod list;
mod nic;

pub use nic::Nic;
use selvedge_ffi::*;

/// One way to communicate, or the hints that ask for one. Zero and empty mean "unspecified".
///
/// The strings and keys of the C attribute structures are null here, and kept beside them.
#[derive(Clone, Debug)]
pub struct Info {
    pub caps: u64,
    pub mode: u64,
    pub addr_format: u32,
    /// The local address, in `addr_format`.
    pub source: Vec<u8>,
    /// The peer's address, in `addr_format`.
    pub destination: Vec<u8>,
    pub handle: *mut fid,
    pub tx: fi_tx_attr,
    pub rx: fi_rx_attr,
    pub endpoint: fi_ep_attr,
    pub endpoint_key: Vec<u8>,
    pub domain: fi_domain_attr,
    pub domain_name: Option<String>,
    pub domain_key: Vec<u8>,
    pub fabric: fi_fabric_attr,
    pub fabric_name: Option<String>,
    pub provider: Option<String>,
    pub nic: Option<Nic>,
}

// SAFETY: the pointers are the program's handles, which an `Info` carries but never follows.
unsafe impl Send for Info {}
// SAFETY: as above.
unsafe impl Sync for Info {}

impl Default for Info {
    fn default() -> Self {
        Self {
            caps: 0,
            mode: 0,
            addr_format: FI_FORMAT_UNSPEC,
            source: Vec::new(),
            destination: Vec::new(),
            handle: std::ptr::null_mut(),
            tx: Zeroed::ZERO,
            rx: Zeroed::ZERO,
            endpoint: Zeroed::ZERO,
            endpoint_key: Vec::new(),
            domain: Zeroed::ZERO,
            domain_name: None,
            domain_key: Vec::new(),
            fabric: Zeroed::ZERO,
            fabric_name: None,
            provider: None,
            nic: None,
        }
    }
}

impl Info {
    /// The local address as `fi_av_straddr` spells it.
    pub fn source_text(&self) -> Option<String> {
        address::to_text(self.addr_format, &self.source)
    }
}
