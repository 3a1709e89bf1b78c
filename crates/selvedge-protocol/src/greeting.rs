//! The exchange that opens a connection: a request, then an acceptance or a rejection, each with the
//! program's data. The engine's own handshake follows on the same socket.

/// The most data that a greeting carries.
pub const MAX_DATA: usize = 256;

/// The last byte is the version.
const MAGIC: &[u8; 8] = b"SelvCM\0\x01";
/// The magic, the kind, and the data's length as two bytes.
const HEAD: usize = MAGIC.len() + 3;

pub const REQUEST: u8 = 1;
pub const ACCEPT: u8 = 2;
pub const REJECT: u8 = 3;

/// The bytes of a greeting. `data` is no longer than [`MAX_DATA`].
pub fn encode(kind: u8, data: &[u8]) -> Vec<u8> {
    [&MAGIC[..], &[kind], &(data.len() as u16).to_le_bytes(), data].concat()
}

/// What the first bytes from a peer amount to.
#[derive(Debug, PartialEq, Eq)]
pub enum Decoded<'a> {
    /// At least this many more are needed.
    Missing(usize),
    /// The kind and the data.
    Whole(u8, &'a [u8]),
    Foreign,
}

pub fn decode(bytes: &[u8]) -> Decoded<'_> {
    if bytes.iter().zip(MAGIC).any(|(got, expected)| got != expected) {
        return Decoded::Foreign;
    }
    let Some((&[.., kind, low, high], rest)) = bytes.split_first_chunk::<HEAD>() else {
        return Decoded::Missing(HEAD - bytes.len());
    };
    match usize::from(u16::from_le_bytes([low, high])) {
        len if len > MAX_DATA => Decoded::Foreign,
        len if len > rest.len() => Decoded::Missing(len - rest.len()),
        len => Decoded::Whole(kind, &rest[..len]),
    }
}
