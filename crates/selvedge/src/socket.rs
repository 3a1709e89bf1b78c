//! The sockets behind connections.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::{self, sockopt};
use selvedge_process::{Descriptor, limits};

use crate::alarm::Alarm;

pub(crate) use selvedge_transport::socket::{local_address, peer_address};

/// The first success among a name's addresses, or the last failure.
pub(crate) fn at_any(
    name: impl ToSocketAddrs,
    open: impl Fn(SocketAddr) -> io::Result<Descriptor>,
) -> io::Result<Descriptor> {
    let none = Err(Errno::ADDRNOTAVAIL.into());
    name.to_socket_addrs()?.fold(none, |opened, address| opened.or_else(|_| open(address)))
}

/// Sleeps until one of `sockets` is ready, the time is up, or a signal comes. True for the first.
pub(crate) fn wait_for<'a>(
    sockets: impl IntoIterator<Item = &'a Descriptor>,
    events: PollFlags,
    timeout: Option<Duration>,
) -> io::Result<bool> {
    let mut files: Vec<_> = sockets.into_iter().map(|socket| PollFd::new(socket, events)).collect();
    match poll(&mut files, timeout.and_then(|time| time.try_into().ok()).as_ref()) {
        Err(Errno::INTR) => Ok(false),
        ready => Ok(ready? > 0),
    }
}

pub(crate) fn listen(name: impl ToSocketAddrs) -> io::Result<Descriptor> {
    at_any(name, selvedge_transport::socket::listen)
}

pub(crate) async fn connect(address: SocketAddr, waiter: &Waiter) -> io::Result<Descriptor> {
    let socket = selvedge_transport::socket::tcp(address)?;
    limits::make_room_beyond(socket.as_fd());
    selvedge_transport::socket::limit_silence(&socket, selvedge_engine::Config::peer_timeout())?;
    match net::connect(&socket, &address) {
        Ok(()) | Err(Errno::INPROGRESS) => {
            while !waiter.wait_for(&socket, PollFlags::OUT, None).await? {}
        }
        Err(errno) => return Err(errno.into()),
    }
    sockopt::socket_error(&socket)??;
    Ok(socket)
}

/// Lets one piece of code serve a thread and a task.
pub(crate) enum Waiter {
    Thread,
    Task(Arc<Alarm>),
}

impl Waiter {
    /// [`wait_for`] one socket.
    pub async fn wait_for(
        &self,
        socket: &Descriptor,
        events: PollFlags,
        timeout: Option<Duration>,
    ) -> io::Result<bool> {
        let Self::Task(alarm) = self else { return wait_for([socket], events, timeout) };
        let rings = alarm.rings();
        alarm.watch(socket)?;
        if wait_for([socket], events, Some(Duration::ZERO))? {
            return Ok(true);
        }
        alarm.wait(rings, timeout).await.map_err(io::Error::other)?;
        Ok(false)
    }

    /// Runs `work`, which waits only through [`Waiter::Thread`], and so ends at its first poll.
    pub fn block_on<R>(work: impl Future<Output = R>) -> R {
        let mut work = std::pin::pin!(work);
        loop {
            if let Poll::Ready(result) = work.as_mut().poll(&mut Context::from_waker(Waker::noop()))
            {
                return result;
            }
        }
    }
}
