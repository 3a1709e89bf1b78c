//! The spellings of an address: a `sockaddr`, or a string such as `fi_sockaddr_in://192.0.2.1:7`.

use std::net::{IpAddr, SocketAddr};

use selvedge_discovery::sockaddr;
use selvedge_ffi::*;

use super::Info;
use crate::boundary::{INVALID, Result};

pub fn format_of(address: SocketAddr) -> u32 {
    if address.is_ipv4() { FI_SOCKADDR_IN } else { FI_SOCKADDR_IN6 }
}

/// Whether `format` can hold `address`.
pub fn fits(format: u32, address: SocketAddr) -> bool {
    !matches!(format, FI_SOCKADDR_IN | FI_SOCKADDR_IN6) || format == format_of(address)
}

pub fn socket_to_text(address: SocketAddr) -> String {
    format!("fi_sockaddr_in{}://{address}", if address.is_ipv4() { "" } else { "6" })
}

/// Reads `fi_sockaddr_in://…`, `fi_sockaddr_in6://…` or `fi_sockaddr://…`. The port is optional.
pub fn socket_from_text(text: &str) -> Option<SocketAddr> {
    let (scheme, rest) = text.split_once("://")?;
    let (format, any) = match scheme {
        "fi_sockaddr_in" => (FI_SOCKADDR_IN, "0.0.0.0"),
        "fi_sockaddr_in6" => (FI_SOCKADDR_IN6, "[::]"),
        "fi_sockaddr" | "fi_sockaddr_ip" => (FI_SOCKADDR, "0.0.0.0"),
        _ => return None,
    };
    let rest = rest.split(['/', '?']).next()?;
    let address = rest.parse().or_else(|_| format!("{any}{rest}").parse()).ok().or_else(|| {
        Some(SocketAddr::new(rest.trim_matches(['[', ']']).parse::<IpAddr>().ok()?, 0))
    })?;
    fits(format, address).then_some(address)
}

/// The string in `bytes`, up to its terminator.
pub fn string_in(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|byte| *byte == 0).next().unwrap_or_default()).into_owned()
}

pub fn terminated(text: &str) -> Vec<u8> {
    [text.as_bytes(), &[0]].concat()
}

pub fn decode_socket(format: u32, bytes: &[u8]) -> Option<SocketAddr> {
    match format {
        FI_ADDR_STR => socket_from_text(&string_in(bytes)),
        _ => sockaddr::decode(bytes),
    }
}

pub fn encode_socket(format: u32, address: SocketAddr) -> Vec<u8> {
    match format {
        FI_ADDR_STR => terminated(&socket_to_text(address)),
        _ => sockaddr::encode(address),
    }
}

/// The entry's local IP address. Without one, any address of the family that it implies.
pub fn source_or_any(info: &Info) -> Result<SocketAddr> {
    if !info.source.is_empty() {
        return decode_socket(info.addr_format, &info.source).ok_or(INVALID);
    }
    let destination = decode_socket(info.addr_format, &info.destination);
    let is_v6 = destination.map_or(info.addr_format == FI_SOCKADDR_IN6, |peer| peer.is_ipv6());
    Ok(if is_v6 { ([0_u16; 8], 0).into() } else { ([0_u8; 4], 0).into() })
}

/// Any address as text, in hexadecimal if its format is another library's.
pub fn to_text(format: u32, bytes: &[u8]) -> Option<String> {
    let socket = match format {
        _ if bytes.is_empty() => return None,
        FI_ADDR_STR => return Some(string_in(bytes)),
        FI_FORMAT_UNSPEC | FI_SOCKADDR | FI_SOCKADDR_IN | FI_SOCKADDR_IN6 | FI_SOCKADDR_IP => {
            sockaddr::decode(bytes)
        }
        _ => None,
    };
    Some(socket.map(socket_to_text).unwrap_or_else(|| {
        let scheme = names::name_of(ADDRESS_FORMATS, format).unwrap_or("fi_addr").to_lowercase();
        let digits: String = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
        format!("{scheme}://0x{digits}")
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_documented_spelling_parses() {
        for (text, expected) in [
            ("fi_sockaddr_in://10.31.6.12:7471", "10.31.6.12:7471"),
            ("fi_sockaddr_in://10.31.6.12", "10.31.6.12:0"),
            ("fi_sockaddr_in://:7471", "0.0.0.0:7471"),
            ("fi_sockaddr_in6://[fe80::6:12]:7471", "[fe80::6:12]:7471"),
            ("fi_sockaddr_in6://[::1]", "[::1]:0"),
            ("fi_sockaddr://10.31.6.12:7471?qos=3", "10.31.6.12:7471"),
        ] {
            assert_eq!(socket_from_text(text), expected.parse().ok(), "{text}");
        }
        for text in ["fi_sockaddr_in://[::1]:1", "fi_shm://1", "10.0.0.1:1", "fi_sockaddr://a:b"] {
            assert_eq!(socket_from_text(text), None, "{text}");
        }
    }
}
