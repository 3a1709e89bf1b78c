//! Blocking calls on the sockets behind connections.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::{self, sockopt};
use selvedge_process::Descriptor;

pub(crate) use selvedge_transport::socket::{local_address, peer_address};

/// The first success among a name's addresses, or the last failure.
fn at_any(
    name: impl ToSocketAddrs,
    open: impl Fn(SocketAddr) -> io::Result<Descriptor>,
) -> io::Result<Descriptor> {
    let none = Err(Errno::ADDRNOTAVAIL.into());
    name.to_socket_addrs()?.fold(none, |opened, address| opened.or_else(|_| open(address)))
}

/// Sleeps until one of `sockets` is ready, the time is up, or a signal comes. True for the first.
pub(crate) fn wait_for<'a>(
    sockets: impl IntoIterator<Item = &'a Descriptor>,
    events: PollFlags,
    timeout: Option<Duration>,
) -> io::Result<bool> {
    let mut files: Vec<_> = sockets.into_iter().map(|socket| PollFd::new(socket, events)).collect();
    match poll(&mut files, timeout.and_then(|time| time.try_into().ok()).as_ref()) {
        Err(Errno::INTR) => Ok(false),
        ready => Ok(ready? > 0),
    }
}

pub(crate) fn listen(name: impl ToSocketAddrs) -> io::Result<Descriptor> {
    at_any(name, selvedge_transport::socket::listen)
}

pub(crate) fn connect(name: impl ToSocketAddrs) -> io::Result<Descriptor> {
    at_any(name, |address| {
        let socket = selvedge_transport::socket::tcp(address)?;
        selvedge_transport::socket::limit_silence(
            &socket,
            selvedge_engine::Config::peer_timeout(),
        )?;
        match net::connect(&socket, &address) {
            Ok(()) | Err(Errno::INPROGRESS) => while !wait_for([&socket], PollFlags::OUT, None)? {},
            Err(errno) => return Err(errno.into()),
        }
        sockopt::socket_error(&socket)??;
        Ok(socket)
    })
}
