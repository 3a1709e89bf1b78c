//! Where two endpoints on one host find each other: a Unix socket named after the listener.

use std::io;
use std::os::fd::AsFd;
use std::path::PathBuf;

use nix::sys::socket::getsockopt;
use nix::sys::socket::sockopt::PeerCredentials;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketType};
use selvedge_process::{Descriptor, settings};
use selvedge_protocol::Name;
use sha2::{Digest, Sha256};

use super::socket::FLAGS;

fn socket() -> io::Result<Descriptor> {
    Descriptor::open(|| net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None))
}

/// Where the names are. The abstract namespace belongs to the network namespace,
/// as ports do, and keeps nothing after a kill. A directory serves containers that share no
/// network namespace.
pub(crate) struct Directory {
    path: Option<PathBuf>,
}

impl Directory {
    pub fn from_settings() -> Self {
        Self { path: settings::text("SELVEDGE_SHM_DIR").map(PathBuf::from) }
    }

    fn label(name: &Name) -> String {
        let text = match name {
            Name::Ip(address) => format!("{}:{}", address.ip().to_canonical(), address.port()),
            Name::Multihomed(address, _) => address.to_string(),
            Name::Local(text) => format!("={text}"),
        };
        let digest = Sha256::digest(text);
        digest[..12].iter().fold("selvedge-".into(), |label, byte| format!("{label}{byte:02x}"))
    }

    fn path(&self, name: &Name) -> Option<PathBuf> {
        Some(self.path.as_ref()?.join(Self::label(name)))
    }

    fn address(&self, name: &Name) -> Result<SocketAddrUnix, Errno> {
        match self.path(name) {
            Some(path) => SocketAddrUnix::new(path),
            None => SocketAddrUnix::new_abstract_name(Self::label(name).as_bytes()),
        }
    }

    pub fn connect(&self, name: &Name) -> io::Result<Descriptor> {
        let socket = socket()?;
        net::connect(&socket, &self.address(name)?)?;
        Ok(socket)
    }

    /// A dead owner's file is taken over; a live owner's name is refused.
    pub fn bind(&self, name: &Name) -> io::Result<(Descriptor, Option<PathBuf>)> {
        let (socket, path) = (socket()?, self.path(name));
        let bind = || net::bind(&socket, &self.address(name)?);
        let is_stale =
            || self.connect(name).is_err_and(|e| e.kind() == io::ErrorKind::ConnectionRefused);
        match (bind(), &path) {
            (Err(Errno::ADDRINUSE), Some(path)) if is_stale() => {
                std::fs::remove_file(path)?;
                bind()?;
            }
            (Err(errno), Some(path)) if errno != Errno::ADDRINUSE => {
                log::warn!("cannot listen at {} (SELVEDGE_SHM_DIR): {errno}", path.display());
                return Err(errno.into());
            }
            (bound, _) => bound?,
        }
        Ok((socket, path))
    }
}

/// The process at the other end, if it is our own user's. Its id is 0 if we cannot see it.
pub(super) fn same_user(socket: impl AsFd) -> Option<i32> {
    // rustix's form of the option cannot hold that 0.
    let peer = getsockopt(&socket, PeerCredentials).ok()?;
    (peer.uid() == rustix::process::geteuid().as_raw()).then(|| peer.pid())
}
