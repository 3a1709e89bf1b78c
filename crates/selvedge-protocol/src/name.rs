//! What an endpoint is called.

use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::num::NonZeroU64;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// The address at which an endpoint listens.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "WireName", try_from = "WireName")]
pub enum Name {
    /// Reached by TCP, or on its own host by the Unix socket named after it.
    Ip(SocketAddr),
    /// The same endpoint as [`Name::Ip`] of the first address, with its addresses on one or two more
    /// rails. The port is the same there. A place that is not used holds `0.0.0.0`.
    Multihomed(SocketAddrV4, [Ipv4Addr; 2]),
    /// Reached on its own host only, such as `fi_shm://1234:0`.
    Local(Arc<str>),
}

/// A name's 64-bit hash, which stands for it in matching. It never leaves the process.
pub type Fingerprint = NonZeroU64;

impl Name {
    /// The longest local name, in bytes.
    pub const MAX_LOCAL: usize = 255;

    /// Its first address, unless it is local.
    pub fn address(&self) -> Option<SocketAddr> {
        match *self {
            Self::Ip(address) => Some(address),
            Self::Multihomed(address, _) => Some(address.into()),
            Self::Local(_) => None,
        }
    }

    /// Its other addresses.
    pub fn spares(&self) -> impl Iterator<Item = SocketAddr> {
        let (port, spares) = match self {
            Self::Multihomed(first, spares) => (first.port(), &spares[..]),
            _ => (0, &[][..]),
        };
        spares.iter().take_while(|ip| !ip.is_unspecified()).map(move |&ip| (ip, port).into())
    }

    /// Equal for two spellings of one address: an IPv6 scope is each host's own, so it is left out.
    pub fn fingerprint(&self) -> Fingerprint {
        let mut hasher = DefaultHasher::new();
        match self {
            Self::Ip(address) => (address.ip().to_canonical(), address.port()).hash(&mut hasher),
            Self::Multihomed(address, _) => return Self::Ip((*address).into()).fingerprint(),
            Self::Local(text) => text.hash(&mut hasher),
        }
        NonZeroU64::new(hasher.finish()).unwrap_or(NonZeroU64::MIN)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip(address) => address.fmt(f),
            Self::Multihomed(address, _) => address.fmt(f),
            Self::Local(text) => text.escape_debug().fmt(f),
        }
    }
}

/// Serde's own form of a socket address drops an IPv6 scope.
#[derive(Serialize, Deserialize)]
enum WireName {
    Ip(String),
    Local(String),
    Multihomed(SocketAddrV4, [Ipv4Addr; 2]),
}

impl From<Name> for WireName {
    fn from(name: Name) -> Self {
        match name {
            Name::Ip(address) => Self::Ip(address.to_string()),
            Name::Local(text) => Self::Local(text.to_string()),
            Name::Multihomed(address, spares) => Self::Multihomed(address, spares),
        }
    }
}

impl TryFrom<WireName> for Name {
    type Error = &'static str;

    fn try_from(name: WireName) -> Result<Self, Self::Error> {
        match name {
            WireName::Ip(text) => text.parse().map(Self::Ip).map_err(|_| "no socket address"),
            WireName::Local(text) if text.len() <= Self::MAX_LOCAL => Ok(Self::Local(text.into())),
            WireName::Local(_) => Err("a name that is too long"),
            WireName::Multihomed(address, spares) => Ok(Self::Multihomed(address, spares)),
        }
    }
}
