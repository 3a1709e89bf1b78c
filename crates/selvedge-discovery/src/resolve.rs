//! Names to addresses, and destinations to the local address that reaches them.

use std::io;
use std::net::{SocketAddr, UdpSocket};

use dns_lookup::{AddrInfoHints, getaddrinfo};

/// The addresses of a node and a service, IPv4 first. No node means "any local address".
///
/// With `numeric`, the node must be an address, and no name server is asked.
pub fn resolve(
    node: Option<&str>,
    service: Option<&str>,
    numeric: bool,
) -> io::Result<Vec<SocketAddr>> {
    let service = service.unwrap_or("0");
    if service.parse::<i64>().is_ok() && service.parse::<u16>().is_err() {
        return Err(io::Error::other(format!("port {service} is out of range")));
    }
    let flags = libc::AI_PASSIVE | if numeric { libc::AI_NUMERICHOST } else { 0 };
    let hints = AddrInfoHints { flags, socktype: libc::SOCK_STREAM, ..AddrInfoHints::default() };
    let entries = getaddrinfo(node, Some(service), Some(hints)).map_err(|error| {
        let (node, reason) = (node.unwrap_or("*"), io::Error::from(error));
        io::Error::other(format!("cannot resolve {node}:{service}: {reason}"))
    })?;
    let mut found = Vec::new();
    for entry in entries.flatten() {
        if !found.contains(&entry.sockaddr) {
            found.push(entry.sockaddr);
        }
    }
    found.sort_by_key(SocketAddr::is_ipv6);
    Ok(found)
}

/// The local address, with port 0, from which the kernel would reach `destination`. Sends nothing.
pub fn source_for(mut destination: SocketAddr) -> io::Result<SocketAddr> {
    let socket = UdpSocket::bind(if destination.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" })?;
    destination.set_port(destination.port().max(1));
    socket.connect(destination)?;
    let mut source = socket.local_addr()?;
    source.set_port(0);
    Ok(source)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numeric_nodes_and_ports_resolve() {
        let one = |node, service| resolve(node, service, true).unwrap()[0].to_string();
        assert_eq!(one(Some("127.0.0.1"), Some("4711")), "127.0.0.1:4711");
        assert_eq!(one(Some("::1"), None), "[::1]:0");
        assert_eq!(one(None, Some("80")), "0.0.0.0:80");
    }

    #[test]
    fn bad_names_say_what_was_asked() {
        let error = resolve(Some("localhost"), None, true).unwrap_err();
        assert!(error.to_string().contains("localhost"));
        assert!(resolve(None, Some("70000"), true).unwrap_err().to_string().contains("70000"));
    }

    #[test]
    fn loopback_is_reached_from_loopback() {
        let source = source_for("127.0.0.1:0".parse().unwrap()).unwrap();
        assert_eq!(source.to_string(), "127.0.0.1:0");
    }
}
