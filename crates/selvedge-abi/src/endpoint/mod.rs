//! Active endpoints and their contexts. C sees them all as `fid_ep`, so they are one type with a
//! [`Role`]. Enabling one fills in the engine's sender and receiver, which is all that the data
//! path looks at.

mod bindings;
pub mod calls;
mod control;
mod defaults;
mod enable;
mod groups;
mod open;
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
use crate::boundary::{Code, Held, Object, Result};
use crate::collective::Collectives;
use crate::connection::active::Connection;
use crate::datagram::Datagrams;
use crate::domain::Domain;
use crate::events::Events;
use crate::hmem::EndpointMemory;
use crate::info::Info;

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
    shared_receive: Option<Held<Endpoint>>,
    shared_transmit: Option<Held<Endpoint>>,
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
    pub role: Role,
    pub info: Info,
    pub domain: Held<Domain>,
}

identity!(Endpoint, fid_ep);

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
        let (own, root) = (self.base().setup.lock()?.bindings.bindings(is_receive), self.root());
        if std::ptr::eq(self.base(), root) {
            return Ok(own);
        }
        let inherited = root.setup.lock()?.bindings.bindings(is_receive);
        Ok(CompletionBindings {
            queue: own.queue.or(inherited.queue),
            messages: own.messages.or(inherited.messages),
            writes: own.writes.or(inherited.writes),
            reads: own.reads.or(inherited.reads),
        })
    }
}
