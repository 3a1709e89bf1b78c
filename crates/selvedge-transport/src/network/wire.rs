//! Handshake records over a socket, with the descriptors that travel beside them.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use selvedge_process::Descriptor;
use selvedge_process::stdio::Placeholders;
use selvedge_protocol::handshake::{Malformed, Record};

const MOST_FILES: usize = 2;

pub(super) enum Trouble {
    Io(io::Error),
    Malformed(Malformed),
}

/// A whole record, its bytes, and its descriptors.
pub(super) type Received = (Record, Vec<u8>, Vec<OwnedFd>);

pub(super) struct Wire {
    pub socket: Descriptor,
    partial: Vec<u8>,
    files: Vec<OwnedFd>,
}

impl Wire {
    pub fn new(socket: Descriptor) -> Self {
        Self { socket, partial: Vec::new(), files: Vec::new() }
    }

    /// A record is far smaller than an empty socket's buffer, so it goes whole or not at all.
    pub fn send(&self, record: &[u8], files: &[BorrowedFd<'_>]) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_FILES))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !files.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(files));
        }
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        match net::sendmsg(&self.socket, &[IoSlice::new(record)], &mut control, flags)? {
            sent if sent == record.len() => Ok(()),
            _ => Err(Errno::NOBUFS.into()),
        }
    }

    /// The next record, once all of it has come.
    pub fn receive(&mut self) -> Result<Option<Received>, Trouble> {
        loop {
            let missing = Record::missing(&self.partial).map_err(Trouble::Malformed)?;
            if missing == 0 {
                let bytes = std::mem::take(&mut self.partial);
                let record = Record::decode(&bytes).map_err(Trouble::Malformed)?;
                return Ok(Some((record, bytes, std::mem::take(&mut self.files))));
            }
            match self.read(missing) {
                Ok(()) | Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => return Ok(None),
                Err(errno) => return Err(Trouble::Io(errno.into())),
            }
        }
    }

    fn read(&mut self, most: usize) -> Result<(), Errno> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_FILES))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let (mut bytes, flags) = (vec![0; most], RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC);
        let _placeholders = Placeholders::new();
        let got =
            net::recvmsg(&self.socket, &mut [IoSliceMut::new(&mut bytes)], &mut control, flags)?;
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(files) = message {
                self.files.extend(files);
            }
        }
        self.files.truncate(MOST_FILES);
        self.partial.extend(&bytes[..got.bytes]);
        match got.bytes {
            0 => Err(Errno::CONNRESET),
            _ if got.flags.contains(ReturnFlags::CTRUNC) => Err(Errno::MFILE),
            _ => Ok(()),
        }
    }
}

/// An error's text, with the limit to raise if there is one.
pub(super) fn explain(error: &io::Error) -> String {
    match error.raw_os_error() {
        Some(libc::EMFILE) => "out of file descriptors (raise `ulimit -n`)".into(),
        Some(libc::ENFILE) => "the host is out of file descriptors (fs.file-max)".into(),
        Some(libc::ETOOMANYREFS) => "too many file descriptors in flight (`ulimit -n`)".into(),
        _ => error.to_string(),
    }
}
