//! A look from outside, at endpoints on the real network.

use std::io::Read;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use selvedge_engine::*;
use selvedge_inspect::{Snapshot, claimed_pid};

fn own_socket() -> Option<String> {
    let table = std::fs::read("/proc/net/unix").unwrap();
    let (table, user) = (String::from_utf8_lossy(&table), rustix::process::geteuid().as_raw());
    let mut names = table.lines().filter_map(|line| Some(line.split_once('@')?.1));
    names.find(|name| claimed_pid(name, user) == Some(std::process::id())).map(Into::into)
}

fn look() -> Snapshot {
    let address = SocketAddr::from_abstract_name(own_socket().unwrap()).unwrap();
    let mut bytes = Vec::new();
    UnixStream::connect_addr(&address).unwrap().read_to_end(&mut bytes).unwrap();
    Snapshot::decode(&bytes).unwrap()
}

fn open() -> (Endpoint, Sender, Arc<CompletionQueue>) {
    let config = Config::new(
        Name::Ip(([127, 0, 0, 1], 0).into()),
        Transports { shm: true, ..Default::default() },
    );
    let (endpoint, queue) =
        (Endpoint::open(&Domain::new(), config).unwrap(), CompletionQueue::new(false));
    let bindings = CompletionBindings { queue: Some(queue.clone()), ..Default::default() };
    endpoint.add_receiver(0, &Receiver::new(bindings.clone()), bindings.clone()).unwrap();
    let (sender, addresses) = (Sender::new(&endpoint, bindings).unwrap(), AddressVector::new());
    addresses.insert(&endpoint.name().unwrap()).unwrap();
    endpoint.enable(addresses).unwrap();
    (endpoint, sender, queue)
}

#[test]
fn a_look_leaves_the_fast_path_open_and_counts_outlive_their_endpoint() {
    assert_eq!(own_socket(), None);
    let ((endpoint, sender, queue), idle) = (open(), open());
    let (start, mut sent) = (Instant::now(), 0);
    // The fast path is only for a thread that has the lock's bias.
    let mut poll_until_fast = || {
        while !sender.try_send::<false>([0; 8][..].into(), (0, 0, 0), 0, flags::TAGGED) {
            assert!(start.elapsed() < Duration::from_secs(120), "the bias never came back");
            if sent == 0 {
                sent += u64::from(sender.inject([0; 8][..].into(), 0, 0, 0, flags::TAGGED).is_ok());
            }
            queue.progress();
        }
        sent += 1;
    };
    for _ in 0..5 {
        poll_until_fast();
        assert_eq!(look().endpoints.len(), 2);
    }
    poll_until_fast();

    let locked = endpoint.gate().exclusively(look).unwrap();
    assert!(locked.is_partial && locked.endpoints[0].is_locked);

    drop(endpoint);
    let after = look();
    assert_eq!(after.endpoints.len(), 1);
    assert_eq!(after.totals.transports.iter().map(|it| it.traffic.sent).sum::<u64>(), sent);
    drop(idle);
    assert_eq!(own_socket(), None);
}
