//! Endpoint names as the program sees them.

use std::ffi::CStr;
use std::net::SocketAddr;

use selvedge_discovery::sockaddr;
use selvedge_engine::Name;
use selvedge_ffi::*;

use super::address;
use crate::boundary::Raw;

/// How a domain spells names.
#[derive(Clone, Copy, Debug)]
pub enum Format {
    /// Strings such as `fi_shm://…`.
    Local,
    /// IP addresses, in this `addr_format`.
    Ip(u32),
    /// The same, and a `sockaddr_in` may have two more in its padding.
    Multihomed(u32),
}

impl Format {
    /// That of IP addresses.
    pub fn addr_format(self) -> Option<u32> {
        match self {
            Self::Local => None,
            Self::Ip(format) | Self::Multihomed(format) => Some(format),
        }
    }

    pub fn encode(self, name: &Name) -> Vec<u8> {
        match (name, self) {
            (Name::Local(text), _) => address::terminated(text),
            (&Name::Multihomed(ip, spares), Self::Multihomed(format)) if format != FI_ADDR_STR => {
                sockaddr::encode_with_spares(ip, spares)
            }
            (&Name::Multihomed(ip, _), _) => self.encode(&Name::Ip(ip.into())),
            (Name::Ip(ip), Self::Ip(format) | Self::Multihomed(format)) => {
                address::encode_socket(format, *ip)
            }
            (Name::Ip(ip), Self::Local) => address::encode_socket(FI_ADDR_STR, *ip),
        }
    }

    pub fn decode(self, bytes: &[u8]) -> Option<Name> {
        match self {
            Self::Ip(format) => address::decode_socket(format, bytes).map(Name::Ip),
            Self::Multihomed(format) => {
                Some(match (Self::Ip(format).decode(bytes)?, sockaddr::spares(bytes)) {
                    (Name::Ip(SocketAddr::V4(ip)), Some(spares)) => Name::Multihomed(ip, spares),
                    (name, _) => name,
                })
            }
            Self::Local => {
                let text = address::string_in(bytes);
                (1..=Name::MAX_LOCAL).contains(&text.len()).then(|| Name::Local(text.into()))
            }
        }
    }

    /// The names in an array, where each follows the last at once. Null holds none.
    ///
    /// # Safety
    /// `start` is null, or points to as many whole names of this format as are taken.
    pub unsafe fn read(self, start: Raw) -> impl Iterator<Item = Option<Name>> {
        let mut next = start.as_ptr().cast::<u8>();
        std::iter::from_fn(move || {
            // SAFETY: the caller's promise. A socket address starts with its family.
            let bytes = unsafe {
                let socket =
                    |usual| sockaddr::length(next.cast::<u16>().read_unaligned()).unwrap_or(usual);
                let len = match self.addr_format() {
                    _ if next.is_null() => return None,
                    None | Some(FI_ADDR_STR) => CStr::from_ptr(next.cast()).count_bytes() + 1,
                    Some(FI_SOCKADDR_IN6) => socket(size_of::<libc::sockaddr_in6>()),
                    Some(_) => socket(size_of::<libc::sockaddr_in>()),
                };
                std::slice::from_raw_parts(next, len)
            };
            next = next.wrapping_add(bytes.len());
            Some(self.decode(bytes))
        })
    }
}

pub fn to_text(name: &Name) -> String {
    address::string_in(&Format::Local.encode(name))
}

/// Whether a peer can be at `name`.
pub fn is_reachable(name: &Name) -> bool {
    name.address().is_none_or(|address| !address.ip().is_unspecified() && address.port() != 0)
}
