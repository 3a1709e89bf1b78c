//! Receives that are dropped at any moment, and peers that are given up.

mod common;

use std::process::{Child, Command};
use std::sync::Arc;
use std::time::Duration;

use common::*;
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use selvedge::*;

const LENGTHS: [usize; 6] = [0, 8, 300, 40_000, 300_000, 3 << 20];

#[test]
fn a_matched_message_goes_to_the_next_receive_however_often_it_is_dropped() {
    each_transport(|here, peer, there| {
        for (len, looks) in LENGTHS.into_iter().flat_map(|len| [(len, false), (len, true)]) {
            let mut first = there.receive(Filter::ANY, vec![0; len]);
            finish(here.deliver(peer, 7, bytes(len))).unwrap();
            assert!(!looks || first.wait_for(PATIENCE).unwrap());
            drop(first);
            drop(there.receive(Filter::tag(7), vec![0; len / 2]));
            assert!(!there.receive(Filter::tag(8), vec![0; len]).is_done());
            let message = finish(there.receive(Filter::tag(7), vec![0; len + 5])).unwrap();
            assert!(message.bytes() == bytes(len) && message.buffer.len() == len + 5);
            assert_eq!(there.address_of(message.from), Some(here.address()));
        }
    });
}

#[test]
fn a_dropped_receive_that_was_too_short_cuts_nothing_off() {
    each_transport(|here, peer, there| {
        for (len, is_early) in LENGTHS[1..].iter().flat_map(|&len| [(len, false), (len, true)]) {
            let early = is_early.then(|| there.receive(Filter::ANY, vec![0; 4]));
            let sending = here.send(peer, 1, bytes(len));
            let mut short = early.unwrap_or_else(|| {
                here.inject(peer, 2, &[]).unwrap();
                finish(there.receive(Filter::tag(2), vec![])).unwrap();
                there.receive(Filter::ANY, vec![0; 4])
            });
            assert!(short.wait_for(PATIENCE).unwrap());
            drop(short);
            assert!(
                finish(there.receive(Filter::ANY, vec![0; len])).unwrap().bytes() == bytes(len)
            );
            finish(sending).unwrap();
        }
        let sending = here.send(peer, 1, bytes(3 << 20));
        assert_eq!(kind(finish(there.receive(Filter::ANY, vec![0]))), Some(ErrorKind::Truncated));
        finish(sending).unwrap();
        assert!(!there.receive(Filter::ANY, vec![0; 3 << 20]).is_done());
    });
}

#[test]
fn returned_messages_keep_their_order_among_the_others() {
    each_transport(|here, peer, there| {
        let dropped = [4, 1, 3].map(|tag| there.receive(Filter::tag(tag), vec![0]));
        (0..6).for_each(|tag| _ = finish(here.deliver(peer, tag, vec![tag as u8])).unwrap());
        drop(dropped);
        for tag in 0..6 {
            assert_eq!(finish(there.receive(Filter::ANY, vec![0])).unwrap().bytes(), [tag]);
        }
    });
}

#[test]
fn a_receive_that_was_already_waiting_gets_the_message() {
    each_transport(|here, peer, there| {
        let [first, second] = [(); 2].map(|()| there.receive(Filter::ANY, vec![0]));
        finish(here.deliver(peer, 0, vec![9])).unwrap();
        std::thread::scope(|scope| {
            let waiter = scope.spawn(|| finish(second));
            drop(first);
            assert_eq!(waiter.join().unwrap().unwrap().bytes(), [9]);
        });
    });
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn select_loses_nothing_and_keeps_the_order() {
    const COUNT: u64 = 3000;
    let len_of = |tag: u64| if tag % 100 == 7 { 1_200_000 } else { tag as usize * 13 % 5000 };
    for builder in each_builder() {
        let [here, there] = [(); 2].map(|()| builder.clone().open().unwrap());
        let peer = here.peer(there.address()).unwrap();
        let sender = std::thread::spawn(move || {
            (0..COUNT)
                .for_each(|tag| _ = finish(here.send(peer, tag, bytes(len_of(tag)))).unwrap());
            here
        });
        let (mut next, mut round) = (0, 0);
        while next < COUNT {
            round += 1;
            let other = async {
                for _ in 0..round % 3 {
                    tokio::task::yield_now().await;
                }
            };
            tokio::select! {
                message = there.receive(Filter::ANY, vec![0; len_of(next).max(5000)]) => {
                    let message = message.unwrap();
                    assert!(message.tag == next && message.bytes() == bytes(len_of(next)));
                    next += 1;
                }
                () = other => {}
            }
        }
        sender.join().unwrap();
    }
}

/// Another process of this program, which greets the server, offers it a long message, and stays.
#[test]
#[ignore = "the other tests start it"]
fn client() {
    let endpoint = local().open().unwrap();
    let server = endpoint.peer(std::env::var("SERVER").unwrap().parse().unwrap()).unwrap();
    let exposed = endpoint.expose(bytes(4 << 20), Access::ReadWrite).unwrap();
    let _long = endpoint.send(server, 2, bytes(4 << 20));
    finish(endpoint.deliver(server, 1, exposed.remote().to_bytes().to_vec())).unwrap();
    let last = finish(endpoint.receive(Filter::tag(5), vec![0; 8])).unwrap();
    assert_eq!(last.bytes(), b"injected");
}

struct Stopped(Child, Peer, RemoteMemory);

fn stopped_client(server: &Endpoint) -> Stopped {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", "client", "--ignored"]).env("SERVER", server.address().to_string());
    let child = command.stdout(std::process::Stdio::null()).spawn().unwrap();
    let greeting = finish(server.receive(Filter::tag(1), vec![0; 16])).unwrap();
    kill_process(Pid::from_child(&child), Signal::STOP).unwrap();
    waitpid(Some(Pid::from_child(&child)), WaitOptions::UNTRACED).unwrap();
    Stopped(child, greeting.from, RemoteMemory::from_bytes(greeting.bytes().try_into().unwrap()))
}

impl Drop for Stopped {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

#[test]
fn forgetting_a_stalled_peer_ends_its_operations_and_frees_their_buffers() {
    for builder in each_builder() {
        let server = builder.open().unwrap();
        let mut client = stopped_client(&server);
        let Stopped(_, peer, memory) = client;
        server.inject(peer, 5, b"injected").unwrap();
        let shared: Arc<[u8]> = bytes(2 << 20).into();
        let receive = server.receive(Filter::tag(9).from(peer), vec![0]);
        let read = server.read(peer, memory, 0, vec![0; 1 << 20]);
        let write = server.write(peer, memory, 0, shared.clone());
        // More than a lane takes, so that some wait on this side of the engine.
        (0..10_000).for_each(|_| drop(server.send(peer, 3, shared.clone())));
        server.forget(peer).unwrap();
        assert_eq!(
            [kind(read.wait()), kind(write.wait()), kind(receive.wait())],
            [Some(ErrorKind::Cancelled); 3]
        );
        assert_eq!(Arc::strong_count(&shared), 1);
        assert_eq!(kind(server.inject(peer, 0, &[])), Some(ErrorKind::InvalidInput));
        kill_process(Pid::from_child(&client.0), Signal::CONT).unwrap();
        assert!(client.0.wait().unwrap().success());
    }
}

#[test]
fn a_stalled_senders_dropped_message_does_not_hold_up_the_others() {
    let (server, other) =
        (local().without(Transport::Shm).open().unwrap(), local().open().unwrap());
    let _client = stopped_client(&server);
    assert!(
        !server.receive(Filter::ANY, vec![0; 4 << 20]).wait_for(Duration::from_millis(5)).unwrap()
    );
    other.inject(other.peer(server.address()).unwrap(), 6, b"next").unwrap();
    let message = loop {
        let mut receive = server.receive(Filter::ANY, vec![0; 4 << 20]);
        if receive.wait_for(Duration::from_millis(5)).unwrap() {
            break receive.wait().unwrap();
        }
    };
    assert_eq!(message.bytes(), b"next");
}
