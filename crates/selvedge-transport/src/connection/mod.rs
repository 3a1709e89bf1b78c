//! Opening a connection, for the C interface and the Rust API alike: the listener, and the
//! [greetings](selvedge_protocol::greeting) that cross a socket before an endpoint adopts it.

mod listener;

pub use listener::{Listener, Request};
use rustix::io::{Errno, Result};
use rustix::net::{self, RecvFlags, SendFlags};
use selvedge_process::Descriptor;
use selvedge_protocol::greeting::{self, Decoded};
pub use selvedge_protocol::greeting::{ACCEPT, MAX_DATA, REJECT, REQUEST};

/// Sends a greeting. It is the first thing on its socket, so there is room for all of it.
pub fn send(socket: &Descriptor, kind: u8, data: &[u8]) -> Result<()> {
    let bytes = greeting::encode(kind, data);
    let sent = net::send(socket, &bytes, SendFlags::NOSIGNAL)?;
    if sent == bytes.len() { Ok(()) } else { Err(Errno::CONNABORTED) }
}

/// A greeting on its way in.
#[derive(Debug, Default)]
pub struct Incoming(Vec<u8>);

impl Incoming {
    /// The kind and the data once all has arrived, and until then `EAGAIN`. Reads nothing beyond.
    pub fn receive(&mut self, socket: &Descriptor) -> Result<(u8, Vec<u8>)> {
        loop {
            let missing = match greeting::decode(&self.0) {
                Decoded::Missing(missing) => missing,
                Decoded::Whole { kind, data } => return Ok((kind, data.to_vec())),
                Decoded::Foreign => {
                    log::warn!(
                        "refusing a peer that is not a connected endpoint of this version: \
                         both ends must run Selvedge"
                    );
                    return Err(Errno::PROTO);
                }
            };
            let mut bytes = [0; MAX_DATA];
            match net::recv(socket, &mut bytes[..missing.min(MAX_DATA)], RecvFlags::empty()) {
                Ok((0, _)) | Err(Errno::CONNRESET) => return Err(Errno::CONNREFUSED),
                Ok((len, _)) => self.0.extend(&bytes[..len]),
                Err(Errno::INTR) => {}
                Err(error) => return Err(error),
            }
        }
    }
}
