//! Starts an operation the long way: for datagrams, aliases, triggers and deferred work.

use std::sync::Arc;

use selvedge_engine::{CompletionBindings, Counter, Error, Sender};
use selvedge_ffi::*;

use super::{DeferredSender, Endpoint, Role};
use crate::boundary::{Code, Object, Result};
use crate::operation::Operation;

impl Object<Endpoint> {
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
        let is_receive = matches!(operation, Operation::Receive(_));
        let key = (is_receive, counter.as_ref().map_or(0, |counter| Arc::as_ptr(counter) as usize));
        let bindings = CompletionBindings {
            queue: self.bindings_for(operation)?.queue,
            messages: counter.clone(),
            writes: counter.clone(),
            reads: counter,
        };
        if let Some(known) = self.setup.lock()?.deferred_senders.get(&key) {
            return Ok(known.clone());
        }
        // For receives too, because making a sender has the counter drive the endpoint.
        let sender = Sender::new(self.engine()?, bindings.clone())?;
        let new = Arc::new(DeferredSender { sender, bindings: Arc::new(bindings) });
        Ok(self.setup.lock()?.deferred_senders.entry(key).or_insert(new).clone())
    }

    pub fn start(&self, operation: &mut Operation, deferred: Option<&DeferredSender>) -> Result {
        let result = match (operation, self.datagrams.get()) {
            (operation, Some(datagrams)) => datagrams.start(operation),
            (Operation::Receive(receive), _) => {
                let receiver = self.receiver.get().ok_or_else(|| self.unready())?;
                receiver.post_reporting(receive, deferred.map(|own| own.bindings.clone()))
            }
            (operation, _) => {
                let sender = deferred.map(|own| &own.sender).or(self.sender.get());
                operation.transmit(sender.ok_or_else(|| self.unready())?)
            }
        };
        result.map_err(|error| self.refusal(error))
    }

    /// The code for an operation that the engine did not take.
    #[cold]
    pub fn refusal(&self, error: Error) -> Code {
        // Another process may have put the address into a named vector since we last looked.
        let is_news =
            error == Error::UnknownAddress && self.vector().is_ok_and(|vector| vector.catch_up());
        if is_news { Code(FI_EAGAIN) } else { error.into() }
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
