//! Active endpoints and their contexts. C sees them all as `fid_ep`, so they are one type with a
//! [`Role`]. Enabling one fills in the engine's sender and receiver, which is all that the data
//! path looks at.

mod bindings;
mod calls;
pub mod defaults;
mod enable;
pub mod open;
mod options;
mod settings;

use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::{Arc, OnceLock};

pub use bindings::Bindings;
pub use calls::NO_OPERATIONS;
use defaults::{Defaults, Route};
use selvedge_engine::{CompletionBindings, Counter, Name, Receiver, Sender};
use selvedge_ffi::*;
use selvedge_process::Lock;

use crate::address::AddressVector;
use crate::boundary::object::{Held, Kind, Object};
use crate::boundary::{Code, Result};
use crate::collective::Collectives;
use crate::connection::active::Connection;
use crate::data::Operation;
use crate::datagram::Datagrams;
use crate::domain::Domain;
use crate::hmem::EndpointMemory;
use crate::queue::events::Events;
use crate::{Info, work};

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
    engine: OnceLock<selvedge_engine::Endpoint>,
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

impl Kind for Endpoint {
    fn is_calling_back(this: &Object<Self>) -> bool {
        this.engine().is_ok_and(|engine| engine.is_calling_back())
            || this.receiver.get().is_some_and(|receiver| receiver.is_calling_back())
    }

    fn closing(this: &Object<Self>) {
        let _ = this.domain.schedule.withdraw(work::By::endpoint(this), |_| true);
        let _ = this.engine.get().map(|engine| this.domain.endpoints.remove(&engine.driver()));
        this.collectives.get().inspect(|collectives| collectives.stop());
        this.datagrams.get().inspect(|datagrams| datagrams.stop());
        match &this.role {
            Role::Connected(connection) => connection.stop(),
            Role::Receive(parent, index) => {
                let _ = parent
                    .setup
                    .lock()
                    .map(|mut setup| setup.contexts.retain(|open| open != index));
                let _ = this
                    .receiver
                    .get()
                    .and(parent.engine.get())
                    .map(|engine| engine.remove_receiver(*index));
            }
            _ => {}
        }
        let _ = this.events().map(|events| events.forget(this.fid() as usize));
    }

    fn flush(this: &Object<Self>) -> Result {
        Ok(this.engine.get().map_or(Ok(()), |engine| engine.close())?)
    }

    unsafe fn bind(this: &Object<Self>, other: *mut fid, flags: u64) -> Result {
        // SAFETY: the caller's promise.
        unsafe { bindings::bind(this, other, flags) }
    }

    unsafe fn control(this: &Object<Self>, command: i32, argument: *mut c_void) -> Result {
        // SAFETY: the caller's promise.
        unsafe { options::control(this, command, argument) }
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
    pub fn engine(&self) -> Result<&selvedge_engine::Endpoint> {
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

    /// As [`Self::bindings`], for an operation that the engine could take now.
    pub fn bindings_for(&self, operation: &Operation) -> Result<CompletionBindings> {
        let is_receive = matches!(operation, Operation::Receive(_));
        let is_ready =
            if is_receive { self.receiver.get().is_some() } else { self.sender.get().is_some() };
        if is_ready { self.bindings(is_receive) } else { Err(self.unready()) }
    }

    /// Reports to the endpoint's queue, and to `counter` in place of its counters.
    pub fn deferred_sender(
        &self,
        operation: &Operation,
        counter: Option<Arc<Counter>>,
    ) -> Result<Arc<DeferredSender>> {
        let key = (
            matches!(operation, Operation::Receive(_)),
            counter.as_ref().map_or(0, |counter| Arc::as_ptr(counter) as usize),
        );
        let bindings = CompletionBindings {
            queue: self.bindings_for(operation)?.queue,
            messages: counter.clone(),
            writes: counter.clone(),
            reads: counter,
        };
        if let Some(deferred_sender) = self.setup.lock()?.deferred_senders.get(&key) {
            return Ok(deferred_sender.clone());
        }
        // For receives too, because making a sender has the counter drive the endpoint.
        let deferred_sender = Arc::new(DeferredSender {
            sender: Sender::new(self.engine()?, bindings.clone())?,
            bindings: Arc::new(bindings),
        });
        Ok(self.setup.lock()?.deferred_senders.entry(key).or_insert(deferred_sender).clone())
    }

    /// Takes what the data path cannot pass straight on.
    #[cold]
    #[inline(never)]
    pub fn divert(&self, mut operation: Operation) -> Result {
        if *operation.marks().0 & FI_TRIGGER != 0 {
            // SAFETY: with that flag, the program passes a trigger as the context.
            return unsafe { work::trigger(self.base(), operation) };
        }
        self.base().start(&operation, None)
    }

    pub fn start(&self, operation: &Operation, deferred_sender: Option<&DeferredSender>) -> Result {
        let result = match (operation, self.datagrams.get()) {
            (_, Some(datagrams)) => datagrams.start(operation),
            (Operation::Receive(receive), _) => {
                let receiver = self.receiver.get().ok_or_else(|| self.unready())?;
                receiver.post_reporting(
                    *receive,
                    deferred_sender.map(|deferred_sender| deferred_sender.bindings.clone()),
                )
            }
            _ => operation.transmit(
                deferred_sender
                    .map(|deferred_sender| &deferred_sender.sender)
                    .or(self.sender.get())
                    .ok_or_else(|| self.unready())?,
            ),
        };
        result.map_err(|error| self.refusal(error))
    }

    /// Why it has no sender, or no receiver.
    fn unready(&self) -> Code {
        Code(match self.role {
            _ if !self.setup.lock().is_ok_and(|setup| setup.is_enabled) => FI_EOPBADSTATE,
            Role::Reliable | Role::Connected(_) => FI_ENOCQ,
            _ => FI_ENOSYS,
        })
    }
}
