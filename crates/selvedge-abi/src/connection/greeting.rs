//! The exchange that opens a connection: a request, then an acceptance or a rejection, each with the
//! program's data. The engine's own handshake follows on the same socket.

use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags};
use selvedge_ffi::*;
use selvedge_process::Descriptor;

use crate::boundary::{Code, Result, require};
use crate::provider::offer::CM_DATA_SIZE;

/// The last byte is the version.
const MAGIC: &[u8; 8] = b"SelvCM\0\x01";
/// The magic, the kind, and the data's length as two bytes.
const HEAD: usize = MAGIC.len() + 3;

pub const REQUEST: u8 = 1;
pub const ACCEPT: u8 = 2;
pub const REJECT: u8 = 3;

/// The bytes of a greeting. `data` is no longer than connection data may be.
pub fn encode(kind: u8, data: &[u8]) -> Vec<u8> {
    [&MAGIC[..], &[kind], &(data.len() as u16).to_le_bytes(), data].concat()
}

/// What the first bytes from a peer amount to.
#[derive(Debug, PartialEq, Eq)]
pub enum Decoded<'a> {
    /// At least this many more are needed.
    Missing(usize),
    Whole {
        kind: u8,
        data: &'a [u8],
    },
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
        len if len > CM_DATA_SIZE => Decoded::Foreign,
        len if len > rest.len() => Decoded::Missing(len - rest.len()),
        len => Decoded::Whole { kind, data: &rest[..len] },
    }
}

/// Sends a greeting. It is the first thing on its socket, so there is room for all of it.
pub(super) fn send(socket: &Descriptor, kind: u8, data: &[u8]) -> Result {
    let bytes = encode(kind, data);
    require(net::send(socket, &bytes, SendFlags::NOSIGNAL)? == bytes.len(), FI_ECONNABORTED)
}

/// A greeting on its way in.
#[derive(Default)]
pub(super) struct Incoming(Vec<u8>);

impl Incoming {
    /// The kind and the data once all has arrived, and until then `FI_EAGAIN`. Reads nothing beyond.
    pub fn receive(&mut self, socket: &Descriptor) -> Result<(u8, Vec<u8>)> {
        loop {
            let missing = match decode(&self.0) {
                Decoded::Missing(missing) => missing,
                Decoded::Whole { kind, data } => return Ok((kind, data.to_vec())),
                Decoded::Foreign => {
                    log::warn!(
                        "refusing a peer that is not a connected endpoint of this version: \
                         both ends must run Selvedge"
                    );
                    return Err(Code(FI_EPROTO));
                }
            };
            let mut bytes = [0; HEAD + CM_DATA_SIZE];
            match net::recv(socket, &mut bytes[..missing], RecvFlags::empty()) {
                Ok((0, _)) | Err(Errno::CONNRESET) => return Err(Code(FI_ECONNREFUSED)),
                Ok((len, _)) => self.0.extend(&bytes[..len]),
                Err(Errno::INTR) => {}
                Err(error) => return Err(error.into()),
            }
        }
    }
}
