//! The socket calls behind a TCP lane.

use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use linux_raw_sys::net::tcp_info;
use rustix::io::{Errno, Result};
use rustix::net::sockopt;
use selvedge_memory::{MAX_SEGMENTS, Source, Target};

use crate::Fault;

/// Linux 6.15's cap on the time between retransmissions and window probes.
const TCP_RTO_MAX_MS: libc::c_int = 44;

/// How long a connection may be silent if another way leads to its peer.
pub(crate) const RAIL_TIMEOUT: Duration = Duration::from_millis(1500);

/// Turns off delays, and has the kernel test an idle connection so that silence shows in `timeout`.
///
/// `TCP_USER_TIMEOUT` is no use here: it also ends a connection whose peer is merely not reading.
pub(crate) fn configure(socket: impl AsFd, timeout: Duration) -> Result<()> {
    let step = Duration::from_secs((timeout.as_secs() / 5).clamp(1, 3600));
    sockopt::set_tcp_nodelay(&socket, true)?;
    sockopt::set_tcp_user_timeout(&socket, 0)?;
    sockopt::set_socket_keepalive(&socket, true)?;
    sockopt::set_tcp_keepidle(&socket, step)?;
    sockopt::set_tcp_keepintvl(&socket, step)?;
    sockopt::set_tcp_keepcnt(
        &socket,
        (timeout.as_secs() / step.as_secs()).clamp(2, 127) as u32 - 1,
    )?;
    let cap = step.as_millis().clamp(1000, 120_000) as libc::c_int;
    if timeout.as_secs() <= 60 {
        // Fifteen retries must still outlast the timeout, and do.
        set_option(socket, TCP_RTO_MAX_MS, cap);
    }
    Ok(())
}

/// Has the kernel send only full segments, or sends the rest. `MSG_MORE` would not do: each acknowledgement
/// that comes sends what that has kept.
pub(super) fn set_corked(socket: impl AsFd, is_corked: bool) {
    let _ = sockopt::set_tcp_cork(socket, is_corked);
}

/// Sends the acknowledgement that the kernel owes, if any. An even value has it go on delaying later ones.
pub(super) fn acknowledge_now(socket: impl AsFd) {
    set_option(socket, libc::TCP_QUICKACK, 2);
}

/// Has silence show within seconds even while the peer's window is closed.
pub(crate) fn probe_often(socket: impl AsFd) {
    set_option(socket, TCP_RTO_MAX_MS, 1000);
}

/// Sets a TCP option that no crate names. A kernel that lacks it goes without.
fn set_option(socket: impl AsFd, option: libc::c_int, value: libc::c_int) {
    let fd = socket.as_fd().as_raw_fd();
    // SAFETY: the kernel reads one `int`.
    unsafe { libc::setsockopt(fd, libc::IPPROTO_TCP, option, (&raw const value).cast(), 4) };
}

/// Bytes that the peer's host has not acknowledged.
pub(crate) fn unacknowledged(socket: impl AsFd) -> usize {
    queued(socket, libc::TIOCOUTQ)
}

/// Bytes that have not been on the wire yet. A reset discards them, and a process that ends with input
/// unread, or is sent any afterwards, causes one.
pub(crate) fn unsent(socket: impl AsFd) -> usize {
    queued(socket, libc::SIOCOUTQNSD as libc::Ioctl)
}

fn queued(socket: impl AsFd, request: libc::Ioctl) -> usize {
    let mut count: libc::c_int = 0;
    // SAFETY: both requests fill one `int`.
    unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), request, &raw mut count) };
    count.max(0) as usize
}

/// Has the socket count as writable, and take bytes, only while none are unsent. Or undoes that.
pub(crate) fn set_writable_when_sent(socket: impl AsFd, is_on: bool) {
    // Zero stands for the host's own setting.
    set_option(socket, libc::TCP_NOTSENT_LOWAT, is_on.into());
}

/// Has closing send a reset, which the peer does not take for our death.
pub(crate) fn reset_on_close(socket: impl AsFd) {
    let _ = sockopt::set_socket_linger(socket, Some(Duration::ZERO));
}

fn info(socket: impl AsFd) -> tcp_info {
    // SAFETY: all zeroes is a valid `tcp_info`, and the call is given its true size.
    unsafe {
        let (mut info, fd): (tcp_info, _) = (std::mem::zeroed(), socket.as_fd().as_raw_fd());
        let mut len = size_of_val(&info) as libc::socklen_t;
        libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, (&raw mut info).cast(), &mut len);
        info
    }
}

/// The bytes that the peer's host has acknowledged, and those that it has sent.
pub(crate) fn carried(socket: impl AsFd) -> (u64, u64) {
    let info = info(socket);
    (info.tcpi_bytes_acked, info.tcpi_bytes_received)
}

/// Whether the kernel is waiting for an answer, and has heard nothing for `timeout`.
pub(crate) fn is_silent(socket: impl AsFd, timeout: Duration) -> bool {
    let info = info(socket);
    (info.tcpi_retransmits > 1 || info.tcpi_probes > 1)
        && u128::from(info.tcpi_last_ack_recv) > timeout.as_millis()
}

pub(crate) fn fault_of(errno: Errno) -> Fault {
    match errno {
        Errno::CONNRESET | Errno::PIPE | Errno::CONNABORTED | Errno::NOTCONN => Fault::Reset,
        Errno::TIMEDOUT => Fault::TimedOut,
        Errno::CONNREFUSED | Errno::NOENT => Fault::Unreachable,
        other => Fault::System(other.raw_os_error()),
    }
}

/// These go straight to the kernel: libc's wrappers are cancellation points, which costs two atomic
/// instructions a call and could unwind through a held lock.
#[inline(always)]
fn outcome(returned: libc::c_long) -> Result<usize> {
    usize::try_from(returned)
        .map_err(|_| Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO))
}

const FLAGS: libc::c_long = (libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL) as libc::c_long;

#[inline]
pub(super) fn send(socket: impl AsRawFd, bytes: &[u8]) -> Result<usize> {
    let (fd, none) = (socket.as_raw_fd(), 0_usize);
    // SAFETY: the kernel reads the slice.
    outcome(unsafe {
        libc::syscall(libc::SYS_sendto, fd, bytes.as_ptr(), bytes.len(), FLAGS, none, none)
    })
}

/// Sends `first` and then `rest`, of which it may leave out the last pieces.
pub(super) fn send_many(socket: impl AsRawFd, first: &[u8], rest: &[Source<'_>]) -> Result<usize> {
    let mut vectors =
        [libc::iovec { iov_base: std::ptr::null_mut(), iov_len: 0 }; MAX_SEGMENTS + 2];
    let sources = [Source::from(first)].into_iter().chain(rest.iter().copied());
    let mut count = 0;
    for (vector, source) in vectors.iter_mut().zip(sources.filter(|source| !source.is_empty())) {
        *vector =
            libc::iovec { iov_base: source.as_ptr().cast_mut().cast(), iov_len: source.len() };
        count += 1;
    }
    // SAFETY: all zeroes is a valid `msghdr`, and the kernel only reads what the vectors name.
    outcome(unsafe {
        let mut message: libc::msghdr = std::mem::zeroed();
        (message.msg_iov, message.msg_iovlen) = (vectors.as_mut_ptr(), count);
        libc::syscall(libc::SYS_sendmsg, socket.as_raw_fd(), &raw const message, FLAGS)
    })
}

#[inline]
pub(super) fn receive(socket: impl AsRawFd, target: Target<'_>) -> Result<usize> {
    let (fd, none) = (socket.as_raw_fd(), 0_usize);
    // SAFETY: a target may be written.
    outcome(unsafe {
        libc::syscall(libc::SYS_recvfrom, fd, target.as_ptr(), target.len(), FLAGS, none, none)
    })
}

/// Fills one target and then the other.
pub(super) fn receive_two(socket: impl AsRawFd, targets: [Target<'_>; 2]) -> Result<usize> {
    let mut vectors =
        targets.map(|it| libc::iovec { iov_base: it.as_ptr().cast(), iov_len: it.len() });
    // SAFETY: all zeroes is a valid `msghdr`, and a target may be written.
    outcome(unsafe {
        let mut message: libc::msghdr = std::mem::zeroed();
        (message.msg_iov, message.msg_iovlen) = (vectors.as_mut_ptr(), 2);
        libc::syscall(libc::SYS_recvmsg, socket.as_raw_fd(), &raw mut message, FLAGS)
    })
}
