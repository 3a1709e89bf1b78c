//! A link's socket and its messages. Whatever comes on it is unchecked input.

use std::collections::VecDeque;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::sync::Mutex;

use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, Shutdown, SocketFlags, SocketType,
};
use selvedge_process::{Descriptor, locked};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::device::Handle;

/// A peer that leaves this many messages unread loses the link.
const MOST_UNSENT: usize = 1 << 16;

pub mod kind {
    /// Asks for the key to `offset` in an offer. `HANDLE` or `FILE` comes before the answer, if there is one.
    pub const WANT: u64 = 1;
    /// The export `number` is the `len` bytes at `address`, and this is its key.
    pub const HANDLE: u64 = 2;
    pub const FILE: u64 = 3;
    /// The export at `address` is to be closed.
    pub const RECALL: u64 = 4;
    /// The export `number` has been.
    pub const CLOSED: u64 = 5;
    /// Asks for `len` bytes at `offset` in an offer to be copied to or from the export at `address`.
    pub const RELAY: u64 = 6;
    /// Asks for an answer once the copies in flight have landed.
    pub const SETTLE: u64 = 7;
    /// As `FILE`, for host pages.
    pub const PAGES: u64 = 8;
    /// Answers to the question `number`. A refused `WANT` names the memory that the refusal goes for.
    pub const DONE: u64 = 9;
    pub const REFUSED: u64 = 10;
    /// The relay cannot be opened.
    pub const UNREACHABLE: u64 = 11;
    /// Its copy waits for a kernel, and an answer is still to come.
    pub const STALLED: u64 = 12;
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Message {
    pub kind: u64,
    pub number: u64,
    pub address: usize,
    pub len: usize,
    /// An offer's token and number.
    pub offer: [u64; 2],
    pub offset: usize,
    pub handle: Handle,
}

impl Message {
    pub fn new(kind: u64, number: u64) -> Self {
        Self { kind, number, ..Self::new_zeroed() }
    }
}

#[derive(Default)]
struct Outbox {
    unsent: VecDeque<(Message, Option<Descriptor>)>,
    count: u64,
}

pub struct Wire {
    pub socket: Descriptor,
    outbox: Mutex<Outbox>,
}

pub fn socket_pair() -> io::Result<[Descriptor; 2]> {
    let mut other = None;
    let one = Descriptor::open(|| {
        let (family, flags) = (AddressFamily::UNIX, SocketFlags::CLOEXEC);
        let (one, second) = net::socketpair(family, SocketType::SEQPACKET, flags, None)?;
        other = Some(second);
        io::Result::Ok(one)
    })?;
    Ok([one, Descriptor::open(|| other.ok_or(Errno::BADF))?])
}

/// Sends `bytes`, and with them any `file`, without waiting.
pub fn send_with(
    socket: impl AsFd,
    bytes: &[u8],
    file: Option<&Descriptor>,
) -> rustix::io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (mut control, file) = (SendAncillaryBuffer::new(&mut space), file.map(AsFd::as_fd));
    if file.is_some() {
        control.push(SendAncillaryMessage::ScmRights(file.as_slice()));
    }
    net::sendmsg(
        socket,
        &[IoSlice::new(bytes)],
        &mut control,
        SendFlags::DONTWAIT | SendFlags::NOSIGNAL,
    )
}

/// Fills some of `room` without waiting, and gives the count and any file that came with those bytes.
pub fn receive_with(
    socket: impl AsFd,
    room: &mut [u8],
) -> rustix::io::Result<(usize, Option<Descriptor>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    let count = net::recvmsg(socket, &mut [IoSliceMut::new(room)], &mut control, flags)?.bytes;
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    Ok((count, file.and_then(|file| Descriptor::open(|| io::Result::Ok(file)).ok())))
}

impl Wire {
    pub fn new(socket: Descriptor) -> Self {
        Self { socket, outbox: Mutex::default() }
    }

    pub fn send(&self, message: Message) {
        self.send_file(message, None);
    }

    pub fn send_file(&self, message: Message, file: Option<Descriptor>) {
        let mut outbox = locked(&self.outbox);
        outbox.unsent.push_back((message, file));
        outbox.count += 1;
        drop(outbox);
        self.flush();
    }

    /// How many messages it has been given.
    pub fn count(&self) -> u64 {
        locked(&self.outbox).count
    }

    /// Sends what there is room for, and says whether that was all.
    pub fn flush(&self) -> bool {
        let unsent = &mut locked(&self.outbox).unsent;
        while let Some((message, file)) = unsent.front() {
            match send_with(&self.socket, message.as_bytes(), file.as_ref()) {
                Ok(_) => _ = unsent.pop_front(),
                Err(Errno::AGAIN | Errno::INTR) if unsent.len() < MOST_UNSENT => return false,
                Err(_) => {
                    unsent.clear();
                    self.hang_up();
                }
            }
        }
        true
    }

    pub fn hang_up(&self) {
        let _ = net::shutdown(&self.socket, Shutdown::Both);
    }

    /// The next message, if one has come. An error is the end of the link.
    pub fn receive(&self) -> io::Result<Option<(Message, Option<Descriptor>)>> {
        let mut message = Message::new_zeroed();
        match receive_with(&self.socket, message.as_mut_bytes()) {
            Ok((count, file)) if count == size_of::<Message>() => Ok(Some((message, file))),
            Err(Errno::AGAIN | Errno::INTR) => Ok(None),
            _ => Err(io::ErrorKind::ConnectionReset.into()),
        }
    }
}
