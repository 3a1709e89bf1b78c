//! The IP sockets that the C layer keeps itself: listeners, connections being made, and datagrams.

use std::net::SocketAddr;
use std::ops::RangeInclusive;

use rustix::net::{self, sockopt};
use selvedge_process::{Descriptor, settings};
pub use selvedge_transport::socket::*;

use crate::boundary::Result;

/// The ports that a firewall leaves open, if the job says so.
pub fn port_range() -> Option<RangeInclusive<u16>> {
    let port = |name| {
        settings::parsed(name, "a port", |text| text.parse::<u16>().ok()).filter(|port| *port > 0)
    };
    let (low, high) = (port("FI_TCP_PORT_LOW_RANGE"), port("FI_TCP_PORT_HIGH_RANGE"));
    let range = low.or(high).map(|_| low.unwrap_or(1024)..=high.unwrap_or(u16::MAX))?;
    if range.is_empty() {
        log::warn!(
            "ignoring FI_TCP_PORT_LOW_RANGE and FI_TCP_PORT_HIGH_RANGE: {range:?} holds no port"
        );
        return None;
    }
    Some(range)
}

/// A TCP socket at `address`. Port 0 means any in the job's range.
pub fn bound_stream(address: SocketAddr) -> Result<Descriptor> {
    let socket = tcp(address)?;
    // With reuse, two sockets that do not listen yet could choose the same port.
    sockopt::set_socket_reuseaddr(&socket, address.port() != 0)?;
    bind_in_range(address, port_range(), |address| Ok(net::bind(&socket, &address)?))?;
    Ok(socket)
}
