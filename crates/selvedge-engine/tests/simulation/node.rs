//! One endpoint with everything around it.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::Arc;

use selvedge_engine::*;
use selvedge_transport::simulation::{Simulated, World};

pub const NODES: usize = 3;

pub struct Node {
    // Closes first.
    pub endpoint: Endpoint<Simulated>,
    pub sender: Sender<Simulated>,
    pub receiver: Arc<Receiver>,
    pub queue: Arc<CompletionQueue>,
    pub domain: Arc<Domain>,
    pub addresses: Arc<AddressVector>,
    pub orders_writes: bool,
}

pub fn name(index: usize) -> Name {
    let on = |rail| Ipv4Addr::new(10, rail, 0, index as u8 + 1);
    Name::Multihomed(SocketAddrV4::new(on(0), 7), [on(1), on(2)])
}

impl Node {
    pub fn start(world: &World, index: usize, orders_writes: bool) -> Self {
        let (domain, queue, addresses) =
            (Domain::new(), CompletionQueue::new(false), AddressVector::new());
        (0..NODES).for_each(|peer| assert_eq!(addresses.insert(&name(peer)), Ok(peer as u64)));
        let options =
            Options { report_sources: true, ordered_writes: orders_writes, ..Options::default() };
        let endpoint = Endpoint::over(world.host(name(index)), &domain, options, &[]);
        let bindings =
            CompletionBindings { queue: Some(queue.clone()), ..CompletionBindings::default() };
        let (sender, receiver) = (
            Sender::new(&endpoint, bindings.clone()).unwrap(),
            Receiver::new(CompletionBindings::default()),
        );
        receiver.set_min_multi_receive(3000).unwrap();
        endpoint.add_receiver(0, &receiver, bindings).unwrap();
        endpoint.enable(addresses.clone()).unwrap();
        Self { endpoint, sender, receiver, queue, domain, addresses, orders_writes }
    }

    pub fn replace_sender(&mut self) {
        let bindings =
            CompletionBindings { queue: Some(self.queue.clone()), ..CompletionBindings::default() };
        self.sender = Sender::new(&self.endpoint, bindings).unwrap();
    }

    /// One round of progress, and every result that is waiting.
    pub fn poll(&self) -> Vec<(Completion, Option<Failure>)> {
        let (mut results, mut entries) = (Vec::new(), [[0; 56]; 3]);
        let count = self.queue.read_into(entries.as_flattened_mut().into(), 56).unwrap_or(0);
        // SAFETY: an entry of that size is a whole completion.
        let decode =
            |entry: &[u8; 56]| unsafe { entry.as_ptr().cast::<Completion>().read_unaligned() };
        results.extend(entries[..count].iter().map(|entry| (decode(entry), None)));
        loop {
            let read =
                self.queue.read(usize::MAX, |_, completion| results.push((*completion, None)));
            if read == Err(Error::Available) {
                let failure = self.queue.read_failure().unwrap();
                results.push((failure.completion, Some(failure)));
            }
            if self.queue.is_empty() {
                return results;
            }
        }
    }
}
