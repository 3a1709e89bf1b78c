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

/// Sends a greeting. It is the first thing on its socket, so there is room for all of it.
pub fn send(socket: &Descriptor, kind: u8, data: &[u8]) -> Result {
    let bytes = [&MAGIC[..], &[kind], &(data.len() as u16).to_le_bytes(), data].concat();
    require(net::send(socket, &bytes, SendFlags::NOSIGNAL)? == bytes.len(), FI_ECONNABORTED)
}

/// A greeting on its way in.
#[derive(Default)]
pub struct Incoming(Vec<u8>);

impl Incoming {
    /// The kind and the data once all has arrived, and until then `FI_EAGAIN`. Reads nothing beyond.
    pub fn receive(&mut self, socket: &Descriptor) -> Result<(u8, Vec<u8>)> {
        loop {
            let missing = self.len()? - self.0.len();
            if missing == 0 {
                return Ok((self.0[MAGIC.len()], self.0[HEAD..].to_vec()));
            }
            let mut bytes = [0; HEAD + CM_DATA_SIZE];
            match net::recv(socket, &mut bytes[..missing], RecvFlags::empty()) {
                Ok((0, _)) | Err(Errno::CONNRESET) => return Err(Code(FI_ECONNREFUSED)),
                Ok((len, _)) => self.0.extend(&bytes[..len]),
                Err(Errno::INTR) => {}
                Err(error) => return Err(error.into()),
            }
        }
    }

    /// The whole length, as far as it is known.
    fn len(&self) -> Result<usize> {
        let data =
            self.0.get(HEAD - 2..HEAD).map_or(0, |len| u16::from_le_bytes([len[0], len[1]]).into());
        if self.0.iter().zip(MAGIC).any(|(got, expected)| got != expected) || data > CM_DATA_SIZE {
            log::warn!(
                "refusing a peer that is not a connected endpoint of this version: both ends must run Selvedge"
            );
            return Err(Code(FI_EPROTO));
        }
        Ok(HEAD + data)
    }
}
