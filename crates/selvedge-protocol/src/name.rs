//! What an endpoint is called.

use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::SocketAddr;
use std::num::NonZeroU64;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// The address at which an endpoint listens.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "WireName", try_from = "WireName")]
pub enum Name {
    /// Reached by TCP, or on its own host by the Unix socket named after it.
    Ip(SocketAddr),
    /// Reached on its own host only, such as `fi_shm://1234:0`.
    Local(Arc<str>),
}

/// A name's 64-bit hash, which stands for it in matching. It never leaves the process.
pub type Fingerprint = NonZeroU64;

impl Name {
    /// The longest local name, in bytes.
    pub const MAX_LOCAL: usize = 255;

    /// Equal for two spellings of one address: an IPv6 scope is each host's own, so it is left out.
    pub fn fingerprint(&self) -> Fingerprint {
        let mut hasher = DefaultHasher::new();
        match self {
            Self::Ip(address) => (address.ip().to_canonical(), address.port()).hash(&mut hasher),
            Self::Local(text) => text.hash(&mut hasher),
        }
        NonZeroU64::new(hasher.finish()).unwrap_or(NonZeroU64::MIN)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip(address) => address.fmt(f),
            Self::Local(text) => text.escape_debug().fmt(f),
        }
    }
}

/// Whether a name is local, and its text. Serde's own form of a socket address drops an IPv6 scope.
type WireName = (bool, String);

impl From<Name> for WireName {
    fn from(name: Name) -> Self {
        match name {
            Name::Ip(address) => (false, address.to_string()),
            Name::Local(text) => (true, text.to_string()),
        }
    }
}

impl TryFrom<WireName> for Name {
    type Error = &'static str;

    fn try_from((is_local, text): WireName) -> Result<Self, Self::Error> {
        match is_local {
            true if text.len() <= Self::MAX_LOCAL => Ok(Self::Local(text.into())),
            true => Err("a name that is too long"),
            false => text.parse().map(Self::Ip).map_err(|_| "no socket address"),
        }
    }
}
