//! Active endpoints and their contexts. C sees them all as `fid_ep`, so they are one type with a
//! [`Role`]. Enabling one fills in the engine's sender and receiver, which is all that the data
//! path looks at.

mod bindings;
pub mod calls;
mod control;
mod defaults;
mod enable;
mod groups;
mod options;
mod settings;
mod start;

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use bindings::Bindings;
use defaults::{Defaults, Route};
use selvedge_engine::{CompletionBindings, Name, Receiver, Sender};
use selvedge_ffi::*;
use selvedge_process::Lock;

use crate::address::AddressVector;
use crate::boundary::*;
use crate::collective::Collectives;
use crate::connection::active::Connection;
use crate::datagram::Datagrams;
use crate::domain::Domain;
use crate::events::Events;
use crate::hmem::EndpointMemory;
use crate::info::Info;
use crate::mpi;
use crate::provider::offer::{MAX_AUTH_KEY, RECEIVE_DEFAULTS, TRANSMIT_DEFAULTS};

pub enum Role {
    Reliable,
    Connected(Arc<Connection>),
    Datagram,
    Scalable,
    /// Contexts of a scalable endpoint. A receive context has an index.
    Transmit(Held<Endpoint>),
    Receive(Held<Endpoint>, u16),
    /// Endpoints have no transmit queue to share, so this is only a name for a binding.
    SharedTransmit,
    SharedReceive,
    /// The same endpoint with other default flags.
    Alias(Held<Endpoint>),
}

/// A way for deferred work to report to a counter of its own choice.
pub struct DeferredSender {
    sender: Sender,
    pub bindings: Arc<CompletionBindings>,
}

/// What can be changed until the endpoint is enabled.
struct Setup {
    bindings: Bindings,
    is_enabled: bool,
    name: Name,
    may_use_shm: bool,
    min_multi_receive: Option<usize>,
    /// Of a scalable endpoint: the receive contexts that are open.
    contexts: Vec<u16>,
    /// By direction and counter.
    deferred_senders: HashMap<(bool, usize), Arc<DeferredSender>>,
}

/// Fields drop in order: the engine's endpoint before its senders, and bound objects last.
pub struct Endpoint {
    engine: OnceLock<Arc<selvedge_engine::Endpoint>>,
    pub sender: OnceLock<Sender>,
    pub receiver: OnceLock<Arc<Receiver>>,
    pub transmit: Defaults,
    pub receive: Defaults,
    pub route: Route,
    /// Present in a domain that has `FI_HMEM`.
    pub gpu: Option<Arc<EndpointMemory>>,
    pub datagrams: OnceLock<Arc<Datagrams>>,
    pub collectives: OnceLock<Arc<Collectives>>,
    setup: Lock<Setup>,
    pub mpi: Option<selvedge_engine::Mpi>,
    pub role: Role,
    pub info: Info,
    pub domain: Held<Domain>,
}

identity!(Endpoint, fid_ep);

impl Endpoint {
    pub fn new(domain: &Object<Domain>, mut info: Info, role: Role) -> Result<Self> {
        require(info.endpoint_key.len() <= MAX_AUTH_KEY, FI_EINVAL)?;
        let (mpi, spared) = mpi::prepare(&domain.info, &mut info);
        let setup = Setup {
            bindings: Bindings::default(),
            is_enabled: false,
            name: settings::first_name(domain, &info)?,
            may_use_shm: true,
            min_multi_receive: None,
            contexts: Vec::new(),
            deferred_senders: HashMap::new(),
        };
        let gpu = match &role {
            Role::Alias(base) | Role::Transmit(base) | Role::Receive(base, _) => base.gpu.clone(),
            Role::Datagram => None,
            _ => domain.gpu.as_ref().map(EndpointMemory::new),
        };
        // A shared receive context takes receives before any endpoint is bound to it.
        let shared = matches!(role, Role::SharedReceive)
            .then(|| Receiver::new(CompletionBindings::default()));
        Ok(Self {
            gpu,
            engine: OnceLock::new(),
            sender: OnceLock::new(),
            receiver: shared.map_or_else(OnceLock::new, OnceLock::from),
            transmit: Defaults::new(info.tx.op_flags & TRANSMIT_DEFAULTS, spared),
            receive: Defaults::new(info.rx.op_flags & RECEIVE_DEFAULTS, 0),
            route: Route::new(info.endpoint.r#type, info.caps | info.rx.caps),
            datagrams: OnceLock::new(),
            collectives: OnceLock::new(),
            setup: Lock::new(setup),
            mpi,
            role,
            info,
            domain: domain.hold(),
        })
    }
}

impl Object<Endpoint> {
    /// The endpoint that an alias stands for, or else this one.
    pub fn base(&self) -> &Self {
        if let Role::Alias(base) = &self.role { base } else { self }
    }

    /// The endpoint that has the name, the address vector and the engine's endpoint.
    pub fn root(&self) -> &Self {
        match &self.role {
            Role::Alias(other) | Role::Transmit(other) | Role::Receive(other, _) => other.root(),
            _ => self,
        }
    }

    pub fn vector(&self) -> Result<Held<AddressVector>> {
        self.root().setup.lock()?.bindings.vector.clone().ok_or(Code(FI_ENOAV))
    }

    /// Its event queue, or else its domain's.
    pub fn events(&self) -> Result<Arc<Events>> {
        let own =
            self.root().setup.lock()?.bindings.events.as_ref().map(|queue| queue.events.clone());
        let domain = self.domain.events.lock()?.as_ref().map(|(queue, _)| queue.events.clone());
        own.or(domain).ok_or(Code(FI_ENOEQ))
    }

    /// The engine's endpoint, once it is open.
    pub fn engine(&self) -> Result<&Arc<selvedge_engine::Endpoint>> {
        self.root().engine.get().ok_or(Code(FI_EOPBADSTATE))
    }

    /// Where operations of one direction report.
    pub fn bindings(&self, is_receive: bool) -> Result<CompletionBindings> {
        let own = self.base().setup.lock()?.bindings.complete(Default::default(), is_receive);
        Ok(self.root().setup.lock()?.bindings.complete(own, is_receive))
    }
}
