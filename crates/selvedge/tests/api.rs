//! The API as a program uses it, over shared memory and over TCP.

mod common;

use std::time::Duration;

use common::*;
use selvedge::*;

#[test]
fn messages_of_every_size_arrive_and_name_their_sender() {
    each_transport(|here, peer, there| {
        for len in [0, 1, 32, 33, 300, 4096, 40_000, 300_000, 5 << 20] {
            let sending = here.send(peer, len as u64, bytes(len));
            let message = there.receive(Filter::ANY, vec![0; len + 1]).wait().unwrap();
            assert!(message.bytes() == sending.wait().unwrap());
            assert_eq!(
                (message.tag, there.address_of(message.from)),
                (len as u64, Some(here.address()))
            );
        }
    });
}

#[test]
fn sends_beyond_the_credit_wait_their_turn_in_order() {
    let (here, there) = (local().open().unwrap(), local().open().unwrap());
    let peer = here.peer(there.address()).unwrap();
    let sends: Vec<_> = (0..10_000).map(|tag| here.send(peer, tag, &b"x"[..])).collect();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for tag in 0..10_000 {
                assert_eq!(there.receive(Filter::ANY, vec![0]).wait().unwrap().tag, tag);
            }
        });
        sends.into_iter().for_each(|send| _ = send.wait().unwrap());
    });
}

#[test]
fn thousands_of_sends_complete_before_the_receiver_first_polls() {
    for builder in [local(), local().without(Transport::Shm)] {
        let [here, there] = [(); 2].map(|()| builder.clone().open().unwrap());
        let peer = here.peer(there.address()).unwrap();
        here.deliver(peer, 0, vec![]).wait_for(Duration::from_millis(50)).unwrap();
        for tag in 1..5000 {
            assert!(here.send(peer, tag, &b"x"[..]).wait_for(PATIENCE).unwrap());
        }
        for tag in 0..5000 {
            assert_eq!(there.receive(Filter::ANY, vec![0]).wait().unwrap().tag, tag);
        }
    }
}

#[test]
fn failures_say_what_went_wrong() {
    each_transport(|here, peer, there| {
        here.inject(peer, 0, b"too long").unwrap();
        assert_eq!(kind(there.receive(Filter::ANY, vec![0; 3]).wait()), Some(ErrorKind::Truncated));
        assert_eq!(kind(here.inject(peer, 0, &[0; MAX_INJECT + 1])), Some(ErrorKind::InvalidInput));
        let mut receive = there.receive(Filter::ANY, vec![]);
        assert!(!receive.wait_for(Duration::from_millis(1)).unwrap());
        receive.cancel();
        assert_eq!(kind(receive.wait()), Some(ErrorKind::Cancelled));
        drop(there);
        let error = here.deliver(peer, 0, vec![1]).wait().unwrap_err();
        assert!(
            matches!(error.kind(), ErrorKind::Disconnected | ErrorKind::Unreachable),
            "{error}"
        );
    });
    let (here, there) = (local().key("a").open().unwrap(), local().key("b").open().unwrap());
    let error = here.deliver(here.peer(there.address()).unwrap(), 0, vec![]).wait().unwrap_err();
    assert!(error.kind() == ErrorKind::Denied && error.to_string().contains("same key"), "{error}");
}

#[test]
fn exposed_memory_is_read_written_and_counted_until_it_is_taken_back() {
    each_transport(|here, peer, there| {
        let mut exposed = there.expose(vec![0; 1 << 20], Access::ReadWrite).unwrap();
        let remote = RemoteMemory::from_bytes(exposed.remote().to_bytes());
        let writing = here.write(peer, remote, 16, bytes(500_000));
        exposed.wait_for_writes(1, Some(PATIENCE)).unwrap();
        assert!(
            here.read(peer, remote, 16, vec![0; 500_000]).wait().unwrap()
                == writing.wait().unwrap()
        );
        exposed.write_at(8, &5_u64.to_ne_bytes()).unwrap();
        let update = |update| here.update::<u64>(peer, remote, 8, update).wait().unwrap();
        let updates =
            [Update::Add(2), Update::CompareSwap(6, 0), Update::CompareSwap(7, 9), Update::Load];
        assert_eq!(updates.map(update), [5, 7, 7, 9]);
        assert_eq!(exposed.writes(), 4);
        assert_eq!(kind(exposed.read_at(1 << 20, &mut [0])), Some(ErrorKind::InvalidInput));
        assert_eq!(
            kind(here.write(peer, remote, 1 << 20, vec![1]).wait()),
            Some(ErrorKind::Denied)
        );
        assert_eq!(exposed.into_inner()[8..16], 9_u64.to_ne_bytes());
        assert_eq!(kind(here.read(peer, remote, 0, vec![0]).wait()), Some(ErrorKind::Denied));
    });
}

#[test]
fn dropped_and_forgotten_operations_keep_their_buffers() {
    each_transport(|here, peer, there| {
        let shared: std::sync::Arc<[u8]> = bytes(3 << 20).into();
        drop(here.send(peer, 1, shared.clone()));
        assert_eq!(std::sync::Arc::strong_count(&shared), 2);
        std::mem::forget(here.send(peer, 2, bytes(3 << 20)));
        drop(there.receive(Filter::tag(3), vec![0; 8]));
        here.inject(peer, 3, b"kept").unwrap();
        for tag in [1, 2] {
            assert!(
                there.receive(Filter::tag(tag), vec![0; 3 << 20]).wait().unwrap().bytes()
                    == &*shared
            );
        }
        assert_eq!(there.receive(Filter::tag(3), vec![0; 8]).wait().unwrap().bytes(), b"kept");
        here.deliver(peer, 4, vec![]).wait().unwrap();
        assert_eq!(std::sync::Arc::strong_count(&shared), 1);
    });
}

#[test]
fn many_threads_block_on_one_endpoint() {
    let (here, there) = (local().open().unwrap(), local().open().unwrap());
    let peer = here.peer(there.address()).unwrap();
    std::thread::scope(|scope| {
        for tag in 0..4 {
            let (here, there) = (&here, &there);
            scope.spawn(move || {
                for _ in 0..300 {
                    let ball = there.receive(Filter::tag(tag), vec![0]).wait().unwrap();
                    there.inject(ball.from, tag, ball.bytes()).unwrap();
                }
            });
            scope.spawn(move || {
                for round in 0..300_u32 {
                    std::thread::sleep(Duration::from_micros((round % 40).into()));
                    here.inject(peer, tag, &[round as u8]).unwrap();
                    let mut reply = here.receive(Filter::tag(tag), vec![0]);
                    assert!(reply.wait_for(PATIENCE).unwrap());
                    assert_eq!(reply.wait().unwrap().bytes(), [round as u8]);
                }
            });
        }
    });
}

#[tokio::test]
async fn a_future_is_woken_and_may_be_dropped() {
    let (here, there) = (local().open().unwrap(), local().open().unwrap());
    let early =
        tokio::time::timeout(Duration::from_millis(5), there.receive(Filter::ANY, vec![0; 4]));
    assert!(early.await.is_err());
    let send = async {
        tokio::time::sleep(Duration::from_millis(20)).await;
        here.send(here.peer(there.address())?, 9, bytes(1 << 20)).await
    };
    let (received, sent) = tokio::join!(there.receive(Filter::ANY, vec![0; 1 << 20]), send);
    assert!(received.unwrap().bytes() == sent.unwrap());
}

#[test]
fn a_connection_carries_messages_until_the_other_end_goes() {
    let listener = local().listener("127.0.0.1:0").unwrap();
    let address = listener.address().unwrap();
    let client = std::thread::spawn(move || {
        let client = local().connect(address).unwrap();
        client.inject(client.other_end(), 1, b"first").unwrap();
        assert_eq!(client.receive(Filter::ANY, vec![0; 8]).wait().unwrap().bytes(), b"reply");
        client.inject(client.other_end(), 2, b"last").unwrap();
    });
    let server = listener.accept().unwrap();
    let first = server.receive(Filter::tag(1).from(server.other_end()), vec![0; 8]).wait().unwrap();
    assert_eq!(first.from, server.other_end());
    server.inject(first.from, 0, b"reply").unwrap();
    assert_eq!(kind(server.receive(Filter::tag(3), vec![]).wait()), Some(ErrorKind::Cancelled));
    assert_eq!(kind(server.check()), Some(ErrorKind::Disconnected));
    assert_eq!(server.receive(Filter::ANY, vec![0; 8]).wait().unwrap().bytes(), b"last");
    assert_eq!(kind(server.receive(Filter::ANY, vec![]).wait()), Some(ErrorKind::Disconnected));
    client.join().unwrap();
}
