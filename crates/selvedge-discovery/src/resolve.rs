//! Names to addresses, and destinations to the local address that reaches them.

use std::ffi::{CStr, CString};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::ptr::{null, null_mut};

use crate::sockaddr;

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
    let (c_node, c_service) = (node.map(CString::new).transpose()?, CString::new(service)?);
    // SAFETY: `addrinfo` is integers and pointers, for which zero is valid.
    let mut hints: libc::addrinfo = unsafe { std::mem::zeroed() };
    hints.ai_socktype = libc::SOCK_STREAM;
    hints.ai_flags = libc::AI_PASSIVE | if numeric { libc::AI_NUMERICHOST } else { 0 };
    let c_node = c_node.as_deref().map_or(null(), CStr::as_ptr);
    let mut list = null_mut();
    // SAFETY: the strings and `hints` outlive the call.
    let status = unsafe { libc::getaddrinfo(c_node, c_service.as_ptr(), &hints, &mut list) };
    if status != 0 {
        // SAFETY: `gai_strerror` returns a static string for any code.
        let reason = unsafe { CStr::from_ptr(libc::gai_strerror(status)) }.to_string_lossy();
        let node = node.unwrap_or("*");
        return Err(io::Error::other(format!("cannot resolve {node}:{service}: {reason}")));
    }
    let mut found = Vec::new();
    // SAFETY: the list is ours until it is freed, and each entry holds a whole address.
    unsafe {
        for entry in std::iter::successors(list.as_ref(), |entry| entry.ai_next.as_ref()) {
            found.extend(sockaddr::read(entry.ai_addr.cast()).filter(|new| !found.contains(new)));
        }
        libc::freeaddrinfo(list);
    }
    found.sort_by_key(SocketAddr::is_ipv6);
    Ok(found)
}

/// The local address, with port 0, from which the kernel would reach `destination`. Sends nothing.
pub fn source_for(mut destination: SocketAddr) -> io::Result<SocketAddr> {
    let any: IpAddr = if destination.is_ipv4() {
        Ipv4Addr::UNSPECIFIED.into()
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    };
    let socket = UdpSocket::bind((any, 0))?;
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
