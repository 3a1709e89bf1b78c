//! A peer that has passed the handshake, and then says anything at all.

use selvedge_engine::flags::*;
use selvedge_engine::*;
use selvedge_protocol::frame::{Header, kind};
use selvedge_transport::simulation::World;

/// Each buffer is the start of a cell, and the rest of the cell must never change.
const CELL: usize = 8192;
const CELLS: usize = 12;
const UNTOUCHED: u8 = 0x5a;

pub fn frames(input: &[u8]) {
    let Some((&seed, input)) = input.split_first() else { return };
    let mut memory = vec![UNTOUCHED; CELL * CELLS];
    let start = memory.as_mut_ptr();
    let (mut cells, mut writable) = (0, Vec::new());
    let mut buffer = |len: usize, is_writable: bool| {
        writable.push(if is_writable { len } else { 0 });
        cells += 1;
        // SAFETY: the cell is inside `memory`, which outlives the endpoint.
        unsafe { Buffer::new(start.add((cells - 1) * CELL), len) }
    };

    let (world, names) =
        (World::new(seed.into()), ["us", "them"].map(|name| Name::Local(name.into())));
    let (domain, queue, addresses) =
        (Domain::new(), CompletionQueue::new(false), AddressVector::new());
    let endpoint = Endpoint::over(world.host(names[0].clone()), &domain, Options::default(), &[]);
    let _peer = world.host(names[1].clone());
    let bindings =
        CompletionBindings { queue: Some(queue.clone()), ..CompletionBindings::default() };
    let (sender, receiver) =
        (Sender::new(&endpoint, bindings.clone()).unwrap(), Receiver::new(bindings.clone()));
    let to = addresses.insert(&names[1]).unwrap();
    endpoint.add_receiver(0, &receiver, bindings).unwrap();
    endpoint.enable(addresses).unwrap();
    let open = domain.register(buffer(2000, true), 0, REMOTE_READ | REMOTE_WRITE, Some(0)).unwrap();
    let _read_only = domain.register(buffer(100, false), 0, REMOTE_READ, Some(1)).unwrap();

    // Operations have the contexts 1 to 8. A peer's write with queue data has none.
    let mut results = [0; 9];
    let mut poll = || {
        for _ in 0..12 {
            let mut entries = [[0; 8]; 2];
            let count = queue.read_into(entries.as_flattened_mut().into(), 8).unwrap_or(0);
            let failed = queue.read_failure().map(|failure| failure.completion.context);
            let contexts = entries[..count].iter().map(|entry| usize::from_ne_bytes(*entry));
            contexts.chain(failed).for_each(|context| results[context] += 1);
        }
    };
    let (spans, flags) = (&[Span { address: 0, len: 8, key: 0 }], COMPLETION);
    let send = Send { to, flags: flags | DELIVERY_COMPLETE, ..Send::default() };
    sender.send(&mut Send { buffer: buffer(8, false), context: 1, ..send }).unwrap();
    sender.send(&mut Send { buffer: buffer(5000, false), context: 2, ..send }).unwrap();
    let rma = Rma { to, flags, ..Rma::default() };
    sender.read(&mut Rma { buffer: buffer(8, true), context: 3, ..rma }, spans).unwrap();
    sender.write(&mut Rma { buffer: buffer(8, false), context: 4, ..rma }, spans).unwrap();
    let (operation, datatype, operand) = (Operation::Sum, Datatype::U64, buffer(8, false));
    let (compare, result) = (Buffer::default(), Some(buffer(8, true)));
    let mut atomic =
        Atomic { operation, datatype, operand, compare, result, to, data: 0, context: 5, flags };
    sender.atomic(&mut atomic, spans).unwrap();
    let mut post = |context, len, flags| {
        let mut receive =
            Receive { buffer: buffer(len, true), from: ANY, context, flags, ..Receive::default() };
        receiver.post(&mut receive).unwrap();
    };
    post(6, 20, flags | TAGGED);
    post(7, 1500, flags);
    let (window, messages) = (1 << 16, 64);
    let credit = Header {
        kind: kind::CREDIT,
        id: window,
        tag: window.into(),
        data: messages,
        ..Header::default()
    };
    world.forge(0, &credit.encode());
    poll();

    let (first, second) = input.split_at(input.len() / 2);
    world.forge(0, first);
    poll();
    post(8, 100, flags | TAGGED);
    let _open = (seed % 2 == 0).then_some(open);
    world.forge(0, second);
    poll();
    world.kill(0);
    receiver.cancel_all().unwrap();
    (0..6).for_each(|_| poll());
    while !queue.is_empty() {
        poll();
    }
    drop(endpoint);
    assert_eq!(results[1..], [1; 8], "each operation ends once");
    for (cell, len) in memory.chunks(CELL).zip(writable) {
        assert!(cell[len..] == [UNTOUCHED; CELL][len..], "a peer wrote where it may not");
    }
}
