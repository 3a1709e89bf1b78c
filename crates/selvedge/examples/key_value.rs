//! A key-value service on tokio, with a task for each connection, and a crowd of clients in a second process.
//!
//! The server holds 1,000 connections on a fixed number of threads, evicts a client that stops taking its
//! answers, and loses no request although a ticker keeps interrupting each of its waits.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use selvedge::{Builder, Connection, Endpoint, ErrorKind, Filter, MAX_INJECT, Transport};
use tokio::task::JoinSet;
use tokio::time::{interval, timeout};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const CLIENTS: usize = 1000;
const ROUNDS: u64 = 5;
/// A request's tag is its key. With this bit it is a `put`, and its bytes are the value.
const PUT: u64 = 1 << 63;
/// A key whose value is long enough to stay with the server until its client asks for it.
const LARGE: u64 = 1 << 62;
const LONGEST_VALUE: usize = 1 << 20;
/// How long a client may take over an answer.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Default)]
struct Service {
    values: Mutex<HashMap<u64, Bytes>>,
    requests: AtomicUsize,
    interruptions: AtomicUsize,
    evictions: AtomicUsize,
}

fn settings() -> Builder {
    Endpoint::builder().without(Transport::Verbs)
}

impl Service {
    /// Gives the next request, or `None` once the client has gone. Any future that loses to the ticker is dropped.
    async fn next_request(&self, client: &Connection) -> Result<Option<(u64, Bytes)>> {
        let mut ticker = interval(Duration::from_secs(1));
        loop {
            let request = async {
                let envelope = client.probe(Filter::ANY.from_connected(client.other_end())).await?;
                let buffer = BytesMut::zeroed(envelope.len.min(LONGEST_VALUE));
                let receive = client.receive(envelope.filter(), buffer);
                // The message is in the buffer by now, and the ticker may still win.
                tokio::task::yield_now().await;
                receive.await
            };
            tokio::select! {
                _ = ticker.tick() => {
                    self.interruptions.fetch_add(1, Relaxed);
                }
                request = request => return match request {
                    Ok(request) => Ok(Some((request.tag, request.buffer.freeze()))),
                    Err(error) if error.kind() == ErrorKind::Disconnected => Ok(None),
                    Err(error) => Err(error.into()),
                },
            }
        }
    }

    async fn serve(self: Arc<Self>, client: Connection) -> Result {
        while let Some((tag, bytes)) = self.next_request(&client).await? {
            self.requests.fetch_add(1, Relaxed);
            if tag & PUT != 0 {
                self.values.lock().unwrap().insert(tag & !PUT, bytes);
                continue;
            }
            let value = self.values.lock().unwrap().get(&tag).cloned().unwrap_or_default();
            let answer = async {
                match value.len() {
                    ..=MAX_INJECT => client.inject_async(client.other_end(), tag, &value).await,
                    _ => client.send(client.other_end(), tag, value).await.map(drop),
                }
            };
            if timeout(PATIENCE, answer).await.ok().transpose()?.is_none() {
                self.evictions.fetch_add(1, Relaxed);
                client.abort();
                return Ok(());
            }
        }
        Ok(client.close().await?)
    }
}

fn threads() -> Result<usize> {
    Ok(std::fs::read_dir("/proc/self/task")?.count())
}

async fn server() -> Result {
    let (listener, service) = (settings().listener("127.0.0.1:0")?, Arc::new(Service::default()));
    service.values.lock().unwrap().insert(LARGE, vec![7; 4 << 20].into());
    let before = threads()?;
    let mut crowd =
        Command::new(std::env::current_exe()?).arg(listener.address()?.to_string()).spawn()?;
    let (mut connections, mut ticker) = (JoinSet::new(), interval(Duration::from_millis(5)));
    while connections.len() < CLIENTS + 1 {
        tokio::select! {
            _ = ticker.tick() => assert!(crowd.try_wait()?.is_none(), "the clients have failed"),
            client = listener.accept_async() => {
                connections.spawn(service.clone().serve(client?));
            }
        }
    }
    let added = threads()? - before;
    while let Some(served) = connections.join_next().await {
        served??;
    }
    let [requests, interruptions, evictions] =
        [&service.requests, &service.interruptions, &service.evictions]
            .map(|count| count.load(Relaxed));
    println!("{} connections on {added} more threads", CLIENTS + 1);
    println!("{requests} requests, {interruptions} interrupted waits, {evictions} eviction");
    assert!(crowd.wait()?.success() && added <= 2 && interruptions > 0);
    assert_eq!((requests, evictions), (2 * CLIENTS * ROUNDS as usize + 1, 1));
    Ok(())
}

async fn client(server: Connection, key: u64) -> Result {
    let to = server.other_end();
    for round in 0..ROUNDS {
        let value = (key * ROUNDS + round).to_le_bytes();
        server.inject_async(to, PUT | key, &value).await?;
        server.inject_async(to, key, &[]).await?;
        assert_eq!(server.receive(Filter::tag(key), [0; 8]).await?.bytes(), value);
    }
    Ok(server.close().await?)
}

/// Asks for the large value and never takes it.
async fn stalled_client(server: Connection) -> Result {
    server.inject_async(server.other_end(), LARGE, &[]).await?;
    assert_eq!(server.departure().await?.reason.kind(), ErrorKind::Disconnected);
    Ok(server.close().await?)
}

async fn crowd(server: SocketAddr) -> Result {
    let mut connections = Vec::new();
    while connections.len() < CLIENTS {
        for connected in
            JoinSet::from_iter((0..50).map(|_| settings().connect_async(server))).join_all().await
        {
            connections.push(connected?);
        }
    }
    let mut clients = JoinSet::new();
    clients.spawn(stalled_client(settings().connect_async(server).await?));
    for (connection, key) in connections.into_iter().zip(0..) {
        clients.spawn(client(connection, key));
    }
    clients.join_all().await.into_iter().collect()
}

#[tokio::main(worker_threads = 2)]
async fn main() -> Result {
    match std::env::args().nth(1) {
        Some(server) => crowd(server.parse()?).await,
        None => server().await,
    }
}
