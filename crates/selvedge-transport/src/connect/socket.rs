//! Sockets that never block. Each is a [`Descriptor`] from its first moment, so that no forked child can
//! keep a port or a connection open.

use std::io;
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::os::fd::AsFd;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};
use selvedge_process::Descriptor;

pub(super) const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// A socket of the family that `address` has.
pub fn open(address: SocketAddr, kind: SocketType) -> io::Result<Descriptor> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    Descriptor::open(|| net::socket_with(family, kind, FLAGS, None))
}

pub fn tcp(address: SocketAddr) -> io::Result<Descriptor> {
    open(address, SocketType::STREAM).inspect(super::congestion::start_unpaced)
}

pub fn listen(address: SocketAddr) -> io::Result<Descriptor> {
    let socket = tcp(address)?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    net::bind(&socket, &address)?;
    net::listen(&socket, i32::MAX)?;
    Ok(socket)
}

/// Gives what a socket sends this traffic class, if there is one. A listener hands it on to its callers.
pub fn set_traffic_class(socket: impl AsFd, class: Option<u8>) {
    // Only the socket's own family takes effect, or both if it carries IPv4 in IPv6.
    class.inspect(|&class| _ = sockopt::set_ip_tos(&socket, class));
    class.inspect(|&class| _ = sockopt::set_ipv6_tclass(&socket, class.into()));
}

/// Has a socket fail if its peer's host is silent for `timeout`, from its connecting until an endpoint
/// adopts it.
pub fn limit_silence(socket: impl AsFd, timeout: Duration) -> io::Result<()> {
    crate::tcp::socket::configure(&socket, timeout)?;
    Ok(sockopt::set_tcp_user_timeout(socket, timeout.as_millis() as u32)?)
}

pub fn local_address(socket: &Descriptor) -> io::Result<SocketAddr> {
    Ok(net::getsockname(socket)?.try_into()?)
}

pub fn peer_address(socket: &Descriptor) -> io::Result<SocketAddr> {
    Ok(net::getpeername(socket)?.ok_or(Errno::NOTCONN)?.try_into()?)
}

/// Calls `bind` with `address`, or if its port is 0, with each of `ports` until one is not in use.
pub fn bind_in_range<T>(
    mut address: SocketAddr,
    ports: Option<RangeInclusive<u16>>,
    mut bind: impl FnMut(SocketAddr) -> io::Result<T>,
) -> io::Result<T> {
    let Some(ports) = ports.filter(|_| address.port() == 0) else { return bind(address) };
    for port in ports {
        address.set_port(port);
        match bind(address) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
            result => return result,
        }
    }
    Err(Errno::ADDRINUSE.into())
}
