//! Endpoint names as the program sees them.

use std::ffi::{CStr, c_void};

use selvedge_discovery::sockaddr;
use selvedge_engine::Name;
use selvedge_ffi::*;

use crate::info::address;

/// How a domain spells names.
#[derive(Clone, Copy, Debug)]
pub enum Format {
    /// Strings such as `fi_shm://…`.
    Local,
    /// IP addresses, in this `addr_format`.
    Ip(u32),
}

impl Format {
    pub fn encode(self, name: &Name) -> Vec<u8> {
        match (name, self) {
            (Name::Local(text), _) => address::terminated(text),
            (Name::Ip(ip), Self::Ip(format)) => address::encode_socket(format, *ip),
            (Name::Ip(ip), Self::Local) => address::encode_socket(FI_ADDR_STR, *ip),
        }
    }

    pub fn decode(self, bytes: &[u8]) -> Option<Name> {
        match self {
            Self::Ip(format) => address::decode_socket(format, bytes).map(Name::Ip),
            Self::Local => {
                let text = address::string_in(bytes);
                (1..=Name::MAX_LOCAL).contains(&text.len()).then(|| Name::Local(text.into()))
            }
        }
    }

    /// The bytes of the name at `start`. In an array, the next name follows at once.
    ///
    /// # Safety
    /// `start` points to a whole name of this format.
    pub unsafe fn bytes_at<'a>(self, start: *const c_void) -> &'a [u8] {
        // SAFETY: the caller's promise. A socket address starts with its family.
        unsafe {
            let usual = match self {
                Self::Local | Self::Ip(FI_ADDR_STR) => {
                    return CStr::from_ptr(start.cast()).to_bytes_with_nul();
                }
                Self::Ip(FI_SOCKADDR_IN6) => size_of::<libc::sockaddr_in6>(),
                Self::Ip(_) => size_of::<libc::sockaddr_in>(),
            };
            let len = sockaddr::length(start.cast::<u16>().read_unaligned()).unwrap_or(usual);
            std::slice::from_raw_parts(start.cast(), len)
        }
    }
}

pub fn to_text(name: &Name) -> String {
    address::string_in(&Format::Local.encode(name))
}

/// Whether a peer can be at `name`.
pub fn is_reachable(name: &Name) -> bool {
    !matches!(name, Name::Ip(address) if address.ip().is_unspecified() || address.port() == 0)
}
