//! Opening a connection, for the C interface and the Rust API alike: the listener, and the
//! [greetings](selvedge_protocol::greeting) that cross a socket before an endpoint adopts it.

use std::collections::VecDeque;
use std::io;
use std::time::{Duration, Instant};

use rustix::io::{Errno, Result};
use rustix::net::{self, RecvFlags, SendFlags};
use selvedge_process::Descriptor;
pub use selvedge_protocol::greeting::{ACCEPT, MAX_DATA, REJECT, REQUEST};
use selvedge_protocol::greeting::{Decoded, Greeting, Speaker};

use super::listener::{Callers, ListeningSocket};

/// How long a caller may take over its request.
const PATIENCE: Duration = Duration::from_secs(10);

/// Sends a greeting. It is the first thing on its socket, so there is room for all of it.
pub fn send(socket: &Descriptor, kind: u8, data: &[u8]) -> Result<()> {
    let bytes = Greeting { kind, speaker: Speaker::Connected, data }.encode();
    let sent = net::send(socket, &bytes, SendFlags::NOSIGNAL)?;
    if sent == bytes.len() { Ok(()) } else { Err(Errno::CONNABORTED) }
}

/// A greeting on its way in.
#[derive(Debug, Default)]
pub struct Incoming {
    bytes: Vec<u8>,
    admits_stock: bool,
}

impl Incoming {
    /// One that may be stock libfabric's. The default refuses that.
    pub fn from_anyone() -> Self {
        Self { admits_stock: true, ..Self::default() }
    }

    /// Whether all has arrived, and is stock libfabric's.
    pub fn is_stock(&self) -> bool {
        matches!(Greeting::decode(&self.bytes), Decoded::Whole(it) if it.speaker == Speaker::Stock)
    }

    /// The kind and the data once all has arrived, and until then `EAGAIN`. Reads nothing beyond.
    pub fn receive(&mut self, socket: &Descriptor) -> Result<(u8, Vec<u8>)> {
        let refuse = |reason| {
            log::warn!("refusing the other end of a connection: {reason}");
            Err(Errno::PROTO)
        };
        loop {
            let missing = match Greeting::decode(&self.bytes) {
                Decoded::Missing(missing) => missing,
                Decoded::Foreign(reason) => return refuse(reason),
                Decoded::Whole(Greeting { speaker: Speaker::Addressed, .. }) => {
                    return refuse("it is not a connected endpoint");
                }
                Decoded::Whole(Greeting { speaker: Speaker::Stock, .. }) if !self.admits_stock => {
                    return refuse(
                        "it is stock libfabric, which only a C program's tcp endpoint can meet",
                    );
                }
                Decoded::Whole(Greeting { kind, data, .. }) => return Ok((kind, data.to_vec())),
            };
            let mut bytes = [0; MAX_DATA];
            match net::recv(socket, &mut bytes[..missing.min(MAX_DATA)], RecvFlags::empty()) {
                Ok((0, _)) | Err(Errno::CONNRESET) => return Err(Errno::CONNREFUSED),
                Ok((len, _)) => self.bytes.extend(&bytes[..len]),
                Err(Errno::INTR) => {}
                Err(error) => return Err(error),
            }
        }
    }
}

/// A caller that waits for an answer. Dropping it refuses the caller.
#[derive(Debug)]
pub struct Request {
    pub socket: Descriptor,
    /// What the calling program sent with it.
    pub data: Vec<u8>,
    /// Whether that runs on stock libfabric.
    pub is_stock: bool,
}

/// A caller whose request has not all arrived.
#[derive(Debug)]
struct Caller {
    socket: Descriptor,
    request: Incoming,
    since: Instant,
}

/// Turns a listening socket's callers into connection requests. No caller can hold up another.
#[derive(Debug)]
pub struct Listener {
    listening: ListeningSocket,
    /// Oldest first.
    callers: VecDeque<Caller>,
    /// Whether a caller may be stock libfabric. At first it may not.
    pub admits_stock: bool,
}

impl Listener {
    /// `socket` listens already, and does not block.
    pub fn new(socket: Descriptor) -> Self {
        Self {
            listening: ListeningSocket::new(socket),
            callers: VecDeque::new(),
            admits_stock: false,
        }
    }

    pub fn socket(&self) -> &Descriptor {
        &self.listening.socket
    }

    /// The sockets on which input calls for another [`Listener::poll`].
    pub fn awaited(&self) -> impl Iterator<Item = &Descriptor> {
        let callers = self.callers.iter().map(|caller| &caller.socket);
        callers.chain(self.listening.retry.is_none().then(|| self.socket()))
    }

    /// Takes callers and reads what they have sent, without waiting. `watch` is shown each new socket,
    /// and `deliver` gets each whole request. Gives the time after which to poll even with no input.
    pub fn poll(
        &mut self,
        watch: impl Fn(&Descriptor) -> io::Result<()>,
        deliver: impl FnMut(Request),
    ) -> Option<Duration> {
        let (callers, admits_stock) = (&mut self.callers, self.admits_stock);
        let mut requests = Requests { callers, admits_stock, watch, deliver };
        std::mem::take(requests.callers).into_iter().for_each(|caller| requests.read(caller));
        self.listening.accept(&mut requests);
        let stalled = self.callers.front().map(|oldest| oldest.since + PATIENCE);
        Some(self.listening.retry.or(stalled)?.saturating_duration_since(Instant::now()))
    }
}

/// One [`Listener::poll`].
struct Requests<'a, W, D> {
    callers: &'a mut VecDeque<Caller>,
    admits_stock: bool,
    watch: W,
    deliver: D,
}

impl<W, D: FnMut(Request)> Requests<'_, W, D> {
    fn read(&mut self, mut caller: Caller) {
        match caller.request.receive(&caller.socket) {
            Err(Errno::AGAIN) if caller.since.elapsed() < PATIENCE => {
                self.callers.push_back(caller)
            }
            Ok((REQUEST, data)) => {
                let is_stock = caller.request.is_stock();
                (self.deliver)(Request { socket: caller.socket, data, is_stock })
            }
            Err(Errno::AGAIN) => log::warn!("dropping a caller whose request stalled"),
            // A stranger, or one who left, costs only its own socket.
            _ => {}
        }
    }
}

impl<W: Fn(&Descriptor) -> io::Result<()>, D: FnMut(Request)> Callers for Requests<'_, W, D> {
    const MOST: usize = 256;

    fn count(&self) -> usize {
        self.callers.len()
    }

    fn evict_silent(&mut self, patience: Duration) -> bool {
        let is_silent = self.callers.front().is_some_and(|it| it.since.elapsed() > patience);
        is_silent && self.callers.pop_front().is_some()
    }

    fn admit(&mut self, socket: Descriptor) -> io::Result<()> {
        (self.watch)(&socket)?;
        let request = Incoming { bytes: Vec::new(), admits_stock: self.admits_stock };
        self.read(Caller { socket, request, since: Instant::now() });
        Ok(())
    }
}
