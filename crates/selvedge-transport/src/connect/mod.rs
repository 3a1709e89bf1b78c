//! The sockets on which endpoints meet: listening, dialling, and carrying the handshake's records.
//!
//! To reach a peer, an endpoint tries the Unix socket named after the peer's address, then TCP.

mod channel;
pub mod connection;
mod listener;
mod ports;
mod unix;

use std::io;
use std::net::SocketAddr;

pub(crate) use channel::Channels;
pub(crate) use listener::{Callers, Listeners};
pub use ports::bind_in_range;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use selvedge_process::Descriptor;
pub(crate) use unix::Directory;

const SOCKET_FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

fn stream_socket(family: AddressFamily) -> io::Result<Descriptor> {
    Descriptor::open(|| net::socket_with(family, SocketType::STREAM, SOCKET_FLAGS, None))
}

fn tcp_socket(address: SocketAddr) -> io::Result<Descriptor> {
    stream_socket(if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 })
}

/// An error's text, with the limit to raise if there is one.
fn explain(error: &io::Error) -> String {
    match error.raw_os_error() {
        Some(libc::EMFILE) => "too many open files; raise the descriptor limit, `ulimit -n`".into(),
        Some(libc::ENFILE) => "the host is out of file descriptors (fs.file-max)".into(),
        _ => error.to_string(),
    }
}
