//! Choosing how an endpoint is opened.

use std::net::{Ipv4Addr, SocketAddr};

use selvedge_engine::{Carrier, Config, Name, Transports};
use selvedge_verbs::VerbsCarrier;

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
}

/// Settings for an [`Endpoint`] or a [`crate::Connection`]. The defaults need no tuning.
#[derive(Clone, Default)]
#[must_use]
pub struct Builder {
    address: Option<SocketAddr>,
    excluded: Vec<Transport>,
    key: Vec<u8>,
    background: bool,
    spin: bool,
}

impl Builder {
    /// Listens at `address`. The default is any free port on the host's best interface.
    pub fn listen(self, address: impl Into<SocketAddr>) -> Self {
        Self { address: Some(address.into()), ..self }
    }

    /// Never uses `transport`. By default each peer gets the fastest that both ends have.
    pub fn without(mut self, transport: Transport) -> Self {
        self.excluded.push(transport);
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
        let best = || Ok(selvedge_discovery::interfaces()?.first().map(|best| best.address));
        let address: std::io::Result<_> = self.address.map_or_else(best, |given| Ok(Some(given)));
        let address = address.during("list the network interfaces")?;
        self.open_at(address.unwrap_or((Ipv4Addr::LOCALHOST, 0).into()), true)
    }

    pub(crate) fn open_at(self, address: SocketAddr, listen: bool) -> Result<Endpoint> {
        let allows =
            |transport, name| !self.excluded.contains(&transport) && Transports::is_allowed(name);
        let has_verbs = allows(Transport::Verbs, "verbs") && selvedge_verbs::has_devices();
        let verbs = has_verbs.then(|| Box::new(VerbsCarrier::new(None)) as Box<dyn Carrier>);
        let transports = Transports {
            shm: listen && allows(Transport::Shm, "shm"),
            carriers: verbs.into_iter().collect(),
            tcp: allows(Transport::Tcp, "tcp"),
        };
        let mut config =
            Config { listen, auth_key: self.key, ..Config::new(Name::Ip(address), transports) };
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
