//! A completion queue in a process that has run out of memory.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use selvedge_engine::*;
use selvedge_transport::simulation::World;

thread_local!(static LARGEST: Cell<usize> = const { Cell::new(usize::MAX) });

struct Rationed;

// SAFETY: it is the system's allocator, but for refusing.
unsafe impl GlobalAlloc for Rationed {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if layout.size() > LARGEST.get() {
            return std::ptr::null_mut();
        }
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(start, layout) }
    }
}

#[global_allocator]
static HEAP: Rationed = Rationed;

#[test]
fn every_accepted_operation_is_reported_and_the_rest_are_refused() {
    let (queue, name) = (CompletionQueue::new(false), Name::Local("only".into()));
    let (bindings, addresses) = (
        CompletionBindings { queue: Some(queue.clone()), ..CompletionBindings::default() },
        AddressVector::new(),
    );
    let to = addresses.insert(&name).unwrap();
    let endpoint =
        Endpoint::over(World::new(1).host(name), &Domain::new(), Options::default(), &[]);
    let (sender, receiver) = (
        Sender::new(&endpoint, bindings.clone()).unwrap(),
        Receiver::new(CompletionBindings::default()),
    );
    endpoint.add_receiver(0, &receiver, bindings).unwrap();
    endpoint.enable(addresses).unwrap();
    let flags = flags::COMPLETION;
    let post =
        |context| receiver.post(&mut Receive { from: ANY, context, flags, ..Receive::default() });
    let mut accepted = (1..=3000).filter(|&context| post(context).is_ok()).count();

    // Small allocations go on, as they do from the reserve.
    LARGEST.set(128 << 10);
    let mut refused = 0;
    for context in 3001..40_000 {
        let send = || sender.send(&mut Send { to, context, flags, ..Send::default() });
        match if context % 2 == 0 { post(context) } else { send() } {
            Ok(()) => accepted += 1,
            Err(error) => refused += usize::from([Error::Again, NO_MEMORY].contains(&error)),
        }
        queue.progress();
    }
    (0..1000).for_each(|_| queue.progress());
    receiver.cancel_all().unwrap();
    LARGEST.set(usize::MAX);

    let mut reported = std::collections::BTreeSet::new();
    while let Ok(done) =
        queue.read_one().or_else(|_| queue.read_failure().map(|failure| failure.completion))
    {
        assert!(reported.insert(done.context) && done.context != 0);
    }
    assert!(refused > 0 && accepted + refused == 39_999);
    assert_eq!(reported.len(), accepted);
    assert_eq!(post(1), Ok(()));
}
