//! What a server needs: departures, probes, calls that never block, and one waking thread.

mod common;

use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::task::{Context, Waker};
use std::time::Duration;

use ::bytes::{Bytes, BytesMut};
use common::*;
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use selvedge::*;

const ROLE: &str = "SERVER_TEST_ROLE";

/// Another process, which counts the messages with tag 1 until one with tag 2 comes, and answers with the count.
struct Other(Child, SocketAddr);

#[test]
#[ignore = "the other tests start it"]
fn the_other_process() {
    let role = std::env::var(ROLE).unwrap();
    let serve = |endpoint: &Endpoint| {
        for count in 0_u64.. {
            let message = endpoint.receive(Filter::ANY, vec![0; MAX_INJECT]).wait().unwrap();
            if message.tag == 2 {
                let _ = endpoint.inject(message.from, 2, &count.to_le_bytes());
            }
        }
    };
    if role == "listener" {
        let listener = local().listener("127.0.0.1:0").unwrap();
        println!("\nat {}", listener.address().unwrap());
        return serve(&listener.accept().unwrap());
    }
    let endpoint = each_builder()[usize::from(role == "tcp")].clone().open().unwrap();
    println!("\nat {}", endpoint.address());
    serve(&endpoint);
}

impl Other {
    fn start(role: &str) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", "the_other_process", "--ignored", "--nocapture"]).env(ROLE, role);
        let mut other = Self(command.stdout(Stdio::piped()).spawn().unwrap(), ([0; 4], 0).into());
        let mut lines = BufReader::new(other.0.stdout.as_mut().unwrap()).lines();
        other.1 = lines.find_map(|line| line.unwrap().strip_prefix("at ")?.parse().ok()).unwrap();
        other
    }

    fn stop(&self) {
        kill_process(Pid::from_child(&self.0), Signal::STOP).unwrap();
        waitpid(Some(Pid::from_child(&self.0)), WaitOptions::UNTRACED).unwrap();
    }

    fn resume(&self) {
        kill_process(Pid::from_child(&self.0), Signal::CONT).unwrap();
    }
}

impl Drop for Other {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

/// Only a call that does not block can be seen to wait.
fn is_waiting(future: Pin<&mut (impl Future + Send)>) -> bool {
    future.poll(&mut Context::from_waker(Waker::noop())).is_pending()
}

/// Fails in place of hanging, even if the last poll would have found the result: that is a lost wake-up.
async fn soon<T>(future: impl Future<Output = T>) -> T {
    tokio::select! {
        biased;
        () = tokio::time::sleep(PATIENCE) => panic!("the task was never woken"),
        result = future => result,
    }
}

/// Injects until the stopped peer has no room, and gives the count.
fn fill(endpoint: &Endpoint, to: Peer) -> u64 {
    (0..).find(|_| !endpoint.try_inject(to, 1, &[1; MAX_INJECT]).unwrap()).unwrap()
}

async fn count_at(endpoint: &Endpoint, peer: Peer) -> u64 {
    soon(endpoint.inject_async(peer, 2, &[])).await.unwrap();
    u64::from_le_bytes(soon(endpoint.receive(Filter::tag(2), [0; 8])).await.unwrap().buffer)
}

#[tokio::test]
async fn a_death_is_told_once_and_ends_only_the_receives_that_asked() {
    for role in ["shm", "tcp"] {
        let (here, other) = (local().open().unwrap(), Other::start(role));
        let peer = here.peer(other.1).unwrap();
        count_at(&here, peer).await;
        let mut patient = here.receive(Filter::tag(9).from(peer), vec![]);
        let tethered = here.receive(Filter::tag(9).from_connected(peer), vec![]);
        let probe = here.probe(Filter::tag(8).from_connected(peer));
        assert!(is_waiting(pin!(here.departure())));
        let (departure, ()) = tokio::join!(soon(here.departure()), async { drop(other) });
        let departure = departure.unwrap();
        assert_eq!((departure.peer, departure.reason.kind()), (peer, ErrorKind::Disconnected));
        assert_eq!(kind(soon(tethered).await), Some(ErrorKind::Disconnected));
        assert_eq!(kind(soon(probe).await), Some(ErrorKind::Disconnected));
        let late = here.receive(Filter::ANY.from_connected(peer), vec![]);
        assert_eq!(kind(soon(late).await), Some(ErrorKind::Disconnected));
        assert!(!patient.is_done() && here.wait_for_departure(Duration::ZERO).unwrap().is_none());
    }
}

#[test]
fn what_a_peer_sent_before_it_left_comes_before_the_failure() {
    each_transport(|here, peer, there| {
        let (address, rest) = (here.address(), local().open().unwrap());
        (0..3).for_each(|number| here.inject(peer, number, b"last words").unwrap());
        drop(here);
        let gone = there.wait_for_departure(PATIENCE).unwrap().unwrap().peer;
        assert_eq!(there.address_of(gone), Some(address));
        let next = || finish(there.receive(Filter::ANY.from_connected(gone), vec![0; 16]));
        assert_eq!([(); 3].map(|()| next().unwrap().tag), [0, 1, 2]);
        assert_eq!(kind(next()), Some(ErrorKind::Disconnected));

        // A peer that has never been contacted is dialled, so that its going shows.
        let stranger = there.peer(rest.address()).unwrap();
        let receive = there.receive(Filter::ANY.from_connected(stranger), vec![]);
        drop(rest);
        assert!(matches!(
            kind(finish(receive)),
            Some(ErrorKind::Disconnected | ErrorKind::Unreachable)
        ));
    });
}

#[test]
fn a_forgotten_peers_departure_is_not_laid_at_the_next_ones_door() {
    each_transport(|here, peer, there| {
        here.inject(peer, 0, &[]).unwrap();
        let from = finish(there.receive(Filter::ANY, vec![])).unwrap().from;
        drop(here);
        assert!(finish(there.receive(Filter::ANY.from_connected(from), vec![])).is_err());
        there.forget(from).unwrap();
        assert!(there.wait_for_departure(Duration::ZERO).unwrap().is_none());
    });
}

#[test]
fn a_probe_describes_a_message_of_any_length_and_leaves_it() {
    each_transport(|here, peer, there| {
        for len in [0, 100, 20_000, 3 << 20] {
            let (mut early, mut other) = (there.probe(Filter::tag(5)), there.probe(Filter::tag(6)));
            assert!(!early.is_done());
            let send = here.send(peer, 5, bytes(len));
            let envelope = finish(early).unwrap();
            assert_eq!((envelope.len, envelope.tag), (len, 5));
            assert_eq!(finish(there.probe(Filter::ANY)).unwrap(), envelope);
            assert_eq!(
                finish(there.receive(envelope.filter(), vec![0; len])).unwrap().buffer,
                bytes(len)
            );
            finish(send).unwrap();
            assert!(!there.probe(Filter::ANY).is_done());
            other.cancel();
            assert_eq!(kind(finish(other)), Some(ErrorKind::Cancelled));
        }
    });
}

#[test]
fn a_probe_sees_the_message_of_a_dropped_receive_in_its_turn() {
    each_transport(|here, peer, there| {
        let mut receive = there.receive(Filter::tag(1), [0; 8]);
        let mut waiting = there.probe(Filter::tag(1));
        here.inject(peer, 1, b"first").unwrap();
        assert!(receive.wait_for(PATIENCE).unwrap() && !waiting.is_done());
        here.inject(peer, 2, b"second").unwrap();
        finish(there.probe(Filter::tag(2))).unwrap();
        drop(receive);
        assert_eq!(finish(waiting).unwrap().len, 5);
        assert_eq!(finish(there.probe(Filter::ANY)).unwrap().tag, 1);
        assert_eq!(finish(there.receive(Filter::ANY, [0; 8])).unwrap().bytes(), b"first");
    });
}

#[test]
fn a_truncation_gives_the_whole_length() {
    each_transport(|here, peer, there| {
        for len in [9, 3 << 20] {
            let send = here.send(peer, 0, bytes(len));
            let error = finish(there.receive(Filter::ANY, vec![0; 8])).unwrap_err();
            assert_eq!((error.kind(), error.message_len()), (ErrorKind::Truncated, Some(len)));
            finish(send).unwrap();
        }
        assert_eq!(here.inject(peer, 0, &bytes(5000)).unwrap_err().message_len(), None);
    });
}

#[test]
fn every_kind_of_memory_carries_its_bytes_although_its_handle_moves() {
    fn carry<S: Memory, R: MemoryMut + AsRef<[u8]>>(
        sent: impl Fn() -> S,
        room: impl Fn() -> R,
        expected: &[u8],
    ) {
        each_transport(|here, peer, there| {
            let receive = Box::new(there.receive(Filter::ANY, room()));
            let send = Box::new(here.send(peer, 0, sent()));
            assert_eq!(finish(*receive).unwrap().bytes(), expected);
            finish(*send).unwrap();
            let exposed = Box::new(there.expose(room(), Access::ReadWrite).unwrap());
            finish(*Box::new(here.write(peer, exposed.remote(), 0, sent()))).unwrap();
            let read = finish(*Box::new(here.read(peer, exposed.remote(), 0, room()))).unwrap();
            assert!(
                read.as_ref().starts_with(expected)
                    && exposed.into_inner().as_ref().starts_with(expected)
            );
        });
    }
    carry(
        || Bytes::from(bytes(100_000)).slice(251..),
        || BytesMut::zeroed(100_000),
        &bytes(99_749),
    );
    carry(|| BytesMut::from("some"), || [0; 4], b"some");
    carry(|| *b"array", || Part::new([0; 9], 2..8).unwrap(), b"array");
    carry(
        || Part::new(*b"an array", 3..).unwrap(),
        || Part::new(vec![0; 9], 1..=5).unwrap(),
        b"array",
    );
    carry(|| b"static", || vec![0; 6], b"static");
}

#[test]
fn a_part_is_all_that_is_touched() {
    each_transport(|here, peer, there| {
        here.inject(peer, 0, b"xy").unwrap();
        let message =
            finish(there.receive(Filter::ANY, Part::new(*b"abcde", 1..3).unwrap())).unwrap();
        assert_eq!(&message.buffer.into_inner(), b"axyde");
        here.inject(peer, 0, b"xyz").unwrap();
        let too_short = there.receive(Filter::ANY, Part::new(vec![0; 9], 1..3).unwrap());
        assert_eq!(kind(finish(too_short)), Some(ErrorKind::Truncated));
    });
    for (start, end) in [(0, 5), (3, 2), (5, 5), (0, usize::MAX)] {
        assert_eq!(kind(Part::new([0; 4], start..end)), Some(ErrorKind::InvalidInput));
    }
}

#[test]
fn shared_bytes_are_exposed_in_place_and_cannot_be_changed() {
    each_transport(|here, peer, there| {
        let shared: Arc<[u8]> = bytes(200_000).into();
        let exposed = there.expose_read_only(shared.clone()).unwrap();
        assert_eq!(Arc::strong_count(&shared), 2);
        assert_eq!(
            *finish(here.read(peer, exposed.remote(), 0, vec![0; 200_000])).unwrap(),
            *shared
        );
        // These bytes are in pages that cannot be written.
        let constant = there.expose_read_only(Bytes::from_static(b"constant")).unwrap();
        assert_eq!(
            finish(here.update(peer, constant.remote(), 0, Update::<u8>::Load)).unwrap(),
            b'c'
        );
        for remote in [exposed.remote(), constant.remote()] {
            assert_eq!(kind(finish(here.write(peer, remote, 0, [9]))), Some(ErrorKind::Denied));
            assert_eq!(
                kind(finish(here.update(peer, remote, 0, Update::Add(1_u8)))),
                Some(ErrorKind::Denied)
            );
        }
        assert!(Arc::ptr_eq(&exposed.into_inner(), &shared) && *shared == *bytes(200_000));
    });
}

#[tokio::test]
async fn a_stopped_peer_blocks_no_inject_and_a_dropped_one_sends_nothing() {
    for role in ["shm", "tcp"] {
        let (here, other) = (local().open().unwrap(), Other::start(role));
        let peer = here.peer(other.1).unwrap();
        other.stop();
        assert!(is_waiting(pin!(here.inject_async(peer, 1, b"never sent"))));
        other.resume();
        assert_eq!(count_at(&here, peer).await, 0);
        other.stop();
        let mut sent = fill(&here, peer);
        let mut waiting = Box::pin(here.inject_async(peer, 1, &[1; MAX_INJECT]));
        while !is_waiting(waiting.as_mut()) {
            (waiting, sent) = (Box::pin(here.inject_async(peer, 1, &[1; MAX_INJECT])), sent + 1);
        }
        other.resume();
        soon(waiting).await.unwrap();
        assert_eq!(count_at(&here, peer).await, sent + 2);
    }
}

#[tokio::test]
async fn a_stopped_listener_blocks_no_connect() {
    let other = Other::start("listener");
    other.stop();
    let mut connecting = pin!(local().connect_async(other.1));
    assert!(is_waiting(connecting.as_mut()));
    other.resume();
    let connection = soon(connecting).await.unwrap();
    assert_eq!(count_at(&connection, connection.other_end()).await, 0);
    let address = other.1;
    drop(other);
    assert_eq!(kind(soon(local().connect_async(address)).await), Some(ErrorKind::Unreachable));
}

#[tokio::test]
async fn tasks_share_a_listener_and_a_wrong_key_is_a_departure() {
    let listener = local().key("right").listener("127.0.0.1:0").unwrap();
    let address = listener.address().unwrap();
    let _mute = std::net::TcpStream::connect(address).unwrap();
    assert!(is_waiting(pin!(listener.accept_async())));
    let connect = |key| local().key(key).connect_async(address);
    let accept = || listener.accept_async();
    let (one, other, first, second) =
        soon(async { tokio::join!(accept(), accept(), connect("right"), connect("right")) }).await;
    assert!(one.is_ok() && other.is_ok() && first.is_ok() && second.is_ok());
    let (accepted, refused) = soon(async { tokio::join!(accept(), connect("wrong")) }).await;
    assert_eq!(kind(refused), Some(ErrorKind::Denied));
    soon(accepted.unwrap().departure()).await.unwrap();
}

/// An endpoint that holds injects which its stopped peer has not taken, and their count.
async fn endpoint_in_debt(other: &Other) -> (Endpoint, u64) {
    let here = local().open().unwrap();
    let peer = here.peer(other.1).unwrap();
    let before = count_at(&here, peer).await + 1;
    other.stop();
    let sent = fill(&here, peer);
    (here, before + sent)
}

#[tokio::test]
async fn a_close_goes_on_without_its_future_and_delivers_every_inject() {
    let other = Other::start("tcp");
    let (here, sent) = endpoint_in_debt(&other).await;
    let (clone, address) = (here.clone(), here.address());
    soon(clone.close()).await.unwrap();
    assert!(is_waiting(pin!(here.close())));
    other.resume();
    while std::net::TcpListener::bind(address).is_err() {
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    let asker = local().open().unwrap();
    let peer = asker.peer(other.1).unwrap();
    let mut questions = 0;
    soon(async {
        while count_at(&asker, peer).await != sent + questions {
            questions += 1;
        }
    })
    .await;
}

#[tokio::test]
async fn a_close_tells_of_a_loss_and_an_abort_waits_for_nothing() {
    let others = [(); 2].map(|()| Other::start("tcp"));
    let (closed, aborted) =
        (endpoint_in_debt(&others[0]).await, endpoint_in_debt(&others[1]).await);
    let mut closing = pin!(closed.0.close());
    aborted.0.abort();
    assert!(is_waiting(closing.as_mut()), "the abort took as long as a close");
    assert_eq!(kind(soon(closing).await), Some(ErrorKind::TimedOut));
}

#[tokio::test]
async fn awaited_endpoints_share_one_thread() {
    let endpoints = [(); 20].map(|()| local().open().unwrap());
    for endpoint in &endpoints {
        assert!(is_waiting(pin!(endpoint.receive(Filter::ANY, vec![]))));
    }
    let wakers = || {
        let tasks = std::fs::read_dir("/proc/self/task").unwrap().flatten();
        let name = |task: std::fs::DirEntry| std::fs::read_to_string(task.path().join("comm")).ok();
        tasks.filter_map(name).filter(|name| name.trim() == "selvedge-wake").count()
    };
    for pair in endpoints.windows(2) {
        let (to, receive) =
            (pair[0].peer(pair[1].address()).unwrap(), pair[1].receive(Filter::ANY, vec![]));
        let (received, sent) =
            soon(async { tokio::join!(receive, pair[0].inject_async(to, 0, &[])) }).await;
        assert!(received.is_ok() && sent.is_ok());
    }
    assert_eq!(wakers(), 1);
}
