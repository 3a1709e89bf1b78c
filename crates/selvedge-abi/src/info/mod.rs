//! `fi_info` as plain data, and its conversions to and from the C allocator's lists.

pub mod address;
pub mod format;
mod list;
mod nic;
pub mod text;

pub use format::Format;
pub use list::List;
pub use nic::Nic;
use selvedge_ffi::*;

/// One way to communicate, or the hints that ask for one. Zero and empty mean "unspecified".
///
/// The strings and keys of the C attribute structures are null here, and kept beside them.
#[derive(Clone, Debug, Default)]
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
