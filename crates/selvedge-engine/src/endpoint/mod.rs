//! Endpoints: the handle that programs hold, around a worker and its lock.

mod config;
mod core;
mod heartbeat;
mod sender;
mod worker;

use std::sync::{Arc, Weak};

pub use config::{Config, RailChoice, Transports};
use selvedge_process::{Descriptor, Lock};
use selvedge_transport::{Lanes, Network};
pub use sender::Sender;

use self::core::Core;
pub use self::core::{FastPath, Gate};
use self::worker::{Flush, Worker};
use crate::logging::{self, Locked};
use crate::{
    AddressVector, Attachment, CompletionBindings, Domain, Error, Name, Options, Progress,
    Receiver, Result, Watcher,
};

/// One name on the network. Dropping it flushes what was injected, and ends everything else in flight
/// without a completion; nothing touches the program's buffers after that.
pub struct Endpoint<T: Lanes + Send + 'static = Network> {
    core: Arc<Core<T>>,
    /// Each receive context's hold on its queue and counters.
    attachments: Lock<Vec<(u16, Vec<Attachment>)>>,
}

impl Endpoint {
    /// Takes a name. Peers that dial it wait until [`Endpoint::enable`].
    pub fn open(domain: &Arc<Domain>, config: Config) -> Result<Self> {
        let (options, listens) = (config.options, config.listen);
        let (settings, transports) = config.into_settings();
        let endpoint = Self::over(Network::open(settings)?, domain, options, &transports);
        if !listens {
            endpoint.core.with(Worker::disconnect)?;
        }
        Ok(endpoint)
    }

    /// Where peers reach it.
    pub fn name(&self) -> Result<Name> {
        self.core.with(|worker| worker.peers.network().name().clone())
    }

    /// Its lock, for a program that copies in or out of a region.
    pub fn gate(&self) -> Gate {
        Gate(self.core.clone())
    }

    /// Takes another name. It must not be enabled yet.
    pub fn rename(&self, name: Name) -> Result {
        self.core.with(|worker| match worker.is_enabled() {
            true => Err(Error::State),
            false => Ok(worker.peers.network().rename(name)?),
        })?
    }

    /// Makes a connected TCP socket the one lane of an enabled endpoint that does not listen. The
    /// other end must do the same, with `dialled` the other way. Sends go to it whatever their address.
    pub fn adopt(&self, socket: Descriptor, dialled: bool, watcher: Watcher) -> Result {
        self.adopt_any(socket, (dialled, false), watcher)
    }

    /// Why it can have no peer that runs stock libfabric, if it cannot.
    pub fn bars_stock(&self) -> Result<Option<&'static str>> {
        self.core.with(|worker| worker.peers.network().bars_stock())
    }

    /// [`Endpoint::adopt`], where the other end may be stock libfabric.
    pub fn adopt_any(
        &self,
        socket: Descriptor,
        (dialled, is_stock): (bool, bool),
        watcher: Watcher,
    ) -> Result {
        let peer = rustix::net::getpeername(&socket).map_err(std::io::Error::from)?;
        let peer = peer.and_then(|peer| peer.try_into().ok()).ok_or(Error::NotConnected)?;
        self.core.with(|worker| {
            worker.is_enabled().then_some(()).ok_or(Error::State)?;
            worker.disconnect();
            let lane = worker.peers.network().adopt(socket, dialled, is_stock);
            worker.peers.connect(lane, Name::Ip(peer), watcher);
            Ok(())
        })?
    }
}

impl<T: Lanes + Send + 'static> Endpoint<T> {
    /// An endpoint over any transport. `transports` names the lines of its statistics.
    pub fn over(
        transport: T,
        domain: &Arc<Domain>,
        options: Options,
        transports: &[&'static str],
    ) -> Self {
        let core = Arc::new_cyclic(|core| {
            Core::new(Worker::new(transport, domain.clone(), options, core.clone(), transports))
        });
        logging::defer_under(Arc::downgrade(&core) as _);
        if options.remote_access != 0 {
            let _ = domain.announce_to(&core);
        }
        Self { core, attachments: Lock::default() }
    }

    /// Starts to answer peers and to accept operations. `addresses` is what an [`crate::Address`] means.
    pub fn enable(&self, addresses: Arc<AddressVector>) -> Result {
        let client: Weak<Core<T>> = Arc::downgrade(&self.core);
        self.core.with(|worker| worker.enable(addresses.clone(), client.clone()))??;
        addresses.add_user(client)
    }

    /// Has `receiver` take the messages for context `index`, and report them to `bindings`.
    pub fn add_receiver(
        &self,
        index: u16,
        receiver: &Arc<Receiver>,
        bindings: CompletionBindings,
    ) -> Result {
        let attachments = bindings.attach(&self.driver())?;
        self.core.with(|worker| {
            worker.inbound.add_receiver(&mut worker.peers, (index, receiver), bindings)
        })??;
        self.attachments.lock()?.push((index, attachments));
        Ok(())
    }

    /// Undoes [`Endpoint::add_receiver`]. Nothing that comes by this endpoint touches the receiver's
    /// buffers afterwards.
    pub fn remove_receiver(&self, index: u16) -> Result {
        self.core.with(|worker| worker.inbound.remove_receiver(&mut worker.peers, index))?;
        self.attachments.lock()?.retain(|(other, _)| *other != index);
        Ok(())
    }

    /// Ends at once whatever is under way with `peer` and uses the program's buffers.
    pub fn abandon_peer(&self, peer: crate::Address) -> Result {
        self.core.with(|worker| worker.abandon_peer(peer))
    }

    /// Blocks until what was injected no longer depends on this endpoint. It fails if some of that is
    /// lost, or if a peer takes nothing for ten seconds.
    pub fn flush(&self) -> Result {
        self.core.flush(Flush::PATIENCE)
    }

    /// Flushes what was injected, then ends an adopted lane and cancels what is still on it.
    pub fn disconnect(&self) -> Result {
        let flushed = self.flush();
        self.core.with(Worker::disconnect)?;
        flushed
    }

    /// Closes it as dropping does, and fails as [`Endpoint::flush`] does.
    pub fn close(&self) -> Result {
        if let Ok(mut attachments) = self.attachments.lock() {
            attachments.clear();
        }
        self.core.close()
    }

    /// Whether the caller is a callback of this endpoint's, from which it cannot be closed.
    pub fn is_calling_back(&self) -> bool {
        self.core.is_held_here()
    }

    /// What drives it, for attaching to a queue or counter that it does not report to.
    pub fn driver(&self) -> Arc<dyn Progress> {
        self.core.clone()
    }
}

impl<T: Lanes + Send + 'static> Drop for Endpoint<T> {
    fn drop(&mut self) {
        let _ = self.close();
    }
}
