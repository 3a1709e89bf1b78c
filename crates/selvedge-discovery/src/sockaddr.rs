//! Socket addresses as the bytes of a C `sockaddr_in` or `sockaddr_in6`.

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4, SocketAddrV6};
use std::ops::Range;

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
    let len = if address.is_ipv4() { size_of::<libc::sockaddr_in>() } else { LONGEST };
    encode_padded(address)[..len].to_vec()
}

/// The length of a `sockaddr_in6`.
pub const LONGEST: usize = size_of::<libc::sockaddr_in6>();

/// The same bytes, with zeros after those of an IPv4 address.
pub fn encode_padded(address: SocketAddr) -> [u8; LONGEST] {
    let family = if address.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 } as u16;
    let mut bytes = [0; LONGEST];
    let mut put = |at: usize, field: &[u8]| bytes[at..][..field.len()].copy_from_slice(field);
    put(0, &family.to_ne_bytes());
    put(2, &address.port().to_be_bytes());
    match address {
        SocketAddr::V4(v4) => put(4, &v4.ip().octets()),
        SocketAddr::V6(v6) => {
            put(8, &v6.ip().octets());
            put(24, &v6.scope_id().to_ne_bytes());
        }
    }
    bytes
}

/// The two more addresses that a `sockaddr_in` has in its padding, if it has any.
pub fn spares(bytes: &[u8]) -> Option<[Ipv4Addr; 2]> {
    let (halves, _) =
        bytes.get(8..16).filter(|_| decode(bytes).is_some_and(|it| it.is_ipv4()))?.as_chunks();
    Some([halves[0].into(), halves[1].into()])
        .filter(|[first, _]: &[Ipv4Addr; 2]| !first.is_unspecified())
}

/// The bytes of `address`, with `spares` in their padding.
pub fn encode_with_spares(address: SocketAddrV4, spares: [Ipv4Addr; 2]) -> Vec<u8> {
    [&encode(address.into())[..8], &spares[0].octets(), &spares[1].octets()].concat()
}

/// In four bytes that the kernel ignores in a local address: the end of a `sockaddr_in`'s padding, or the
/// flow label of a `sockaddr_in6`.
const DEFAULT_MARK: [u8; 4] = *b"rail";

fn mark_range(bytes: &[u8]) -> Option<Range<usize>> {
    Some(if decode(bytes)?.is_ipv4() { 12..16 } else { 4..8 })
}

/// Marks a local address as one that nobody chose. The mark stays with any copy of an `fi_info`.
pub fn mark_as_default(bytes: &mut [u8]) {
    mark_range(bytes).into_iter().for_each(|range| bytes[range].copy_from_slice(&DEFAULT_MARK));
}

/// Whether it has that mark.
pub fn is_default(bytes: &[u8]) -> bool {
    mark_range(bytes).is_some_and(|range| bytes[range] == DEFAULT_MARK)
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

    #[test]
    fn neither_spares_nor_the_mark_change_an_address_or_pass_for_each_other() {
        let (first, more) = ("192.0.2.7:4711".parse().unwrap(), [[10, 0, 0, 1].into(), 0.into()]);
        let bytes = encode_with_spares(first, more);
        assert_eq!((decode(&bytes), spares(&bytes)), (Some(first.into()), Some(more)));
        assert!(!is_default(&bytes));
        for address in [first.into(), "[2001:db8::1]:9".parse().unwrap()] {
            let mut bytes = encode(address);
            mark_as_default(&mut bytes);
            assert_eq!(
                (decode(&bytes), spares(&bytes), is_default(&bytes)),
                (Some(address), None, true)
            );
        }
    }
}
