//! Socket addresses as the bytes of a C `sockaddr_in` or `sockaddr_in6`.

use std::net::{SocketAddr, SocketAddrV6};

/// The length of an address that starts with this family, if the family is IPv4 or IPv6.
pub fn length(family: u16) -> Option<usize> {
    match i32::from(family) {
        libc::AF_INET => Some(size_of::<libc::sockaddr_in>()),
        libc::AF_INET6 => Some(size_of::<libc::sockaddr_in6>()),
        _ => None,
    }
}

/// Reads the address at the start of `bytes`.
pub fn decode(bytes: &[u8]) -> Option<SocketAddr> {
    fn field<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
        bytes.get(at..)?.first_chunk().copied()
    }
    let family = u16::from_ne_bytes(field(bytes, 0)?);
    let bytes = bytes.get(..length(family)?)?;
    let port = u16::from_be_bytes(field(bytes, 2)?);
    if i32::from(family) == libc::AF_INET {
        return Some((field::<4>(bytes, 4)?, port).into());
    }
    let scope = u32::from_ne_bytes(field(bytes, 24)?);
    Some(SocketAddrV6::new(field::<16>(bytes, 8)?.into(), port, 0, scope).into())
}

/// The bytes of `address`, with all padding zeroed so that they can be compared.
pub fn encode(address: SocketAddr) -> Vec<u8> {
    let family = if address.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 } as u16;
    let head = [family.to_ne_bytes(), address.port().to_be_bytes()].concat();
    match address {
        SocketAddr::V4(v4) => [&head[..], &v4.ip().octets(), &[0; 8]].concat(),
        SocketAddr::V6(v6) => {
            [&head[..], &[0; 4], &v6.ip().octets(), &v6.scope_id().to_ne_bytes()].concat()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_survive_a_round_trip_and_truncation_is_refused() {
        for text in ["192.0.2.7:4711", "[2001:db8::1]:9", "[fe80::1%3]:0"] {
            let bytes = encode(text.parse().unwrap());
            assert_eq!(decode(&bytes), text.parse().ok());
            assert!((0..bytes.len()).all(|length| decode(&bytes[..length]).is_none()));
        }
        assert_eq!(decode(&[0; 28]), None);
    }
}
