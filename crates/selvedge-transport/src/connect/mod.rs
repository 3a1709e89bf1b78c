//! The sockets on which endpoints meet: listening, dialling, and carrying the handshake's records.
//!
//! To reach a peer, an endpoint tries the Unix socket named after the peer's address, then TCP.

mod channel;
mod congestion;
pub mod connection;
mod listener;
mod rails;
pub mod socket;
mod unix;

use std::io;

pub(crate) use channel::Channels;
pub(crate) use listener::{Callers, Listeners};
pub use rails::{RailChoice, RailTraffic};
pub(crate) use unix::Directory;

/// An error's text, with the limit to raise if there is one.
fn explain(error: &io::Error) -> String {
    match error.raw_os_error() {
        Some(libc::EMFILE) => "too many open files; raise the descriptor limit, `ulimit -n`".into(),
        Some(libc::ENFILE) => "the host is out of file descriptors (fs.file-max)".into(),
        _ => error.to_string(),
    }
}
