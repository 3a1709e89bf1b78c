//! `fi_close`, `fi_ep_bind` and `fi_control` on an endpoint.

use std::sync::Arc;

use selvedge_ffi::*;

use super::bindings::{add, fill};
use super::defaults::Defaults;
use super::{Endpoint, Role};
use crate::address::AddressVector;
use crate::boundary::*;
use crate::domain::Domain;
use crate::provider::offer::{RECEIVE_DEFAULTS, TRANSMIT_DEFAULTS};
use crate::queue::completions::CompletionQueue;
use crate::queue::counter::Counter;
use crate::schedule::By;

const COUNTED: u64 = FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;

impl Kind for Endpoint {
    fn is_calling_back(this: &Object<Self>) -> bool {
        this.engine().is_ok_and(|engine| engine.is_calling_back())
            || this.receiver.get().is_some_and(|receiver| receiver.is_calling_back())
    }

    fn closing(this: &Object<Self>) {
        let _ = this.domain.schedule.withdraw(By::Endpoint(this.address()), |_| true);
        let _ = this.engine.get().map(|engine| this.domain.endpoints.remove(&engine.driver()));
        this.collectives.get().inspect(|collectives| collectives.stop());
        this.datagrams.get().inspect(|datagrams| datagrams.stop());
        match &this.role {
            Role::Connected(connection) => connection.stop(),
            Role::Receive(parent, index) => {
                let setup = parent.setup.lock();
                let _ = setup.map(|mut setup| setup.contexts.retain(|open| open != index));
                let engine = this.receiver.get().and(parent.engine.get());
                let _ = engine.map(|engine| engine.remove_receiver(*index));
            }
            _ => {}
        }
        let _ = this.events().map(|events| events.forget(this.address()));
    }

    fn flush(this: &Object<Self>) -> Result {
        Ok(this.engine.get().map_or(Ok(()), |engine| engine.close())?)
    }

    fn bind(this: &Object<Self>, other: Fid, flags: u64) -> Result {
        require(!matches!(this.role, Role::Alias(_)), FI_EOPBADSTATE)?;
        let setup = &mut *this.setup.lock()?;
        require(!setup.is_enabled, FI_EOPBADSTATE)?;
        let is_near = |domain: &Held<Domain>| require(Arc::ptr_eq(domain, &this.domain), FI_EINVAL);
        let may_share = matches!(this.role, Role::Reliable | Role::Connected(_));
        let shared = || other.hold::<Self>().and_then(|one| is_near(&one.domain).map(|()| one));
        match other.read()?.fclass {
            FI_CLASS_CQ => {
                let queue = other.hold::<CompletionQueue>()?;
                only(flags, FI_SEND | FI_RECV | FI_SELECTIVE_COMPLETION | FI_COMPLETION)?;
                require(flags & (FI_SEND | FI_RECV) != 0, FI_EBADFLAGS)?;
                is_near(&queue.domain)?;
                add(&mut setup.bindings.queues, queue, flags & (FI_SEND | FI_RECV))?;
                for (direction, defaults) in [(FI_SEND, &this.transmit), (FI_RECV, &this.receive)] {
                    if flags & direction != 0 && flags & FI_SELECTIVE_COMPLETION != 0 {
                        defaults.set(defaults.asked(), 0);
                    }
                }
                Ok(())
            }
            FI_CLASS_CNTR => {
                let counter = other.hold::<Counter>()?;
                only(flags, COUNTED).and(is_near(&counter.domain))?;
                if flags & (FI_REMOTE_READ | FI_REMOTE_WRITE) != 0 {
                    this.domain.regions.as_deref().inspect(|regions| regions.withhold());
                }
                add(&mut setup.bindings.counters, counter, flags)
            }
            FI_CLASS_AV => {
                let vector = other.hold::<AddressVector>()?;
                is_near(&vector.domain)?;
                fill(&mut setup.bindings.vector, vector)
            }
            FI_CLASS_EQ => fill(&mut setup.bindings.events, other.hold()?),
            FI_CLASS_SRX_CTX if may_share => fill(&mut setup.bindings.shared_receive, shared()?),
            FI_CLASS_STX_CTX if may_share => fill(&mut setup.bindings.shared_transmit, shared()?),
            _ => Err(INVALID),
        }
    }

    fn control(this: &Object<Self>, command: Command) -> Result {
        match command {
            Command::Enable => this.enable(),
            Command::GetFlags(flags, result) => result.put(direction(this, flags)?.0.asked()),
            Command::SetFlags(flags) => set_defaults(this, flags),
            Command::Alias(request) => {
                let base = this.base();
                let alias = Self::new(&base.domain, base.info.clone(), Role::Alias(base.hold()))?;
                alias.transmit.set(this.transmit.asked(), base.transmit.forced());
                alias.receive.set(this.receive.asked(), base.receive.forced());
                alias.route.set_context_bits(base.vector().map_or(0, |vector| vector.context_bits));
                set_defaults(&alias, request.flags)?;
                let head = base.head();
                New(request.result()?, Raw::NULL).publish(alias, head.fid.fclass, |_| head)
            }
            _ => Err(Code(FI_ENOSYS)),
        }
    }
}

/// The direction that `flags` names, and the default flags that it may have.
fn direction(endpoint: &Endpoint, flags: u64) -> Result<(&Defaults, u64)> {
    match flags & (FI_SEND | FI_RECV) {
        FI_SEND => Ok((&endpoint.transmit, TRANSMIT_DEFAULTS | FI_TRIGGER | FI_FENCE)),
        FI_RECV => Ok((&endpoint.receive, RECEIVE_DEFAULTS | FI_TRIGGER)),
        _ => Err(INVALID),
    }
}

fn set_defaults(endpoint: &Endpoint, flags: u64) -> Result {
    let ((defaults, known), flags) = (direction(endpoint, flags)?, flags & !(FI_SEND | FI_RECV));
    only(flags, known).map(|()| defaults.set(flags, defaults.forced()))
}
