//! One datagram to or from the program's scattered memory, which is never made into a slice.

use std::net::SocketAddr;
use std::os::fd::AsRawFd;

use selvedge_discovery::sockaddr;
use selvedge_engine::{Buffer, Error, Result};
use selvedge_process::Descriptor;

/// Makes the system call itself, since libc's `sendmsg` and `recvmsg` are cancellation points.
fn transfer_pieces(
    call: i64,
    socket: &Descriptor,
    buffer: &Buffer,
    name: &mut [u8],
    flags: i32,
) -> i64 {
    // SAFETY: zero is valid for a `msghdr`. The buffer's pieces are valid and are laid out like
    // `iovec`s, and the kernel touches no more of the name than there is room for.
    unsafe {
        let mut header: libc::msghdr = std::mem::zeroed();
        (header.msg_name, header.msg_namelen) = (name.as_mut_ptr().cast(), name.len() as _);
        (header.msg_iov, header.msg_iovlen) =
            (buffer.segments().as_ptr() as _, buffer.segments().len() as _);
        libc::syscall(call, socket.as_raw_fd(), &mut header, flags)
    }
}

pub fn send(socket: &Descriptor, buffer: &Buffer, to: SocketAddr) -> Result {
    let mut name = sockaddr::encode_padded(to);
    let sent = if buffer.is_contiguous() {
        let (fd, start, len) = (socket.as_raw_fd(), buffer.address(), buffer.len());
        // SAFETY: the buffer and the name are valid for their lengths.
        unsafe {
            libc::syscall(
                libc::SYS_sendto,
                fd,
                start,
                len,
                libc::MSG_NOSIGNAL,
                name.as_ptr(),
                name.len(),
            )
        }
    } else {
        transfer_pieces(libc::SYS_sendmsg, socket, buffer, &mut name, libc::MSG_NOSIGNAL)
    };
    if sent >= 0 {
        return Ok(());
    }
    match Error::from(std::io::Error::last_os_error()) {
        Error::System(libc::EAGAIN | libc::EINTR | libc::ENOBUFS) => Err(Error::Again),
        error => Err(error),
    }
}

/// The datagram's whole length, which may be more than fitted, and its sender.
pub fn receive(socket: &Descriptor, buffer: &Buffer) -> Option<(usize, SocketAddr)> {
    let mut name = [0_u8; sockaddr::LONGEST];
    let len = if buffer.is_contiguous() {
        let (fd, start, len) = (socket.as_raw_fd(), buffer.address(), buffer.len());
        let mut room = name.len() as libc::socklen_t;
        // SAFETY: as for sending.
        unsafe {
            libc::syscall(
                libc::SYS_recvfrom,
                fd,
                start,
                len,
                libc::MSG_TRUNC,
                name.as_mut_ptr(),
                &raw mut room,
            )
        }
    } else {
        transfer_pieces(libc::SYS_recvmsg, socket, buffer, &mut name, libc::MSG_TRUNC)
    };
    usize::try_from(len).ok().zip(sockaddr::decode(&name))
}
