//! Endpoints: the handle that programs hold, around a worker and its lock.

mod config;
mod core;
mod heartbeat;
mod sender;
mod worker;

use std::ops::ControlFlow;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

pub use config::{Config, RailChoice, Transports};
use selvedge_process::{Descriptor, Guard, Lock};
use selvedge_transport::{Lanes, Network};
pub use sender::Sender;

use self::core::{Core, pause_since, retry};
pub use self::core::{FastPath, Gate};
use self::worker::{Flush, Worker};
use crate::inspect::Listing;
use crate::logging::{self, Locked};
use crate::{
    AddressVector, Attachment, CompletionBindings, Domain, Error, Mpi, Name, Options, Progress,
    Receiver, Result, Watcher,
};

/// One name on the network. Dropping it flushes what was injected, and ends everything else in flight
/// without a completion; nothing touches the program's buffers after that.
pub struct Endpoint<T: Lanes + Send + 'static = Network> {
    core: Arc<Core<T>>,
    /// Each receive context's hold on its queue and counters.
    attachments: Lock<Vec<(u16, Vec<Attachment>)>>,
    visibility: Lock<Visibility>,
}

/// Whether `selvedge why` and `selvedge top` can see an endpoint.
enum Visibility {
    Never,
    OnceEnabled(Name, Option<Mpi>),
    Listed(Listing),
}

/// A close that is under way.
pub struct Closing(ClosingStage);

enum ClosingStage {
    Flushing(Flush),
    /// The flush ended so, at this time, and a lane has yet to let go.
    Ending(Result, Instant),
}

impl Endpoint {
    /// Takes a name. Peers that dial it wait until [`Endpoint::enable`].
    pub fn open(domain: &Arc<Domain>, config: Config) -> Result<Self> {
        let (options, listens) = (config.options, config.listen);
        let (settings, transports) = config.into_settings();
        let endpoint = Self::over(Network::open(settings)?, domain, options, &transports);
        *endpoint.visibility.lock()? = Visibility::OnceEnabled(endpoint.name()?, options.mpi);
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
        })??;
        let name = self.name()?;
        if let Visibility::OnceEnabled(shown, _) = &mut *self.visibility.lock()? {
            *shown = name;
        }
        Ok(())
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
        Self { core, attachments: Lock::default(), visibility: Lock::new(Visibility::Never) }
    }

    /// Starts to answer peers and to accept operations. `addresses` is what an [`crate::Address`] means.
    pub fn enable(&self, addresses: Arc<AddressVector>) -> Result {
        let client: Weak<Core<T>> = Arc::downgrade(&self.core);
        self.core.with(|worker| worker.enable(addresses.clone(), client.clone()))??;
        let mut visibility = self.visibility.lock()?;
        if let Visibility::OnceEnabled(name, mpi) = &*visibility {
            *visibility = Visibility::Listed(Listing::new(client.clone(), name, *mpi));
        }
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
        while !self.core.take_back(|it| it.inbound.remove_receiver(&mut it.peers, index))? {}
        self.attachments.lock()?.retain(|(other, _)| *other != index);
        Ok(())
    }

    /// From now on, a peer's going fails the tethered receives of `receiver`, which must be reversible. Its
    /// queue then gets a failure with no context, the flag `RECV` and the peer as its source.
    pub fn report_departures(&self, receiver: &Arc<Receiver>) -> Result {
        self.core.with(|worker| worker.report_departures(receiver.clone()))
    }

    /// Call after tethering a receive to `peer`. If that has gone the receive fails, and if it has no lane it
    /// is dialled, since only a lane shows a death.
    pub fn track(&self, peer: crate::Address) -> Result {
        self.core.with(|worker| worker.track(peer))
    }

    /// Ends whatever is under way with `peer` and uses the program's buffers.
    pub fn abandon_peer(&self, peer: crate::Address) -> Result {
        self.core.take_back(|worker| worker.abandon_peer(peer))
    }

    /// Blocks until what was injected no longer depends on this endpoint. It fails if some of that is
    /// lost, or if a peer takes nothing for ten seconds.
    pub fn flush(&self) -> Result {
        self.core.flush(Flush::PATIENCE)
    }

    /// Flushes what was injected, then ends an adopted lane and cancels what is still on it.
    pub fn disconnect(&self) -> Result {
        let flushed = self.flush();
        self.core.take_back(Worker::disconnect)?;
        flushed
    }

    /// Closes it as dropping does, and fails as [`Endpoint::flush`] does.
    pub fn close(&self) -> Result {
        let flushed = self.stop_receiving().map_or(Ok(()), |()| self.flush());
        self.abort();
        flushed
    }

    /// Starts to close it, for a caller that must not sleep.
    pub fn begin_close(&self) -> Result<Closing> {
        self.detach();
        self.core.with(|worker| {
            worker.begin_closing();
            Closing(ClosingStage::Flushing(worker.begin_flush(Flush::PATIENCE)))
        })
    }

    /// Says how soon to call again, or gives the result of [`Endpoint::close`].
    pub fn continue_close(&self, Closing(stage): &mut Closing) -> ControlFlow<Result, Duration> {
        let (result, since) = match stage {
            ClosingStage::Flushing(flush) => match self.core.with(|it| it.continue_flush(flush)) {
                Ok(ControlFlow::Continue(pause)) => return ControlFlow::Continue(pause),
                Ok(ControlFlow::Break(result)) => (result, Instant::now()),
                Err(error) => (Err(error), Instant::now()),
            },
            ClosingStage::Ending(result, since) => (*result, *since),
        };
        *stage = ClosingStage::Ending(result, since);
        match self.try_end() {
            true => ControlFlow::Break(result),
            false => ControlFlow::Continue(pause_since(since)),
        }
    }

    fn detach(&self) {
        self.attachments.lock().into_iter().for_each(|mut attachments| attachments.clear());
    }

    fn stop_receiving(&self) -> Result {
        self.detach();
        while !self.core.take_back(Worker::begin_closing)? {}
        Ok(())
    }

    /// Closes it without a flush. What was injected and has not left is lost.
    pub fn abort(&self) {
        if self.stop_receiving() != Err(Error::Reentered) {
            retry(|| self.try_end());
        }
    }

    fn try_end(&self) -> bool {
        let mut totals = None;
        let is_over = self.core.try_end(|worker| totals = Some(worker.totals()));
        let hide = |mut it: Guard<'_, _>| std::mem::replace(&mut *it, Visibility::Never);
        if is_over && let Ok(Visibility::Listed(mut listing)) = self.visibility.lock().map(hide) {
            totals.inspect(|totals| listing.retire(totals));
        }
        is_over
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
