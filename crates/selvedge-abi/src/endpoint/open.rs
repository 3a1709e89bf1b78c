//! Makes endpoints and contexts.

use std::sync::OnceLock;

use selvedge_engine::{CompletionBindings, Receiver};
use selvedge_ffi::*;
use selvedge_process::Lock;

use super::defaults::{Defaults, Route};
use super::{Endpoint, Role, Setup, settings};
use crate::boundary::{Object, Result, require};
use crate::domain::Domain;
use crate::hmem::EndpointMemory;
use crate::info::Info;
use crate::mpi;
use crate::provider::offer::{MAX_AUTH_KEY, RECEIVE_DEFAULTS, TRANSMIT_DEFAULTS};

impl Endpoint {
    pub fn new(domain: &Object<Domain>, mut info: Info, role: Role) -> Result<Self> {
        require(info.endpoint_key.len() <= MAX_AUTH_KEY, FI_EINVAL)?;
        let mut transmit = Defaults::new(info.tx.op_flags & TRANSMIT_DEFAULTS, FI_COMPLETION);
        transmit.spare_sends(mpi::prepare(&domain.info, &mut info));
        let setup = Setup {
            bindings: Default::default(),
            shared_receive: None,
            shared_transmit: None,
            is_enabled: false,
            name: settings::first_name(domain, &info)?,
            may_use_shm: true,
            min_multi_receive: None,
            contexts: Vec::new(),
            deferred_senders: Default::default(),
        };
        let gpu = match &role {
            Role::Alias(other) | Role::Transmit(other) | Role::Receive(other, _) => {
                other.gpu.clone()
            }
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
            transmit,
            receive: Defaults::new(info.rx.op_flags & RECEIVE_DEFAULTS, FI_COMPLETION),
            route: Route::new(info.endpoint.r#type, info.caps | info.rx.caps),
            datagrams: OnceLock::new(),
            collectives: OnceLock::new(),
            setup: Lock::new(setup),
            role,
            info,
            domain: domain.hold(),
        })
    }
}
