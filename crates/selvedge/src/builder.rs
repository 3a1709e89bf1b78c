//! Choosing how an endpoint is opened.

use std::net::{Ipv4Addr, SocketAddr};

use selvedge_discovery::{InterfaceList, interfaces};
use selvedge_engine::{Config, Name, RailChoice};
use selvedge_selection::{Kind, Selection};

use crate::error::During;
use crate::{Endpoint, Result};

/// A way to reach a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transport {
    /// Shared memory, on one host.
    Shm,
    /// InfiniBand or RoCE.
    Verbs,
    /// TCP.
    Tcp,
    /// Slingshot, EFA or Omni-Path, through the libfabric that `SELVEDGE_VENDOR_LIBRARY` names.
    Vendor,
}

/// Settings for an [`Endpoint`] or a [`crate::Connection`]. The defaults need no tuning.
#[derive(Clone, Default)]
#[must_use]
pub struct Builder {
    address: Option<SocketAddr>,
    excluded: Vec<Kind>,
    key: Vec<u8>,
    background: bool,
    spin: bool,
}

impl Builder {
    /// Listens at `address`, and uses only its interface. The default is any free port on each of the host's rails.
    pub fn listen(self, address: impl Into<SocketAddr>) -> Self {
        Self { address: Some(address.into()), ..self }
    }

    /// Never uses `transport`. By default each peer gets the fastest that both ends have.
    pub fn without(mut self, transport: Transport) -> Self {
        self.excluded.push(match transport {
            Transport::Shm => Kind::Shm,
            Transport::Verbs => Kind::Verbs,
            Transport::Tcp => Kind::Tcp,
            Transport::Vendor => Kind::Vendor,
        });
        self
    }

    /// Refuses peers that lack `key`. The default is `SELVEDGE_AUTH_KEY`. Traffic is not encrypted.
    pub fn key(self, key: impl Into<Vec<u8>>) -> Self {
        Self { key: key.into(), ..self }
    }

    /// Has a background thread move traffic whenever the program does not.
    pub fn background_progress(self) -> Self {
        Self { background: true, ..self }
    }

    /// Spins while it waits, and never sleeps. It saves a fence on each message, and costs a core.
    pub fn spin(self) -> Self {
        Self { spin: true, ..self }
    }

    /// Opens an endpoint that reaches any number of peers.
    pub fn open(self) -> Result<Endpoint> {
        let list = InterfaceList::from_settings(InterfaceList::VARIABLES);
        let best = |all: Vec<_>| all.iter().find(|it| list.admits(it)).map(|best| best.address);
        let address = self.address.map_or_else(|| interfaces().map(best), |given| Ok(Some(given)));
        let address = address.during("list the network interfaces")?;
        self.open_at(address.unwrap_or((Ipv4Addr::LOCALHOST, 0).into()), true)
    }

    pub(crate) fn open_at(mut self, address: SocketAddr, listen: bool) -> Result<Endpoint> {
        // A connection has its TCP socket already, and shared memory needs a Unix one.
        self.excluded.extend((!listen).then_some(Kind::Shm));
        let selection = Selection { excluded: &self.excluded, ..Selection::default() };
        let transports = selection.open().during("open an endpoint")?;
        let list = InterfaceList::from_settings(InterfaceList::VARIABLES);
        let rails =
            RailChoice { is_open: self.address.is_none() || address.ip().is_unspecified(), list };
        let mut config = Config {
            listen,
            rails,
            auth_key: self.key,
            ..Config::new(Name::Ip(address), transports)
        };
        config.options.auto_progress = self.background;
        Endpoint::with_config(config, !self.spin)
    }
}

/// It leaves out the key.
impl std::fmt::Debug for Builder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Builder").field("address", &self.address).finish_non_exhaustive()
    }
}
