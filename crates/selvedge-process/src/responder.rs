//! A Unix socket on which the service thread tells one thing to each caller of this user.

use std::io;
use std::os::fd::AsFd;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use nix::sys::socket::getsockopt;
use nix::sys::socket::sockopt::PeerCredentials;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SendFlags, SocketAddrUnix, SocketFlags, SocketType};

use crate::Descriptor;
use crate::service::{Client, Registration};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
/// Callers that are served at once, and as many again in the kernel's queue.
const MOST_CALLERS: usize = 16;
/// How long a caller may take to read its answer.
const PATIENCE: Duration = Duration::from_secs(5);
/// The pause before callers are taken for whom there was no room.
const PAUSE: Duration = Duration::from_millis(20);

/// The process at the other end of a Unix socket, if it is this user's. Its id is 0 if we cannot see it.
pub fn same_user(socket: impl AsFd) -> Option<u32> {
    let peer = getsockopt(&socket, PeerCredentials).ok()?;
    (peer.uid() == rustix::process::geteuid().as_raw()).then(|| peer.pid() as u32)
}

struct Caller {
    socket: Descriptor,
    /// With how much of it has been sent.
    answer: Option<(Arc<Vec<u8>>, usize)>,
    since: Instant,
}

impl Caller {
    /// Sends what it can, and says whether the caller is still to be served.
    fn serve(&mut self) -> bool {
        let Some((answer, sent)) = &mut self.answer else { return true };
        while *sent < answer.len() {
            match net::send(&self.socket, &answer[*sent..], SendFlags::NOSIGNAL) {
                Ok(len) => *sent += len,
                Err(errno) => return errno == Errno::AGAIN && self.since.elapsed() < PATIENCE,
            }
        }
        false
    }
}

/// Keep it inside a [`crate::Lock`], as its [`Registration`] asks.
pub struct Responder {
    socket: Descriptor,
    callers: Vec<Caller>,
    /// More callers may be in the kernel's queue.
    is_behind: bool,
    registration: Registration,
}

impl Responder {
    /// Listens at an abstract `name`, which leaves nothing behind after a kill. `client` is called back
    /// whenever there may be work.
    pub fn open(name: &str, client: Weak<dyn Client>) -> io::Result<Self> {
        let socket = Descriptor::open(|| {
            net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None)
        })?;
        net::bind(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
        let registration = Registration::new(client)?;
        net::listen(&socket, MOST_CALLERS as i32)?;
        registration.watch_for_input(&socket)?;
        Ok(Self { socket, callers: Vec::new(), is_behind: false, registration })
    }

    /// Takes in callers, and says whether any waits for [`Responder::answer`].
    pub fn accept(&mut self) -> bool {
        self.is_behind = (self.callers.len()..MOST_CALLERS).all(|_| {
            // Without a descriptor to spare, the caller goes unanswered.
            let Ok(socket) = Descriptor::open(|| net::accept_with(&self.socket, FLAGS)) else {
                return false;
            };
            if same_user(&socket).is_some() && self.registration.watch(&socket).is_ok() {
                self.callers.push(Caller { socket, answer: None, since: Instant::now() });
            }
            true
        });
        self.callers.iter().any(|caller| caller.answer.is_none())
    }

    /// Gives the callers that wait their answer.
    pub fn answer(&mut self, bytes: Vec<u8>) {
        let bytes = Arc::new(bytes);
        for caller in &mut self.callers {
            caller.answer.get_or_insert_with(|| (bytes.clone(), 0));
        }
    }

    /// Sends what it can, and says how soon it needs a callback even with no input.
    pub fn flush(&mut self) -> Option<Duration> {
        let Self { callers, registration, .. } = self;
        callers.extract_if(.., |it| !it.serve()).for_each(|it| registration.unwatch(&it.socket));
        let oldest = callers.first().map(|it| PATIENCE.saturating_sub(it.since.elapsed()));
        self.is_behind.then_some(PAUSE).or(oldest.map(|left| left.max(PAUSE)))
    }
}
