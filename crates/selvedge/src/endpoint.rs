//! Endpoints and their peers.

use std::net::SocketAddr;
use std::sync::Arc;

use selvedge_engine::{self as engine, AddressVector, Config, Domain, Name};

use crate::error::During;
use crate::tracker::Tracker;
use crate::{Builder, Result};

/// One address on the network. A clone is the same endpoint, and any thread may use it.
///
/// When the last clone is dropped, what was injected is flushed and everything else in flight ends. That
/// blocks for up to ten seconds if a peer is stopped, so a task uses [`Endpoint::close`] or [`Endpoint::abort`].
#[derive(Clone)]
pub struct Endpoint(pub(crate) Arc<Inner>);

pub(crate) struct Inner {
    /// First, so that it closes before the tracker frees any buffer.
    pub engine: engine::Endpoint,
    pub tracker: Arc<Tracker>,
    pub domain: Arc<Domain>,
    addresses: Arc<AddressVector>,
    address: SocketAddr,
}

/// Another endpoint, as one [`Endpoint`] knows it. It means nothing to any other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Peer(pub(crate) engine::Address);

impl Endpoint {
    /// Opens one with the default settings.
    pub fn open() -> Result<Self> {
        Self::builder().open()
    }

    /// The default settings, to be changed.
    pub fn builder() -> Builder {
        Builder::default()
    }

    pub(crate) fn with_config(mut config: Config, may_sleep: bool) -> Result<Self> {
        config.options.report_sources = true;
        config.options.enrol_peers = true;
        let open = || -> engine::Result<Self> {
            let (domain, addresses) = (Domain::new(), AddressVector::new());
            let engine = engine::Endpoint::open(&domain, config)?;
            let tracker = Arc::new(Tracker::new(&engine, may_sleep)?);
            engine.enable(addresses.clone())?;
            let address = engine.name()?.address().ok_or(engine::Error::State)?;
            Ok(Self(Arc::new(Inner { engine, tracker, domain, addresses, address })))
        };
        open().during("open an endpoint")
    }

    /// Where it listens. Give this to its peers.
    pub fn address(&self) -> SocketAddr {
        self.0.address
    }

    /// The peer that listens at `address`. It is first contacted when something is sent to it.
    pub fn peer(&self, address: SocketAddr) -> Result<Peer> {
        self.0.addresses.enrol(&Name::Ip(address)).map(Peer).during("add a peer")
    }

    /// Where `peer` listens.
    pub fn address_of(&self, peer: Peer) -> Option<SocketAddr> {
        self.0.addresses.lookup(peer.0)?.address()
    }

    /// Parts from a peer that has gone, or is to be given up. Whatever is under way with it ends at
    /// once with [`crate::ErrorKind::Cancelled`], and the buffers of dropped operations are freed. What
    /// was injected still goes, and whole messages from it can still be received. Its number may then
    /// be given to another.
    pub fn forget(&self, peer: Peer) -> Result<()> {
        let forget = || {
            self.0.addresses.lookup(peer.0).ok_or(engine::Error::UnknownAddress)?;
            self.0.tracker.forget(peer.0)?;
            self.0.tracker.receiver.cancel_from(peer.0)?;
            self.0.engine.abandon_peer(peer.0)?;
            self.0.addresses.remove(peer.0)?;
            self.0.tracker.forget(peer.0)
        };
        forget().during("forget a peer")
    }

    /// Blocks until what was injected no longer depends on this process, and fails if any of it may be
    /// lost. Dropping the endpoint does the same, but cannot tell.
    pub fn flush(&self) -> Result<()> {
        let flushed = self.0.engine.flush();
        self.progress();
        flushed.and_then(|()| self.0.tracker.tell_loss()).during("flush")
    }

    /// Moves whatever traffic can move without waiting, peers' reads and writes included.
    pub fn progress(&self) {
        self.0.tracker.progress();
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.tracker.stop();
    }
}

impl std::fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Endpoint").field(&self.0.address).finish()
    }
}
