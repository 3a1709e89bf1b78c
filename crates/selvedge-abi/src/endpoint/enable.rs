//! `fi_enable`, and the name that an endpoint takes on the way there.

use std::net::SocketAddr;
use std::sync::Arc;

use selvedge_engine::{CompletionBindings, Name, Receiver, Sender};
use selvedge_ffi::*;

use super::{Endpoint, Role, Setup, settings};
use crate::boundary::*;
use crate::datagram::Datagrams;

fn is_bound(bindings: &CompletionBindings) -> bool {
    let CompletionBindings { queue, messages, writes, reads } = bindings;
    queue.is_some() || messages.is_some() || writes.is_some() || reads.is_some()
}

fn ip(name: &Name) -> Result<SocketAddr> {
    name.address().ok_or(INVALID)
}

impl Object<Endpoint> {
    /// Opens the engine's endpoint. It is put off until now because options may still change it.
    fn opened(&self, setup: &Setup) -> Result<&selvedge_engine::Endpoint> {
        if let Some(engine) = self.engine.get() {
            return Ok(engine);
        }
        require(!selvedge_process::reserve::is_short(), FI_ENOMEM)?;
        let config = settings::config(self, setup.name.clone(), setup.may_use_shm)?;
        let engine = selvedge_engine::Endpoint::open(&self.domain.engine, config)?;
        Ok(self.engine.get_or_init(|| Arc::new(engine)))
    }

    fn opened_datagrams(&self, setup: &Setup) -> Result<&Arc<Datagrams>> {
        if let Some(datagrams) = self.datagrams.get() {
            return Ok(datagrams);
        }
        let datagrams = Datagrams::open(ip(&setup.name)?, settings::traffic_class(self))?;
        Ok(self.datagrams.get_or_init(|| datagrams))
    }

    pub fn name(&self) -> Result<Name> {
        let root = self.root();
        let setup = root.setup.lock()?;
        match &root.role {
            Role::Connected(connection) => connection.local().map(Name::Ip),
            Role::Datagram => Ok(Name::Ip(root.opened_datagrams(&setup)?.address)),
            Role::Reliable | Role::Scalable => Ok(advertised(root.opened(&setup)?.name()?)),
            _ => Err(Code(FI_ENOSYS)),
        }
    }

    pub fn rename(&self, name: Name) -> Result {
        let mut setup = self.root().setup.lock()?;
        require(!setup.is_enabled && self.datagrams.get().is_none(), FI_EOPBADSTATE)?;
        let before = std::mem::replace(&mut setup.name, name.clone());
        let taken = match (&self.root().role, self.root().engine.get()) {
            (Role::Connected(connection), _) => connection.rebind(ip(&name)?),
            (Role::Datagram, _) => self.root().opened_datagrams(&setup).map(drop),
            (_, Some(engine)) => engine.rename(name).map_err(Code::from),
            (Role::Reliable | Role::Scalable, None) => self.root().opened(&setup).map(drop),
            _ => Err(Code(FI_ENOSYS)),
        };
        taken.inspect_err(|_| setup.name = before)
    }

    pub fn enable(&self) -> Result {
        if self.setup.lock()?.is_enabled {
            return Ok(());
        }
        let (transmit, receive) = (self.bindings(false)?, self.bindings(true)?);
        match &self.role {
            Role::Alias(base) => return base.enable(),
            Role::SharedReceive | Role::SharedTransmit => {}
            Role::Scalable => self.start_engine(|| Ok(()))?,
            Role::Transmit(parent) | Role::Receive(parent, _) => {
                // Open MPI enables a receive context with no queue, as a target for RMA alone.
                require(matches!(self.role, Role::Receive(..)) || is_bound(&transmit), FI_ENOCQ)?;
                // Programs enable the contexts first, and some never enable their parent.
                parent.enable()?;
                self.route.set_context_bits(parent.route.context_bits());
                match self.role {
                    Role::Receive(_, index) => self.add_receiver(index, None, receive)?,
                    _ => self.add_sender(transmit)?,
                }
            }
            Role::Datagram => {
                let vector = self.vector()?.engine.clone();
                require(is_bound(&transmit) || is_bound(&receive), FI_ENOCQ)?;
                let is_automatic = self.domain.info.domain.data_progress == FI_PROGRESS_AUTO;
                let setup = self.setup.lock()?;
                let datagrams = self.opened_datagrams(&setup)?;
                datagrams.enable(vector, transmit, receive, self.info.caps, is_automatic)?;
            }
            Role::Reliable | Role::Connected(_) => self.enable_both(transmit, receive)?,
        }
        self.setup.lock()?.is_enabled = true;
        Ok(())
    }

    fn enable_both(&self, transmit: CompletionBindings, mut receive: CompletionBindings) -> Result {
        let shared = self.setup.lock()?.bindings.shared_receive.clone();
        if let Some(shared) = &shared {
            let own = shared.bindings(true)?;
            (receive.queue, receive.messages) =
                (receive.queue.or(own.queue), receive.messages.or(own.messages));
            let defaults = &shared.receive;
            defaults.set(defaults.asked(), defaults.forced() & self.receive.forced());
        }
        require(is_bound(&transmit) || is_bound(&receive), FI_ENOCQ)?;
        if let Role::Connected(_) = self.role {
            self.events()?;
        }
        let receiver = shared.as_ref().and_then(|shared| shared.receiver.get().cloned());
        self.start_engine(|| {
            self.add_receiver(0, receiver, receive)?;
            self.add_sender(transmit)
        })?;
        shared.inspect(|shared| shared.route.set_context_bits(self.route.context_bits()));
        Ok(())
    }

    /// Opens the engine's endpoint, lets `prepare` add to it, and has it answer peers.
    fn start_engine(&self, prepare: impl FnOnce() -> Result) -> Result {
        let vector = match self.role {
            Role::Connected(_) => selvedge_engine::AddressVector::new(),
            _ => {
                let vector = self.vector()?;
                self.route.set_context_bits(vector.context_bits);
                vector.engine.clone()
            }
        };
        let engine = self.opened(&*self.setup.lock()?)?;
        prepare()?;
        engine.enable(vector)?;
        Ok(self.domain.endpoints.add(&engine.driver())?)
    }

    fn add_sender(&self, bindings: CompletionBindings) -> Result {
        if is_bound(&bindings) {
            let _ = self.sender.set(Sender::new(self.engine()?, bindings)?);
        }
        Ok(())
    }

    fn add_receiver(
        &self,
        index: u16,
        shared: Option<Arc<Receiver>>,
        bindings: CompletionBindings,
    ) -> Result {
        if !is_bound(&bindings) {
            return Ok(());
        }
        let receiver = shared.unwrap_or_else(|| Receiver::new(bindings.clone()));
        let own = self.setup.lock()?.min_multi_receive;
        let least = own.or(self.root().setup.lock()?.min_multi_receive);
        least.map(|bytes| receiver.set_min_multi_receive(bytes)).transpose()?;
        self.engine()?.add_receiver(index, &receiver, bindings)?;
        let _ = self.receiver.set(receiver);
        Ok(())
    }
}

/// An endpoint that listens on every interface tells its peers of the best one.
fn advertised(name: Name) -> Name {
    let any = match name {
        Name::Ip(address) if address.ip().is_unspecified() => address,
        _ => return name,
    };
    let interfaces = selvedge_discovery::interfaces().unwrap_or_default();
    let mut addresses = interfaces.into_iter().map(|interface| interface.address);
    let mut best = addresses.find(|address| address.is_ipv4() == any.is_ipv4()).unwrap_or(any);
    best.set_port(any.port());
    Name::Ip(best)
}
