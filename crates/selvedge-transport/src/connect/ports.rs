//! Finding a free port among those that a firewall leaves open.

use std::io;
use std::net::SocketAddr;
use std::ops::RangeInclusive;

use rustix::io::Errno;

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
