//! Reading a queue or a counter costs what its busy endpoints do, however many are idle.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use selvedge_engine::{
    AddressVector, CompletionBindings, CompletionQueue, Config, Counter, Domain, Endpoint, Name,
    Progress, Sender, Sleeper, Transports,
};

const ENDPOINTS: usize = 100;
/// The first few cannot sleep, since nobody knew that there would be so many.
const ALWAYS_POLLED: usize = 4;

struct Counted(Arc<dyn Progress>, Arc<AtomicUsize>);

impl Progress for Counted {
    fn progress(&self) -> bool {
        self.1.fetch_add(1, Relaxed);
        self.0.progress()
    }

    fn arm(&self, sleeper: &Arc<Sleeper>) -> bool {
        self.0.arm(sleeper)
    }

    fn forget(&self, sleeper: &Arc<Sleeper>) {
        self.0.forget(sleeper);
    }
}

/// Opens endpoints that report to `bindings`, and counts how many of them one read polls.
fn settles_at_the_first_few(bindings: CompletionBindings) {
    let (domain, polls) = (Domain::new(), Arc::new(AtomicUsize::new(0)));
    let reader = CompletionQueue::new(false);
    let open = |_| {
        let name = Name::Ip("127.0.0.1:0".parse().unwrap());
        let transports = Transports { tcp: true, ..Transports::default() };
        let endpoint = Endpoint::open(&domain, Config::new(name, transports)).unwrap();
        let sender = Sender::new(&endpoint, bindings.clone()).unwrap();
        endpoint.enable(AddressVector::new()).unwrap();
        let counted = Arc::new(Counted(endpoint.driver(), polls.clone()));
        (reader.attach(counted).unwrap(), endpoint, sender)
    };
    let endpoints: Vec<_> = (0..ENDPOINTS).map(open).collect();
    let polled = || {
        polls.store(0, Relaxed);
        reader.progress();
        polls.load(Relaxed)
    };
    assert_eq!(polled(), ENDPOINTS);
    let start = Instant::now();
    while polled() > ALWAYS_POLLED {
        assert!(start.elapsed() < Duration::from_secs(30), "{} are still polled", polled());
    }
    drop(endpoints);
    assert_eq!(polled(), 0);
}

#[test]
fn the_idle_endpoints_of_a_queue_are_not_polled() {
    let queue = Some(CompletionQueue::new(false));
    settles_at_the_first_few(CompletionBindings { queue, ..CompletionBindings::default() });
}

#[test]
fn nor_are_those_of_a_counter() {
    settles_at_the_first_few(CompletionBindings {
        messages: Some(Counter::new(false)),
        ..CompletionBindings::default()
    });
}
