//! `fi_ep_bind`: the objects that an endpoint reports to and draws on.

use std::sync::Arc;

use selvedge_engine::CompletionBindings;
use selvedge_ffi::*;

use super::{Endpoint, Role};
use crate::address::AddressVector;
use crate::boundary::object::{Held, Kind, Object};
use crate::boundary::{INVALID, Result, only, require};
use crate::domain::Domain;
use crate::queue::completions::CompletionQueue;
use crate::queue::counter::Counter;
use crate::queue::events::EventQueue;

const COUNTED: u64 = FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;

/// Queues and counters come with the flags that they were bound with.
#[derive(Default)]
pub struct Bindings {
    pub vector: Option<Held<AddressVector>>,
    pub events: Option<Held<EventQueue>>,
    pub shared_receive: Option<Held<Endpoint>>,
    shared_transmit: Option<Held<Endpoint>>,
    queues: Vec<(Held<CompletionQueue>, u64)>,
    counters: Vec<(Held<Counter>, u64)>,
}

impl Bindings {
    pub fn bindings(&self, is_receive: bool) -> CompletionBindings {
        let [messages, writes, reads] = if is_receive {
            [FI_RECV, FI_REMOTE_WRITE, FI_REMOTE_READ]
        } else {
            [FI_SEND, FI_WRITE, FI_READ]
        };
        let counter = |flag| bound(&self.counters, flag).map(|counter| counter.engine.clone());
        CompletionBindings {
            queue: bound(&self.queues, messages).map(|queue| queue.engine.clone()),
            messages: counter(messages),
            writes: counter(writes),
            reads: counter(reads),
        }
    }
}

fn bound<K: Kind>(list: &[(Held<K>, u64)], flags: u64) -> Option<&Held<K>> {
    list.iter().find(|(_, own)| own & flags != 0).map(|(object, _)| object)
}

/// Each event goes to one object only.
fn add<K: Kind>(list: &mut Vec<(Held<K>, u64)>, object: &Object<K>, flags: u64) -> Result {
    require(bound(list, flags).is_none(), FI_EINVAL).map(|()| list.push((object.hold(), flags)))
}

fn fill<K: Kind>(place: &mut Option<Held<K>>, object: &Object<K>) -> Result {
    require(place.is_none(), FI_EINVAL).map(|()| *place = Some(object.hold()))
}

/// # Safety
/// `other` is an open object.
pub unsafe fn bind(this: &Object<Endpoint>, other: *mut fid, flags: u64) -> Result {
    require(!matches!(this.role, Role::Alias(_)), FI_EOPBADSTATE)?;
    let mut setup = this.setup.lock()?;
    require(!setup.is_enabled, FI_EOPBADSTATE)?;
    let is_near = |domain: &Held<Domain>| require(Arc::ptr_eq(domain, &this.domain), FI_EINVAL);
    let bindings = &mut setup.bindings;
    // SAFETY: the caller's promise.
    unsafe {
        match (*other).fclass {
            FI_CLASS_CQ => {
                let queue = Object::<CompletionQueue>::checked(other)?;
                only(flags, FI_SEND | FI_RECV | FI_SELECTIVE_COMPLETION | FI_COMPLETION)?;
                require(flags & (FI_SEND | FI_RECV) != 0, FI_EBADFLAGS)?;
                is_near(&queue.domain)?;
                add(&mut bindings.queues, queue, flags & (FI_SEND | FI_RECV))?;
                for (direction, defaults) in [(FI_SEND, &this.transmit), (FI_RECV, &this.receive)] {
                    if flags & direction != 0 && flags & FI_SELECTIVE_COMPLETION != 0 {
                        defaults.set(defaults.asked(), 0);
                    }
                }
                Ok(())
            }
            FI_CLASS_CNTR => {
                let counter = Object::<Counter>::checked(other)?;
                only(flags, COUNTED).and(is_near(&counter.domain))?;
                add(&mut bindings.counters, counter, flags)
            }
            FI_CLASS_AV => {
                let vector = Object::<AddressVector>::checked(other)?;
                is_near(&vector.domain)?;
                fill(&mut bindings.vector, vector)
            }
            FI_CLASS_EQ => fill(&mut bindings.events, Object::checked(other)?),
            class @ (FI_CLASS_SRX_CTX | FI_CLASS_STX_CTX)
                if matches!(this.role, Role::Reliable | Role::Connected(_)) =>
            {
                let shared = Object::<Endpoint>::checked(other)?;
                is_near(&shared.domain)?;
                fill(
                    if class == FI_CLASS_SRX_CTX {
                        &mut bindings.shared_receive
                    } else {
                        &mut bindings.shared_transmit
                    },
                    shared,
                )
            }
            _ => Err(INVALID),
        }
    }
}
