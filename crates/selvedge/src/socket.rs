//! The sockets behind connections. Each is a [`Descriptor`] from its first moment, so that no forked
//! child can keep a port or a connection open.

use std::io;
use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};
use selvedge_process::Descriptor;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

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
    at_any(name, |address| {
        Descriptor::open(|| {
            let listener = TcpListener::bind(address)?;
            listener.set_nonblocking(true).map(|()| listener.into())
        })
    })
}

pub(crate) fn connect(name: impl ToSocketAddrs) -> io::Result<Descriptor> {
    at_any(name, |address| {
        let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let socket =
            Descriptor::open(|| net::socket_with(family, SocketType::STREAM, FLAGS, None))?;
        match net::connect(&socket, &address) {
            Ok(()) | Err(Errno::INPROGRESS) => while !wait_for([&socket], PollFlags::OUT, None)? {},
            Err(errno) => return Err(errno.into()),
        }
        sockopt::socket_error(&socket)??;
        Ok(socket)
    })
}

pub(crate) fn local_address(socket: &Descriptor) -> io::Result<SocketAddr> {
    Ok(net::getsockname(socket)?.try_into()?)
}

pub(crate) fn peer_address(socket: &Descriptor) -> io::Result<SocketAddr> {
    Ok(net::getpeername(socket)?.ok_or(Errno::NOTCONN)?.try_into()?)
}
