//! Each lane's socket: dialling it, and the handshake's bytes and descriptors on it.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sockopt,
};
use selvedge_process::stdio::Placeholders;
use selvedge_process::{Descriptor, limits};
use selvedge_protocol::Name;
use selvedge_protocol::handshake::{Channel, Destination, HandshakeError, Remote};
use selvedge_protocol::rails::{Rails, Way};

use super::{Directory, RailTraffic, congestion, explain, rails, socket, unix};
use crate::poller::{Poller, Token};
use crate::tcp::socket::{carried, configure, fault_of, probe_often, reset_on_close};
use crate::{Fault, LaneId, LaneTable, Socket};

const MOST_FILES: usize = 2;
/// The silence that ends a stripe, or a handshake that has other ways to try.
const HASTY_TIMEOUT: Duration = Duration::from_secs(4);

type Result<T = ()> = std::result::Result<T, HandshakeError>;

pub(crate) struct Channels {
    sockets: LaneTable<Socket>,
    poller: Arc<Poller>,
    /// Present if peers on this host are reached by Unix sockets.
    pub directory: Option<Directory>,
    /// Whether any transport meets over TCP.
    dials_tcp: bool,
    peer_timeout: Duration,
    pub traffic_class: Option<u8>,
    rails: Rails,
    /// By rail, of the sockets that have been closed. It is empty unless there are several.
    traffic: Vec<RailTraffic>,
    /// The last [`Channels::wake`], kept open so that it has time to connect.
    wake_socket: Option<Descriptor>,
}

impl Channels {
    pub fn new(poller: Arc<Poller>, is_local: bool, dials_tcp: bool, timeout: Duration) -> Self {
        let (sockets, directory) = (LaneTable::default(), is_local.then(Directory::from_settings));
        let (traffic_class, rails, traffic, wake_socket) = Default::default();
        Self {
            sockets,
            poller,
            directory,
            dials_tcp,
            peer_timeout: timeout,
            traffic_class,
            rails,
            traffic,
            wake_socket,
        }
    }

    /// It comes before any lane.
    pub fn set_rails(&mut self, rails: Rails) {
        let counted = rails.usable.iter().filter(|_| rails.usable.len() > 1);
        self.traffic =
            counted.map(|it| RailTraffic { name: it.name.clone(), ..Default::default() }).collect();
        self.rails = rails;
    }

    /// See [`crate::Lanes::rail_traffic`].
    pub fn traffic(&mut self) -> Vec<RailTraffic> {
        let mut traffic = self.traffic.clone();
        self.sockets.iter_mut().for_each(|socket| count(&mut traffic, &self.rails, socket));
        traffic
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
    pub fn connect(&mut self, lane: LaneId, to: Destination<'_>) -> Result<bool> {
        let is_remote = self.dials_tcp && to.name.address().is_some();
        match self.directory.as_ref().filter(|_| to.may_be_local).map(|it| it.connect(to.name)) {
            Some(Ok(socket)) if !is_remote || unix::same_user(&socket).is_some() => {
                return self.install(lane, socket, false).map(|()| true);
            }
            Some(Err(error))
                if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EMFILE)) =>
            {
                return Err(Self::failure(error));
            }
            _ => {}
        }
        is_remote.then_some(()).ok_or(HandshakeError::Absent(Fault::Unreachable))?;
        let way = to.way.ok_or_else(|| {
            log::warn!("{} is only on interfaces that FI_TCP_IFACE or its like rules out", to.name);
            HandshakeError::Absent(Fault::System(libc::ENETUNREACH))
        })?;
        let socket = socket::tcp(way.to).map_err(Self::failure)?;
        self.start_connecting(&socket, way)
            .map_err(|errno| HandshakeError::Absent(fault_of(errno)))?;
        self.install(lane, socket, true)?;
        if to.is_hasty {
            socket::limit_silence(&self.get(lane)?.descriptor, HASTY_TIMEOUT)
                .map_err(Self::failure)?;
        }
        Ok(false)
    }

    fn start_connecting(&self, socket: &Descriptor, way: Way) -> rustix::io::Result<()> {
        socket::set_traffic_class(socket, self.traffic_class);
        if let Some(rail) = self.rails.rail_of(&way) {
            rails::pin(socket, rail, way.to.ip());
            rails::leave_from(socket, rail)?;
        }
        net::connect(socket, &way.to)
            .or_else(|errno| (errno == Errno::INPROGRESS).then_some(()).ok_or(errno))
    }

    /// [`Channels::install`], for a caller.
    pub fn admit(&mut self, lane: LaneId, socket: Descriptor) -> Result {
        if self.rails.usable.iter().any(|rail| rail.is_pinned)
            && let (Ok(ours), Ok(theirs)) =
                (socket::local_address(&socket), socket::peer_address(&socket))
            && let Some(index) =
                self.rails.find(ours.ip()).filter(|_| !self.rails.is_own(theirs.ip()))
        {
            rails::pin(&socket, &self.rails.usable[index], theirs.ip());
        }
        self.install(lane, socket, false)
    }

    /// Gives a lane its socket, and has both the poller and the service thread watch it.
    pub fn install(&mut self, lane: LaneId, socket: Descriptor, is_connecting: bool) -> Result {
        limits::make_room_beyond(socket.as_fd());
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
        self.sockets.insert(
            lane,
            Socket { descriptor: descriptor.clone(), local, pid, files, has_spare: false },
        );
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
    pub fn hand_over(&mut self, lane: LaneId, remote: &Remote, watches_for_end: bool) -> Result {
        let timeout = if remote.trunk.is_some() { HASTY_TIMEOUT } else { self.peer_timeout };
        let Socket { descriptor, pid, has_spare, .. } = self.get(lane)?;
        let socket = descriptor.clone();
        *has_spare = remote.has_spare;
        if pid.is_none() {
            configure(&socket, timeout).map_err(Self::failure)?;
            remote.has_spare.then(|| probe_often(&socket));
            congestion::settle(&socket, &self.rails);
        }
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
            count(&mut self.traffic, &self.rails, &socket);
            self.poller.unwatch(&socket.descriptor);
            resets.then(|| reset_on_close(&socket.descriptor));
        }
    }

    /// Wakes a peer's service thread by connecting to its listener. It finds that the caller has gone.
    pub fn wake(&mut self, lane: LaneId, name: &Name, way: Option<Way>) {
        let is_local = self.sockets.get(lane).is_some_and(|socket| socket.pid.is_some());
        self.wake_socket = match (&self.directory, way) {
            (Some(directory), _) if is_local => directory.connect(name).ok(),
            (_, Some(way)) => {
                socket::tcp(way.to).inspect(|it| _ = self.start_connecting(it, way)).ok()
            }
            _ => None,
        };
    }
}

fn count(traffic: &mut [RailTraffic], rails: &Rails, socket: &Socket) {
    if let Some(rail) = socket.local.and_then(|ip| traffic.get_mut(rails.find(ip)?)) {
        let (sent, received) = carried(&socket.descriptor);
        (rail.sent, rail.received) = (rail.sent + sent, rail.received + received);
    }
}
