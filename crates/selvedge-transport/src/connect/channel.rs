//! Each lane's socket: dialling it, and the handshake's bytes and descriptors on it.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sockopt,
};
use selvedge_process::Descriptor;
use selvedge_process::stdio::Placeholders;
use selvedge_protocol::Name;
use selvedge_protocol::handshake::{Channel, HandshakeError};

use super::{Directory, explain, socket, unix};
use crate::poller::{Poller, Token};
use crate::tcp::socket::{configure, fault_of, reset_on_close};
use crate::{Fault, LaneId, LaneTable, Socket};

const MOST_FILES: usize = 2;

type Result<T = ()> = std::result::Result<T, HandshakeError>;

pub(crate) struct Channels {
    sockets: LaneTable<Socket>,
    poller: Arc<Poller>,
    /// Present if peers on this host are reached by Unix sockets.
    pub directory: Option<Directory>,
    /// Whether any transport meets over TCP.
    dials_tcp: bool,
    peer_timeout: Duration,
    /// The last [`Channels::wake`], kept open so that it has time to connect.
    wake_socket: Option<Descriptor>,
}

impl Channels {
    pub fn new(poller: Arc<Poller>, is_local: bool, dials_tcp: bool, timeout: Duration) -> Self {
        let (sockets, directory) = (LaneTable::default(), is_local.then(Directory::from_settings));
        Self { sockets, poller, directory, dials_tcp, peer_timeout: timeout, wake_socket: None }
    }

    /// What a system's or a transport's error means for a handshake.
    pub fn failure(error: impl Into<io::Error>) -> HandshakeError {
        let error = error.into();
        let fallback =
            if error.kind() == io::ErrorKind::OutOfMemory { Errno::NOMEM } else { Errno::IO };
        match Errno::from_io_error(&error).unwrap_or(fallback) {
            Errno::AGAIN => HandshakeError::Busy,
            Errno::TOOMANYREFS => HandshakeError::Congested,
            Errno::TIMEDOUT => HandshakeError::Absent(Fault::TimedOut),
            errno @ (Errno::MFILE | Errno::NFILE) => {
                HandshakeError::Exhausted(errno.raw_os_error(), explain(&error))
            }
            errno => HandshakeError::Transient(fault_of(errno), explain(&error)),
        }
    }

    pub fn get(&mut self, lane: LaneId) -> Result<&mut Socket> {
        self.sockets.get_mut(lane).ok_or_else(|| Self::failure(Errno::NOTCONN))
    }

    /// See [`selvedge_protocol::handshake::Host::connect`].
    pub fn connect(&mut self, lane: LaneId, name: &Name, may_be_local: bool) -> Result<bool> {
        let remote = match *name {
            Name::Ip(address) if self.dials_tcp => Some(address),
            _ => None,
        };
        match self.directory.as_ref().filter(|_| may_be_local).map(|it| it.connect(name)) {
            Some(Ok(socket)) if remote.is_none() || unix::same_user(&socket).is_some() => {
                return self.install(lane, socket, false).map(|()| true);
            }
            Some(Err(error))
                if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EMFILE)) =>
            {
                return Err(Self::failure(error));
            }
            _ => {}
        }
        let address = remote.ok_or(HandshakeError::Absent(Fault::Unreachable))?;
        let socket = socket::tcp(address).map_err(Self::failure)?;
        match net::connect(&socket, &address) {
            Ok(()) | Err(Errno::INPROGRESS) => self.install(lane, socket, true).map(|()| false),
            Err(errno) => Err(HandshakeError::Absent(fault_of(errno))),
        }
    }

    /// Gives a lane its socket, and has both the poller and the service thread watch it.
    pub fn install(&mut self, lane: LaneId, socket: Descriptor, is_connecting: bool) -> Result {
        let ours = net::getsockname(&socket).map_err(Self::failure)?;
        let pid = if ours.address_family() == AddressFamily::UNIX {
            let stranger =
                || HandshakeError::Final(Fault::Refused, "it belongs to another user".into());
            Some(unix::same_user(&socket).ok_or_else(stranger)?)
        } else {
            configure(&socket, self.peer_timeout).map_err(Self::failure)?;
            None
        };
        let (descriptor, local) = (Arc::new(socket), SocketAddr::try_from(ours).ok());
        let (local, files) = (local.map(|local| local.ip()), Vec::new());
        self.sockets.insert(lane, Socket { descriptor: descriptor.clone(), local, pid, files });
        self.watch(lane, if is_connecting { EventFlags::OUT } else { EventFlags::IN })?;
        let watched = self.poller.registration.get().map(|registration| match is_connecting {
            true => registration.watch(&descriptor),
            false => registration.watch_for_input(&descriptor),
        });
        watched.unwrap_or(Ok(())).map_err(Self::failure)
    }

    fn watch(&mut self, lane: LaneId, flags: EventFlags) -> Result {
        let socket = self.get(lane)?.descriptor.clone();
        self.poller.watch(Token::Lane(lane), socket, flags).map_err(Self::failure)
    }

    /// See [`selvedge_protocol::handshake::Host::channel`].
    pub fn channel(&mut self, lane: LaneId) -> Result<Option<Channel>> {
        let Socket { descriptor: socket, pid: None, .. } = self.get(lane)? else {
            return Ok(Some(Channel { is_local: true, addresses: None }));
        };
        let theirs = net::getpeername(&socket);
        if let Err(errno) = sockopt::socket_error(&socket).map_err(Self::failure)? {
            return Err(HandshakeError::Absent(fault_of(errno)));
        }
        let Ok(Some(theirs)) = theirs else { return Ok(None) };
        let ours = net::getsockname(&socket).map_err(Self::failure)?;
        // With nobody listening, the kernel can give a socket the very port that it dials.
        if ours == theirs {
            return Err(HandshakeError::Absent(Fault::Unreachable));
        }
        self.watch(lane, EventFlags::IN)?;
        let addresses = ours.try_into().ok().zip(theirs.try_into().ok());
        Ok(Some(Channel { is_local: false, addresses }))
    }

    /// A record is far smaller than an empty socket's buffer, so it goes whole or not at all.
    pub fn send(&mut self, lane: LaneId, record: &[u8], files: &[BorrowedFd<'_>]) -> Result {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_FILES))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !files.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(files));
        }
        let (socket, flags) =
            (&self.get(lane)?.descriptor, SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        match net::sendmsg(socket, &[IoSlice::new(record)], &mut control, flags) {
            Ok(sent) if sent == record.len() => Ok(()),
            sent => Err(Self::failure(sent.err().unwrap_or(Errno::NOBUFS))),
        }
    }

    /// Descriptors that come with the bytes go to [`Socket::files`].
    pub fn receive(&mut self, lane: LaneId, room: &mut [u8]) -> Result<usize> {
        let Socket { descriptor, files, .. } = self.get(lane)?;
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_FILES))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        let _placeholders = Placeholders::new();
        let got = rustix::io::retry_on_intr(|| {
            net::recvmsg(&descriptor, &mut [IoSliceMut::new(room)], &mut control, flags)
        });
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(received) = message {
                files.extend(received);
            }
        }
        files.truncate(MOST_FILES);
        match got {
            Ok(got) if got.bytes == 0 => Err(Self::failure(Errno::CONNRESET)),
            Ok(got) if got.flags.contains(ReturnFlags::CTRUNC) => Err(Self::failure(Errno::MFILE)),
            Ok(got) => Ok(got.bytes),
            Err(Errno::AGAIN) => Ok(0),
            Err(errno) => Err(Self::failure(errno)),
        }
    }

    pub fn renumber(&mut self, from: LaneId, to: LaneId) -> Result {
        self.sockets.remove(from).into_iter().for_each(|socket| self.sockets.insert(to, *socket));
        self.watch(to, EventFlags::IN)
    }

    /// The handshake is over. From now on the service thread watches the socket at most for its end.
    pub fn hand_over(&mut self, lane: LaneId, watches_for_end: bool) -> Result {
        let socket = self.get(lane)?.descriptor.clone();
        let Some(registration) = self.poller.registration.get() else { return Ok(()) };
        registration.unwatch(&socket);
        let watched = watches_for_end.then(|| registration.watch_for_hang_up(&socket));
        watched.unwrap_or(Ok(())).map_err(Self::failure)
    }

    /// Why a socket that carries nothing has ended, if it has.
    pub fn end_of(&self, lane: LaneId) -> Option<Fault> {
        let flags = RecvFlags::PEEK | RecvFlags::DONTWAIT;
        match net::recv(&self.sockets.get(lane)?.descriptor, &mut [0; 1], flags) {
            Err(Errno::AGAIN) => None,
            Err(errno) => Some(fault_of(errno)),
            Ok(_) => Some(Fault::Closed),
        }
    }

    pub fn close(&mut self, lane: LaneId, resets: bool) {
        if let Some(socket) = self.sockets.remove(lane) {
            self.poller.unwatch(&socket.descriptor);
            resets.then(|| reset_on_close(&socket.descriptor));
        }
    }

    /// Wakes a peer's service thread by connecting to its listener. It finds that the caller has gone.
    pub fn wake(&mut self, lane: LaneId, name: &Name) {
        let is_local = self.sockets.get(lane).is_some_and(|socket| socket.pid.is_some());
        self.wake_socket = match (&self.directory, name) {
            (Some(directory), _) if is_local => directory.connect(name).ok(),
            (_, Name::Ip(address)) => {
                socket::tcp(*address).inspect(|socket| _ = net::connect(socket, address)).ok()
            }
            _ => None,
        };
    }
}
