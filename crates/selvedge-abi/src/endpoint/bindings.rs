//! The objects that an endpoint reports to and draws on.

use selvedge_engine::CompletionBindings;
use selvedge_ffi::*;

use super::Endpoint;
use crate::address::AddressVector;
use crate::boundary::*;
use crate::events::EventQueue;
use crate::queue::completions::CompletionQueue;
use crate::queue::counter::Counter;

/// Queues and counters come with the flags that they were bound with.
#[derive(Default)]
pub struct Bindings {
    pub vector: Option<Held<AddressVector>>,
    pub events: Option<Held<EventQueue>>,
    pub queues: Vec<(Held<CompletionQueue>, u64)>,
    pub counters: Vec<(Held<Counter>, u64)>,
    pub shared_receive: Option<Held<Endpoint>>,
    pub shared_transmit: Option<Held<Endpoint>>,
}

impl Bindings {
    /// Adds what is bound here for one direction, where `found` has nothing.
    pub fn complete(&self, found: CompletionBindings, is_receive: bool) -> CompletionBindings {
        let [messages, writes, reads] = if is_receive {
            [FI_RECV, FI_REMOTE_WRITE, FI_REMOTE_READ]
        } else {
            [FI_SEND, FI_WRITE, FI_READ]
        };
        let counter = |flag| bound(&self.counters, flag).map(|counter| counter.engine.clone());
        CompletionBindings {
            queue: found.queue.or(bound(&self.queues, messages).map(|queue| queue.engine.clone())),
            messages: found.messages.or(counter(messages)),
            writes: found.writes.or(counter(writes)),
            reads: found.reads.or(counter(reads)),
        }
    }
}

fn bound<K: Kind>(list: &[(Held<K>, u64)], flags: u64) -> Option<&Held<K>> {
    list.iter().find(|(_, own)| own & flags != 0).map(|(object, _)| object)
}

/// Each event goes to one object only.
pub fn add<K: Kind>(list: &mut Vec<(Held<K>, u64)>, object: Held<K>, flags: u64) -> Result {
    require(bound(list, flags).is_none(), FI_EINVAL).map(|()| list.push((object, flags)))
}

pub fn fill<K: Kind>(place: &mut Option<Held<K>>, object: Held<K>) -> Result {
    require(place.is_none(), FI_EINVAL).map(|()| *place = Some(object))
}
